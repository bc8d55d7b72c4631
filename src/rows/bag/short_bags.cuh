// A first pass for very many short bags of narrow rows, such as features with one id each. For
// those, sums/pooling.cuh would spend most of its time in finding each term's bag.
//
// Here a team (see sums/team.cuh) simply takes one bag, and adds its rows in order, which gives the
// same bits. A block that meets a long bag, or a bad offset, leaves all of its bags to the pooling,
// which then skips the windows that have nothing left.
//
// The bound is the latency of an offset, then an id, and then its row.
#pragma once

#include "rows/bag/bags.hpp"
#include "rows/sums/pools.cuh"

namespace hotloop::rows {

struct ShortBags {
  /// A warp takes as long as its longest bag, whose rows are loaded one after another.
  static constexpr int longest = 16;
  static constexpr int block_warps = gpu::usual_block / gpu::warp_size;

  int64_t blocks = 0;  ///< It is 0 if there is no such pass.
  int per_block = 0;
  bool* is_left = nullptr;  ///< [blocks]

  ShortBags() = default;

  ShortBags(Arena& arena, const Bags& bags, const Teams& teams) {
    // With longer or fewer bags, or wider rows, the pass costs more than it saves.
    constexpr int64_t most_mean_length = 6, fewest_bags = 1 << 15;
    constexpr uint32_t fewest_teams = 10;
    const int64_t count = bags.offsets.bags();
    if (count < fewest_bags || bags.ids.count > most_mean_length * count ||
        teams.per_warp < fewest_teams)
      return;
    per_block = static_cast<int>(teams.per_warp) * block_warps;
    blocks = ceil_div(count, per_block);
    is_left = arena.take<bool>(blocks);
  }

  gpu::Grid grid() const { return {blocks, gpu::usual_block}; }

  /// Whether any of the bags from `first` to `last` is still to be pooled. A whole warp must ask.
  __device__ bool leaves_any(int64_t first, int64_t last) const {
    if (blocks == 0) return true;
    bool any = false;
    for (int64_t block = first / per_block + gpu::Warp::rank(); block * per_block <= last;
         block += gpu::warp_size)
      any |= is_left[block];
    return __any_sync(~0U, any) != 0;
  }
};

/// `Op` is the pooling's operation.
template <class Op>
__global__ void __launch_bounds__(gpu::usual_block)
    pool_short_bags(const __grid_constant__ Op op, const __grid_constant__ Teams teams) {
  using Floats = typename Op::Floats;
  const Offsets& offsets = op.segments();
  const Member me(teams);
  const int64_t bag = gpu::Warp::number() * teams.per_warp + me.team;
  const bool exists = me.team < teams.per_warp && bag < offsets.bags();
  const int64_t begin = exists ? offsets[bag] : 0, end = exists ? offsets[bag + 1] : 0;
  const bool is_short =
      begin >= 0 && begin <= end && end <= offsets.ids && end - begin <= ShortBags::longest;
  const bool is_left = __syncthreads_or(!is_short) != 0;
  if (gpu::Block::rank() == 0) op.short_bags.is_left[blockIdx.x] = is_left;
  if (is_left || !exists) return;

  const RowsFormat& format = op.job.bags.format;
  Total<Floats> pool{};
  typename Op::Step step{};
#pragma unroll 1
  for (int64_t i = begin; i < end; ++i) {
    step = op.term(i, bag, me);
    pool.take(step, me.lane < step.lanes
                        ? Floats::at(step.row + me.column<Floats>() * format.bytes, format)
                        : Floats{});
  }
  op.aim(step, bag, end - 1, me);
  op.finish(pool, step, nullptr, me);
}

}  // namespace hotloop::rows

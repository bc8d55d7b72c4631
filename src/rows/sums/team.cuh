// How a GPU's threads walk a list of rows that are to be pooled.
//
// A team is up to 32 lanes of one warp. It lies across a row, or a piece of a wide one, and each
// lane sums its own word (up to 16 bytes) down the list. If every lane decoded every id, that
// would cost more than the loads. So the team alternates between two phases:
//
//   plan   Each lane turns a different entry of the list into a step, such as a row's address
//          and weight, and leaves it in shared memory.
//   take   Every lane goes through all those steps, and loads its own word of each row.
#pragma once

#include "core/cuda/team.cuh"

namespace hotloop::rows {

/// The rows that a lane loads before it uses any. More would hide more of memory's latency, but
/// their registers would leave room for fewer warps.
template <class Word>
inline constexpr int rows_in_flight = sizeof(Word) == 4 ? 8 : 4;

/// How a grid is divided into teams. A row's pieces go to different blocks.
struct Teams {
  static constexpr int block_threads = gpu::small_block;

  uint32_t pieces;
  uint32_t lanes;
  uint32_t per_warp;
  uint32_t span;  ///< Steps that a team works out at a time: a multiple of those in flight.

  Teams(int64_t row_words, int in_flight)
      : pieces(max_of<int64_t>(ceil_div(row_words, gpu::warp_size), 1)),
        lanes(max_of<int64_t>(ceil_div(row_words, pieces), 1)),
        per_warp(gpu::warp_size / lanes),
        span(round_up(lanes, in_flight)) {}

  HOTLOOP_INLINE uint32_t per_block() const { return per_warp * (block_threads / gpu::warp_size); }

  template <class Step>
  gpu::Grid grid(int64_t teams) const {
    return {ceil_div(teams, per_block()) * pieces, block_threads,
            per_block() * span * sizeof(Step)};
  }
};

/// A thread's place in its team.
struct Member {
  uint32_t lane;
  uint32_t team;  ///< In the block.
  uint32_t mask;  ///< 0 for the lanes of a warp that are left over.
  uint32_t piece;
  int64_t number;  ///< Of the team, among those that have this piece.
  uint32_t word;

  __device__ explicit Member(const Teams& teams) {
    const uint32_t in_warp = gpu::Warp::rank() / teams.lanes;
    lane = gpu::Warp::rank() % teams.lanes;
    team = gpu::Block::warp() * teams.per_warp + in_warp;
    mask = in_warp < teams.per_warp ? ~0U >> (gpu::warp_size - teams.lanes) << in_warp * teams.lanes
                                    : 0;
    number = int64_t{blockIdx.x / teams.pieces} * teams.per_block() + team;
    piece = blockIdx.x % teams.pieces;
    word = piece * teams.lanes + lane;
  }

  /// The first column of this lane's word.
  template <class Floats>
  __device__ int64_t column() const {
    return int64_t{word} * Floats::width;
  }

  /// How many of the team's lanes have a word in a row of so many.
  __device__ std::uint8_t lanes_in(int64_t row_words) const {
    return min_of<int64_t>(max_of<int64_t>(row_words - (word - lane), 0), gpu::warp_size);
  }

  /// What the team's first lane holds.
  template <class T>
  __device__ T from_leader(T value) const {
    return __shfl_sync(mask, value, __ffs(static_cast<int>(mask)) - 1);
  }

  /// `plan(i)` gives the step for each i in [begin, end), and Step{} stands for those past the end.
  /// `take(steps, i)` gets `InFlight` of them at a time, in order, from step i on.
  template <int InFlight, class Plan, class Take>
  __device__ void walk(const Teams& teams, int64_t begin, int64_t end, Plan plan, Take take) const {
    using Step = decltype(plan(begin));
    Step* const steps = gpu::dynamic_shared<Step>() + team * teams.span;
    int64_t first = begin;
#pragma unroll 1
    for (auto left = static_cast<int32_t>(end - begin); left > 0;
         left -= teams.span, first += teams.span) {
      const uint32_t count = min_of<uint32_t>(left, teams.span);
#pragma unroll 1
      for (uint32_t i = lane; i < round_up(count, InFlight); i += teams.lanes)
        steps[i] = i < count ? plan(first + i) : Step{};
      __syncwarp(mask);
#pragma unroll 1
      for (uint32_t i = 0; i < count; i += InFlight) take(steps + i, first + i);
      __syncwarp(mask);
    }
  }
};

}  // namespace hotloop::rows

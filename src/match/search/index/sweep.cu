// The sweep of a bank on a GPU: a float32 matrix product, which lists the pairs that beat their
// query's k-th best. filter.cuh says which queries need it.
//
// A block takes tiles of 64 queries by 128 keys in turn. A warp has eight of the queries, and each
// of its lanes four of the keys. The channels pass through a ring in shared memory, 32 to a step,
// and the ring runs on from one tile into the next, so that even narrow vectors hide the wait.
//
// If such tiles would leave most of the GPU idle, a warp has only two queries.
//
// The multiply-add units are the bound. A warp with no query only copies, so for a few queries it
// is the reading of the keys.
#include "match/search/index/filter.cuh"

namespace hotloop::match {
namespace {

constexpr int warps = 8, warp_queries = 8, fewest_queries = 2, lane_keys = 4;
constexpr int tile_queries = warps * warp_queries, tile_keys = lane_keys * gpu::warp_size;
constexpr int step_quads = 8, steps_to_a_block = block_depth / 4 / step_quads;
constexpr int ring_length = 3;

struct SweepStage {
  // The padding puts neighbouring keys in different banks.
  float4 keys[tile_keys][step_quads + 1];
  float4 queries[tile_queries][step_quads];
  // These come with a tile's last step.
  float terms[tile_keys];
  int32_t ids[tile_keys];
};

using TileSums = float[warp_queries][lane_keys];

// Where a block is among its tiles and their steps.
class Cursor {
 public:
  __device__ Cursor(const BankFilter& filter, int32_t swept, int height)
      : height(height), down_(ceil_div(swept, height)), quads_(filter.job.bank.pitch / 4) {
    slot = filter.begin;
    skip(blockIdx.x);
  }

  int height;       ///< How many queries a tile has.
  int32_t row = 0;  ///< The tile's first, among the swept queries.
  int32_t slot;
  int32_t quad = 0;

  __device__ int quads() const { return min_of(quads_ - quad, step_quads); }
  __device__ bool ends_tile() const { return quad + step_quads >= quads_; }

  __device__ void advance() {
    quad = ends_tile() ? 0 : quad + step_quads;
    if (quad == 0) skip(gridDim.x);
  }

 private:
  __device__ void skip(uint32_t tiles) {
    const uint32_t below = row / height + tiles;
    row = below % down_ * height;
    slot += below / down_ * tile_keys;
  }

  uint32_t down_;
  int32_t quads_;
};

__device__ void copy_step(const BankFilter& filter, int32_t swept, const Cursor& at,
                          SweepStage& to) {
  constexpr int rows_at_once = warps * gpu::warp_size / step_quads;
  const Bank& bank = filter.job.bank;
  const int rank = gpu::Block::rank(), quad = rank % step_quads, channel = 4 * (at.quad + quad);
  if (quad < at.quads()) {
#pragma unroll
    for (int first = 0; first < tile_keys; first += rows_at_once) {
      const int row = first + rank / step_quads;
      gpu::copy_async(&to.keys[row][quad],
                      bank.keys + int64_t{at.slot + row} * bank.pitch + channel);
      if (first < tile_queries && row < at.height && at.row + row < swept) {
        gpu::copy_async(&to.queries[row][quad],
                        filter.query_at(filter.swept_query(at.row + row)) + channel);
      }
    }
  }
  if (at.ends_tile() && 4 * rank < tile_keys) {
    gpu::copy_async(to.terms + 4 * rank, filter.terms + at.slot + 4 * rank);
    gpu::copy_async(to.ids + 4 * rank, bank.ids + at.slot + 4 * rank);
  }
}

// For the first `Queries` of this warp's.
template <bool Distance, int Queries>
__device__ void multiply(const SweepStage& stage, int first_query, int quads, TileSums& sums) {
#pragma unroll 2
  for (int c = 0; c < quads; ++c) {
    float4 keys[lane_keys];
#pragma unroll
    for (int j = 0; j < lane_keys; ++j)
      keys[j] = stage.keys[j * gpu::warp_size + gpu::Warp::rank()][c];
#pragma unroll
    for (int i = 0; i < Queries; ++i) {
      const float4 query = stage.queries[first_query + i][c];
#pragma unroll
      for (int j = 0; j < lane_keys; ++j) add_quad<Distance>(sums[i][j], query, keys[j]);
    }
  }
}

// Lane i speaks for the warp's i-th `query`, so that one atomic makes room in all of their lists.
__device__ void list_winners(const BankFilter& filter, const SweepStage& stage,
                             const TileSums& totals, int queries, int32_t query, uint64_t kth) {
  const int lane = gpu::Warp::rank();
  int32_t ids[lane_keys];
#pragma unroll
  for (int j = 0; j < lane_keys; ++j) {
    const int key = j * gpu::warp_size + lane;
    ids[j] = isnan(stage.terms[key]) ? -1 : stage.ids[key];
  }
  uint32_t passed = 0, count = 0;
#pragma unroll
  for (int i = 0; i < warp_queries; ++i) {
    if (i >= queries) break;
    const uint64_t bar = gpu::shuffle(kth, i);
    const float least = IndexSearch::to_beat(bar);
    uint32_t own = 0;
#pragma unroll
    for (int j = 0; j < lane_keys; ++j) {
      if (totals[i][j] >= least && ids[j] >= 0 && Nearest::candidate(totals[i][j], ids[j]) > bar)
        own |= 1 << j;
    }
    passed |= own << i * lane_keys;
    const uint32_t all = __reduce_add_sync(~0U, __popc(own));
    if (lane == i) count = all;
  }
  const uint32_t wanted = __ballot_sync(~0U, count > 0);
  const uint32_t start = count > 0 ? atomicAdd(&filter.infos[query].swept, count) : 0;
#pragma unroll
  for (int i = 0; i < warp_queries; ++i) {
    if ((wanted >> i & 1) == 0) continue;
    Listed* const list = filter.list_of(gpu::shuffle(query, i));
    uint32_t next = gpu::shuffle(start, i);
#pragma unroll
    for (int j = 0; j < lane_keys; ++j) {
      const bool wins = (passed >> (i * lane_keys + j) & 1) != 0;
      const uint32_t winners = __ballot_sync(~0U, wins);
      const uint32_t place = next + __popc(winners & ~(~0U << lane));
      if (wins && place < filter.list_capacity) list[place] = {totals[i][j], ids[j]};
      next += __popc(winners);
    }
  }
}

template <bool Distance, int Each>
__global__ void __launch_bounds__(warps* gpu::warp_size, 2)
    sweep_tiles(const __grid_constant__ BankFilter filter) {
  SweepStage* const ring = gpu::dynamic_shared<SweepStage>();
  const int32_t swept = filter.swept_count();
  if (swept == 0) return;
  const int32_t end = min_of(filter.end, filter.job.bank.size);
  Cursor at(filter, swept, warps * Each), ahead = at;
  const auto copy_next = [&](int stage) {
    if (ahead.slot < end) {
      copy_step(filter, swept, ahead, ring[stage]);
      ahead.advance();
    }
    gpu::commit_copies();
  };
  for (int stage = 0; stage + 1 < ring_length; ++stage) copy_next(stage);

  TileSums sums = {}, totals = {};
  int32_t query = 0;
  uint64_t kth = 0;
  for (int stage = 0; at.slot < end; at.advance(), stage = (stage + 1) % ring_length) {
    const int first_query = gpu::Block::warp() * Each;
    const int32_t row = at.row + first_query;
    const int queries = min_of(swept - row, Each);
    if (at.quad == 0 && gpu::Warp::rank() < queries) {
      query = filter.swept_query(row + gpu::Warp::rank());
      kth = __ldg(filter.best + (int64_t{query} + 1) * filter.job.k - 1);
    }
    gpu::await_copies<ring_length - 2>();
    __syncthreads();  // This stage has landed, and no warp still reads the last.
    copy_next((stage + ring_length - 1) % ring_length);
    if (queries <= 0) continue;

    if (queries <= fewest_queries) {
      multiply<Distance, fewest_queries>(ring[stage], first_query, at.quads(), sums);
    } else {
      multiply<Distance, Each>(ring[stage], first_query, at.quads(), sums);
    }
    const auto for_each_pair = [](auto body) {
#pragma unroll
      for (int n = 0; n < warp_queries * lane_keys; ++n) body(n / lane_keys, n % lane_keys);
    };
    if (at.ends_tile() || (at.quad / step_quads + 1) % steps_to_a_block == 0)
      for_each_pair([&](int i, int j) { totals[i][j] += sums[i][j], sums[i][j] = 0; });
    if (!at.ends_tile()) continue;
    list_winners(filter, ring[stage], totals, queries, query, kth);
    for_each_pair([&](int i, int j) { totals[i][j] = 0; });
  }
}

}  // namespace

void sweep(const Cuda& gpu, const BankFilter& filter) {
  const auto tiles_of = [&](int each) {
    return int64_t{ceil_div(filter.count, warps * each)} *
           ceil_div(min_of(filter.end, filter.job.bank.size) - filter.begin, tile_keys);
  };
  const auto launch = [&]<int Each>(std::integral_constant<int, Each>) {
    // Spare blocks would crowd the others on to fewer multiprocessors.
    gpu::launch(
        gpu,
        filter.job.bank.metric == Metric::l2 ? sweep_tiles<true, Each> : sweep_tiles<false, Each>,
        {min_of(tiles_of(Each), 2 * gpu.multiprocessors), warps * gpu::warp_size,
         ring_length * sizeof(SweepStage)},
        filter);
  };
  tiles_of(fewest_queries) <= 2 * gpu.multiprocessors
      ? launch(std::integral_constant<int, fewest_queries>{})
      : launch(std::integral_constant<int, warp_queries>{});
}

}  // namespace hotloop::match

// A block of four warps takes one walk. A thread holds 8 x 8 of the 64 x 128 tile, and the two rows
// before it, in registers. The runs arrive 16 channels at a time through a ring of asynchronous
// copies that keeps going from row to row. Finished tiles pass through shared memory for their
// diagonal sums, and no score reaches global memory. Bound by the float32 multiply-add units.
#include "core/atomic.hpp"
#include "core/cuda/ptx.cuh"
#include "core/cuda/team.cuh"
#include "match/nearest.hpp"

namespace hotloop::match {
namespace {

constexpr int block_threads = 128;
constexpr int warps = block_threads / gpu::warp_size;
constexpr int side = 8;  // Of a thread's part of the tile.
// A deeper stage needs fewer barriers, but wastes more on a depth that is not a multiple of it.
constexpr int stage_depth = 16;
constexpr int stages = 3;

struct Stage {
  float queries[stage_depth][tile_queries];
  float keys[stage_depth][tile_keys];
};

struct alignas(16) Shared {
  Stage ring[stages];
  float tile[tile_queries][tile_keys];
  float past_the_end[tile_keys];  // Read by the diagonals of keys that are then ignored.
};

using Part = float[side][side];

// A thread's rows and columns come in two groups of four, half a tile apart, so that a warp's
// 16-byte reads touch each bank once.
__device__ int first_query() { return gpu::Block::rank() / 16 * 4; }
__device__ int first_key() { return gpu::Block::rank() % 16 * 4; }

__device__ void read_eight(const float* first, int gap, float (&values)[side]) {
  reinterpret_cast<float4*>(values)[0] = *reinterpret_cast<const float4*>(first);
  reinterpret_cast<float4*>(values)[1] = *reinterpret_cast<const float4*>(first + gap);
}

// Feeds the ring. Its depth runs over the channels of each folded row, and is padded with zeros.
template <bool Folded>
class Loader {
 public:
  __device__ Loader(const Nearest& job, const Walk& walk, int32_t rows)
      : job_(job),
        depth_(job.query.channels * job.folded_rows()),
        rows_left_(rows),
        query_(job.query.below(walk.query_x, walk.first_row)),
        key_(job.key.below(walk.key_start, walk.first_row)) {}

  __device__ int64_t stages_per_row() const {
    return greater<int64_t>(ceil_div(depth_, stage_depth), 1);
  }

  __device__ void load(Stage& stage) {
    if (rows_left_ > 0) {
      copy<tile_queries>(job_.query, query_, stage.queries);
      copy<tile_keys>(job_.key, key_, stage.keys);
      done_ += stage_depth;
      if (done_ >= depth_) {
        done_ = 0;
        --rows_left_;
        query_ = next_row(job_.query, query_);
        key_ = next_row(job_.key, key_);
      }
    }
    gpu::commit_copies();  // Even an empty group, so that the count in flight stays the same.
  }

 private:
  __device__ static int32_t next_row(const Packed& map, int32_t position) {
    return position + map.pitch - (position + map.pitch >= map.length ? map.length : 0);
  }

  template <int Run>
  __device__ void copy(const Packed& map, int32_t start, float (&runs)[stage_depth][Run]) const {
    constexpr int threads_per_run = Run / 4;
    const int column = gpu::Block::rank() % threads_per_run * 4;
#pragma unroll
    for (int step = 0; step < stage_depth; step += block_threads / threads_per_run) {
      const int k = step + gpu::Block::rank() / threads_per_run;
      const bool present = done_ + k < depth_;
      int64_t channel = present ? done_ + k : 0;
      int32_t position = start;
      if (Folded && present) {
        for (; channel >= map.channels; channel -= map.channels) position = next_row(map, position);
      }
      gpu::copy_async(&runs[k][column], map.values + channel * map.plane() + position + column,
                      present);
    }
  }

  const Nearest& job_;
  const int64_t depth_;
  int64_t done_ = 0;
  int32_t rows_left_;
  int32_t query_;
  int32_t key_;
};

template <bool Distance>
__device__ void multiply(const Stage& stage, Part& sums) {
#pragma unroll 8
  for (int k = 0; k < stage_depth; ++k) {
    alignas(16) float a[side];
    alignas(16) float b[side];
    read_eight(&stage.queries[k][first_query()], tile_queries / 2, a);
    read_eight(&stage.keys[k][first_key()], tile_keys / 2, b);
#pragma unroll
    for (int i = 0; i < side; ++i) {
#pragma unroll
      for (int j = 0; j < side; ++j) {
        sums[i][j] =
            Distance ? fmaf(a[i] - b[j], a[i] - b[j], sums[i][j]) : fmaf(a[i], b[j], sums[i][j]);
      }
    }
  }
}

// Replaces each value of this thread's part of the shared tile with change(i, j, value). The tile
// is not read if it is `blank`.
template <class Change>
__device__ void update(Shared& shared, bool blank, Change change) {
#pragma unroll
  for (int i = 0; i < side; ++i) {
#pragma unroll
    for (int j = 0; j < side; j += 4) {
      auto& four =
          reinterpret_cast<float4&>(shared.tile[first_query() + i % 4 + i / 4 * (tile_queries / 2)]
                                               [first_key() + j / 4 * (tile_keys / 2)]);
      const float4 old = blank ? float4{} : four;
      four = {change(i, j, old.x), change(i, j + 1, old.y), change(i, j + 2, old.z),
              change(i, j + 3, old.w)};
    }
  }
}

// A warp takes a query, and each lane four keys: sums the diagonals and offers the best.
__device__ void select(const Nearest& job, const Walk& walk, int32_t y, int patch,
                       const Shared& shared) {
  constexpr int keys_per_lane = tile_keys / gpu::warp_size;
  const uint32_t key_start = job.key.below(walk.key_start, y);
  uint32_t positions[keys_per_lane];
  float key_norms[keys_per_lane];
#pragma unroll
  for (int k = 0; k < keys_per_lane; ++k) {
    const int j = k * gpu::warp_size + gpu::Warp::rank();
    positions[k] = (key_start + j) % job.key.length;
    key_norms[k] = j < job.complete(tile_keys) ? job.key.norms[positions[k]] : not_a_number<float>;
  }
  const float floor = job.cosine_floor();
  const int queries = lesser(job.complete(tile_queries), job.query.width - walk.query_x);
  uint64_t* const best = job.best + int64_t{y} * job.query.width + walk.query_x;

  // Lane l looks after the warp's l-th query, which keeps global memory out of the loop.
  const int first = gpu::Block::rank() / gpu::warp_size;
  const int my_query = first + gpu::Warp::rank() * warps;
  const float my_norm =
      my_query < queries ? job.query.norms[y * job.query.pitch + walk.query_x + my_query] : 0;
  uint64_t my_winner = 0;
#pragma unroll 3
  for (int i = first; i < queries; i += warps) {
    const float query_norm = __shfl_sync(~0U, my_norm, i / warps);
    const float* diagonal = &shared.tile[i][gpu::Warp::rank()];
    float sums[keys_per_lane] = {};
    for (int tap = 0; tap < patch; ++tap, diagonal += tile_keys + 1) {
#pragma unroll
      for (int k = 0; k < keys_per_lane; ++k) sums[k] += diagonal[k * gpu::warp_size];
    }
    uint64_t mine = 0;
#pragma unroll
    for (int k = 0; k < keys_per_lane; ++k) {
      const float merit = job.merit(sums[k], query_norm, key_norms[k], floor);
      const uint32_t rank = is_finite(merit) ? Nearest::rank_of(merit) : 0;
      mine = greater(mine, Nearest::candidate(rank, static_cast<int32_t>(positions[k])));
    }
    const uint64_t winner = gpu::warp_max(mine);
    if (i == my_query) my_winner = winner;
  }
  if (my_winner >> 32 != 0) atomic_raise(best + my_query, my_winner);
}

template <bool Folded, bool Distance>
__global__ void __launch_bounds__(block_threads, 2) search(const __grid_constant__ Nearest job) {
  constexpr int lead = Folded ? 0 : 2;
  Shared& shared = *gpu::dynamic_shared<Shared>();
  const Walk walk = job.walk(blockIdx.x);
  Loader<Folded> loader(job, walk, walk.end_row - walk.first_row + lead);
  for (int slot = 0; slot < stages - 1; ++slot) loader.load(shared.ring[slot]);

  Part last_row = {};
  Part last_two_rows = {};
  int slot = 0;
  for (int32_t y = walk.first_row - lead; y < walk.end_row; ++y) {
    Part sums = {};
    bool blank = true;
    for (int64_t stage = 1;; ++stage) {
      gpu::await_copies<stages - 2>();
      __syncthreads();  // This stage has arrived; the one before, and the last row's tile, are
                        // free.
      loader.load(shared.ring[slot == 0 ? stages - 1 : slot - 1]);
      multiply<Distance>(shared.ring[slot], sums);
      slot = slot + 1 == stages ? 0 : slot + 1;
      if (stage == loader.stages_per_row()) break;
      if (stage % (block_depth / stage_depth) != 0) continue;
      // There are no registers left for a second set of sums, so the blocks add up in the tile.
      update(shared, blank, [&](int i, int j, float earlier) {
        const float total = earlier + sums[i][j];
        sums[i][j] = 0;
        return total;
      });
      blank = false;
    }
    update(shared, blank, [&](int i, int j, float earlier) {
      const float row = earlier + sums[i][j];
      if (Folded) return row;
      const float three_rows = last_two_rows[i][j] + row;
      last_two_rows[i][j] = last_row[i][j] + row;
      last_row[i][j] = row;
      return three_rows;
    });
    __syncthreads();
    if (y >= walk.first_row) select(job, walk, y, Folded ? job.patch : 3, shared);
  }
}

// A warp to each row of each channel.
__global__ void find_peak(const __grid_constant__ Packed map) {
  const int64_t row = gpu::Warp::number();
  if (row >= map.channels * map.height) return;
  uint32_t peak = 0;
  for (int32_t x = gpu::Warp::rank(); x < map.width; x += gpu::warp_size) {
    peak = greater(peak, Packed::finite_magnitude(map.at(row / map.height, row % map.height, x)));
  }
  peak = gpu::Warp::reduce(peak, gpu::Max{});
  if (gpu::Warp::rank() == 0 && peak > __ldcg(map.peak)) atomicMax(map.peak, peak);
}

__global__ void pack(const __grid_constant__ Packed map) {
  if (gpu::thread_number() < map.plane()) map.pack(gpu::thread_number());
}

__global__ void measure(const __grid_constant__ Packed map) {
  if (gpu::thread_number() < map.length) map.measure(static_cast<int32_t>(gpu::thread_number()));
}

__global__ void finish(const __grid_constant__ Nearest job) {
  if (gpu::thread_number() < job.queries()) job.finish(gpu::thread_number());
}

auto choose_kernel(const Nearest& job) {
  const bool distance = job.metric == Metric::l2;
  if (job.summed_rows() == 1) return distance ? search<true, true> : search<true, false>;
  return distance ? search<false, true> : search<false, false>;
}

}  // namespace

void run(const Cuda& gpu, const Nearest& request, Arena& arena) {
  Nearest job = request;
  const std::size_t zeroed = job.take_memory(arena);
  if (arena.sizing()) return;

  gpu::clear(gpu, job.best, zeroed);
  for (const Packed& map : {job.query, job.key}) {
    gpu::launch(gpu, find_peak, gpu::grid_for(map.channels * map.height * gpu::warp_size), map);
  }
  for (const Packed& map : {job.query, job.key}) {
    gpu::launch(gpu, pack, gpu::grid_for(map.plane(), 128), map);
    gpu::launch(gpu, measure, gpu::grid_for(map.length), map);
  }
  const auto kernel = choose_kernel(job);
  job.choose_bands(gpu::resident_blocks(gpu, kernel, block_threads, sizeof(Shared)));
  gpu::launch(gpu, kernel, {job.walks(), block_threads, sizeof(Shared)}, job);
  gpu::launch(gpu, finish, gpu::grid_for(job.queries()), job);
}

}  // namespace hotloop::match

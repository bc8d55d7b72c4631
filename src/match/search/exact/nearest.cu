// The exact search on a GPU. It finds each map's largest magnitude, lets the filter settle what it
// can, packs the maps, sweeps for the queries that are left, and writes the results.
//
// The host never waits to learn whether the filter left anything. It launches every kernel, and
// those that have become needless return at once. The kernels in this file are linear in the maps.
#include "match/search/exact/filter_refine.cuh"
#include "match/search/exact/selection.hpp"
#include "match/search/exact/sweeps.cuh"

namespace hotloop::match {
namespace {

constexpr int block_warps = 8;
constexpr int block_threads = block_warps * gpu::warp_size;

// For a Selection. With less, a window has too few sweeps to fill the GPU.
constexpr int64_t table_bytes = int64_t{512} << 20;
// A shorter chunk would leave a warp with too few loads in flight.
constexpr int least_chunk_shift = 7;

// Each thread of find_peak reads this many channels of one pixel.
constexpr int peak_channels = 16;

template <class T>
__global__ void find_peak(const __grid_constant__ Packed packed, uint32_t pixel_blocks) {
  const Map& map = packed.map;
  const Point p = map.point(
      min_of<uint32_t>(blockIdx.x % pixel_blocks * block_threads + threadIdx.x, map.pixels() - 1));
  const int64_t first = int64_t{blockIdx.x / pixel_blocks} * peak_channels;
  uint32_t peak = 0;
#pragma unroll
  for (int i = 0; i < peak_channels; ++i)
    peak = max_of(peak, finite_magnitude(widen(map.at<T>(min_of(first + i, map.channels - 1), p))));
  peak = gpu::Block::reduce(peak, gpu::Max{});
  if (threadIdx.x == 0 && peak > __ldcg(packed.peak)) atomicMax(packed.peak, peak);
}

// Copies this warp's share of one position's channels, and returns the sum of their squares.
template <class T>
__device__ double fill(const Packed& packed, int32_t position) {
  const Map& map = packed.map;
  const Point p = packed.pixel_at(position);
  const float factor = packed.scale();
  float* const to = packed.values_at(position);
  double sum = 0;
  constexpr int together = 4;  // So that their loads overlap.
  for (int64_t first = gpu::Block::warp(); first < map.channels; first += together * block_warps) {
    T values[together] = {};
#pragma unroll
    for (int i = 0; i < together; ++i) {
      const int64_t channel = first + i * block_warps;
      if (map.holds(p) && channel < map.channels) values[i] = map.at<T>(channel, p);
    }
#pragma unroll
    for (int i = 0; i < together && first + i * block_warps < map.channels; ++i) {
      const float value = factor * widen(values[i]);
      to[(first + i * block_warps) * packed.panel] = value;
      sum += double{value} * value;
    }
  }
  return sum;
}

// Fills the packed copy of one map. A block takes 32 positions, one to a lane, and its warps share
// out the channels.
template <class T>
__global__ void pack(const __grid_constant__ Nearest job, bool keys) {
  if (job.is_settled()) return;
  __shared__ double squares[block_warps][gpu::warp_size];
  const Packed& packed = keys ? job.key : job.query;
  const int lane = gpu::Warp::rank();
  const int32_t position = static_cast<int32_t>(blockIdx.x) * gpu::warp_size + lane;
  const bool stored = position < packed.stored;
  if (stored) squares[gpu::Block::warp()][lane] = fill<T>(packed, position);
  __syncthreads();
  if (!stored || gpu::Block::warp() != 0) return;
  double sum = 0;
  for (const auto& part : squares) sum += part[lane];
  packed.describe(position, sum);
}

// Finds the patches' norms, with a thread for each position of the query and then of the key.
__global__ void measure(const __grid_constant__ Nearest job) {
  if (job.is_settled()) return;
  const int64_t number = gpu::thread_number();
  const bool keys = number >= job.query.stored;
  const Packed& packed = keys ? job.key : job.query;
  const int64_t position = number - (keys ? job.query.stored : 0);
  if (position < packed.stored) packed.measure(static_cast<int32_t>(position));
}

__global__ void finish(const __grid_constant__ Nearest job) {
  if (gpu::thread_number() < job.query.map.pixels())
    job.finish(static_cast<int32_t>(gpu::thread_number()));
}

// A warp takes a chunk.
__global__ void note_chunks(const __grid_constant__ Nearest job,
                            const __grid_constant__ Selection selection) {
  const int64_t row = gpu::Warp::number() / selection.chunks();
  if (row < job.window.pixels())
    selection.note<gpu::Warp>(job, row, gpu::Warp::number() - row * selection.chunks());
}

// A warp takes a query.
__global__ void pick_best(const __grid_constant__ Nearest job,
                          const __grid_constant__ Selection selection) {
  if (gpu::Warp::number() < job.window.pixels())
    selection.pick<gpu::Warp>(job, gpu::Warp::number());
}

void sweep(const Cuda& gpu, const Nearest& job) {
  if (!multiply_unfolded(gpu, job) && !sweep_diagonals(gpu, job)) sweep_tiles(gpu, job);
}

}  // namespace

void run(const Cuda& gpu, const Nearest& request, Arena& arena) {
  Nearest job = request;
  job.take_results(arena);
  const Selection selection(job, arena, table_bytes, least_chunk_shift);
  job.query.lay_out(arena, run_alignment, longest_run, 0);
  job.key.lay_out(arena, run_alignment, longest_run, 0);
  if (job.scorer.radius == 0) job.key.close_gaps(run_alignment);
  const std::optional<FilterRefine> filter = FilterRefine::plan(gpu, job, arena);
  if (arena.sizing()) return;

  clear_each(gpu, job.best);
  for (const Packed* packed : {&job.query, &job.key}) {
    const uint32_t pixel_blocks = ceil_div(packed->map.pixels(), block_threads);
    const gpu::Grid grid{pixel_blocks * ceil_div(packed->map.channels, peak_channels),
                         block_threads};
    with_map_type(packed->map.dtype,
                  [&]<class T>(T) { gpu::launch(gpu, find_peak<T>, grid, *packed, pixel_blocks); });
  }
  if (filter) filter->run(gpu, job);

  for (const Packed* packed : {&job.query, &job.key}) {
    const gpu::Grid grid{ceil_div(packed->stored, gpu::warp_size), block_threads};
    with_map_type(packed->map.dtype,
                  [&]<class T>(T) { gpu::launch(gpu, pack<T>, grid, job, packed == &job.key); });
  }
  gpu::launch(gpu, measure, gpu::grid_for(int64_t{job.query.stored} + job.key.stored), job);
  if (job.ranks) {
    return job.for_each_window([&] {
      const int64_t threads = int64_t{job.window.pixels()} * gpu::warp_size;
      sweep(gpu, job);
      gpu::launch(gpu, note_chunks, gpu::grid_for(threads * selection.chunks()), job, selection);
      gpu::launch(gpu, pick_best, gpu::grid_for(threads), job, selection);
    });
  }
  sweep(gpu, job);
  gpu::launch(gpu, finish, gpu::grid_for(job.query.map.pixels()), job);
}

}  // namespace hotloop::match

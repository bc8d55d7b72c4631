// A block takes a band of pixels in a group of channels, and a thread a pixel at a time: one look
// at the mask serves the whole group, whose loads are in flight together. Counts gather in shared
// memory, where the hardware merges a warp's increments of one bin. The masked values are read
// once, or twice if their extremes are needed; instructions are the bound.
#include "core/cuda/fault.hpp"
#include "core/cuda/team.cuh"
#include "match/histogram.hpp"

namespace hotloop::match {
namespace {

constexpr int block_threads = 512;
constexpr int group = 8;

// A longer band has fewer counts to add to the result, but makes fewer blocks.
constexpr int32_t band = 8 * block_threads;

// Beyond this, clearing and adding up a table in shared memory costs more than it saves.
constexpr int most_shared_bins = 1024;

struct Launch {
  Histogram job;
  Extremes* extremes;
  uint32_t bands;
};

// A thread's part of its block's work.
struct Share {
  int64_t first_channel;
  int channels;
  uint32_t first_pixel;
  uint32_t masked = 0;  // A bit for each of its pixels.

  __device__ explicit Share(const Launch& launch)
      : first_channel(int64_t{blockIdx.x / launch.bands} * group),
        channels(static_cast<int>(lesser<int64_t>(launch.job.map.channels - first_channel, group))),
        first_pixel(blockIdx.x % launch.bands * band + threadIdx.x) {
    const Map& map = launch.job.map;
#pragma unroll
    for (int i = 0; i < band / block_threads; ++i) {
      const auto pixel = static_cast<int32_t>(first_pixel + i * block_threads);
      masked |= (pixel < map.pixels() && launch.job.mask(map.point(pixel)) ? 1U : 0) << i;
    }
  }

  // Calls `body(k, value)` for each of them in each channel k of the group. Past the last channel
  // the values are NaN.
  template <class T, class Body>
  __device__ void for_each_value(const Map& map, Body body) const {
#pragma unroll 1
    for (uint32_t bits = masked; bits != 0; bits &= bits - 1) {
      const T* from =
          &map.at<T>(first_channel,
                     map.point(first_pixel + (__ffs(static_cast<int>(bits)) - 1) * block_threads));
      T values[group];
#pragma unroll
      for (int k = 0; k < group; ++k, from += map.channel_stride)
        values[k] = k < channels ? *from : narrow<T>(not_a_number<float>);
#pragma unroll
      for (int k = 0; k < group; ++k) body(k, widen(values[k]));
    }
  }
};

__global__ void clear(const __grid_constant__ Launch launch) {
  const Histogram& job = launch.job;
  const int64_t channel = gpu::thread_number() / job.bins;
  const int64_t bin = gpu::thread_number() % job.bins;
  if (channel >= job.map.channels) return;
  job.counts.at<int64_t>(channel)[bin] = 0;
  if (bin == 0 && job.needs_extremes()) launch.extremes[channel] = {};
}

template <class T>
__global__ void __launch_bounds__(block_threads)
    find_extremes(const __grid_constant__ Launch launch) {
  __shared__ Extremes found[group];
  const Share share(launch);
  if (threadIdx.x < group) found[threadIdx.x] = {};
  if (__syncthreads_or(static_cast<int>(share.masked)) == 0) return;
  float least[group];
  float greatest[group];
  for (int k = 0; k < group; ++k) greatest[k] = -(least[k] = infinity<float>);
  share.for_each_value<T>(launch.job.map, [&](int k, float value) {
    least[k] = fminf(least[k], value + zero_if_finite(value));
    greatest[k] = fmaxf(greatest[k], value + zero_if_finite(value));
  });
  const auto raise = [](Extremes& all, Extremes more) {
    atomic_raise(&all.inverted_least, more.inverted_least);
    atomic_raise(&all.greatest, more.greatest);
  };
#pragma unroll
  for (int k = 0; k < group; ++k) {
    const Extremes mine = Extremes::of(least[k], greatest[k]);
    const Extremes warp{__reduce_max_sync(~0U, mine.inverted_least),
                        __reduce_max_sync(~0U, mine.greatest)};
    if (gpu::Warp::rank() == 0) raise(found[k], warp);
  }
  __syncthreads();
  if (const int k = gpu::Block::rank(); k < share.channels)
    raise(launch.extremes[share.first_channel + k], found[k]);
}

template <class T, bool Shared>
__global__ void __launch_bounds__(block_threads)
    count(const __grid_constant__ Launch launch, gpu::FaultReporter faults) {
  __shared__ Binning binnings[group];
  const Share share(launch);
  const Histogram& job = launch.job;
  auto* const table = gpu::dynamic_shared<uint32_t>();
  const auto counts = [&](int k) { return job.counts.at<uint64_t>(share.first_channel + k); };
  const int shared_counts = Shared ? share.channels * job.bins : 0;
  for (int i = gpu::Block::rank(); i < shared_counts; i += block_threads) table[i] = 0;
  if (const int k = gpu::Block::rank(); k < group) {
    const int64_t channel = share.first_channel + lesser(k, share.channels - 1);
    binnings[k] = job.binning(channel, launch.extremes);
    if (job.ends.are_bad(channel)) faults.report(channel, 0, 0);
  }
  if (__syncthreads_or(static_cast<int>(share.masked)) == 0) return;
  share.for_each_value<T>(launch.job.map, [&](int k, float value) {
    const int bin = binnings[k].bin(value, job.bins);
    if (bin < 0) return;
    if (Shared) {
      atomicAdd(table + k * job.bins + bin, 1);
    } else {
      atomic_add(counts(k) + bin, 1);
    }
  });
  __syncthreads();
  for (int i = gpu::Block::rank(); i < shared_counts; i += block_threads) {
    if (table[i] > 0) atomic_add(counts(i / job.bins) + i % job.bins, table[i]);
  }
}

}  // namespace

void run(const Cuda& gpu, const Histogram& job, Arena& arena) {
  const int64_t channels = job.map.channels;
  const Launch launch{job, arena.take<Extremes>(job.needs_extremes() ? channels : 0),
                      static_cast<uint32_t>(greater(ceil_div(job.map.pixels(), band), 1))};
  if (arena.sizing() || channels == 0) return;
  gpu::launch(gpu, clear, gpu::grid_for(channels * job.bins), launch);
  const int64_t blocks = ceil_div(channels, group) * launch.bands;
  with_map_type(job.map.dtype, [&]<class T>(T) {
    if (job.needs_extremes()) {
      gpu::launch(gpu, find_extremes<T>, {blocks, block_threads}, launch);
    }
    const bool shared = job.bins <= most_shared_bins;
    gpu::launch(gpu, shared ? count<T, true> : count<T, false>,
                {blocks, block_threads, shared ? sizeof(uint32_t) * group * job.bins : 0}, launch,
                gpu::fault_reporter(gpu, histogram_site));
  });
}

}  // namespace hotloop::match

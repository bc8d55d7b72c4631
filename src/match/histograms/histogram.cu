// The histogram on a GPU. Atomic additions to global memory would queue on the popular bins, so
// each block counts into a private table in shared memory, and adds that to the result at the end.
// With too many bins for such a table, it adds to the result directly, once for all the lanes of a
// warp that have the same bin.
//
//   prepare        clears the counts, and lists the pixels in the mask, in any order
//   find_extremes  finds each channel's range, unless both ends were given
//   count          finds the bins (see Binning), and counts
//
// The list keeps every lane busy and the blocks equally loaded, whatever the mask's shape. A block
// takes a share of it in a group of up to eight channels, whose loads overlap. The cost is one read
// and one increment for each value in the mask, and a second read if the extremes are needed.
#include "core/cuda/fault.hpp"
#include "core/cuda/team.cuh"
#include "match/histograms/histogram.hpp"

namespace hotloop::match {
namespace {

constexpr int block_threads = 512;

// A thread has this many channels of this many pixels in flight.
constexpr int group = 8;
template <class T>
constexpr int together = sizeof(NumberOf<T>) == 4 ? 3 : 1;

// More hide more latency, but each has a table of counts to add to the result.
constexpr int blocks_per_multiprocessor = 2;

// For all of a block's channels. A larger table in shared memory is worth clearing and adding up
// only if it takes at least so many values for each count.
constexpr int small_table = 8192;
constexpr int least_values_per_count = 2;

struct Launch {
  Histogram job;
  PerItem<uint32_t> masked;  // The pixels in the mask, or null if there is no mask.
  PerItem<uint32_t> masked_count;
  PerItem<Extremes> extremes;
  int channels;    // In a group: fewer than the most, if their table would not fit otherwise.
  uint32_t parts;  // How many blocks share a group.
};

// Thread i clears count i and the extremes of channel i, and lists pixel i.
__global__ void __launch_bounds__(gpu::largest_block)
    prepare(const __grid_constant__ Launch launch) {
  __shared__ uint32_t start;
  const Histogram& job = launch.job;
  const int64_t i = gpu::thread_number();
  if (i < job.map.channels * job.bins) job.counts_of(i / job.bins)[i % job.bins] = 0;
  if (i < job.map.channels) launch.extremes[i] = {};
  if (launch.masked == nullptr) return;
  const bool masked = i < job.map.pixels() && job.mask(job.map.point(i));
  const auto [before, all] = gpu::Block::running_sum(masked ? 1U : 0);
  if (threadIdx.x == 0 && all > 0) start = atomicAdd(launch.masked_count, all);
  __syncthreads();
  if (masked) launch.masked[start + before] = i;
}

// A block's part of the work.
struct WorkRange {
  const Launch& launch;
  int64_t first_channel = int64_t{blockIdx.x / launch.parts} * launch.channels;
  int channels =
      static_cast<int>(min_of<int64_t>(launch.job.map.channels - first_channel, launch.channels));

  // Calls `body(k, values)` with a few of this thread's in each channel k of the group. Past the
  // last pixel or channel the value is NaN, which both kernels ignore.
  template <class T, class Body>
  __device__ void for_each_value(Body body) const {
    const Map& map = launch.job.map;
    const uint32_t count = launch.masked != nullptr ? *launch.masked_count : map.pixels();
    const uint32_t stride = launch.parts * block_threads;
#pragma unroll 1
    for (uint32_t first = blockIdx.x % launch.parts * block_threads + threadIdx.x; first < count;
         first += together<T> * stride) {
      NumberOf<T> values[group][together<T>];
#pragma unroll
      for (int n = 0; n < together<T>; ++n) {
        const uint32_t i = min_of(first + n * stride, count - 1);
        const T* from =
            &map.at<T>(first_channel, map.point(launch.masked != nullptr ? launch.masked[i] : i));
        const int present = first + n * stride < count ? channels : 0;
#pragma unroll
        for (int k = 0; k < group; ++k, from += map.channel_stride)
          values[k][n] = k < present ? number_of(*from) : not_a_number<NumberOf<T>>;
      }
#pragma unroll
      for (int k = 0; k < group; ++k) body(k, values[k]);
    }
  }
};

template <class T>
__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    find_extremes(const __grid_constant__ Launch launch) {
  __shared__ Extremes found[group];
  const WorkRange work{launch};
  if (threadIdx.x < group) found[threadIdx.x] = {};
  __syncthreads();
  using Real = NumberOf<T>;
  Real least[group];
  Real greatest[group];
  for (int k = 0; k < group; ++k) greatest[k] = -(least[k] = infinity<Real>);
  work.for_each_value<T>([&](int k, const auto& values) {
#pragma unroll
    for (const Real value : values) {
      least[k] = fmin(least[k], value + zero_if_finite(value));
      greatest[k] = fmax(greatest[k], value + zero_if_finite(value));
    }
  });
  const auto raise = [](Extremes& all, Extremes more) {
    atomic_raise(&all.inverted_least, more.inverted_least);
    atomic_raise(&all.greatest, more.greatest);
  };
#pragma unroll
  for (int k = 0; k < group; ++k) {
    const Extremes mine = Extremes::of(least[k], greatest[k]);
    const Extremes warp{gpu::warp_max(mine.inverted_least), gpu::warp_max(mine.greatest)};
    if (gpu::Warp::rank() == 0) raise(found[k], warp);
  }
  __syncthreads();
  if (const int k = gpu::Block::rank(); k < work.channels)
    raise(launch.extremes[work.first_channel + k], found[k]);
}

// Out of line, since it is seldom run and would be copied for every value in flight.
template <class Real>
__device__ __noinline__ int settle(Binning<Real> binning, Real value, int bins) {
  return binning.settle(value, bins);
}

template <class T, bool Shared>
__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    count(const __grid_constant__ Launch launch, gpu::FaultReporter faults) {
  using Real = NumberOf<T>;
  __shared__ Binning<Real> binnings[group];
  const WorkRange work{launch};
  const Histogram& job = launch.job;
  auto* const table = gpu::dynamic_shared<uint32_t>();
  const auto counts = [&](int k) { return job.counts_of(work.first_channel + k); };
  const int shared_counts = Shared ? work.channels * job.bins : 0;
  for (int i = gpu::Block::rank(); i < shared_counts; i += block_threads) table[i] = 0;
  if (const int k = gpu::Block::rank(); k < group) {
    const int64_t channel = work.first_channel + min_of(k, work.channels - 1);
    binnings[k] = job.binning<Real>(channel, launch.extremes);
    if (job.ends.are_bad(channel)) faults.report(job.map.in_batch(channel, job.map.channels), 0, 0);
  }
  __syncthreads();
  work.for_each_value<T>([&](int k, const auto& values) {
    const Binning<Real> binning = binnings[k];
    int bins[together<T>], least = 0;
#pragma unroll
    for (int n = 0; n < together<T>; ++n)
      least = min_of(least, bins[n] = binning.estimate(values[n]));
    if (least == unsure) {
#pragma unroll
      for (int n = 0; n < together<T>; ++n) {
        if (bins[n] == unsure) bins[n] = settle(binning, values[n], job.bins);
      }
    }
#pragma unroll
    for (const int bin : bins) {
      if (bin == uncounted) continue;
      if (Shared) {
        atomicAdd(table + k * job.bins + bin, 1);
      } else {
        const uint32_t alike = __match_any_sync(__activemask(), int64_t{bin} * group + k);
        if (alike >> gpu::Warp::rank() == 1) atomic_add(counts(k) + bin, __popc(alike));
      }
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
  const int32_t pixels = job.map.pixels();
  const auto parts_for = [&](int64_t each) {
    const int64_t groups = max_of<int64_t>(ceil_div(channels, each) * gpu.batch, 1);
    return max_of<int64_t>(min_of<int64_t>(blocks_per_multiprocessor * gpu.multiprocessors / groups,
                                           ceil_div(pixels, block_threads)),
                           1);
  };
  constexpr int64_t other_bytes = 2048;  // A block's static shared memory, and the driver's.
  const int64_t room =
      (static_cast<int64_t>(gpu.shared_bytes) / blocks_per_multiprocessor - other_bytes) /
      int64_t{sizeof(uint32_t)};
  const int64_t fitting = min_of(min_of<int64_t>(channels, group), room / job.bins);
  const bool shared =
      min_of<int64_t>(channels, group) * job.bins <= small_table ||
      (fitting > 0 && pixels / parts_for(fitting) >= int64_t{least_values_per_count} * job.bins);
  const auto each = static_cast<int>(shared ? max_of(fitting, 1) : group);
  const bool lists = job.mask.values.data != nullptr;
  Launch launch{job,
                lists ? take_each<uint32_t>(arena, pixels) : PerItem<uint32_t>{},
                take_each<uint32_t>(arena, 1),
                take_each<Extremes>(arena, channels),
                each,
                static_cast<uint32_t>(parts_for(each))};
  if (arena.sizing() || channels == 0) return;
  if (lists) clear_each(gpu, launch.masked_count);
  gpu::launch(
      gpu, prepare,
      gpu::grid_for(max_of<int64_t>(channels * job.bins, lists ? pixels : 0), gpu::largest_block),
      launch);
  const int64_t blocks = ceil_div(channels, each) * launch.parts;
  with_real_type(job.map.dtype, [&]<class T>(T) {
    if (job.needs_extremes()) {
      gpu::launch(gpu, find_extremes<T>, {blocks, block_threads}, launch);
    }
    gpu::launch(gpu, shared ? count<T, true> : count<T, false>,
                {blocks, block_threads, shared ? sizeof(uint32_t) * each * job.bins : 0}, launch,
                gpu::fault_reporter(gpu, histogram_site));
  });
}

}  // namespace hotloop::match

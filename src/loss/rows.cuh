// The kernel for a row's loss and what is written from it. A team sums its slice with a running
// maximum, meets the teams that have the row's other parts, and writes its slice. No softmax is
// ever stored. About 12 instructions and two exponentials an element fit under the time of memory.
#pragma once

#include "core/cuda/fault.hpp"
#include "loss/cross_entropy.hpp"
#include "loss/slice.cuh"

namespace hotloop::loss {

inline constexpr int most_threads = 1024;

/// The most that lets two blocks share one of Hopper's multiprocessors, so that one loads while the
/// other computes. Smaller slices would cost more meetings between blocks.
inline constexpr int64_t preferred_slice_bytes = int64_t{110} * 1024;
inline constexpr int most_holding_threads = 512;

/// Threads for a block that holds this many vectors. With more, registers and not shared memory
/// would limit the blocks on a multiprocessor.
inline int holding_threads(int64_t vectors) {
  return static_cast<int>(
      lesser<int64_t>(round_up(ceil_div(vectors, 16), 64), most_holding_threads));
}

/// A kernel's arguments.
struct RowsLaunch {
  CrossEntropy job;
  const Totals* totals;  ///< Null if none are needed.
  float* losses;
  gpu::FaultReporter faults;
  int64_t part_vectors;
  int64_t teams = 0;  ///< Of those that hold rows. Each takes every so many.
};

/// A team for each row; but few, which soon end, if they are likely to find nothing to do.
inline int64_t holding_teams(const Cuda& gpu, const CrossEntropy& job, int parts) {
  return job.written_for_unit_scale ? lesser<int64_t>(job.rows(), 8 * gpu.multiprocessors / parts)
                                    : job.rows();
}

/// The sums of a warp's lanes together, given to all of them.
template <bool Spread>
__device__ Sums<float> across_warp(const Sums<float>& mine) {
  const float max = gpu::Warp::reduce(mine.max, [](float a, float b) { return fmaxf(a, b); });
  return {max, gpu::Warp::reduce(mine.sum * gpu::fast_exp(mine.max - max), gpu::Sum{}),
          Spread ? gpu::Warp::reduce(mine.spread, gpu::Sum{}) : 0};
}

/// The same for the sums that several warps have posted.
template <bool Spread>
__device__ Sums<float> across_posts(const float4* posts, int count) {
  Sums<float> mine;
#pragma unroll 1
  for (int i = gpu::Warp::rank(); i < count; i += gpu::warp_size) {
    const float4 post = posts[i];
    const float max = fmaxf(mine.max, post.x);
    mine = {max, mine.sum * gpu::fast_exp(mine.max - max) + post.y * gpu::fast_exp(post.x - max),
            mine.spread + post.z};
  }
  return across_warp<Spread>(mine);
}

/// Beyond a team's usual members, a row's has part(), begin(), and join(sums of a warp), which
/// gives the row's sums and is a barrier.
struct RowWarp : gpu::Warp {
  __device__ static int part() { return 0; }
  __device__ static void begin() {}

  template <bool Spread>
  __device__ static Sums<float> join(const Sums<float>& sums) {
    sync();
    return sums;
  }
};

struct RowBlock : gpu::Block {
  __device__ static int part() { return 0; }
  __device__ static void begin() { sync(); }  // The previous row's posts have been read.

  template <bool Spread>
  __device__ static Sums<float> join(const Sums<float>& sums) {
    __shared__ float4 posts[most_threads / gpu::warp_size];
    if (gpu::Warp::rank() == 0) posts[warp()] = {sums.max, sums.sum, sums.spread, 0};
    sync();
    return across_posts<Spread>(posts, warps());
  }
};

/// Adds some logits to a thread's sums. Their own sum is taken first, so that the running one does
/// not swallow small terms.
template <int Count>
__device__ void absorb(Sums<float>& sums, const Logits<Count>& logits) {
  float max = sums.max;
#pragma unroll
  for (const float z : logits.values) max = fmaxf(max, z);
  float sum = gpu::fast_exp(logits.values[0] - max);
#pragma unroll
  for (int i = 1; i < Count; ++i) sum += gpu::fast_exp(logits.values[i] - max);
  sums.sum = sums.sum * gpu::fast_exp(sums.max - max) + sum;
  sums.max = max;
}

template <class Team, class T, bool Held, bool General>
__device__ void process_row(const RowsLaunch& launch, int64_t row) {
  const CrossEntropy& job = launch.job;
  const T* const logits = job.logits.at<T>(row);
  T* const out = job.out.at<T>(row);
  const bool leader = Team::part() == 0 && Team::rank() == 0;
  const int64_t target = job.targets[row];

  if (const bool bad = job.is_bad(target); bad || job.is_ignored(target)) {
    const float value = bad ? not_a_number<float> : 0;
    if (job.writes() && !(bad && job.in_place))
      Peeling<Team, T>(out, job.classes, launch.part_vectors).fill(out, value);
    if (leader) job.set_loss(launch.losses, row, value);
    if (leader && bad && job.site != nullptr) launch.faults.report(row, target, job.classes);
    return;
  }

  const Slice<Team, T, Held> slice(logits, job.classes, launch.part_vectors);
  Team::begin();
  const auto softcap = static_cast<float>(job.softcap);
  const auto cap = [&](float z) {
    return General && softcap != 0 ? capped(z, softcap, [](float x) { return tanhf(x); }) : z;
  };
  const float target_logit = cap(widen(logits[target]));
  const Totals totals = launch.totals != nullptr ? *launch.totals : Totals{};

  Sums<float> mine;
  if (job.sums()) {
    slice.read([&]<int Count>(Logits<Count> some, int64_t column) {
#pragma unroll
      for (int i = 0; General && i < Count; ++i) {
        some.values[i] = cap(some.values[i]);
        if (job.smoothing != 0)
          mine.spread += weighted(job.weight<float>(column + i), target_logit - some.values[i]);
      }
      absorb(mine, some);
    });
  }
  // In place, this also puts every read of the target's logit before any write.
  const Sums<float> sums = Team::template join<General>(across_warp<General>(mine));
  const Row<float> result =
      job.sums() ? Row<float>(job, totals, row, target, target_logit, sums) : Row<float>(job);
  if (leader) job.set_loss(launch.losses, row, result.loss);
  if (!job.writes()) return;

  if (General && job.task == CrossEntropy::Task::log_softmax)
    return slice.write(out, [&](float z, int64_t) { return (z - result.max) - result.log_sum; });
  slice.write(out, [&](float z, int64_t column) {
    z = cap(z);
    float value = result.factor * gpu::fast_exp(z - result.max);
    if (General && job.smoothing != 0) value -= result.even * job.weight<float>(column);
    return General && softcap != 0 ? value * cap_slope(z, softcap) : value;
  });
  if (slice.place.owns(target))
    out[target] = narrow<T>(result.target_gradient(job, target, target_logit));
}

template <class Team, class T, bool General>
__global__ void __launch_bounds__(most_holding_threads, 2)
    hold_rows(const __grid_constant__ RowsLaunch launch) {
  if (launch.job.is_done()) return;
#pragma unroll 1
  for (int64_t row = Team::number(); row < launch.job.rows(); row += launch.teams)
    process_row<Team, T, true, General>(launch, row);
}

/// cross_entropy_hopper.cu. False if the rows are too long even for a cluster.
bool launch_on_clusters(const Cuda& gpu, RowsLaunch launch);

}  // namespace hotloop::loss

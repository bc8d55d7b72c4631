// Cross entropy and its gradient on a GPU, one row of logits at a time.
//
// The gradient needs the whole row's maximum and sum of exponentials, so a row takes two passes.
// The first finds both at once, by rescaling the sum whenever the maximum rises (Milakov and
// Gimelshein, "Online normalizer calculation for softmax", 2018). The second computes each
// exponential again, so the softmax is never stored.
//
//   logits --> slice --> each thread's --> each warp's --> the row's
//                |       max and sum                           |
//                +-------------> gradient <--------------------+
//
// Some lanes or a block take a whole row, or each block of a cluster takes a part; cross_entropy.cu
// chooses. Its threads take 16-byte vectors in turn (slice.cuh). Where the slice is held on chip
// between the passes, memory sees one read and one write. Bandwidth is then the bound: about 12
// instructions and two exponentials an element take less time than moving it.
#pragma once

#include "core/cuda/fault.hpp"
#include "loss/cross_entropy/cross_entropy.hpp"
#include "loss/cross_entropy/slice.cuh"
#include "loss/cross_entropy/totals.cuh"

namespace hotloop::loss {

/// Up to here a warp takes the row, and needs no barriers.
inline constexpr int64_t most_warp_row_bytes = 4096;

/// Threads for a block that reads this many vectors from memory.
inline int reading_threads(int64_t vectors, int most) {
  return static_cast<int>(min_of<int64_t>(round_up(ceil_div(vectors, 8), gpu::warp_size), most));
}

/// The largest slice that lets two blocks share one of Hopper's multiprocessors, so that one loads
/// while the other computes. Smaller slices would need more blocks to exchange each row's sums.
inline constexpr int64_t preferred_slice_bytes = int64_t{110} * 1024;
inline constexpr int most_holding_threads = 512;

/// Threads for a block that holds this many vectors. With more, registers and not shared memory
/// would limit the blocks on a multiprocessor.
inline int holding_threads(int64_t vectors) {
  return static_cast<int>(
      min_of<int64_t>(round_up(ceil_div(vectors, 16), 64), most_holding_threads));
}

/// A kernel's arguments.
struct RowsLaunch {
  CrossEntropy job;
  const Totals* totals;  ///< Null if none are needed, or if `counts_targets`.
  float* losses;
  gpu::FaultReporter faults;
  int64_t part_vectors = 0;
  int64_t teams = 0;            ///< Of those that hold rows. Each takes every so many.
  bool counts_targets = false;  ///< They are so few that each warp counts them, to save a launch.
};

/// How many teams to launch: usually one for each row. A gradient that is already written for a
/// scale of 1 seldom needs writing again, but only the GPU can tell. That call gets few teams,
/// which loop over the rows, so that it ends quickly if there is nothing to do.
inline int64_t holding_teams(const Cuda& gpu, const CrossEntropy& job, int parts) {
  return job.written_for_unit_scale ? min_of<int64_t>(job.rows(), 8 * gpu.multiprocessors / parts)
                                    : job.rows();
}

/// The sums over some of a row's logits. Label smoothing also needs their total class weight: when
/// the maximum rises by d, `spread` grows by d times that weight.
struct Partial : Sums<float> {
  float weight = 0;

  __device__ float spread_below(float higher) const {
    return spread + weighted(weight, higher - max);
  }
  __device__ float4 packed() const { return {max, sum, spread, weight}; }
};

/// The part of a team that is in one warp.
template <class Team>
using LanesOf =
    std::conditional_t<IsQuad<Team>, Quad, std::conditional_t<IsOctet<Team>, Octet, gpu::Warp>>;

/// The sums of a team's lanes in this warp together, given to all of them.
template <bool Spread, class Team = gpu::Warp>
__device__ Partial across_warp(const Partial& mine) {
  using Lanes = LanesOf<Team>;
  const float max = Lanes::reduce(mine.max, [](float a, float b) { return fmaxf(a, b); });
  return {{max, Lanes::reduce(mine.sum * gpu::fast_exp(mine.max - max), gpu::Sum{}),
           Spread ? Lanes::reduce(mine.spread_below(max), gpu::Sum{}) : 0},
          Spread ? Lanes::reduce(mine.weight, gpu::Sum{}) : 0};
}

/// The same for the sums that several warps have posted.
template <bool Spread>
__device__ Sums<float> combine_warp_sums(const float4* warp_sums, int count) {
  Partial mine;
#pragma unroll 1
  for (int i = gpu::Warp::rank(); i < count; i += gpu::warp_size) {
    const float4 packed = warp_sums[i];
    const Partial theirs{{packed.x, packed.y, packed.z}, packed.w};
    const float max = fmaxf(mine.max, theirs.max);
    mine = {
        {max,
         mine.sum * gpu::fast_exp(mine.max - max) + theirs.sum * gpu::fast_exp(theirs.max - max),
         mine.spread_below(max) + theirs.spread_below(max)},
        mine.weight + theirs.weight};
  }
  return across_warp<Spread>(mine);
}

/// A team that works on a row has three functions besides the usual ones. part() says which part of
/// the row it has, and begin() is called before each row. join() takes each warp's sums and returns
/// the whole row's; it is also a barrier for all who work on the row.
template <class Lanes>
struct RowLanes : Lanes {
  __device__ static int part() { return 0; }
  __device__ static void begin() {}

  template <bool Spread>
  __device__ static Sums<float> join(const Partial& sums) {
    Lanes::sync();
    return sums;
  }
};

using RowWarp = RowLanes<gpu::Warp>;
using RowOctet = RowLanes<Octet>;
using RowQuad = RowLanes<Quad>;

struct RowBlock : gpu::Block {
  __device__ static int part() { return 0; }
  __device__ static void begin() { sync(); }  // The previous row's warp sums have been read.

  template <bool Spread>
  __device__ static Sums<float> join(const Partial& sums) {
    __shared__ float4 warp_sums[most_threads / gpu::warp_size];
    if (gpu::Warp::rank() == 0) warp_sums[warp()] = sums.packed();
    sync();
    return combine_warp_sums<Spread>(warp_sums, warps());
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

/// What is done to a logit before the softmax: the scale, and then any cap.
template <bool General>
struct SoftCap {
  float gain;
  float cap;

  __device__ explicit SoftCap(const CrossEntropy& job)
      : gain(job.float_gain), cap(static_cast<float>(job.softcap)) {}

  __device__ float operator()(float z) const {
    if (!General) return z;
    // __fmul_rn keeps the product from being fused with the later subtraction of the row's maximum.
    // The maximum is a rounded product, which an unrounded one could exceed.
    return cap != 0 ? capped(z, gain, cap, [](float x) { return tanhf(x); }) : __fmul_rn(z, gain);
  }

  /// A gradient with respect to a capped logit, as one with respect to the logit.
  __device__ float back(float gradient, float z) const {
    return General && cap != 0 ? gradient * cap_slope(z, cap) : gradient;
  }
};

/// The first pass over a thread's part of a row, whose first column is `first_class`.
template <bool General, class AnySlice>
__device__ Partial sum_slice(const CrossEntropy& job, const AnySlice& slice, int64_t first_class) {
  const SoftCap<General> cap(job);
  Partial mine;
  slice.read([&]<int Count>(Logits<Count> some, int64_t column) {
    const Partial before = mine;
#pragma unroll
    for (float& z : some.values) z = cap(z);
    absorb(mine, some);
    if (!General || job.smoothing == 0) return;
    mine.spread = before.spread_below(mine.max);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float weight = job.weight<float>(first_class + column + i);
      mine.spread += weighted(weight, mine.max - some.values[i]);
      mine.weight += weight;
    }
  });
  return mine;
}

/// The second pass, over a row whose first column is class `first_class`. It treats the target like
/// any other class, so the caller must overwrite that entry.
template <bool General, class AnySlice, class T>
__device__ void write_gradient(const CrossEntropy& job, const Row<float>& row,
                               const AnySlice& slice, int64_t first_class, T* out) {
  const SoftCap<General> cap(job);
  slice.write(out, [&](float z, int64_t column) {
    z = cap(z);
    float value = row.factor * gpu::fast_exp(z - row.max);
    if (General && job.smoothing != 0) value -= row.even * job.weight<float>(first_class + column);
    return cap.back(value, z);
  });
}

template <class Lanes>
__device__ Totals totals_of(const RowsLaunch& launch) {
  if (!launch.counts_targets) return launch.totals != nullptr ? *launch.totals : Totals{};
  const CrossEntropy& job = launch.job;
  unsigned counted = 0;
#pragma unroll 4
  for (int row = Lanes::rank(); row < job.rows(); row += Lanes::size())
    counted += job.is_ignored(job.targets.listed(row)) ? 0 : 1;
  return {static_cast<double>(Lanes::reduce(counted, gpu::Sum{})), 0};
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

  const Totals totals = totals_of<LanesOf<Team>>(launch);
  const Slice<Team, T, Held> slice(logits, job.classes, launch.part_vectors);
  Team::begin();
  const SoftCap<General> cap(job);
  const float target_logit = cap(widen(logits[target]));

  const Partial mine = job.sums() ? sum_slice<General>(job, slice, 0) : Partial{};
  // In place, this also puts every read of the target's logit before any write.
  const Sums<float> sums = Team::template join<General>(across_warp<General, Team>(mine));
  const Row<float> result =
      job.sums() ? Row<float>(job, totals, row, target, target_logit, sums) : Row<float>(job);
  if (leader) job.set_loss(launch.losses, row, result.loss);
  if (!job.writes()) return;

  if (General && job.task == CrossEntropy::Task::log_softmax)
    return slice.write(out, [&](float z, int64_t) { return (z - result.max) - result.log_sum; });
  write_gradient<General>(job, result, slice, 0, out);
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

/// nll_backward.cu. False unless the arrays are dense and aligned.
bool launch_on_vectors(const Cuda& gpu, const RowsLaunch& launch);

}  // namespace hotloop::loss

// Sums over all the rows of a cross entropy. One block takes each, so that its order is fixed.
#pragma once

#include "core/cuda/team.cuh"
#include "loss/cross_entropy/cross_entropy.hpp"

namespace hotloop::loss {

inline constexpr int most_threads = 1024;

/// The sum of term(i) for i in [0, count). The block must have most_threads threads.
template <class Sum = double, class Term>
__device__ Sum block_sum(int64_t count, Term term) {
  Sum sum = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < count; i += most_threads) sum += term(i);
  return gpu::Block::reduce(sum, gpu::Sum{});
}

/// The sum of term(row, its target). One block is bound by latency, so it loads several targets
/// before it looks at any, which the general layout's loop would prevent.
template <class Sum = double, class Term>
__device__ Sum sum_over_targets(const Indices& targets, Term term) {
  constexpr int in_flight = 8;
  if (!targets.source.layout.is_even() || targets.count <= most_threads)
    return block_sum<Sum>(targets.count, [&](int64_t row) { return term(row, targets[row]); });
  Sum sum = 0;
  for (int64_t first = threadIdx.x; first < targets.count; first += in_flight * most_threads) {
    int64_t loaded[in_flight];
#pragma unroll
    for (int k = 0; k < in_flight; ++k)
      loaded[k] = targets.listed(min_of(first + k * most_threads, targets.count - 1));
#pragma unroll
    for (int k = 0; k < in_flight; ++k) {
      if (first + k * most_threads < targets.count)
        sum += term(first + k * most_threads, loaded[k]);
    }
  }
  return gpu::Block::reduce(sum, gpu::Sum{});
}

/// Each launches one block: the first computes Totals before the rows
/// are processed, and the second reduces their losses afterwards.
void launch_totals(const Cuda& gpu, const CrossEntropy& job, Totals* totals);
void launch_reduction(const Cuda& gpu, const CrossEntropy& job, const Totals* totals,
                      const float* losses);

}  // namespace hotloop::loss

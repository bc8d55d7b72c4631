// What a GPU's two teams for checking/team.hpp have in common. Unlike the CPU's, a thread has only
// one system, so a Value is a scalar.
#pragma once

#include "core/cuda/team.cuh"
#include "sparse/solve.hpp"

namespace hotloop::sparse {

/// A system's values of A. They come through the read-only path, which also lets the compiler move
/// these loads past stores.
template <class T>
__device__ T read_value(const Solve& job, int64_t system, int32_t position) {
  const T& element = job.values.at<T>(system, 0, position);
  if constexpr (is_complex<T>) {
    return {__ldg(&element.re), __ldg(&element.im)};
  } else {
    return __ldg(&element);
  }
}

template <class T>
__device__ T entry_of(const Solve& job, int64_t system, int32_t source) {
  return job.plan.matrix.value_of(
      source, [&](int32_t position) { return read_value<T>(job, system, position); });
}

/// More loads `InFlight` hide more latency, but take registers.
template <class T, int InFlight>
class Column {
 public:
  using Scalar = T;
  using Value = T;

  __device__ Column(const Solve& job, int64_t system) : job_(job), system_(system) {}

  __device__ static int lanes() { return 1; }
  __device__ int64_t system(int) const { return system_; }

  template <class Number>
  __device__ static Number in_lane(Number value, int) {
    return value;
  }

  __device__ T value(int32_t position) const { return read_value<T>(job_, system_, position); }
  __device__ static void begin_side(int64_t) {}

  // Past the end, a fetch is repeated and not skipped: a branch would keep them from overlapping.
  template <class Fetch, class Use>
  __device__ static void walk(int32_t begin, int32_t end, Fetch fetch, Use use, int32_t step = 1) {
#pragma unroll 1
    for (int32_t first = begin; first < end; first += InFlight * step) {
      decltype(fetch(first)) fetched[InFlight];
#pragma unroll
      for (int k = 0; k < InFlight; ++k)
        fetched[k] = fetch(first + k * step < end ? first + k * step : first);
#pragma unroll
      for (int k = 0; k < InFlight; ++k) {
        if (first + k * step < end) use(first + k * step, fetched[k]);
      }
    }
  }

 protected:
  // Adds to a slice's sums those of the `following` slices, which are `stride` lanes apart. They
  // are added from the last to the first, an order that can be kept however a line is spread over
  // lanes.
  __device__ static void add_following(int following, int stride, T& product, RealOf<T>& norm) {
#pragma unroll 1
    for (int turn = 1; __any_sync(~0U, turn <= following); ++turn) {
      const T more_product = gpu::shuffle_down(product, stride);
      const RealOf<T> more_norm = gpu::shuffle_down(norm, stride);
      if (turn == following) {
        product += more_product;
        norm += more_norm;
      }
    }
  }

  const Solve& job_;
  const int64_t system_;
};

}  // namespace hotloop::sparse

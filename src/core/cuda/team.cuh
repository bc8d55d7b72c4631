// Teams on a GPU: groups of threads that work on one item. Their reductions combine values in a
// fixed order and give every member the same bits, so members can branch on the result together.
#pragma once

#include "core/cuda/launch.cuh"

namespace hotloop::gpu {

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

/// For values that are not NaN.
struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return max_of(a, b);
  }
};

/// `Size` neighbouring lanes of a warp. Teams in one warp may diverge.
template <int Size>
struct Lanes {
  HOTLOOP_INLINE static constexpr int size() { return Size; }
  __device__ static int rank() { return threadIdx.x % Size; }
  __device__ static int64_t number() { return thread_number() / Size; }
  __device__ static void sync() { __syncwarp(members()); }

  template <class T, class Combine>
  __device__ static T reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < Size; distance *= 2) {
      value = combine(value, __shfl_xor_sync(members(), value, distance));
    }
    return value;
  }

 private:
  __device__ static unsigned members() {
    return (~0U >> (warp_size - Size)) << (threadIdx.x % warp_size / Size * Size);
  }
};

using Warp = Lanes<warp_size>;

/// Applies `exchange` to each 32-bit word of a value.
template <class T, class Exchange>
__device__ T by_words(T value, Exchange exchange) {
  struct Words {
    uint32_t at[sizeof(T) / 4];
  };
  auto words = bits_as<Words>(value);
#pragma unroll
  for (uint32_t& word : words.at) word = exchange(word);
  return bits_as<T>(words);
}

/// What another lane holds, of any type made of 32-bit words; and what the lane `distance` above
/// does.
template <class T>
__device__ T shuffle(T value, int lane) {
  return by_words(value, [=](uint32_t word) { return __shfl_sync(~0U, word, lane); });
}

template <class T>
__device__ T shuffle_down(T value, int distance) {
  return by_words(value, [=](uint32_t word) { return __shfl_down_sync(~0U, word, distance); });
}

/// The greatest value in a warp, from two hardware reductions.
__device__ inline uint64_t warp_max(uint64_t value) {
  const uint32_t high = __reduce_max_sync(~0U, static_cast<uint32_t>(value >> 32));
  const uint32_t low =
      __reduce_max_sync(~0U, value >> 32 == high ? static_cast<uint32_t>(value) : 0);
  return uint64_t{high} << 32 | low;
}

/// The same for numbers from +0 to infinity, which order as their bits do.
__device__ inline double warp_max_nonnegative(double value) {
  return bits_as<double>(warp_max(bits_as<uint64_t>(value)));
}

__device__ inline float warp_max_nonnegative(float value) {
  return bits_as<float>(__reduce_max_sync(~0U, bits_as<uint32_t>(value)));
}

/// A whole block, of whole warps.
struct Block {
  __device__ static int size() { return static_cast<int>(blockDim.x); }
  __device__ static int rank() { return static_cast<int>(threadIdx.x); }
  __device__ static int warps() { return static_cast<int>(blockDim.x / unsigned{warp_size}); }
  __device__ static int warp() { return static_cast<int>(threadIdx.x / unsigned{warp_size}); }
  __device__ static int64_t number() { return blockIdx.x; }
  __device__ static void sync() { __syncthreads(); }

  /// Combines the values of all of the block's threads. It is also a barrier.
  template <class T, class Combine>
  __device__ static T reduce(T value, Combine combine) {
    __shared__ T of_warp[warp_size];
    value = Warp::reduce(value, combine);
    __syncthreads();  // The previous reduction may still be reading.
    if (Warp::rank() == 0) of_warp[rank() / warp_size] = value;
    __syncthreads();
    value = of_warp[0];
#pragma unroll 4
    for (int i = 1; i < warps(); ++i) value = combine(value, of_warp[i]);
    return value;
  }

  template <class T>
  struct RunningSum {
    T before;  ///< Over the threads of lower rank.
    T all;
  };

  /// The prefix sum of an integer over the block's threads. It is also a barrier.
  template <class T>
  __device__ static RunningSum<T> running_sum(T value) {
    __shared__ T of_warp[warp_size];
    T through = value;
#pragma unroll
    for (int distance = 1; distance < warp_size; distance *= 2) {
      const T lower = __shfl_up_sync(~0U, through, distance);
      if (Warp::rank() >= distance) through += lower;
    }
    __syncthreads();  // The previous sum may still be reading.
    if (Warp::rank() == warp_size - 1) of_warp[warp()] = through;
    __syncthreads();
    RunningSum<T> sum{through - value, 0};
#pragma unroll 8
    for (int i = 0; i < warps(); ++i) {
      if (i < warp()) sum.before += of_warp[i];
      sum.all += of_warp[i];
    }
    return sum;
  }
};

}  // namespace hotloop::gpu

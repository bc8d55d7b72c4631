// Updates of a word that several threads share, on either device. Those of integers return what
// was there before. None orders any other access to memory.
#pragma once

#include "core/scalar.hpp"

namespace hotloop {

/// A value that the word has had, though perhaps not its latest.
HOTLOOP_INLINE uint64_t atomic_peek(const uint64_t* shared) {
#ifdef __CUDA_ARCH__
  return __ldcg(reinterpret_cast<const unsigned long long*>(shared));
#else
  return __atomic_load_n(shared, __ATOMIC_RELAXED);
#endif
}

template <class T>
HOTLOOP_INLINE T atomic_raise(T* shared, T value) {
#ifdef __CUDA_ARCH__
  static_assert(std::is_unsigned_v<T>);
  using Native = std::conditional_t<sizeof(T) == 8, unsigned long long, unsigned>;
  return atomicMax(reinterpret_cast<Native*>(shared), value);
#else
  T seen = __atomic_load_n(shared, __ATOMIC_RELAXED);
  while (value > seen && !__atomic_compare_exchange_n(shared, &seen, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
  return seen;
#endif
}

#ifdef __CUDACC__
/// Neither may be NaN. Floats order as their bits do, but backwards where they are negative.
__device__ inline void atomic_raise(float* shared, float value) {
  if (bits_as<int32_t>(value) >= 0) {
    atomicMax(reinterpret_cast<int32_t*>(shared), bits_as<int32_t>(value));
  } else {
    atomicMin(reinterpret_cast<uint32_t*>(shared), bits_as<uint32_t>(value));
  }
}
#endif

/// Writes `value` if the word is 0.
HOTLOOP_INLINE uint32_t atomic_claim(uint32_t* shared, uint32_t value) {
#ifdef __CUDA_ARCH__
  return atomicCAS(shared, 0, value);
#else
  uint32_t seen = __atomic_load_n(shared, __ATOMIC_RELAXED);
  if (seen == 0)
    __atomic_compare_exchange_n(shared, &seen, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return seen;
#endif
}

HOTLOOP_INLINE uint64_t atomic_add(uint64_t* shared, int64_t change) {
#ifdef __CUDA_ARCH__
  return atomicAdd(reinterpret_cast<unsigned long long*>(shared), change);
#else
  return __atomic_fetch_add(shared, change, __ATOMIC_RELAXED);
#endif
}

}  // namespace hotloop

// Updates of a word that several threads share, on either device. Their outcome does not depend on
// their order, and they order nothing else.
#pragma once

#include "core/scalar.hpp"

namespace hotloop {

template <class T>
HOTLOOP_INLINE void atomic_raise(T* shared, T value) {
#ifdef __CUDA_ARCH__
  static_assert(std::is_same_v<T, uint64_t>);
  atomicMax(reinterpret_cast<unsigned long long*>(shared), value);
#else
  T seen = __atomic_load_n(shared, __ATOMIC_RELAXED);
  while (value > seen && !__atomic_compare_exchange_n(shared, &seen, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
#endif
}

/// Returns what was there before.
HOTLOOP_INLINE uint64_t atomic_add(uint64_t* shared, int64_t change) {
#ifdef __CUDA_ARCH__
  return atomicAdd(reinterpret_cast<unsigned long long*>(shared), change);
#else
  return __atomic_fetch_add(shared, change, __ATOMIC_RELAXED);
#endif
}

}  // namespace hotloop

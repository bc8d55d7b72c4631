// Walking a row of any length by vectors, with one loop body for the whole ones and the remainder:
//
//   for_each_vector<float>(n, [&](auto at) { at.store(y, at.load(y) + a * at.load(x)); });
#pragma once

#include "core/simd/vec.hpp"

namespace hotloop::simd {
inline namespace HOTLOOP_ISA {

/// A whole vector, starting at element `index` of each row that it is given.
struct Whole {
  int64_t index;

  template <class T>
  HOTLOOP_INLINE auto load(const T* row) const {
    return simd::load(row + index);
  }

  template <class V, class T>
  HOTLOOP_INLINE static V or_else(V value, T) {
    return value;
  }

  template <class T, class V>
  HOTLOOP_INLINE void store(T* row, V value) const {
    simd::store(row + index, value);
  }
};

/// The last `count` elements, a vector at most. Memory past them is never touched.
struct Remainder {
  int64_t index;
  int count;

  /// The lanes past the end are 0.
  template <class T>
  HOTLOOP_INLINE auto load(const T* row) const {
    using V = decltype(simd::load(row));
#ifdef __AVX512F__
    if constexpr (sizeof(T) >= 4)
      return bits_as<V>(_mm512_maskz_loadu_epi32(mask<T>(), row + index));
    if constexpr (sizeof(T) == 2) {
      const __m256i packed = _mm256_maskz_loadu_epi16(mask<float>(), row + index);
      return simd::load(reinterpret_cast<const T*>(&packed));
    }
#elif defined(__AVX2__)
    if constexpr (sizeof(T) >= 4) {
      return bits_as<V>(_mm256_maskload_ps(reinterpret_cast<const float*>(row + index), mask<T>()));
    }
#endif
    T padded[sizeof(V) / sizeof(T)] = {};
    for (int lane = 0; lane < count; ++lane) padded[lane] = row[index + lane];
    return simd::load(padded);
  }

  /// A vector with `fill` in the lanes past the end.
  template <class T>
  HOTLOOP_INLINE Vec<T> or_else(std::type_identity_t<Vec<T>> value, T fill) const {
    const auto inside = lane_numbers() < static_cast<int>(count * sizeof(T) / 4);
    return bits_as<Vec<T>>(inside ? bits_as<Vec<int32_t>>(value)
                                  : bits_as<Vec<int32_t>>(broadcast(fill)));
  }

  template <class T, class V>
  HOTLOOP_INLINE void store(T* row, V value) const {
#ifdef __AVX512F__
    if constexpr (sizeof(T) >= 4) {
      return _mm512_mask_storeu_epi32(row + index, mask<T>(), bits_as<__m512i>(value));
    }
#elif defined(__AVX2__)
    if constexpr (sizeof(T) >= 4) {
      return _mm256_maskstore_ps(reinterpret_cast<float*>(row + index), mask<T>(),
                                 bits_as<__m256>(value));
    }
#endif
    T padded[sizeof(V) / sizeof(T)];
    simd::store(padded, value);
#ifdef __AVX512F__
    if constexpr (sizeof(T) == 2)
      return _mm256_mask_storeu_epi16(row + index, mask<float>(), _mm256_loadu_epi16(padded));
#endif
    for (int lane = 0; lane < count; ++lane) row[index + lane] = padded[lane];
  }

 private:
  static HOTLOOP_INLINE Vec<int32_t> lane_numbers() {
    constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return simd::load(numbers);
  }

  // Selects the 32-bit words that the elements occupy.
#ifdef __AVX512F__
  template <class T>
  HOTLOOP_INLINE __mmask16 mask() const {
    return (1U << (count * sizeof(T) / 4)) - 1;
  }
#elif defined(__AVX2__)
  template <class T>
  HOTLOOP_INLINE __m256i mask() const {
    return bits_as<__m256i>(lane_numbers() < static_cast<int>(count * sizeof(T) / 4));
  }
#endif
};

/// Calls `body(at)` over [0, length), in vectors of `T`. Vectors start at multiples of their width
/// in the row and not in memory, so a sum's bits do not depend on where the row was allocated.
template <class T, class Body>
HOTLOOP_INLINE void for_each_vector(int64_t length, Body body) {
  int64_t index = 0;
  for (; index + lanes<T> <= length; index += lanes<T>) body(Whole{index});
  if (index < length) body(Remainder{index, static_cast<int>(length - index)});
}

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::simd

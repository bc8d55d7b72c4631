// Vectors narrower than the instruction set's, for short rows. A masked load would do the same, but
// it may touch every cache line that a whole vector would.
#pragma once

#include "core/simd/vec.hpp"

namespace hotloop::simd {
inline namespace HOTLOOP_ISA {

/// `Count` is 1, which gives a scalar, or a power of two that fills from 16 bytes to a vector.
template <class Real, int Count>
using Few = std::conditional_t<Count == 1, Real, Vec<Real, Count * sizeof(Real)>>;

/// The 16-bit types give floats.
template <int Count, class T>
HOTLOOP_INLINE auto load_few(const T* from) {
  using Real = decltype(widen(T{}));
  using Values = Few<Real, Count>;
  if constexpr (Count == lanes<Real>) {
    return load(from);
  } else if constexpr (std::is_same_v<T, Real>) {
    Values values;
    __builtin_memcpy(&values, from, sizeof values);
    return values;
  } else if constexpr (Count == 1) {
#ifdef __F16C__
    if constexpr (std::is_same_v<T, Float16>) return _cvtsh_ss(from->bits);
#endif
    return widen(*from);
  } else {
#ifdef __AVX2__  // Without it, no vector is narrower than a whole one.
    const auto* const at = reinterpret_cast<const __m128i*>(from);
    if constexpr (std::is_same_v<T, Float16>) {
      if constexpr (Count == 4) return bits_as<Values>(_mm_cvtph_ps(_mm_loadl_epi64(at)));
      if constexpr (Count == 8) return bits_as<Values>(_mm256_cvtph_ps(_mm_loadu_si128(at)));
    } else if constexpr (Count == 4) {
      return bits_as<Values>(_mm_unpacklo_epi16(__m128i{}, _mm_loadl_epi64(at)));
    } else {
      return bits_as<Values>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(at)), 16));
    }
#endif
  }
}

template <class T, class Values, int Bytes = sizeof(Values)>
HOTLOOP_INLINE void store_few(T* to, Values values) {
  using Real = decltype(widen(T{}));
  constexpr int count = Bytes / sizeof(Real);
  if constexpr (count == lanes<Real>) {
    store(to, values);
  } else if constexpr (std::is_same_v<T, Real>) {
    __builtin_memcpy(to, &values, sizeof values);
  } else if constexpr (count == 1) {
#ifdef __F16C__
    if constexpr (std::is_same_v<T, Float16>) {
      to->bits = _cvtss_sh(values, _MM_FROUND_TO_NEAREST_INT);
      return;
    }
#endif
    *to = narrow<T>(values);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto rounded = round_to_bfloat16(bits_as<Vec<uint32_t, sizeof values>>(values));
    const auto packed = __builtin_convertvector(rounded, Vec<std::uint16_t, count * sizeof(T)>);
    __builtin_memcpy(to, &packed, sizeof packed);
  } else {
#ifdef __AVX2__
    __m128i packed;
    if constexpr (count == 4) packed = _mm_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
    if constexpr (count == 8) packed = _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
    __builtin_memcpy(to, &packed, count * sizeof(T));
#endif
  }
}

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::simd

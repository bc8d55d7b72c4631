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
#ifdef __F16C__
  } else if constexpr (std::is_same_v<T, Float16>) {
    Vec<std::uint16_t, 16> packed{};
    __builtin_memcpy(&packed, from, Count * sizeof(T));
    if constexpr (Count == 1) return _cvtsh_ss(from->bits);
    if constexpr (Count == 4) return bits_as<Values>(_mm_cvtph_ps(bits_as<__m128i>(packed)));
    if constexpr (Count == 8) return bits_as<Values>(_mm256_cvtph_ps(bits_as<__m128i>(packed)));
#endif
  } else if constexpr (Count == 1) {
    return widen(*from);
  } else if constexpr (std::is_same_v<T, Real>) {
    Values values;
    __builtin_memcpy(&values, from, sizeof values);
    return values;
  } else {
    static_assert(std::is_same_v<T, BFloat16>);
    Vec<std::uint16_t, Count * sizeof(T)> packed;
    __builtin_memcpy(&packed, from, sizeof packed);
    return bits_as<Values>(__builtin_convertvector(packed, Vec<uint32_t, sizeof(Values)>) << 16);
  }
}

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::simd

// Arithmetic on single values that both back ends need.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include "hotloop/core/arithmetic.hpp"
#include "hotloop/core/dtype.hpp"

namespace hotloop {

using std::int32_t;
using std::int64_t;
using std::uint32_t;
using std::uint64_t;

template <class T>
inline constexpr T infinity = std::numeric_limits<T>::infinity();
template <class T>
inline constexpr T not_a_number = std::numeric_limits<T>::quiet_NaN();
template <class T>
inline constexpr T largest = std::numeric_limits<T>::max();

template <class T>
HOTLOOP_INLINE constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
HOTLOOP_INLINE constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class To, class From>
HOTLOOP_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

HOTLOOP_INLINE float widen(float value) { return value; }
HOTLOOP_INLINE float widen(BFloat16 value) { return bits_as<float>(uint32_t{value.bits} << 16); }

/// The bfloat16 nearest to a float, ties to even, in the low half. Scalars or vectors of bits.
template <class Bits>
HOTLOOP_INLINE Bits round_to_bfloat16(Bits bits) {
  const Bits rounded = (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
  return (bits & 0x7FFFFFFFU) > 0x7F800000U ? (bits >> 16) | 0x40U : rounded;
}

template <class T>
HOTLOOP_INLINE T narrow(float value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<std::uint16_t>(round_to_bfloat16(bits_as<uint32_t>(value)))};
  } else {
    return value;
  }
}

/// Calls `body(T{})` for the listed type that `dtype` names. The front has checked that one does.
template <class... Types, class Body>
void with_dtype(DType dtype, Body body) {
  ((dtype == std::integral_constant<DType, dtype_of<Types>()>::value ? body(Types{}) : void()),
   ...);
}

}  // namespace hotloop

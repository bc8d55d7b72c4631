// Arithmetic on single values that both back ends need.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include "hotloop/core/dtype.hpp"
#include "hotloop/detail/core/arithmetic.hpp"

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

HOTLOOP_INLINE double widen(double value) { return value; }
HOTLOOP_INLINE float widen(float value) { return value; }
HOTLOOP_INLINE float widen(BFloat16 value) { return bits_as<float>(uint32_t{value.bits} << 16); }

/// The bfloat16 nearest to a float, ties to even, in the low half. Scalars or vectors of bits.
template <class Bits>
HOTLOOP_INLINE Bits round_to_bfloat16(Bits bits) {
  const Bits rounded = (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
  return (bits & 0x7FFFFFFFU) > 0x7F800000U ? (bits >> 16) | 0x40U : rounded;
}

/// The float16 nearest to a float, ties to even, in the low half. Scalars or vectors.
template <class Bits, class Floats>
HOTLOOP_INLINE Bits round_to_float16(Floats value) {
  const auto bits = bits_as<Bits>(value);
  const Bits size = bits & 0x7FFFFFFFU;
  // Floats near 0.5 are spaced as subnormal float16s are, so adding 0.5 does their rounding.
  const Bits small = bits_as<Bits>(bits_as<Floats>(size) + 0.5F) - 0x3F000000U;
  const Bits normal =
      min_of((size - 0x38000000U + 0xFFFU + ((size >> 13) & 1U)) >> 13, Bits{} + 0x7C00U);
  const Bits finite = size < 0x38800000U ? small : normal;
  return (size > 0x7F800000U ? Bits{} + 0x7E00U : finite) | (bits >> 16 & 0x8000U);
}

// This instruction is here, and not in cuda/ptx.cuh, because that file includes this one.
HOTLOOP_INLINE float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  float result = 0;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  return float16_value<float>(uint32_t{value.bits});
#endif
}

template <class T>
HOTLOOP_INLINE T narrow(decltype(widen(T{})) value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<std::uint16_t>(round_to_bfloat16(bits_as<uint32_t>(value)))};
  } else if constexpr (std::is_same_v<T, Float16>) {
    return {static_cast<std::uint16_t>(round_to_float16<uint32_t>(value))};
  } else {
    return value;
  }
}

/// Rounds to whichever of the two neighbouring floats has an odd last bit, unless the value is a
/// float already. Narrowing the result to 16 bits then gives what one rounding of the double would.
HOTLOOP_INLINE float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  const bool too_far = value > 0 ? nearest > value : nearest < value;
  const bool inexact = nearest > value || nearest < value;
  return bits_as<float>((bits_as<uint32_t>(nearest) - (too_far ? 1 : 0)) | (inexact ? 1 : 0));
}

/// Packs a value and an index into an integer, so that a maximum finds the greatest value and,
/// among equals, the lowest index. NaN ranks above everything. The result is never 0, which can
/// mean none.
template <class Real>
HOTLOOP_INLINE auto ranking(Real value, uint32_t index) {
  using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  using Wide = std::conditional_t<sizeof(Real) == 4, uint64_t, __uint128_t>;
  constexpr Bits sign = Bits{1} << (8 * sizeof(Bits) - 1);
  const auto bits = bits_as<Bits>(value + 0);  // Makes -0 into 0.
  const Bits order = !(value <= infinity<Real>) ? ~Bits{} : bits >= sign ? ~bits : bits | sign;
  return Wide{order} << 32 | ~index;
}

template <class Wide>
HOTLOOP_INLINE uint32_t index_of(Wide ranking) {
  return ~static_cast<uint32_t>(ranking);
}

/// An integer that orders as the float does: a ranking without the index. No float has the key 0.
HOTLOOP_INLINE uint32_t key_of(float value) { return ranking(value, 0) >> 32; }

HOTLOOP_INLINE float value_of_key(uint32_t key) {
  return bits_as<float>(key >> 31 != 0 ? key & 0x7FFFFFFF : ~key);
}

/// The float that was ranked.
HOTLOOP_INLINE float value_of(uint64_t ranking) {
  return value_of_key(static_cast<uint32_t>(ranking >> 32));
}

HOTLOOP_INLINE constexpr bool is_integer(DType dtype) {
  return dtype >= DType::int8 && dtype <= DType::uint64;
}

HOTLOOP_INLINE constexpr bool is_real(DType dtype) {
  return dtype >= DType::float16 && dtype <= DType::float64;
}

/// A one-to-one hash, by the constants of SplitMix64.
HOTLOOP_INLINE uint64_t scramble(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBU;
  return bits ^ bits >> 31;
}

/// The first index in [0, count) for which `reached` holds, where it holds from there on.
template <class Reached>
HOTLOOP_INLINE int64_t first_where(int64_t count, Reached reached) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = (low + count) / 2;
    if (reached(middle)) {
      count = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

/// The same in [begin, end), in a time that follows the answer's distance from `begin`.
template <class Reached>
HOTLOOP_INLINE int64_t gallop(int64_t begin, int64_t end, Reached reached) {
  int64_t step = 1;
  for (; step <= end - begin && !reached(begin + step - 1); step *= 2) begin += step;
  return begin +
         first_where(min_of(step - 1, end - begin), [&](int64_t i) { return reached(begin + i); });
}

/// Calls `body(T{})` for the listed type that `dtype` names. The front has checked that one does.
template <class... Types, class Body>
void with_dtype(DType dtype, Body body) {
  ((dtype == std::integral_constant<DType, dtype_of<Types>()>::value ? body(Types{}) : void()),
   ...);
}

}  // namespace hotloop

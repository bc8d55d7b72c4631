// Small functions that work on scalars and, lane by lane, on vectors. Not part of the public
// interface; they are here for the header-only kernels, and include no standard header.
#pragma once

#include "hotloop/core/inline.hpp"

namespace hotloop {

template <class T>
struct Same {
  using type = T;
};

/// If `b` is NaN, the result is `a`.
template <class T>
HOTLOOP_INLINE constexpr T min_of(T a, typename Same<T>::type b) {
  return b < a ? b : a;
}

/// If `b` is NaN, the result is `a`.
template <class T>
HOTLOOP_INLINE constexpr T max_of(T a, typename Same<T>::type b) {
  return b > a ? b : a;
}

template <class T>
HOTLOOP_INLINE constexpr T magnitude(T value) {
  return value < 0 ? -value : value;
}

template <class T>
HOTLOOP_INLINE constexpr T ceil_div(T value, typename Same<T>::type divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
HOTLOOP_INLINE constexpr T round_up(T value, typename Same<T>::type multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class To, class From>
HOTLOOP_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#ifdef __CUDACC_RTC__
  memcpy(&to, &from, sizeof to);
#else
  __builtin_memcpy(&to, &from, sizeof to);
#endif
  return to;
}

/// The float that a float16 in the low half stands for. Scalars or vectors.
template <class Floats, class Bits>
HOTLOOP_INLINE Floats float16_value(Bits bits) {
  const Bits size = (bits & 0x7FFFU) << 13;
  // For a subnormal, set the lowest normal exponent, and subtract the 2^-14 that this adds.
  const Bits small = bits_as<Bits>(bits_as<Floats>(size + 0x38800000U) - 0x1p-14F);
  const Bits normal = size >= 0x0F800000U ? size | 0x70000000U : size + 0x38000000U;
  return bits_as<Floats>((size < 0x00800000U ? small : normal) | (bits & 0x8000U) << 16);
}

/// 0 for a finite value and NaN for any other, so one sum tells whether all were finite.
template <class T>
HOTLOOP_INLINE constexpr T zero_if_finite(T value) {
  return value * 0;
}

template <class T>
HOTLOOP_INLINE constexpr bool is_finite(T value) {
  return zero_if_finite(value) == 0;
}

#ifdef __CUDA_ARCH__
HOTLOOP_INLINE float square_root(float value) { return __fsqrt_rn(value); }
HOTLOOP_INLINE double square_root(double value) { return __dsqrt_rn(value); }
#else
HOTLOOP_INLINE float square_root(float value) { return __builtin_sqrtf(value); }
HOTLOOP_INLINE double square_root(double value) { return __builtin_sqrt(value); }
#endif

template <class T>
inline constexpr T epsilon = sizeof(T) == 4 ? T(0x1p-23) : T(0x1p-52);

HOTLOOP_INLINE float positive_infinity() {
#ifdef __CUDA_ARCH__
  return __int_as_float(0x7F800000);
#else
  return __builtin_inff();
#endif
}

}  // namespace hotloop

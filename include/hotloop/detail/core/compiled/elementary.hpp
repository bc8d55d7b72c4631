// Elementary functions of a Real (see pack.hpp). A scalar's are the C library's, or CUDA's.
//
// For a pack, each reduces its argument to a short interval, and sums a Taylor series there, with
// no tables or branches. Each is within a few roundings of the truth unless it says otherwise, and
// treats a subnormal argument as 0.
#pragma once

#ifndef __CUDACC_RTC__
#include <math.h>  // NOLINT(modernize-deprecated-headers): for the overloads outside std.
#endif

#include "hotloop/detail/core/compiled/pack.hpp"
#include "hotloop/detail/core/compiled/unrolled.hpp"

namespace hotloop::compiled {

/// The sum of coefficient(k) x^k for k below Terms, by Horner's rule.
template <int Terms, class Real, class Coefficient>
HOTLOOP_INLINE Real polynomial(Real x, Coefficient coefficient) {
  Real sum = splat<Real>(coefficient(Terms - 1));
  unrolled<Terms - 1, 1, Terms>(
      [&](int k) { sum = sum * x + splat<Real>(coefficient(Terms - 2 - k)); });
  return sum;
}

HOTLOOP_INLINE constexpr double inverse_factorial(int k) {
  double product = 1;
  for (int factor = 2; factor <= k; ++factor) product *= factor;
  return 1 / product;
}

/// The layout of a Real's numbers.
template <class Real>
struct Format {
  using T = ScalarOf<Real>;
  using Word = Either<is_single<Real>, unsigned, unsigned long long>;
  using Bits = typename PackOf<Word, width_of<Real>>::type;

  static constexpr int fraction_bits = is_single<Real> ? 23 : 52;
  static constexpr int bias = is_single<Real> ? 127 : 1023;
  static constexpr Word sign = Word{1} << (8 * sizeof(Word) - 1);
  /// Adding this rounds a number to a whole one, which it leaves in the low bits.
  static constexpr T rounder = T(1.5) * (Word{1} << fraction_bits);
  /// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
  static constexpr T ln2_high = is_single<Real> ? T(0x1.62ep-1) : T(0x1.62e42feep-1);
  static constexpr T ln2_low = is_single<Real> ? T(3.19461849e-5) : T(1.9082149292705877e-10);
};

template <class Real>
HOTLOOP_INLINE Real copysign(Real size, Real sign) {
  using F = Format<Real>;
  using Bits = typename F::Bits;
  return bits_as<Real>((bits_as<Bits>(size) & ~F::sign) | (bits_as<Bits>(sign) & F::sign));
}

template <class Real>
HOTLOOP_INLINE Real abs(Real x) {
  if constexpr (Packed<Real>) {
    return copysign(x, Real{});
  } else {
    return ::fabs(x);
  }
}

/// In float32 on a GPU, this is within a rounding or two.
template <class Real>
HOTLOOP_INLINE Real sqrt(Real x) {
#ifdef __CUDA_ARCH__
  if constexpr (is_single<Real>) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return by_lane([](auto each) { return square_root(each); }, x);
}

/// In float32 on a GPU, this is within two roundings, and 0 for a divisor past 2^126.
template <class Real>
HOTLOOP_INLINE Real divide(Real a, Real b) {
#ifdef __CUDA_ARCH__
  if constexpr (is_single<Real>) return __fdividef(a, b);
#endif
  return a / b;
}

template <class Real>
HOTLOOP_INLINE Real reciprocal(Real x) {
  return divide(splat<Real>(1), x);
}

template <class Real>
HOTLOOP_INLINE Real inverse_sqrt(Real x) {
#ifdef __CUDA_ARCH__
  return ::rsqrt(x);
#else
  return 1 / sqrt(x);
#endif
}

/// (e^r - 1) / r, for |r| up to ln 2 / 2.
template <class Real>
HOTLOOP_INLINE Real exp_series(Real r) {
  return polynomial<(is_single<Real> ? 7 : 13)>(r, [](int k) { return inverse_factorial(k + 1); });
}

/// A pack's is 0 below -87 and infinite above 88, or in float64 below -708 and above 709. In
/// float32 on a GPU, the error is that of rounding x twice.
template <class Real>
HOTLOOP_INLINE Real exp(Real x) {
  if constexpr (Packed<Real>) {
    // With x = k ln 2 + r, e^x = 2^k e^r. A shift puts k and the bias in an exponent field.
    using F = Format<Real>;
    using T = typename F::T;
    constexpr T rounder = F::rounder + F::bias, limit = is_single<Real> ? 87 : 708;
    const Real shifted = x * T(1.4426950408889634) + rounder, k = shifted - rounder;
    const auto two_to_k = bits_as<Real>(bits_as<typename F::Bits>(shifted) << F::fraction_bits);
    const Real r = (x - k * F::ln2_high) - k * F::ln2_low;
    const Real value = (exp_series(r) * r + 1) * two_to_k;
    return x < -limit ? Real{} : x > limit + 1 ? splat<Real>(positive_infinity()) : value;
  } else {
#ifdef __CUDA_ARCH__
    if constexpr (is_single<Real>) {
      asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504F));
      return x;
    }
#endif
    return ::exp(x);
  }
}

template <class Real>
HOTLOOP_INLINE Real expm1(Real x) {
  if constexpr (Packed<Real>) {
    return abs(x) < ScalarOf<Real>(0.34) ? exp_series(x) * x : exp(x) - 1;
  } else {
    return ::expm1(x);
  }
}

template <class Real>
HOTLOOP_INLINE Real log(Real x) {
  if constexpr (Packed<Real>) {
    // With x = 2^k m and m within a factor sqrt 2 of 1, ln m = 2 artanh((m - 1) / (m + 1)).
    using F = Format<Real>;
    using Bits = typename F::Bits;
    const Bits one = bits_as<Bits>(splat<Real>(1)), least = bits_as<Bits>(splat<Real>(0.70710678));
    const Bits biased = (bits_as<Bits>(x) + (one - least)) >> F::fraction_bits;
    const auto m = bits_as<Real>(bits_as<Bits>(x) + one - (biased << F::fraction_bits));
    const Real k =
        bits_as<Real>(bits_as<Bits>(splat<Real>(F::rounder)) + biased) - (F::rounder + F::bias);
    const Real s = (m - 1) / (m + 1);
    const Real series =
        polynomial<(is_single<Real> ? 5 : 11)>(s * s, [](int j) { return 2.0 / (2 * j + 1); });
    const Real infinite = splat<Real>(positive_infinity());
    const Real value = k * F::ln2_high + (k * F::ln2_low + s * series);
    return x < 0                   ? zero_if_finite(infinite)
           : biased == 0 || x == 0 ? -infinite
           : x < infinite          ? value
                                   : x;
  } else {
    return ::log(x);
  }
}

template <class Real>
HOTLOOP_INLINE Real log1p(Real x) {
  if constexpr (Packed<Real>) {
    const Real sum = 1 + x, lost = (x - (sum - 1)) / sum;  // What rounding the sum took away.
    return log(sum) + (abs(lost) < 1 ? lost : Real{});
  } else {
    return ::log1p(x);
  }
}

/// A pack's error grows with |b ln a|.
template <class Real>
HOTLOOP_INLINE Real pow(Real a, Real b) {
  if constexpr (Packed<Real>) {
    const Real size = b == 0 || a == 1 ? splat<Real>(1) : exp(b * log(abs(a)));
    if (!any(a < 0)) return size;
    return a < 0 ? by_lane([](auto base, auto power) { return ::pow(base, power); }, a, b) : size;
  } else {
    return ::pow(a, b);
  }
}

/// sin(x + quarters pi / 2) for a pack.
template <int Quarters, class Real>
HOTLOOP_INLINE Real turned_sine(Real x) {
  using F = Format<Real>;
  using T = typename F::T;
  constexpr bool single = is_single<Real>;
  const Real shifted = x * T(0.6366197723675814) + F::rounder, k = shifted - F::rounder;
  // pi / 2 in three parts, of which the first two give exact products with any k below `limit`.
  constexpr T limit = single ? 4096 : 1 << 20;
  const Real r = x - k * T(single ? 0x1.92p0 : 0x1.921fb544p0) -
                 k * T(single ? 0x1.fb4p-12 : 0x1.0b4611a6p-34) -
                 k * T(single ? 0x1.4442d2p-24 : 0x1.3198a2e037073p-69);
  constexpr int terms = single ? 5 : 9;
  const Real sine =
      r * polynomial<terms>(-r * r, [](int j) { return inverse_factorial(2 * j + 1); });
  const Real cosine = polynomial<terms>(-r * r, [](int j) { return inverse_factorial(2 * j); });
  const auto quadrant = bits_as<typename F::Bits>(shifted) + Quarters;
  const Real size = (quadrant & 1) == 0 ? sine : cosine;
  const Real value = (quadrant & 2) == 0 ? size : -size;
  const auto is_far = abs(k) >= limit;
  if (!any(is_far)) return value;
  return is_far ? by_lane([](T far) { return Quarters == 0 ? ::sin(far) : ::cos(far); }, x) : value;
}

template <class Real>
HOTLOOP_INLINE Real sin(Real x) {
  if constexpr (Packed<Real>) {
    return turned_sine<0>(x);
  } else {
    return ::sin(x);
  }
}

template <class Real>
HOTLOOP_INLINE Real cos(Real x) {
  if constexpr (Packed<Real>) {
    return turned_sine<1>(x);
  } else {
    return ::cos(x);
  }
}

template <class Real>
HOTLOOP_INLINE Real tanh(Real x) {
  if constexpr (Packed<Real>) {
    const Real less_one = expm1(-2 * abs(x));
    return copysign(less_one / (2 + less_one), x);
  } else {
    return ::tanh(x);
  }
}

template <class Real>
HOTLOOP_INLINE Real atan(Real x) {
  if constexpr (Packed<Real>) {
    // The tangent of the distance to the nearest multiple of pi / 4 is at most tan(pi / 8).
    using T = ScalarOf<Real>;
    const Real size = abs(x), one = splat<Real>(1);
    const auto is_low = size<T(0.4142), is_high = size> T(2.4142);
    const Real r = (is_low    ? size
                    : is_high ? -one
                              : size - 1) /
                   (is_low    ? one
                    : is_high ? size
                              : size + 1);
    const Real series =
        polynomial<(is_single<Real> ? 9 : 20)>(-r * r, [](int j) { return 1.0 / (2 * j + 1); });
    return copysign(r * series + (is_low    ? Real{}
                                  : is_high ? one + 1
                                            : one) *
                                     T(0.7853981633974483),
                    x);
  } else {
    return ::atan(x);
  }
}

}  // namespace hotloop::compiled

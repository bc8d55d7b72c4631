// The exponential and tanh of a vector, for softmax.
//
// The float32 exp writes x as k ln 2 + r, with k whole and |r| <= ln 2 / 2, so that e^x = 2^k e^r.
// 2^k is made by putting k in a float's exponent field. For so small an r, the Taylor series of e^r
// up to r^7 is off by under 1e-8, so nearly all of the error is float32's own rounding. There are
// no tables or branches: every lane takes the same dozen or so multiply-adds.
//
// The float64 exp is the same with a longer series.
#pragma once

#include "core/simd/vec.hpp"
#include "core/tanh.hpp"

namespace hotloop::simd {
inline namespace HOTLOOP_ISA {

/// e^x, with a relative error under 3e-7. Exactly 1 at 0; 0 below -87, where the result would soon
/// be subnormal; infinite above 88; NaN for NaN.
HOTLOOP_INLINE Vec<float> exp(Vec<float> x) {
  // Adding 1.5 * 2^23 rounds x / ln 2 to the whole number k, and leaves k in the low bits. The 127
  // is the exponent's bias, so one shift then turns those bits into 2^k.
  constexpr float rounder = 0x1.8p23F + 127;
  const Vec<float> shifted = x * 1.44269504F + rounder;
  const Vec<float> k = shifted - rounder;
  const auto two_to_k = bits_as<Vec<float>>(bits_as<Vec<uint32_t>>(shifted) << 23);

  // The subtraction cancels most of x, so ln 2 comes in two parts. The first has so few bits that
  // its product with k is exact, and the second supplies the rest.
  const Vec<float> r = (x - k * 0x1.62ep-1F) - k * 3.19461849e-5F;

  Vec<float> series = r * (1.0F / 5040) + 1.0F / 720;
  series = series * r + 1.0F / 120;
  series = series * r + 1.0F / 24;
  series = series * r + 1.0F / 6;
  series = series * r + 0.5F;
  series = series * r + 1.0F;
  series = series * r + 1.0F;
  return x < -87.0F ? Vec<float>{} : x > 88.0F ? broadcast(infinity<float>) : series * two_to_k;
}

/// tanh x, with a relative error under 3e-7.
HOTLOOP_INLINE Vec<float> tanh(Vec<float> x) {
  const Vec<float> decay = exp(-2 * magnitude(x));
  return tanh_of(x, decay / (1 + decay));
}

/// e^r - 1 for |r| <= ln 2 / 2, by the Taylor series up to r^13, which is off by under 1e-17.
HOTLOOP_INLINE Vec<double> small_exp_less_one(Vec<double> r) {
  double coefficient = 1.0 / 6227020800;
  Vec<double> series = broadcast(coefficient);
#pragma GCC unroll 12
  for (int power = 13; power > 1; --power) series = series * r + (coefficient *= power);
  return series * r;
}

/// e^x, with a relative error under 1e-15. It is 0 below -708, and infinite above 709.
HOTLOOP_INLINE Vec<double> exp(Vec<double> x) {
  constexpr double rounder = 0x1.8p52 + 1023;
  const Vec<double> shifted = x * 1.4426950408889634 + rounder;
  const Vec<double> k = shifted - rounder;
  const auto two_to_k = bits_as<Vec<double>>(bits_as<Vec<uint64_t>>(shifted) << 52);
  const Vec<double> r = (x - k * 0x1.62e42feep-1) - k * 1.9082149292705877e-10;
  const Vec<double> value = (1 + small_exp_less_one(r)) * two_to_k;
  return x < -708 ? Vec<double>{} : x > 709 ? broadcast(infinity<double>) : value;
}

/// tanh x, with a relative error under 2e-15.
HOTLOOP_INLINE Vec<double> tanh(Vec<double> x) {
  const Vec<double> power = -2 * magnitude(x);
  const Vec<double> less_one = power > -0.34 ? small_exp_less_one(power) : exp(power) - 1;
  const Vec<double> size = -less_one / (2 + less_one);
  return x < 0 ? -size : size;
}

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::simd

// The exponential, for softmax.
#pragma once

#include "core/simd/vec.hpp"

namespace hotloop::simd {
inline namespace HOTLOOP_ISA {

/// e^x for x <= 0, with a relative error under 3e-7. Exactly 1 at 0; 0 below -87, where the result
/// would soon be subnormal; NaN for NaN.
HOTLOOP_INLINE Vec<float> exp_nonpositive(Vec<float> x) {
  // x = k ln 2 + r, with k whole and |r| <= ln 2 / 2. Adding 1.5 * 2^23 rounds to a whole number
  // and leaves it in the low bits, here with the exponent's bias already added.
  constexpr float rounder = 0x1.8p23F + 127;
  const Vec<float> shifted = x * 1.44269504F + rounder;
  const Vec<float> k = shifted - rounder;
  const auto two_to_k = bits_as<Vec<float>>(bits_as<Vec<uint32_t>>(shifted) << 23);

  // ln 2 in two parts; the first is short enough for its product with k to be exact.
  const Vec<float> r = (x - k * 0x1.62ep-1F) - k * 3.19461849e-5F;

  Vec<float> series = r * (1.0F / 5040) + 1.0F / 720;
  series = series * r + 1.0F / 120;
  series = series * r + 1.0F / 24;
  series = series * r + 1.0F / 6;
  series = series * r + 0.5F;
  series = series * r + 1.0F;
  series = series * r + 1.0F;
  return x < -87.0F ? Vec<float>{} : series * two_to_k;
}

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::simd

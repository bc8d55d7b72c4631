// The exponential and tanh of a vector, for softmax.
#pragma once

#include "core/simd/vec.hpp"
#include "core/tanh.hpp"
#include "hotloop/detail/core/compiled/elementary.hpp"

namespace hotloop::simd {
inline namespace HOTLOOP_ISA {

using compiled::exp;

/// tanh x, with a relative error under 3e-7.
HOTLOOP_INLINE Vec<float> tanh(Vec<float> x) {
  const Vec<float> decay = exp(-2 * magnitude(x));
  return tanh_of(x, decay / (1 + decay));
}

/// tanh x, with a relative error under 2e-15.
HOTLOOP_INLINE Vec<double> tanh(Vec<double> x) { return compiled::tanh(x); }

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::simd

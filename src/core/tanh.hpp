// The float32 tanh of a scalar or a vector, with no branch, for both devices.
#pragma once

#include "core/scalar.hpp"

namespace hotloop {

/// tanh |x| = 1 - 2 tail, where the caller gives tail = e / (1 + e) with e = exp(-2 |x|). Near 0
/// that subtraction cancels, so the Taylor series takes over.
template <class Floats>
HOTLOOP_INLINE Floats tanh_of(Floats x, Floats tail) {
  const Floats square = x * x;
  Floats series = square * -1.45583439e-3F + 21844.0F / 6081075;
  series = series * square - 1382.0F / 155925;
  series = series * square + 62.0F / 2835;
  series = series * square - 17.0F / 315;
  series = series * square + 2.0F / 15;
  series = series * square - 1.0F / 3;
  const Floats far = 1 - 2 * tail;
  const Floats near = x + x * square * series;
  return square < 0.3F ? near : x < 0 ? -far : far;
}

}  // namespace hotloop

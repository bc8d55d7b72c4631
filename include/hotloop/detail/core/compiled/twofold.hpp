// Twice the precision of a Real (see pack.hpp), as the unrounded sum of two. It follows Dekker, "A
// floating-point technique for extending the available precision" (1971). A sum's error is a few
// times epsilon squared of its larger operand, and a product's of itself.
//
// The free functions also take a plain Real, so that one algorithm can work in either precision.
#pragma once

#include "hotloop/detail/core/compiled/elementary.hpp"

namespace hotloop::compiled {

template <class Real>
struct Twofold {
  Real high;
  Real low;

  Twofold() = default;
  HOTLOOP_INLINE Twofold(Real high, Real low = Real{}) : high(high), low(low) {}

  HOTLOOP_INLINE static Twofold product(Real a, Real b) {
#ifdef __CUDA_ARCH__
    // Fusing this product into a later sum would leave `low` with the wrong error.
    const Real rounded = is_single<Real> ? Real(__fmul_rn(a, b)) : Real(__dmul_rn(a, b));
#else
    const Real rounded = a * b;
#endif
    return {rounded, by_lane([](auto... each) { return ::fma(each...); }, a, b, -rounded)};
  }

  HOTLOOP_INLINE friend Twofold operator+(const Twofold& a, const Twofold& b) {
    const Real sum = a.high + b.high, from_b = sum - a.high;
    return tidy(sum, (a.high - (sum - from_b)) + (b.high - from_b) + (a.low + b.low));
  }

  HOTLOOP_INLINE friend Twofold operator-(const Twofold& a, const Twofold& b) {
    return a + Twofold(-b.high, -b.low);
  }

  HOTLOOP_INLINE friend Twofold operator*(const Twofold& a, const Twofold& b) {
    const Twofold leading = product(a.high, b.high);
    return {leading.high, leading.low + a.high * b.low + a.low * b.high};
  }

  HOTLOOP_INLINE friend Twofold reciprocal(const Twofold& a) {
    const Real first = reciprocal(a.high);
    return tidy(first, first * (Twofold(splat<Real>(1)) - a * first).high);
  }

 private:
  HOTLOOP_INLINE static Twofold tidy(Real high, Real low) {
    const Real sum = high + low;
    return {sum, low - (sum - high)};
  }
};

template <class Real>
HOTLOOP_INLINE Real rounded(const Real& value) {
  return value;
}

template <class Real>
HOTLOOP_INLINE Real rounded(const Twofold<Real>& value) {
  return value.high;
}

template <class Real>
HOTLOOP_INLINE void add_product(Real& sum, Real a, Real b) {
  sum += a * b;
}

template <class Real>
HOTLOOP_INLINE void add_product(Twofold<Real>& sum, Real a, Real b) {
  sum = sum + Twofold<Real>::product(a, b);
}

/// Applies `function` to the Reals that make up numbers, as to move them between lanes.
template <class Function, class Real, class... More>
HOTLOOP_INLINE Real by_part(Function function, const Real& first, const More&... more) {
  return function(first, more...);
}

template <class Function, class Real, class... More>
HOTLOOP_INLINE Twofold<Real> by_part(Function function, const Twofold<Real>& first,
                                     const More&... more) {
  return {function(first.high, more.high...), function(first.low, more.low...)};
}

template <class Mask, class Number>
HOTLOOP_INLINE Number select(Mask mask, const Number& a, const Number& b) {
  return by_part([&](auto yes, auto no) { return mask ? yes : no; }, a, b);
}

}  // namespace hotloop::compiled

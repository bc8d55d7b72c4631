// Dual numbers, for forward-mode differentiation: a value with its derivatives by N variables.
// lbfgs/dual.hpp lists the functions that users may rely on.
#pragma once

#include "hotloop/detail/core/compiled/special.hpp"

namespace hotloop::compiled {
// A namespace of its own, so that a user's call on a Dual finds none of our other functions.
namespace dual {

template <class T, int N>
struct Dual {
  T value = 0;
  T slopes[N] = {};

  Dual() = default;
  HOTLOOP_INLINE Dual(T constant) : value(constant) {}

  HOTLOOP_INLINE friend Dual operator+(const Dual& a) { return a; }
  HOTLOOP_INLINE friend Dual operator-(const Dual& a) { return a.scaled(-a.value, -1); }

  HOTLOOP_INLINE friend Dual operator+(const Dual& a, const Dual& b) {
    return mixed(a.value + b.value, 1, a, 1, b);
  }
  HOTLOOP_INLINE friend Dual operator-(const Dual& a, const Dual& b) {
    return mixed(a.value - b.value, 1, a, -1, b);
  }
  HOTLOOP_INLINE friend Dual operator*(const Dual& a, const Dual& b) {
    return mixed(a.value * b.value, b.value, a, a.value, b);
  }
  HOTLOOP_INLINE friend Dual operator/(const Dual& a, const Dual& b) {
    const T quotient = a.value / b.value;
    return a.scaled(quotient, 1 / b.value) + b.fading(0, -quotient / b.value);
  }

  HOTLOOP_INLINE friend Dual operator+(const Dual& a, T b) { return a.scaled(a.value + b, 1); }
  HOTLOOP_INLINE friend Dual operator-(const Dual& a, T b) { return a.scaled(a.value - b, 1); }
  HOTLOOP_INLINE friend Dual operator*(const Dual& a, T b) { return a.scaled(a.value * b, b); }
  HOTLOOP_INLINE friend Dual operator/(const Dual& a, T b) { return a.scaled(a.value / b, 1 / b); }
  HOTLOOP_INLINE friend Dual operator+(T a, const Dual& b) { return b + a; }
  HOTLOOP_INLINE friend Dual operator-(T a, const Dual& b) { return b.scaled(a - b.value, -1); }
  HOTLOOP_INLINE friend Dual operator*(T a, const Dual& b) { return b * a; }
  HOTLOOP_INLINE friend Dual operator/(T a, const Dual& b) {
    const T quotient = a / b.value;
    return b.fading(quotient, -quotient / b.value);
  }

  template <class Other>
  HOTLOOP_INLINE Dual& operator+=(const Other& b) {
    return *this = *this + b;
  }
  template <class Other>
  HOTLOOP_INLINE Dual& operator-=(const Other& b) {
    return *this = *this - b;
  }
  template <class Other>
  HOTLOOP_INLINE Dual& operator*=(const Other& b) {
    return *this = *this * b;
  }
  template <class Other>
  HOTLOOP_INLINE Dual& operator/=(const Other& b) {
    return *this = *this / b;
  }

  HOTLOOP_INLINE friend bool operator==(const Dual& a, const Dual& b) { return a.value == b.value; }
  HOTLOOP_INLINE friend bool operator<(const Dual& a, const Dual& b) { return a.value < b.value; }
  HOTLOOP_INLINE friend bool operator<=(const Dual& a, const Dual& b) { return a.value <= b.value; }
  HOTLOOP_INLINE friend bool operator>(const Dual& a, const Dual& b) { return a.value > b.value; }
  HOTLOOP_INLINE friend bool operator>=(const Dual& a, const Dual& b) { return a.value >= b.value; }

  HOTLOOP_INLINE friend Dual abs(const Dual& a) { return a.value < 0 ? -a : a; }
  HOTLOOP_INLINE friend Dual fabs(const Dual& a) { return abs(a); }
  // Unlike the C functions, these pass a NaN on, so that the search can back off from it.
  HOTLOOP_INLINE friend Dual fmin(const Dual& a, const Dual& b) {
    return b < a || ::isnan(b.value) ? b : a;
  }
  HOTLOOP_INLINE friend Dual fmax(const Dual& a, const Dual& b) { return -fmin(-a, -b); }
  HOTLOOP_INLINE friend Dual min(const Dual& a, const Dual& b) { return fmin(a, b); }
  HOTLOOP_INLINE friend Dual max(const Dual& a, const Dual& b) { return fmax(a, b); }
  HOTLOOP_INLINE friend Dual floor(const Dual& a) { return ::floor(a.value); }
  HOTLOOP_INLINE friend Dual copysign(const Dual& a, const Dual& b) {
    return ::copysign(T(1), a.value) == ::copysign(T(1), b.value) ? a : -a;
  }
  HOTLOOP_INLINE friend Dual fmod(const Dual& a, const Dual& b) {
    const T rest = ::fmod(a.value, b.value);
    return mixed(rest, 1, a, -::rint((a.value - rest) / b.value), b);
  }
  HOTLOOP_INLINE friend bool isnan(const Dual& a) { return ::isnan(a.value); }
  HOTLOOP_INLINE friend bool isfinite(const Dual& a) { return is_finite(a.value); }

  HOTLOOP_INLINE friend Dual sqrt(const Dual& a) {
    const T root = ::sqrt(a.value);
    return a.steep(root, T(0.5) / root);
  }
  HOTLOOP_INLINE friend Dual cbrt(const Dual& a) {
    const T root = ::cbrt(a.value);
    return a.steep(root, 1 / (3 * root * root));
  }
  HOTLOOP_INLINE friend Dual exp(const Dual& a) {
    const T power = ::exp(a.value);
    return a.scaled(power, power);
  }
  HOTLOOP_INLINE friend Dual exp2(const Dual& a) {
    const T power = ::exp2(a.value);
    return a.scaled(power, power * T(0.6931471805599453));
  }
  HOTLOOP_INLINE friend Dual expm1(const Dual& a) {
    return a.scaled(::expm1(a.value), ::exp(a.value));
  }
  HOTLOOP_INLINE friend Dual log(const Dual& a) { return a.scaled(::log(a.value), 1 / a.value); }
  HOTLOOP_INLINE friend Dual log2(const Dual& a) { return log(a) * T(1.4426950408889634); }
  HOTLOOP_INLINE friend Dual log10(const Dual& a) { return log(a) * T(0.4342944819032518); }
  HOTLOOP_INLINE friend Dual log1p(const Dual& a) {
    return a.scaled(::log1p(a.value), 1 / (1 + a.value));
  }
  HOTLOOP_INLINE friend Dual pow(const Dual& a, T b) {
    if (b == 2) return a * a;
    return a.steep(::pow(a.value, b), b == 0 ? 0 : b * ::pow(a.value, b - 1));
  }
  HOTLOOP_INLINE friend Dual pow(T a, const Dual& b) {
    const T power = ::pow(a, b.value);
    return b.steep(power, power == 0 ? 0 : power * ::log(a));
  }
  HOTLOOP_INLINE friend Dual pow(const Dual& a, const Dual& b) {
    const Dual by_base = pow(a, b.value);
    return mixed(by_base.value, 1, by_base, 1, pow(a.value, b));
  }

  HOTLOOP_INLINE friend Dual sin(const Dual& a) { return a.scaled(::sin(a.value), ::cos(a.value)); }
  HOTLOOP_INLINE friend Dual cos(const Dual& a) {
    return a.scaled(::cos(a.value), -::sin(a.value));
  }
  HOTLOOP_INLINE friend Dual tan(const Dual& a) {
    const T tangent = ::tan(a.value);
    return a.scaled(tangent, 1 + tangent * tangent);
  }
  HOTLOOP_INLINE friend Dual asin(const Dual& a) {
    return a.steep(::asin(a.value), 1 / ::sqrt((1 - a.value) * (1 + a.value)));
  }
  HOTLOOP_INLINE friend Dual acos(const Dual& a) {
    return a.steep(::acos(a.value), -1 / ::sqrt((1 - a.value) * (1 + a.value)));
  }
  HOTLOOP_INLINE friend Dual atan(const Dual& a) {
    return a.scaled(::atan(a.value), 1 / (1 + a.value * a.value));
  }
  HOTLOOP_INLINE friend Dual atan2(const Dual& y, const Dual& x) {
    const T square = x.value * x.value + y.value * y.value;
    return mixed(::atan2(y.value, x.value), x.value / square, y, -y.value / square, x);
  }
  HOTLOOP_INLINE friend Dual hypot(const Dual& a, const Dual& b) {
    const T length = ::hypot(a.value, b.value);
    return length == 0 ? Dual() : mixed(length, a.value / length, a, b.value / length, b);
  }
  HOTLOOP_INLINE friend Dual sinh(const Dual& a) {
    return a.scaled(::sinh(a.value), ::cosh(a.value));
  }
  HOTLOOP_INLINE friend Dual cosh(const Dual& a) {
    return a.scaled(::cosh(a.value), ::sinh(a.value));
  }
  HOTLOOP_INLINE friend Dual tanh(const Dual& a) {
    const T tangent = ::tanh(a.value);
    return a.scaled(tangent, 1 - tangent * tangent);
  }
  HOTLOOP_INLINE friend Dual asinh(const Dual& a) {
    return a.scaled(::asinh(a.value), 1 / ::hypot(a.value, T(1)));
  }
  HOTLOOP_INLINE friend Dual acosh(const Dual& a) {
    return a.steep(::acosh(a.value), 1 / ::sqrt((a.value - 1) * (a.value + 1)));
  }
  HOTLOOP_INLINE friend Dual atanh(const Dual& a) {
    return a.scaled(::atanh(a.value), 1 / ((1 - a.value) * (1 + a.value)));
  }
  HOTLOOP_INLINE friend Dual erfc(const Dual& a) { return erf(a).scaled(::erfc(a.value), -1); }
  HOTLOOP_INLINE friend Dual erf(const Dual& a) {
    return a.scaled(::erf(a.value), T(1.1283791670955126) * ::exp(-a.value * a.value));
  }
  HOTLOOP_INLINE friend Dual lgamma(const Dual& a) {
    return a.scaled(::lgamma(a.value), digamma(a.value));
  }

 private:
  // The chain rule: a function's result, given its derivative by this number.
  HOTLOOP_INLINE Dual scaled(T result, T derivative) const {
    Dual out(result);
    unrolled<N>([&](int i) { out.slopes[i] = derivative * slopes[i]; });
    return out;
  }

  // The same for a derivative that may be infinite at an ordinary point, as in sqrt(0). A slope of
  // 0 stays 0, where multiplying would make it NaN.
  HOTLOOP_INLINE Dual steep(T result, T derivative) const {
    Dual out(result);
    unrolled<N>([&](int i) { out.slopes[i] = slopes[i] == 0 ? 0 : derivative * slopes[i]; });
    return out;
  }

  // The same for a derivative that vanishes as this number overflows, as in 1 / (1 + exp(z)). A
  // derivative of 0 gives slopes of 0, even from infinite ones.
  HOTLOOP_INLINE Dual fading(T result, T derivative) const {
    return derivative == 0 ? Dual(result) : scaled(result, derivative);
  }

  // The chain rule for a function of two numbers, given its derivative by each.
  HOTLOOP_INLINE static Dual mixed(T result, T by_a, const Dual& a, T by_b, const Dual& b) {
    Dual out(result);
    unrolled<N>([&](int i) { out.slopes[i] = by_a * a.slopes[i] + by_b * b.slopes[i]; });
    return out;
  }
};

}  // namespace dual

using dual::Dual;

}  // namespace hotloop::compiled

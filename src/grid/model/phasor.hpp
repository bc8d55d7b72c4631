// Complex numbers on either device, laid out as complex128 is.
#pragma once

#include <cmath>

#include "core/scalar.hpp"

namespace hotloop::grid {

struct Phasor {
  double re;
  double im;

  HOTLOOP_INLINE static Phasor polar(double length, double radians) {
    return {length * std::cos(radians), length * std::sin(radians)};
  }

  HOTLOOP_INLINE Phasor operator+(Phasor b) const { return {re + b.re, im + b.im}; }
  HOTLOOP_INLINE Phasor operator-(Phasor b) const { return {re - b.re, im - b.im}; }
  HOTLOOP_INLINE Phasor operator*(double b) const { return {re * b, im * b}; }
  HOTLOOP_INLINE Phasor operator*(Phasor b) const {
    return {re * b.re - im * b.im, re * b.im + im * b.re};
  }
  HOTLOOP_INLINE void operator+=(Phasor b) { *this = *this + b; }

  HOTLOOP_INLINE Phasor conjugate() const { return {re, -im}; }
  HOTLOOP_INLINE Phasor times_j() const { return {-im, re}; }
  HOTLOOP_INLINE double squared_length() const { return re * re + im * im; }
  HOTLOOP_INLINE double length() const { return square_root(squared_length()); }
  HOTLOOP_INLINE Phasor direction() const { return *this * (1 / length()); }
};

}  // namespace hotloop::grid

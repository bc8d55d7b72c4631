// Complex numbers on either device.
#pragma once

#include <cmath>

#include "core/scalar.hpp"

namespace hotloop::grid {

/// Aligned, so that a GPU gathers one by a single load.
struct alignas(16) Phasor {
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

/// An element of the caller's complex128 arrays, which may be aligned only to a double.
struct Complex128 {
  double re;
  double im;

  HOTLOOP_INLINE operator Phasor() const { return {re, im}; }
  HOTLOOP_INLINE static Complex128 of(Phasor value) { return {value.re, value.im}; }
};

}  // namespace hotloop::grid

// Special functions of a Real (see pack.hpp), where the C library has none or is slow on a pack.
#pragma once

#include "hotloop/detail/core/compiled/elementary.hpp"

namespace hotloop::compiled {

/// exp(x^2) erfc(x) for x >= 0, within a few roundings. As in Shepherd and Laframboise, "Chebyshev
/// approximation of (1 + 2x) exp(x^2) erfc x in 0 <= x < infinity" (1981), that product is a smooth
/// function of (x - 3) / (x + 3). These are its Chebyshev interpolants, as powers.
template <class Real>
HOTLOOP_INLINE Real scaled_tail(Real x) {
  const Real t = 1 - 6 / (x + 3);
  if constexpr (is_single<Real>) {
    return polynomial<11>(t,
                          [](int k) {
                            constexpr double coefficients[] = {
                                1.25300806,    -0.135620214,    -0.0475622517, 0.129627175,
                                -0.119274519,  0.0684107595,    -0.0237656922, 0.00228495215,
                                0.00187749465, -0.000513159436, -9.35106292e-5};
                            return coefficients[k];
                          }) /
           (1 + 2 * x);
  } else {
    return polynomial<24>(
               t,
               [](int k) {
                 constexpr double coefficients[] = {
                     1.2530080582697295,      -0.13562110612458119,    -0.047562294353418972,
                     0.12964515870276262,     -0.11927366341681595,    0.068308027343921441,
                     -0.023770514890662271,   0.002529391816799663,    0.0018886900908332906,
                     -0.00077983227727425471, -0.00010515828085467254, 0.00012509937435915821,
                     4.9440312148829276e-6,   -2.0100627664406106e-5,  -7.1861493963036222e-7,
                     3.4725202800655187e-6,   3.3649033965298255e-7,   -6.1677094935509635e-7,
                     -1.2038713923616525e-7,  1.0195717375790894e-7,   2.7779061599708633e-8,
                     -1.3361953304404018e-8,  -3.169592039553522e-9,   9.9488209475371958e-10};
                 return coefficients[k];
               }) /
           (1 + 2 * x);
  }
}

template <class Real>
HOTLOOP_INLINE Real erfcx(Real x) {
  const Real tail = scaled_tail(abs(x));
  return x < 0 ? 2 * exp(x * x) - tail : tail;
}

/// A pack's error grows with x^2.
template <class Real>
HOTLOOP_INLINE Real erfc(Real x) {
  if constexpr (Packed<Real>) {
    const Real tail = exp(-x * x) * scaled_tail(abs(x));
    return x < 0 ? 2 - tail : tail;
  } else {
    return ::erfc(x);
  }
}

template <class Real>
HOTLOOP_INLINE Real erf(Real x) {
  if constexpr (Packed<Real>) {
    const Real near_zero = x * polynomial<(is_single<Real> ? 6 : 12)>(-x * x, [](int k) {
                             return 1.1283791670955126 * inverse_factorial(k) / (2 * k + 1);
                           });
    return abs(x) < ScalarOf<Real>(0.5) ? near_zero : copysign(1 - erfc(abs(x)), x);
  } else {
    return ::erf(x);
  }
}

/// The derivative of ln |Gamma|, for a scalar. Its error is a few roundings of 1, or of itself.
template <class T>
HOTLOOP_INLINE T digamma(T x) {
  constexpr T pi = T(3.141592653589793);
  T sum = 0;
  if (x < 0) {
    sum = -pi / ::tan(pi * (x - ::rint(x)));
    x = 1 - x;
  }
  // The asymptotic series needs a large argument, which the recurrence gives.
  HOTLOOP_ROLLED
  for (; x < (is_single<T> ? 4 : 12); x += 1) sum -= 1 / x;
  const T w = 1 / (x * x);
  return sum + ::log(x) - T(0.5) / x -
         w * polynomial<6>(w, [](int k) {
           constexpr double coefficients[] = {1.0 / 12,   -1.0 / 120, 1.0 / 252,
                                              -1.0 / 240, 1.0 / 132,  -691.0 / 32760};
           return coefficients[k];
         });
}

/// exp(-|x|) I(x) for a scalar, where I is the modified Bessel function of order 0 or 1. It sums
/// the power series, or for a large argument the asymptotic one.
template <int Order, class T>
HOTLOOP_INLINE T scaled_bessel_i(T x) {
  const T size = abs(x);
  const bool is_large = size > (is_single<T> ? 10 : 20);
  T term = is_large ? inverse_sqrt(T(6.283185307179586) * size)
                    : ::exp(-size) * (Order == 0 ? 1 : size / 2);
  T sum = term;
  HOTLOOP_ROLLED
  for (T k = 1; abs(term) > epsilon<T> * sum; k += 1) {
    term *= is_large ? ((2 * k - 1) * (2 * k - 1) - 4 * Order) / (8 * k * size)
                     : size * size / (4 * k * (k + Order));
    sum += term;
  }
  return Order == 0 ? sum : copysign(sum, x);
}

}  // namespace hotloop::compiled

// Dual numbers: a value with its derivatives by N variables, which arithmetic carries along.
//
// They mix with plain numbers, compare by value, and have abs, min, max, floor, fmod, copysign,
// sqrt, cbrt, hypot, pow, exp, exp2, expm1, log, log1p, log2, log10, erf, erfc, lgamma, isfinite,
// isnan, and the trigonometric and hyperbolic functions with their inverses. Call those without
// `std::`.
#pragma once

#include "hotloop/detail/core/compiled/dual.hpp"

namespace hotloop::lbfgs {

using compiled::Dual;

}  // namespace hotloop::lbfgs

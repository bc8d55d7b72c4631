// What one point adds to a fit, under each loss.
//
// Every loss is made to look like least squares. The point gives the Gauss-Newton system a row,
// `factor` times the model's derivatives, with `residual` on its right-hand side. The product of
// those two numbers is always the cost's true slope, so the minimum is exact. The square of
// `factor` is the curvature, which is ours to choose: it decides only how fast the minimum is
// reached, and at the very end the covariance.
#pragma once

#include "hotloop/detail/core/compiled/elementary.hpp"
#include "hotloop/fit/status.hpp"

namespace hotloop::fit::detail {

template <class Real>
struct Term {
  Real cost;
  Real factor;
  Real residual;
  Real provisional = {};  ///< 1 if `caution` has changed the factor, and otherwise 0.
};

/// `weight` turns y into units of sigma, or for a robust loss of sigma times its scale. `caution`,
/// from 1 down to epsilon squared, sets a floor under the curvature, or for Poisson's a ceiling. At
/// its least, the curvature is Fisher's for Poisson's loss, and SciPy's for the robust ones.
template <class Real>
HOTLOOP_INLINE Term<Real> term_of(Loss loss, Real y, Real model, Real weight, Real caution) {
  using namespace compiled;
  using T = ScalarOf<Real>;
  const Real r = (y - model) * weight, one = splat<Real>(1);
  if (loss == Loss::squares) return {r * r, weight, r};

  if (loss == Loss::poisson) {
    // An empty bin has a straight cost. Its Fisher information, which grows without bound as the
    // model nears 0, would hold back every step.
    const auto is_empty = y == 0;
    const Real least = is_empty ? caution * T(0.1) : epsilon<T> * epsilon<T> * y;
    const Real excess = is_empty ? -one : divide(y - model, model);
    const Real mean = max_of(model, least), factor = inverse_sqrt(mean);
    // By the excess, the deviance keeps its digits however large the counts are.
    const Real cost = (excess > -1 ? y * log1p(excess) : Real{}) - (y - model);
    return {model < 0 || y < 0 ? splat<Real>(positive_infinity()) : 2 * cost, factor,
            excess * mean * factor, model < least && is_empty ? one : Real{}};
  }

  // With all caution this is iteratively reweighted least squares, which never overshoots but is
  // slow. With none, it is Newton's method where the loss is convex.
  const Real z = r * r, size = abs(r);
  const bool is_huber = loss == Loss::huber;
  const Real slope = reciprocal(is_huber ? max_of(size, one) : 1 + z);
  const Real exact = is_huber ? (size <= 1 ? one : Real{}) : (1 - z) * slope * slope;
  const Real curvature = max_of(exact, max_of(caution, splat<Real>(epsilon<T>)) * slope);
  const Real inverse_root = inverse_sqrt(curvature);
  return {is_huber ? (size <= 1 ? z : 2 * size - 1) : log1p(z), weight * curvature * inverse_root,
          r * slope * inverse_root, curvature > exact ? one : Real{}};
}

}  // namespace hotloop::fit::detail

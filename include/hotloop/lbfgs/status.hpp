#pragma once

namespace hotloop::lbfgs {

/// How one problem ended.
enum class Status : int {
  converged,   ///< A tolerance was met: x is stationary, not necessarily the global minimum.
  max_iter,    ///< The iterations ran out.
  stalled,     ///< No lower point was found, even along the gradient. The gradient may be wrong.
  not_finite,  ///< The start, or the value or gradient there, is NaN or infinite.
};

}  // namespace hotloop::lbfgs

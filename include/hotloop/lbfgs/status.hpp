#pragma once

namespace hotloop::lbfgs {

/// How one problem ended.
enum class Status : int {
  /// A tolerance was met. That finds a local minimum at best; and ftol only says that progress has
  /// stopped, which variables of very different sizes can bring about early.
  converged,
  max_iter,    ///< The iterations ran out.
  stalled,     ///< No lower point was found, even along the gradient. The gradient may be wrong.
  not_finite,  ///< The start, or the value or gradient there, is NaN or infinite.
};

}  // namespace hotloop::lbfgs

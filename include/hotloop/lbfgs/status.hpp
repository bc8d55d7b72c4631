#pragma once

namespace hotloop::lbfgs {

/// How one problem ended.
enum class Status : int {
  /// A tolerance was met. That finds a local minimum at best; and ftol only says that progress has
  /// stopped, which variables of very different sizes can bring about early unless they are scaled.
  converged,
  max_iter,  ///< The iterations ran out.
  stalled,   ///< No lower point was found, even along the gradient. The gradient may be wrong.
  /// The start, or the value or gradient there, is NaN or infinite. With LineSearch::none, also
  /// when every shorter step gave one that is.
  not_finite,
  running,  ///< It has not ended. Only a Solver that is not done reports this.
};

enum class LineSearch : int {
  wolfe,     ///< One trial at a time, until one meets the strong or approximate Wolfe conditions.
  parallel,  ///< A fixed set of step lengths together; the lowest is taken.
  none,      ///< A fixed step length, whether or not f falls.
};

}  // namespace hotloop::lbfgs

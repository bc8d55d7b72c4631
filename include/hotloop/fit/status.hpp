#pragma once

namespace hotloop::fit {

/// How one fit ended.
enum class Status : int {
  converged,  ///< A Gauss-Newton step would move the answer by a tiny part of its standard error.
  max_iter,   ///< The iterations ran out.
  stalled,    ///< No lower point was found, though the model's derivatives promise one.
  /// With its columns scaled alike, the Jacobian has lost rank to rounding. The data do not decide
  /// some parameter, and the errors are infinite.
  singular,
  /// The data, or the model or its derivatives at the start, are NaN or infinite, and so are all
  /// the results. A Poisson fit also ends so on a negative count, or a model that cannot give its
  /// counts.
  not_finite,
};

/// What is minimised. With r = (y - model) / sigma and C = loss_scale, each point adds:
enum class Loss : int {
  squares,  ///< r^2
  poisson,  ///< 2 (model - y + y ln(y / model)), the deviance
  huber,    ///< r^2 up to |r| = C, and from there 2 C |r| - C^2
  cauchy,   ///< C^2 ln(1 + (r / C)^2)
};

}  // namespace hotloop::fit

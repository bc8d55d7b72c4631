// A direct solver for many sparse systems A_b x_b = r_b that share one square pattern.
//
// analyze() chooses the pivots once, from sample values. Every system is then factored in that
// order, with no search, which is what makes a batch fast; and since that order may not suit every
// system, every answer is checked.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "hotloop/core.hpp"

namespace hotloop::sparse {

/// With each row of A and r first divided by that row's 1-norm in A, the backward error is
/// |r - Ax| / (|x| + |r|) in the infinity norm, or 0 for a zero residual.
enum class Status : std::int32_t {
  /// The backward error is within the tolerance and |r - Ax| <= 1e-3 |r|. This bounds the residual
  /// and not the error in x: an ill-conditioned system, or a singular but consistent one, can pass.
  solved,
  /// Refinement did not get there. x is the best that was seen.
  inaccurate,
  /// A pivot was zero, or x overflowed: A is singular, or needs other pivots. x is NaN.
  singular,
  /// A or r holds NaN or infinity. x is NaN.
  not_finite,
};

struct SolveOptions {
  double tolerance = 1e-12;
  int max_refinements = 5;  ///< Only systems that miss the tolerance are refined.
};

/// Where a solve puts its answers. A system's status and error are those of its worst right-hand
/// side; the error is NaN where x is.
struct Result {
  MutableView x;               ///< float64 [B, n] or [B, k, n], following the right-hand sides.
  MutableView status;          ///< int32 [B], holding Status values.
  MutableView backward_error;  ///< float64 [B].
};

struct Stats {
  std::int64_t n;
  std::int64_t nnz;               ///< Stored entries of A, repeats included.
  std::int64_t fill;              ///< Entries of L and U together.
  std::int64_t operations;        ///< Multiply-adds to factor one system.
  std::int64_t levels;            ///< Rounds of pivots that must follow one another.
  std::int64_t bytes_per_system;  ///< Workspace for each system that is being worked on.
};

/// The outcome of analysis. It serves any batch size on any device. Copies share their contents,
/// and threads may share one.
class Plan {
 public:
  const Stats& stats() const;

  /// Uploads the plan, and waits. The first solve on a GPU does this by itself, so it is needed
  /// only if that solve is being captured.
  const Plan& to(Device device) const;

  /// Factors and solves. `values` is float64 [B, nnz], in the order of the pattern's indices, and
  /// `rhs` is float64 [B, n] or [B, k, n]. Either may have a batch of 1, which is broadcast. All
  /// strides are free.
  void solve(const View& values, const View& rhs, const Result& result,
             const SolveOptions& options = {}, const Context& context = {}) const;

  /// Stops growing with the batch once the device is full.
  std::size_t solve_workspace(const View& values, const View& rhs, const Result& result,
                              const SolveOptions& options = {}) const;

 private:
  struct State;
  explicit Plan(std::shared_ptr<State> state) : state_(std::move(state)) {}
  friend Plan analyze(const View& indptr, const View& indices, const View& values);

  std::shared_ptr<State> state_;
};

/// Analyses a square CSR pattern. This is host work, and the arrays must be on the CPU.
///
///   indptr   [n + 1], int32 or int64
///   indices  [nnz], int32 or int64; unsorted and repeated columns are fine, and repeats are summed
///   values   float64 [nnz] or [samples, nnz]: typical values, from which the pivots are chosen
///
/// A stored zero is part of the pattern, and zero diagonals are ordinary. A malformed or
/// structurally singular pattern throws ValueError, naming a row. So does one whose factors would
/// have more than 2^31 entries.
Plan analyze(const View& indptr, const View& indices, const View& values);

}  // namespace hotloop::sparse

// A direct solver for sparse systems A_b x_b = r_b: one large one, or many that share a pattern.
//
// analyze() chooses the pivots once, from sample values. Every system is then factored in that
// order, with no search, which is what makes a batch fast; and since that order may not suit every
// system, every answer is checked.
//
// Values are float64, float32, complex128 or complex64, and the right-hand sides and x have the
// same type. `values` is [B, nnz], in the order of the pattern's indices, and `rhs` is [B, n] or
// [B, k, n]. Either may have a batch of 1, which is broadcast. All strides are free. A system's
// bits depend neither on its neighbours nor on the size of the batch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "hotloop/core.hpp"

namespace hotloop::sparse {

/// With each row of A and r first divided by that row's 1-norm in A, the backward error is
/// |r - Ax| / (|x| + |r|) in the infinity norm, or 0 for a zero residual.
enum class Status : std::int32_t {
  /// The backward error is within the tolerance, and x is not the huge answer that rounding gives a
  /// singular system: either |r - Ax| <= 1e-3 |r| and epsilon |x| <= 0.05 |r|, or refining x with
  /// the equations rounded differently changes it by under 1%. This bounds the residual and not the
  /// error in x: an ill-conditioned system, or a singular but consistent one, can pass.
  solved,
  /// Refinement did not get there. x is the best that was seen.
  inaccurate,
  /// A pivot was zero, or x overflowed. Without recovery, A may only need other pivots. x is NaN.
  singular,
  /// A or r holds NaN or infinity, or a row's 1-norm overflows. x is NaN.
  not_finite,
  /// Left out by SolveOptions::active.
  skipped,
  /// The kind is `definite`, but a pivot was not positive. x is NaN.
  not_definite,
  /// A row differs from its mirror image by over 1e-5 of its 1-norm, though the kind says that they
  /// are the same. x is NaN.
  not_symmetric,
};

/// What is known of every matrix that a plan will meet. It is checked for each.
enum class Kind : std::uint8_t {
  general,
  definite,   ///< A = A^H, with positive eigenvalues.
  symmetric,  ///< A = A^T.
  hermitian,  ///< A = A^H.
};

/// Which part of A is stored. The rest follows from the kind.
enum class Triangle : std::uint8_t { both, lower, upper };

/// How a plan factors. Analysis chooses, from its counts of fill and arithmetic.
enum class Engine : std::uint8_t {
  lockstep,  ///< Entry by entry, for many systems at once. It suits light fill.
  frontal,   ///< In dense blocks, which all the threads, or a whole GPU, can share.
};

/// Whether to solve with A, its transpose, or its conjugate transpose.
enum class Transpose : std::uint8_t { none, plain, conjugate };

struct SolveOptions {
  Transpose transpose = Transpose::none;

  /// By default 1e-12 in double precision and 1e-5 in single.
  std::optional<double> tolerance = {};

  /// Only systems that miss the tolerance are refined, and only while they improve.
  int max_refinements = 5;

  /// Boolean [B]: the systems to solve. The others get x = 0, unless `keep_skipped`.
  std::optional<View> active = {};
  bool keep_skipped = false;

  /// Solves the systems that are still inaccurate or singular again, one by one on the host, in
  /// double precision with partial pivoting. This allocates, and waits for the device.
  bool recover = false;
};

/// Where a solve puts its answers. A system's status and error are those of its worst right-hand
/// side; the error is NaN where there is no x.
struct Result {
  MutableView x;               ///< [B, n] or [B, k, n], following the right-hand sides.
  MutableView status;          ///< int32 [B], holding Status values.
  MutableView backward_error;  ///< [B], real, in the precision of the values.
};

struct Stats {
  std::int64_t n;
  std::int64_t nnz;               ///< Stored entries of A, repeats included.
  std::int64_t fill;              ///< Entries of L and U together.
  std::int64_t operations;        ///< Multiply-adds to factor one system.
  std::int64_t levels;            ///< The height of the elimination tree.
  std::int64_t bytes_per_system;  ///< Of one system's factors, in float64.
  Engine engine = Engine::lockstep;
};

struct AnalyzeOptions {
  /// int32 or int64 [n]: the columns, in the order to eliminate them. By default an order is chosen
  /// that keeps the fill low.
  std::optional<View> permutation = {};

  Kind kind = Kind::general;
  Triangle triangle = Triangle::both;
};

class Factors;

/// The outcome of analysis. It serves any batch size, type and device. Copies share their contents,
/// and threads may share one.
class Plan {
 public:
  /// The counts on the CPU; and on any device. A GPU has its own order of elimination, so the first
  /// call for one may take as long as analyze() did.
  const Stats& stats() const;
  const Stats& stats(Device device) const;

  /// Analyses the pattern for a GPU, uploads the outcome, and waits. The plan's first use there
  /// does this by itself, so it is needed only if that use is being captured.
  const Plan& to(Device device) const;

  /// Factors and solves, keeping nothing.
  void solve(const View& values, const View& rhs, const Result& result,
             const SolveOptions& options = {}, const Context& context = {}) const;

  /// Room for the factors of the systems that the device works on at once, and at most about 4 GiB.
  /// The systems of a larger batch take turns in it.
  std::size_t solve_workspace(const View& values, const View& rhs, const Result& result,
                              const SolveOptions& options = {}) const;

  /// Factors, and keeps the factors. This allocates. A failure shows in the statuses of a solve.
  Factors factor(const View& values, const Context& context = {}) const;

 private:
  struct State;
  explicit Plan(std::shared_ptr<State> state) : state_(std::move(state)) {}
  friend class Factors;
  friend struct Internals;

  std::shared_ptr<State> state_;
};

/// The factors of a batch, with a copy of its values to check answers against. It serves one call
/// at a time.
class Factors {
 public:
  Factors(Factors&&) = default;
  Factors& operator=(Factors&&) = default;

  /// Replaces them, in the same memory, with those of values of the same shape, type and device.
  /// Needs no workspace.
  void refactor(const View& values, const Context& context = {});

  void solve(const View& rhs, const Result& result, const SolveOptions& options = {},
             const Context& context = {}) const;

  std::size_t solve_workspace(const View& rhs, const Result& result,
                              const SolveOptions& options = {}) const;

  /// Each determinant is sign * exp(log_abs). `sign` is [B] in the values' type, and `log_abs` is
  /// [B], real. Both are NaN if the factors are too far from A to give it, as a singular system's
  /// are. That test takes four solves.
  void slogdet(const MutableView& sign, const MutableView& log_abs,
               const Context& context = {}) const;

  /// int32 [B, 3]: how many eigenvalues are positive, negative and zero. The kind must say that
  /// A = A^H. All three are -1 where slogdet() gives NaN, or the plan has pivots off the diagonal.
  void inertia(const MutableView& counts, const Context& context = {}) const;

  /// [B], real: an estimate from below of each condition number in the 1-norm. It is NaN if the
  /// factors are not those of any matrix near A.
  void condition(const MutableView& estimate, const Context& context = {}) const;

  /// What any of those three needs.
  std::size_t inspection_workspace() const;

 private:
  friend class Plan;
  Factors(const Plan& plan, const View& values);

  struct State;
  std::shared_ptr<State> state_;  // Shared only with the graphs that have captured a call.
};

/// Analyses a square CSR pattern. This is host work, and the arrays must be on the CPU.
///
///   indptr   [n + 1], int32 or int64
///   indices  [nnz], int32 or int64; unsorted and repeated columns are fine, and repeats are summed
///   values   [nnz] or [samples, nnz]: typical values, from which the pivots are chosen
///
/// The pivots are tried on the samples, which takes a factorisation of each unless it is diagonally
/// dominant or the kind is `definite`, and are chosen again by value if they do not suit them.
///
/// A stored zero is part of the pattern, and zero diagonals are ordinary. A malformed or
/// structurally singular pattern throws ValueError, naming a row. So do more than 2^29 entries, and
/// factors of more than 2^31 for the lockstep engine or 2^40 for the frontal one.
Plan analyze(const View& indptr, const View& indices, const View& values,
             const AnalyzeOptions& options = {});

}  // namespace hotloop::sparse

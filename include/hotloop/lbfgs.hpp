// Limited-memory BFGS on B independent problems of n variables each, in float32 or float64.
//
// Points and gradients are [B, n] and contiguous along n, unless stated. One problem is worked on
// by at most one thread or one CUDA block, so a single huge problem is right but not fast.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "hotloop/core.hpp"
#include "hotloop/lbfgs/status.hpp"

namespace hotloop::lbfgs {

struct HistoryOptions {
  int history = 10;  ///< Pairs kept for each problem, from 1 to 128. It may exceed n.
  double min_curvature = 1e-30;
};

/// The L-BFGS direction, for callers with a line search of their own. It owns about
/// (2 * history + 2) * n values a problem, on the device of x0, and serves one call at a time.
class History {
 public:
  /// Starts from these points and gradients, with no pairs.
  History(const View& x0, const View& g0, const HistoryOptions& options = {},
          const Context& context = {});

  /// With s = x - x_prev and y = g - g_prev, stores the pair if s.s, y.y and s.y / y.y are finite
  /// and s.y > max(epsilon |s| |y|, min_curvature), and then writes d = -H g, where H starts from
  /// (s.y / y.y) I of the newest stored pair. With no pair, or if rounding spoils the direction,
  /// d = -g; so for a finite, nonzero g, d always points downhill. Needs no workspace.
  void step(const View& x, const View& g, const MutableView& d, const Context& context = {});

  /// Starts again from x and g: every problem, or those where the boolean `mask` [B] is true.
  void reset(const View& x, const View& g, const std::optional<View>& mask = std::nullopt,
             const Context& context = {});

 private:
  Buffer memory_;
  Device device_;
  DType dtype_;
  Dims shape_;
  HistoryOptions options_;
};

struct Options {
  int history = 10;

  /// Converged when the projected gradient's infinity norm is at most this.
  double gtol = 1e-5;

  /// Converged when five searches together, or one along the gradient, can lower f by no more than
  /// ftol |f| plus what rounding x would change it by. The default is four machine epsilons, since
  /// float32 often cannot reach gtol even at the right answer. 0 turns the test off.
  std::optional<double> ftol = {};

  /// Converged when a step moves no variable by more than this. 0 turns the test off.
  double xtol = 0;

  int max_iter = 1000;

  /// Bounds, of x0's type, which broadcast to [B, n] with any strides. Infinite and equal ends are
  /// allowed. The objective is only evaluated inside them; a start outside is projected.
  std::optional<View> lower = {};
  std::optional<View> upper = {};
};

/// What an objective returns: f [B] and g [B, n], of x's type and on its device. They must stay
/// valid until it is called again or minimize returns.
struct Evaluation {
  View f;
  View g;
};

/// Receives all B rows every time, in order, finished problems included. On a GPU, x is ready in
/// the order of the context's stream, and f and g must be too.
using Function = std::function<Evaluation(const View& x)>;

/// x is the point that converged, or else the best finite one; fun and grad_norm describe it.
struct Result {
  MutableView x;            ///< [B, n]
  MutableView fun;          ///< [B]
  MutableView grad_norm;    ///< [B] The projected gradient's infinity norm.
  MutableView status;       ///< int32 [B], holding Status values.
  MutableView iterations;   ///< int32 [B]
  MutableView evaluations;  ///< int32 [B]
};

/// Minimises from x0, which may have any strides. Each problem has its own strong-Wolfe line
/// search, which backs off from NaN and infinity, and its own status.
///
/// This waits for the device after each evaluation, so it cannot be captured. If `function` throws,
/// or returns wrong arrays, the error passes to the caller and `result` is unspecified.
void minimize(const Function& function, const View& x0, const Result& result,
              const Options& options = {}, const Context& context = {});

/// About (2 * history + 6) * n values a problem.
std::size_t minimize_workspace(const View& x0, const Result& result, const Options& options = {});

}  // namespace hotloop::lbfgs

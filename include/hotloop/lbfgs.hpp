// Limited-memory BFGS on B independent problems of n variables each, in float32 or float64.
//
// There are four ways in, over one algorithm: History gives only the direction; Solver asks for
// evaluations and can be captured; minimize drives a Solver with a callback; and lbfgs/functor.hpp
// compiles the objective into the solver. lbfgs/shifted.hpp works on the caller's own buffers.
//
// Points and gradients are [B, n] and contiguous along n, unless stated.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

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
  History(History&&) = default;
  History& operator=(History&&) = default;

  /// With s = x - x_prev and y = g - g_prev, stores the pair if s.s, y.y and s.y / y.y are finite
  /// and s.y > max(epsilon |s| |y|, min_curvature), and then writes d = -H g, where H starts from
  /// (s.y / y.y) I of the newest stored pair. With no pair, or if rounding spoils the direction,
  /// d = -g; so for a finite, nonzero g, d always points downhill. Needs no workspace.
  void step(const View& x, const View& g, const MutableView& d, const Context& context = {});

  /// Starts again from x and g: every problem, or those where the boolean `mask` [B] is true.
  void reset(const View& x, const View& g, const std::optional<View>& mask = std::nullopt,
             const Context& context = {});

 private:
  struct State;
  std::shared_ptr<State> state_;  // Shared only with the graphs that have captured a call.
};

struct Options {
  int history = 10;

  /// Converged when the projected gradient's infinity norm is at most this.
  double gtol = 1e-5;

  /// Converged when five searches together, and then one along the gradient, lower f by no more
  /// than ftol |f| plus what rounding x would change it by. The default is four machine epsilons,
  /// since float32 often cannot reach gtol even at the right answer. 0 turns the test off.
  std::optional<double> ftol = {};

  /// Converged when a step moves no variable by more than this. 0 turns the test off.
  double xtol = 0;

  int max_iter = 1000;

  /// Bounds, of x0's type, which broadcast to [B, n] with any strides. Infinite and equal ends are
  /// allowed. The objective is only evaluated inside them; a start outside is projected.
  std::optional<View> lower = {};
  std::optional<View> upper = {};

  /// The typical size of each variable, positive; it broadcasts as the bounds do. The search then
  /// works in these units, and the tolerances must be met in them as well as in the given ones.
  std::optional<View> scale = {};

  /// int32 or int64 [B]: problem b uses only its first sizes[b] variables. The rest keep x0's
  /// values, and their gradients, bounds and scales are never read.
  std::optional<View> sizes = {};

  LineSearch line_search = LineSearch::wolfe;

  /// Only with LineSearch::parallel: up to 16 positive multiples of the L-BFGS step, by default
  /// 0.03, 0.1, 0.3, 1 and 3. If none of them lowers f, all are shortened for the next evaluation.
  std::vector<double> step_lengths = {};

  /// Only with LineSearch::none: the multiple of the L-BFGS step to take, by default 1; and the
  /// most that it may move any variable, in units of its scale. The step is shortened as a whole.
  std::optional<double> step = {};
  std::optional<double> max_step = {};

  /// Before a problem ends, tries a few more steps, in units that come from f's own curvature. If
  /// they change little, the answer stands as it was; if not, the solve goes on. So `converged`
  /// does not depend on the units of f or x. With all three tolerances 0, a problem then converges
  /// once only rounding stops f from falling.
  bool verify = true;
};

/// x is the point that converged; or else the best finite one, or with LineSearch::none the last.
/// fun and grad_norm describe it. All strides are free.
struct Result {
  MutableView x;            ///< [B, n]
  MutableView fun;          ///< [B]
  MutableView grad_norm;    ///< [B] The projected gradient's infinity norm.
  MutableView status;       ///< int32 [B], holding Status values.
  MutableView iterations;   ///< int32 [B]
  MutableView evaluations;  ///< int32 [B]
};

/// A solve whose evaluations the caller makes. Each problem has its own line search, which backs
/// off from NaN and infinity, and its own status. It owns about (2 * history + 7) * n values a
/// problem, and serves one call at a time. Only the constructor allocates or waits, and none needs
/// a workspace.
///
///   while (not done) solver.tell(f(solver.ask()), g(solver.ask()));
class Solver {
 public:
  /// x0 may have any strides. The options' arrays are copied. `done`, a boolean scalar, is where to
  /// keep the flag of that name, if not in the solver's own memory.
  explicit Solver(const View& x0, const Options& options = {}, const Context& context = {},
                  const std::optional<MutableView>& done = std::nullopt);
  Solver(Solver&&) = default;
  Solver& operator=(Solver&&) = default;

  /// The points to evaluate: dense [B, n], or [K, B, n] with LineSearch::parallel. The view is
  /// always the same, and tell and reset rewrite it. A finished problem's rows hold its answer.
  View ask() const;

  /// Takes f and g at those points: [B] and [B, n], or [K, B] and [K, B, n]. What is told about a
  /// finished problem is ignored.
  void tell(const View& f, const View& g, const Context& context = {});

  /// Starts again from x0, with the same options: every problem, or those where the boolean `mask`
  /// [B] is true.
  void reset(const View& x0, const std::optional<View>& mask = std::nullopt,
             const Context& context = {});

  /// A boolean scalar on the device, which tell and reset keep true just when all have finished.
  View done() const;

  /// Writes how things stand. Before a problem's first evaluation, fun and grad_norm are NaN.
  void result(const Result& result, const Context& context = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;  // Shared only with the graphs that have captured a call.
};

/// What an objective returns, as Solver::tell takes them. They must stay valid until it is called
/// again or minimize returns.
struct Evaluation {
  View f;
  View g;
};

/// Receives what Solver::ask gives: all B rows every time, in order. On a GPU, x is ready in the
/// order of the context's stream, and f and g must be too.
using Function = std::function<Evaluation(const View& x)>;

/// Runs a Solver until it is done. This waits for the device after each evaluation, so it cannot be
/// captured. If `function` throws, or returns wrong arrays, the error passes to the caller and
/// `result` is untouched.
void minimize(const Function& function, const View& x0, const Result& result,
              const Options& options = {}, const Context& context = {});

/// What a Solver would own.
std::size_t minimize_workspace(const View& x0, const Result& result, const Options& options = {});

}  // namespace hotloop::lbfgs

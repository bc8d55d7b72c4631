// L-BFGS for one problem, as a state machine. Not part of the public interface.
//
// From the point x, with value f and gradient g, L-BFGS searches along d = -H g. H estimates the
// inverse Hessian from a history of pairs, each a recent step and the change that it made in g.
//
// An ordinary solver calls the objective from inside its line search. This one is turned inside
// out: place() writes a point, the caller evaluates it, and tell() takes the result. All problems
// of a batch can thus share one call of the objective, however far each is in its own search. Every
// member of a team runs this code, on its share of the vectors and its own copy of the scalars (see
// team.hpp).
//
//   place: trial = x + t d  ->  the caller evaluates f and g  ->  tell, which judges the trial:
//
//     retry      choose another t along the same d (line_search.hpp)
//     accept     move x there, offer the step to the history, and test for convergence; then
//                begin a search along the new d (pair_history.hpp)
//     give_up    forget the history, and search along -g; if that fails too, stop
//
// A parallel search places several lengths, its candidates, at once. compare() picks one to tell.
//
// Bounds are kept by projection, and not by L-BFGS-B's subproblem. A variable that the gradient
// holds against a bound is left out of the direction and of the pairs, and a trial point is clamped
// into the box.
//
// With a scale, the pairs and the direction are computed for the variables x / scale. Points stay
// in the caller's units, so they are never converted and a bound is met exactly.
//
// The tests of gtol (a small gradient) and xtol (a small step) look at one step. That of ftol (f
// has stopped falling) is harder, since the pairs or the scale can mislead a search into gaining
// nothing. So it must be confirmed, in stages that Progress::check counts:
//
//   0    Ordinary searches go on until `patience` in a row are flat, which means that together
//        they lower f by a negligible amount. The history is then forgotten.
//   1    A search goes along the gradient. If that is flat too, and there is no scale, the problem
//        has converged.
//   2    A problem with a scale tries the gradient once more, with the scale switched off or on.
//
// An accepted step that does not count as flat returns to stage 0.
//
// Whichever test ends the solve, verification.hpp may then put its answer on probation.
#pragma once

#include "hotloop/detail/core/compiled/elementary.hpp"
#include "hotloop/detail/lbfgs/batch.hpp"
#include "hotloop/detail/lbfgs/line_search.hpp"
#include "hotloop/detail/lbfgs/pair_history.hpp"
#include "hotloop/detail/lbfgs/verification.hpp"

namespace hotloop::lbfgs::detail {

/// The scalars that one evaluation leaves for the next.
template <class T>
struct alignas(16) Progress {
  Status status = Status::running;
  /// The search can go no further, and is going back to the lower point that it saw. That point
  /// must be evaluated again, since its gradient was not kept.
  bool settling = false;
  /// A trial of this search passed the minimum along d, with next to nothing gained. If the search
  /// then fails, it counts as flat.
  bool turned = false;
  bool unscaled = false;  ///< The scale is switched off for now.
  char check = 0;         ///< The stage of confirming that f has stopped falling; see above.
  int iterations = 0;
  int evaluations = 0;
  int flat_searches = 0;  ///< How many in a row have been flat.
  T mark = 0;             ///< The value of f before those searches.
  T negligible = 0;       ///< A decrease in f that is not worth a search.
  T grad_norm = 0;        ///< The projected gradient's infinity norm at x.
  T steepness = 0;        ///< The same norm of the gradient times the scale.
  T best_f = zero_if_finite(positive_infinity());  ///< NaN until the first evaluation.
  T best_grad_norm = best_f;
  T lowest = positive_infinity();  ///< Below best_f if fixed steps have gone uphill.
  Wolfe<T> search = {};
  Verification<T> verification = {};

  HOTLOOP_INLINE bool finished() const { return status != Status::running; }
};

/// One problem's vectors. At the start x is inside the bounds, g, d and `curvature` are 0, and
/// `unit` is 1.
template <class T>
struct Vectors {
  T* x;  ///< The current point, with its gradient and search direction.
  T* g;
  T* d;
  T* best;  ///< The answer so far.
  const T* lower;
  const T* upper;
  const T* scale;
  T* curvature;  ///< For verification: a guess at the Hessian's diagonal,
  T* unit;       ///< and what takes the scale's place from the first probation on.
};

/// The nearest point between the bounds. NaN is taken as 0, so that the objective sees only points
/// inside them, even for a problem that has failed.
template <class Pack>
HOTLOOP_INLINE Pack clamp_to_bounds(Pack x, Pack lower, Pack upper) {
  return min_of(max_of(x <= positive_infinity() ? x : Pack{}, lower), upper);
}

/// The best so far of the candidates that a parallel search has compared.
template <class T>
struct Choice {
  int candidate = -1;
  int priority = 0;  ///< 2 if it lowered f enough, 0 if it did not move x, and otherwise 1.
  Sample<T> sample = {};
};

template <class Team, class Pairs>
class StateMachine {
 public:
  using T = typename Team::Scalar;
  using Pack = typename Team::Pack;

  HOTLOOP_INLINE StateMachine(const Team& team, const PairHistory<Team, Pairs>& pair_history,
                              const Vectors<T>& vectors, Features features,
                              const Settings& settings, Progress<T>& progress)
      : team_(team),
        history_(pair_history),
        v_(vectors),
        is_(features),
        settings_(settings),
        p_(progress) {}

  /// Writes a candidate's trial point: at first the start, and in the end the answer.
  HOTLOOP_INLINE void place(int candidate, T* trial) const {
    if (p_.finished()) return team_.each([&](auto at) { at.store(trial, at.load(v_.best)); });
    const T t = length(candidate);
    team_.each([&](auto at) {
      const Pack free = at.load(v_.x) + t * at.load(v_.d);
      at.store(trial,
               is_.bounded ? clamp_to_bounds(free, at.load(v_.lower), at.load(v_.upper)) : free);
    });
  }

  /// Whether every candidate must be compared, and the chosen one told.
  HOTLOOP_INLINE bool must_choose() const { return is(LineSearch::parallel) && p_.evaluations > 0; }

  /// Updates `choice` with one candidate. Of those that lower f enough, the lowest wins; where the
  /// values differ only by noise, the flattest; and then the longest. If none does, the shortest
  /// that moved x wins, since it shows best whether the minimum is already near.
  HOTLOOP_INLINE void compare(Choice<T>& choice, int candidate, const T* trial, T f, const T* g) {
    const TrialStats stats = read(candidate, trial, f, g);
    if (stats.finite && f < p_.best_f) keep(trial, f, stats.grad_norm);
    const Sample<T> sample = stats.sample;
    const int priority = stats.moved == 0 && stats.finite ? 0 : is_lower(stats) ? 2 : 1;
    const T flatter = magnitude(choice.sample.slope) - magnitude(sample.slope);
    bool better = priority > choice.priority;
    if (priority == choice.priority) {
      better = priority < 2                                       ? sample.t < choice.sample.t
               : magnitude(f - choice.sample.f) > p_.search.noise ? f < choice.sample.f
               : flatter != 0                                     ? flatter > 0
                                                                  : sample.t > choice.sample.t;
    }
    if (better || choice.candidate < 0) choice = {candidate, priority, sample};
  }

  /// Takes the value and gradient at a candidate's trial point. The caller counts the evaluations,
  /// afterwards.
  HOTLOOP_INLINE void tell(int candidate, const T* trial, T f, const T* g) {
    const TrialStats stats = read(candidate, trial, f, g);
    const bool first = p_.evaluations == 0;
    if (first || (stats.finite && (f < p_.best_f || is_fixed_step())))
      keep(trial, f, stats.grad_norm);
    if (first && is_.verified) p_.verification.first_f = f;
    if (first && !stats.finite) return finish(Status::not_finite);

    const Outcome outcome = first ? Outcome::accept : judge(stats);
    T next_t = 1;
    if (outcome == Outcome::accept) {
      const bool learnt = accept(stats, trial, g, first);
      // Where f does not curve up, a step gives no pair, so nothing lengthens d. A fixed set of
      // lengths would creep down such a slope, so the next search starts from twice this step.
      if (is(LineSearch::parallel) && !first && !learnt && stats.sample.slope < 0)
        next_t = min_of(max_of(next_t, 2 * stats.sample.t), T(1e18));
    }
    if (outcome == Outcome::retry) return;
    const bool gave_up = outcome == Outcome::give_up;
    if (gave_up && !on_probation()) give_up();
    if (gave_up) f = p_.search.origin.f;
    if (is_.verified) verify(f, gave_up);
    if (!p_.finished()) begin_search(f, next_t);
  }

 private:
  static constexpr T min_curvature = T(1e-30);
  // The flat searches in a row that start the confirmation of ftol. With fewer, a pause in a narrow
  // valley would pass for its end.
  static constexpr int patience = 5;

  enum class Outcome : char { accept, retry, give_up };

  struct TrialStats {
    Sample<T> sample;
    bool finite;
    bool clamped;  // The step ran into a bound.
    T predicted;   // The change in f that the gradient at x predicts for this step.
    T moved;       // The largest change in a variable, in whichever units make it larger.
    T grad_norm;
    T steepness;
  };

  HOTLOOP_INLINE bool is(LineSearch kind) const { return is_.line_search == kind; }

  // While ftol is being confirmed, even LineSearch::none searches, so as to miss no lower point.
  HOTLOOP_INLINE bool is_fixed_step() const {
    return is(LineSearch::none) && p_.check == 0 && !on_probation();
  }
  HOTLOOP_INLINE bool on_probation() const {
    return is_.verified && p_.verification.on_probation();
  }
  HOTLOOP_INLINE bool is_rescaled() const { return is_.verified && p_.verification.rescaled; }
  HOTLOOP_INLINE bool is_scaling() const { return is_.scaled && !p_.unscaled && !is_rescaled(); }

  // A GPU applies the units even while they are all 1, so that its lanes do not branch apart.
  HOTLOOP_INLINE bool applies_units() const {
#ifdef __CUDA_ARCH__
    return is_.verified;
#else
    return is_rescaled();
#endif
  }

  HOTLOOP_INLINE bool trusts_tolerances() const {
    return !is_.verified || (!on_probation() && p_.verification.trusts_tolerances(p_.iterations));
  }

  HOTLOOP_INLINE T length(int candidate) const {
    return is(LineSearch::wolfe) ? p_.search.t
                                 : p_.search.t * static_cast<T>(settings_.step_lengths[candidate]);
  }

  template <class At>
  HOTLOOP_INLINE Pack times_scale(At at, Pack value) const {
    if (is_scaling()) return value * at.load(v_.scale);
    return applies_units() ? value * at.load(v_.unit) : value;
  }

  // Lanes past the last variable hold 0 for both the value and the scale, and must not give 0 / 0.
  template <class At>
  HOTLOOP_INLINE Pack over_scale(At at, Pack value) const {
    return value == 0 ? value : value / at.load(v_.scale);
  }

  // The inverse of times_scale. A variable whose unit is 0 does not move.
  template <class At>
  HOTLOOP_INLINE Pack in_units(At at, Pack value) const {
    if (is_scaling()) return over_scale(at, value);
    if (!applies_units()) return value;
    const Pack unit = at.load(v_.unit);
    return compiled::divide(value, unit > 0 ? unit : Pack{} + 1);
  }

  // Whether moving from x along `way` would leave the box at once.
  template <class At>
  HOTLOOP_INLINE auto is_blocked(At at, Pack x, Pack way) const {
    decltype(way < 0) blocked{};
    if (is_.bounded)
      blocked = (way < 0 && x <= at.load(v_.lower)) || (way > 0 && x >= at.load(v_.upper));
    return blocked;
  }

  // The projected gradient: g, but 0 for each variable that it holds against a bound.
  template <class At>
  HOTLOOP_INLINE Pack projected(At at, Pack x, Pack g) const {
    return is_blocked(at, x, -g) ? Pack{} : g;
  }

  // The largest change in f that could still be noise, if the objective loses half its digits to
  // cancellation. It is Wolfe::noise with sqrt(epsilon) in place of 8 epsilon.
  HOTLOOP_INLINE T noise_margin() const {
    return p_.search.noise * (1 / square_root(64 * epsilon<T>));
  }

  // Gathers all that is needed to judge a trial, in one pass and one reduction. `poison` is 0, or
  // NaN if the step or the gradient is not finite; a Maximum alone would drop a NaN. The slope is
  // along the clamped path, so it leaves out the variables that a bound has stopped.
  HOTLOOP_INLINE TrialStats read(int candidate, const T* trial, T f, const T* gradient) const {
    Sum<Team> poison;
    Sum<Team> slope;
    Sum<Team> predicted;
    Maximum<Team> clamped;
    Maximum<Team> moved;
    Maximum<Team> norm;
    Maximum<Team> steepness;
    team_.each([&](auto at) {
      const Pack x = at.load(trial);
      const Pack g = at.load(gradient);
      const Pack d = at.load(v_.d);
      const Pack s = x - at.load(v_.x);
      const auto stopped = is_blocked(at, x, d);
      poison.add(zero_if_finite(s) + zero_if_finite(g));
      slope.add(stopped ? Pack{} : g * d);
      predicted.add(at.load(v_.g) * s);
      clamped.add(stopped ? Pack{} + 1 : Pack{});
      moved.add(magnitude(s));
      if (is_.scaled) moved.add(magnitude(over_scale(at, s)));
      const Pack pull = magnitude(projected(at, x, g));
      norm.add(pull);
      if (is_.scaled) steepness.add(pull * at.load(v_.scale));
    });
    team_.reduce(poison, slope, predicted, clamped, moved, norm, steepness);
    return {.sample = {length(candidate), f, slope.total + poison.total},
            .finite = is_finite(f + poison.total),
            .clamped = is_.bounded && clamped.total > 0,
            .predicted = predicted.total,
            .moved = moved.total,
            .grad_norm = norm.total + poison.total,
            .steepness = is_.scaled ? steepness.total : norm.total};
  }

  HOTLOOP_INLINE bool is_lower(const TrialStats& stats) const {
    return stats.finite && p_.search.is_lower(stats.sample, stats.predicted);
  }

  HOTLOOP_INLINE bool is_stationary(const TrialStats& stats) const {
    return max_of(stats.grad_norm, stats.steepness) <= static_cast<T>(settings_.gtol) &&
           (trusts_tolerances() || (stats.grad_norm == 0 && !on_probation()));
  }

  // Decides what becomes of a trial. For a retry, it also sets the next step length.
  HOTLOOP_INLINE Outcome judge(const TrialStats& stats) {
    Wolfe<T>& search = p_.search;
    if (is_fixed_step()) {
      if (stats.finite) return Outcome::accept;
      if (!search.backtrack(T(0.25))) finish(Status::not_finite);
      return Outcome::retry;
    }
    const bool bracketing = is(LineSearch::wolfe);
    // The step was lost in rounding x, so only a longer one can help.
    if (!bracketing && stats.finite && stats.moved == 0)
      return search.extrapolate(static_cast<T>(settings_.backtrack)) && !is(LineSearch::none)
                 ? Outcome::retry
                 : Outcome::give_up;
    const bool lower = is_lower(stats);
    if (p_.settling) return lower ? Outcome::accept : Outcome::give_up;
    // A bound puts a kink in the path, where the slope may never level out, so a clamped step need
    // only be lower.
    if (lower &&
        (!bracketing || search.is_level(stats.sample) || stats.clamped || is_stationary(stats))) {
      return Outcome::accept;
    }
    // Whether the trial is past the minimum along d, while neither the predicted nor the actual
    // decrease is more than `worth`. A shorter step then has nothing more to offer.
    const auto turned_within = [&](T worth) {
      return (settings_.ftol > 0 || on_probation()) && stats.finite && !stats.clamped &&
             stats.sample.slope >= 0 && -stats.predicted <= worth &&
             search.origin.f - stats.sample.f <= worth;
    };
    // An objective that suffers cancellation is noisier than its size suggests, and its values then
    // reject every trial. The slopes still show that the minimum is within this step.
    const bool pinned = turned_within(p_.negligible);
    p_.turned = p_.turned || pinned || turned_within(noise_margin());
    if (pinned) return Outcome::give_up;
    if (!bracketing) {
      const bool again = search.backtrack(static_cast<T>(settings_.backtrack));
      return again ? Outcome::retry : Outcome::give_up;
    }
    if (search.advance(stats.sample, lower)) return Outcome::retry;
    if (!search.made_progress()) return Outcome::give_up;
    search.t = search.low.t;
    p_.settling = true;
    return Outcome::retry;
  }

  // Whether a small step or decrease is evidence that the minimum is near, and so may count toward
  // xtol and ftol. It is not if a bound cut the step short, or if the search could do no better. A
  // search without a curvature test may just have stepped too short, so its slope must have
  // levelled out, or else the pairs must have predicted next to no gain.
  HOTLOOP_INLINE bool is_informative(const TrialStats& stats) const {
    if (stats.clamped || p_.settling) return false;
    return is(LineSearch::wolfe) || p_.search.is_level(stats.sample) ||
           (!history_.empty() && -p_.search.origin.slope <= max_of(p_.negligible, noise_margin()));
  }

  // Moves to the trial point, and applies the stopping tests. Returns whether the step gave a pair.
  HOTLOOP_INLINE bool accept(const TrialStats& stats, const T* trial, const T* g, bool first) {
    const bool informative = !first && is_informative(stats);
    // The scaled gradient has overflowed, so the search goes on without the scale.
    if (is_scaling() && !is_finite(stats.steepness)) switch_units();
    const T rho = history_.offer(
        [&](auto at) {
          const Pack x = at.load(trial);
          const Pack s = x - at.load(v_.x);
          // A variable that stayed on its bound says nothing about the curvature of the free ones.
          Pack y = at.load(g) - at.load(v_.g);
          if (is_.bounded)
            y = s == 0 && (x <= at.load(v_.lower) || x >= at.load(v_.upper)) ? Pack{} : y;
          return Difference<Pack>{in_units(at, s), times_scale(at, y)};
        },
        is_rescaled() ? 0 : min_curvature);
    T retained = static_cast<T>(settings_.retention);
    if (is_.verified && rho > 0 && settings_.fades_with_f)
      retained *= p_.verification.shrinkage(p_.search.origin.f);
    team_.each([&](auto at) {
      const Pack x = at.load(trial);
      const Pack gradient = at.load(g);
      if (is_.verified && rho > 0) {
        const Pack y = gradient - at.load(v_.g);
        at.store(v_.curvature, retained * at.load(v_.curvature) + y * rho * y);
      }
      at.store(v_.x, x);
      at.store(v_.g, gradient);
    });
    p_.grad_norm = stats.grad_norm;
    p_.steepness = stats.steepness;
    p_.iterations += first ? 0 : 1;

    // Fixed steps may go uphill, and a large rise must not pass for flat.
    const T fall = p_.mark - stats.sample.f;
    const bool flat =
        settings_.ftol > 0 && (is(LineSearch::none) ? magnitude(fall) : fall) <= p_.negligible;
    p_.flat_searches = informative && flat ? p_.flat_searches + 1 : 0;
    if (p_.flat_searches == 0) {
      p_.mark = stats.sample.f;
      p_.check = 0;
    }
    if (is_stationary(stats) || (informative && trusts_tolerances() && settings_.xtol > 0 &&
                                 stats.moved <= static_cast<T>(settings_.xtol))) {
      converge(stats.sample.f);
    } else if (p_.flat_searches >= patience && !on_probation()) {
      run_flat(stats.sample.f, p_.check > 0);
    }
    if (!p_.finished() && p_.iterations >= settings_.max_iter) finish(Status::max_iter);
    return rho > 0;
  }

  // The search found no lower point. The pairs may be to blame, so they are forgotten, and the next
  // search goes along the gradient. If this one already did, the solve ends or moves to stage 2.
  HOTLOOP_INLINE void give_up() {
    // A search that turned is flat, and along the gradient one such is enough. In stage 2 any
    // failure counts as flat, since stage 1 has agreed and the other units may simply overflow.
    if (p_.turned) p_.flat_searches += history_.empty() ? patience : 1;
    if (p_.check == 2 || (p_.turned && p_.flat_searches >= patience))
      return run_flat(p_.search.origin.f, history_.empty());
    if (history_.empty()) return finish(Status::stalled);
    history_.clear();
  }

  // Chooses the direction from x, where the objective is f, and starts a search at step length t.
  HOTLOOP_INLINE void begin_search(T f, T t) {
    const auto gradient = [&](auto at) {
      return times_scale(at, projected(at, at.load(v_.x), at.load(v_.g)));
    };
    const bool usable = history_.direction(v_.d, gradient, [&](auto at, Pack d) {
      const Pack x = at.load(v_.x);
      return is_blocked(at, x, d) || is_blocked(at, x, -at.load(v_.g)) ? Pack{} : d;
    });
    // The gradient has no natural length, so a search normalises it: at t = 1 the fastest variable
    // moves by 1. A fixed step takes it as it is, and so does one in the verification's units.
    if (!usable) {
      const T steepest = is_scaling() ? p_.steepness : p_.grad_norm;
      const T unit = is_fixed_step() || is_rescaled() || steepest == 0 ? 1 : steepest;
      team_.each([&](auto at) { at.store(v_.d, -gradient(at)); });
      if (unit != 1) team_.each([&](auto at) { at.store(v_.d, at.load(v_.d) / unit); });
    }

    Sum<Team> slope;
    Sum<Team> sensitivity;  // Rounding x changes f by about epsilon times this.
    // For a Wolfe search, `reach` is 1 / t for the step that first meets a bound. With
    // LineSearch::none, it is the largest move at t = 1, which max_step limits.
    Maximum<Team> reach;
    team_.each([&](auto at) {
      const Pack x = at.load(v_.x);
      const Pack g = projected(at, x, at.load(v_.g));
      const Pack d = times_scale(at, at.load(v_.d));
      if (is(LineSearch::none)) reach.add(magnitude(is_.scaled ? over_scale(at, d) : d));
      if (is_.scaled || is_.verified) at.store(v_.d, d);
      slope.add(g * d);
      sensitivity.add(magnitude(g * x));
      if (is_.bounded && is(LineSearch::wolfe))
        reach.add(d / ((d < 0 ? at.load(v_.lower) : at.load(v_.upper)) - x));
    });
    team_.reduce(slope, sensitivity, reach);
    if (is(LineSearch::none)) {
      // length() multiplies t by `step`. A search that confirms ftol undoes that, to start from 1.
      const auto step = static_cast<T>(settings_.step_lengths[0]);
      t = min_of(is_fixed_step() ? t : t / step,
                 static_cast<T>(settings_.max_step) / step / reach.total);
    }
    // This is a little too long, so that rounding cannot leave the step short of its bound.
    const T breakpoint = is_.bounded ? (1 + 4 * epsilon<T>) / reach.total : positive_infinity();
    p_.negligible = static_cast<T>(settings_.ftol) * magnitude(f) + epsilon<T> * sensitivity.total;
    p_.search = Wolfe<T>::begin(f, slope.total, 8 * epsilon<T> * (magnitude(f) + sensitivity.total),
                                breakpoint, t);
    p_.settling = p_.turned = false;
  }

  // Makes a point the answer so far, unless one is on probation.
  HOTLOOP_INLINE void keep(const T* x, T f, T grad_norm) {
    if (on_probation()) return;
    team_.each([&](auto at) { at.store(v_.best, at.load(x)); });
    p_.best_f = f;
    p_.lowest = min_of(p_.lowest, f);
    p_.best_grad_norm = grad_norm;
  }

  // Called when f has stopped falling: moves to the next stage of confirming that, or ends the
  // solve after the last. The point is no minimum if a clearly lower one was seen on the way.
  HOTLOOP_INLINE void run_flat(T f, bool along_gradient) {
    if (along_gradient && (!is_.scaled || is_rescaled() || p_.check == 2)) {
      const bool undercut = f - p_.lowest > max_of(p_.negligible, noise_margin());
      return undercut || !is_finite(noise_margin()) ? finish(Status::stalled) : converge(f);
    }
    p_.check = along_gradient ? 2 : 1;
    along_gradient ? switch_units() : history_.clear();
  }

  // Switches the scale off or on, but never on while the scaled gradient overflows. The pairs are
  // in the old units, so they must go.
  HOTLOOP_INLINE void switch_units() {
    p_.unscaled = !p_.unscaled || !is_finite(p_.steepness);
    history_.clear();
  }

  HOTLOOP_INLINE void converge(T f) {
    keep(v_.x, f, p_.grad_norm);
    finish(Status::converged);
  }

  // Follows each search, which has left the objective at f. It may put an answer on probation, and
  // so take back the status that has just been given.
  HOTLOOP_INLINE void verify(T f, bool gave_up) {
    Verification<T>& verification = p_.verification;
    const bool is_spent = p_.iterations >= settings_.max_iter || p_.grad_norm == 0;
    if (verification.has_vanished(f)) {
      verification.fail(p_.iterations);
      return converge(f);
    }
    // The search's noise is 8 epsilon (|f| + the sum of |g_i x_i|).
    const T before = p_.search.origin.f;
    const T sum = p_.search.noise * (1 / (8 * epsilon<T>)) - before;
    if (!is_spent && verification.postpones(p_.status, before, sum, f, p_.iterations)) {
      p_.status = Status::running;
    } else if (verification.on_probation()) {
      const T fall = -p_.search.origin.slope * p_.search.t;
      if (!gave_up && !is_spent && verification.goes_on(fall, p_.iterations)) return;
      if (verification.upholds(p_.best_f, f, distance_from_best(), static_cast<T>(settings_.ftol)))
        return finish(verification.claim);
      if (!verification.keeps_units(p_.best_f, f)) restore_units();
      verification.fail(p_.iterations);
      p_.flat_searches = 0;
      p_.check = 0;
      keep(v_.x, f, p_.grad_norm);
      if (p_.grad_norm == 0) finish(Status::converged);
    } else if (p_.finished() && !is_spent) {
      verification.begin(p_.status, p_.best_f, p_.iterations);
      p_.status = Status::running;
      choose_units();
    }
    if (p_.status == Status::max_iter) finish(verification.at_last(p_.best_f));
  }

  HOTLOOP_INLINE void choose_units() {
    const T depth = magnitude(p_.best_f) + epsilon<T> * magnitude(p_.verification.first_f);
    const T over_depth = compiled::reciprocal(depth > 0 ? 2 * depth : 1);
    const auto guess = [&](auto at) {
      const Pack g = at.load(v_.g);
      return max_of(at.load(v_.curvature), g * over_depth * g);
    };
    Maximum<Team> most;
    Sum<Team> variables;
    team_.each([&](auto at) {
      most.add(guess(at));
      variables.add(guess(at) > 0 ? Pack{} + 1 : Pack{});
    });
    team_.reduce(most, variables);
    p_.verification.rough = variables.total > Verification<T>::few_variables;
    const T slack = p_.verification.rough ? variables.total : 1;
    team_.each([&](auto at) {
      const Pack curvature = min_of(slack * guess(at), Pack{} + most.total);
      at.store(v_.unit, curvature > 0 ? compiled::inverse_sqrt(curvature) : Pack{});
    });
    history_.clear();
  }

  HOTLOOP_INLINE void restore_units() {
    p_.verification.rescaled = false;
    team_.each([&](auto at) { at.store(v_.unit, Pack{} + 1); });
    history_.clear();
  }

  // The most that a variable differs from the answer so far, over its own size.
  HOTLOOP_INLINE T distance_from_best() const {
    Maximum<Team> distance;
    team_.each([&](auto at) {
      const Pack x = at.load(v_.x), best = at.load(v_.best);
      distance.add(compiled::divide(magnitude(x - best), max_of(magnitude(x), magnitude(best))));
    });
    team_.reduce(distance);
    return distance.total;
  }

  HOTLOOP_INLINE void finish(Status status) { p_.status = status; }

  const Team& team_;
  PairHistory<Team, Pairs> history_;
  const Vectors<T> v_;
  const Features is_;
  const Settings& settings_;
  Progress<T>& p_;
};

}  // namespace hotloop::lbfgs::detail

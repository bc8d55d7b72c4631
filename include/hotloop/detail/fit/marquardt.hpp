// Levenberg-Marquardt for one fit in each lane, with no branch that depends on a fit.
//
// The caller evaluates the normal equations at `trial` and calls advance(), which judges that point
// and chooses the next. Lanes are at different stages, so every decision is a mask:
//
//   judge      keep the trial if the cost fell, and adjust the damping by how well the linear model
//              foretold that (Nielsen, "Damping parameter in Marquardt's method", 1999)
//   test       stop if an undamped step would move the answer by a tiny part of its standard error
//   plan       solve (J^T J + damping D) step = J^T r, inside the bounds
//
// D follows the diagonal of J^T J, as in More, "The Levenberg-Marquardt algorithm: implementation
// and theory" (1978), and every test compares like with like. So nothing depends on units.
//
// Near the minimum, rounding hides the change in the cost long before it hides the gradient. There
// the change is estimated from the gradients at both ends of the step.
#pragma once

#include "hotloop/detail/fit/equations.hpp"
#include "hotloop/detail/fit/job.hpp"

namespace hotloop::fit::detail {

/// What the solver keeps for each parameter. Lanes that share out the rows also share this.
template <class Real, int N, bool Precise>
struct Workings {
  Equations<Real, N, Precise> here;  ///< At `p`.
  Equations<Real, N, Precise> next;  ///< At `trial`, and once that is judged, scratch.
  Real p[N], trial[N], lower[N], upper[N];
  Real unit[N];    ///< In the precise pass, the equations are for the parameters over these.
  Real memory[N];  ///< The diagonal of J^T J, or half of what this was, if that is more.
  Real scratch[N];
  MaskOf<Real> held[N];         ///< Left out of the step that is being planned.
  MaskOf<Real> approaching[N];  ///< The last step was cut short by one of its bounds.
};

template <class Real, class Model, bool Precise, class Rows>
class Marquardt {
 public:
  static constexpr int N = Model::parameters;
  using T = ScalarOf<Real>;
  using Mask = MaskOf<Real>;
  using Sums = Equations<Real, N, Precise>;
  using Sum = typename Sums::Sum;

  const Job& job;
  const typename Model::Features is;
  const Rows rows;
  Workings<Real, N, Precise>& w;

  Mask running{};
  Real status{};
  Real iterations{};
  Real caution{};  ///< See losses.hpp.

  HOTLOOP_INLINE Marquardt(const Job& job, Rows rows, Workings<Real, N, Precise>& workings)
      : job(job), is(job.features), rows(rows), w(workings) {}

  /// Starts the chosen lanes, whose `p`, bounds and `iterations` have been set.
  HOTLOOP_INLINE void start(Mask chosen) {
    rows.each(0, N, [&](int i) {
      if (is.bounded) {
        const Real inside = clamped(i, w.p[i]) + zero_if_finite(w.p[i]);
        w.p[i] = chosen ? (w.lower[i] <= w.upper[i] ? inside : unknown()) : w.p[i];
        w.approaching[i] = w.approaching[i] && !chosen;
      }
      w.trial[i] = chosen ? w.p[i] : w.trial[i];
      if (Precise) w.unit[i] = chosen ? splat<Real>(1) : w.unit[i];
    });
    const auto reset = [&](Real& field, double value) {
      field = chosen ? splat<Real>(value) : field;
    };
    reset(gain_, is_robust() ? 1 / job.loss_scale : 1);
    reset(caution, 1);
    reset(growth_, 2);
    reset(idle_, 0);
    reset(least_decrement_, positive_infinity());
    damping_ = chosen ? (iterations > 0 ? splat<Real>(eps) : splat<Real>(first_damping)) : damping_;
    running = running || chosen;
    fresh_ = fresh_ || chosen;
    closing_ = closing_ && !chosen;
    rescaled_ = rescaled_ && !chosen;
  }

  /// Takes `next`, the equations at `trial`.
  HOTLOOP_INLINE void advance() {
    if (is.fixes || is.bounded) forget_fixed_parameters();
    const Mask kept = judge();
    w.here.update(
        rows, [&](const auto& old, const auto& now) { return select(kept, now, old); }, w.next);
    rows.each(0, N, [&](int i) {
      const Real memory = max_of(rounded(w.here(i, i)), fresh_ ? Real{} : w.memory[i] / 2);
      const Real learnt = leapt_ ? max_of(w.memory[i], rounded(w.next(i, i))) : w.memory[i];
      w.memory[i] = kept ? memory : learnt;
      w.p[i] = kept ? w.trial[i] : w.p[i];
    });
    running = running && !closing_;
    if constexpr (Precise) choose_units(kept);
    fresh_ = rescaled_;
    test();
    plan();
  }

  HOTLOOP_INLINE Mask is_fixed(int i) const {
    const Mask named = mask_of<Real>(is.fixes && (job.fixed >> i & 1) != 0);
    return is.bounded ? Mask(named || w.lower[i] == w.upper[i]) : named;
  }

  HOTLOOP_INLINE Real degrees_of_freedom() const {
    Real count = point_count();
    rows.loop(0, N, [&](int i) { count = is_fixed(i) ? count : count - 1; });
    return count;
  }

  /// How much rounding the model shifts each residual.
  HOTLOOP_INLINE Real rounding() const {
    return eps * compiled::sqrt(compiled::divide(w.here.totals[size], point_count() + 1));
  }

  /// What y is multiplied by, beside its weight.
  HOTLOOP_INLINE Real gain() const { return Precise || is_robust() ? gain_ : splat<Real>(1); }
  HOTLOOP_INLINE Real unit(int i) const { return Precise ? w.unit[i] : splat<Real>(1); }
  HOTLOOP_INLINE bool is_robust() const { return is.loss >= Loss::huber; }
  HOTLOOP_INLINE static Real code(Status status) { return splat<Real>(static_cast<int>(status)); }
  HOTLOOP_INLINE static Real unknown() { return zero_if_finite(splat<Real>(positive_infinity())); }

 private:
  static constexpr T eps = epsilon<T>;
  // The part of a standard error that the answer may be from the minimum.
  static constexpr T tolerance = sizeof(T) == 4 ? 1e-3 : 1e-6;
  // More makes a poor start safer, and a good one slower.
  static constexpr T first_damping = 1e-3;
  // While the fit is poor, this also damps steps that are large beside the parameter itself. Such a
  // step can carry a rate or a width to where the model no longer depends on it. The cap lets a
  // parameter that happens to be near 0 move.
  static constexpr T relative_damping = 300, most_relative_damping = 1e8;
  // A step that gains less than this part of its prediction has often jumped to a plateau.
  static constexpr T least_ratio = 0.1;
  // A derivative that is only rounding noise, like the angle's of a round spot, gives its parameter
  // an absurd step. That shows when the diagonal has grown this much by the trial.
  static constexpr T most_growth = 1e4;
  // The part of the data's sum of squares that rounding the parameters may change, if that is also
  // more than a standard error.
  static constexpr T coarsest = sizeof(T) == 4 ? 1e-7 : 1e-14;
  // The first step toward a bound stops this far along, since the model is often degenerate on it.
  static constexpr T first_approach = 0.9;
  // A fit ends after this many steps that are lost in rounding. At the minimum each counts as
  // three, and one that the damping held back as a quarter.
  static constexpr T most_idle = 9;
  // The quick pass lets a Jacobian that has lost rank try this many steps to regain it.
  static constexpr T quick_patience = 8;

  HOTLOOP_INLINE Real point_count() const {
    return is.masked ? w.here.totals[points] : splat<Real>(static_cast<T>(job.points));
  }

  HOTLOOP_INLINE Real clamped(int i, Real value) const {
    return min_of(max_of(value, w.lower[i]), w.upper[i]);
  }

  HOTLOOP_INLINE Real step(int i) const {
    return Precise ? (w.trial[i] - w.p[i]) / w.unit[i] : w.trial[i] - w.p[i];
  }

  HOTLOOP_INLINE void end(Mask chosen, Real as) {
    status = chosen ? as : status;
    running = running && !chosen;
  }

  // The model may have no derivative by a parameter that never moves.
  HOTLOOP_INLINE void forget_fixed_parameters() {
    rows.each(0, N + 1, [&](int i) {
      const Mask is_out = i < N ? is_fixed(i) : Mask{};
      rows.loop(0, min_of(i + 1, N), [&](int j) {
        w.next(i, j) = select(is_out || is_fixed(j), Sum(Real{}), w.next(i, j));
      });
    });
  }

  // Returns the lanes that move to the trial.
  HOTLOOP_INLINE Mask judge() {
    Real poison = zero_if_finite(w.next.totals[cost]), by_gradients{};
    Mask is_leap{};
    rows.loop(0, N, [&](int i) {
      const Real grown = rounded(w.next(i, i)) * (1 / most_growth);
      is_leap = is_leap || (grown > w.memory[i] && step(i) * grown * step(i) > w.here.totals[cost]);
      poison += zero_if_finite(rounded(w.next(i, i)) + rounded(w.next(N, i)) + w.trial[i]);
      by_gradients += step(i) * (rounded(w.here(N, i)) + rounded(w.next(N, i)));
    });
    const Real by_costs = w.here.totals[cost] - w.next.totals[cost];
    const Mask is_lost = predicted_ <= noise_;
    const Real fall = is_lost && magnitude(by_costs) <= noise_ ? by_gradients : by_costs;
    const Real ratio = compiled::divide(fall, predicted_);
    const Mask has_fallen = poison == 0 && predicted_ > 0 && ratio > least_ratio;
    const Mask is_lower = has_fallen && !is_leap;
    leapt_ = has_fallen && is_leap;

    // A step that only the damping made too short to measure says nothing against a longer one.
    timid_ = is_lost && max_of(noise_, 16 * predicted_) < decrement_ && growth_ == 2;
    const Real miss = 2 * ratio - 1, least = splat<Real>(0.1);
    const Real eased = damping_ * (timid_ ? least : max_of(1 - miss * miss * miss, least));
    const Real damping = is_lower || timid_ ? max_of(eased, splat<Real>(eps * eps))
                                            : max_of(damping_ * growth_, felt_damping_);
    const Mask stepped = running && !fresh_;
    damping_ = stepped ? damping : damping_;
    growth_ = stepped && !is_lower && !timid_ ? 2 * growth_ : splat<Real>(2);
    iterations = stepped ? iterations + 1 : iterations;
    idle_ = stepped && is_lower && !is_lost ? Real{} : idle_;
    wasted_ = stepped && is_lost;
    if (is_robust()) {  // A fall beyond the prediction shows that the curvature is too cautious.
      const Real changed = !is_lower ? 4 * caution : ratio > T(1.25) ? caution / 3 : caution;
      caution = stepped ? min_of(changed, splat<Real>(1)) : caution;
    }
    return running && (fresh_ || is_lower);
  }

  // Rescales a fit whose columns have sums of magnitudes far from 1, and evaluates it again.
  HOTLOOP_INLINE void choose_units(Mask kept) {
    constexpr T widest = sizeof(T) == 4 ? 1e6 : 1e60;
    const auto reach = [&](int i) {
      const Real sum = w.here.totals[first_reach + i];
      const bool counts = i < N || is.loss == Loss::squares;
      return mask_of<Real>(counts) && zero_if_finite(sum + 1 / sum) == 0 ? sum : splat<Real>(1);
    };
    Mask is_far{};
    rows.loop(0, N + 1,
              [&](int i) { is_far = is_far || reach(i) > widest || reach(i) < 1 / widest; });
    rescaled_ = running && kept && is_far && !rescaled_;
    rows.each(0, N, [&](int i) {
      const Real unit = w.unit[i] * (reach(N) / reach(i));
      w.unit[i] = rescaled_ && zero_if_finite(unit + 1 / unit) == 0 ? unit : w.unit[i];
    });
    gain_ = rescaled_ ? gain_ / reach(N) : gain_;
    least_decrement_ = rescaled_ ? splat<Real>(positive_infinity()) : least_decrement_;
  }

  HOTLOOP_INLINE void test() {
    const Sums& here = w.here;
    rows.each(0, N, [&](int i) {
      const Real pull = rounded(here(N, i));
      w.held[i] = is_fixed(i);
      if (is.bounded)
        w.held[i] =
            w.held[i] || (w.p[i] <= w.lower[i] && pull <= 0) || (w.p[i] >= w.upper[i] && pull >= 0);
    });
    w.next.factor(rows, here, [&](int i) { return w.held[i]; });
    decrement_ = w.next.decrement(rows);

    // Rounding the parameters raises the cost by about eps^2 `stiffness`. That also measures the
    // model's terms, which may be far larger than their sum, and so make each residual jitter.
    const Real value = here.totals[cost], grain = rounding();
    Real stiffness{}, poison = zero_if_finite(value);
    Mask lost_rank{};
    rows.loop(0, N, [&](int i) {
      const Real in_units = Precise ? w.p[i] / w.unit[i] : w.p[i];
      stiffness += in_units * rounded(here(i, i)) * in_units;
      poison += zero_if_finite(rounded(here(i, i)) + rounded(here(N, i)) + w.p[i]);
      lost_rank = lost_rank || (rounded(w.next(i, i)) == 0 && !w.held[i]);
    });
    const Real jitter =
        grain + eps * compiled::sqrt(compiled::divide(stiffness, point_count() + 1));
    noise_ = 16 * (eps * value + jitter * compiled::sqrt(magnitude(value)) + 16 * grain * grain) +
             4 * eps * eps * stiffness;
    const Real variance = compiled::divide(value, max_of(degrees_of_freedom(), splat<Real>(1)));

    const Mask is_idle = wasted_ && !(decrement_ < least_decrement_ * T(0.9));
    const Real at_minimum = predicted_ > 0 ? splat<Real>(3) : splat<Real>(most_idle);
    idle_ += !is_idle               ? Real{}
             : decrement_ <= noise_ ? at_minimum
             : timid_               ? splat<Real>(0.25)
                                    : splat<Real>(1);
    least_decrement_ = is_idle ? least_decrement_ : min_of(least_decrement_, decrement_);

    const Mask judged = running && !fresh_;
    const Mask is_tight = decrement_ <= tolerance * tolerance * variance + grain * grain;
    const Mask is_stuck = idle_ >= most_idle;
    // A model that suffers cancellation is noisier than its size suggests. Where no step helps, it
    // is enough to be well inside the errors, or to fit the data to nearly all their digits.
    const Mask is_near = decrement_ <= 2 * noise_ + variance / 100 || value <= 256 * noise_;
    const Mask is_coarse =
        eps * eps * stiffness > max_of(4 * variance, coarsest * here.totals[size]);
    const Mask is_level = !is_coarse && (is_tight || (is_stuck && is_near));
    const Mask is_spent = iterations >= static_cast<T>(job.max_iter);
    const Mask gives_up = mask_of<Real>(!Precise) && lost_rank && iterations >= quick_patience;
    end(judged && poison != 0, code(Status::not_finite));
    const Mask ends = judged && running && (is_tight || is_stuck || is_spent || gives_up);
    end(ends, is_level   ? code(Status::converged)
              : is_spent ? code(Status::max_iter)
                         : code(Status::stalled));
    if (is.loss == Loss::squares) return;

    // The covariance needs the true curvature, which takes one more evaluation.
    closing_ = ends && here.totals[provisional] > 0;
    caution = closing_ ? splat<Real>(eps * eps) : caution;
    running = running || closing_;
    fresh_ = fresh_ || closing_;
  }

  HOTLOOP_INLINE Real metric(int i) const {
    const Real in_units = Precise ? w.p[i] / w.unit[i] : w.p[i];
    const Real relative =
        compiled::divide(relative_damping * w.here.totals[cost], in_units * in_units);
    const Real capped = min_of(most_relative_damping * w.memory[i], relative);
    return w.p[i] == 0 ? w.memory[i] : max_of(w.memory[i], capped);
  }

  // Row i of J^T J times the step.
  HOTLOOP_INLINE Sum pushed(int i) const {
    Sum sum = Real{};
    rows.loop(0, N, [&](int j) { sum = sum + w.here(max_of(i, j), min_of(i, j)) * Sum(step(j)); });
    return sum;
  }

  HOTLOOP_INLINE void plan() {
    rows.each(0, N, [&](int i) {
      w.trial[i] = w.p[i];
      w.scratch[i] = metric(i);
    });
    // Data that are all zero give no scale to stop at, so an amplitude would shrink for ever. So
    // one that nearly vanishes is set to 0, and stays there while it would hardly matter.
    const Mask is_blank = w.here.totals[size] == 0;
    // A parameter that crosses a bound is held there, and the others are solved for again.
    constexpr int most_rounds = 3;
    HOTLOOP_ROLLED
    for (int round = 0; round < most_rounds; ++round) {
      w.next.factor(
          rows,
          [&](int i, int j) {
            if (i == j) return w.here(i, i) + Sum(damping_ * w.scratch[i]);
            return i == N && round > 0 ? w.here(N, j) - pushed(j) : w.here(i, j);
          },
          [&](int i) { return w.held[i]; });
      Mask crossed{};
      w.next.solve(rows, [&](int i, Real step) {
        const Real moved = w.p[i] + step * unit(i);
        const Mask is_slight =
            w.p[i] == 0 && 256 * step * rounded(w.here(i, i)) * step < w.here.totals[cost];
        const Mask vanishes = is_blank && (magnitude(moved) < magnitude(w.p[i]) / 16 || is_slight);
        w.trial[i] = w.held[i] || fresh_ ? w.trial[i] : vanishes ? Real{} : moved;
        if (is.bounded) crossed = crossed || clamped(i, w.trial[i]) != w.trial[i];
      });
      if (!is.bounded) break;
      const bool again = round + 1 < most_rounds && any(Mask(crossed && running));
      rows.each(0, N, [&](int i) { confine(i, again); });
      if (!again) break;
    }

    Real length{};
    rows.loop(0, N, [&](int i) { length += step(i) * w.scratch[i] * step(i); });
    rows.each(0, N, [&](int i) {
      w.scratch[i] = step(i) * rounded(w.here(N, i) + w.here(N, i) - pushed(i));
    });
    predicted_ = Real{};
    rows.loop(0, N, [&](int i) { predicted_ += w.scratch[i]; });
    felt_damping_ = length > 0 ? compiled::divide(predicted_, 4 * length) : Real{};
    // Near a mean of 0, the deviance's quadratic model promises far more than there is to gain.
    if (is.loss == Loss::poisson) predicted_ = min_of(predicted_, w.here.totals[cost] + noise_);
  }

  // Brings a parameter of the trial inside its bounds. Before another round, the step is left with
  // only the moves of those that are held.
  HOTLOOP_INLINE void confine(int i, bool again) {
    const Real inside = zero_if_finite(w.trial[i]) == 0 ? clamped(i, w.trial[i]) : w.p[i];
    const Mask crosses = inside != w.trial[i];
    const Real short_of = clamped(i, w.p[i] + first_approach * (inside - w.p[i]));
    w.trial[i] = crosses && !w.approaching[i] ? short_of : inside;
    w.held[i] = w.held[i] || crosses;
    if (again) {
      w.trial[i] = w.held[i] ? w.trial[i] : w.p[i];
    } else {
      w.approaching[i] = w.held[i];
    }
  }

  Mask fresh_{};     // The trial is `p` itself, and is kept whatever its cost.
  Mask closing_{};   // It is the last, and only for the covariance.
  Mask rescaled_{};  // It is in new units.
  Mask leapt_{};     // It was refused for moving a parameter whose derivative was noise.
  Mask wasted_{};    // The last step was too small for the cost to measure,
  Mask timid_{};     // and only because of the damping.
  Real damping_{};
  Real growth_{};        // What the next failure multiplies the damping by.
  Real felt_damping_{};  // Any less would hardly shorten the last step.
  Real predicted_{};     // The fall in cost that the linear model expects of the trial,
  Real decrement_{};     // and of an undamped step.
  Real least_decrement_{};
  Real noise_{};  // A change in cost that rounding could explain.
  Real idle_{};
  Real gain_{};
};

}  // namespace hotloop::fit::detail

// The solver for one problem, as a state machine that is told one evaluation at a time: search,
// bounds and stopping, for every team (see ring.hpp). Not part of the public interface.
//
// Bounds are kept by projection. A variable that the gradient holds against a bound is left out of
// the direction and of the pairs, and a trial point is clamped into the box.
#pragma once

#include "hotloop/lbfgs/line_search.hpp"
#include "hotloop/lbfgs/ring.hpp"
#include "hotloop/lbfgs/status.hpp"

namespace hotloop::lbfgs::detail {

template <class T>
struct Limits {
  T gtol;
  T ftol;
  T xtol;
  int max_iter;
};

/// The scalars that one evaluation leaves for the next. All zero at the start.
template <class T>
struct Progress {
  bool finished;
  bool settling;  ///< The trial is the best of a spent search, and is taken as it is.
  bool turned;    ///< In this search, the slope turned within a step too short to gain much.
  Status status;
  int iterations;
  int evaluations;
  int flat_searches;  ///< Since f last fell by enough to count,
  T mark;             ///< to this.
  T negligible;       ///< A decrease in f that is not worth a search.
  T grad_norm;        ///< At the current point.
  T best_f;
  T best_grad_norm;
  LineSearch<T> search;
};

/// One problem's vectors.
template <class T>
struct Vectors {
  T* trial;  ///< The point that is being evaluated.
  T* best;   ///< The answer so far.
  T* x;      ///< The current point, with its gradient and search direction.
  T* g;
  T* d;
  const T* lower;
  const T* upper;
};

template <class Team>
class Machine {
 public:
  using T = typename Team::Scalar;
  using Pack = typename Team::Pack;

  HOTLOOP_INLINE Machine(const Team& team, const RingMemory<T>& ring, const Vectors<T>& vectors,
                         const Limits<T>& limits, Progress<T>& progress)
      : team_(team), ring_(team, ring), v_(vectors), limits_(limits), p_(progress) {}

  /// Takes the value and gradient at `trial`, and either finishes or writes the next trial. Before
  /// the first call, x is the same as trial, and g and d are zero.
  HOTLOOP_INLINE void tell(T f, const T* g) {
    const Reading reading = read(f, g);
    const bool first = p_.evaluations++ == 0;
    if (first || (reading.finite && f < p_.best_f)) keep(v_.trial, f, reading.grad_norm);
    if (first && !reading.finite) return finish(Status::not_finite);

    const Outcome outcome = first ? Outcome::accept : judge(reading);
    if (outcome == Outcome::accept) accept(reading, g, first);
    if (outcome == Outcome::give_up) give_up();
    if (p_.finished) return;
    if (outcome != Outcome::retry)
      begin_search(outcome == Outcome::accept ? reading.sample.f : p_.search.origin.f);
    team_.each([&](auto at) {
      const Pack free = at.load(v_.x) + p_.search.t * at.load(v_.d);
      at.store(v_.trial, lesser(greater(free, at.load(v_.lower)), at.load(v_.upper)));
    });
  }

 private:
  static constexpr T min_curvature = T(1e-30);
  // Flat searches before ftol is met. With fewer, a pause in a narrow valley passes for its end.
  static constexpr int patience = 5;

  enum class Outcome : char { accept, retry, give_up };

  struct Reading {
    Sample<T> sample;
    bool finite;
    bool clamped;  // The step ran into a bound.
    T predicted;   // The change in f that the gradient at x foretold.
    T moved;
    T grad_norm;
  };

  // Whether moving from x along `way` would leave the box at once.
  template <class At>
  HOTLOOP_INLINE auto is_blocked(At at, Pack x, Pack way) const {
    return (way < 0 && x <= at.load(v_.lower)) || (way > 0 && x >= at.load(v_.upper));
  }

  template <class At>
  HOTLOOP_INLINE Pack projected(At at, Pack x, Pack g) const {
    return is_blocked(at, x, -g) ? Pack{} : g;
  }

  // The most that noise could be: the last half of f's digits.
  HOTLOOP_INLINE T doubtful() const { return p_.search.noise / square_root(64 * epsilon<T>); }

  HOTLOOP_INLINE Reading read(T f, const T* gradient) const {
    Pack poison{};
    Pack slope{};
    Pack clamped{};
    Pack predicted{};
    Pack moved{};
    Pack norm{};
    team_.each([&](auto at) {
      const Pack x = at.load(v_.trial);
      const Pack g = at.load(gradient);
      const Pack d = at.load(v_.d);
      const Pack s = x - at.load(v_.x);
      const auto stopped = is_blocked(at, x, d);
      poison += zero_if_finite(x) + zero_if_finite(g);
      slope += stopped ? Pack{} : g * d;
      clamped = stopped ? Pack{} + 1 : clamped;
      predicted += at.load(v_.g) * s;
      moved = greater(moved, magnitude(s));
      norm = greater(norm, magnitude(projected(at, x, g)));
    });
    const T spoilt = team_.sum(poison);
    return {.sample = {p_.search.t, f, team_.sum(slope) + spoilt},
            .finite = is_finite(f + spoilt),
            .clamped = team_.max(clamped) > 0,
            .predicted = team_.sum(predicted),
            .moved = team_.max(moved),
            .grad_norm = team_.max(norm) + spoilt};
  }

  HOTLOOP_INLINE Outcome judge(const Reading& reading) {
    LineSearch<T>& search = p_.search;
    const bool lower = reading.finite && search.is_lower(reading.sample, reading.predicted);
    if (p_.settling) return lower ? Outcome::accept : Outcome::give_up;
    if (lower &&
        (search.is_level(reading.sample) || reading.clamped || reading.grad_norm <= limits_.gtol)) {
      return Outcome::accept;
    }
    // Past the minimum, with nothing worth having at this point or before it.
    const auto turned_within = [&](T worth) {
      return limits_.ftol > 0 && reading.finite && !reading.clamped && reading.sample.slope >= 0 &&
             -reading.predicted <= worth && search.origin.f - reading.sample.f <= worth;
    };
    // An objective that cancels is noisier than its size suggests, and its values then reject every
    // trial. The slopes still show where the minimum is.
    const bool pinned = turned_within(p_.negligible);
    p_.turned = p_.turned || pinned || turned_within(doubtful());
    if (!pinned && search.advance(reading.sample, lower)) return Outcome::retry;
    if (pinned || !search.made_progress()) return Outcome::give_up;
    search.t = search.low.t;
    p_.settling = true;
    return Outcome::retry;
  }

  HOTLOOP_INLINE void accept(const Reading& reading, const T* g, bool first) {
    ring_.offer(
        [&](auto at) {
          const Pack x = at.load(v_.trial);
          const Pack s = x - at.load(v_.x);
          const auto held = s == 0 && (x <= at.load(v_.lower) || x >= at.load(v_.upper));
          return Difference<Pack>{s, held ? Pack{} : at.load(g) - at.load(v_.g)};
        },
        min_curvature);
    team_.each([&](auto at) {
      at.store(v_.x, at.load(v_.trial));
      at.store(v_.g, at.load(g));
    });
    p_.grad_norm = reading.grad_norm;
    p_.iterations += first ? 0 : 1;

    // A step that a bound or a spent search cut short says nothing about being near a minimum.
    const bool telling = !first && !reading.clamped && !p_.settling;
    const bool flat = limits_.ftol > 0 && p_.mark - reading.sample.f <= p_.negligible;
    p_.flat_searches = telling && flat ? p_.flat_searches + 1 : 0;
    if (p_.flat_searches == 0) p_.mark = reading.sample.f;
    if (reading.grad_norm <= limits_.gtol ||
        (telling && limits_.xtol > 0 && reading.moved <= limits_.xtol)) {
      converge(reading.sample.f);
    } else if (p_.flat_searches >= patience) {
      run_flat(reading.sample.f);
    } else if (p_.iterations >= limits_.max_iter) {
      finish(Status::max_iter);
    }
  }

  // The search found nothing. The pairs may be to blame, so the gradient gets a turn.
  HOTLOOP_INLINE void give_up() {
    // Along the gradient, there is nothing more to try.
    if (p_.turned) p_.flat_searches += ring_.empty() ? patience : 1;
    if (p_.flat_searches >= patience) return run_flat(p_.search.origin.f);
    if (ring_.empty()) return finish(Status::stalled);
    ring_.clear();
  }

  HOTLOOP_INLINE void begin_search(T f) {
    const auto gradient = [&](auto at) { return projected(at, at.load(v_.x), at.load(v_.g)); };
    const T slope = ring_.direction(v_.d, gradient, [&](auto at, Pack d) {
      const Pack x = at.load(v_.x);
      return is_blocked(at, x, d) || is_blocked(at, x, -at.load(v_.g)) ? Pack{} : d;
    });
    // With no usable direction, go down the gradient, so far that the fastest variable moves by 1.
    const bool steepest = slope == 0;
    Pack slopes{};
    Pack sensitivities{};
    Pack urgency{};  // The reciprocal of the step at which each variable meets its bound.
    team_.each([&](auto at) {
      const Pack x = at.load(v_.x);
      const Pack g = gradient(at);
      const Pack d = steepest ? -g / p_.grad_norm : at.load(v_.d);
      at.store(v_.d, d);
      slopes += g * d;
      sensitivities += magnitude(g * x);
      urgency = greater(urgency, d / ((d < 0 ? at.load(v_.lower) : at.load(v_.upper)) - x));
    });
    // Rounding x changes f by about epsilon times this, which matters where the minimum is near 0.
    const T sensitivity = team_.sum(sensitivities);
    p_.negligible = limits_.ftol * magnitude(f) + epsilon<T> * sensitivity;
    p_.search =
        LineSearch<T>::begin(f, team_.sum(slopes), 8 * epsilon<T> * (magnitude(f) + sensitivity),
                             (1 + 4 * epsilon<T>) / team_.max(urgency));
    p_.settling = p_.turned = false;
  }

  HOTLOOP_INLINE void keep(const T* x, T f, T grad_norm) {
    team_.each([&](auto at) { at.store(v_.best, at.load(x)); });
    p_.best_f = f;
    p_.best_grad_norm = grad_norm;
  }

  // f has stopped falling. That is no minimum if a clearly lower point was seen on the way.
  HOTLOOP_INLINE void run_flat(T f) {
    f - p_.best_f > greater(p_.negligible, doubtful()) ? finish(Status::stalled) : converge(f);
  }

  HOTLOOP_INLINE void converge(T f) {
    keep(v_.x, f, p_.grad_norm);
    finish(Status::converged);
  }

  HOTLOOP_INLINE void finish(Status status) {
    p_.finished = true;
    p_.status = status;
  }

  const Team& team_;
  Ring<Team> ring_;
  const Vectors<T> v_;
  const Limits<T> limits_;
  Progress<T>& p_;
};

}  // namespace hotloop::lbfgs::detail

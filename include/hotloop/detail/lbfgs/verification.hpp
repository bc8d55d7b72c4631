// A test of a minimum that does not depend on the units of f or x. Not part of the public
// interface.
//
// A small gradient, or a search that gains nothing, may only mean that f is small or that the
// variables have very different sizes. So when a solve is about to end, its answer is put on
// probation. Each variable is given a unit in which f has a curvature of about 1, and the search
// goes on for a few steps in those units:
//
//   solve --claim--> probation --nothing much changed--> end, with the claimed point and status
//     ^                  |
//     +------------------+  f fell and x moved: go on in the new units
//
// The curvatures cost no evaluations. For a pair (s, y), y_i^2 / s.y is at most the Hessian's i-th
// diagonal entry, and over a set of conjugate steps those terms add up to it. For an f that is
// never negative, g_i^2 / 2f is another lower bound. Too low a guess only makes a variable move
// more, which is the safe side. So old pairs' terms fade, and fall along with f: the curvature in a
// decay's rate, for one, goes as the square of an amplitude that may since have shrunk.
//
// With more variables than there have been steps, the guesses are *rough*: they show which
// variables happened to move. Taken as they are, they would make a well-scaled problem a badly
// scaled one. So differences of up to a factor of n are ignored, and a search that gained little in
// the new units takes turns with the caller's.
#pragma once

#include "hotloop/detail/core/arithmetic.hpp"
#include "hotloop/lbfgs/status.hpp"

namespace hotloop::lbfgs::detail {

template <class T>
struct Verification {
  static constexpr bool single = sizeof(T) == 4;
  /// The steps of a probation. More find the floor of a narrower valley, and float64 can have far
  /// narrower ones.
  static constexpr int most_steps = single ? 5 : 14;
  /// The most variables whose curvatures are not rough.
  static constexpr int few_variables = 10;

  Status claim = Status::running;  ///< Anything else means that a probation is under way.
  /// The iteration at which that ends. After a failed one, or a claim that was put off, gtol and
  /// xtol are ignored until then.
  int until = 0;
  short failures = 0;
  bool rescaled = false;  ///< The search is in the verification's units.
  bool rough = false;     ///< The latest units came from more than few_variables guesses.
  T first_f = 0;
  T paired_f = 0;  ///< The size of f where the latest pair's step began.
  T promised = 0;  ///< The falls in f that the slopes of this probation's steps foretold.
  T converged_f = zero_if_finite(positive_infinity());  ///< At the first claim of convergence.

  HOTLOOP_INLINE bool on_probation() const { return claim != Status::running; }
  HOTLOOP_INLINE bool trusts_tolerances(int iterations) const { return iterations >= until; }

  /// Takes a new pair, whose step began at `f`. Returns the share of f that is left since the last.
  HOTLOOP_INLINE T shrinkage(T f) {
    const T before = paired_f;
    paired_f = magnitude(f);
    return paired_f < before ? paired_f / before : 1;
  }

  /// Once a tolerance has been met, a later stall is only rounding, at a point that is lower still.
  HOTLOOP_INLINE void begin(Status claimed, T f, int iterations) {
    if (claimed == Status::converged && !is_finite(converged_f)) converged_f = f;
    claim = is_finite(converged_f) ? Status::converged : claimed;
    until = iterations + most_steps;
    rescaled = true;
    promised = 0;
  }

  /// On the way to f = 0 at x = 0, each search takes a fair share off f, and the sum of |g_i x_i|
  /// stays a small multiple of f; near any other minimum it is far more or far less. A probation
  /// would fail there, and cost the pairs and the caller's units. So a first claim of convergence
  /// is only noted, and for as long as both signs hold, the search goes on as it was.
  ///
  /// Takes a search that went from `before` to `f`, with the sum where it began. Returns whether
  /// its claim, if any, is put off.
  HOTLOOP_INLINE bool postpones(Status claimed, T before, T sum, T f, int iterations) {
    if (failures > 0 || on_probation()) return false;
    const bool heads_for_zero =
        f > 0 && f < T(0.97) * before && sum >= T(1.9) * before && sum <= 16 * before;
    if (!heads_for_zero) until = 0;
    if (!heads_for_zero || claimed != Status::converged || is_finite(converged_f)) return false;
    converged_f = f;
    until = iterations + 3 * most_steps;
    return true;
  }

  /// Takes the fall that a step's slope foretold. While each is more than all before it, the search
  /// is leaving a plateau, and the probation is prolonged.
  HOTLOOP_INLINE bool goes_on(T fall, int iterations) {
    const bool gathers_pace = fall > promised;
    promised += fall;
    return gathers_pace || iterations < until;
  }

  /// Whether to go on in the new units, after a probation that took f from `claimed` to `f` failed.
  HOTLOOP_INLINE bool keeps_units(T claimed, T f) const {
    constexpr T little = T(1e-7);  // A share of all that f has fallen since the start.
    return !rough || failures % 2 == 1 || claimed - f > little * (first_f - f);
  }

  /// A probation forgets the pairs, so they come ever more rarely.
  HOTLOOP_INLINE void fail(int iterations) {
    claim = Status::running;
    until = iterations + (2 * most_steps << min_of<int>(failures++, 3));
  }

  /// How to end when the iterations run out. All that they have gained may be next to nothing.
  HOTLOOP_INLINE Status at_last(T f) const {
    return converged_f - f <= T(1e-4) * magnitude(f) ? Status::converged : Status::max_iter;
  }

  /// Where the minimum is f = 0 at x = 0, both always have all of their way to go, and no probation
  /// could uphold a claim. It is enough that f is next to nothing, beside both its first value and
  /// that at which a tolerance was met. Either alone could be huge for want of a good start or
  /// units.
  HOTLOOP_INLINE bool has_vanished(T f) const {
    return f > 0 && f <= T(single ? 1e-4 : 1e-10) * converged_f &&
           f <= T(single ? 1e-10 : 1e-20) * first_f;
  }

  /// Whether a probation that took f from `claimed` to `f` upholds the claim. `moved` is the most
  /// that a variable changed, over its own size.
  HOTLOOP_INLINE bool upholds(T claimed, T f, T moved, T ftol) const {
    const T fall = claimed - f;
    if (fall <= max_of(ftol, T(single ? 1e-4 : 1e-9)) * magnitude(f)) return true;
    // Where the minimum is 0, f always has most of its way to fall. So ask how far x would go if it
    // kept this pace until f had gone.
    if (moved <= T(single ? 1e-2 : 1e-6) || moved * max_of(magnitude(f), fall) <= T(1e-3) * fall)
      return true;
    // In rough units f would take too long to vanish, so a second claim is judged by the start
    // alone.
    return rough && failures > 0 &&
           max_of(fall, magnitude(f)) <= T(single ? 1e-7 : 1e-12) * (first_f - f);
  }
};

}  // namespace hotloop::lbfgs::detail

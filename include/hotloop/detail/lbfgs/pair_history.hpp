// One problem's curvature pairs. Not part of the public interface.
//
// A pair is a step s and the change y that it made in the gradient. L-BFGS keeps the last few,
// which together stand for H, an estimate of the inverse Hessian, and searches along -H g. This
// file decides which pairs are admitted, and whether their direction can be trusted. Where they lie
// and how H is applied depends on the team, and is left to a class Pairs, which supplies:
//
//   slots                                  the ring of places for pairs; the oldest is overwritten
//   put(slot, difference, rho)             stores the pair that difference(at) gives, and 1 / s.y
//   multiply(state, v, gradient, finish)   calls finish(at, H gradient); the vector v is scratch
//
// Here `at` is a position in the vectors, as Team::each gives it. Vectors are passed as functions
// of it, so that they are computed as they are used and need no storage.
#pragma once

#include "hotloop/detail/lbfgs/team.hpp"

namespace hotloop::lbfgs::detail {

inline constexpr int longest_history = 128;

template <class T>
struct alignas(16) HistoryState {
  int count;
  int next;  ///< The slot that the next pair takes. Slots fill from 0.
  T gamma;   ///< s.y / y.y of the newest pair. H is built up from gamma times the identity.
};

struct Slots {
  int size;

  HOTLOOP_INLINE int older(int slot) const { return (slot == 0 ? size : slot) - 1; }
  HOTLOOP_INLINE int newer(int slot) const { return slot + 1 == size ? 0 : slot + 1; }
};

template <class Pack>
struct Difference {
  Pack s;
  Pack y;
};

template <class Team, class Pairs>
class PairHistory {
 public:
  using T = typename Team::Scalar;
  using Pack = typename Team::Pack;

  HOTLOOP_INLINE PairHistory(const Team& team, Pairs& pairs, HistoryState<T>& state)
      : team_(team), pairs_(pairs), state_(state) {}

  HOTLOOP_INLINE bool empty() const { return state_.count == 0; }
  HOTLOOP_INLINE void clear() { state_ = {}; }

  /// Stores the pair that `difference(at)` gives, and returns 1 / s.y, if that is positive by more
  /// than rounding could explain. It returns 0 for any other pair, which could cost H its positive
  /// definiteness, and so send the direction uphill.
  template <class MakeDifference>
  HOTLOOP_INLINE T offer(MakeDifference difference, T min_curvature) {
    Sum<Team> ss;
    Sum<Team> sy;
    Sum<Team> yy;
    const auto measure = [&](auto at, Sum<Team>& of_s, Sum<Team>& of_both, Sum<Team>& of_y) {
      const Difference<Pack> pair = difference(at);
      of_s.add(pair.s * pair.s);
      of_both.add(pair.s * pair.y);
      of_y.add(pair.y * pair.y);
    };
    each_apart(team_, measure, ss, sy, yy);
    const T rounding = epsilon<T> * square_root(ss.total) * square_root(yy.total);
    const T rho = 1 / sy.total;
    const T gamma = sy.total / yy.total;
    if (!(sy.total > rounding && sy.total > min_curvature && is_finite(rho) && is_finite(gamma)))
      return 0;
    pairs_.put(state_.next, difference, rho);
    state_ = {min_of(state_.count + 1, pairs_.slots.size), pairs_.slots.newer(state_.next), gamma};
    return rho;
  }

  /// Writes d = confine(at, -H g), where g is `gradient(at)`, and `confine` may zero the variables
  /// that must not move. Returns false if there is no pair, or if d.g is not negative by more than
  /// its rounding error; the caller must then fill d.
  template <class Gradient, class Confine>
  HOTLOOP_INLINE bool direction(T* d, Gradient gradient, Confine confine) {
    if (empty()) return false;
    Sum<Team> slope;
    Sum<Team> size;
    pairs_.multiply(state_, d, gradient, [&](auto at, Pack uphill) {
      const Pack value = confine(at, -uphill);
      const Pack product = gradient(at) * value;
      slope.add(product);
      size.add(magnitude(product));
      at.store(d, value);
    });
    team_.reduce(slope, size);
    return slope.total < -4 * epsilon<T> * size.total;
  }

 private:
  const Team& team_;
  Pairs& pairs_;
  HistoryState<T>& state_;
};

}  // namespace hotloop::lbfgs::detail

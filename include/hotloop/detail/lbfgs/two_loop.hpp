// The two-loop recursion, which computes H g from m pairs without forming H. It is from Nocedal,
// "Updating quasi-Newton matrices with limited storage" (1980). Not part of the public interface.
//
//   v = g
//   newest pair to oldest:    alpha_i = rho_i s_i.v;    v -= alpha_i y_i
//   v *= gamma
//   oldest pair to newest:    v += (alpha_i - rho_i y_i.v) s_i
//
// Each update is fused with the dot product that the next one needs, so v is swept 2m + 1 times and
// not 4m. The members of a team share out the variables, and meet for each of the 2m dot products.
// Each depends on the one before, so a small problem is bound by their latency. A large one is
// bound by reading the pairs, each of which is read twice.
#pragma once

#include "hotloop/detail/lbfgs/pair_history.hpp"

namespace hotloop::lbfgs::detail {

/// Implements Pairs::multiply, for at least one pair. `pairs` supplies s(slot), y(slot), rho(slot),
/// and alpha(slot), which is scratch that each member has to itself.
template <class Team, class Pairs, class T, class Gradient, class Finish>
HOTLOOP_INLINE void two_loop(const Team& team, Pairs& pairs, const HistoryState<T>& state, T* v,
                             Gradient gradient, Finish finish) {
  // v = (v + factor * row) * scale; returns next . v. The store comes last, since the compiler
  // could not move a load before it.
  const auto pass = [&](T factor, auto row, T scale, auto next) {
    return team.sum_over([&](auto at) {
      const auto value = (at.load(v) + factor * at.load(row)) * scale;
      const auto product = at.load(next) * value;
      at.store(v, value);
      return product;
    });
  };

  int slot = pairs.slots.older(state.next);
  T dot = team.sum_over([&](auto at) {
    const auto value = gradient(at);
    at.store(v, value);
    return at.load(pairs.s(slot)) * value;
  });
  HOTLOOP_ROLLED
  for (int left = state.count - 1; left > 0; --left) {
    const T alpha = pairs.alpha(slot) = pairs.rho(slot) * dot;
    const int older = pairs.slots.older(slot);
    dot = pass(-alpha, pairs.y(slot), 1, pairs.s(older));
    slot = older;
  }
  // The oldest pair ends the first loop and starts the second, and the pass between applies gamma.
  T coefficient = pairs.rho(slot) * dot;
  coefficient -= pairs.rho(slot) * pass(-coefficient, pairs.y(slot), state.gamma, pairs.y(slot));
  HOTLOOP_ROLLED
  for (int left = state.count - 1; left > 0; --left) {
    const int newer = pairs.slots.newer(slot);
    const T alpha = pairs.alpha(newer);
    const T rho = pairs.rho(newer);
    coefficient = alpha - rho * pass(coefficient, pairs.s(slot), 1, pairs.y(newer));
    slot = newer;
  }
  team.each([&](auto at) { finish(at, at.load(v) + coefficient * at.load(pairs.s(slot))); });
}

/// Evenly spaced rows, or single values.
template <class T>
struct Spaced {
  T* first;
  long long stride;

  HOTLOOP_INLINE T* operator[](int i) const { return first + i * stride; }
};

/// Where one problem's pairs lie.
template <class T>
struct PairRows {
  Spaced<T> s;
  Spaced<T> y;
  Spaced<T> rho;  ///< 1 / s.y
  int history;
};

/// Pairs that are read straight from their rows in memory, with no copy on chip.
template <class Team>
class PlainPairs {
 public:
  using T = typename Team::Scalar;

  const Slots slots;

  HOTLOOP_INLINE PlainPairs(const Team& team, const PairRows<T>& rows)
      : slots{rows.history}, team_(team), rows_(rows) {}

  HOTLOOP_INLINE const T* s(int slot) const { return rows_.s[slot]; }
  HOTLOOP_INLINE const T* y(int slot) const { return rows_.y[slot]; }
  HOTLOOP_INLINE T rho(int slot) const { return *rows_.rho[slot]; }
  HOTLOOP_INLINE T& alpha(int slot) { return alpha_[slot]; }

  /// Only the leader writes rho. That needs no barrier, since the recursion's first reduction comes
  /// before any member reads it.
  template <class MakeDifference>
  HOTLOOP_INLINE void put(int slot, MakeDifference difference, T rho) {
    each_apart(team_, [&](auto at) {
      const auto pair = difference(at);
      at.store(rows_.s[slot], pair.s);
      at.store(rows_.y[slot], pair.y);
    });
    if (team_.leads()) *rows_.rho[slot] = rho;
  }

  template <class Gradient, class Finish>
  HOTLOOP_INLINE void multiply(const HistoryState<T>& state, T* v, Gradient gradient,
                               Finish finish) {
    two_loop(team_, *this, state, v, gradient, finish);
  }

 protected:
  const Team& team_;
  const PairRows<T> rows_;

 private:
  T alpha_[longest_history];
};

}  // namespace hotloop::lbfgs::detail

// One problem's curvature pairs, and the two-loop recursion over them. Not part of the public
// interface. Like its neighbours here, it includes no standard header.
//
// A team is whoever works on one problem: a CPU thread with its vector lanes, a few lanes of a
// warp, or a block. All members hold the same scalars and take the same branches, and each vector
// element is only ever touched by one member. A Team supplies:
//
//   Scalar, Pack           the element type, and as many elements as a member takes at once
//   each(body)             body(at) over the variables; at.load(row) and at.store(row, pack) move
//                          a pack, and lanes past the end load as 0
//   sum(pack), max(pack)   over all that the members accumulated
//   publish(body)          body() on one member, between barriers: how shared scalars are written
//   stage(pairs, size, v)  where to read the pairs and keep the vector v during the recursion
#pragma once

#include "hotloop/core/arithmetic.hpp"

namespace hotloop::lbfgs::detail {

inline constexpr int longest_history = 128;

template <class T>
struct RingState {
  int count;
  int next;  ///< The slot that the next pair takes. Slots fill from 0.
  T gamma;   ///< s.y / y.y of the newest pair.
};

template <class T>
struct RingMemory {
  RingState<T>* state;
  T* rho;    ///< [history] 1 / s.y
  T* pairs;  ///< [history, 2, pitch] s and y.
  long long pitch;
  int history;
};

template <class T>
struct Staged {
  const T* pairs;
  T* vector;
};

template <class Pack>
struct Difference {
  Pack s;
  Pack y;
};

template <class Team>
class Ring {
 public:
  using T = typename Team::Scalar;
  using Pack = typename Team::Pack;

  HOTLOOP_INLINE Ring(const Team& team, const RingMemory<T>& memory)
      : team_(team), memory_(memory), state_(*memory.state) {}

  HOTLOOP_INLINE bool empty() const { return state_.count == 0; }

  HOTLOOP_INLINE void clear() {
    state_ = {};
    team_.publish([&] { *memory_.state = state_; });
  }

  /// Stores the pair that `difference(at)` gives, if its curvature is safely positive.
  template <class MakeDifference>
  HOTLOOP_INLINE void offer(MakeDifference difference, T min_curvature) {
    Pack ss{};
    Pack sy{};
    Pack yy{};
    team_.each([&](auto at) {
      const Difference<Pack> pair = difference(at);
      ss += pair.s * pair.s;
      sy += pair.s * pair.y;
      yy += pair.y * pair.y;
    });
    const T curvature = team_.sum(sy);
    const T y_squared = team_.sum(yy);
    const T rounding = epsilon<T> * square_root(team_.sum(ss)) * square_root(y_squared);
    const T rho = 1 / curvature;
    const T gamma = curvature / y_squared;
    if (!(curvature > rounding && curvature > min_curvature && is_finite(rho) &&
          is_finite(gamma))) {
      return;
    }

    const int slot = state_.next;
    T* const s = memory_.pairs + 2 * memory_.pitch * slot;
    team_.each([&](auto at) {
      const Difference<Pack> pair = difference(at);
      at.store(s, pair.s);
      at.store(s + memory_.pitch, pair.y);
    });
    state_ = {lesser(state_.count + 1, memory_.history), newer(slot), gamma};
    team_.publish([&] {
      memory_.rho[slot] = rho;
      *memory_.state = state_;
    });
  }

  /// Writes d = confine(at, -H g), where g is `gradient(at)`, and returns the slope g.d. Returns 0
  /// if there is no pair or that is not clearly downhill; d is then the caller's to fill.
  ///
  /// Each pass applies one pair and already gathers the next pair's dot product.
  template <class Gradient, class Confine>
  HOTLOOP_INLINE T direction(T* d, Gradient gradient, Confine confine) const {
    if (empty()) return 0;
    const Staged<T> staged = team_.stage(memory_.pairs, 2 * memory_.pitch * state_.count, d);
    const auto s = [&](int slot) { return staged.pairs + 2 * memory_.pitch * slot; };
    const auto y = [&](int slot) { return s(slot) + memory_.pitch; };
    T* const v = staged.vector;
    T alpha[longest_history];

    // v = (v + factor * row) * scale; returns next . v.
    const auto pass = [&](T factor, const T* row, T scale, const T* next) {
      Pack dot{};
      team_.each([&](auto at) {
        const Pack value = (at.load(v) + factor * at.load(row)) * scale;
        dot += at.load(next) * value;
        at.store(v, value);
      });
      return team_.sum(dot);
    };

    int slot = older(state_.next);
    Pack first{};
    team_.each([&](auto at) {
      const Pack value = gradient(at);
      first += at.load(s(slot)) * value;
      at.store(v, value);
    });
    T dot = team_.sum(first);

    for (int age = 0; age < state_.count - 1; ++age, slot = older(slot)) {
      alpha[age] = memory_.rho[slot] * dot;
      dot = pass(-alpha[age], y(slot), 1, s(older(slot)));
    }
    T coefficient = memory_.rho[slot] * dot;
    dot = pass(-coefficient, y(slot), state_.gamma, y(slot));
    coefficient -= memory_.rho[slot] * dot;
    for (int age = state_.count - 2; age >= 0; --age) {
      dot = pass(coefficient, s(slot), 1, y(newer(slot)));
      slot = newer(slot);
      coefficient = alpha[age] - memory_.rho[slot] * dot;
    }

    Pack slopes{};
    Pack sizes{};
    team_.each([&](auto at) {
      const Pack value = confine(at, -(at.load(v) + coefficient * at.load(s(slot))));
      const Pack product = gradient(at) * value;
      slopes += product;
      sizes += magnitude(product);
      at.store(d, value);
    });
    const T slope = team_.sum(slopes);
    return slope < -4 * epsilon<T> * team_.sum(sizes) ? slope : 0;
  }

 private:
  HOTLOOP_INLINE int older(int slot) const { return (slot == 0 ? memory_.history : slot) - 1; }
  HOTLOOP_INLINE int newer(int slot) const { return slot + 1 == memory_.history ? 0 : slot + 1; }

  const Team& team_;
  RingMemory<T> memory_;
  RingState<T> state_;
};

}  // namespace hotloop::lbfgs::detail

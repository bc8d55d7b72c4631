// Routing one token, and the gradient of that, for a team: a warp, or a CPU thread. A team supplies
// rank(), size(), sync(), and sum(value) and max(value) over its members.
//
// Both kinds of scores are a softmax: of the logits, or of their log-sigmoids. Experts are ranked
// by their logits, which rounding has not yet made equal.
#pragma once

#include <cmath>

#include "loss/balance.hpp"

namespace hotloop::loss {

struct Router {
  Tokens tokens;
  DType dtype;
  Source logits;
  int64_t k;
  Scores scores;
  bool normalize;
  double z_loss;

  template <class T>
  HOTLOOP_INLINE RealOf<T> logit(const T* row, int64_t expert) const {
    return widen(row[expert]);
  }

  template <class Real>
  HOTLOOP_INLINE Real exponent(Real z) const {
    return scores == Scores::softmax ? z : lesser<Real>(z, 0) - std::log1p(std::exp(-magnitude(z)));
  }

  template <class Real>
  HOTLOOP_INLINE Real exponent_slope(Real z) const {
    return scores == Scores::softmax ? 1 : 1 / (1 + std::exp(z));
  }
};

/// The softmax of value(i), for i below `count`.
template <class Real>
struct Normaliser {
  Real max = -largest<Real>;
  Real reciprocal;

  template <class Team, class Value>
  HOTLOOP_INLINE Normaliser(const Team& team, int count, Value value) {
    for (int i = team.rank(); i < count; i += team.size()) max = greater(max, value(i));
    max = team.max(max);
    Real sum = 0;
    for (int i = team.rank(); i < count; i += team.size()) sum += std::exp(value(i) - max);
    reciprocal = 1 / team.sum(sum);
  }

  HOTLOOP_INLINE Real operator()(Real value) const { return std::exp(value - max) * reciprocal; }
  HOTLOOP_INLINE Real logsumexp() const { return max - std::log(reciprocal); }
};

/// router_loss. It leaves the probabilities and the squares for the balance loss to add up.
struct Route : Router {
  int64_t* experts;
  void* gates;
  LoadBalance balance;

  template <class T, class Team, class Real = RealOf<T>>
  HOTLOOP_INLINE void operator()(T, const Team& team, int64_t token, Real* probs,
                                 Real* squares) const {
    const T* const row = logits.at<T>(token);
    const int count = static_cast<int>(tokens.experts);
    const auto exponent_of = [&](int64_t i) { return exponent(logit(row, i)); };
    const Normaliser<Real> all(team, count, exponent_of);
    for (int i = team.rank(); i < count; i += team.size())
      probs[token * count + i] = all(exponent_of(i));
    if (z_loss != 0) {
      const Real size =
          scores == Scores::softmax
              ? all.logsumexp()
              : Normaliser<Real>(team, count, [&](int i) { return logit(row, i); }).logsumexp();
      if (team.rank() == 0) squares[token] = size * size;
    }

    // Each slot takes the best of those that rank below the one before.
    int64_t* const chosen = experts + token * k;
    decltype(ranking(Real{}, 0)) last{};
    for (int slot = 0; slot < k; ++slot) {
      decltype(last) best{};
      for (int i = team.rank(); i < count; i += team.size()) {
        const auto rank = ranking(logit(row, i), i);
        if (slot == 0 || rank < last) best = greater(best, rank);
      }
      last = team.max(best);
      if (team.rank() == slot % team.size()) chosen[slot] = index_of(last);
    }

    const auto exponent_in = [&](int slot) { return exponent_of(chosen[slot]); };
    const Normaliser<Real> gating =
        normalize ? Normaliser<Real>(team, static_cast<int>(k), exponent_in) : all;
    for (int slot = team.rank(); slot < k; slot += team.size())
      static_cast<T*>(gates)[token * k + slot] = narrow<T>(gating(exponent_in(slot)));
  }

  /// Takes the room for what the tokens leave, and gives the job that adds it up.
  template <class Real>
  HOTLOOP_INLINE LoadBalance take(Arena& arena, Real*& probs, Real*& squares) const {
    LoadBalance job = balance;
    job.probs.data = probs = arena.take<Real>(tokens.count * tokens.experts);
    job.squares = squares = arena.take<Real>(tokens.count);
    return job;
  }
};

struct RouteBackward : Router {
  const int64_t* experts;
  const void* slope;
  const int64_t* counted;
  Operand for_loss;
  const void* for_gates;  ///< May be null.
  Sink out;

  template <class T, class Team, class Real = RealOf<T>>
  HOTLOOP_INLINE void operator()(T, const Team& team, int64_t token) const {
    const T* const row = logits.at<T>(token);
    T* const gradient = out.at<T>(token);
    const int count = static_cast<int>(tokens.experts);
    const int slots = for_gates != nullptr ? static_cast<int>(k) : 0;
    // An index that router_loss did not give must not lead outside the row.
    const auto expert_in = [&](int slot) {
      return lesser<uint64_t>(experts[token * k + slot], count - 1);
    };
    const auto upstream = [&](int slot) {
      return widen(static_cast<const T*>(for_gates)[token * k + slot]);
    };

    // A token that nothing depends on gets zeros, whatever it holds.
    Real used = tokens.counts(token) ? 1 : 0;
    for (int slot = team.rank(); slot < slots; slot += team.size())
      used = upstream(slot) != 0 ? 1 : used;
    if (team.max(used) == 0) {
      for (int i = team.rank(); i < count; i += team.size()) gradient[i] = narrow<T>(0);
      return;
    }

    const auto exponent_of = [&](int64_t i) { return exponent(logit(row, i)); };
    const auto exponent_in = [&](int slot) { return exponent_of(expert_in(slot)); };
    const Normaliser<Real> all(team, count, exponent_of);
    const Normaliser<Real> gating =
        normalize && slots > 0 ? Normaliser<Real>(team, slots, exponent_in) : all;
    const Normaliser<Real> raw =
        scores == Scores::softmax || z_loss == 0
            ? all
            : Normaliser<Real>(team, count, [&](int i) { return logit(row, i); });
    const Real scale = tokens.counts(token) ? static_cast<Real>(for_loss.get()) : 0;
    const Real* const slopes = static_cast<const Real*>(slope) + tokens.sequence_of(token) * count;
    const Real pull = z_loss != 0 && scale != 0 ? 2 * scale * static_cast<Real>(z_loss) /
                                                      static_cast<Real>(*counted) * raw.logsumexp()
                                                : 0;

    // A softmax's gradient is p (upstream - its mean under p).
    Real mean = 0;
    Real gate_mean = 0;
    for (int i = team.rank(); i < count; i += team.size()) mean += all(exponent_of(i)) * slopes[i];
    for (int slot = team.rank(); slot < slots; slot += team.size())
      gate_mean += gating(exponent_in(slot)) * upstream(slot);
    gate_mean = team.sum(gate_mean);
    mean = scale * team.sum(mean) + (normalize ? 0 : gate_mean);
    const auto write = [&](int64_t i, Real as_gate) {
      const Real z = logit(row, i);
      const Real value =
          (all(exponent(z)) * (scale * slopes[i] - mean) + as_gate) * exponent_slope(z);
      gradient[i] = narrow<T>(pull != 0 ? value + pull * raw(z) : value);
    };
    for (int i = team.rank(); i < count; i += team.size()) write(i, 0);
    team.sync();  // The chosen experts' entries are written again, and those must land last.
    for (int slot = team.rank(); slot < slots; slot += team.size())
      write(expert_in(slot),
            gating(exponent_in(slot)) * (upstream(slot) - (normalize ? gate_mean : 0)));
  }
};

template <Isa isa>
void run(Cpu<isa> cpu, const Route& job, Arena& arena);
void run(const Cuda& gpu, const Route& job, Arena& arena);
template <Isa isa>
void run(Cpu<isa> cpu, const RouteBackward& job, Arena& arena);
void run(const Cuda& gpu, const RouteBackward& job, Arena& arena);

}  // namespace hotloop::loss

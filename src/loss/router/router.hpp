// A mixture of experts' router, for one token: score the experts, choose the best k, and compute
// their gates. The probabilities are left for the balance loss (balance.hpp), and so is
// logsumexp(logits)^2, whose mean is the router's z-loss. The backward pass computes the scores
// again from the logits, so they need not be saved.
//
// The code is written once for a team, which is a warp or a CPU thread's vector lanes. To share out
// the k slots, a team has rank(), size(), sync(), sum(value) and max(value). For the experts:
//
//   each(count, body)   Calls body(at) until all are covered. `at` loads and stores one Pack, a
//                       lane's float or a CPU's vector, as in core/simd/row.hpp.
//   hold(count, value)  Returns a callable equal to value(at), which may cache its results.
//   choose(...)         Writes the k best experts. It ranks logits, since rounding can make the
//                       scores of different logits equal.
#pragma once

#include <cmath>

#include "loss/router/balance.hpp"

namespace hotloop::loss {

struct Router {
  Tokens tokens;
  DType dtype;
  SpacedSource logits;
  int64_t k;
  Scores scores;
  bool normalize;
  double z_loss;
  const void* expert_bias;
  int groups;
  int top_groups;
  double scaling_factor;

  /// Whether the experts rank otherwise than their logits do.
  HOTLOOP_INLINE bool is_steered() const { return expert_bias != nullptr || top_groups < groups; }
  HOTLOOP_INLINE bool has_raw_gates() const { return scores == Scores::raw_sigmoid && !normalize; }

  /// Steering can choose experts whose scores have all vanished. Their gates are then 0.
  template <class Real>
  HOTLOOP_INLINE Real gates_divisor(Real chosen_scores) const {
    return is_steered() ? max_of(chosen_scores, Real(1e-30)) : chosen_scores;
  }
};

/// The experts' softmax or sigmoid scores, before they are divided by their sum. A common factor
/// cancels in that division, so one is chosen that puts the best score between 1/2 and 1. The sum
/// then neither overflows nor vanishes.
template <class Team, class Real>
struct Scoring {
  using Pack = typename Team::template Pack<Real>;

  const Team& team;
  int count;
  bool softmax;
  Real top;  ///< The greatest logit, but finite if all are masked.

  template <class Logits>
  HOTLOOP_INLINE Scoring(const Team& team, const Router& job, const Logits& z)
      : team(team),
        count(static_cast<int>(job.tokens.experts)),
        softmax(job.scores == Scores::softmax) {
    Pack most = Pack{} - largest<Real>;
    team.each(count, [&](auto at) { most = max_of(most, z(at)); });
    top = team.max(most);
  }

  template <class Value>
  HOTLOOP_INLINE Value operator()(Value z) const {
    if (softmax) return exponential(z);
    return Team::exp(min_of(z, Value{}) - min_of<Real>(top, 0)) / (1 + Team::exp(-magnitude(z)));
  }

  template <class Value>
  HOTLOOP_INLINE Value exponential(Value z) const {
    return Team::exp(z - top);
  }

  /// What turns a score back into a plain sigmoid.
  HOTLOOP_INLINE Real sigmoid_unit() const { return Team::exp(min_of<Real>(top, 0)); }

  /// The sum of term(at) over the experts.
  template <class Term>
  HOTLOOP_INLINE Real total(const Term& term) const {
    Pack sum{};
    team.each(count, [&](auto at) { sum += term(at); });
    return team.sum(sum);
  }

  /// The sum of the exponentials, given that of the scores.
  template <class Logits>
  HOTLOOP_INLINE Real exponentials(const Logits& z, Real scores) const {
    return softmax ? scores : total([&](auto at) { return exponential(z(at)); });
  }
};

/// The sum of term(slot) over a token's slots.
template <class Team, class Term>
HOTLOOP_INLINE auto over_slots(const Team& team, int slots, const Term& term) {
  decltype(term(0)) sum = 0;
  for (int slot = team.rank(); slot < slots; slot += team.size()) sum += term(slot);
  return team.sum(sum);
}

/// What the tokens leave for the balance loss, and where a steered one ranks its experts.
template <class Real>
struct RouteScratch {
  Real* probs;
  Real* squares;
  Real* merits;  ///< For each token: one for each expert, and then one for each group.
};

/// router_loss. It leaves the probabilities and the squares for the balance loss to add up.
struct Route : Router {
  int64_t* experts;
  void* gates;
  LoadBalance balance;

  template <class T, class Team, class Real = RealOf<T>>
  HOTLOOP_INLINE void operator()(T, const Team& team, int64_t token,
                                 const RouteScratch<Real>& scratch) const {
    const T* const row = logits.at<T>(token);
    const int count = static_cast<int>(tokens.experts);
    const auto z =
        team.hold(count, [&](auto at) { return at.or_else(at.load(row), -infinity<Real>); });
    const Scoring<Team, Real> score(team, *this, z);
    const auto scored = team.hold(count, [&](auto at) { return score(z(at)); });
    const Real sum = score.total(scored);
    team.each(count, [&, share = 1 / sum](auto at) {
      at.store(scratch.probs + token * count, scored(at) * share);
    });
    if (z_loss != 0) {
      const Real logsumexp = score.top + std::log(score.exponentials(z, sum));
      if (team.rank() == 0) scratch.squares[token] = logsumexp * logsumexp;
    }

    const int slots = static_cast<int>(k);
    int64_t* const chosen = experts + token * slots;
    if (is_steered()) {
      Real* const merits = scratch.merits + token * (count + groups);
      const auto* const bias = static_cast<const Real*>(expert_bias);
      team.each(count, [&, unit = score.softmax ? 1 / sum : score.sigmoid_unit()](auto at) {
        const auto plain = scored(at) * unit;
        at.store(merits, bias != nullptr ? plain + at.load(bias) : plain);
      });
      if (top_groups < groups) strike_out_groups(team, merits);
      const auto merit =
          team.hold(count, [&](auto at) { return at.or_else(at.load(merits), -infinity<Real>); });
      team.choose(merits, merit, count, chosen, slots);
    } else {
      team.choose(row, z, count, chosen, slots);
    }
    const auto score_in = [&](int slot) { return score(widen(row[chosen[slot]])); };
    const Real divisor = normalize ? gates_divisor(over_slots(team, slots, score_in)) : sum;
    for (int slot = team.rank(); slot < slots; slot += team.size()) {
      const Real gate =
          has_raw_gates() ? score_in(slot) * score.sigmoid_unit() : score_in(slot) / divisor;
      static_cast<T*>(gates)[token * slots + slot] =
          narrow<T>(gate * static_cast<Real>(scaling_factor));
    }
  }

  /// Masks the experts of all but the best groups, as in DeepSeek-V3. A member takes whole groups.
  template <class Team, class Real>
  HOTLOOP_INLINE void strike_out_groups(const Team& team, Real* merits) const {
    const int size = static_cast<int>(tokens.experts) / groups;
    Real* const of_group = merits + tokens.experts;
    team.sync();
    for (int group = team.rank(); group < groups; group += team.size()) {
      Real best = -infinity<Real>;
      Real second = size > 1 ? best : 0;
      for (int i = group * size; i < (group + 1) * size; ++i) {
        second = max_of(second, min_of(best, merits[i]));
        best = max_of(best, merits[i]);
      }
      of_group[group] = best + second;
    }
    team.sync();
    for (int group = team.rank(); group < groups; group += team.size()) {
      int better = 0;
      for (int other = 0; other < groups; ++other)
        better += ranking(of_group[other], other) > ranking(of_group[group], group) ? 1 : 0;
      for (int i = 0; better >= top_groups && i < size; ++i)
        merits[group * size + i] = -infinity<Real>;
    }
    team.sync();
  }

  /// Takes the room for what the tokens leave, and gives the job that adds it up.
  template <class Real>
  HOTLOOP_INLINE LoadBalance take(Arena& arena, RouteScratch<Real>& scratch) const {
    LoadBalance job = balance;
    job.probs.data = scratch.probs = arena.take<Real>(tokens.count * tokens.experts);
    job.squares = scratch.squares = arena.take<Real>(tokens.count);
    scratch.merits = arena.take<Real>(is_steered() ? tokens.count * (tokens.experts + groups) : 0);
    return job;
  }
};

struct RouteBackward : Router {
  const int64_t* experts;
  const void* slope;
  const int64_t* counted;
  Operand for_loss;
  const void* for_gates;  ///< May be null.
  SpacedSink out;

  template <class T, class Team, class Real = RealOf<T>>
  HOTLOOP_INLINE void operator()(T, const Team& team, int64_t token) const {
    const T* const row = logits.at<T>(token);
    T* const gradient = out.at<T>(token);
    const int count = static_cast<int>(tokens.experts);
    const int slots = for_gates != nullptr ? static_cast<int>(k) : 0;
    // An index that router_loss did not give must not lead outside the row.
    const auto expert_in = [&](int slot) {
      return min_of<uint64_t>(experts[token * k + slot], count - 1);
    };
    const auto upstream = [&](int slot) {
      return widen(static_cast<const T*>(for_gates)[token * k + slot]) *
             static_cast<Real>(scaling_factor);
    };
    const auto z =
        team.hold(count, [&](auto at) { return at.or_else(at.load(row), -infinity<Real>); });
    const Real* const slope_row =
        static_cast<const Real*>(slope) + tokens.sequence_of(token) * count;
    const auto slopes = team.hold(count, [&](auto at) { return at.load(slope_row); });

    // A token that nothing depends on gets zeros, whatever it holds.
    const bool counts = tokens.counts(token);
    const auto is_used = [&](int slot) -> Real { return upstream(slot) != 0 ? 1 : 0; };
    if (!counts && over_slots(team, slots, is_used) == 0) {
      return team.each(count,
                       [&](auto at) { at.store(gradient, typename Team::template Pack<Real>{}); });
    }

    const Scoring<Team, Real> score(team, *this, z);
    const auto scored = team.hold(count, [&](auto at) { return score(z(at)); });
    const auto score_in = [&](int slot) { return score(widen(row[expert_in(slot)])); };
    const Real sum = score.total(scored);
    const Real share = 1 / sum;
    const Real gate_share = has_raw_gates() ? score.sigmoid_unit()
                            : normalize && slots > 0
                                ? 1 / gates_divisor(over_slots(team, slots, score_in))
                                : share;
    const Real scale = counts ? static_cast<Real>(for_loss.get()) : 0;
    Real pull = 0;
    if (z_loss != 0 && scale != 0) {
      const Real all = score.exponentials(z, sum);
      pull = 2 * scale * static_cast<Real>(z_loss) * (score.top + std::log(all)) /
             (static_cast<Real>(*counted) * all);
    }

    // For p = score / sum(scores), the gradient with respect to log(score) is p times the
    // difference between the upstream gradient and its mean under p. That applies to the
    // probabilities, and to normalized gates over the chosen experts alone.
    const Real gate_mean = gate_share * over_slots(team, slots, [&](int slot) {
                             return score_in(slot) * upstream(slot);
                           });
    const Real mean = scale * share * score.total([&](auto at) {
      return scored(at) * slopes(at);
    }) + (normalize || has_raw_gates() ? 0 : gate_mean);
    const auto entry = [&](auto logit, auto its_score, auto its_slope, Real as_gate) {
      const auto value = its_score * (share * (scale * its_slope - mean) + as_gate);
      if (score.softmax) return value + pull * its_score;
      const auto through_sigmoid = value / (1 + Team::exp(logit));
      return pull != 0 ? through_sigmoid + pull * score.exponential(logit) : through_sigmoid;
    };
    team.each(count, [&](auto at) { at.store(gradient, entry(z(at), scored(at), slopes(at), 0)); });
    team.sync();  // The chosen experts' entries are written again, and those must land last.
    for (int slot = team.rank(); slot < slots; slot += team.size()) {
      const uint64_t i = expert_in(slot);
      const Real as_gate = gate_share * (upstream(slot) - (normalize ? gate_mean : 0));
      gradient[i] = narrow<T>(entry(widen(row[i]), score_in(slot), slope_row[i], as_gate));
    }
  }
};

template <Isa isa>
void run(Cpu<isa> cpu, const Route& job, Arena& arena);
void run(const Cuda& gpu, const Route& job, Arena& arena);
template <Isa isa>
void run(Cpu<isa> cpu, const RouteBackward& job, Arena& arena);
void run(const Cuda& gpu, const RouteBackward& job, Arena& arena);

}  // namespace hotloop::loss

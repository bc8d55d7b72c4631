// Losses that walk along rows of logits, written once for both devices. A job is a function of a
// team and a row's number. The team is a CPU thread with its vector lanes (cpu_team.hpp), or some
// of a GPU's threads (gpu_team.cuh), and supplies:
//
//   Real, Value              the type of sums; and what one member holds: a vector, or a float
//   each(begin, end, visit)  calls visit(at) until those columns are covered. at.load(row, fill)
//                            gives a Group of Values, with `fill` past the end, and
//                            at.store(row, group) writes one. All members make the same calls
//   span                     the most columns that a member may add up before sums lose accuracy
//   max(value), sum(value)   over the members, and given to all
//   leads(), sync()          whether this member writes the row's scalars; a barrier
//   exp, tanh, product       of Values. A product is never fused with a later sum
//
// A row's type is known only at run time. That costs a branch for each Group, and lets one kernel
// serve every mix of types.
#pragma once

#include "loss/cross_entropy/cross_entropy.hpp"

namespace hotloop::loss {

template <class Void>
struct TypedRow {
  Void* data;
  DType dtype;
};

template <class Value, int Count>
struct Group {
  static constexpr int count = Count;

  Value values[Count];

  HOTLOOP_INLINE Value& operator[](int i) { return values[i]; }
  HOTLOOP_INLINE const Value& operator[](int i) const { return values[i]; }
};

/// What is done to a logit before the softmax: times `gain`, and then cap * tanh if there is a cap.
struct Shaping {
  double gain = 1;
  double cap = 0;

  HOTLOOP_INLINE static Shaping of(const CrossEntropy& job) {
    return {job.gain<double>(), job.softcap};
  }
};

/// One row of logits, as the softmax sees them. Columns past its end are masked classes.
template <class Team>
class ShapedRow {
 public:
  using Real = typename Team::Real;
  using Value = typename Team::Value;

  HOTLOOP_INLINE ShapedRow(TypedRow<const void> row, const Shaping& shaping)
      : row_(row), gain_(static_cast<Real>(shaping.gain)), cap_(static_cast<Real>(shaping.cap)) {}

  template <class At>
  HOTLOOP_INLINE auto operator()(At at) const {
    auto z = at.load(row_, -infinity<Real>);
    if (cap_ != 0) {
      for (Value& each : z.values)
        each = capped(each, gain_, cap_, [](Value x) { return Team::tanh(x); });
    } else if (gain_ != 1) {
      // The row's maximum is a rounded product, which an unrounded one could exceed.
      for (Value& each : z.values) each = Team::product(each, gain_);
    }
    return z;
  }

  /// Takes gradients for the shaped logits `z` back through the cap.
  template <class Values>
  HOTLOOP_INLINE void uncap(Values& gradient, const Values& z) const {
    if (cap_ == 0) return;
    for (int i = 0; i < Values::count; ++i) gradient[i] *= cap_slope(z[i], cap_);
  }

 private:
  TypedRow<const void> row_;
  Real gain_;
  Real cap_;
};

/// The job's class weights from `first_class` on, or ones; and 0 past the row's end.
template <class Real, class At>
HOTLOOP_INLINE auto class_weights(const CrossEntropy& job, int64_t first_class, At at) {
  if (job.weights == nullptr) return at.inside();
  constexpr DType real = sizeof(Real) == 8 ? DType::float64 : DType::float32;
  return at.load({static_cast<const Real*>(job.weights) + first_class, real}, Real{0});
}

/// Which of Sums' two kinds of spread is kept.
enum class Spread : std::uint8_t { none, of_weights, of_entropy };

/// The Sums of some logits, by the online softmax (see cross_entropy/rows.cuh). Each member of a
/// team has its own, in Values, and together they give the row's, in Reals.
template <class Team, class Value>
struct Tally {
  using Real = typename Team::Real;

  Value max = Value{} - largest<Real>;
  Value sum = {};
  Value spread = {};
  Value weight = {};  ///< The total of the weights in `spread`.

  HOTLOOP_INLINE void raise_to(Value higher, Spread kind) {
    const Value rise = higher - max;
    const Value shrink = Team::exp(-rise);
    if (kind == Spread::of_weights) spread += weighted(weight, rise);
    if (kind == Spread::of_entropy) spread = weighted(shrink, spread + weighted(sum, rise));
    sum *= shrink;
    max = higher;
  }

  template <class Values>
  HOTLOOP_INLINE Value max_with(const Values& z) const {
    Value most = max;
    for (const Value& each : z.values) most = max_of(most, each);
    return most;
  }

  /// Returns their exponentials, which are summed first so that the running sum swallows none.
  template <class Values>
  HOTLOOP_INLINE Values add(const Values& z, Spread kind) {
    raise_to(max_with(z), kind);
    Values exponentials;
    Value added{};
    for (int i = 0; i < Values::count; ++i) added += exponentials[i] = Team::exp(z[i] - max);
    sum += added;
    if (kind == Spread::of_entropy) weigh(z, exponentials);
    return exponentials;
  }

  /// Adds to the spread, for logits that have been added.
  template <class Values>
  HOTLOOP_INLINE void weigh(const Values& z, const Values& weights) {
    Value spreads{};
    Value total{};
    for (int i = 0; i < Values::count; ++i) {
      spreads += weighted(weights[i], max - z[i]);
      total += weights[i];
    }
    spread += spreads;
    weight += total;
  }

  /// Adds the tally of other logits.
  HOTLOOP_INLINE void absorb(Tally other, Spread kind) {
    raise_to(max_of(max, other.max), kind);
    other.raise_to(max, kind);
    sum += other.sum;
    spread += other.spread;
    weight += other.weight;
  }

  HOTLOOP_INLINE Tally<Team, Real> across_team(Spread kind) {
    const Real most = Team::max(max);
    raise_to(most - Value{}, kind);
    if (kind == Spread::none) return {most, Team::sum(sum)};
    return {most, Team::sum(sum), Team::sum(spread), Team::sum(weight)};
  }

  HOTLOOP_INLINE Sums<Value> sums() const { return {max, sum, spread}; }
};

/// Calls `body(begin, end)` on runs of columns that are each within the team's span.
template <class Team, class Body>
HOTLOOP_INLINE void for_each_span(int64_t count, Body body) {
  HOTLOOP_ROLLED
  for (int64_t begin = 0; begin < count; begin += Team::span)
    body(begin, min_of(begin + Team::span, count));
}

/// The tally of a row. `weights(at)` is called only for Spread::of_weights.
template <class Team, class Weights>
HOTLOOP_INLINE auto tally_row(const ShapedRow<Team>& logits, int64_t count, Spread kind,
                              Weights weights) {
  Tally<Team, typename Team::Real> total;
  for_each_span<Team>(count, [&](int64_t begin, int64_t end) __attribute__((always_inline)) {
    Tally<Team, typename Team::Value> mine;
    Team::each(begin, end, [&](auto at) __attribute__((always_inline)) {
      const auto z = logits(at);
      mine.add(z, kind);
      if (kind == Spread::of_weights) mine.weigh(z, weights(at));
    });
    begin == 0 ? void(total = mine.across_team(kind)) : total.absorb(mine.across_team(kind), kind);
  });
  return total;
}

/// Writes `gradient(at)` along a row, which may be that of the logits that it reads. A narrower
/// type then lands on logits that other members read at the same time, so all must read first.
template <class Team, class Gradient>
HOTLOOP_INLINE void write_row(TypedRow<void> out, int64_t count, bool narrows, Gradient gradient) {
  Team::each(0, count, [&](auto at) __attribute__((always_inline)) {
    const auto values = gradient(at);
    if (narrows) Team::sync();
    at.store(out, values);
  });
}

template <class Team>
HOTLOOP_INLINE void clear_row(TypedRow<void> out, int64_t count) {
  write_row<Team>(out, count, false, [](auto at) { return decltype(at.inside()){}; });
}

/// Calls `body(T*)` with the row's data. Only a row whose Real is double holds doubles.
template <class Real, class Void, class Body>
HOTLOOP_INLINE void with_elements(TypedRow<Void> row, Body body) {
  const auto as = [&]<class T>(T) { body(Spaced<Void>(row.data, 0).template at<T>(0)); };
  if (sizeof(Real) == 8 || row.dtype == DType::float32) {
    as(Real{});
  } else if constexpr (sizeof(Real) == 4) {
    row.dtype == DType::bfloat16 ? as(BFloat16{}) : as(Float16{});
  }
}

}  // namespace hotloop::loss

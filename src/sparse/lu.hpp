// Factoring and substitution, written once for both back ends.
//
// A team works on a few systems in lockstep, with their storage interleaved so that one index
// serves them all. Every entry is a sum of products in a fixed order (Crout's form), and has one
// writer, so there are no atomics. A Team supplies:
//
//   Value                       one number for each system that the caller holds: a vector on the
//                               CPU; a scalar on the GPU, where the systems are in different lanes
//   team[slot]                  the storage
//   each(begin, end, body)      body(i) for each i, shared among the members; then a barrier
//   each_sum(begin, end, partial, finish)
//                               finish(i, sum of partial(i, share) over the shares); then a barrier
#pragma once

#include "sparse/schedule.hpp"

namespace hotloop::sparse {

/// One member's part of a sum: terms `first`, `first + step` and so on.
struct Share {
  int32_t first;
  int32_t step;
};

template <class Value>
struct Pair {
  Value lower;
  Value upper;
};

template <class Team>
class Lu {
 public:
  using Value = typename Team::Value;

  HOTLOOP_INLINE Lu(const Team& team, const Schedule& schedule)
      : team_(team), schedule_(schedule) {}

  /// Turns A, in the pairs and the pivots, into L (unit diagonal), U and the pivots' reciprocals.
  HOTLOOP_INLINE void factor() const {
    for (int32_t level = 0; level < schedule_.levels; ++level) {
      const int32_t begin = schedule_.level_start[level];
      const int32_t end = schedule_.level_start[level + 1];
      team_.each_sum(
          begin, end,
          [&](int32_t i, Share share) {
            return sum_along_row(i, share, [&](Link link) { return upper(link.pair); });
          },
          [&](int32_t i, Value sum) { pivot(i) = 1 / (pivot(i) - sum); });
      team_.each_sum(
          schedule_.column_start[begin], schedule_.column_start[end],
          [&](int32_t pair, Share share) {
            return pair < schedule_.listed_pairs ? sum_listed(pair, share)
                                                 : sum_merged(pair, share);
          },
          [&](int32_t pair, Pair<Value> sum) {
            lower(pair) = (lower(pair) - sum.lower) * pivot(schedule_.positions[pair].column);
            upper(pair) -= sum.upper;
          });
    }
  }

  /// Solves L U y = work, in place.
  HOTLOOP_INLINE void substitute() const {
    for (int32_t level = 1; level < schedule_.levels; ++level) {
      team_.each_sum(
          schedule_.level_start[level], schedule_.level_start[level + 1],
          [&](int32_t i, Share share) {
            return sum_along_row(i, share, [&](Link link) { return work(link.column); });
          },
          [&](int32_t i, Value sum) { work(i) -= sum; });
    }
    for (int32_t level = schedule_.levels - 1; level >= 0; --level) {
      team_.each_sum(
          schedule_.level_start[level], schedule_.level_start[level + 1],
          [&](int32_t j, Share share) {
            Value sum{};
            for_share(
                schedule_.column_start[j], schedule_.column_start[j + 1], share,
                [&](int32_t pair) { sum += upper(pair) * work(schedule_.positions[pair].row); });
            return sum;
          },
          [&](int32_t j, Value sum) { work(j) = (work(j) - sum) * pivot(j); });
    }
  }

 private:
  HOTLOOP_INLINE Value& lower(int32_t pair) const { return team_[Schedule::lower_slot(pair)]; }
  HOTLOOP_INLINE Value& upper(int32_t pair) const { return team_[Schedule::upper_slot(pair)]; }
  HOTLOOP_INLINE Value& pivot(int32_t i) const {
    return team_[schedule_.slot(Schedule::pivots, i)];
  }
  HOTLOOP_INLINE Value& work(int32_t i) const { return team_[schedule_.slot(Schedule::work, i)]; }

  template <class Body>
  HOTLOOP_INLINE static void for_share(int32_t begin, int32_t end, Share share, Body body) {
#ifdef __CUDA_ARCH__
#pragma unroll 4  // A term is two dependent loads; this lets four of them overlap.
#endif
    for (int32_t i = begin + share.first; i < end; i += share.step) body(i);
  }

  // Row i of L, times whatever `other` picks for each of its entries.
  template <class Other>
  HOTLOOP_INLINE Value sum_along_row(int32_t i, Share share, Other other) const {
    Value sum{};
    for_share(schedule_.row_start[i], schedule_.row_start[i + 1], share, [&](int32_t at) {
      const Link link = schedule_.links[at];
      sum += lower(link.pair) * other(link);
    });
    return sum;
  }

  // L(i, k) U(k, j) for the lower half of the pair at (i, j), and L(j, k) U(k, i) for the upper.
  HOTLOOP_INLINE void add(Pair<Value>& sum, Term term) const {
    sum.lower += lower(term.in_row) * upper(term.in_column);
    sum.upper += lower(term.in_column) * upper(term.in_row);
  }

  HOTLOOP_INLINE Pair<Value> sum_listed(int32_t pair, Share share) const {
    Pair<Value> sum{};
    for_share(schedule_.term_start[pair], schedule_.term_start[pair + 1], share,
              [&](int32_t at) { add(sum, schedule_.terms[at]); });
    return sum;
  }

  HOTLOOP_INLINE Pair<Value> sum_merged(int32_t pair, Share share) const {
    const Position position = schedule_.positions[pair];
    const Link* in_row = schedule_.links + schedule_.row_start[position.row];
    Pair<Value> sum{};
    for_share(schedule_.row_start[position.column], schedule_.row_start[position.column + 1], share,
              [&](int32_t at) {
                const Link in_column = schedule_.links[at];
                // This stops within the row, at the pair itself if not before.
                while (in_row->column < in_column.column) ++in_row;
                if (in_row->column == in_column.column) add(sum, {in_row->pair, in_column.pair});
              });
    return sum;
  }

  const Team& team_;
  const Schedule& schedule_;
};

}  // namespace hotloop::sparse

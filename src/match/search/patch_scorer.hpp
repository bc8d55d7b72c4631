// The score of one pair of patches, straight from the formula. The local searches use it for every
// pair, and the exact search to rescore.
//
// The work is shared by a team: one thread, or some of a GPU's lanes. A team supplies:
//
//   rank(), size()           which member this is, and how many there are
//   Floats                   what a member computes with: a float, or a vector of them
//   each(a, b, count, body)  calls body(x, y) on this member's share of two runs of floats,
//                            either of which may be null for zeros
//   sum(value)               the total over the members, the same for all of them
#pragma once

#include "hotloop/match/local.hpp"
#include "match/blocked_map.hpp"

namespace hotloop::match {

/// Added to cosine's denominator.
inline constexpr double cosine_epsilon = 1e-9;

struct PatchScorer {
  BlockedMap query;  ///< Pixel by pixel, so that a row of taps is one run.
  BlockedMap key;
  Mask query_mask;
  Mask key_mask;
  Metric metric;
  Border border;
  int32_t radius;
  int32_t step;

  /// Which borders `same_side` finds a query near: left, right, top and bottom, from bit 0 up.
  HOTLOOP_INLINE int borders_near(Point q) const { return borders_near(q, query.map); }
  static constexpr int border_sets = 16;

  /// Whether the border rule allows a pair: the key must be near no border that the query is not
  /// near.
  HOTLOOP_INLINE bool may_face(int borders, Point k) const {
    return (borders_near(k, key.map) & ~borders) == 0;
  }
  HOTLOOP_INLINE bool may_face(Point q, Point k) const {
    return border != Border::same_side || may_face(borders_near(q), k);
  }

  /// Whether a query may match a key, which must be inside its map.
  HOTLOOP_INLINE bool is_open(Point q, Point k) const { return key_mask(k) && may_face(q, k); }

  /// Sums in float32, and again in float64 if a sum overflowed or is so small that it may have lost
  /// terms to underflow.
  template <class Team>
  HOTLOOP_INLINE double score(Point q, Point k) const {
    Sums<double> sums = add<Team, typename Team::Floats>(q, k);
    const auto sound = [](double sum) { return magnitude(sum) > 1e-25 && is_finite(sum); };
    const bool trusted = metric == Metric::cosine
                             ? is_finite(sums.both) && sound(sums.query) && sound(sums.key)
                             : sound(sums.both);
    if (!trusted) sums = add<InDoubles<Team>, double>(q, k);
    if (metric == Metric::cosine)
      return sums.both / (square_root(sums.query * sums.key) + cosine_epsilon);
    return metric == Metric::mean_dot ? sums.both / sums.taps : sums.both;
  }

  /// What is maximised: minus infinity for a pair that cannot win.
  template <class Team>
  HOTLOOP_INLINE double similarity(Point q, Point k) const {
    if (!is_open(q, k)) return -infinity<double>;
    const double value = score<Team>(q, k);
    return !is_finite(value) ? -infinity<double> : metric == Metric::l2 ? -value : value;
  }

 private:
  HOTLOOP_INLINE int borders_near(Point p, const Extent& map) const {
    if (border != Border::same_side) return 0;
    return (p.x < radius ? 1 : 0) | (p.x >= map.width - radius ? 2 : 0) | (p.y < radius ? 4 : 0) |
           (p.y >= map.height - radius ? 8 : 0);
  }

  template <class Real>
  struct Sums {
    Real both{};  ///< Of products, or of squared differences.
    Real query{};
    Real key{};
    int taps = 0;
  };

  // The same team, taking one float64 at a time.
  template <class Team>
  struct InDoubles : Team {
    template <class Body>
    HOTLOOP_INLINE static void each(const float* a, const float* b, int64_t count, Body body) {
      for (int64_t i = Team::rank(); i < count; i += Team::size())
        body(a != nullptr ? a[i] : 0.0, b != nullptr ? b[i] : 0.0);
    }
  };

  template <class Team, class Real>
  HOTLOOP_INLINE Sums<double> add(Point q, Point k) const {
    const bool whole_rows = step == 1 && min_of(q.x, k.x) >= radius &&
                            q.x + radius < query.map.width && k.x + radius < key.map.width;
    const int32_t run = whole_rows ? 2 * radius + 1 : 1;
    Sums<Real> all;
    for (int32_t dy = -radius; dy <= radius; dy += step) {
      /// Each row is summed apart, since one long float32 sum would lose its last terms to
      /// rounding.
      Sums<Real> row;
      for (int32_t dx = -radius; dx <= radius; dx += run * step) {
        const auto tap = [&](const BlockedMap& channel_blocks, Point centre) -> const float* {
          const Point p{centre.x + dx, centre.y + dy};
          return channel_blocks.map.holds(p) ? channel_blocks.at(0, channel_blocks.map.pixel(p))
                                             : nullptr;
        };
        const bool overlaps =
            query.map.holds({q.x + dx, q.y + dy}) && key.map.holds({k.x + dx, k.y + dy});
        if (!overlaps && border != Border::zero) continue;
        all.taps += run;
        const auto each = [&](auto body) {
          Team::each(tap(query, q), tap(key, k), run * query.pixel_stride, body);
        };
        if (metric == Metric::l2) {
          each([&](Real a, Real b) { row.both += (a - b) * (a - b); });
        } else {
          each([&](Real a, Real b) {
            row.both += a * b;
            row.query += a * a;
            row.key += b * b;
          });
        }
      }
      all = {all.both + row.both, all.query + row.query, all.key + row.key, all.taps};
    }
    if (metric != Metric::cosine) return {Team::sum(all.both), 0, 0, all.taps};
    return {Team::sum(all.both), Team::sum(all.query), Team::sum(all.key), all.taps};
  }
};

class MapCall;

/// Throws for a bad argument.
PatchScorer make_scorer(MapCall& call, const View& query, const View& key,
                        const Comparison& comparison);

}  // namespace hotloop::match

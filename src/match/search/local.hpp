// PatchMatch (search_random), the window search and the table of all scores, written once for both
// devices. Each is a series of passes, in which a team (see patch_scorer.hpp) takes each item: a
// query, or for the table a pair. The table comes here only if the sweeps of exact/nearest.hpp,
// which are far quicker, cannot fill it.
//
// PatchMatch is from Barnes, Shechtman, Finkelstein and Goldman, "PatchMatch: A Randomized
// Correspondence Algorithm for Structural Image Editing" (2009). Neighbouring queries tend to match
// neighbouring keys, so one lucky guess can spread over a whole region. A query tries its
// neighbours' matches, shifted back by the distance between them:
//
//   query   q --jump--> n
//                       |  n's match
//   key     k <--jump-- m        q tries k.
//
// It also tries random keys in ever smaller windows around its best one. Spreading matches in scan
// order would be serial, so an iteration is four parallel passes with jumps of 8, 4, 2 and 1, after
// Rong and Tan, "Jump Flooding in GPU with Applications to Voronoi Diagram and Distance Transform"
// (2006). The random keys come at the end of the last.
//
// A pass reads only the results of the one before, and its random numbers are hashes of the seed
// and the item, so the order in which items run cannot change the result.
#pragma once

#include "match/fields/fields.hpp"
#include "match/search/patch_scorer.hpp"

namespace hotloop::match {

/// A query's best key so far. It is outside the key for a query that is not searched for.
struct Best {
  Point match;
  double similarity;
  int32_t age = 0;  ///< For how many passes it has not changed, up to `jumps`.
};

/// How many passes make one iteration of PatchMatch.
inline constexpr int jumps = 4;

/// One pass. `start` scores each query's match in `field`, `window` also the keys around that
/// match, `jump` is a pass of PatchMatch, and `scores` fills the table.
struct Pass {
  enum class Task : std::uint8_t { start, window, jump, scores };

  PatchScorer scorer;
  Task task = Task::start;
  Field field = {};  ///< To start from.
  PerItem<Best> before = {};
  PerItem<Best> after = {};
  MutableMap out_field = {};  ///< If not null, this is the last pass.
  MutableMap out_score = {};  ///< A plane of the queries, or the table.
  /// The window's radii. For PatchMatch, x is the radius of the first random window.
  Point reach = {};
  int32_t jump = 0;
  uint64_t seed = 0;
  uint64_t iteration = 0;
  float fill = 0;
  PerItem<uint32_t> wanted = {};  ///< If not null: 0 if the sweeps have filled the table.

  HOTLOOP_INLINE int64_t items() const {
    return int64_t{scorer.query.map.pixels()} *
           (task == Task::scores ? scorer.key.map.pixels() : 1);
  }

  template <class Team>
  HOTLOOP_INLINE void operator()(Team, int64_t item) const {
    const Map& keys = scorer.key.map;
    const bool listing = task == Task::scores;
    const Point q = scorer.query.map.point(listing ? item / keys.pixels() : item);
    if (listing) {
      const Point k = keys.point(item % keys.pixels());
      const float value = scorer.query_mask(q) && scorer.is_open(q, k)
                              ? static_cast<float>(scorer.score<Team>(q, k))
                              : fill;
      if (Team::rank() == 0)
        out_score.at<float>(0, {keys.pixel(k), scorer.query.map.pixel(q)}) = value;
      return;
    }

    Best best = task == Task::jump ? before[item] : Best{first_match(q), -infinity<double>};
    const Point start = best.match;
    if (task == Task::jump) best.age = min_of(best.age + 1, jumps);
    InterruptPoller poller;
    for (int64_t number = 0, count = keys.holds(start) ? candidates(start) : 0; number < count;
         ++number) {
      const Point k = candidate(q, item, start, best.match, number);
      const bool known = k == best.match && (number > 0 || task == Task::jump);
      if (known || !keys.holds(k)) continue;
      poller.did(scorer.query.pixel_stride * (2 * scorer.radius + 1) * (2 * scorer.radius + 1));
      if (const double similarity = scorer.similarity<Team>(q, k); similarity > best.similarity)
        best = {k, similarity};
    }
    if (Team::rank() != 0) return;
    if (out_field.data == nullptr) {
      after[item] = best;
      return;
    }
    const bool found = is_finite(best.similarity);
    const bool bad = !best.match.is_none() && !keys.holds(best.match);
    set_entry(out_field, q, found ? best.match : bad ? Point{} : Point{-1, -1});
    const double score = scorer.metric == Metric::l2 ? 0 - best.similarity : best.similarity;
    out_score.at<float>(0, q) = found ? static_cast<float>(score) : not_a_number<float>;
  }

 private:
  HOTLOOP_INLINE Point first_match(Point q) const {
    return scorer.query_mask(q) ? field(q) : Point{-1, -1};
  }

  HOTLOOP_INLINE Point first_in(Point centre, Point radius) const {
    return {max_of(centre.x - radius.x, 0), max_of(centre.y - radius.y, 0)};
  }
  HOTLOOP_INLINE Point last_in(Point centre, Point radius) const {
    return {min_of(centre.x + radius.x, scorer.key.map.width - 1),
            min_of(centre.y + radius.y, scorer.key.map.height - 1)};
  }

  HOTLOOP_INLINE Extent window(Point centre) const {
    const Point first = first_in(centre, reach);
    const Point last = last_in(centre, reach);
    return {last.y - first.y + 1, last.x - first.x + 1};
  }

  HOTLOOP_INLINE int64_t candidates(Point start) const {
    if (task != Task::jump) return task == Task::window ? 1 + window(start).pixels() : 1;
    int64_t count = 4;
    for (int32_t radius = jump == 1 ? reach.x : 0; radius > 0; radius /= 2) ++count;
    return count;
  }

  /// A query's `number`-th key to try, which is skipped if it is outside the key map. In a jump,
  /// the first four are the neighbours' proposals, and the rest are random.
  HOTLOOP_INLINE Point candidate(Point q, int64_t item, Point start, Point best,
                                 int64_t number) const {
    if (task != Task::jump) {
      if (number == 0) return start;
      const Point first = first_in(start, reach);
      const Point offset = window(start).point(number - 1);
      return {first.x + offset.x, first.y + offset.y};
    }
    if (number >= 4) {
      const int32_t radius = reach.x >> (number - 4);
      return random_point(random_bits(seed, iteration, item, number),
                          first_in(best, {radius, radius}), last_in(best, {radius, radius}));
    }
    // A query's best only improves, so a key that it has tried before need not be scored again.
    const Proposal mine = proposal(q, number);
    bool tried = mine.tried;
    for (int earlier = 0; earlier < number; ++earlier)
      tried |= proposal(q, earlier).key == mine.key;
    return tried ? Point{-1, -1} : mine.key;
  }

  struct Proposal {
    Point key = {-1, -1};
    bool tried = true;  ///< The neighbour proposed the same key in the last iteration.
  };

  HOTLOOP_INLINE Proposal proposal(Point q, int64_t number) const {
    const int32_t way = number % 2 == 0 ? -jump : jump;
    const Point shift = number < 2 ? Point{way, 0} : Point{0, way};
    const Point neighbour{q.x + shift.x, q.y + shift.y};
    if (!scorer.query.map.holds(neighbour)) return {};
    const Best& theirs = before[scorer.query.map.pixel(neighbour)];
    if (!scorer.key.map.holds(theirs.match)) return {};
    return {{theirs.match.x - shift.x, theirs.match.y - shift.y}, theirs.age == jumps};
  }
};

template <Isa isa>
void take(Cpu<isa> cpu, const Pass& pass);
void take(const Cuda& gpu, const Pass& pass);

}  // namespace hotloop::match

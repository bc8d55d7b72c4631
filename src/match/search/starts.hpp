// Where the random search starts: at a key that is open to the query, however few of them are.
//
// A start is first drawn from all the keys. If that one is closed, drawing again could take for
// ever, so the r-th open key is taken instead, for a random r. It is found by going down a tree of
// counts, in which a node counts the open keys among 64 keys, or under 64 nodes of the level below.
// Under `same_side` the open keys depend on which borders a query is near, so there is a tree for
// each set of borders.
#pragma once

#include "match/search/patch_scorer.hpp"

namespace hotloop::match {

/// Random bits that are a hash of their arguments, so that threads share no generator's state.
HOTLOOP_INLINE uint64_t random_bits(uint64_t seed, uint64_t iteration, uint64_t item,
                                    uint64_t number) {
  return scramble(scramble(scramble(seed + 0x9E3779B97F4A7C15U) + iteration) +
                  (item << 8 | number));
}

/// A point of the rectangle that has these corners.
HOTLOOP_INLINE Point random_point(uint64_t bits, Point first, Point last) {
  const auto between = [](uint64_t share, int32_t least, int32_t most) {
    return least + static_cast<int32_t>(share * (most - least + 1) >> 32);
  };
  return {between(bits >> 32, first.x, last.x), between(bits & 0xFFFFFFFF, first.y, last.y)};
}

class OpenKeys {
 public:
  OpenKeys(const PatchScorer& scorer, Arena& arena) : scorer_(scorer) {
    for (int32_t nodes = scorer.key.map.pixels(); top_ == 0 || nodes > 1; ++top_) {
      nodes = ceil_div(max_of(nodes, 1), fan_out);
      level_end_[top_ + 1] = level_end_[top_] + nodes;
    }
    counts_ = take_each<int32_t>(arena, int64_t{PatchScorer::border_sets} * level_end_[top_]);
  }

  /// How many trees are needed, which is none if every key is open.
  int trees() const {
    if (scorer_.border == Border::same_side) return PatchScorer::border_sets;
    return scorer_.key_mask.values.data != nullptr ? 1 : 0;
  }

  /// The level of the root. The keys are level 0.
  int top() const { return top_; }

  HOTLOOP_INLINE const PatchScorer& scorer() const { return scorer_; }

  HOTLOOP_INLINE int32_t nodes(int level) const {
    return level == 0 ? scorer_.key.map.pixels() : level_end_[level] - level_end_[level - 1];
  }

  /// Fills in a node, once the level below is complete.
  HOTLOOP_INLINE void add_up(int tree, int level, int32_t node) const {
    const int32_t end = min_of(node * fan_out + fan_out, nodes(level - 1));
    int32_t total = 0;
    for (int32_t child = node * fan_out; child < end; ++child)
      total += count(tree, level - 1, child);
    stored(tree, level, node) = total;
  }

  /// One of a query's open keys, drawn uniformly; or `otherwise` if it has none.
  HOTLOOP_INLINE Point draw(Point q, uint64_t bits, Point otherwise) const {
    const int tree = scorer_.borders_near(q);
    const uint64_t total = count(tree, top_, 0);
    if (total == 0) return otherwise;
    auto rank = static_cast<int32_t>((bits >> 32) * total >> 32);
    int32_t node = 0;
    for (int level = top_ - 1; level >= 0; --level) {
      for (node *= fan_out; rank >= count(tree, level, node); ++node)
        rank -= count(tree, level, node);
    }
    return scorer_.key.map.point(node);
  }

 private:
  static constexpr int32_t fan_out = 64;
  static constexpr int most_levels = 6;  // For 2^30 keys.

  HOTLOOP_INLINE int32_t& stored(int tree, int level, int32_t node) const {
    return counts_[tree * level_end_[top_] + level_end_[level - 1] + node];
  }

  HOTLOOP_INLINE int32_t count(int tree, int level, int32_t node) const {
    if (level > 0) return stored(tree, level, node);
    const Point k = scorer_.key.map.point(node);
    return scorer_.key_mask(k) && scorer_.may_face(tree, k) ? 1 : 0;
  }

  PatchScorer scorer_;
  int top_ = 0;
  int32_t level_end_[most_levels] = {};  // Within one tree's counts.
  PerItem<int32_t> counts_;
};

/// The step that fills in one level of every tree.
struct CountOpenKeys {
  OpenKeys open;
  int level;

  int64_t layers() const { return open.trees(); }
  int32_t pixels() const { return open.nodes(level); }
  HOTLOOP_INLINE void operator()(float, int64_t tree, int32_t node) const {
    open.add_up(static_cast<int>(tree), level, node);
  }
};

/// The step that writes the field to start from.
struct DrawStarts {
  OpenKeys open;
  Field given;  ///< If not null, only its closed keys are replaced.
  MutableMap out;
  uint64_t seed;

  static int64_t layers() { return 1; }
  int32_t pixels() const { return out.pixels(); }

  HOTLOOP_INLINE void operator()(float, int64_t, int32_t pixel) const {
    const PatchScorer& scorer = open.scorer();
    const Extent& keys = scorer.key.map;
    const Point q = out.point(pixel);
    Point start{-1, -1};
    if (given.data != nullptr) {
      start = given(q);
    } else if (keys.pixels() > 0) {
      start = random_point(random_bits(seed, 0, pixel, 0), {}, {keys.width - 1, keys.height - 1});
    }
    if (keys.holds(start) && scorer.query_mask(q) && !scorer.is_open(q, start))
      start = open.draw(q, random_bits(seed, 0, pixel, 1), start);
    set_entry(out, q, start);
  }
};

}  // namespace hotloop::match

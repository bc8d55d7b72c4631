// An order for a matrix that is triangular but for a few entries, as that of a process with
// recycling is. Those entries make it one block, and the other orders, which are for the pattern
// plus its transpose, could fill it in completely.
//
// Instead, a few unknowns are torn out of the cycles of dependencies and put last. The rest is then
// triangular, and only the torn columns fill in. This is the bordered triangular form of Duff,
// Erisman and Reid, "Direct methods for sparse matrices" (2017):
//
//     x  .  .  x       Unknown 3 is torn. Rows 1 and 2 depend on it through row 0,
//     x  x  .  f       which gives the fill f.
//     .  x  x  f
//     x  .  x  x
//
// The unknown to tear is the one that a random walk along the dependencies visits most, since most
// cycles pass through that.
#include <algorithm>
#include <bit>
#include <queue>

#include "sparse/analysis/elimination.hpp"

namespace hotloop::sparse {
namespace {

// A set of torn unknowns is one word. The work grows with the square of their number.
using Torn = uint64_t;
constexpr int most_torn = 64;

// Symmetric fill is accepted up to this many multiply-adds for each entry of A, or up to this many
// times those of the torn order, which only the slower engine can follow.
constexpr double harmless_work = 50;
constexpr double least_gain = 10;

// With fewer visits, an unknown that is on only half the cycles could win by luck. All the walks
// together may take about as long as an ordering does.
constexpr int32_t visits_to_win = 24;
constexpr int64_t steps_per_unknown = 64;

class Tearing {
 public:
  Tearing(const Pattern& pattern, const Pivots& pivots, const Graph& graph)
      : pattern_(pattern), pivots_(pivots), graph_(graph), waits_(pattern.n), reached_(pattern.n) {
    for (int32_t unknown = 0; unknown < pattern.n; ++unknown) {
      for_each_needed(unknown, [&](int32_t) { ++waits_[unknown]; });
      if (waits_[unknown] == 0) ready_.push(unknown);
    }
  }

  /// Nothing, if too many would have to be torn.
  std::optional<std::vector<int32_t>> order() {
    std::vector<int32_t> order;
    for (int32_t stuck = 0;;) {
      while (!ready_.empty()) {
        const int32_t unknown = order.emplace_back(ready_.top());
        ready_.pop();
        for_each_needed(unknown, [&](int32_t needed) { reached_[unknown] |= reached_[needed]; });
        release(unknown);
      }
      while (stuck < pattern_.n && waits_[stuck] <= 0) ++stuck;
      if (stuck == pattern_.n) break;
      const int32_t unknown = torn_.size() < most_torn ? most_visited(stuck) : none;
      if (unknown == none) return std::nullopt;
      waits_[unknown] = 0;
      reached_[unknown] = Torn{1} << torn_.size();
      torn_.push_back(unknown);
      release(unknown);
    }
    order.insert(order.end(), torn_.begin(), torn_.end());
    return order;
  }

  /// The graph with the fill of that order. The torn unknowns of a block are all joined.
  Graph filled() const {
    std::vector<std::vector<int32_t>> fill(pattern_.n);
    for (int32_t unknown = 0; unknown < pattern_.n; ++unknown) {
      for (Torn left = reached_[unknown]; left != 0; left &= left - 1) {
        const int32_t torn = torn_[std::countr_zero(left)];
        fill[unknown].push_back(torn);
        fill[torn].push_back(unknown);
      }
    }
    for (const int32_t torn : torn_) {
      std::ranges::copy_if(torn_, std::back_inserter(fill[torn]),
                           [&](int32_t other) { return pivots_.share_block(other, torn); });
    }
    Graph graph{.has_its_fill = true};
    for (int32_t unknown = 0; std::vector<int32_t>& around : fill) {
      std::ranges::copy(graph_.around(unknown++), std::back_inserter(around));
      std::ranges::sort(around);
      std::ranges::unique_copy(around, std::back_inserter(graph.neighbours));
      graph.end_vertex();
    }
    return graph;
  }

 private:
  template <class Visit>
  void for_each_needed(int32_t unknown, Visit visit) const {
    for_each_in_block(pattern_, pivots_, unknown, [&](int32_t column) {
      if (column != unknown) visit(column);
    });
  }

  void release(int32_t unknown) {
    for (const int32_t other : graph_.around(unknown)) {
      const bool needs_it =
          other != unknown && pattern_.find(pivots_.row_of[other], unknown) != none;
      if (needs_it && --waits_[other] == 0) ready_.push(other);
    }
  }

  // An unknown that waits needs another that does, so the walk never ends by itself.
  int32_t most_visited(int32_t unknown) {
    poll_interrupt();
    std::vector<int32_t> visits(pattern_.n);
    while (++visits[unknown] < visits_to_win) {
      const auto columns = pattern_.columns_of(pivots_.row_of[unknown]);
      if (++steps_ > steps_per_unknown * pattern_.n) return none;
      const int32_t next = columns[scramble(steps_) % columns.size()];
      if (next != unknown && pivots_.share_block(next, unknown) && waits_[next] > 0) {
        unknown = next;
      } else {
        --visits[unknown];
      }
    }
    return unknown;
  }

  const Pattern& pattern_;
  const Pivots& pivots_;
  const Graph& graph_;
  std::vector<int32_t>
      waits_;  // For how many others. It is 0 or less once an unknown has its place.
  std::vector<Torn> reached_;  // The torn unknowns that each depends on, directly or not.
  std::vector<int32_t> torn_;
  // The lowest goes first, which keeps whatever locality the caller's order has.
  std::priority_queue<int32_t, std::vector<int32_t>, std::greater<>> ready_;
  int64_t steps_ = 0;
};

}  // namespace

bool order_by_tearing(const Pattern& pattern, const Graph& graph, Pivots& pivots) {
  // Each entry with a mirror image is on a cycle of two, and the graph has one edge for it and not
  // two.
  int64_t entries = 0;
  for (int32_t pivot = 0; pivot < pattern.n; ++pivot)
    for_each_in_block(pattern, pivots, pivot, [&](int32_t) { ++entries; });
  if (2 * (std::ssize(graph.neighbours) - pattern.n) <= 3 * (entries - pattern.n)) return false;

  Tearing tearing(pattern, pivots, graph);
  const auto order = tearing.order();
  if (!order) return false;
  const double symmetric = Elimination(graph, minimum_degree_order(graph)).operations();
  if (symmetric <= harmless_work * static_cast<double>(entries)) return false;
  auto filled = std::make_shared<const Graph>(tearing.filled());
  if (least_gain * Elimination(*filled, *order).operations() > symmetric) return false;
  pivots.order = *order;
  pivots.filled = std::move(filled);
  return true;
}

}  // namespace hotloop::sparse

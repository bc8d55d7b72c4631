// Works out the factors' structure from the elimination tree, and lays out the schedule.
#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

#include "sparse/analysis.hpp"

namespace hotloop::sparse {
namespace {

constexpr int32_t none = -1;

// Lists of terms are the fast way to factor, but they grow with the operations and not with the
// factors. They may take this many terms, plus this many for each pair.
constexpr int64_t free_terms = int64_t{1} << 20;
constexpr int64_t terms_per_pair = 16;

// The graph, renumbered by an order of elimination.
struct Ordered {
  const Graph& graph;
  std::vector<int32_t> vertex_of;
  std::vector<int32_t> step_of = inverse(vertex_of);

  int32_t size() const { return static_cast<int32_t>(vertex_of.size()); }

  template <class Visit>
  void for_each_earlier_neighbour(int32_t step, Visit visit) const {
    const int32_t vertex = vertex_of[step];
    for (int32_t edge = graph.start[vertex]; edge < graph.start[vertex + 1]; ++edge) {
      if (const int32_t other = step_of[graph.neighbours[edge]]; other < step) visit(other);
    }
  }
};

// Each pivot's parent: the first later pivot that its elimination changes.
std::vector<int32_t> elimination_tree(const Ordered& ordered) {
  std::vector<int32_t> parent(ordered.size(), none);
  std::vector<int32_t> shortcut(ordered.size(), none);  // Toward the root, so far.
  for (int32_t step = 0; step < ordered.size(); ++step) {
    ordered.for_each_earlier_neighbour(step, [&](int32_t node) {
      while (node != none && node != step) {
        const int32_t above = std::exchange(shortcut[node], step);
        if (above == none) parent[node] = step;
        node = above;
      }
    });
  }
  return parent;
}

// Sorts the pivots by their height in the tree. Children still precede parents, so the fill is the
// same.
void order_by_level(const Ordered& ordered, HostSchedule& schedule) {
  const std::vector<int32_t> parent = elimination_tree(ordered);
  std::vector<int32_t> level(ordered.size());
  for (int32_t step = 0; step < ordered.size(); ++step) {
    if (parent[step] != none) level[parent[step]] = greater(level[parent[step]], level[step] + 1);
    schedule.levels = greater(schedule.levels, level[step] + 1);
  }
  schedule.level_start.resize(schedule.levels + 1);
  for (const int32_t each : level) ++schedule.level_start[each + 1];
  std::partial_sum(schedule.level_start.begin(), schedule.level_start.end(),
                   schedule.level_start.begin());

  std::vector<int32_t> cursor = schedule.level_start;
  schedule.column_of.resize(ordered.size());
  for (int32_t step = 0; step < ordered.size(); ++step) {
    schedule.column_of[cursor[level[step]]++] = ordered.vertex_of[step];
  }
}

// Visits every (row, column) of L, row by row. A row's columns are the tree's paths up to it from
// its entries in A.
template <class Visit>
void for_each_pair(const Ordered& ordered, const std::vector<int32_t>& parent, Visit visit) {
  std::vector<int32_t> seen_in(ordered.size(), none);
  for (int32_t row = 0; row < ordered.size(); ++row) {
    seen_in[row] = row;
    ordered.for_each_earlier_neighbour(row, [&](int32_t node) {
      for (; seen_in[node] != row; node = parent[node]) {
        seen_in[node] = row;
        visit(row, node);
      }
    });
  }
}

void place_pairs(const Call& call, const Ordered& ordered, HostSchedule& schedule) {
  const std::vector<int32_t> parent = elimination_tree(ordered);
  schedule.row_start.resize(schedule.n + 1);
  schedule.column_start.resize(schedule.n + 1);
  // Counting comes first, so that a hopeless pattern is refused before it takes any memory.
  int64_t slots = int64_t{schedule.n} * HostSchedule::vectors;
  const auto check_size = [&] {
    if (slots > largest<int32_t>) call.fail("the factors would have more than 2^31 entries");
  };
  check_size();
  for_each_pair(ordered, parent, [&](int32_t row, int32_t column) {
    ++schedule.row_start[row + 1];
    ++schedule.column_start[column + 1];
    slots += 2;
    check_size();
  });
  for (auto* starts : {&schedule.row_start, &schedule.column_start}) {
    std::partial_sum(starts->begin(), starts->end(), starts->begin());
  }
  schedule.pairs = schedule.row_start.back();

  schedule.positions.resize(schedule.pairs);
  std::vector<int32_t> cursor = schedule.column_start;
  for_each_pair(ordered, parent, [&](int32_t row, int32_t column) {
    schedule.positions[cursor[column]++] = {row, column};
  });

  schedule.links.resize(schedule.pairs);
  cursor = schedule.row_start;
  for (int32_t pair = 0; pair < schedule.pairs; ++pair) {
    const Position position = schedule.positions[pair];
    schedule.links[cursor[position.row]++] = {position.column, pair};
  }
}

std::span<const Link> links_of(const HostSchedule& schedule, int32_t row) {
  return {schedule.links.begin() + schedule.row_start[row],
          schedule.links.begin() + schedule.row_start[row + 1]};
}

// Lists the terms of whole columns of pairs, for as long as the allowance lasts. Every pair (j, k)
// gives a term to (i, j) for each pair (i, k) below it.
void list_terms(HostSchedule& schedule) {
  const int64_t allowance =
      lesser<int64_t>(free_terms + terms_per_pair * schedule.pairs, largest<int32_t>);
  std::vector<int32_t> cursor(schedule.n);  // By row i, within the column at hand.
  schedule.term_start = {0};
  for (int32_t j = 0; j < schedule.n; ++j) {
    const auto for_each_term = [&](auto visit) {
      for (const Link link : links_of(schedule, j)) {
        for (int32_t below = link.pair + 1; below < schedule.column_start[link.column + 1];
             ++below) {
          visit(cursor[schedule.positions[below].row], Term{below, link.pair});
        }
      }
    };
    int64_t total = schedule.term_start.back();
    for_each_term([&](int32_t& count, Term) { ++count, ++total; });
    if (total > allowance) break;

    const int32_t end = schedule.column_start[j + 1];
    for (int32_t pair = schedule.listed_pairs; pair < end; ++pair) {
      const int32_t start = schedule.term_start.back();
      schedule.term_start.push_back(start +
                                    std::exchange(cursor[schedule.positions[pair].row], start));
    }
    schedule.terms.resize(total);
    for_each_term([&](int32_t& place, Term term) { schedule.terms[place++] = term; });
    for (; schedule.listed_pairs < end; ++schedule.listed_pairs) {
      cursor[schedule.positions[schedule.listed_pairs].row] = 0;
    }
  }
}

int32_t slot_of(const HostSchedule& schedule, int32_t row, int32_t column) {
  if (row == column) return schedule.slot(HostSchedule::pivots, row);
  const auto links = links_of(schedule, greater(row, column));
  const int32_t pair =
      std::ranges::lower_bound(links, lesser(row, column), {}, &Link::column)->pair;
  return row > column ? HostSchedule::lower_slot(pair) : HostSchedule::upper_slot(pair);
}

void place_entries(const Pattern& pattern, const Ordered& ordered, HostSchedule& schedule) {
  schedule.entry_start = {0};
  for (int32_t pivot = 0; pivot < schedule.n; ++pivot) {
    const int32_t row = schedule.row_of[pivot];
    for (int32_t entry = pattern.row_start[row]; entry < pattern.row_start[row + 1]; ++entry) {
      const int32_t column = ordered.step_of[pattern.columns[entry]];
      for (int32_t i = pattern.source_start[entry]; i < pattern.source_start[entry + 1]; ++i) {
        schedule.entries.push_back({pattern.sources[i], column, none});
      }
      schedule.entries.back().slot = slot_of(schedule, pivot, column);
    }
    schedule.entry_start.push_back(static_cast<int32_t>(schedule.entries.size()));
  }
}

}  // namespace

HostSchedule build_schedule(const Call& call, const Pattern& pattern,
                            const std::vector<int32_t>& pivot_row, const Graph& graph,
                            const std::vector<int32_t>& order) {
  HostSchedule schedule;
  schedule.n = pattern.n;
  order_by_level({graph, order}, schedule);
  for (const int32_t column : schedule.column_of) schedule.row_of.push_back(pivot_row[column]);

  const Ordered ordered{graph, schedule.column_of};
  place_pairs(call, ordered, schedule);
  list_terms(schedule);
  place_entries(pattern, ordered, schedule);
  return schedule;
}

}  // namespace hotloop::sparse

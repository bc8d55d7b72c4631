// The block triangular form. Unknown j depends on unknown i if the row of j's pivot has an entry in
// column i. Unknowns that depend on each other, directly or not, must be solved for together, and
// make a block. These are the strongly connected components of the dependencies, and the search of
// Tarjan, "Depth-first search and linear graph algorithms" (1972), finishes each one after all
// those that it depends on.
#include <algorithm>

#include "sparse/analysis/analysis.hpp"

namespace hotloop::sparse {

std::vector<int32_t> find_blocks(const Pattern& pattern, const std::vector<int32_t>& row_of) {
  struct Visit {
    int32_t unknown;
    int32_t next_entry;
    int32_t lowest;  // The least place in `waiting` that it is known to reach.
  };
  std::vector<Visit> path;
  std::vector<int32_t> waiting;  // Unknowns that have been reached, but have no block yet.
  std::vector<int32_t> place(pattern.n, none);
  std::vector<int32_t> block_of(pattern.n, none);
  int32_t blocks = 0;
  const auto reach = [&](int32_t unknown) {
    place[unknown] = static_cast<int32_t>(waiting.size());
    waiting.push_back(unknown);
    path.push_back({unknown, pattern.row_start[row_of[unknown]], place[unknown]});
  };

  for (int32_t root = 0; root < pattern.n; ++root) {
    if (place[root] == none) reach(root);
    while (!path.empty()) {
      Visit& visit = path.back();
      if (visit.next_entry < pattern.row_start[row_of[visit.unknown] + 1]) {
        const int32_t needed = pattern.columns[visit.next_entry++];
        if (place[needed] == none) {
          reach(needed);
        } else if (block_of[needed] == none) {
          visit.lowest = min_of(visit.lowest, place[needed]);
        }
        continue;
      }
      const Visit done = visit;
      path.pop_back();
      if (done.lowest < place[done.unknown]) {
        path.back().lowest = min_of(path.back().lowest, done.lowest);
        continue;
      }
      for (; std::ssize(waiting) > done.lowest; waiting.pop_back())
        block_of[waiting.back()] = blocks;
      ++blocks;
    }
  }
  if (blocks <= 1) block_of.clear();
  return block_of;
}

// A block's new number is the length of the longest chain of blocks that it waits for.
std::vector<int32_t> joined_blocks(const Pattern& pattern, const Pivots& pivots) {
  std::vector<int32_t> block_of = pivots.block_of;
  std::vector<int32_t> unknowns = identity(static_cast<int32_t>(block_of.size()));
  std::ranges::sort(unknowns, {}, [&](int32_t unknown) { return block_of[unknown]; });
  std::vector<int32_t> chain(block_of.size());
  for (const int32_t unknown : unknowns) {
    const int32_t own = block_of[unknown];
    for (const int32_t needed : pattern.columns_of(pivots.row_of[unknown])) {
      if (block_of[needed] != own) chain[own] = max_of(chain[own], chain[block_of[needed]] + 1);
    }
  }
  for (int32_t& block : block_of) block = chain[block];
  return block_of;
}

}  // namespace hotloop::sparse

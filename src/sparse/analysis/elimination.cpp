#include "sparse/analysis/elimination.hpp"

#include <algorithm>
#include <utility>

namespace hotloop::sparse {

Elimination::Elimination(const Graph& graph, const std::vector<int32_t>& order)
    : graph_(graph), vertex_of_(size()), step_of_(size()), parent_(size()), below_(size()) {
  if (graph.has_its_fill) {
    count_as_it_is(order);
    return;
  }
  const std::vector<int32_t> parents = tree_of(order);
  std::vector<int32_t> sizes(size(), 1);
  for (int32_t given = 0; given < size(); ++given) {
    if (parents[given] != none) sizes[parents[given]] += sizes[given];
  }
  // From the roots down, each node takes the end of what is left of its parent's range.
  std::vector<int32_t> free_end(size());
  std::vector<int32_t> subtree_sizes(size());
  std::vector<int32_t> depths(size());
  int32_t roots_end = size();
  for (int32_t given = size() - 1; given >= 0; --given) {
    const int32_t parent = parents[given];
    int32_t& end = parent == none ? roots_end : free_end[parent];
    const int32_t step = end - 1;
    end -= sizes[given];
    free_end[given] = step;
    vertex_of_[step] = order[given];
    step_of_[order[given]] = step;
    parent_[step] = parent == none ? none : step_of_[order[parent]];
    subtree_sizes[step] = sizes[given];
    depths[given] = parent == none ? 1 : depths[parent] + 1;
    height_ = max_of(height_, depths[given]);
  }
  count_columns(subtree_sizes);
}

void Elimination::count_as_it_is(const std::vector<int32_t>& order) {
  vertex_of_ = order;
  for (int32_t step = 0; step < size(); ++step) step_of_[order[step]] = step;
  std::ranges::fill(parent_, none);
  std::vector<int32_t> heights(size(), 1);
  for_each_off_diagonal([&](int32_t row, int32_t column) {
    ++below_[column];
    heights[row] = max_of(heights[row], heights[column] + 1);
  });
  for (int32_t step = 0; step < size(); ++step) {
    height_ = max_of(height_, heights[step]);
    off_diagonals_ += below_[step];
    operations_ += static_cast<double>(below_[step]) * below_[step];
  }
}

// A step becomes the parent of the root of every tree that holds an earlier neighbour. Each climb
// to a root leaves shortcuts behind it, so that no long path is climbed twice.
std::vector<int32_t> Elimination::tree_of(const std::vector<int32_t>& order) {
  for (int32_t step = 0; step < size(); ++step) step_of_[order[step]] = step;
  std::vector<int32_t> parents(size(), none);
  std::vector<int32_t> shortcut(size(), none);
  for (int32_t step = 0; step < size(); ++step) {
    for (const int32_t vertex : graph_.around(order[step])) {
      for (int32_t node = step_of_[vertex]; node != none && node < step;) {
        const int32_t above = std::exchange(shortcut[node], step);
        if (above == none) parents[node] = step;
        node = above;
      }
    }
  }
  return parents;
}

// Gilbert, Ng and Peyton, "An efficient algorithm to compute row and column counts for sparse
// Cholesky factorization" (1994). The columns of a row of L form a subtree, and a column's count is
// the number of such subtrees that hold it. Give each subtree +1 at its leaves, -1 where the paths
// from two consecutive leaves meet, and -1 at its root. Summed over a node's descendants, that is 1
// at the subtree's nodes below its root, and 0 everywhere else.
void Elimination::count_columns(const std::vector<int32_t>& subtree_sizes) {
  std::vector<int32_t> last_leaf(size(), none);  // Of each row's subtree, so far.
  // Leads from a finished node to its lowest unfinished ancestor, which is where it meets the node
  // at hand.
  std::vector<int32_t> link = identity(size());
  for (int32_t column = 0; column < size(); ++column) {
    const int32_t first_descendant = column - subtree_sizes[column] + 1;
    for (const int32_t vertex : graph_.around(vertex_of_[column])) {
      const int32_t row = step_of_[vertex];
      if (row <= column || last_leaf[row] >= first_descendant) continue;
      int32_t meeting = std::exchange(last_leaf[row], column);
      while (meeting != none && link[meeting] != meeting)
        meeting = link[meeting] = link[link[meeting]];
      ++below_[column];
      --below_[meeting == none ? row : meeting];
    }
    if (const int32_t parent = parent_[column]; parent != none) {
      link[column] = parent;
      below_[parent] += below_[column];
    }
    off_diagonals_ += below_[column];
    operations_ += static_cast<double>(below_[column]) * below_[column];
  }
}

}  // namespace hotloop::sparse

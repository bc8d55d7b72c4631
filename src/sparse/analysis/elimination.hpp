// Gaussian elimination on the pattern alone. Eliminating a vertex of the graph joins all its
// remaining neighbours to each other, and each new edge is fill. The first of those neighbours to
// be eliminated is its parent in the elimination tree. A pivot depends only on its descendants, so
// separate subtrees can be factored at the same time, and the tree's height is the longest chain of
// waits. For the path a - b - c, which is a tridiagonal matrix:
//
//   order a, b, c    no fill       tree a -> b -> c    height 3
//   order a, c, b    no fill       tree a -> b <- c    height 2
//   order b, a, c    fills a - c   tree b -> a -> c    height 3
//
// The tree is built, and the fill is read from it, as in Liu, "The role of elimination trees in
// sparse factorization" (1990). The fill is counted but not stored, so an order can be costed in
// about the time that it takes to read the graph. A "step" is a position in the order.
#pragma once

#include "core/interrupt.hpp"
#include "sparse/analysis/analysis.hpp"

namespace hotloop::sparse {

class Elimination {
 public:
  /// The order is rearranged into a postorder, which has the same tree and fill, and in which every
  /// subtree is one range of steps. Trees keep their order, and so do the children of a node.
  /// A graph that has its fill already gets no more, keeps the order, and has no tree.
  Elimination(const Graph& graph, const std::vector<int32_t>& order);

  int32_t size() const { return graph_.size(); }
  const std::vector<int32_t>& order() const { return vertex_of_; }

  /// Each step's parent in the tree: the first later pivot that its elimination changes.
  const std::vector<int32_t>& parents() const { return parent_; }

  /// How many entries each step's column of L has below the diagonal.
  const std::vector<int32_t>& below() const { return below_; }

  int64_t off_diagonals() const { return off_diagonals_; }
  int64_t fill() const { return 2 * off_diagonals_ + size(); }  ///< The entries of L and U.
  double operations() const { return operations_; }             ///< The multiply-adds of an LU.

  /// The longest chain of pivots that wait for each other.
  int32_t height() const { return height_; }

  /// Visits every (row, column) of L, row by row. A row's columns are the nodes on the tree's paths
  /// from each of its entries in A up to the row itself.
  template <class Visit>
  void for_each_off_diagonal(Visit visit) const {
    std::vector<int32_t> seen_in(size(), none);
    for (int32_t row = 0; row < size(); ++row) {
      if (row % 256 == 0) poll_interrupt();
      seen_in[row] = row;
      for (const int32_t vertex : graph_.around(vertex_of_[row])) {
        for (int32_t node = step_of_[vertex]; node != none && node < row && seen_in[node] != row;
             node = parent_[node]) {
          seen_in[node] = row;
          visit(row, node);
        }
      }
    }
  }

 private:
  void count_as_it_is(const std::vector<int32_t>& order);
  std::vector<int32_t> tree_of(const std::vector<int32_t>& order);
  void count_columns(const std::vector<int32_t>& subtree_sizes);

  const Graph& graph_;
  std::vector<int32_t> vertex_of_;
  std::vector<int32_t> step_of_;
  std::vector<int32_t> parent_;
  std::vector<int32_t> below_;
  int32_t height_ = 0;
  int64_t off_diagonals_ = 0;
  double operations_ = 0;
};

/// layout.cpp: whether the fill suits the frontal engine.
bool is_heavy(const Elimination& elimination);

}  // namespace hotloop::sparse

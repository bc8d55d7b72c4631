// The frontal engine, which serves matrices with heavy fill. It is the multifrontal method of Duff
// and Reid, "The multifrontal solution of indefinite sparse symmetric linear equations" (1983);
// Liu, "The multifrontal method for sparse matrix solution" (1992), is an introduction.
//
// Neighbouring pivots whose columns of L have nearly the same rows are eliminated together, in one
// dense matrix that is called a front. Its rows and columns are those pivots, and then its border:
// the later pivots that they touch. Eliminating them turns the first columns into a panel of L, and
// leaves the update, which is what they subtract from the rest of the matrix. The update is added
// into the front's parent, the one that holds the first pivot of the border, and is then dropped.
//
//               pivots  border
//             +--.
//     pivots  |    `.                 Only the lower half is stored. An unsymmetric matrix has a
//             | panel `.              second half of the same shape, for the transpose of its
//             |       | `.            upper triangle, and so of U. The factors are A = L D U,
//     border  |       |   `.          where L and U have ones on their diagonals.
//             |       | update
//             +-------+-------'
//
// This file has the tree of fronts. Each device stores a front in its own way: see cpu/fronts.hpp
// and gpu/tiles.hpp.
#pragma once

#include <span>

#include "sparse/matrix.hpp"

namespace hotloop::sparse {

/// A pair of pivots is eliminated as one 2 x 2 block. Counted from its front's first pivot, it
/// never spans a multiple of this, so a kernel that takes columns in such groups finds it whole.
inline constexpr int32_t pair_boundary = 8;

/// A front's place in the matrix and in the tree.
struct Supernode {
  int32_t first = 0;  ///< Its first pivot.
  int32_t pivots = 0;
  int32_t border = 0;
  int32_t parent = none;
  int64_t first_border = 0;  ///< Into `border_pivots`.
};

struct FrontTree {
  int32_t halves = 0;                  ///< 1 for L D L^T or L D L^H, and 2 for L D U.
  std::vector<Supernode> fronts;       ///< In postorder, and block by block.
  std::vector<int32_t> block_start;    ///< [blocks + 1] The first front of each.
  std::vector<int32_t> border_pivots;  ///< Ascending, for each front.
  /// [n] How far each pivot's partner in a pair is from it: 1, -1, or 0 if it has none.
  std::vector<std::int16_t> partner;

  std::span<const int32_t> border_of(const Supernode& front) const {
    return std::span(border_pivots).subspan(front.first_border, front.border);
  }
};

}  // namespace hotloop::sparse

// The layout of the lockstep engine's factors. That engine serves matrices with light fill, such as
// those of grids and circuits, and works on many systems at once.
//
// The pattern of each diagonal block (see matrix.hpp) is padded until it is symmetric. That is done
// before the fill is found, or for a pattern that analysis/tearing.cpp has ordered, after.
//
// The factors are kept as A = (D + L) D^-1 (D + U), where D is diagonal, and L and U are strictly
// triangular and not divided by the pivots. For i > j, with each sum over k < j:
//
//   D(j)    = A(j, j) - sum of L(j, k) U(k, j) / D(k)
//   L(i, j) = A(i, j) - sum of L(i, k) U(k, j) / D(k)
//   U(j, i) = A(j, i) - sum of L(j, k) U(k, i) / D(k)
//
// L(i, j) and its mirror image U(j, i) therefore share a slot, whose two halves a GPU stores side
// by side. Both sums read the same slots, so one set of indices serves two entries; neither sum
// waits for D(j); and solving with the transpose only swaps the halves. For example:
//
//        A         D, L and U     slot numbers
//     2  1  1       2  1  1         0  3  4        Slot 5 holds L(2, 1) = 9 - 6 * 1 / 2 = 6
//     4  5  3       4  3  1         3  1  5                 and U(1, 2) = 3 - 4 * 1 / 2 = 1.
//     6  9  9       6  6  4         4  5  2
#pragma once

#include "sparse/matrix.hpp"

namespace hotloop::sparse {

/// A system has n diagonal slots and then the off-diagonal ones, column by column, so
/// off-diagonal number e is slot n + e. A diagonal has no mirror image, so on a GPU its spare half
/// holds one element of the vector that starts as the right-hand side and ends as the solution.
///
///                         lower                            upper
///   diagonal j            D(j), and once final 1 / D(j)    element j of the vector
///   off-diagonal (i, j)   L(i, j)                          U(j, i)
template <class Value>
struct alignas(max_of(alignof(Value), min_of(2 * sizeof(Value), 16))) Slot {
  Value lower;
  Value upper;
};

/// An off-diagonal slot, in the list of its row of L.
struct alignas(8) RowEntry {
  int32_t column;
  int32_t off_diagonal;
};

/// The sources that a slot's halves start from. A half that A does not have starts from zero, and
/// its source is `none`.
struct alignas(8) Origin {
  int32_t lower;
  int32_t upper;
};

/// Pivots are numbered in postorder of the elimination tree (see analysis/elimination.hpp), so
/// slots that are used together lie together.
template <template <class> class Array>
struct BasicStructure {
  int32_t n = 0;
  int32_t off_diagonals = 0;

  Array<Origin> origins;               ///< [slots]
  Array<int32_t> column_start;         ///< [n + 1] Into the off-diagonals.
  Array<int32_t> row_of_off_diagonal;  ///< [off_diagonals] Ascending within a column.
  Array<int32_t> row_start;            ///< [n + 1] Into `row_entries`.
  Array<RowEntry> row_entries;         ///< [off_diagonals] Row by row, columns ascending.

  HOTLOOP_INLINE int32_t slots() const { return n + off_diagonals; }
};

using Structure = BasicStructure<Pointer>;
using HostStructure = BasicStructure<Owned>;

}  // namespace hotloop::sparse

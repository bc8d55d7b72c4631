// What analysis hands to the solver: the factors' structure, and the order to compute them in.
//
// Rows and columns are permuted so that the pivots lie on the diagonal, and the pattern is made
// symmetric. L(i, j) and U(j, i) then exist together and depend on the same positions, so they are
// stored and computed as one pair. Pivots are numbered by their level in the elimination tree:
// those of one level need only earlier levels, and their pairs are one contiguous range.
#pragma once

#include "core/scalar.hpp"

namespace hotloop::sparse {

/// A stored entry of A.
struct Entry {
  int32_t source;  ///< Its position in the caller's values.
  int32_t column;
  int32_t slot;  ///< Its place in the factors; -1 if it is to be summed into the next entry.
};

/// The pair at (row, column), as seen from its row.
struct alignas(8) Link {
  int32_t column;
  int32_t pair;
};

/// A term of the pair at (i, j): the pairs at (i, k) and (j, k), for some k < j.
struct alignas(8) Term {
  int32_t in_row;
  int32_t in_column;
};

struct alignas(8) Position {
  int32_t row;
  int32_t column;
};

/// Generic in how it holds an array: analysis fills vectors, and a kernel gets pointers.
template <template <class> class Array>
struct BasicSchedule {
  int32_t n = 0;
  int32_t pairs = 0;
  int32_t levels = 0;
  /// Pairs from here on have no list of terms, and find them by merging two rows. That is slower,
  /// but it keeps the plan's size in proportion to the factors under heavy fill.
  int32_t listed_pairs = 0;

  Array<int32_t> row_of;        ///< [n] The caller's row for each pivot.
  Array<int32_t> column_of;     ///< [n] The caller's column for each pivot.
  Array<int32_t> level_start;   ///< [levels + 1] Into the pivots.
  Array<int32_t> entry_start;   ///< [n + 1] Into `entries`, by row.
  Array<Entry> entries;         ///< [nnz]
  Array<int32_t> column_start;  ///< [n + 1] Into the pairs, which are numbered column by column.
  Array<Position> positions;    ///< [pairs]
  Array<int32_t> row_start;     ///< [n + 1] Into `links`.
  Array<Link> links;            ///< [pairs] Row by row, columns ascending.
  Array<int32_t> term_start;    ///< [listed_pairs + 1] Into `terms`.
  Array<Term> terms;

  // A system's storage, in values: the pairs, then one vector for each of these.
  enum Vector : std::uint8_t { pivots, row_norms, work, best, trial, vectors };

  HOTLOOP_INLINE static int32_t lower_slot(int32_t pair) { return 2 * pair; }
  HOTLOOP_INLINE static int32_t upper_slot(int32_t pair) { return 2 * pair + 1; }
  HOTLOOP_INLINE int32_t slot(Vector vector, int32_t i) const { return 2 * pairs + vector * n + i; }
  HOTLOOP_INLINE int32_t slots() const { return slot(vectors, 0); }
};

template <class T>
using Pointer = const T*;

using Schedule = BasicSchedule<Pointer>;

}  // namespace hotloop::sparse

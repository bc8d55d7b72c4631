// Factoring and substitution, compiled into straight-line programs for a GPU block.
//
// A program is a list of records, each of which subtracts a few terms from one cell. They are
// grouped into steps with a barrier between; within a step no cell is written twice, or both read
// and written, so there are no atomics and the order of every sum is fixed. A cell's terms are
// applied as they become ready, not all when it is needed, so no step waits for a long sum.
//
// Records come in bundles of 32, one for each lane of a warp, and a bundle names its own step. A
// warp therefore knows where its next work is without looking anything up, and fetches it while it
// waits at the barriers. Any number of warps can run the same program, with the same result.
#pragma once

#include "sparse/structure.hpp"

namespace hotloop::sparse {

inline constexpr int bundle_lanes = 32;

// More terms to a record read and write its target less often, but more of them are padding.
inline constexpr int record_terms = 4;

/// In factoring, the pairs (i, k) and (j, k) and the node k, for the cell at (i, j). In
/// substitution, a pair and the node that it multiplies. All are cell numbers, and a pair's is
/// never 0, so 0 marks padding. Each term also carries one word of its record's header.
template <class Index>
struct alignas(4 * sizeof(Index)) Term {
  Index in_row;
  Index in_column;
  Index node;
  Index header;
};

/// Which term carries which word.
enum Header : std::uint8_t { target_word, step_word, flags_word, column_word };

enum Flag : std::uint8_t {
  is_present = 1,
  is_last = 2,  ///< Of a node: finish it.
  /// Of a pair: its terms are not listed, but found by merging two rows. That is slower, but keeps
  /// a program's size in proportion to the factors under heavy fill.
  is_merged = 4,
};

template <class Index>
struct Bundle {
  Term<Index> terms[record_terms][bundle_lanes];
};

template <template <class> class Array, class Index>
struct BasicProgram {
  int32_t steps = 0;
  int32_t size = 0;
  Array<Bundle<Index>> bundles = {};
};

template <template <class> class Array, class Index>
struct BasicPrograms {
  BasicProgram<Array, Index> factor;  ///< Also does the forward substitution of one vector.
  BasicProgram<Array, Index> forward;
  BasicProgram<Array, Index> backward;
};

template <class Index>
using Program = BasicProgram<Pointer, Index>;

/// Whether 16 bits can number the cells, and so the steps: a cell has no more records than its
/// column's row has pairs, plus one, and the longest chain of records visits each column once.
HOTLOOP_INLINE bool is_narrow(int32_t cells) { return cells <= largest<std::uint16_t>; }

/// What a GPU keeps of a plan. The narrow programs are half the size, and exist if `is_narrow`.
struct Uploaded {
  Structure structure;
  BasicPrograms<Pointer, int32_t> wide;
  BasicPrograms<Pointer, std::uint16_t> narrow;
};

}  // namespace hotloop::sparse

// Factoring and substitution, compiled into straight-line programs for a GPU block.
//
// Every system of a batch has the same pattern and pivots, so they all take the same operations in
// the same order: they run in lockstep. The host therefore works out once which slot is updated
// from which, and when (scheduling.cpp), and a block only follows that list (interpreter.cuh).
//
// Each formula of structure.hpp subtracts a sum of products from a slot. From small to large:
//
//   term           one of those products, given as the numbers of the slots that it reads
//   instruction    up to four terms to subtract from one slot, its target; the work of one lane
//   bundle         32 instructions of one step; the work of one warp
//   step           bundles that may all run at once; the block meets at a barrier after each
//
// This is the program that factors a dense 3 x 3 matrix, whose slots are numbered as on the left:
//
//                | step   target   terms                  then
//     0  3  4    |  0       0                             invert the pivot
//     3  1  5    |  1       1      (3, 3, 0)              invert the pivot
//     4  5  2    |  1       5      (4, 3, 0)
//                |  2       2      (4, 4, 0) (5, 5, 1)    invert the pivot
//
// The term (4, 3, 0) subtracts L(2, 0) U(0, 1) / D(0) from L(2, 1), and its mirror image from U(1,
// 2). Slots 3 and 4 have no terms, so they are final from the start.
//
// Within a step no slot is written twice, or written by one instruction and read by another. So
// there are no atomics, and the order of every sum is fixed. A slot's instructions run as their
// terms become ready, and not all when the slot is needed, so a long sum can be mostly done by the
// time its last term arrives.
//
// Of W warps, warp w takes bundles w, w + W, w + 2W and so on. Each thus knows where its next work
// is, and fetches it while it waits at the barriers. Any number of warps can run the same program,
// with the same result.
#pragma once

#include "sparse/lockstep/structure.hpp"

namespace hotloop::sparse {

inline constexpr int bundle_lanes = 32;

// More terms to an instruction read and write its target less often, but more of them are padding.
inline constexpr int instruction_terms = 4;

/// The slots that one product reads. In factoring the slot at (i, j), `in_row` is the off-diagonal
/// (i, k), `in_column` is (j, k), and `diagonal` is k. In substitution, `in_row` is an
/// off-diagonal, or a coupling's source, and `diagonal` holds the element of the vector that it
/// multiplies.
///
/// An instruction with too few terms is padded with `none`, which is -1. A slot of zeros is kept
/// just before slot 0, so padding can be applied like any other term.
template <class Index>
struct alignas(4 * sizeof(Index)) Term {
  Index in_row;
  Index in_column;
  Index diagonal;
  Index header;
};

/// An instruction's header is spread over the spare fourth fields of its terms, so it takes no load
/// of its own. This says which term carries which word. The target is `none` in a lane that has no
/// instruction, and the column is set only with `is_merged`.
enum Header : std::uint8_t { target_word, flags_word, column_word };

enum Flag : std::uint8_t {
  /// This is a diagonal's last instruction. In factoring it inverts the pivot, and in backward
  /// substitution it divides the vector's element by the pivot.
  is_last = 1,
  /// This off-diagonal's terms are not listed: the lane finds them by merging two rows of L. That
  /// is slower, but keeps a program's size in proportion to the factors under heavy fill.
  is_merged = 2,
  /// In a substitution, these say what the terms are. With neither, it is going backward.
  is_forward = 4,
  is_coupling = 8,
};

/// Lanes are the inner index, so a warp's load of one term is coalesced.
template <class Index>
struct InstructionBundle {
  Term<Index> terms[instruction_terms][bundle_lanes];
};

/// The bundles, in the order of their steps. After them comes an empty one, whose step is `steps`,
/// so that a warp can always fetch ahead, and learns from it that the program is over.
template <template <class> class Array, class Index>
struct BasicProgram {
  int32_t steps = 0;
  int32_t size = 0;
  Array<InstructionBundle<Index>> bundles = {};  ///< [size + 1]
  Array<int32_t> step_of = {};                   ///< [size + 1] The step of each bundle.
};

template <template <class> class Array, class Index>
struct BasicPrograms {
  BasicProgram<Array, Index> factor;  ///< Also does the forward substitution of one vector.
  BasicProgram<Array, Index> forward = {};
  BasicProgram<Array, Index> backward = {};
};

template <class Index>
using Program = BasicProgram<Pointer, Index>;

/// Whether 16 bits can number the slots. Only such a system is ever kept in shared memory.
HOTLOOP_INLINE bool is_narrow(int32_t slots) { return slots <= largest<std::int16_t>; }

/// All that a GPU needs beyond the structure.
template <template <class> class Array>
struct BasicSchedule {
  BasicPrograms<Array, int32_t> wide;         ///< For slots in global memory.
  BasicPrograms<Array, std::int16_t> narrow;  ///< For slots in shared memory, if `is_narrow`.
  /// A matrix of several blocks has these in place of `forward` and `backward`. Each does a whole
  /// solve: with A, and with its transpose.
  BasicProgram<Array, int32_t> by_blocks[2];
  /// [nnz] if `is_narrow`, and both triangles are stored: where each of the caller's values goes,
  /// as 2 * slot for a lower half and 2 * slot + 1 for an upper. Repeats after the first have
  /// `none`.
  Array<int32_t> destinations = {};
};

using Schedule = BasicSchedule<Pointer>;
using HostSchedule = BasicSchedule<Owned>;

}  // namespace hotloop::sparse

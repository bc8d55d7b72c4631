// Runs the programs of program.hpp on one system's slots, most often with one block. A warp takes a
// bundle, and each of its lanes one instruction: it loads the target, subtracts the terms, and
// stores it. A warp with several right-hand sides (see gpu/crew.cuh) has fewer members than a
// bundle has instructions, so it takes a part of one.
//
// A step with many instructions is bound by the traffic to the slots. One with few, as near the
// root of the elimination tree, is bound by the latency of its loads and its barrier.
#pragma once

#include "core/cuda/ptx.cuh"
#include "core/cuda/team.cuh"
#include "sparse/number.hpp"
#include "sparse/solve.hpp"

namespace hotloop::sparse {

/// A lane's part of a bundle. It stays as it was loaded until it is used: unpacking it any sooner
/// would wait for the load.
template <class Index>
class Instruction {
 public:
  __device__ Instruction(const InstructionBundle<Index>& bundle, int lane) {
#pragma unroll
    for (int i = 0; i < instruction_terms; ++i)
      bits_[i] = gpu::load_early(reinterpret_cast<const Bits*>(&bundle.terms[i][lane]));
  }

  __device__ Term<int32_t> term(int i) const {
    const Bits bits = bits_[i];
    if constexpr (sizeof(Index) == sizeof(int32_t)) {
      return {bits.x, bits.y, bits.z, bits.w};
    } else {
      return {static_cast<Index>(bits.x), bits.x >> 16, static_cast<Index>(bits.y), bits.y >> 16};
    }
  }

  /// A copy whose uses the compiler cannot hoist out of a loop.
  __device__ Instruction from_here() const {
    Instruction copy = *this;
#pragma unroll
    for (Bits& bits : copy.bits_) {
      bits = gpu::by_words(bits, [](uint32_t word) {
        asm volatile("" : "+r"(word));
        return word;
      });
    }
    return copy;
  }

  __device__ int32_t word(Header header) const { return term(header).header; }
  __device__ bool has(Flag flag) const { return (word(flags_word) & flag) != 0; }

 private:
  using Bits = std::conditional_t<sizeof(Index) == sizeof(int32_t), int4, int2>;

  Bits bits_[instruction_terms];
};

/// Padding needs a slot of zeros before the first.
inline constexpr int32_t zero_slots = 1;

/// A crew of one block with one right-hand side, which the compiler knows to be so.
struct WholeBlock {
  __device__ static constexpr int width() { return 1; }
  __device__ static int member_in_warp() { return gpu::Warp::rank(); }
  __device__ static constexpr int members_in_warp() { return gpu::warp_size; }
  __device__ static int warp() { return gpu::Block::warp(); }
  __device__ static int warps() { return gpu::Block::warps(); }
  __device__ static void sync() { __syncthreads(); }
};

/// For a program whose slots are close by, or are all written as it runs.
struct FetchesNothing {
  __device__ FetchesNothing operator()(const auto&) const { return {}; }
};

// Calls body(instruction, target) for this lane's instructions. Every warp passes one barrier for
// each step, whether it has no bundle in that step or several.
//
// A bundle's loads are issued before the barriers that lead up to its step, so the wait hides
// them. The number of those barriers must be known by then, so a bundle's step (`own`) is loaded
// one trip earlier still (as `next`). What the program does not write can be loaded early too, by
// fetch(instruction), whose result the body then gets as well.
template <class Index, class Runners, class Body, class Fetch = FetchesNothing>
__device__ void execute(const Program<Index>& program, const Runners& runners, Body body,
                        Fetch fetch = {}) {
  // These count the program's instructions, in units of what one warp takes.
  const int shift = __ffs(runners.width()) - 1;
  const int32_t end = program.size << shift;
  int32_t part = min_of(runners.warp(), end);
  int32_t own = __ldg(program.step_of + (part >> shift));
  // This is cleared only once, since a clear on each trip would wait for the loads just issued.
  [[maybe_unused]] decltype(fetch(Instruction<Index>(*program.bundles, 0))) fetched{};
#pragma unroll 1
  for (int32_t step = 0;;) {
    const Instruction<Index> instruction(
        program.bundles[part >> shift],
        (part & (runners.width() - 1)) * runners.members_in_warp() + runners.member_in_warp());
    part = min_of(part + runners.warps(), end);
    const int32_t next = gpu::load_early(program.step_of + (part >> shift));
    const auto run = [&](const auto&... constants) {
      if (const int32_t target = instruction.word(target_word); target != none)
        body(instruction, target, constants...);
    };
    // The return also keeps the compiler from moving a use of what is in flight up past the
    // barriers, where it would stall them.
    if constexpr (std::is_same_v<Fetch, FetchesNothing>) {
#pragma unroll 1
      for (; step < own; ++step) runners.sync();
      if (step == program.steps) return;
      run();
    } else {
      // All the warps must wait at the same barrier instruction, so this is one loop and not two.
      const int32_t halfway = own - (own - step) / 2;
#pragma unroll 1
      for (;; ++step) {
        if (step == halfway) fetched = fetch(instruction.from_here());
        if (step == own) break;
        runners.sync();
      }
      if (step == program.steps) return;
      run(fetched);
    }
    own = next;
  }
}

// Calls use(fetch(number)) for each term. It fetches `Together` of them before it uses any, so that
// their loads overlap. More hide more latency, but take registers and load more padding. That comes
// last, so a group that starts with it ends the instruction.
template <int Together, class Index, class Fetch, class Use>
__device__ void for_each_term(const Instruction<Index>& instruction, Fetch fetch, Use use) {
#pragma unroll
  for (int first = 0; first < instruction_terms; first += Together) {
    if (instruction.term(first).diagonal == none) break;
    decltype(fetch(0)) fetched[Together];
#pragma unroll
    for (int k = 0; k < Together; ++k) fetched[k] = fetch(first + k);
#pragma unroll
    for (int k = 0; k < Together; ++k) use(fetched[k]);
  }
}

// The off-diagonal (i, j) has a term for each column k that rows i and j of L have in common.
// Both rows are sorted, so one pass finds them. Row i holds (i, j) itself, which lies beyond
// every column of row j, so the inner loop needs no test for the end.
template <class Use>
__device__ void for_each_merged_term(const Structure& structure, int32_t target, int32_t j,
                                     Use use) {
  const RowEntry* in_row = structure.row_entries +
                           structure.row_start[structure.row_of_off_diagonal[target - structure.n]];
#pragma unroll 1
  for (int32_t at = structure.row_start[j]; at < structure.row_start[j + 1]; ++at) {
    const RowEntry in_column = structure.row_entries[at];
    while (in_row->column < in_column.column) ++in_row;
    if (in_row->column == in_column.column) {
      use({structure.n + in_row->off_diagonal, structure.n + in_column.off_diagonal,
           in_column.column, 0});
    }
  }
}

// One body serves both kinds of target, so the lanes of a warp do not diverge. `a` is the slot at
// (i, k), and `b` the one at (j, k). A diagonal has i = j, and its spare half carries the forward
// substitution of the vector v:
//
//   target          lower -=                  upper -=
//   off-diagonal    L(i, k) U(k, j) / D(k)    L(j, k) U(k, i) / D(k)
//   diagonal        L(j, k) U(k, j) / D(k)    L(j, k) v(k) / D(k)
//
// The transpose has the same factors, but substitutes with U(k, j) in place of L(j, k).
template <class T, class Index>
__device__ void factor_slots(const Solve& job, const Program<Index>& program, Slot<T>* slots) {
  struct Operands {
    Slot<T> in_row;
    Slot<T> in_column;
    Slot<T> diagonal;
  };
  execute(program, WholeBlock{}, [&](const Instruction<Index>& instruction, int32_t target) {
    const bool is_diagonal = target < job.plan.structure.n;
    Slot<T> sum = slots[target];
    const auto fetch = [&](Term<int32_t> term) {
      return Operands{slots[term.in_row], slots[term.in_column], slots[term.diagonal]};
    };
    const auto subtract = [&](const Operands& operands) {
      const auto& [a, b, diagonal] = operands;
      subtract_product(sum.lower, a.lower * diagonal.lower, b.upper);
      const T left = is_diagonal && job.transposed() ? b.upper : b.lower;
      subtract_product(sum.upper, left * diagonal.lower, is_diagonal ? diagonal.upper : a.upper);
    };
    for_each_term<(sizeof(T) < 16 ? 2 : 1)>(
        instruction, [&](int number) { return fetch(instruction.term(number)); }, subtract);
    if (instruction.has(is_merged))
      for_each_merged_term(job.plan.structure, target, instruction.word(column_word),
                           [&](Term<int32_t> term) { subtract(fetch(term)); });
    if (instruction.has(is_last)) sum.lower = reciprocal(sum.lower);
    slots[target] = sum;
  });
}

/// An off-diagonal's entry in L or in U.
template <class T>
__device__ const T& half_of(const Slot<T>* slots, int32_t slot, bool is_upper) {
  return reinterpret_cast<const T*>(slots + slot)[is_upper ? 1 : 0];
}

/// A term of a substitution.
template <class T>
struct Product {
  T coefficient;
  T element;
};

/// Subtracts product(number) for each of an instruction's terms.
template <class T, class Index, class Fetch>
__device__ T less_terms(T sum, const Instruction<Index>& instruction, Fetch product) {
  for_each_term<(sizeof(T) < 16 ? 4 : 2)>(instruction, product, [&](Product<T> each) {
    subtract_product(sum, each.coefficient, each.element);
  });
  return sum;
}

}  // namespace hotloop::sparse

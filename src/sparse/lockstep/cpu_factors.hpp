// The lockstep engine on the CPU. With a system in each lane of `Value`, scalar code on vectors of
// slots solves them all; every operation is full width, and nothing is shuffled.
//
// One thread needs no schedule. It computes the formulas of structure.hpp a row of L at a time,
// which needs no lists of terms and, in postorder, works on recently used slots. It is bound by the
// level of cache that the slots fit in.
#pragma once

#include "sparse/cpu/interleave.hpp"

namespace hotloop::sparse {
inline namespace HOTLOOP_ISA {

template <class T, class Value>
class LockstepFactors {
 public:
  /// The Values that the factors take: the off-diagonals of L, those of U, and the pivots. A slot's
  /// halves are kept apart, since a substitution reads only one of them.
  static int64_t size(const Structure& structure) {
    return 2 * int64_t{structure.off_diagonals} + structure.n;
  }

  LockstepFactors(const Solve& job, const Values<T, Value>& values, Value* memory)
      : value(values),
        matrix_(job.plan.matrix),
        structure_(job.plan.structure),
        lower_(memory),
        upper_(lower_ + structure_.off_diagonals),
        pivots_(upper_ + structure_.off_diagonals) {}

  const Values<T, Value> value;

  Value inverse_pivot(int32_t j) const { return pivots_[j]; }

  /// `room` is for 2n Values, which hold the row at hand and its mirror image, by column.
  //
  // Row i goes from left to right, so each (i, k) is final when it is reached. It then gives a term
  // to diagonal i, and one to (i, j) for each (j, k) above it in column k. If a torn pattern has no
  // such slot, that term is zero, and nothing reads where it goes.
  [[gnu::noinline]] void factor(Value* room) const {
    auto* const row = reinterpret_cast<Slot<Value>*>(room);
    InterruptPoller poller;
    for (int32_t i = 0; i < structure_.n; ++i) {
      const RowEntry* const begin = structure_.row_entries + structure_.row_start[i];
      const RowEntry* const end = structure_.row_entries + structure_.row_start[i + 1];
      poller.did((end - begin + 1) * (end - begin + 1));  // At least what the row takes.
      for (const RowEntry* row_entry = begin; row_entry < end; ++row_entry) {
        const Origin origin = structure_.origins[structure_.n + row_entry->off_diagonal];
        row[row_entry->column] = {entry(origin.lower), entry(origin.upper)};
      }
      Value pivot = entry(structure_.origins[i].lower);
      for (const RowEntry* row_entry = begin; row_entry < end; ++row_entry) {
        const auto [k, own] = *row_entry;
        const Slot<Value> slot = row[k];
        lower_[own] = slot.lower;
        upper_[own] = slot.upper;
        const Value lower = slot.lower * pivots_[k];
        const Value upper = slot.upper * pivots_[k];
        subtract_product(pivot, lower, slot.upper);
        for (int32_t above = structure_.column_start[k]; above < own; ++above) {
          Slot<Value> target = row[structure_.row_of_off_diagonal[above]];
          subtract_product(target.lower, lower, upper_[above]);
          subtract_product(target.upper, upper, lower_[above]);
          row[structure_.row_of_off_diagonal[above]] = target;
        }
      }
      pivots_[i] = reciprocal(pivot);
    }
  }

  /// Turns right-hand sides into solutions, both in the pivots' order.
  template <class X>
  [[gnu::noinline]] void substitute(X* vector, bool transposed, X* = nullptr) const {
    const Value* const lower = transposed ? upper_ : lower_;
    const Value* const upper = transposed ? lower_ : upper_;
    const int32_t* const start = structure_.column_start;
    const int32_t* const row_of = structure_.row_of_off_diagonal;
    solve_by_blocks(matrix_, transposed, vector, value, [&](int32_t block) {
      const int32_t begin = matrix_.block_start[block];
      const int32_t end = matrix_.block_start[block + 1];
      for (int32_t k = begin; k < end; ++k) {
        const X known = vector[k] = product_of(pivots_[k], vector[k]);
        for (int32_t slot = start[k]; slot < start[k + 1]; ++slot)
          subtract_product(vector[row_of[slot]], lower[slot], known);
      }
      for (int32_t j = end - 2; j >= begin; --j) {
        // The nearest row's x was computed most recently, so it goes last, and the rest of the sum
        // need not wait for it.
        X sum{};
        for (int32_t slot = start[j + 1] - 1; slot >= start[j]; --slot)
          add_product(sum, upper[slot], vector[row_of[slot]]);
        subtract_product(vector[j], pivots_[j], sum);
      }
    });
  }

 private:
  HOTLOOP_INLINE Value entry(int32_t source) const {
    return source == none ? Value{} : matrix_.value_of(source, value);
  }

  const Matrix& matrix_;
  const Structure structure_;
  Value* const lower_;
  Value* const upper_;
  Value* const pivots_;  // Inverted.
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::sparse

// The frontal engine on the CPU: the factors of one system. fronts.hpp should be read first.
#pragma once

#include "sparse/cpu/interleave.hpp"
#include "sparse/frontal/cpu/strip.hpp"
#include "sparse/frontal/pivot.hpp"

namespace hotloop::sparse {
inline namespace HOTLOOP_ISA {

template <class T>
class FrontalFactors {
 public:
  using Real = RealOf<T>;

  /// Sizes are in numbers of type T.
  static int64_t size(const Uploaded& plan) {
    return plan.fronts.factors_size * strip_rows +
           plan.matrix.n * int64_t{sizeof(Pivot<T>) / sizeof(T)};
  }

  static int64_t updates_size(const Fronts& plan, int threads) {
    return (plan.handed_over_size + min_of(threads, plan.most_tasks) * plan.worker_size) *
           strip_rows;
  }

  FrontalFactors(const Solve& job, const Values<T, T>& values, void* memory)
      : value(values),
        matrix(job.plan.matrix),
        plan(job.plan.fronts),
        pivots(
            reinterpret_cast<Pivot<T>*>(static_cast<T*>(memory) + plan.factors_size * strip_rows)),
        panels_{static_cast<Real*>(memory)} {}

  const Values<T, T> value;
  const Matrix& matrix;
  const Fronts& plan;
  Pivot<T>* const pivots;

  HOTLOOP_INLINE Strip<T> panel(const Front& front, int half, int32_t strip) const {
    return panels_.from(front.panel + half * front.panel_size() + front.panel_offset(strip));
  }

  T inverse_pivot(int32_t j) const { return pivots[j].equivalent; }

  /// Whether U is the conjugate transpose of L.
  HOTLOOP_INLINE bool is_hermitian() const { return plan.halves == 1 && matrix.conjugates(); }

  /// factor.cpu.cpp
  void factor(int threads, T* updates) const;

  /// substitute.cpu.cpp: turns right-hand sides into solutions, both in the pivots' order.
  /// `gathered` is room for the rows of the largest front.
  void substitute(T* vector, bool transposed, T* gathered) const;
  void substitute(Lanes<T>* vector, bool transposed, Lanes<T>* gathered) const;

 private:
  const Strip<T> panels_;
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::sparse

// How the CPU holds factors. A batch for the lockstep engine has a system in each lane of a vector.
// Otherwise each matrix has factors of its own, and the lanes are left for its right-hand sides.
#pragma once

#include "sparse/frontal/cpu/factors.hpp"
#include "sparse/lockstep/cpu_factors.hpp"

namespace hotloop::sparse {
inline namespace HOTLOOP_ISA {

template <class T>
using NarrowLanes = Lanes<T, simd::Vec<RealOf<T>, 16>>;

/// Calls `in_lanes(Value{})` with the vector that a batch is held in, or else `one_by_one()`. This
/// decides how a Factors is laid out.
///
/// Empty lanes cost as much of the cache as full ones. So a few systems take the narrowest vector,
/// which is about as quick as a scalar.
template <class T, class InLanes, class OneByOne>
void with_layout(const Uploaded& plan, int64_t matrices, InLanes in_lanes, OneByOne one_by_one) {
  if (plan.engine != Engine::lockstep || matrices < 2) return one_by_one();
  2 * matrices <= width_of<Lanes<T>> ? in_lanes(NarrowLanes<T>{}) : in_lanes(Lanes<T>{});
}

/// One matrix's factors, from either engine.
template <class T>
class FactorsOfOne {
 public:
  /// In numbers of type T, and a whole number of cache lines. The first holds `flaw`.
  static int64_t size(const Uploaded& plan) {
    return round_up(plan.engine == Engine::frontal ? FrontalFactors<T>::size(plan)
                                                   : LockstepFactors<T, T>::size(plan.structure),
                    line) +
           line;
  }

  static int64_t factoring_size(const Uploaded& plan, int threads) {
    return round_up(plan.engine == Engine::frontal
                        ? FrontalFactors<T>::updates_size(plan.fronts, threads)
                        : 2 * int64_t{plan.matrix.n},
                    line);
  }

  FactorsOfOne(const Solve& job, const Values<T, T>& values, T* memory)
      : value(values),
        flaw(real_part(*memory)),
        is_frontal_(job.plan.engine == Engine::frontal),
        lockstep_(job, values, memory + line),
        frontal_(job, values, memory + line) {}

  const Values<T, T> value;
  /// Equations::flaw(), which takes longer than a solve, and so is kept with the factors.
  RealOf<T>& flaw;

  T inverse_pivot(int32_t j) const {
    return is_frontal_ ? frontal_.inverse_pivot(j) : lockstep_.inverse_pivot(j);
  }

  void factor(int threads, T* scratch) const {
    is_frontal_ ? frontal_.factor(threads, scratch) : lockstep_.factor(scratch);
  }

  template <class X>
  void substitute(X* vector, bool transposed, X* scratch) const {
    is_frontal_ ? frontal_.substitute(vector, transposed, scratch)
                : lockstep_.substitute(vector, transposed);
  }

 private:
  static constexpr int64_t line = 64 / sizeof(T);

  const bool is_frontal_;
  const LockstepFactors<T, T> lockstep_;
  const FrontalFactors<T> frontal_;
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::sparse

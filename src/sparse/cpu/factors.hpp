// How the CPU holds factors. A batch for the lockstep engine has a system in each lane of a vector.
// Otherwise each matrix has factors of its own, and the lanes are left for its right-hand sides.
#pragma once

#include "sparse/frontal/cpu/factors.hpp"
#include "sparse/lockstep/cpu_factors.hpp"

namespace hotloop::sparse {
inline namespace HOTLOOP_ISA {

template <class T>
using FactorsInLanes = LockstepFactors<T, Lanes<T>>;

/// Whether a batch is enough to be worth a whole vector. This decides how a Factors is laid out.
template <class T>
bool fills_lanes(const Uploaded& plan, int64_t matrices) {
  // While a vector's factors stay in the cache, it takes little longer than one system does.
  constexpr int64_t cached_bytes = 1 << 20;
  const bool is_small = plan.fill * int64_t{sizeof(Lanes<T>)} <= cached_bytes;
  return plan.engine == Engine::lockstep &&
         matrices >= (is_small ? 2 : max_of(width_of<Lanes<T>> / 2, 2));
}

/// One matrix's factors, from either engine.
template <class T>
class FactorsOfOne {
 public:
  /// In numbers of type T, and a whole number of cache lines.
  static int64_t size(const Uploaded& plan) {
    return round_up(plan.engine == Engine::frontal ? FrontalFactors<T>::size(plan)
                                                   : LockstepFactors<T, T>::size(plan.structure),
                    line);
  }

  static int64_t factoring_size(const Uploaded& plan, int threads) {
    return round_up(plan.engine == Engine::frontal
                        ? FrontalFactors<T>::updates_size(plan.fronts, threads)
                        : 2 * int64_t{plan.matrix.n},
                    line);
  }

  FactorsOfOne(const Solve& job, const Values<T, T>& values, T* memory)
      : value(values),
        is_frontal_(job.plan.engine == Engine::frontal),
        lockstep_(job, values, memory),
        frontal_(job, values, memory) {}

  const Values<T, T> value;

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

// A C++ functor as a Model (see rows.hpp), and the form in which the library is handed any model.
#pragma once

#include <array>

#include "hotloop/detail/core/compiled/dual.hpp"
#include "hotloop/detail/fit/on_cpu.hpp"
#include "hotloop/detail/fit/on_gpu.hpp"

namespace hotloop::fit::detail {

/// A model that has been compiled into the solver. Each pair is the quick pass and the precise one.
struct Compiled {
  using OnCpu = void (*)(const Job& job, const void* model, const Worker& worker);

  int value_bytes;
  int n;
  const void* model;
  std::array<OnCpu, 2> cpu = {};
  std::array<const void*, 2> gpu = {};  ///< Kernels that take (Job, model).
};

/// A functor may branch on its numbers, so it is called for one lane of a pack at a time.
template <class T, int N, int Predictors, class Functor>
struct Differentiated {
  static constexpr int parameters = N, predictors = Predictors;
  using Features = detail::Features;
  using Number = compiled::Dual<T, N>;

  Functor functor;

  template <class Real, class Use>
  HOTLOOP_INLINE void at(const Real* p, MaskOf<Real> wanted, const Use& use) const {
    use([&](const Real* x, Real* slopes) {
      Real value{};
      for (int lane = 0; lane < compiled::width_of<Real>; ++lane) {
        if (compiled::Packed<Real> && !get_lane(wanted, lane)) continue;
        T point[Predictors + 1];
        Number seeds[N];
        each<Predictors>([&](int i) { point[i] = get_lane(x[i], lane); });
        each<N>([&](int i) { seeds[i].value = get_lane(p[i], lane), seeds[i].slopes[i] = 1; });
        const Number result =
            functor(static_cast<const T*>(point), static_cast<const Number*>(seeds));
        set_lane(value, lane, result.value);
        each<N>([&](int i) { set_lane(slopes[i], lane, result.slopes[i]); });
      }
      return value;
    });
  }

 private:
  template <int Count, class Body>
  HOTLOOP_INLINE static void each(const Body& body) {
    compiled::unrolled<Count, 1, most_predictors>(body);
  }
};

#ifdef __CUDACC__
template <class T, bool Precise, class Model>
__global__ void __launch_bounds__(warp_lanes)
    fits(const __grid_constant__ Job job, const __grid_constant__ Model model) {
  pass_on_gpu<T, Precise>(job, model);
}
#endif

}  // namespace hotloop::fit::detail

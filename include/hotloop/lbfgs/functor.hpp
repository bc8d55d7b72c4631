// Whole solves in one kernel, with the objective compiled into the solver. In a .cu file this
// serves both devices; from any other compiler, the CPU.
//
//   struct Bowl {
//     template <class Number>
//     HOTLOOP_INLINE Number operator()(const Number* x, const lbfgs::Problem<float>& problem) const
//     {
//       return pow(x[0] - problem.data[0], 2) + cosh(x[1]);
//     }
//   };
//   lbfgs::minimize<float, 2>(Bowl{}, x0, data, result);
//
// The functor is copied to the GPU, where the solver has all the shared memory. It takes one of
// three forms:
//
//   Number (const Number* x, problem)     the value alone, for n up to 32. Number is a Dual.
//   T (const T* x, T* g, problem)         the value, with the gradient in g, which starts as zeros
//   T (const T* x, T* g, problem, lanes)  the same, from all the lanes that share the problem. Past
//                                         16 variables a GPU has several, and this keeps them busy.
#pragma once

#include <type_traits>

#include "hotloop/detail/lbfgs/whole.hpp"
#include "hotloop/lbfgs.hpp"

namespace hotloop::lbfgs {
namespace detail {

/// An objective that has been compiled into the solver.
struct Compiled {
  using Cpu = void (*)(const Whole& job, const void* functor, long long begin, long long end,
                       void* memory);

  DType dtype;
  int n;
  const void* functor;
  Cpu cpu = nullptr;
  const void* on_chip = nullptr;  ///< Kernels that take (Whole, functor).
  const void* off_chip = nullptr;
};

void minimize(const Compiled& objective, const View& x0, const std::optional<View>& data,
              const Result& result, const Options& options, const Context& context);

#ifdef __CUDACC__
template <class T, int N, bool OnChip, class Functor>
__global__ void __launch_bounds__(most_whole_threads)
    whole_solves(const __grid_constant__ Whole job, const __grid_constant__ Functor functor) {
  solve_on_gpu<T, N, OnChip>(job, job.settings.features, functor);
}
#endif

}  // namespace detail

/// The workspace of the call below, whatever the functor.
std::size_t functor_workspace(const View& x0, const Result& result, const Options& options = {});

// nvcc and a host compiler give `minimize` different bodies for the same functor. Separate
// namespaces keep the linker from taking one for the other.
#ifdef __CUDACC__
inline namespace with_cuda {
#else
inline namespace without_cuda {
#endif

/// Minimises from x0 [B, N], of type T. `data` is [B, k], or [1, k] for all, of type T and
/// contiguous along k. This does not wait for the device, so on a GPU a problem with unusable
/// bounds, scale or size gets NaN and Status::not_finite, and synchronize() throws the ValueError.
template <class T, int N, class Functor>
void minimize(const Functor& functor, const View& x0, const std::optional<View>& data,
              const Result& result, const Options& options = {}, const Context& context = {}) {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, double>);
  static_assert(N >= 1 && N <= detail::most_whole_variables);
  detail::Compiled compiled{dtype_of<T>(), N, &functor};
  compiled.cpu = [](const detail::Whole& job, const void* erased, long long begin, long long end,
                    void* memory) {
    detail::solve_on_cpu<T, N>(job, job.settings.features, *static_cast<const Functor*>(erased),
                               begin, end, memory);
  };
#ifdef __CUDACC__
  compiled.on_chip = reinterpret_cast<const void*>(detail::whole_solves<T, N, true, Functor>);
  compiled.off_chip = reinterpret_cast<const void*>(detail::whole_solves<T, N, false, Functor>);
#endif
  detail::minimize(compiled, x0, data, result, options, context);
}

}  // inline namespace
}  // namespace hotloop::lbfgs

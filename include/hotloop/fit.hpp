// Fits one model to each of many series, by Levenberg-Marquardt, with a whole fit in one kernel.
// In a .cu file this serves both devices; from any other compiler, the CPU.
//
//   struct Decay {
//     template <class Number>
//     HOTLOOP_INLINE Number operator()(const float* x, const Number* p) const {
//       return p[0] * exp(-x[0] / p[1]);
//     }
//   };
//   fit::curve_fit<float, 2>(Decay{}, {times}, signals, p0, result);
//
// The functor gives the model's value at one point, from that point's predictors `x` and the
// parameters `p`. Number is a Dual, which carries the derivatives; lbfgs/dual.hpp lists its
// functions. The functor is copied to the GPU.
//
// No scaling is needed: the answer does not depend on the units of x, y or a parameter.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <type_traits>

#include "hotloop/core.hpp"
#include "hotloop/detail/fit/functor.hpp"
#include "hotloop/fit/status.hpp"

namespace hotloop::fit {

using compiled::Dual;

/// Arrays may have any strides, and broadcast as NumPy's do.
struct Options {
  /// The standard deviation of each point, of any real type. It broadcasts to y.
  std::optional<View> sigma = {};

  /// Whether sigma is in the units of y. If not, the covariance is scaled by cost / (points - free
  /// parameters), and is infinite unless that divisor is positive. Poisson's is never scaled.
  bool absolute_sigma = false;

  /// Bounds, of p0's type, which broadcast to the parameters. The model is only evaluated inside
  /// them, and a start outside is moved to the nearest. Equal ends fix a parameter. A fit whose
  /// bounds cross, or are NaN, is Status::not_finite.
  std::optional<View> lower = {};
  std::optional<View> upper = {};

  /// Bit i fixes parameter i at its start. Its error and covariances are 0.
  std::uint32_t fixed = 0;

  /// Booleans, which broadcast to y. A point counts only where they are true.
  std::optional<View> mask = {};

  Loss loss = Loss::squares;
  double loss_scale = 1;  ///< For the robust losses: the largest usual residual, over sigma.
  int max_iter = 1000;    ///< Steps, whether they are kept or not; up to ten million.
};

/// For y of [..., m]. All strides are free, and floating results have p0's type.
struct Result {
  MutableView params;      ///< [..., n]
  MutableView errors;      ///< [..., n] Standard errors: Python's `stderr`, which in C is a macro.
  MutableView at_bound;    ///< Boolean [..., n]
  MutableView covariance;  ///< [..., n, n]
  MutableView cost;        ///< [...] The sum of the Loss over the points.
  MutableView status;      ///< int32 [...], holding Status values.
  MutableView iterations;  ///< int32 [...]
};

namespace detail {

void curve_fit(const Compiled& model, std::span<const View> x, const View& y, const View& p0,
               const Result& result, const Options& options, const Context& context);

}  // namespace detail

/// The workspace of the call below, whatever the functor.
std::size_t curve_fit_workspace(std::span<const View> x, const View& y, const View& p0,
                                const Result& result, const Options& options = {});

// nvcc and a host compiler give `curve_fit` different bodies for the same functor. Separate
// namespaces keep the linker from taking one for the other.
#ifdef __CUDACC__
inline namespace with_cuda {
#else
inline namespace without_cuda {
#endif

/// Fits N parameters, up to 32, to each row of y [..., m]. The predictors, up to 40, broadcast to
/// y. They and y may have any real or integer type, and are converted to T as they are read. p0 has
/// the type T, and is [N] or broadcasts to [..., N].
template <class T, int N, int Predictors = 1, class Functor>
void curve_fit(const Functor& functor, const std::array<View, std::size_t{Predictors}>& x,
               const View& y, const View& p0, const Result& result, const Options& options = {},
               const Context& context = {}) {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, double>);
  static_assert(N >= 1 && N <= detail::most_parameters && Predictors <= detail::most_predictors);
  using Model = detail::Differentiated<T, N, Predictors, Functor>;
  const Model model{functor};
  detail::Compiled compiled{sizeof(T), N, &model};
  compiled.cpu = {detail::pass_on_cpu<T, false, Model>, detail::pass_on_cpu<T, true, Model>};
#ifdef __CUDACC__
  compiled.gpu = {reinterpret_cast<const void*>(detail::fits<T, false, Model>),
                  reinterpret_cast<const void*>(detail::fits<T, true, Model>)};
#endif
  detail::curve_fit(compiled, x, y, p0, result, options, context);
}

}  // inline namespace
}  // namespace hotloop::fit

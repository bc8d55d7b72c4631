// What fit.curve_fit needs. It traces and compiles; these check and run.
#include "hotloop/fit.hpp"

#include <nanobind/stl/array.h>

#include "bindings.hpp"

namespace hotloop::python {

template <>
struct ArraysIn<fit::Options> {
  static void of(auto& options, auto visit) {
    visit(options.sigma, options.lower, options.upper, options.mask);
  }
};

template <>
struct ArraysIn<fit::Result> {
  static void of(auto& result, auto visit) {
    visit(result.params, result.errors, result.at_bound, result.covariance, result.cost,
          result.status, result.iterations);
  }
};

namespace {

// A call's arguments, which are checked before any time goes on compiling.
class Fits {
 public:
  Fits(const Arrays& x, const Array& y, const Array& p0, const Arrays& out, const Named& given,
       Call& call)
      : y_(y.view),
        p0_(p0.view),
        result_{out.at(0), out.at(1), out.at(2), out.at(3), out.at(4), out.at(5), out.at(6)} {
    for (const Array& each : x) x_.emplace_back(each.view);
    Keywords(call, given)
        .read("sigma", options_.sigma)
        .read("absolute_sigma", options_.absolute_sigma)
        .read("lower", options_.lower)
        .read("upper", options_.upper)
        .read("fixed", options_.fixed)
        .read("mask", options_.mask)
        .read("loss", options_.loss, {"squares", "poisson", "huber", "cauchy"})
        .read("loss_scale", options_.loss_scale)
        .read("max_iter", options_.max_iter)
        .finish();
    fit::curve_fit_workspace(x_, y_, p0_, result_, options_);
  }

  void run(const std::array<std::uintptr_t, 2>& passes, const nb::bytes& constants,
           Call& call) const {
    fit::detail::Compiled model{size_of(p0_.dtype), static_cast<int>(p0_.shape.back()), nullptr};
    for (const int pass : {0, 1}) {
      // NOLINTBEGIN(performance-no-int-to-ptr): ctypes hands out addresses as integers.
      model.cpu[pass] = reinterpret_cast<fit::detail::Compiled::OnCpu>(passes[pass]);
      model.gpu[pass] = reinterpret_cast<const void*>(passes[pass]);
      // NOLINTEND(performance-no-int-to-ptr)
    }
    const auto solve = [model, values = std::string(constants.c_str(), constants.size())](
                           const auto&... arguments) {
      fit::detail::Compiled own = model;
      own.model = values.data();
      fit::detail::curve_fit(own, arguments...);
    };
    call.submit(solve, x_, y_, p0_, result_, options_);
  }

 private:
  std::vector<View> x_;
  View y_;
  View p0_;
  fit::Result result_;
  fit::Options options_;
};

}  // namespace

void bind_fit(nb::module_& module) {
  nb::class_<Fits>(module, "Fits")
      .def(
          nb::init<const Arrays&, const Array&, const Array&, const Arrays&, const Named&, Call&>())
      .def("run", &Fits::run);
}

}  // namespace hotloop::python

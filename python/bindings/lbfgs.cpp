#include "hotloop/lbfgs.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"

namespace hotloop::python {
namespace {

// `evaluate` is lent the trial points for the length of its call, and returns f and g.
void minimize(const nb::callable& evaluate, const Array& x0, const std::vector<Array>& outputs,
              int history, double gtol, std::optional<double> ftol, double xtol, int max_iter,
              const std::optional<Array>& lower, const std::optional<Array>& upper,
              nb::handle call) {
  const lbfgs::Result result{outputs.at(0).view, outputs.at(1).view, outputs.at(2).view,
                             outputs.at(3).view, outputs.at(4).view, outputs.at(5).view};
  const lbfgs::Options options{history, gtol, ftol, xtol, max_iter, view_of(lower), view_of(upper)};
  nb::object latest;  // Keeps f and g alive until the next evaluation.
  const auto function = [&](const View& x) {
    const nb::gil_scoped_acquire acquire;
    latest =
        evaluate(Array{{const_cast<void*>(x.data), x.dtype, x.shape, x.strides, x.device}, {}});
    const auto [f, g] = nb::cast<std::pair<Array, Array>>(latest);
    return lbfgs::Evaluation{f.view, g.view};
  };
  run(call, [&](const Context& context) {
    lbfgs::minimize(function, x0.view, result, options, context);
  });
}

}  // namespace

void bind_lbfgs(nb::module_& module) {
  nb::class_<lbfgs::History>(module, "History")
      .def("__init__",
           [](lbfgs::History* self, const Array& x0, const Array& g0, int history,
              double min_curvature, nb::handle call) {
             run(call, [&](const Context& context) {
               new (self) lbfgs::History(x0.view, g0.view, {history, min_curvature}, context);
             });
           })
      .def("step",
           [](lbfgs::History& self, const Array& x, const Array& g, const Array& d,
              nb::handle call) {
             run(call, [&](const Context& context) { self.step(x.view, g.view, d.view, context); });
           })
      .def("reset", [](lbfgs::History& self, const Array& x, const Array& g,
                       const std::optional<Array>& mask, nb::handle call) {
        run(call,
            [&](const Context& context) { self.reset(x.view, g.view, view_of(mask), context); });
      });
  module.def("minimize", minimize);
}

}  // namespace hotloop::python

#include "hotloop/sparse.hpp"

#include "bindings.hpp"

namespace hotloop::python {

void bind_sparse(nb::module_& module) {
  const auto without_gil = nb::call_guard<nb::gil_scoped_release>();
  nb::class_<sparse::Plan>(module, "Plan")
      .def("stats",
           [](const sparse::Plan& plan) {
             const sparse::Stats& stats = plan.stats();
             return nb::make_tuple(stats.n, stats.nnz, stats.fill, stats.operations, stats.levels,
                                   stats.bytes_per_system);
           })
      .def(
          "upload", [](const sparse::Plan& plan, int gpu) { plan.to(Device::cuda(gpu)); },
          without_gil)
      .def("solve", [](const sparse::Plan& plan, const Array& values, const Array& rhs,
                       const Array& x, const Array& status, const Array& error, double tolerance,
                       int max_refinements, nb::handle call) {
        run(call, [&](const Context& context) {
          plan.solve(values.view, rhs.view, {x.view, status.view, error.view},
                     {tolerance, max_refinements}, context);
        });
      });
  module.def(
      "analyze",
      [](const Array& indptr, const Array& indices, const Array& values) {
        return sparse::analyze(indptr.view, indices.view, values.view);
      },
      without_gil);
}

}  // namespace hotloop::python

#include "hotloop/sparse.hpp"

#include "bindings.hpp"
#include "sparse/internals.hpp"

namespace hotloop::python {

template <>
struct ArraysIn<sparse::Plan> {
  static void of(const auto&, auto) {}
};

template <>
struct ArraysIn<sparse::SolveOptions> {
  static void of(auto& options, auto visit) { visit(options.active); }
};

template <>
struct ArraysIn<sparse::Result> {
  static void of(auto& result, auto visit) {
    visit(result.x, result.status, result.backward_error);
  }
};

namespace {

sparse::Result result_of(const Arrays& out) { return {out.at(0), out.at(1), out.at(2)}; }

sparse::SolveOptions solve_options(Call& call, const Named& given) {
  sparse::SolveOptions options;
  Keywords(call, given)
      .with("transpose",
            [&](nb::handle value) {
              const nb::tuple choices = nb::make_tuple(false, true, "conjugate");
              options.transpose = static_cast<sparse::Transpose>(
                  nb::cast<int>(call.ask("choice", "transpose", value, choices)));
            })
      .read("tolerance", options.tolerance)
      .read("max_refinements", options.max_refinements)
      .read("active", options.active, "bool")
      .with("out", [&](nb::handle out) { options.keep_skipped = !out.is_none(); })
      .read("recover", options.recover)
      .finish();
  return options;
}

}  // namespace

void bind_sparse(nb::module_& module) {
  const auto without_gil = nb::call_guard<WithoutGil>();
  nb::class_<sparse::Plan>(module, "Plan")
      .def("stats",
           [](const sparse::Plan& plan, int gpu) {
             const sparse::Stats& stats = [&]() -> auto& {
               const WithoutGil unlocked;
               return plan.stats(device_of(gpu));
             }();
             return nb::make_tuple(
                 stats.n, stats.nnz, stats.fill, stats.operations, stats.levels,
                 stats.bytes_per_system,
                 stats.engine == sparse::Engine::frontal ? "frontal" : "lockstep");
           })
      .def(
          "upload", [](const sparse::Plan& plan, int gpu) { plan.to(Device::cuda(gpu)); },
          without_gil)
      .def("factor", [](const sparse::Plan& plan, const Array& values,
                        Call& call) { return call.perform(&sparse::Plan::factor, plan, values); })
      .def("solve",
           [](const sparse::Plan& plan, const Array& values, const Array& rhs, const Arrays& out,
              const Named& given, Call& call) {
             call.submit(&sparse::Plan::solve, plan, values, rhs, result_of(out),
                         solve_options(call, given));
           })
      .def(
          "factors_bytes",
          [](const sparse::Plan& plan, const Array& values, int gpu) {
            View moved = values;
            moved.device = device_of(gpu);
            return sparse::Internals::factors_bytes(plan, moved);
          },
          without_gil)
      .def("factor_into",
           [](const sparse::Plan& plan, const Array& values, const Array& factors, Call& call) {
             call.submit(sparse::Internals::factor_into, plan, values, factors);
           })
      .def("solve_from", [](const sparse::Plan& plan, const Array& values, const Array& factors,
                            const Array& rhs, const Arrays& out, const Named& given, Call& call) {
        call.submit(sparse::Internals::solve_from, plan, values, factors, rhs, result_of(out),
                    solve_options(call, given));
      });
  nb::class_<sparse::Factors>(module, "Factors")
      .def("refactor",
           [](sparse::Factors& factors, const Array& values, Call& call) {
             call.perform(&sparse::Factors::refactor, factors, values);
           })
      .def("slogdet",
           [](const sparse::Factors& factors, const Arrays& out, Call& call) {
             call.perform(&sparse::Factors::slogdet, factors, out.at(0), out.at(1));
           })
      .def("inertia", [](const sparse::Factors& factors, const Array& out,
                         Call& call) { call.perform(&sparse::Factors::inertia, factors, out); })
      .def("condition", [](const sparse::Factors& factors, const Array& out,
                           Call& call) { call.perform(&sparse::Factors::condition, factors, out); })
      .def("solve", [](const sparse::Factors& factors, const Array& rhs, const Arrays& out,
                       const Named& given, Call& call) {
        call.perform(&sparse::Factors::solve, factors, rhs, result_of(out),
                     solve_options(call, given));
      });
  module.def("solve_without_plan",
             [](const Array& indptr, const Array& indices, const Array& values, const Array& rhs,
                const Arrays& out, const Named& given, Call& call) {
               return call.perform(sparse::Internals::solve_without_plan, indptr, indices, values,
                                   rhs, result_of(out), solve_options(call, given));
             });
  module.def("analyze", [](const Array& indptr, const Array& indices, const Array& values,
                           const Named& given, Call& call) {
    sparse::Method method;
    sparse::AnalyzeOptions options;
    Keywords(call, given)
        .read("permutation", options.permutation)
        .read("kind", options.kind, {"general", "definite", "symmetric", "hermitian"})
        .read("triangle", options.triangle, {"both", "lower", "upper"})
        .with("once_on",
              [&](nb::handle gpu) {
                if (!gpu.is_none()) method.once_on = device_of(nb::cast<int>(gpu));
              })
        .finish();
    const WithoutGil unlocked;
    return sparse::Internals::make(indptr.view, indices.view, values.view, options, method);
  });
}

}  // namespace hotloop::python

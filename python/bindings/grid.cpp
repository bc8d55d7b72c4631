#include "hotloop/grid.hpp"

#include "bindings.hpp"

namespace hotloop::python {
namespace {

grid::Case case_of(double base_mva, const Arrays& tables) {
  return {base_mva, tables.at(0), tables.at(1), tables.at(2)};
}

Keywords& with_options(Keywords&& keywords, grid::Options& options) {
  return keywords.read("reactive_limits", options.reactive_limits)
      .read("tolerance", options.tolerance)
      .read("max_iter", options.max_iter);
}

template <class T>
nb::bytes bytes_of(const std::vector<T>& values) {
  return nb::bytes(values.data(), values.size() * sizeof(T));
}

// Python knows the layout of each array's elements.
nb::typed<nb::dict, nb::str, nb::bytes> contingencies(double base_mva, const Arrays& tables,
                                                      const grid::Scenarios& scenarios,
                                                      const Named& given, Call& call) {
  grid::StudyOptions options;
  with_options(Keywords(call, given), options.flow)
      .read("rating", options.rating, {"A", "B", "C"})
      .with("gpu", [&](nb::handle gpu) { options.device = device_of(nb::cast<int>(gpu)); })
      .with("progress",
            [&](nb::handle report) {
              if (report.is_none()) return;
              options.progress = [report](std::int64_t done) {
                const WithGil lock;
                invoke(report, nb::int_(done));
              };
            })
      .finish();
  const grid::Study study = call.run([&](const Context& context) {
    return grid::contingencies(case_of(base_mva, tables), scenarios, options, context.stream);
  });
  nb::dict arrays;
  arrays["status"] = bytes_of(study.status);
  arrays["lost_load"] = bytes_of(study.lost_load);
  arrays["dead_buses"] = bytes_of(study.dead_buses);
  arrays["violations"] = bytes_of(study.violations);
  arrays["highest_flow"] = bytes_of(study.highest_flow);
  arrays["lowest_voltage"] = bytes_of(study.lowest_voltage);
  arrays["highest_voltage"] = bytes_of(study.highest_voltage);
  return arrays;
}

}  // namespace

void bind_grid(nb::module_& module) {
  using Outages = std::optional<grid::Outages>;
  // It holds only views, so the caller keeps the arrays alive.
  nb::class_<grid::Scenarios>(module, "Scenarios")
      .def(
          "__init__",
          [](grid::Scenarios* self, const Maybe& demand, const Maybe& generation, Outages outages,
             Outages generator_outages) {
            new (self) grid::Scenarios{view_of(demand), view_of(generation), std::move(outages),
                                       std::move(generator_outages)};
          },
          nb::arg("demand").none(), nb::arg("generation").none(), nb::arg("outages").none(),
          nb::arg("generator_outages").none())
      .def("count", &grid::Scenarios::count);
  module.def("check_case",
             [](double base_mva, const Arrays& tables) { grid::check(case_of(base_mva, tables)); });
  module.def(
      "power_flow", [](double base_mva, const Arrays& tables, const grid::Scenarios& scenarios,
                       const Arrays& out, const Named& given, Call& call) {
        grid::Options options;
        with_options(Keywords(call, given), options).finish();
        const grid::Flow flow{out.at(0), out.at(1), out.at(2), out.at(3)};
        call.run([&](const Context& context) {
          grid::power_flow(case_of(base_mva, tables), scenarios, flow, options, context.stream);
        });
      });
  module.def("branch_power",
             [](double base_mva, const Arrays& tables, const grid::Scenarios& scenarios,
                const Array& voltage, const Array& out, Call& call) {
               call.run([&](const Context& context) {
                 grid::branch_power(case_of(base_mva, tables), scenarios.outages, voltage, out,
                                    context.stream);
               });
             });
  module.def("contingencies", contingencies);
}

}  // namespace hotloop::python

#include "hotloop/match.hpp"

#include "bindings.hpp"

namespace hotloop::python {

void bind_match(nb::module_& module) {
  nb::enum_<match::Metric>(module, "Metric")
      .value("cosine", match::Metric::cosine)
      .value("dot", match::Metric::dot)
      .value("mean_dot", match::Metric::mean_dot)
      .value("l2", match::Metric::l2);

  module.def("nearest", [](const Array& query, const Array& key, const Array& field,
                           const Array& score, int patch, match::Metric metric, nb::handle call) {
    run(call, [&](const Context& context) {
      match::nearest(query.view, key.view, field.view, score.view, {patch, metric}, context);
    });
  });
}

}  // namespace hotloop::python

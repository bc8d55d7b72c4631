#include "hotloop/rows.hpp"

#include "bindings.hpp"

namespace hotloop::python {

void bind_rows(nb::module_& module) {
  nb::enum_<rows::Padding>(module, "Padding")
      .value("zero", rows::Padding::zero)
      .value("keep", rows::Padding::keep);

  module.def("gather", [](const Array& table, const Array& ids, const Array& out,
                          rows::Padding padding, nb::handle call) {
    run(call, [&](const Context& context) {
      rows::gather(table.view, ids.view, out.view, {padding}, context);
    });
  });
  module.def("scatter_add", [](const Array& table, const Array& ids, const Array& source,
                               float alpha, nb::handle call) {
    run(call, [&](const Context& context) {
      rows::scatter_add(table.view, ids.view, source.view, {alpha}, context);
    });
  });
}

}  // namespace hotloop::python

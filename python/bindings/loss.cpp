#include "hotloop/loss.hpp"

#include "bindings.hpp"

namespace hotloop::python {

void bind_loss(nb::module_& module) {
  nb::enum_<loss::Reduction>(module, "Reduction")
      .value("mean", loss::Reduction::mean)
      .value("sum", loss::Reduction::sum)
      .value("none", loss::Reduction::none);

  module.def(
      "cross_entropy_with_grad",
      [](const Array& logits, const Array& targets, const Array& loss, const Array& out,
         loss::Reduction reduction, std::int64_t ignore_index, float scale, nb::handle call) {
        run(call, [&](const Context& context) {
          loss::cross_entropy_with_grad(logits.view, targets.view, loss.view, out.view,
                                        {reduction, ignore_index, scale}, context);
        });
      });
}

}  // namespace hotloop::python

// The operations of graph layers and expert layers.
#include "hotloop/rows/experts.hpp"
#include "hotloop/rows/graph.hpp"
#include "rows.hpp"

namespace hotloop::python {
namespace {

rows::AggregateOptions aggregate_options(Call& call, const Named& given) {
  rows::AggregateOptions options;
  Keywords(call, given)
      .read("reduce", options.reduce, {"sum", "mean", "max", "min"})
      .read("source_ids", options.source_ids, "index")
      .read("weights", options.weights)
      .read("counts", options.counts)
      .finish();
  return options;
}

void aggregate(const Array& source, const Array& index, const Array& out, const Named& given,
               Call& call) {
  call.perform(rows::aggregate, source, index, out, aggregate_options(call, given));
}

void aggregate_backward(const Array& source, const Array& index, const Array& out,
                        const Array& upstream, const Maybe& for_source, const Maybe& for_weights,
                        const Named& given, Call& call) {
  rows::AggregateGradients gradients;
  if (for_source) gradients.source = for_source->view;
  if (for_weights) gradients.weights = for_weights->view;
  call.perform(rows::aggregate_backward, source, index, out, upstream, gradients,
               aggregate_options(call, given));
}

void segment_softmax(const Array& scores, const Array& index, std::int64_t size, const Array& out,
                     Call& call) {
  call.perform(rows::segment_softmax, scores, index, size, out);
}

void segment_softmax_backward(const Array& out, const Array& index, std::int64_t size,
                              const Array& upstream, const Array& gradient, Call& call) {
  call.perform(rows::segment_softmax_backward, out, index, size, upstream, gradient);
}

void dispatch(const Array& tokens, const Array& experts, const Arrays& out, Call& call) {
  call.perform(rows::dispatch, tokens, experts, rows::Dispatched{out.at(0), out.at(1), out.at(2)});
}

void combine(const Array& outputs, const Array& places, const Maybe& gates, const Array& out,
             Call& call) {
  call.perform(rows::combine, outputs, places, view_of(gates), out);
}

void spread(const Array& tokens, const Array& places, const Maybe& gates, const Array& out,
            Call& call) {
  call.perform(rows::spread, tokens, places, view_of(gates), out);
}

void gates_gradient(const Array& outputs, const Array& places, const Array& upstream,
                    const Array& out, Call& call) {
  call.perform(rows::gates_gradient, outputs, places, upstream, out);
}

}  // namespace

void bind_layers(nb::module_& module) {
  module.def("aggregate", aggregate);
  module.def("aggregate_backward", aggregate_backward);
  module.def("segment_softmax", segment_softmax);
  module.def("segment_softmax_backward", segment_softmax_backward);
  module.def("dispatch", dispatch);
  module.def("combine", combine);
  module.def("spread", spread);
  module.def("gates_gradient", gates_gradient);
}

}  // namespace hotloop::python

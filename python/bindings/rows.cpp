#include "bindings.hpp"
#include "hotloop/rows/route.hpp"
#include "rows/bag/backward.hpp"

namespace hotloop::python {
namespace {

Keywords& with_rules(Keywords&& keywords, rows::IdRules& rules) {
  return keywords.read("strict", rules.strict).read("padding_id", rules.padding);
}

constexpr std::initializer_list<const char*> paths = {"auto", "vector", "bulk"};

void gather(const Array& table, const Array& ids, const Array& out, const Named& given,
            Call& call) {
  rows::GatherOptions options;
  with_rules(Keywords(call, given), options.ids)
      .read("padding", options.padding, {"zero", "keep"})
      .read("path", options.path, paths)
      .finish();
  call.perform(rows::gather, table, ids, out, options);
  call.keep_if_pinned(table);
}

void scatter(const Array& table, const Array& ids, const Array& source, const Named& given,
             Call& call) {
  rows::ScatterOptions options;
  Keywords(call, given).read("unique", options.unique).read("path", options.path, paths).finish();
  call.perform(rows::scatter, table, ids, source, options);
  call.keep_if_pinned(table);
}

void scatter_add(const Array& table, const Array& ids, const Array& source, const Named& given,
                 Call& call) {
  rows::ScatterAddOptions options;
  with_rules(Keywords(call, given), options.ids)
      .read("alpha", options.alpha)
      .read("ordered", options.ordered)
      .read("weights", options.weights)
      .read("source_ids", options.source_ids, "index")
      .finish();
  call.perform(rows::scatter_add, table, ids, source, options);
  call.keep_if_pinned(table);
}

rows::BagOptions bag_options(Call& call, const Named& given) {
  rows::BagOptions options;
  with_rules(Keywords(call, given), options.ids)
      .read("mode", options.mode, {"sum", "mean", "max"})
      .read("weights", options.weights)
      .read("winners", options.winners)
      .read("last_offset_implied", options.last_offset_implied)
      .finish();
  return options;
}

void bag(const Array& table, const Array& ids, const Array& offsets, const Array& out,
         const Named& given, Call& call) {
  call.perform(rows::bag, table, ids, offsets, out, bag_options(call, given));
  call.keep_if_pinned(table);
}

void bag_backward(const Array& table, const Array& ids, const Array& offsets, const Array& upstream,
                  const Named& given, Call& call) {
  call.perform(rows::bag_backward, table, ids, offsets, upstream, bag_options(call, given));
}

void route(const Array& ids, const Array& starts, std::int64_t table_rows, const Arrays& out,
           const Named& given, Call& call) {
  rows::IdRules rules;
  with_rules(Keywords(call, given), rules).finish();
  const rows::Routes routes{out.at(0), out.at(1), out.at(2), out.at(3)};
  call.perform(rows::route, ids, starts, table_rows, routes, rules);
}

}  // namespace

void bind_rows(nb::module_& module) {
  module.def("gather", gather);
  module.def("scatter", scatter);
  module.def("scatter_add", scatter_add);
  module.def("bag", bag);
  module.def("bag_backward", bag_backward);
  module.def("route", route);
}

}  // namespace hotloop::python

#include "rows.hpp"

#include "hotloop/rows/route.hpp"
#include "rows/bag/backward.hpp"

namespace hotloop::python {

template <>
struct ArraysIn<rows::GatherOptions> {
  static void of(const auto&, auto) {}
};

template <>
struct ArraysIn<rows::ScatterAddOptions> {
  static void of(auto& options, auto visit) { visit(options.weights, options.source_ids); }
};

namespace {

constexpr std::initializer_list<const char*> paths = {"auto", "vector", "bulk"};

void gather(const Array& table, const Array& ids, const Array& out, const Named& given,
            Call& call) {
  rows::GatherOptions options;
  with_rules(Keywords(call, given), options.ids)
      .read("padding", options.padding, {"zero", "keep"})
      .read("path", options.path, paths)
      .finish();
  call.submit(rows::gather, table, ids, out, options);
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
  call.submit(rows::scatter_add, table, ids, source, options);
  call.keep_if_pinned(table);
}

rows::BagOptions bag_options(Call& call, const Named& given) {
  rows::BagOptions options;
  with_bags(Keywords(call, given), options).read("winners", options.winners).finish();
  return options;
}

void bag(const Array& table, const Array& ids, const Array& offsets, const Array& out,
         const Named& given, Call& call) {
  call.submit(rows::bag, table, ids, offsets, out, bag_options(call, given));
  call.keep_if_pinned(table);
}

void bag_backward(const Array& table, const Array& ids, const Array& offsets, const Array& upstream,
                  const Named& given, Call& call) {
  call.submit(rows::bag_backward, table, ids, offsets, upstream, bag_options(call, given));
}

void sparse_gradient(const Arrays& out, std::int64_t table_rows, const Array& ids,
                     const Maybe& offsets, const Array& upstream, const Named& given, Call& call) {
  call.perform(rows::sparse_gradient, out.at(0), out.at(1), table_rows, ids, view_of(offsets),
               upstream, bag_options(call, given));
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
  module.def("sparse_gradient", sparse_gradient);
  module.def("route", route);
  bind_tables(module);
  bind_layers(module);
}

}  // namespace hotloop::python

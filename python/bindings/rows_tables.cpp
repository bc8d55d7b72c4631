// The operations on many tables.
#include "hotloop/rows/tables.hpp"
#include "rows.hpp"

namespace hotloop::python {

template <>
struct ArraysIn<rows::TablesOptions> {
  static void of(auto& options, auto visit) { visit(options.bags); }
};

namespace {

using List = nb::typed<nb::list, Array>;
using Features = std::vector<std::int64_t>;

template <class Void>
std::vector<BasicView<Void>> views_of(const List& arrays) {
  std::vector<BasicView<Void>> views;
  views.reserve(arrays.size());
  for (const nb::handle array : arrays) views.emplace_back(nb::cast<const Array&>(array).view);
  return views;
}

void keep_if_pinned(const Call& call, const List& arrays) {
  for (const nb::handle array : arrays) call.keep_if_pinned(nb::cast<const Array&>(array));
}

rows::TablesOptions lookup_options(Call& call, const Features& features, const Named& given) {
  rows::TablesOptions options{features};
  with_bags(Keywords(call, given), options.bags).finish();
  return options;
}

void bag_tables(const List& tables, const Features& features, const Array& ids,
                const Array& offsets, const Array& out, const Named& given, Call& call) {
  call.perform(rows::bag_tables, views_of<const void>(tables), ids, offsets, out,
               lookup_options(call, features, given));
  keep_if_pinned(call, tables);
}

void weights_gradient(const List& tables, const Features& features, const Array& ids,
                      const Array& offsets, const Array& upstream, const Array& out,
                      const Named& given, Call& call) {
  call.submit(rows::weights_gradient, views_of<const void>(tables), ids, offsets, upstream, out,
              lookup_options(call, features, given));
  keep_if_pinned(call, tables);
}

void update_tables(const List& tables, const List& states, const Array& step,
                   const Features& features, const Array& ids, const Array& offsets,
                   const Array& upstream, const Named& given, Call& call) {
  rows::UpdateOptions options{.lookup = {features}};
  std::int64_t seed = 0;
  with_bags(Keywords(call, given), options.lookup.bags)
      .read("optimizer", options.optimizer, {"sgd", "adagrad", "rowwise_adagrad", "adam"})
      .read("lr", options.lr)
      .read("eps", options.eps)
      .read("beta1", options.beta1)
      .read("beta2", options.beta2)
      .read("grad_scale", options.grad_scale)
      .read("seed", seed)
      .finish();
  options.seed = seed;
  call.perform(rows::update_tables, views_of<void>(tables), views_of<void>(states), step, ids,
               offsets, upstream, options);
  keep_if_pinned(call, tables);
  keep_if_pinned(call, states);
}

void initialize_table(const Array& table, std::int64_t seed, std::int64_t number, Call& call) {
  call.perform(rows::initialize_table, table, seed, number);
}

}  // namespace

void bind_tables(nb::module_& module) {
  module.def("bag_tables", bag_tables);
  module.def("weights_gradient", weights_gradient);
  module.def("update_tables", update_tables);
  module.def("initialize_table", initialize_table);
}

}  // namespace hotloop::python

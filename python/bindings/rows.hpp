// What the files of the rows' bindings share.
#pragma once

#include "bindings.hpp"
#include "hotloop/rows.hpp"

namespace hotloop::python {

template <>
struct ArraysIn<rows::BagOptions> {
  static void of(auto& options, auto visit) { visit(options.weights, options.winners); }
};

inline Keywords& with_rules(Keywords&& keywords, rows::IdRules& rules) {
  return keywords.read("strict", rules.strict).read("padding_id", rules.padding);
}

inline Keywords& with_bags(Keywords&& keywords, rows::BagOptions& options) {
  return with_rules(std::move(keywords), options.ids)
      .read("mode", options.mode, {"sum", "mean", "max"})
      .read("weights", options.weights)
      .read("last_offset_implied", options.last_offset_implied);
}

void bind_tables(nb::module_& module);
void bind_layers(nb::module_& module);

}  // namespace hotloop::python

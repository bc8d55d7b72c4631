#include "hotloop/match.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include "bindings.hpp"

namespace hotloop::python {
namespace {

using Bound = std::variant<float, Array>;

match::Bound bound_of(const Bound& bound) {
  const auto* const each = std::get_if<Array>(&bound);
  return each != nullptr ? match::Bound(View(each->view)) : std::get<float>(bound);
}

std::optional<match::Bound> bound_of(const std::optional<Bound>& bound) {
  return bound ? std::optional(bound_of(*bound)) : std::nullopt;
}

using Comparison = std::tuple<int, match::Metric, match::Border, int, Maybe, Maybe>;

match::Comparison comparison_of(const Comparison& given) {
  const auto& [patch, metric, border, step, query_mask, key_mask] = given;
  return {patch, metric, border, step, view_of(query_mask), view_of(key_mask)};
}

void bind_searches(nb::module_& module) {
  nb::enum_<match::Metric>(module, "Metric")
      .value("cosine", match::Metric::cosine)
      .value("dot", match::Metric::dot)
      .value("mean_dot", match::Metric::mean_dot)
      .value("l2", match::Metric::l2);
  nb::enum_<match::Border>(module, "Border")
      .value("zero", match::Border::zero)
      .value("overlap", match::Border::overlap)
      .value("same_side", match::Border::same_side);
  module.def("nearest", [](const Array& query, const Array& key, const Array& field,
                           const Array& score, const Comparison& comparison, Call& call) {
    call.run([&](const Context& context) {
      match::nearest(query.view, key.view, {field.view, score.view}, comparison_of(comparison),
                     context);
    });
  });
  module.def("search_window", [](const Array& query, const Array& key, const Array& start,
                                 const Array& field, const Array& score, int radius_x, int radius_y,
                                 const Comparison& comparison, Call& call) {
    call.run([&](const Context& context) {
      match::search_window(query.view, key.view, start.view, {field.view, score.view}, radius_x,
                           radius_y, comparison_of(comparison), context);
    });
  });
  module.def("search_random",
             [](const Array& query, const Array& key, const Maybe& start, const Array& field,
                const Array& score, std::optional<int> radius, int iterations, std::uint64_t seed,
                const Comparison& comparison, Call& call) {
               call.run([&](const Context& context) {
                 match::search_random(query.view, key.view, {field.view, score.view},
                                      {view_of(start), radius, iterations, seed},
                                      comparison_of(comparison), context);
               });
             });
  module.def("scores", [](const Array& query, const Array& key, const Array& out, float fill,
                          const Comparison& comparison, Call& call) {
    call.run([&](const Context& context) {
      match::scores(query.view, key.view, out.view, fill, comparison_of(comparison), context);
    });
  });
}

void bind_fields(nb::module_& module) {
  module.def("warp", [](const Array& source, const Array& field, const Array& out, Call& call) {
    call.run(
        [&](const Context& context) { match::warp(source.view, field.view, out.view, context); });
  });
  module.def("vote",
             [](const Array& source, const Array& field, const Array& out, int patch, Call& call) {
               call.run([&](const Context& context) {
                 match::vote(source.view, field.view, out.view, patch, context);
               });
             });
  module.def("neighbours",
             [](const Array& source, const Array& field, const Array& out, int radius, Call& call) {
               call.run([&](const Context& context) {
                 match::neighbours(source.view, field.view, out.view, radius, context);
               });
             });
  module.def("coverage",
             [](const Array& field, const Array& out, int radius, const Maybe& mask, Call& call) {
               call.run([&](const Context& context) {
                 match::coverage(field.view, out.view, {radius, view_of(mask)}, context);
               });
             });
  module.def("upsample",
             [](const Array& field, const Array& out, std::optional<match::Size> key_size,
                std::optional<match::Size> new_key_size, Call& call) {
               call.run([&](const Context& context) {
                 match::upsample(field.view, out.view, {key_size, new_key_size}, context);
               });
             });
  module.def("smooth", [](const Array& field, const Array& guide, const Array& out, int patch,
                          const Maybe& mask, int iterations, Call& call) {
    call.run([&](const Context& context) {
      match::smooth(field.view, guide.view, out.view, {patch, view_of(mask), iterations}, context);
    });
  });
  module.def("blend", [](const Array& a, const Array& b, const Array& mask, float alpha,
                         const Array& out, Call& call) {
    call.run([&](const Context& context) {
      match::blend(a.view, b.view, mask.view, alpha, out.view, context);
    });
  });
}

void bind_histograms(nb::module_& module) {
  module.def("histogram", [](const Array& x, const Array& counts, const std::optional<Bound>& lo,
                             const std::optional<Bound>& hi, const Maybe& mask, Call& call) {
    call.run([&](const Context& context) {
      match::histogram(x.view, counts.view, {bound_of(lo), bound_of(hi), view_of(mask)}, context);
    });
  });
  module.def("remap", [](const Array& x, const Array& counts, const Bound& lo, const Bound& hi,
                         const Array& out, const Maybe& mask, Call& call) {
    call.run([&](const Context& context) {
      match::remap(x.view, counts.view, bound_of(lo), bound_of(hi), out.view, {view_of(mask)},
                   context);
    });
  });
  module.def("match_histograms",
             [](const Array& source, const Array& reference, const Array& out,
                const Maybe& source_mask, const Maybe& reference_mask, Call& call) {
               call.run([&](const Context& context) {
                 match::match_histograms(source.view, reference.view, out.view,
                                         {view_of(source_mask), view_of(reference_mask)}, context);
               });
             });
}

}  // namespace

void bind_match(nb::module_& module) {
  bind_searches(module);
  bind_fields(module);
  bind_histograms(module);
}

}  // namespace hotloop::python

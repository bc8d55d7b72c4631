#include "hotloop/match.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/variant.h>

#include "bindings.hpp"

namespace hotloop::python {

template <>
struct ArraysIn<match::Index> {
  static void of(const auto&, auto) {}
};

template <>
struct ArraysIn<match::RankingOptions> {
  static void of(const auto&, auto) {}
};

template <>
struct ArraysIn<match::SearchOptions> {
  static void of(auto& options, auto visit) { visit(options.allowed); }
};

template <>
struct ArraysIn<match::Comparison> {
  static void of(auto& options, auto visit) { visit(options.query_mask, options.key_mask); }
};

template <>
struct ArraysIn<match::Matches> {
  static void of(auto& out, auto visit) { visit(out.field, out.score); }
};

template <>
struct ArraysIn<match::Neighbours> {
  static void of(auto& out, auto visit) { visit(out.scores, out.ids); }
};

namespace {

using Bound = std::variant<double, Array>;

match::Bound bound_of(const Bound& bound) {
  const auto* const each = std::get_if<Array>(&bound);
  return each != nullptr ? match::Bound(View(each->view)) : std::get<double>(bound);
}

match::Comparison comparison_of(Call& call, const Named& given) {
  match::Comparison options;
  Keywords(call, given)
      .read("patch", options.patch)
      .read("metric", options.metric, {"cosine", "dot", "mean_dot", "l2"})
      .read("border", options.border, {"zero", "overlap", "same_side"})
      .read("step", options.step)
      .read("query_mask", options.query_mask, "bool")
      .read("key_mask", options.key_mask, "bool")
      .finish();
  return options;
}

match::Matches matches_of(const Arrays& out) { return {out.at(0), out.at(1)}; }

void bind_searches(nb::module_& module) {
  module.def("k_nearest", [](const Array& query, const Array& key, const Arrays& out,
                             const Named& given, const Named& comparison, Call& call) {
    match::RankingOptions options;
    Keywords(call, given)
        .read("exclude_radius", options.exclude_radius)
        .read("mutual", options.mutual)
        .finish();
    call.submit(match::k_nearest, query, key, matches_of(out), options,
                comparison_of(call, comparison));
  });
  module.def("search_window",
             [](const Array& query, const Array& key, const Array& start, const Arrays& out,
                int radius_x, int radius_y, const Named& comparison, Call& call) {
               call.perform(match::search_window, query, key, start, matches_of(out), radius_x,
                            radius_y, comparison_of(call, comparison));
             });
  module.def("search_random", [](const Array& query, const Array& key, const Arrays& out,
                                 const Named& given, const Named& comparison, Call& call) {
    match::RandomOptions options;
    Keywords(call, given)
        .read("field", options.field, "int32")
        .read("radius", options.radius)
        .read("iterations", options.iterations)
        .read("seed", options.seed)
        .finish();
    call.perform(match::search_random, query, key, matches_of(out), options,
                 comparison_of(call, comparison));
  });
  module.def("scores", [](const Array& query, const Array& key, const Array& out, float fill,
                          const Named& comparison, Call& call) {
    call.perform(match::scores, query, key, out, fill, comparison_of(call, comparison));
  });
}

void bind_index(nb::module_& module) {
  nb::class_<match::Index>(module, "Index")
      .def("search",
           [](const match::Index& index, const Array& queries, const Arrays& out,
              const Named& given, Call& call) {
             match::SearchOptions options;
             Keywords(call, given).read("allowed", options.allowed, "bool").finish();
             call.submit(&match::Index::search, index, queries,
                         match::Neighbours{out.at(0), out.at(1)}, options);
           })
      .def("copy_vectors", [](const match::Index& index, const Array& out, Call& call) {
        call.perform(&match::Index::copy_vectors, index, out);
      });
  module.def("make_index", [](const Array& vectors, const Named& given, Call& call) {
    match::Metric metric = match::Metric::l2;
    Keywords(call, given).read("metric", metric, {"cosine", "dot", "mean_dot", "l2"}).finish();
    return call.run([&](const Context& context) { return match::Index(vectors, metric, context); });
  });
}

void bind_fields(nb::module_& module) {
  module.def("warp", [](const Array& source, const Array& field, const Array& out, Call& call) {
    call.perform(match::warp, source, field, out);
  });
  module.def("vote", [](const Array& source, const Array& field, const Array& out, int patch,
                        Call& call) { call.perform(match::vote, source, field, out, patch); });
  module.def("neighbours",
             [](const Array& source, const Array& field, const Array& out, int radius, Call& call) {
               call.perform(match::neighbours, source, field, out, radius);
             });
  module.def("coverage", [](const Array& field, const Array& out, const Named& given, Call& call) {
    match::CoverageOptions options;
    Keywords(call, given)
        .read("radius", options.radius)
        .read("mask", options.mask, "bool")
        .finish();
    call.perform(match::coverage, field, out, options);
  });
  module.def("upsample", [](const Array& field, const Array& out, const Named& given, Call& call) {
    match::UpsampleOptions options;
    Keywords(call, given)
        .read("key_size", options.key_size)
        .read("new_key_size", options.new_key_size)
        .finish();
    call.perform(match::upsample, field, out, options);
  });
  module.def("smooth", [](const Array& field, const Array& guide, const Array& out,
                          const Named& given, Call& call) {
    match::SmoothOptions options;
    Keywords(call, given)
        .read("patch", options.patch)
        .read("mask", options.mask, "bool")
        .read("iterations", options.iterations)
        .finish();
    call.perform(match::smooth, field, guide, out, options);
  });
  module.def("blend",
             [](const Array& a, const Array& b, const Array& mask, float alpha, const Array& out,
                Call& call) { call.perform(match::blend, a, b, mask, alpha, out); });
}

void bind_histograms(nb::module_& module) {
  module.def("histogram", [](const Array& x, const Array& counts, const Named& given, Call& call) {
    match::HistogramOptions options;
    const auto into = [](std::optional<match::Bound>& bound) {
      return [&bound](nb::handle value) {
        if (!value.is_none()) bound = bound_of(nb::cast<Bound>(value));
      };
    };
    Keywords(call, given)
        .with("lo", into(options.lo))
        .with("hi", into(options.hi))
        .read("mask", options.mask, "bool")
        .finish();
    call.perform(match::histogram, x, counts, options);
  });
  module.def("remap", [](const Array& x, const Array& counts, const Bound& lo, const Bound& hi,
                         const Array& out, const Named& given, Call& call) {
    match::RemapOptions options;
    Keywords(call, given).read("mask", options.mask, "bool").finish();
    call.perform(match::remap, x, counts, bound_of(lo), bound_of(hi), out, options);
  });
  module.def("match_histograms", [](const Array& source, const Array& reference, const Array& out,
                                    const Named& given, Call& call) {
    match::MatchHistogramsOptions options;
    Keywords(call, given)
        .read("source_mask", options.source_mask, "bool")
        .read("reference_mask", options.reference_mask, "bool")
        .finish();
    call.perform(match::match_histograms, source, reference, out, options);
  });
}

}  // namespace

void bind_match(nb::module_& module) {
  bind_searches(module);
  bind_index(module);
  bind_fields(module);
  bind_histograms(module);
}

}  // namespace hotloop::python

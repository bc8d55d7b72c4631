// The kernels under hotloop.torch's linear losses.
#include "hotloop/loss/head.hpp"

#include "hotloop/loss/divergence.hpp"
#include "loss.hpp"

namespace hotloop::python {
namespace {

// `sums` has the type of the class weights.
loss::HeadOptions head_options(Call& call, const Named& given, bool entropy, const Array& sums) {
  return {loss_options(call, given, sums.view.dtype), entropy};
}

loss::DivergenceOptions divergence_options(Call& call, const Named& given) {
  loss::DivergenceOptions options;
  Keywords(call, given)
      .read("beta", options.beta)
      .read("temperature", options.temperature)
      .read("student_logit_scale", options.student.logit_scale)
      .read("student_softcap", options.student.softcap)
      .read("teacher_logit_scale", options.teacher.logit_scale)
      .read("teacher_softcap", options.teacher.softcap)
      .read("mask", options.mask, "bool")
      .finish();
  return options;
}

std::optional<MutableView> written(const Maybe& array) {
  return array ? std::optional(array->view) : std::nullopt;
}

void bind_tokens(nb::module_& module) {
  module.attr("sums_width") = loss::sums_width;
  module.attr("slopes_width") = loss::slopes_width;
  module.def("summarize_tile", [](const Array& logits, const Array& targets, const Named& tile,
                                  const Array& sums, const Named& given, bool entropy, Call& call) {
    call.perform(loss::summarize_tile, logits, targets, shard_of(call, tile), sums,
                 head_options(call, given, entropy, sums));
  });
  module.def("conclude_tokens",
             [](const Array& parts, const Array& targets, std::int64_t classes, const Array& value,
                const Maybe& entropies, const Maybe& is_top, const Array& merged,
                const Named& given, bool entropy, Call& call) {
               const loss::TokenLosses out{value, written(entropies), written(is_top)};
               call.perform(loss::conclude_tokens, parts, targets, classes, out, merged,
                            head_options(call, given, entropy, merged));
             });
  module.def(
      "token_slopes", [](const Array& merged, const Array& targets, std::int64_t classes,
                         const Array& for_loss, const Maybe& for_entropy, const Maybe& reference,
                         const Array& slopes, const Named& given, bool entropy, Call& call) {
        const loss::TokenUpstream upstream{for_loss, view_of(for_entropy), view_of(reference)};
        call.perform(loss::token_slopes, merged, targets, classes, upstream, slopes,
                     head_options(call, given, entropy, merged));
      });
  module.def("tile_gradient",
             [](const Array& logits, const Array& targets, const Named& tile, const Array& slopes,
                std::string_view dtype, const Named& given, bool entropy, Call& call) {
               call.perform(loss::tile_gradient, logits, targets, shard_of(call, tile), slopes,
                            dtype_named(dtype), head_options(call, given, entropy, slopes));
             });
}

void bind_products(nb::module_& module) {
  module.def("has_fused_product", [](const Array& hidden, const Array& weight) {
    return loss::has_fused_product(hidden, weight);
  });
  module.def("summarize_product", [](const Array& hidden, const Array& weight, const Maybe& bias,
                                     bool rounds, const Array& targets, const Named& tile,
                                     const Array& sums, const Arrays& kept, const Named& given,
                                     bool entropy, Call& call) {
    std::optional<loss::KeptTile> keep;
    if (!kept.empty()) keep = loss::KeptTile{kept.at(0), kept.at(1)};
    call.perform(loss::summarize_product, loss::Layer{hidden, weight, view_of(bias), rounds},
                 targets, shard_of(call, tile), sums, keep,
                 head_options(call, given, entropy, sums));
  });
  module.def("product_gradient", [](const Array& hidden, const Array& weight, const Maybe& bias,
                                    bool rounds, const Array& targets, const Named& tile,
                                    const Array& slopes, const Array& out, bool is_kept,
                                    const Named& given, bool entropy, Call& call) {
    call.perform(loss::product_gradient, loss::Layer{hidden, weight, view_of(bias), rounds},
                 targets, shard_of(call, tile), slopes, out, is_kept,
                 head_options(call, given, entropy, slopes));
  });
}

void bind_divergence(nb::module_& module) {
  module.attr("divergence_width") = loss::divergence_width;
  module.def("divergence_rounds", loss::divergence_rounds);
  module.def("summarize_divergence", [](const Array& student, const Array& teacher, int round,
                                        const Array& sums, const Named& given, Call& call) {
    call.perform(loss::summarize_divergence, student, teacher, round, sums,
                 divergence_options(call, given));
  });
  module.def("divergence_gradient", [](const Array& student, const Array& teacher,
                                       const Array& sums, const Array& scale,
                                       std::string_view dtype, const Named& given, Call& call) {
    call.perform(loss::divergence_gradient, student, teacher, sums, loss::Number(scale.view),
                 dtype_named(dtype), divergence_options(call, given));
  });
}

}  // namespace

void bind_head(nb::module_& module) {
  bind_tokens(module);
  bind_products(module);
  bind_divergence(module);
}

}  // namespace hotloop::python

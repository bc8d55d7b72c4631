#include "loss.hpp"

#include "core/convert.hpp"

namespace hotloop::python {

template <>
struct ArraysIn<loss::CrossEntropyOptions> {
  static void of(auto& options, auto visit) {
    visit(options.weight, options.token_weight, options.denominator, options.scale);
  }
};

loss::CrossEntropyOptions loss_options(Call& call, const Named& given, DType logits) {
  const char* const real = logits == DType::float64 ? "float64" : "float32";
  loss::CrossEntropyOptions options;
  Keywords(call, given)
      .read("reduction", options.reduction, {"mean", "sum", "none"})
      .read("ignore_index", options.ignore_index)
      .read("label_smoothing", options.label_smoothing)
      .read("weight", options.weight, real)
      .read("logit_scale", options.logit_scale)
      .read("softcap", options.softcap)
      .read("z_loss", options.z_loss)
      .read("token_weight", options.token_weight, real)
      .with("denominator",
            [&](nb::handle value) {
              if (!value.is_none()) options.denominator = number_of(call, "denominator", value);
            })
      .finish();
  return options;
}

loss::Shard shard_of(Call& call, const Named& given) {
  loss::Shard shard{};
  Keywords(call, given)
      .read("first_class", shard.first_class)
      .read("classes", shard.classes)
      .finish();
  return shard;
}

namespace {

// Probabilities are converted only if they are too wide for the logits' sums, or too narrow.
View targets_for(Call& call, const Array& logits, nb::handle targets) {
  static const nb::handle name = nb::str("targets").release();
  const View given = call.hold(call.read_as(name, targets, "index"));
  const bool wide = logits.view.dtype == DType::float64;
  if (!is_real(given.dtype) || given.rank() != logits.view.rank() ||
      wide == (given.dtype == DType::float64))
    return given;
  return call.hold(call.read_as(name, targets, wide ? "float64" : "float32"));
}

// The gradient's own options come apart, since the others are the user's keywords.
loss::CrossEntropyOptions gradient_options(Call& call, const Named& given,
                                           const Named& for_gradient, const Array& logits) {
  loss::CrossEntropyOptions options = loss_options(call, given, logits.view.dtype);
  Keywords(call, for_gradient)
      .read("scale", options.scale)
      .read("written_for_unit_scale", options.written_for_unit_scale)
      .read("disposable", options.disposable)
      .finish();
  return options;
}

// The balance loss takes the first part of these.
loss::RouterOptions router_options(Call& call, const Named& given) {
  loss::RouterOptions options;
  Keywords(call, given)
      .read("alpha", options.balance.alpha)
      .read("convention", options.balance.convention, {"switch", "megatron"})
      .read("mask", options.balance.mask, "bool")
      .read("sequences", options.balance.sequences)
      .read("scores", options.scores, {"softmax", "sigmoid", "raw_sigmoid"})
      .read("normalize", options.normalize)
      .read("z_loss", options.z_loss)
      .read("expert_bias", options.expert_bias)
      .read("groups", options.groups)
      .read("top_groups", options.top_groups)
      .read("scaling_factor", options.scaling_factor)
      .finish();
  return options;
}

loss::Balance balance_of(const Arrays& out) { return {out.at(0), out.at(1), out.at(2), out.at(3)}; }

void bind_cross_entropy(nb::module_& module) {
  module.def(
      "cross_entropy",
      [](const Array& logits, nb::handle targets, const Array& value, const Named& given,
         Call& call) {
        call.submit(loss::cross_entropy, logits, targets_for(call, logits, targets), value,
                    loss_options(call, given, logits.view.dtype));
      },
      nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
  module.def(
      "cross_entropy_with_grad",
      [](const Array& logits, nb::handle targets, const Array& value, const Array& out,
         const Named& given, const Named& for_gradient, Call& call) {
        call.submit(loss::cross_entropy_with_grad, logits, targets_for(call, logits, targets),
                    value, out, gradient_options(call, given, for_gradient, logits));
      },
      nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
  module.def("mean_divisor", [](const Array& targets, std::int64_t classes, const Array& out,
                                const Named& given, Call& call) {
    const DType widest = targets.gpu() < 0 ? DType::float64 : DType::float32;
    call.perform(loss::mean_divisor, targets, classes, out, loss_options(call, given, widest));
  });
  module.def("token_stats", [](const Array& logits, const Array& targets, const Arrays& out,
                               std::int64_t ignore_index, Call& call) {
    const loss::TokenStats stats{out.at(0), out.at(1), out.at(2), out.at(3)};
    call.perform(loss::token_stats, logits, targets, stats, ignore_index);
  });
  module.def("log_softmax_nll",
             [](const Array& logits, const Array& targets, const Array& value, const Array& out,
                Call& call) { call.perform(loss::log_softmax_nll, logits, targets, value, out); });
  module.def(
      "nll_backward",
      [](const Array& log_probs, const Array& targets, const Array& out, nb::handle scale,
         Call& call) {
        call.perform(loss::nll_backward, log_probs, targets, out, number_of(call, "scale", scale));
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
}

void bind_router(nb::module_& module) {
  module.def("load_balance", [](const Array& probs, const Array& experts, const Arrays& out,
                                const Named& given, Call& call) {
    call.perform(loss::load_balance, probs, experts, balance_of(out),
                 router_options(call, given).balance);
  });
  module.def("load_balance_backward", [](const Array& slope, const Array& out, const Array& scale,
                                         const Named& given, Call& call) {
    call.perform(loss::load_balance_backward, slope, out, scale.view,
                 router_options(call, given).balance);
  });
  module.def("router_loss",
             [](const Array& logits, const Arrays& out, const Named& given, Call& call) {
               const loss::Routing routing{out.at(4), out.at(5), balance_of(out), out.at(6)};
               call.perform(loss::router_loss, logits, routing, router_options(call, given));
             });
  module.def("router_loss_backward", [](const Array& logits, const Arrays& kept,
                                        const Maybe& for_loss, const Maybe& for_gates,
                                        const Array& out, const Named& given, Call& call) {
    const loss::RouterUpstream upstream{kept.at(0), kept.at(1), kept.at(2),
                                        for_loss ? loss::Number(for_loss->view) : 0.0,
                                        view_of(for_gates)};
    call.perform(loss::router_loss_backward, logits, upstream, out, router_options(call, given));
  });
}

void bind_shards(nb::module_& module) {
  module.def("summary_length", [](std::int64_t targets, bool wide) {
    return loss::summary_length(targets, wide ? DType::float64 : DType::float32);
  });
  module.def("summarize_shard", [](const Array& logits, const Array& targets, const Named& shard,
                                   const Array& summary, const Named& given, Call& call) {
    call.perform(loss::summarize_shard, logits, targets, shard_of(call, shard), summary,
                 loss_options(call, given, logits.view.dtype));
  });
  module.def("merge_summaries",
             [](const Array& summaries, const Array& targets, std::int64_t classes,
                const Arrays& out, const Named& given, Call& call) {
               call.perform(loss::merge_summaries, summaries, targets, classes, out.at(0),
                            out.at(1), loss_options(call, given, out.at(0).view.dtype));
             });
  module.def("shard_gradient",
             [](const Array& logits, const Array& targets, const Named& shard, const Array& merged,
                const Array& out, const Named& given, const Named& for_gradient, Call& call) {
               call.perform(loss::shard_gradient, logits, targets, shard_of(call, shard), merged,
                            out, gradient_options(call, given, for_gradient, logits));
             });
  module.def("tally_experts", [](const Array& probs, const Array& experts, const Array& tallies,
                                 const Named& given, Call& call) {
    call.perform(loss::tally_experts, probs, experts, tallies, router_options(call, given).balance);
  });
  module.def("balance_of_tallies", [](const Array& tallies, std::int64_t k, const Arrays& out,
                                      const Named& given, Call& call) {
    call.perform(loss::balance_of_tallies, tallies, k, balance_of(out),
                 router_options(call, given).balance);
  });
}

}  // namespace

void bind_loss(nb::module_& module) {
  bind_cross_entropy(module);
  bind_router(module);
  bind_shards(module);
}

}  // namespace hotloop::python

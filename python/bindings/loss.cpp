#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "hotloop/loss/shards.hpp"

namespace hotloop::python {
namespace {

using Number = std::variant<double, Array>;
using LossOptions = std::tuple<loss::Reduction, std::int64_t, double, Maybe, std::optional<double>,
                               double, Maybe, std::optional<Number>>;
using BalanceOptions = std::tuple<double, loss::Convention, Maybe, Maybe>;
using RouterOptions = std::tuple<BalanceOptions, loss::Scores, bool, double>;

loss::Number number_of(const Number& number) {
  const Array* array = std::get_if<Array>(&number);
  return array != nullptr ? loss::Number(array->view) : loss::Number(std::get<double>(number));
}

loss::CrossEntropyOptions options_of(const LossOptions& given) {
  const auto& [reduction, ignore_index, smoothing, weight, softcap, z_loss, token_weight,
               denominator] = given;
  loss::CrossEntropyOptions options{
      reduction, ignore_index, smoothing, view_of(weight), softcap, z_loss, view_of(token_weight)};
  if (denominator) options.denominator = number_of(*denominator);
  return options;
}

loss::BalanceOptions options_of(const BalanceOptions& given) {
  const auto& [alpha, convention, mask, sequences] = given;
  return {alpha, convention, view_of(mask), view_of(sequences)};
}

loss::RouterOptions options_of(const RouterOptions& given) {
  const auto& [balance, scores, normalize, z_loss] = given;
  return {options_of(balance), scores, normalize, z_loss};
}

loss::Balance balance_of(const Arrays& out) {
  return {out.at(0).view, out.at(1).view, out.at(2).view, out.at(3).view};
}

void bind_cross_entropy(nb::module_& module) {
  nb::enum_<loss::Reduction>(module, "Reduction")
      .value("mean", loss::Reduction::mean)
      .value("sum", loss::Reduction::sum)
      .value("none", loss::Reduction::none);

  module.def("cross_entropy", [](const Array& logits, const Array& targets, const Array& value,
                                 const LossOptions& given, Call& call) {
    call.run([&](const Context& context) {
      loss::cross_entropy(logits.view, targets.view, value.view, options_of(given), context);
    });
  });
  module.def(
      "cross_entropy_with_grad",
      [](const Array& logits, const Array& targets, const Array& value, const Array& out,
         const LossOptions& given, const Number& scale, bool written, bool disposable, Call& call) {
        loss::CrossEntropyOptions options = options_of(given);
        options.scale = number_of(scale);
        options.written_for_unit_scale = written;
        options.disposable = disposable;
        call.run([&](const Context& context) {
          loss::cross_entropy_with_grad(logits.view, targets.view, value.view, out.view, options,
                                        context);
        });
      });
  module.def("mean_divisor", [](const Array& targets, std::int64_t classes, const Array& out,
                                std::int64_t ignore_index, const Maybe& weight, Call& call) {
    call.run([&](const Context& context) {
      loss::mean_divisor(targets.view, classes, out.view,
                         {.ignore_index = ignore_index, .weight = view_of(weight)}, context);
    });
  });
  module.def("token_stats", [](const Array& logits, const Array& targets, const Arrays& out,
                               std::int64_t ignore_index, Call& call) {
    call.run([&](const Context& context) {
      loss::token_stats(logits.view, targets.view,
                        {out.at(0).view, out.at(1).view, out.at(2).view, out.at(3).view},
                        ignore_index, context);
    });
  });
  module.def("log_softmax_nll", [](const Array& logits, const Array& targets, const Array& value,
                                   const Array& out, Call& call) {
    call.run([&](const Context& context) {
      loss::log_softmax_nll(logits.view, targets.view, value.view, out.view, context);
    });
  });
  module.def("nll_backward", [](const Array& log_probs, const Array& targets, const Array& out,
                                const Number& scale, Call& call) {
    call.run([&](const Context& context) {
      loss::nll_backward(log_probs.view, targets.view, out.view, number_of(scale), context);
    });
  });
}

void bind_router(nb::module_& module) {
  nb::enum_<loss::Convention>(module, "Convention")
      .value("switch", loss::Convention::switch_transformer)
      .value("megatron", loss::Convention::megatron);
  nb::enum_<loss::Scores>(module, "Scores")
      .value("softmax", loss::Scores::softmax)
      .value("sigmoid", loss::Scores::sigmoid);

  module.def("load_balance", [](const Array& probs, const Array& experts, const Arrays& out,
                                const BalanceOptions& given, Call& call) {
    call.run([&](const Context& context) {
      loss::load_balance(probs.view, experts.view, balance_of(out), options_of(given), context);
    });
  });
  module.def("load_balance_backward", [](const Array& slope, const Array& out, const Number& scale,
                                         const BalanceOptions& given, Call& call) {
    call.run([&](const Context& context) {
      loss::load_balance_backward(slope.view, out.view, number_of(scale), options_of(given),
                                  context);
    });
  });
  module.def("router_loss",
             [](const Array& logits, const Arrays& out, const RouterOptions& given, Call& call) {
               call.run([&](const Context& context) {
                 loss::router_loss(
                     logits.view, {out.at(4).view, out.at(5).view, balance_of(out), out.at(6).view},
                     options_of(given), context);
               });
             });
  module.def("router_loss_backward", [](const Array& logits, const Arrays& kept,
                                        const Number& for_loss, const Maybe& for_gates,
                                        const Array& out, const RouterOptions& given, Call& call) {
    const loss::RouterUpstream upstream{kept.at(0).view, kept.at(1).view, kept.at(2).view,
                                        number_of(for_loss), view_of(for_gates)};
    call.run([&](const Context& context) {
      loss::router_loss_backward(logits.view, upstream, out.view, options_of(given), context);
    });
  });
}

void bind_shards(nb::module_& module) {
  using Shard = std::tuple<std::int64_t, std::int64_t>;
  module.def("summary_length", [](std::int64_t targets, bool wide) {
    return loss::summary_length(targets, wide ? DType::float64 : DType::float32);
  });
  module.def("summarize_shard", [](const Array& logits, const Array& targets, const Shard& shard,
                                   const Array& summary, const LossOptions& given, Call& call) {
    call.run([&](const Context& context) {
      loss::summarize_shard(logits.view, targets.view, std::make_from_tuple<loss::Shard>(shard),
                            summary.view, options_of(given), context);
    });
  });
  module.def("merge_summaries",
             [](const Array& summaries, const Array& targets, std::int64_t classes,
                const Array& value, const Array& merged, const LossOptions& given, Call& call) {
               call.run([&](const Context& context) {
                 loss::merge_summaries(summaries.view, targets.view, classes, value.view,
                                       merged.view, options_of(given), context);
               });
             });
  module.def("shard_gradient", [](const Array& logits, const Array& targets, const Shard& shard,
                                  const Array& merged, const Array& out, const LossOptions& given,
                                  const Number& scale, bool disposable, Call& call) {
    loss::CrossEntropyOptions options = options_of(given);
    options.scale = number_of(scale);
    options.disposable = disposable;
    call.run([&](const Context& context) {
      loss::shard_gradient(logits.view, targets.view, std::make_from_tuple<loss::Shard>(shard),
                           merged.view, out.view, options, context);
    });
  });
  module.def("tally_experts", [](const Array& probs, const Array& experts, const Array& tallies,
                                 const BalanceOptions& given, Call& call) {
    call.run([&](const Context& context) {
      loss::tally_experts(probs.view, experts.view, tallies.view, options_of(given), context);
    });
  });
  module.def("balance_of_tallies", [](const Array& tallies, std::int64_t k, const Arrays& out,
                                      const BalanceOptions& given, Call& call) {
    call.run([&](const Context& context) {
      loss::balance_of_tallies(tallies.view, k, balance_of(out), options_of(given), context);
    });
  });
}

}  // namespace

void bind_loss(nb::module_& module) {
  bind_cross_entropy(module);
  bind_router(module);
  bind_shards(module);
}

}  // namespace hotloop::python

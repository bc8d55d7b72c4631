#include "loss/router/router.hpp"

#include "core/call.hpp"

namespace hotloop::loss {
namespace {

constexpr FaultSite router_site{"loss.router_loss", nullptr, nullptr, throw_bad_offset};
constexpr FaultSite router_backward_site{"loss.router_loss_backward", nullptr, nullptr,
                                         throw_bad_offset};

Router check_router_options(Call& call, const View& logits, const Tokens& tokens,
                            const RouterOptions& options) {
  if (!is_finite(options.z_loss)) call.fail("z_loss must be finite, got ", options.z_loss);
  if (!is_finite(options.scaling_factor))
    call.fail("scaling_factor must be finite, got ", options.scaling_factor);
  const int64_t groups = options.groups;
  const int64_t top_groups = options.top_groups.value_or(groups);
  if (groups < 1 || groups > max_of<int64_t>(tokens.experts, 1) || tokens.experts % groups != 0)
    call.fail("groups must divide the ", tokens.experts, " experts, got ", groups);
  if (top_groups < 1 || top_groups > groups)
    call.fail("top_groups must be from 1 to the ", groups, " groups, got ", top_groups);
  if (options.expert_bias) {
    call.reads("expert_bias", *options.expert_bias)
        .dtype({real_of(logits.dtype)})
        .shape({tokens.experts})
        .contiguous_rows();
  }
  return {.tokens = tokens,
          .dtype = logits.dtype,
          .logits = SpacedSource(logits),
          .k = 0,
          .scores = options.scores,
          .normalize = options.normalize,
          .z_loss = options.z_loss,
          .expert_bias = options.expert_bias ? options.expert_bias->data : nullptr,
          .groups = static_cast<int>(groups),
          .top_groups = static_cast<int>(top_groups),
          .scaling_factor = options.scaling_factor};
}

// `experts` has been added to the call.
Router check_router(Call& call, const View& logits, const Tokens& tokens, const Argument& experts,
                    const RouterOptions& options) {
  experts.dtype({DType::int64}).rank(2, "[tokens, k]");
  const int64_t k = experts.view.shape[1];
  experts.shape({tokens.count, k}).dense();
  if (k < 1 || k > tokens.experts)
    call.fail("k must be from 1 to the ", tokens.experts, " experts, got ", k);
  Router router = check_router_options(call, logits, tokens, options);
  if (const int64_t open = tokens.experts / router.groups * router.top_groups; k > open)
    call.fail("k must be at most the ", open, " experts in top_groups, got ", k);
  router.k = k;
  return router;
}

}  // namespace

void router_loss(const View& logits, const Routing& result, const RouterOptions& options,
                 const Context& context) {
  Call call(router_site.operation);
  const Tokens tokens =
      check_tokens(call, call.reads("logits", logits), options.balance, router_site);
  const Router router =
      check_router(call, logits, tokens, call.writes("experts", result.experts), options);
  call.writes("gates", result.gates).dtype({logits.dtype}).shape(result.experts.shape).dense();
  call.writes("counted", result.counted).dtype({DType::int64}).shape({});
  const DType real = real_of(logits.dtype);
  LoadBalance balance =
      check_balance(call, tokens, real, router.k, result.balance, options.balance, true);
  balance.choices = Indices(result.experts);
  balance.probs = {nullptr, tokens.experts * size_of(real)};
  balance.z_loss = options.z_loss;
  balance.counted = static_cast<int64_t*>(result.counted.data);
  call.run(context,
           Route{router, static_cast<int64_t*>(result.experts.data), result.gates.data, balance});
}

std::size_t router_loss_workspace(const View& logits, const RouterOptions& options) {
  Call call(router_site.operation);
  const Tokens tokens =
      check_tokens(call, call.reads("logits", logits), options.balance, router_site);
  return call.workspace_bytes(Route{check_router_options(call, logits, tokens, options), nullptr,
                                    nullptr, plain_job(tokens, real_of(logits.dtype))});
}

void router_loss_backward(const View& logits, const RouterUpstream& upstream,
                          const MutableView& out, const RouterOptions& options,
                          const Context& context) {
  Call call(router_backward_site.operation);
  const Tokens tokens =
      check_tokens(call, call.reads("logits", logits), options.balance, router_backward_site);
  const Router router =
      check_router(call, logits, tokens, call.reads("experts", upstream.experts), options);
  call.reads("slope", upstream.slope)
      .dtype({real_of(logits.dtype)})
      .shape(expert_shape(tokens))
      .dense();
  call.reads("counted", upstream.counted).dtype({DType::int64}).shape({});
  if (upstream.gates)
    call.reads("the gates' gradient", *upstream.gates)
        .dtype({logits.dtype})
        .shape(upstream.experts.shape)
        .dense();
  const Operand for_loss = check_number(call, "the loss's gradient", upstream.loss);
  call.writes("out", out).dtype({logits.dtype}).shape(logits.shape).contiguous_rows();
  call.run(
      context,
      RouteBackward{router, static_cast<const int64_t*>(upstream.experts.data), upstream.slope.data,
                    static_cast<const int64_t*>(upstream.counted.data), for_loss,
                    upstream.gates ? upstream.gates->data : nullptr, SpacedSink(out)});
}

}  // namespace hotloop::loss

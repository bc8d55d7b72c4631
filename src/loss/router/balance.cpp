#include "loss/router/balance.hpp"

#include "core/call.hpp"
#include "hotloop/loss/shards.hpp"

namespace hotloop::loss {
namespace {

[[noreturn]] void throw_missing_tally(const FaultSite& site, int64_t expert, int64_t) {
  throw ValueError(text(site.operation, ": tallies[2, ", expert, "] is not finite: a rank failed"));
}

constexpr FaultSite tallies_site{"loss.balance_of_tallies", nullptr, nullptr, throw_missing_tally};
constexpr FaultSite balance_site{"loss.load_balance", nullptr, nullptr, throw_bad_offset};
constexpr FaultSite balance_backward_site{"loss.load_balance_backward", nullptr, nullptr,
                                          throw_bad_offset};

Indices no_indices(const Dims& shape) {
  return Indices(View(static_cast<const int64_t*>(nullptr), shape));
}

Indices check_choices(Call& call, const Tokens& tokens, const View& experts) {
  const Argument& listed = call.reads("experts", experts).indices().rank(2, "[tokens, k]");
  listed.shape({tokens.count, experts.shape[1]});
  return Indices(experts);
}

void refuse_sequences(const Call& call, const BalanceOptions& options) {
  if (options.sequences) call.fail("sequences cannot be summed over ranks");
}

}  // namespace

[[noreturn]] void throw_bad_offset(const FaultSite& site, int64_t position, int64_t value) {
  throw ValueError(text(site.operation, ": sequences[", position, "] is ", value,
                        ", but they must rise from 0 to the number of tokens"));
}

Tokens check_tokens(Call& call, const Argument& rows, const BalanceOptions& options,
                    const FaultSite& site) {
  check_logit_type(call, rows.name, rows.view);
  const Dims& shape = rows.rank(2, "[tokens, experts]").contiguous_rows().view.shape;
  if (shape[1] > 1 << 30) call.fail("there may be 2^30 experts, got ", shape[1]);
  Tokens tokens{shape[0], shape[1], {}, no_indices({0}), &site};
  if (options.mask) {
    call.reads("mask", *options.mask).dtype({DType::boolean}).shape({tokens.count});
    tokens.mask = SpacedSource(*options.mask);
  }
  if (options.sequences) {
    call.reads("sequences", *options.sequences).indices().rank(1, "[sequences + 1]");
    if (options.sequences->size() < 2)
      call.fail("sequences must hold at least two offsets, got ", options.sequences->size());
    tokens.offsets = Indices(*options.sequences);
  }
  if (!is_finite(options.alpha)) call.fail("alpha must be finite, got ", options.alpha);
  return tokens;
}

Dims expert_shape(const Tokens& tokens) {
  return tokens.offsets.count > 0 ? Dims{tokens.sequences(), tokens.experts} : Dims{tokens.experts};
}

LoadBalance plain_job(const Tokens& tokens, DType dtype) {
  return {tokens, dtype, {}, no_indices({0}), 0, 0, nullptr, nullptr, nullptr, nullptr};
}

LoadBalance check_balance(Call& call, const Tokens& tokens, DType dtype, int64_t k,
                          const Balance& result, const BalanceOptions& options, bool with_slope) {
  const auto reals = [&](const char* name, const MutableView& array, const Dims& shape) {
    call.writes(name, array).dtype({real_of(dtype)}).shape(shape).dense();
    return array.data;
  };
  LoadBalance job = plain_job(tokens, dtype);
  job.k = k;
  const int64_t slots = options.convention == Convention::megatron ? max_of<int64_t>(job.k, 1) : 1;
  job.coefficient = options.alpha * static_cast<double>(tokens.experts) /
                    static_cast<double>(slots * tokens.sequences());
  job.loss = reals("loss", result.loss, {});
  job.fraction = reals("fraction", result.fraction, expert_shape(tokens));
  job.mean_prob = reals("mean_prob", result.mean_prob, expert_shape(tokens));
  if (with_slope) job.slope = reals("slope", result.slope, expert_shape(tokens));
  return job;
}

void check_offsets(const Tokens& tokens) {
  for (int64_t i = 0; i < tokens.offsets.count; ++i) {
    if (tokens.is_bad_offset(i)) throw_bad_offset(*tokens.site, i, tokens.offsets[i]);
  }
}

LoadBalance check_load_balance(Call& call, const View& probs, const View& experts,
                               const Balance& result, const BalanceOptions& options,
                               bool with_slope) {
  const Tokens tokens = check_tokens(call, call.reads("probs", probs), options, balance_site);
  const Indices choices = check_choices(call, tokens, experts);
  LoadBalance job =
      check_balance(call, tokens, probs.dtype, experts.shape[1], result, options, with_slope);
  job.choices = choices;
  job.probs = SpacedSource(probs);
  return job;
}

void load_balance(const View& probs, const View& experts, const Balance& result,
                  const BalanceOptions& options, const Context& context) {
  Call call(balance_site.operation);
  call.run(context, check_load_balance(call, probs, experts, result, options, true));
}

std::size_t load_balance_workspace(const View& probs, const BalanceOptions& options) {
  Call call(balance_site.operation);
  const Tokens tokens = check_tokens(call, call.reads("probs", probs), options, balance_site);
  return call.workspace_bytes(plain_job(tokens, probs.dtype));
}

void tally_experts(const View& probs, const View& experts, const MutableView& tallies,
                   const BalanceOptions& options, const Context& context) {
  Call call("loss.tally_experts");
  refuse_sequences(call, options);
  const Tokens tokens = check_tokens(call, call.reads("probs", probs), options, balance_site);
  LoadBalance job = plain_job(tokens, probs.dtype);
  job.probs = SpacedSource(probs);
  job.choices = check_choices(call, tokens, experts);
  job.k = experts.shape[1];
  call.writes("tallies", tallies).dtype({DType::float64}).shape({3, tokens.experts}).dense();
  job.totals = static_cast<double*>(tallies.data);
  if (tokens.experts > 0) call.run(context, job);
}

void balance_of_tallies(const View& tallies, int64_t k, const Balance& result,
                        const BalanceOptions& options, const Context& context) {
  Call call(tallies_site.operation);
  refuse_sequences(call, options);
  const Argument& totals =
      call.reads("tallies", tallies).dtype({DType::float64}).rank(2, "[3, experts]");
  totals.shape({3, tallies.shape[1]}).dense();
  if (k < 0) call.fail("k must be 0 or more, got ", k);
  if (!is_finite(options.alpha)) call.fail("alpha must be finite, got ", options.alpha);
  const Tokens tokens{0, tallies.shape[1], {}, no_indices({0}), &tallies_site};
  call.run(context,
           FinishBalance{check_balance(call, tokens, real_on(tallies.device, result.loss.dtype), k,
                                       result, options, true),
                         static_cast<const double*>(tallies.data)});
}

void load_balance_backward(const View& slope, const MutableView& out, const Number& scale,
                           const BalanceOptions& options, const Context& context) {
  Call call(balance_backward_site.operation);
  const Tokens tokens = check_tokens(call, call.writes("out", out), options, balance_backward_site);
  call.reads("slope", slope).dtype({real_of(out.dtype)}).shape(expert_shape(tokens)).dense();
  call.run(context, BalanceBackward{tokens, out.dtype, slope.data, SpacedSink(out),
                                    check_number(call, "scale", scale)});
}

}  // namespace hotloop::loss

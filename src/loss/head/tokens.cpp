// The fronts of the calls on tiles and on tokens in hotloop/loss/head.hpp.
#include "loss/head/tokens.hpp"

#include "core/call.hpp"

namespace hotloop::loss {
namespace {

constexpr FaultSite conclude_site{"loss.conclude_tokens", "targets", "classes"};

[[noreturn]] void throw_unsealed(const FaultSite& site, int64_t token, int64_t) {
  throw ValueError(text(site.operation, ": the sums of token ", token,
                        " do not hold each class once, for this target and these options. If ranks"
                        " made them, one failed, or they differ in their targets or options, or"
                        " their classes overlap or leave a gap"));
}

// For a call on tokens, whose type is that of their sums.
Head check_tokens(Call& call, const View& sums, const View& targets, int64_t classes,
                  const HeadOptions& options) {
  return check_head(call, real_on(sums.device, sums.dtype), targets, {0, classes}, classes,
                    options);
}

Head check_tile(Call& call, const Argument& logits, const View& targets, const Shard& tile,
                const HeadOptions& options) {
  const View& view = logits.rank(2, "[tokens, classes]").contiguous_rows().view;
  check_logit_type(call, "logits", view);
  Head head = check_head(call, view.dtype, targets, tile, view.shape[1], options);
  logits.shape({head.whole.rows(), head.columns.count});
  head.whole.logits = rows_of(view);
  return head;
}

Source read_reals(Call& call, const char* name, const std::optional<View>& array,
                  const Head& head) {
  if (!array) return {};
  call.reads(name, *array).dtype({real_of(head.whole.dtype)}).shape({head.whole.rows()});
  return elements_of(*array);
}

Sink write_tokens(Call& call, const char* name, const std::optional<MutableView>& array,
                  DType dtype, const Head& head) {
  if (!array) return {};
  call.writes(name, *array).dtype({dtype}).shape({head.whole.rows()});
  return elements_of(*array);
}

}  // namespace

const FaultSite unsealed_site{conclude_site.operation, nullptr, nullptr, throw_unsealed};

Head check_head(Call& call, DType dtype, const View& targets, const Shard& tile, int64_t count,
                const HeadOptions& options) {
  call.reads("targets", targets).indices().rank(1, "[tokens]");
  const Columns columns = check_columns(call, tile, count);
  CrossEntropy whole{CrossEntropy::Task::loss, &conclude_site, Indices(targets), tile.classes,
                     dtype};
  CrossEntropyOptions each = options.loss;
  each.reduction = Reduction::none;
  each.token_weight.reset();
  each.denominator.reset();
  check_options(call, whole, targets, each);
  if (options.entropy && whole.smoothing != 0) call.fail("entropy excludes label_smoothing");
  const Spread spread = options.entropy        ? Spread::of_entropy
                        : whole.smoothing != 0 ? Spread::of_weights
                                               : Spread::none;
  return {whole, columns, spread, fingerprint_options(whole) + static_cast<int>(spread)};
}

void check_per_token(const Argument& array, const Head& head, int64_t width) {
  array.dtype({real_of(head.whole.dtype)}).shape({head.whole.rows(), width}).dense();
}

void check_gradient_type(const Call& call, DType logits, DType gradient) {
  const bool narrows =
      logits == DType::float32 && (gradient == DType::bfloat16 || gradient == DType::float16);
  if (gradient != logits && !narrows)
    call.fail<TypeError>("a gradient of ", gradient, " cannot overwrite logits of ", logits);
}

void summarize_tile(const View& logits, const View& targets, const Shard& tile,
                    const MutableView& sums, const HeadOptions& options, const Context& context) {
  Call call("loss.summarize_tile");
  const Head head = check_tile(call, call.reads("logits", logits), targets, tile, options);
  check_per_token(call.writes("sums", sums), head, sums_width);
  call.run(context, SummarizeTile{head, sums.data});
}

void conclude_tokens(const View& parts, const View& targets, int64_t classes,
                     const TokenLosses& out, const MutableView& merged, const HeadOptions& options,
                     const Context& context) {
  Call call(conclude_site.operation);
  const Argument& all = call.reads("parts", parts).rank(3, "[ranks, tokens, sums_width]").dense();
  Head head = check_tokens(call, parts, targets, classes, options);
  const DType real = head.whole.dtype;
  all.dtype({real}).shape({max_of<int64_t>(parts.shape[0], 1), head.whole.rows(), sums_width});
  check_per_token(call.writes("merged", merged), head, sums_width);
  if (out.entropy && !options.entropy) call.fail("the entropy needs the option entropy");
  head.whole.loss = write_tokens(call, "loss", out.loss, real, head);
  call.run(context, Conclude{head, SpacedSource(parts), parts.shape[0], merged.data,
                             write_tokens(call, "entropy", out.entropy, real, head),
                             write_tokens(call, "is_top", out.is_top, DType::boolean, head)});
}

void token_slopes(const View& merged, const View& targets, int64_t classes,
                  const TokenUpstream& upstream, const MutableView& slopes,
                  const HeadOptions& options, const Context& context) {
  Call call("loss.token_slopes");
  const Argument& sums = call.reads("merged", merged);
  Head head = check_tokens(call, merged, targets, classes, options);
  check_per_token(sums, head, sums_width);
  check_per_token(call.writes("slopes", slopes), head, slopes_width);
  if (upstream.entropy && !options.entropy) call.fail("the entropy needs the option entropy");
  if (upstream.reference && head.spread != Spread::none)
    call.fail("a reference excludes entropy and label_smoothing");
  head.whole.token_weights = read_reals(call, "the loss's gradient", upstream.loss, head);
  call.run(context,
           FindSlopes{head, merged.data,
                      read_reals(call, "the entropy's gradient", upstream.entropy, head),
                      read_reals(call, "reference", upstream.reference, head), slopes.data});
}

void tile_gradient(const MutableView& logits, const View& targets, const Shard& tile,
                   const View& slopes, DType dtype, const HeadOptions& options,
                   const Context& context) {
  Call call("loss.tile_gradient");
  Head head = check_tile(call, call.writes("logits", logits), targets, tile, options);
  check_per_token(call.reads("slopes", slopes), head, slopes_width);
  check_gradient_type(call, logits.dtype, dtype);
  head.whole.out = rows_of(logits);
  call.run(context, TileGradient{head, slopes.data, dtype});
}

}  // namespace hotloop::loss

// The fronts of the fused products in hotloop/loss/head.hpp.
#include "loss/head/product.hpp"

#include "core/call.hpp"

namespace hotloop::loss {
namespace {

// What the tensor memory accelerator can copy. Its coordinates are 32-bit.
bool has_copyable_rows(const View& matrix) {
  constexpr int64_t most = int64_t{1} << 30;
  return matrix.dtype == DType::bfloat16 && matrix.rank() == 2 && matrix.shape[0] <= most &&
         matrix.shape[1] <= most && matrix.strides[1] == 1 &&
         matrix.strides[0] >= matrix.shape[1] && matrix.strides[0] % 8 == 0 &&
         reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0;
}

template <class Void>
Spaced<Void> rows_for_copies(const BasicView<Void>& matrix) {
  return {matrix.data, matrix.strides[0] * size_of(matrix.dtype)};
}

Product check_layer(Call& call, const Layer& layer, const View& targets, const Shard& tile,
                    const HeadOptions& options) {
  const Argument& hidden = call.reads("hidden", layer.hidden).rank(2, "[tokens, width]");
  const Argument& weight = call.reads("weight", layer.weight).rank(2, "[classes, width]");
  const int64_t count = layer.weight.shape[0];
  const int64_t width = layer.hidden.shape[1];
  const Head head = check_head(call, DType::bfloat16, targets, tile, count, options);
  hidden.dtype({DType::bfloat16}).shape({head.whole.rows(), width});
  weight.dtype({DType::bfloat16}).shape({count, width});
  if (layer.bias)
    call.reads("bias", *layer.bias).dtype({DType::bfloat16}).shape({count}).contiguous_rows();
  if (!has_fused_product(layer.hidden, layer.weight))
    call.fail("it needs a Hopper GPU, and rows that are not empty and start on 16 bytes");
  if (head.spread == Spread::of_weights) call.fail("label_smoothing is not supported");
  return {head,
          rows_for_copies(layer.hidden),
          rows_for_copies(layer.weight),
          static_cast<const BFloat16*>(layer.bias ? layer.bias->data : nullptr),
          width,
          layer.rounds,
          static_cast<float>(head.whole.softcap),
          {}};
}

void check_tile_out(Call& call, Product& job, const MutableView& out) {
  call.writes("out", out).dtype({DType::bfloat16}).shape({job.whole.rows(), job.columns.count});
  if (out.size() > 0 && !has_copyable_rows(out))
    call.fail("out must have contiguous rows that start on 16 bytes, got strides ", out.strides);
  job.out = rows_for_copies(out);
}

}  // namespace

bool has_fused_product(const View& hidden, const View& weight) {
  return config::hopper && hidden.device.is_cuda() && has_copyable_rows(hidden) &&
         has_copyable_rows(weight) && hidden.shape[1] > 0 &&
         gpu::Scope(hidden.device.index).backend(nullptr).hopper;
}

void summarize_product(const Layer& layer, const View& targets, const Shard& tile,
                       const MutableView& sums, const std::optional<KeptTile>& keep,
                       const HeadOptions& options, const Context& context) {
  Call call("loss.summarize_product");
  SummarizeProduct job{check_layer(call, layer, targets, tile, options),
                       static_cast<TokenSums<float>*>(sums.data),
                       {}};
  check_per_token(call.writes("sums", sums), job, sums_width);
  if (keep) {
    if (options.entropy) call.fail("keeping a tile excludes entropy");
    call.reads("reference", keep->reference).dtype({DType::float32}).shape(targets.shape);
    job.reference = SpacedSource(keep->reference);
    check_tile_out(call, job, keep->out);
  }
  if constexpr (config::hopper) call.run_on_gpu(context, job);
}

void product_gradient(const Layer& layer, const View& targets, const Shard& tile,
                      const View& slopes, const MutableView& out, bool is_kept,
                      const HeadOptions& options, const Context& context) {
  Call call("loss.product_gradient");
  ProductGradient job{check_layer(call, layer, targets, tile, options),
                      static_cast<const Slopes<float>*>(slopes.data), is_kept};
  check_per_token(call.reads("slopes", slopes), job, slopes_width);
  check_tile_out(call, job, out);
  if constexpr (config::hopper) call.run_on_gpu(context, job);
}

std::size_t product_workspace(const Layer& layer) {
  Call call("loss.product_workspace");
  call.reads("hidden", layer.hidden).rank(2, "[tokens, width]");
  call.reads("weight", layer.weight).rank(2, "[classes, width]");
  Arena sizer;
  sizer.take<BlockSums>(layer.hidden.shape[0] *
                        blocks_at_once(layer.hidden.shape[0], layer.weight.shape[0]));
  return sizer.bytes();
}

}  // namespace hotloop::loss

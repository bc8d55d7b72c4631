#include "loss/cross_entropy.hpp"

#include "core/call.hpp"

namespace hotloop::loss {
namespace {

CrossEntropy check(Call& call, const View& logits, const View& targets, const MutableView& loss,
                   const MutableView& out, const CrossEntropyOptions& options) {
  call.reads("logits", logits)
      .dtype({DType::float32, DType::bfloat16})
      .rank(1, max_rank, "[..., classes]")
      .contiguous_rows();
  const Dims rows = logits.shape.first(logits.rank() - 1);
  call.reads("targets", targets).dtype({DType::int32, DType::int64}).shape(rows);
  call.writes("loss", loss)
      .dtype({DType::float32})
      .shape(options.reduction == Reduction::none ? rows : Dims{});
  call.writes("out", out, "logits").dtype({logits.dtype}).shape(logits.shape).contiguous_rows();
  return {.logits = rows_of(logits),
          .targets = Indices(targets),
          .loss = elements_of(loss),
          .gradient = rows_of(out),
          .dtype = logits.dtype,
          .classes = logits.shape.back(),
          .in_place = out.data == logits.data,
          .options = options};
}

}  // namespace

void cross_entropy_with_grad(const View& logits, const View& targets, const MutableView& loss,
                             const MutableView& out, const CrossEntropyOptions& options,
                             const Context& context) {
  Call call(cross_entropy_site.operation);
  call.run(context, check(call, logits, targets, loss, out, options));
}

std::size_t cross_entropy_with_grad_workspace(const View& logits, const View& targets,
                                              const MutableView& loss, const MutableView& out,
                                              const CrossEntropyOptions& options) {
  Call call(cross_entropy_site.operation);
  return call.workspace_bytes(check(call, logits, targets, loss, out, options));
}

}  // namespace hotloop::loss

#include "core/copy.hpp"

#include <cstring>

#include "core/call.hpp"
#include "core/overlap.hpp"

namespace hotloop {
namespace {

// Both arrays are dense, or both are on one device.
void copy_directly(const View& from, const MutableView& to, Stream stream) {
  const bool dense = is_dense(from) && is_dense(to);
  const int element = size_of(from.dtype);
  const StridedCopy strided{elements_of(from), elements_of(to), element};
  if (!from.device.is_cuda() && !to.device.is_cuda()) {
    parallel_for(threads(), from.size(), grain_for(element) * 16, [&](Piece piece) {
      if (dense) {
        std::memcpy(strided.to.at<char>(piece.begin), strided.from.at<char>(piece.begin),
                    (piece.end - piece.begin) * element);
      } else {
        strided(piece.begin, piece.end);
      }
    });
    return;
  }
  const gpu::Scope scope(to.device.is_cuda() ? to.device.index : from.device.index);
  const Cuda gpu = scope.backend(stream);
  if (dense) {
    gpu::copy(gpu, to.data, from.data, from.size() * element);
  } else if constexpr (config::cuda) {
    each(gpu, from.size(), strided);
  }
  if (from.device.kind != to.device.kind) gpu::wait(gpu);
}

}  // namespace

void copy(const View& from, const MutableView& to, Stream stream) {
  // Two calls, because this is the one operation whose arrays may be on different devices.
  Call reader("copy");
  Call writer("copy");
  const Argument& source = reader.reads("from", from);
  const Argument& target = writer.writes("to", to).dtype({from.dtype}).shape(from.shape);
  if (may_overlap(from, to)) writer.fail("to overlaps from");
  if (from.size() == 0) return;
  if (from.device == to.device) return copy_directly(from, to, stream);
  if (from.device.kind == to.device.kind) {
    source.dense();
    target.dense();
    return copy_directly(from, to, stream);
  }

  // Only dense arrays cross between the host and a GPU, so others go by way of one.
  (to.device.is_cuda() ? writer : reader).refuse_capture(stream);
  const auto staging = [&](const View& array) {
    return Buffer(array.device, is_dense(array) ? 0 : array.size() * size_of(array.dtype), stream);
  };
  const Buffer before = staging(from);
  const Buffer after = staging(to);
  if (before.bytes() > 0) copy_directly(from, before.view(from.dtype, from.shape), stream);
  copy_directly(before.bytes() > 0 ? View(before.view(from.dtype, from.shape)) : from,
                after.bytes() > 0 ? after.view(to.dtype, to.shape) : to, stream);
  if (after.bytes() > 0) copy_directly(after.view(to.dtype, to.shape), to, stream);
}

}  // namespace hotloop

#include "hotloop/core/buffer.hpp"

#include <cstdlib>
#include <cstring>

#include "core/call.hpp"
#include "core/gpu.hpp"
#include "core/overlap.hpp"

namespace hotloop {
namespace {

void* allocate_on_host(std::size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, Arena::alignment, bytes) != 0) {
    throw MemoryError(text("out of memory on cpu: needed ", bytes, " bytes"));
  }
  return memory;
}

}  // namespace

Buffer::Buffer(Device device, std::size_t bytes, std::optional<Stream> stream)
    : bytes_(bytes), device_(device) {
  if (bytes == 0) return;
  memory_ = {
      device.is_cuda() ? gpu::allocate(device.index, bytes, stream) : allocate_on_host(bytes),
      Release{device, stream}};
}

void Buffer::Release::operator()(void* memory) const noexcept {
  if (device.is_cuda()) {
    gpu::release(device.index, memory, stream);
  } else {
    std::free(memory);
  }
}

MutableView Buffer::view(DType dtype, const Dims& shape) const {
  if (static_cast<std::size_t>(shape.product()) > bytes() / size_of(dtype)) {
    throw ValueError(
        text("Buffer::view: ", dtype, " ", shape, " does not fit in ", bytes(), " bytes"));
  }
  return {data(), dtype, shape, dense_strides(shape), device_};
}

void copy(const View& from, const MutableView& to, Stream stream) {
  // Two calls, because this is the one operation whose arrays may be on different devices.
  Call reader("copy");
  Call writer("copy");
  reader.reads("from", from).dense();
  writer.writes("to", to).dtype({from.dtype}).shape(from.shape).dense();
  if (may_overlap(from, to)) writer.fail("to overlaps from");
  const std::size_t bytes = from.size() * size_of(from.dtype);
  if (bytes == 0) return;
  if (!from.device.is_cuda() && !to.device.is_cuda()) {
    std::memcpy(to.data, from.data, bytes);
    return;
  }
  const bool waits = from.device.kind != to.device.kind;
  const Call& call = to.device.is_cuda() ? writer : reader;
  if (waits) call.refuse_capture(stream);
  const gpu::Scope scope(call.device().index);
  gpu::copy(scope.backend(stream), to.data, from.data, bytes);
  if (waits) gpu::wait(scope.backend(stream));
}

}  // namespace hotloop

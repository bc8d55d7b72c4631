#include "hotloop/core/buffer.hpp"

#include <cstdlib>

#include "core/arena.hpp"
#include "core/gpu.hpp"
#include "core/text.hpp"
#include "hotloop/core/error.hpp"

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

}  // namespace hotloop

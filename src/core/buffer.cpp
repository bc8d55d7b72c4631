#include "hotloop/core/buffer.hpp"

#include <sys/mman.h>

#include <cstdlib>

#include "core/arena.hpp"
#include "core/gpu.hpp"
#include "core/text.hpp"
#include "hotloop/core/error.hpp"

namespace hotloop {
namespace {

constexpr std::size_t huge_page = std::size_t{2} << 20;

// From this size up, the C library maps fresh memory for every request. A fault for each small page
// of it would cost more than most passes over it do, so it is given huge pages.
constexpr std::size_t always_fresh = std::size_t{32} << 20;

void* allocate_on_host(std::size_t bytes) {
  void* memory = nullptr;
  const bool is_fresh = bytes >= always_fresh;
  if (posix_memalign(&memory, is_fresh ? huge_page : Arena::alignment, bytes) != 0) {
    throw MemoryError(text("out of memory on cpu: needed ", bytes, " bytes"));
  }
  if (is_fresh) madvise(memory, bytes, MADV_HUGEPAGE);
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

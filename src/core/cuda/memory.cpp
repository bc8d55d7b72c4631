// Allocating and copying device memory.
#include <cstdint>
#include <mutex>

#include "core/cuda/runtime.hpp"
#include "core/text.hpp"
#include "hotloop/core/error.hpp"

namespace hotloop::gpu {
namespace {

// How much the pool keeps when idle. More saves the next call a trip to the driver, and less leaves
// more memory for others.
constexpr std::uint64_t kept_bytes = std::uint64_t{512} << 20;

// A pool of our own, because the default pool's settings belong to the application.
cudaMemPool_t pool_of(int device) {
  static std::mutex mutex;
  static cudaMemPool_t pools[most_devices];
  const std::scoped_lock lock(mutex);
  if (pools[device] == nullptr) {
    const OutsideCapture outside;
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, device};
    check(cudaMemPoolCreate(&pools[device], &properties), "creating a memory pool");
    std::uint64_t threshold = kept_bytes;
    check(cudaMemPoolSetAttribute(pools[device], cudaMemPoolAttrReleaseThreshold, &threshold),
          "creating a memory pool");
  }
  return pools[device];
}

cudaError_t allocate_now(void** memory, std::size_t bytes) {
  const OutsideCapture outside;
  return cudaMalloc(memory, bytes);
}

}  // namespace

void* allocate(int device, std::size_t bytes, std::optional<Stream> stream) {
  const Scope scope(device);
  void* memory = nullptr;
  const cudaError_t status = stream
                                 ? cudaMallocFromPoolAsync(&memory, bytes, pool_of(device), *stream)
                                 : allocate_now(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    throw MemoryError(
        text("out of memory on ", Device::cuda(device), ": needed ", bytes, " bytes"));
  }
  check(status, "allocating memory");
  return memory;
}

void release(int device, void* memory, std::optional<Stream> stream) noexcept {
  try {
    const Scope scope(device);
    const OutsideCapture outside;
    check(stream ? cudaFreeAsync(memory, *stream) : cudaFree(memory), "freeing memory");
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The context is gone, as at exit, and so is the memory.
  }
}

void* map_pinned(int device, const void* first, std::size_t bytes) {
  const auto mapped = [](const void* address) -> char* {
    cudaPointerAttributes attributes{};
    if (cudaPointerGetAttributes(&attributes, address) != cudaSuccess) cudaGetLastError();
    return attributes.type == cudaMemoryTypeHost ? static_cast<char*>(attributes.devicePointer)
                                                 : nullptr;
  };
  if (!current_device()) return nullptr;
  const Scope scope(device);
  char* const start = mapped(first);
  const bool whole =
      start != nullptr && mapped(static_cast<const char*>(first) + bytes - 1) == start + bytes - 1;
  return whole ? start : nullptr;
}

void copy(const Cuda& gpu, void* to, const void* from, std::size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, gpu.stream), "copying memory");
}

void clear(const Cuda& gpu, void* memory, std::size_t bytes) {
  check(cudaMemsetAsync(memory, 0, bytes, gpu.stream), "clearing memory");
}

void wait(const Cuda& gpu) { check(cudaStreamSynchronize(gpu.stream), "waiting for a stream"); }

}  // namespace hotloop::gpu

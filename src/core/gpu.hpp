// All that the host code needs from CUDA, without its headers. cuda/ implements this, and
// no_gpu.cpp stands in for it in a build that has no CUDA.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "core/backend.hpp"
#include "hotloop/core/error.hpp"
#include "hotloop/core/runtime.hpp"

namespace hotloop::gpu {

/// A failure that CUDA reported, with its cudaError_t.
struct CudaError : DeviceError {
  int status;

  CudaError(const std::string& message, int status) : DeviceError(message), status(status) {}
};

/// This thread's current device, if there is any.
std::optional<int> current_device();

/// Fills in `gpus`, or `why_no_gpu`.
void describe_gpus(Info& info);

/// Makes a device current until the end of the scope, and then leaves the thread as it was. No
/// other device gets a context. Throws DeviceError if the device cannot be used.
class Scope {
 public:
  explicit Scope(int device);
  ~Scope();  // NOLINT(performance-trivially-destructible): only without CUDA.
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  Cuda backend(Stream stream) const;

 private:
  int device_;
  bool pushed_ = false;
};

void* allocate(int device, std::size_t bytes, std::optional<Stream> stream);
void release(int device, void* memory, std::optional<Stream> stream) noexcept;

/// Where a device sees these bytes of host memory, or null unless they are pinned.
void* map_pinned(int device, const void* first, std::size_t bytes);

/// A device's compute capability, as 90 for 9.0.
int capability(int device);

/// Loads machine code that was compiled at run time, for the life of the process, since a captured
/// graph may hold it. Returns what cudaLaunchKernel takes.
const void* load_kernel(const void* image, const char* name);

/// Enqueues a copy between any two kinds of memory.
void copy(const Cuda& gpu, void* to, const void* from, std::size_t bytes);
void clear(const Cuda& gpu, void* memory, std::size_t bytes);
void wait(const Cuda& gpu);

/// The number of the capture that a stream is in, which no other capture has; or 0 for none.
std::uint64_t capture_of(int device, Stream stream);

/// Whatever keeps some memory allocated.
using Owner = std::shared_ptr<const void>;

/// If the stream is being captured, holds `owner` for as long as the graph can be launched.
void keep_for_graph(int device, Stream stream, const Owner& owner);

/// The same, but outside a capture it holds `owner` until the stream's work so far is done.
void keep_until_done(int device, Stream stream, const Owner& owner);

/// Drops the owners that are no longer needed. It costs one load if there are none.
void release_kept();

/// Waits for every device that has been used, then throws one recorded fault, if there is one.
void synchronize();

/// The name of the operation whose fault on this device is still unreported, or null. It returns
/// each fault's only once.
const char* take_unreported_fault(int device);

}  // namespace hotloop::gpu

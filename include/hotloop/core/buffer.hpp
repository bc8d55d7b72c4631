// Owned memory on either kind of device, for programs that have no array library of their own.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "hotloop/core/context.hpp"
#include "hotloop/core/view.hpp"

namespace hotloop {

/// Uninitialised bytes, aligned to 256.
class Buffer {
 public:
  Buffer() = default;

  /// With no stream, the memory is ready for any stream, and freeing it waits for the device. With
  /// one, it is allocated and freed in that stream's order, and neither waits.
  Buffer(Device device, std::size_t bytes, std::optional<Stream> stream = std::nullopt);

  void* data() const { return memory_.get(); }
  std::size_t bytes() const { return memory_ ? bytes_ : 0; }
  Device device() const { return device_; }

  /// The buffer as a dense array. Throws ValueError if the shape does not fit.
  MutableView view(DType dtype, const Dims& shape) const;
  Workspace workspace() const { return {data(), bytes(), device_}; }

 private:
  struct Release {
    Device device;
    std::optional<Stream> stream;
    void operator()(void* memory) const noexcept;
  };

  std::unique_ptr<void, Release> memory_{nullptr, Release{}};
  std::size_t bytes_ = 0;
  Device device_;
};

/// Copies an array to another of its shape and type, on any two devices, in the stream's order.
/// Strides are free, except between two GPUs. A copy between the CPU and a GPU waits for the
/// stream.
void copy(const View& from, const MutableView& to, Stream stream = nullptr);

}  // namespace hotloop

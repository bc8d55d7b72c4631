// The arrays of one call, on its device. They last until the call ends.
#pragma once

#include <algorithm>
#include <vector>

#include "core/gpu.hpp"
#include "hotloop/core.hpp"

namespace hotloop::grid {

class Memory {
 public:
  Memory(Device device, Stream stream) : device(device), stream(stream) {}

  const Device device;
  const Stream stream;

  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(buffers_.emplace_back(device, count * sizeof(T), stream).data());
  }

  template <class T>
  T* upload(const std::vector<T>& values) {
    T* const array = take<T>(std::ssize(values));
    transfer(array, values.data(), values.size() * sizeof(T));
    return array;
  }

  /// Appends to `values`, and waits.
  template <class T>
  void download(const T* array, int64_t count, std::vector<T>& values) const {
    values.resize(values.size() + count);
    transfer(values.data() + values.size() - count, array, count * sizeof(T));
  }

  template <class T>
  std::vector<T> download(const T* array, int64_t count) const {
    std::vector<T> values;
    download(array, count, values);
    return values;
  }

 private:
  void transfer(void* to, const void* from, std::size_t bytes) const {
    if (bytes == 0) return;
    if (!device.is_cuda()) {
      std::copy_n(static_cast<const char*>(from), bytes, static_cast<char*>(to));
      return;
    }
    const gpu::Scope scope(device.index);
    gpu::copy(scope.backend(stream), to, from, bytes);
    gpu::wait(scope.backend(stream));
  }

  std::vector<Buffer> buffers_;
};

}  // namespace hotloop::grid

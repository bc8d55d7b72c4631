// Views: a pointer with its element type, shape, strides and device. A view owns nothing.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <type_traits>

#include "hotloop/core/dtype.hpp"

namespace hotloop {

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }

  constexpr bool is_cuda() const { return kind == Kind::cuda; }
  bool operator==(const Device&) const = default;
};

inline constexpr int max_rank = 8;

/// A shape, or strides counted in elements. Holds up to max_rank values, without allocating.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) {
    for (const std::int64_t value : values) push_back(value);
  }

  /// Throws ValueError past max_rank.
  void push_back(std::int64_t value);

  int size() const { return size_; }
  std::int64_t operator[](int axis) const { return values_[axis]; }
  std::int64_t& operator[](int axis) { return values_[axis]; }
  std::int64_t back() const { return values_[size_ - 1]; }
  const std::int64_t* begin() const { return values_; }
  const std::int64_t* end() const { return values_ + size_; }

  /// The first `count` values.
  Dims first(int count) const;
  std::int64_t product() const;
  bool operator==(const Dims&) const = default;

 private:
  std::int64_t values_[max_rank] = {};
  int size_ = 0;
};

/// The strides of a row-major array with no gaps.
Dims dense_strides(const Dims& shape);

std::ostream& operator<<(std::ostream& stream, Device device);
std::ostream& operator<<(std::ostream& stream, const Dims& dims);

template <class Void>
struct BasicView {
  Void* data;
  DType dtype;
  Dims shape;
  Dims strides;  ///< In elements; zero and negative strides are allowed.
  Device device;

  BasicView(Void* data, DType dtype, const Dims& shape, const Dims& strides, Device device = {})
      : data(data), dtype(dtype), shape(shape), strides(strides), device(device) {}

  /// A dense row-major array: `View(pointer, {rows, columns}, Device::cuda())`.
  template <class T>
  BasicView(T* data, const Dims& shape, Device device = {})
      : BasicView(data, dtype_of<T>(), shape, dense_strides(shape), device) {}

  /// Whatever may be written may be read.
  template <class Other>
    requires(std::is_const_v<Void> && !std::is_const_v<Other>)
  BasicView(const BasicView<Other>& other)
      : BasicView(other.data, other.dtype, other.shape, other.strides, other.device) {}

  int rank() const { return shape.size(); }
  std::int64_t size() const { return shape.product(); }
};

using View = BasicView<const void>;   ///< An array that a call only reads.
using MutableView = BasicView<void>;  ///< An array that a call may write.

}  // namespace hotloop

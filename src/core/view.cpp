#include "hotloop/core/view.hpp"

#include <ostream>

#include "core/text.hpp"
#include "hotloop/core/error.hpp"

namespace hotloop {

void Dims::push_back(std::int64_t value) {
  if (size_ == max_rank) throw ValueError(text("an array may have at most ", max_rank, " axes"));
  values_[size_++] = value;
}

Dims Dims::first(int count) const {
  Dims result;
  for (int axis = 0; axis < count; ++axis) result.push_back(values_[axis]);
  return result;
}

std::int64_t Dims::product() const {
  std::int64_t result = 1;
  for (const std::int64_t value : *this) {
    if (__builtin_mul_overflow(result, value, &result)) {
      throw ValueError(text("shape ", *this, " has more than 2^63 elements"));
    }
  }
  return result;
}

Dims dense_strides(const Dims& shape) {
  Dims strides = shape;
  std::uint64_t stride = 1;  // Unsigned: an absurd shape wraps here, and product() refuses it.
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<std::int64_t>(stride);
    stride *= shape[axis];
  }
  return strides;
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.is_cuda() ? stream << "cuda:" << device.index : stream << "cpu";
}

std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  stream << '[';
  for (int axis = 0; axis < dims.size(); ++axis) stream << (axis > 0 ? ", " : "") << dims[axis];
  return stream << ']';
}

}  // namespace hotloop

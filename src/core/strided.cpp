#include "core/strided.hpp"

namespace hotloop {

Layout::Layout(const View& view, int leading_axes) {
  if (view.shape.first(leading_axes).product() == 0) return;
  Axis merged{1, 0};
  for (int axis = leading_axes - 1; axis >= 0; --axis) {
    const Axis next{view.shape[axis], view.strides[axis] * size_of(view.dtype)};
    if (next.extent == 1) continue;
    if (next.stride == merged.extent * merged.stride) {
      merged.extent *= next.extent;
    } else {
      if (merged.extent > 1) inner_[inner_axes_++] = merged;
      merged = next;
    }
  }
  stride_ = merged.stride;
}

uint64_t Layout::stride_bits() const {
  uint64_t bits = stride_;
  for (int axis = 0; axis < inner_axes_; ++axis) bits |= inner_[axis].stride;
  return bits;
}

}  // namespace hotloop

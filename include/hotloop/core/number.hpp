// An option that may change from one replay of a CUDA graph to the next.
#pragma once

#include <optional>

#include "hotloop/core/view.hpp"

namespace hotloop {

/// A number, or a scalar array of float32, float64, int32 or int64 that is read on the device.
struct Number {
  double value = 0;
  std::optional<View> array;

  Number(double value) : value(value) {}
  Number(const View& array) : array(array) {}
  Number(const MutableView& array) : array(array) {}
};

}  // namespace hotloop

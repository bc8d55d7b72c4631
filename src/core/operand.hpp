// A Number, as kernels see it.
#pragma once

#include "core/scalar.hpp"
#include "hotloop/core/number.hpp"

namespace hotloop {

class Call;

struct Operand {
  double value = 0;
  const void* data = nullptr;
  DType dtype = {};

  HOTLOOP_INLINE double get() const {
    if (data == nullptr) return value;
    if (dtype == DType::float32) return *static_cast<const float*>(data);
    if (dtype == DType::float64) return *static_cast<const double*>(data);
    if (dtype == DType::int32) return *static_cast<const int32_t*>(data);
    return static_cast<double>(*static_cast<const int64_t*>(data));
  }
};

Operand check_number(Call& call, const char* name, const Number& number);

}  // namespace hotloop

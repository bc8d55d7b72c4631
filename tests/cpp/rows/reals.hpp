// The floating types that rows are summed in, for the tests of scatter_add and of bags.
#pragma once

#include "hotloop/core/dtype.hpp"

namespace hotloop::test {

/// Half of the last place, relative to the value.
inline double rounding_of(DType dtype) {
  return dtype == DType::bfloat16 ? 0x1p-8 : dtype == DType::float16 ? 0x1p-11 : 0;
}

inline constexpr DType reals[] = {DType::float16, DType::bfloat16, DType::float32, DType::float64};

}  // namespace hotloop::test

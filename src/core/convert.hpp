// A copy that changes the element type, for the masks, indices and weights that the Python package
// takes in more types than the kernels do.
#pragma once

#include "core/arena.hpp"
#include "core/backend.hpp"
#include "core/strided.hpp"
#include "hotloop/core/context.hpp"

namespace hotloop {

/// Integers become bool, int32 or int64. They and booleans and reals become float32 or float64.
constexpr bool can_convert(DType from, DType to) {
  if (to == DType::float32 || to == DType::float64)
    return from == DType::boolean || is_integer(from) || is_real(from);
  return is_integer(from) && (to == DType::boolean || to == DType::int32 || to == DType::int64);
}

/// For types that `can_convert`. An integer that does not fit becomes the nearest that does, so an
/// index out of range never wraps into range.
void convert(const View& from, const MutableView& to, const Context& context = {});

struct Conversion {
  Source from;
  Sink to;
  int64_t count;
  DType from_dtype;
  DType to_dtype;

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) convert(i);
  }

 private:
  HOTLOOP_INLINE void convert(int64_t i) const {
    switch (to_dtype) {
      case DType::boolean: *to.at<bool>(i) = integer(i) != 0; break;
      case DType::int32:
        *to.at<int32_t>(i) = static_cast<int32_t>(
            max_of<int64_t>(min_of<int64_t>(integer(i), largest<int32_t>), -largest<int32_t> - 1));
        break;
      case DType::int64: *to.at<int64_t>(i) = integer(i); break;
      case DType::float32: *to.at<float>(i) = static_cast<float>(real(i)); break;
      default: *to.at<double>(i) = real(i);
    }
  }

  HOTLOOP_INLINE int64_t integer(int64_t i) const {
    switch (from_dtype) {
      case DType::boolean: return *from.at<std::uint8_t>(i) != 0 ? 1 : 0;
      case DType::int8: return *from.at<std::int8_t>(i);
      case DType::int16: return *from.at<std::int16_t>(i);
      case DType::int32: return *from.at<int32_t>(i);
      case DType::uint8: return *from.at<std::uint8_t>(i);
      case DType::uint16: return *from.at<std::uint16_t>(i);
      case DType::uint32: return *from.at<uint32_t>(i);
      case DType::uint64:
        return static_cast<int64_t>(min_of<uint64_t>(*from.at<uint64_t>(i), largest<int64_t>));
      default: return *from.at<int64_t>(i);
    }
  }

  HOTLOOP_INLINE double real(int64_t i) const {
    switch (from_dtype) {
      case DType::uint64: return static_cast<double>(*from.at<uint64_t>(i));
      case DType::float16: return widen(*from.at<Float16>(i));
      case DType::bfloat16: return widen(*from.at<BFloat16>(i));
      case DType::float32: return *from.at<float>(i);
      case DType::float64: return *from.at<double>(i);
      default: return static_cast<double>(integer(i));
    }
  }
};

}  // namespace hotloop

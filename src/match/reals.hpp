// The real element types, for the operations that take any of them.
#pragma once

#include <cmath>

#include "core/scalar.hpp"

namespace hotloop::match {

template <class Body>
void with_real_type(DType dtype, Body body) {
  with_dtype<float, double, Float16, BFloat16, std::int8_t, std::int16_t, int32_t, int64_t,
             std::uint8_t, std::uint16_t, uint32_t, uint64_t>(dtype, body);
}

/// The same for a choice that is made inside a kernel.
template <class Body>
HOTLOOP_INLINE auto visit_real(DType dtype, Body body) {
  switch (dtype) {
    case DType::float32: return body(float{});
    case DType::float64: return body(double{});
    case DType::float16: return body(Float16{});
    case DType::bfloat16: return body(BFloat16{});
    case DType::int8: return body(std::int8_t{});
    case DType::int16: return body(std::int16_t{});
    case DType::int32: return body(int32_t{});
    case DType::int64: return body(int64_t{});
    case DType::uint8: return body(std::uint8_t{});
    case DType::uint16: return body(std::uint16_t{});
    case DType::uint32: return body(uint32_t{});
    default: return body(uint64_t{});
  }
}

/// A float for the floating types up to float32, and otherwise a double.
template <class T>
HOTLOOP_INLINE auto number_of(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<double>(value);
  } else {
    return widen(value);
  }
}

template <class T>
using NumberOf = decltype(number_of(T{}));

/// Rounds once, to nearest. An integer is clamped to its range.
template <class T>
HOTLOOP_INLINE T rounded_to(double value) {
  if constexpr (std::is_integral_v<T>) {
    constexpr double least = std::is_signed_v<T> ? -1 - static_cast<double>(largest<T>) : 0;
    return value >= static_cast<double>(largest<T>)
               ? largest<T>
               : static_cast<T>(value > least ? rint(value) : least);
  } else if constexpr (sizeof(T) == 2) {
    return narrow<T>(round_to_odd(value));
  } else {
    return static_cast<T>(value);
  }
}

/// The nearest value of a floating type above (+1) or below (-1) a finite one.
template <class T>
HOTLOOP_INLINE T next_to(T value, int direction) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t,
                                  std::conditional_t<sizeof(T) == 4, uint32_t, std::uint16_t>>;
  constexpr Bits sign = Bits{1} << (8 * sizeof(T) - 1);
  const Bits bits = widen(value) != 0 ? bits_as<Bits>(value) : direction < 0 ? sign : Bits{0};
  return bits_as<T>(static_cast<Bits>(bits < sign ? bits + direction : bits - direction));
}

}  // namespace hotloop::match

// Element types.
#pragma once

#include <complex>
#include <cstdint>
#include <iosfwd>
#include <type_traits>

namespace hotloop {

enum class DType : std::uint8_t {
  boolean,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float8_e4m3fn,  ///< The 8-bit floating types are only ever copied.
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  float8_e8m0fnu,
  float16,
  bfloat16,
  float32,
  float64,
  complex64,
  complex128,
};

/// Storage for one bfloat16: the upper half of a float.
struct BFloat16 {
  std::uint16_t bits;
};

/// Storage for one IEEE half-precision number.
struct Float16 {
  std::uint16_t bits;
};

/// Bytes in one element.
int size_of(DType dtype);

/// Whether the type has a NaN: the real and complex floating-point types.
constexpr bool is_floating(DType dtype) { return dtype >= DType::float8_e4m3fn; }

/// NumPy's name for the type, such as "float32".
const char* name_of(DType dtype);

std::ostream& operator<<(std::ostream& stream, DType dtype);

/// The DType of a C++ type. An enumeration counts as its underlying type.
template <class T>
constexpr DType dtype_of() {
  using Plain = std::remove_cv_t<T>;
  if constexpr (std::is_enum_v<Plain>) {
    return dtype_of<std::underlying_type_t<Plain>>();
  } else if constexpr (std::is_same_v<Plain, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_integral_v<Plain>) {
    static_assert(sizeof(Plain) <= 8);
    constexpr DType narrowest = std::is_signed_v<Plain> ? DType::int8 : DType::uint8;
    return static_cast<DType>(static_cast<int>(narrowest) + (sizeof(T) > 1) + (sizeof(T) > 2) +
                              (sizeof(T) > 4));
  } else if constexpr (std::is_same_v<Plain, BFloat16>) {
    return DType::bfloat16;
  } else if constexpr (std::is_same_v<Plain, Float16>) {
    return DType::float16;
  } else if constexpr (std::is_same_v<Plain, float>) {
    return DType::float32;
  } else if constexpr (std::is_same_v<Plain, double>) {
    return DType::float64;
  } else if constexpr (std::is_same_v<Plain, std::complex<float>>) {
    return DType::complex64;
  } else {
    static_assert(std::is_same_v<Plain, std::complex<double>>,
                  "no DType for this type: use the view constructor that takes a DType");
    return DType::complex128;
  }
}

}  // namespace hotloop

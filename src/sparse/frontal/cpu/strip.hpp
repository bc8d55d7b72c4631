// A strip of eight rows (see fronts.hpp), as the CPU's vectors see it.
#pragma once

#include "sparse/cpu/lanes.hpp"

namespace hotloop::sparse {
inline namespace HOTLOOP_ISA {

/// A column is eight real parts, and then any eight imaginary ones. Where a vector is narrower than
/// that, a column is taken in several parts.
template <class T>
struct Strip {
  using Real = RealOf<T>;
  using Vector = simd::Vec<Real, min_of<int>(simd::vector_bytes, strip_rows * sizeof(Real))>;
  using Part = Lanes<T, Vector>;
  static constexpr int part_rows = sizeof(Vector) / sizeof(Real);
  static constexpr int parts = strip_rows / part_rows;
  static constexpr int64_t column_size = strip_rows * sizeof(T) / sizeof(Real);

  Real* data;

  /// The same strip, from this column on; or from this row on.
  HOTLOOP_INLINE Strip from(int64_t column) const { return {data + column * column_size}; }
  HOTLOOP_INLINE Strip from_row(int row) const { return {data + row}; }
  HOTLOOP_INLINE Strip part(int number) const { return from_row(number * part_rows); }

  /// The first rows of a column: as many as `Value`, which is a T or a Part, holds.
  template <class Value = Part>
  HOTLOOP_INLINE Value load(int64_t column) const {
    const auto* const at = reinterpret_cast<const RealOf<Value>*>(from(column).data);
    if constexpr (is_complex<T>) {
      return {at[0], at[strip_rows / width_of<Value>]};
    } else {
      return at[0];
    }
  }

  template <class Value>
  HOTLOOP_INLINE void store(int64_t column, Value value) const {
    auto* const at = reinterpret_cast<RealOf<Value>*>(from(column).data);
    at[0] = real_part(value);
    if constexpr (is_complex<T>) at[strip_rows / width_of<Value>] = value.im;
  }

  HOTLOOP_INLINE T operator()(int row, int64_t column) const {
    return from_row(row).template load<T>(column);
  }
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::sparse

// Moves numbers between the caller's arrays, in which each system has a row, and vectors that have
// a system in each lane. Dense rows go a square at a time, transposed in registers, which takes a
// third of the instructions that filling each vector lane by lane does.
#pragma once

#include "sparse/cpu/lanes.hpp"

namespace hotloop::sparse {
inline namespace HOTLOOP_ISA {

/// Swaps the off-diagonal quarters of the square, then those of each quarter, and so on.
template <class Vector, int Width, int Half = Width / 2>
HOTLOOP_INLINE void transpose(Vector (&square)[Width]) {
  [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (int row = 0; row < Width; ++row) {
      if ((row & Half) != 0) continue;
      const Vector a = square[row];
      const Vector b = square[row + Half];
      square[row] =
          __builtin_shufflevector(a, b, ((Lane & Half) != 0 ? Width + Lane - Half : Lane)...);
      square[row + Half] =
          __builtin_shufflevector(a, b, ((Lane & Half) != 0 ? Width + Lane : Lane + Half)...);
    }
  }(std::make_integer_sequence<int, Width>{});
  if constexpr (Half > 1) transpose<Vector, Width, Half / 2>(square);
}

/// A row of the caller's for each lane of a Value.
template <class T, class Value>
struct LaneRows {
  static constexpr int width = width_of<Value>;

  T* starts[width];
  int64_t stride;

  HOTLOOP_INLINE Value operator()(int64_t offset, int64_t i) const {
    return gather<Value>([&](int lane) { return starts[lane][offset + i * stride]; });
  }

  HOTLOOP_INLINE void set(int64_t offset, int64_t i, int lane, const Value& values) const {
    starts[lane][offset + i * stride] = lane_of(values, lane);
  }

  void read(int64_t offset, int32_t count, Value* to) const {
    int32_t i = 0;
    if constexpr (width > 1) {
      for (; stride == 1 && i + per_square <= count; i += per_square) {
        Vector square[width];
        for (int lane = 0; lane < width; ++lane)
          __builtin_memcpy(square + lane, starts[lane] + offset + i, sizeof(Vector));
        transpose(square);
        for (int row = 0; row < width; ++row) reinterpret_cast<Vector*>(to + i)[row] = square[row];
      }
    }
    for (; i < count; ++i) to[i] = (*this)(offset, i);
  }

  /// Writes `value(i)` to the rows whose bits are set in `lanes`.
  template <class Fetch>
  HOTLOOP_INLINE void write(int64_t offset, int32_t count, uint32_t lanes, Fetch value) const {
    int32_t i = 0;
    if constexpr (width > 1) {
      for (; stride == 1 && i + per_square <= count; i += per_square) {
        Vector square[width];
#pragma GCC unroll 16
        for (int k = 0; k < per_square; ++k) {
          Value each = value(i + k);
          square[k * width / per_square] = real_part(each);
          if constexpr (is_complex<T>) square[2 * k + 1] = each.im;
        }
        transpose(square);
#pragma GCC unroll 16
        for (int lane = 0; lane < width; ++lane) {
          if ((lanes >> lane & 1) != 0)
            __builtin_memcpy(starts[lane] + offset + i, square + lane, sizeof(Vector));
        }
      }
    }
    for (; i < count; ++i) {
      const Value each = value(i);
      for (int lane = 0; lane < width; ++lane) {
        if ((lanes >> lane & 1) != 0) set(offset, i, lane, each);
      }
    }
  }

 private:
  using Vector = RealOf<Value>;
  static constexpr int per_square = is_complex<T> ? width / 2 : width;
};

/// The caller's values of A, for consecutive systems. Lanes past the last system repeat it. They
/// are read twice, and in a scattered order, so vectors of them are first copied to `room`.
template <class T, class Value>
class Values {
 public:
  Values(const Solve& job, int64_t first, Value* room = nullptr) {
    if constexpr (is_vector) {
      LaneRows<T, Value> rows{{}, job.values.stride};
      for (int lane = 0; lane < rows.width; ++lane)
        rows.starts[lane] = job.values.row<T>(min_of(first + lane, job.systems - 1));
      rows.read(0, job.plan.matrix.nnz, room);
      data_ = room;
    } else {
      data_ = job.values.row<T>(first);
      stride_ = job.values.stride;
    }
  }

  HOTLOOP_INLINE Value operator()(int32_t position) const {
    return data_[is_vector ? position : position * stride_];
  }

 private:
  static constexpr bool is_vector = width_of<Value> > 1;

  const Value* data_;
  int64_t stride_ = 1;
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::sparse

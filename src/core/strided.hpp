// What kernels see of a view: its leading axes as one sequence of items, each an element or a row.
#pragma once

#include <type_traits>

#include "core/scalar.hpp"
#include "hotloop/core/view.hpp"

namespace hotloop {

/// Maps an item's row-major number to its offset in bytes. Axes that are evenly spaced have been
/// merged, so nearly every array costs one multiplication; a slice like x[:, :-1] adds a division.
class Layout {
 public:
  Layout() = default;
  Layout(const View& view, int leading_axes);

  HOTLOOP_INLINE int64_t offset(int64_t item) const {
    int64_t bytes = 0;
    HOTLOOP_ROLLED
    for (int axis = 0; axis < inner_axes_; ++axis) {
      const int64_t outer = item / inner_[axis].extent;
      bytes += (item - outer * inner_[axis].extent) * inner_[axis].stride;
      item = outer;
    }
    return bytes + item * stride_;
  }

  HOTLOOP_INLINE bool is_even() const { return inner_axes_ == 0; }
  HOTLOOP_INLINE int64_t even_stride() const { return stride_; }

  /// All strides ORed together: its lowest set bit is the alignment that they keep.
  uint64_t stride_bits() const;

 private:
  struct Axis {
    int64_t extent;
    int64_t stride;
  };

  int64_t stride_ = 0;
  int inner_axes_ = 0;
  Axis inner_[max_rank - 1] = {};  // Innermost first.
};

/// Evenly spaced items. `Void` is void or const void: the kernel, which knows the element type,
/// names it in `at`.
template <class Void>
struct Spaced {
  Void* data = nullptr;
  int64_t stride = 0;  ///< In bytes.

  Spaced() = default;
  HOTLOOP_INLINE Spaced(Void* data, int64_t stride) : data(data), stride(stride) {}
  explicit Spaced(const BasicView<Void>& view)
      : data(view.data), stride(view.shape[0] > 1 ? view.strides[0] * size_of(view.dtype) : 0) {}

  template <class T>
  HOTLOOP_INLINE auto* at(int64_t item) const {
    using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
    using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;
    return reinterpret_cast<Element*>(static_cast<Byte*>(data) + item * stride);
  }
};

using SpacedSource = Spaced<const void>;
using SpacedSink = Spaced<void>;

/// The same for any layout. Its divisions cost a kernel registers even where they are never run.
template <class Void>
struct Strided {
  Void* data = nullptr;
  Layout layout;

  template <class T>
  HOTLOOP_INLINE auto* at(int64_t item) const {
    return Spaced<Void>(data, 1).template at<T>(layout.offset(item));
  }

  /// For a layout that is known to be even, as that of one axis is.
  HOTLOOP_INLINE Spaced<Void> spaced() const { return {data, layout.even_stride()}; }

  /// Every item's address is a multiple of this number's lowest set bit.
  uint64_t address_bits() const { return reinterpret_cast<uintptr_t>(data) | layout.stride_bits(); }
};

using Source = Strided<const void>;
using Sink = Strided<void>;

template <class Void>
Strided<Void> elements_of(const BasicView<Void>& view) {
  return {view.data, Layout(view, view.rank())};
}

template <class Void>
Strided<Void> rows_of(const BasicView<Void>& view) {
  return {view.data, Layout(view, view.rank() - 1)};
}

/// An int32 or int64 array. The width is a run-time flag, which is free in a memory-bound kernel.
struct Indices {
  Source source;
  int64_t count = 0;
  bool wide = false;

  Indices() = default;
  explicit Indices(const View& view)
      : source(elements_of(view)), count(view.size()), wide(view.dtype == DType::int64) {}

  HOTLOOP_INLINE int64_t operator[](int64_t item) const { return read(source.at<char>(item)); }

  /// Calls `body(read)`, where `read(item)` is operator[], but compiled for this kind of array if
  /// it is a usual one. That is for loops that do little else.
  template <class Body>
  HOTLOOP_INLINE auto with_reader(Body body) const {
    const auto dense = [&]<class T>(T) {
      return body(
          [at = static_cast<const T*>(source.data)](int64_t i) -> int64_t { return at[i]; });
    };
    if (source.layout.is_even() && source.layout.even_stride() == (wide ? 8 : 4))
      return wide ? dense(int64_t{}) : dense(int32_t{});
    return body([this](int64_t i) { return (*this)[i]; });
  }

  /// operator[] for an array of one axis.
  HOTLOOP_INLINE int64_t listed(int64_t item) const { return read(source.spaced().at<char>(item)); }

 private:
  HOTLOOP_INLINE int64_t read(const void* at) const {
    return wide ? *static_cast<const int64_t*>(at) : *static_cast<const int32_t*>(at);
  }
};

}  // namespace hotloop

// Maps, masks and fields, as kernels see them. A pixel is a position's row-major number.
#pragma once

#include <bit>

#include "core/batch.hpp"
#include "core/fault.hpp"
#include "hotloop/match/fields.hpp"

namespace hotloop::match {

inline constexpr int64_t most_positions = int64_t{1} << 30;

struct Point {
  int32_t x;
  int32_t y;

  HOTLOOP_INLINE bool operator==(const Point& other) const { return x == other.x && y == other.y; }
  HOTLOOP_INLINE bool is_none() const { return (x & y) == -1; }
};

struct Extent {
  int32_t height = 0;
  int32_t width = 0;

  HOTLOOP_INLINE int32_t pixels() const { return height * width; }
  HOTLOOP_INLINE int32_t pixel(Point p) const { return p.y * width + p.x; }

  HOTLOOP_INLINE Point point(uint32_t pixel) const {
    const auto columns = static_cast<uint32_t>(width);
    return {static_cast<int32_t>(pixel % columns), static_cast<int32_t>(pixel / columns)};
  }

  HOTLOOP_INLINE bool holds(Point p, int32_t margin = 0) const {
    return (p.x >= margin) & (p.x < width - margin) & (p.y >= margin) & (p.y < height - margin);
  }

  /// first_near and last_near are the corners of the square around `p`, clipped to the extent.
  HOTLOOP_INLINE static Point first_near(Point p, int32_t radius) {
    return {max_of(p.x - radius, 0), max_of(p.y - radius, 0)};
  }

  HOTLOOP_INLINE Point last_near(Point p, int32_t radius) const {
    return {min_of(p.x + radius, width - 1), min_of(p.y + radius, height - 1)};
  }
};

/// An array of [channels, height, width], with strides in elements.
template <class Void>
struct Planes : Extent {
  Void* data = nullptr;
  DType dtype = DType::float32;
  int64_t channels = 0;
  int64_t channel_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int64_t batch_stride = 0;  ///< See core/batch.hpp.
  int64_t first_item = 0;    ///< Which of the caller's batch `data` points to.

  Planes() = default;

  /// The numbers say which axis of the view is which, or are -1 for one that it lacks.
  explicit Planes(const BasicView<Void>& view, int channel = 0, int row = 1, int column = 2)
      : data(view.data), dtype(view.dtype) {
    const auto size = [&](int axis) { return axis >= 0 ? view.shape[axis] : 1; };
    const auto stride = [&](int axis) { return axis >= 0 ? view.strides[axis] : 0; };
    height = static_cast<int32_t>(size(row));
    width = static_cast<int32_t>(size(column));
    channels = size(channel);
    channel_stride = stride(channel);
    row_stride = stride(row);
    column_stride = stride(column);
  }

  HOTLOOP_INLINE int64_t offset(Point p) const { return p.y * row_stride + p.x * column_stride; }

  template <class T>
  HOTLOOP_INLINE auto& at(int64_t channel, Point p) const {
    using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;
    return static_cast<Element*>(
        data)[batch_item() * batch_stride + channel * channel_stride + offset(p)];
  }

  /// Numbers something of this item, of which each has `count`, through the whole batch.
  HOTLOOP_INLINE int64_t in_batch(int64_t number, int64_t count) const {
    return (first_item + batch_item()) * count + number;
  }

  /// The same planes, for reading.
  Planes<const void> read_only() const { return std::bit_cast<Planes<const void>>(*this); }
};

using Map = Planes<const void>;
using MutableMap = Planes<void>;

template <class Body>
void with_map_type(DType dtype, Body body) {
  with_dtype<float, Float16, BFloat16>(dtype, body);
}

struct Mask {
  Map values;  ///< If null, every position is in the mask.
  double least = 0.1;

  /// Returns `body(holds)`, where `holds(p)` has no branch, so that many of its loads can overlap.
  template <class Body>
  HOTLOOP_INLINE auto with_test(Body body) const {
    if (values.data == nullptr) return body([](Point) { return true; });
    switch (values.dtype) {
      case DType::boolean:
      case DType::uint8: return body([&](Point p) { return values.at<std::uint8_t>(0, p) != 0; });
      case DType::float32: return body([&](Point p) { return values.at<float>(0, p) >= least; });
      case DType::float64: return body([&](Point p) { return values.at<double>(0, p) >= least; });
      case DType::float16:
        return body([&](Point p) { return widen(values.at<Float16>(0, p)) >= least; });
      default: return body([&](Point p) { return widen(values.at<BFloat16>(0, p)) >= least; });
    }
  }

  HOTLOOP_INLINE bool operator()(Point p) const {
    return with_test([p](auto holds) { return holds(p); });
  }
};

/// For each query position, the key position that it matches. The two channels are x and y.
struct Field : Map {
  Extent key;

  /// For a field of that type. A coordinate that does not fit stays outside every key.
  template <class T>
  HOTLOOP_INLINE Point entry(Point p) const {
    const auto coordinate = [&](int axis) {
      const T value = at<T>(axis, p);
      if constexpr (sizeof(T) == sizeof(int32_t)) {
        return value;
      } else {
        return static_cast<int32_t>(min_of(max_of(value, -largest<int32_t>), largest<int32_t>));
      }
    };
    return {coordinate(0), coordinate(1)};
  }

  HOTLOOP_INLINE Point operator()(Point p) const {
    return dtype == DType::int32 ? entry<int32_t>(p) : entry<int64_t>(p);
  }

  HOTLOOP_INLINE bool is_bad(Point match) const { return match.is_none() == key.holds(match); }

  /// A neighbour p + o that matches f(p + o) proposes f(p + o) - o as the match of p. Calls
  /// `body(proposal)` for the offsets o within ±radius, x outermost, where the neighbour is inside
  /// the field and the proposal inside the key. Returns false if it met a bad entry.
  template <class Body>
  HOTLOOP_INLINE bool for_each_proposal(Point p, int32_t radius, Body body) const {
    const Point first = first_near(p, radius);
    const Point last = last_near(p, radius);
    bool good = true;
    for (int32_t x = first.x; x <= last.x; ++x) {
      for (int32_t y = first.y; y <= last.y; ++y) {
        const Point match = (*this)({x, y});
        good &= !is_bad(match);
        if (!key.holds(match)) continue;
        const Point proposal{match.x - (x - p.x), match.y - (y - p.y)};
        if (key.holds(proposal)) body(proposal);
      }
    }
    return good;
  }
};

/// Planes in the workspace, with each pixel's channels side by side, as a field has them.
template <class T>
MutableMap planes_in(PerItem<T> memory, Extent extent, int64_t channels) {
  MutableMap planes(MutableView(memory.first, {extent.height, extent.width, channels}), 2, 0, 1);
  planes.batch_stride = memory.stride;
  return planes;
}

HOTLOOP_INLINE void set_entry(const MutableMap& field, Point p, Point match) {
  field.at<int32_t>(0, p) = match.x;
  field.at<int32_t>(1, p) = match.y;
}

/// The fault's value holds the entry's x and y, as the bits of a Point.
[[noreturn]] void throw_bad_entry(const FaultSite& site, int64_t pixel, int64_t value);

constexpr FaultSite field_site(const char* operation) {
  return {operation, "field", "key", throw_bad_entry};
}

}  // namespace hotloop::match

// Lets the CPU's vector loops take maps of any strides. A run is some consecutive pixels, which may
// span rows. One that is not contiguous in memory goes through a buffer.
#pragma once

#include "core/simd/row.hpp"
#include "match/maps.hpp"

namespace hotloop::match {
inline namespace HOTLOOP_ISA {

struct PixelRun {
  /// Buffers of this many stay in L1.
  static constexpr int32_t longest = 1024;

  int32_t first;
  int32_t count;

  /// Calls `body(point, done, length)` for the run's part of each row.
  template <class Body>
  HOTLOOP_INLINE void for_each_row(const Extent& extent, Body body) const {
    Point p = extent.point(first);
    for (int32_t done = 0; done < count; p = {0, p.y + 1}) {
      const int32_t length = min_of(count - done, extent.width - p.x);
      body(p, done, length);
      done += length;
    }
  }

  /// The run's values: where they lie, or else in `buffer`.
  template <class T>
  const T* read(const Map& map, int64_t channel, T* buffer) const {
    if (is_contiguous_in(map)) return &map.at<T>(channel, map.point(first));
    for_each_row(map, [&](Point p, int32_t done, int32_t length) {
      const T* const from = &map.at<T>(channel, p);
      for (int64_t i = 0, step = map.column_stride; i < length; ++i)
        buffer[done + i] = from[i * step];
    });
    return buffer;
  }

  /// Calls `fill(values)`, which is to write the run's values side by side.
  template <class T, class Fill>
  HOTLOOP_INLINE void write(const MutableMap& map, int64_t channel, Fill fill) const {
    T buffer[longest];
    const bool is_direct = is_contiguous_in(map);
    fill(is_direct ? &map.at<T>(channel, map.point(first)) : buffer);
    if (is_direct) return;
    for_each_row(map, [&](Point p, int32_t done, int32_t length) {
      T* const to = &map.at<T>(channel, p);
      for (int64_t i = 0, step = map.column_stride; i < length; ++i)
        to[i * step] = buffer[done + i];
    });
  }

  /// A byte for each pixel, which is 0 outside the mask.
  const std::uint8_t* read(const Mask& mask, std::uint8_t* buffer) const {
    if (size_of(mask.values.dtype) == 1) return read(mask.values, 0, buffer);
    for_each_row(mask.values, [&](Point p, int32_t done, int32_t length) {
      for (int32_t i = 0; i < length; ++i) buffer[done + i] = mask({p.x + i, p.y}) ? 1 : 0;
    });
    return buffer;
  }

  const Point* read(const Field& field, Point* buffer) const {
    if (field.dtype == DType::int32 && field.channel_stride == 1 && is_contiguous_in(field, 2))
      return reinterpret_cast<const Point*>(&field.at<int32_t>(0, field.point(first)));
    for_each_row(field, [&](Point p, int32_t done, int32_t length) {
      for (int32_t i = 0; i < length; ++i) buffer[done + i] = field({p.x + i, p.y});
    });
    return buffer;
  }

 private:
  HOTLOOP_INLINE bool is_contiguous_in(const auto& map, int64_t step = 1) const {
    return map.column_stride == step &&
           (map.row_stride == step * map.width || map.point(first).x + count <= map.width);
  }
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::match

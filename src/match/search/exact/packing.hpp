// How a CPU makes the copies of packed.hpp. Only nearest.cpu.cpp includes it.
//
// For small maps of many channels this is a large part of a search, so it works on vectors of
// positions. Each lane sums its own position's squares, in the order of the channels.
#pragma once

#include "core/atomic.hpp"
#include "core/interrupt.hpp"
#include "core/simd/cache.hpp"
#include "core/simd/row.hpp"
#include "match/search/exact/packed.hpp"

namespace hotloop::match {
inline namespace HOTLOOP_ISA {

/// The bits of the largest finite magnitude among `count` values.
template <class T>
uint32_t peak_of(const T* values, int64_t count, int64_t stride) {
  using Bits = simd::Vec<uint32_t>;
  Bits peaks = {};
  uint32_t peak = 0;
  simd::for_each_vector<float>(stride == 1 ? count : 0, [&](auto at) {
    peaks = max_of(peaks, finite_magnitudes(bits_as<Bits>(at.load(values))));
  });
  for (int64_t i = 0; stride != 1 && i < count; ++i)
    peak = max_of(peak, finite_magnitude(widen(values[i * stride])));
  return max_of(peak, simd::max(peaks));
}

/// Raises the map's peak. It reads rows of one channel, or whole pixels if those are contiguous.
template <class T>
void find_peak(int threads, const Packed& packed) {
  const Map& map = packed.map;
  const bool by_pixels = map.channel_stride == 1 && map.channels >= simd::lanes<float> / 2;
  const int64_t length = by_pixels ? map.channels : map.width;
  const int64_t lines = (by_pixels ? map.width : map.channels) * map.height;
  parallel_for(threads, length > 0 ? lines : 0, grain_for(length * sizeof(T)), [&](Piece piece) {
    uint32_t peak = 0;
    for (int64_t line = piece.begin; line < piece.end; ++line) {
      const T& first =
          by_pixels ? map.at<T>(0, map.point(line))
                    : map.at<T>(line / map.height, {0, static_cast<int32_t>(line % map.height)});
      peak = max_of(peak, peak_of(&first, length, by_pixels ? 1 : map.column_stride));
    }
    atomic_raise(packed.peak.get(), peak);
  });
}

/// Fills and describes a vector of positions. A panel is one position, or whole vectors of them.
template <class T>
void pack_vector(const Packed& packed, int32_t first) {
  constexpr int lanes = simd::lanes<float>;
  // Channels are gathered this many at a time, since a vector cannot be loaded at once from stores
  // that are still in flight.
  constexpr int depth = 32;
  const Map& map = packed.map;
  const int count = min_of(lanes, packed.stored - first);
  const T* pixels[lanes];
  for (int lane = 0; lane < count; ++lane) {
    const Point p = packed.pixel_at(first + lane);
    pixels[lane] = map.holds(p) ? &map.at<T>(0, p) : nullptr;
  }
  const float factor = packed.scale();
  float* const to = packed.values_at(first);
  T gathered[depth][lanes] = {};
  float scaled[depth][lanes];
  double squares[lanes] = {};
  for (int64_t done = 0; done < map.channels; done += depth) {
    const auto channels = static_cast<int>(min_of<int64_t>(map.channels - done, depth));
    for (int lane = 0; lane < count; ++lane) {
      for (int c = 0; pixels[lane] != nullptr && c < channels; ++c)
        gathered[c][lane] = pixels[lane][(done + c) * map.channel_stride];
    }
    for (int c = 0; c < channels; ++c) {
      const simd::Vec<float> values = factor * simd::load(gathered[c]);
      simd::store(scaled[c], values);
      if (packed.panel > 1) simd::store(to + (done + c) * packed.panel, values);
    }
    for (int c = 0; c < channels; ++c) {
      for (int lane = 0; lane < lanes; ++lane)
        squares[lane] += double{scaled[c][lane]} * scaled[c][lane];
    }
    for (int lane = 0; packed.panel == 1 && lane < count; ++lane) {
      for (int c = 0; c < channels; ++c) to[lane * map.channels + done + c] = scaled[c][lane];
    }
  }
  for (int lane = 0; lane < count; ++lane) packed.describe(first + lane, squares[lane]);
}

/// Makes the whole copy, once the peak is known.
template <class T>
void pack(int threads, const Packed& packed) {
  const auto for_every = [&](int step, int64_t bytes, auto body) {
    const int64_t grain = round_up(grain_for(bytes), simd::lanes<float>);
    interruptible_for(threads, packed.stored, grain, [&](Piece piece) {
      for (int64_t i = piece.begin; i < piece.end; i += step) body(static_cast<int32_t>(i));
    });
  };
  for_every(simd::lanes<float>, packed.map.channels * int64_t{sizeof(float)},
            [&](int32_t first) { pack_vector<T>(packed, first); });
  for_every(1, simd::cache_line, [&](int32_t position) { packed.measure(position); });
}

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::match

// A map, copied into the form that the search reads.
//
// Each channel is one cyclic run of floats: rows follow one another with a gap of zeros between
// them, and a gap of zero rows comes before the first. The patch centred on (x, y) then starts at
// position y * pitch + x, and its tap (i, j) is i + j * pitch further on, with no test for borders.
//
// Values are multiplied by a power of two that brings the largest to about 2^48, so that no sum of
// products overflows and few underflow, whatever the scale of the input.
#pragma once

#include "core/arena.hpp"
#include "hotloop/match.hpp"

namespace hotloop::match {

/// The longest run that the search reads at once. Each channel's start is repeated for this long
/// after its end, so that no run has to wrap.
inline constexpr int longest_run = 128;

/// Runs start on multiples of this, which is 16 bytes.
inline constexpr int run_alignment = 4;

struct Packed {
  const float* source;
  int64_t strides[3];
  int64_t channels;
  int32_t height;
  int32_t width;
  int32_t radius;
  int32_t pitch;
  int32_t length;         ///< Positions in one cycle.
  int32_t least_scaling;  ///< The range of the power of two.
  int32_t most_scaling;

  uint32_t* peak = nullptr;  ///< The bits of the largest finite magnitude.
  float* values = nullptr;   ///< [channels, plane()]
  double* energy = nullptr;  ///< [length] The sum of squares over the channels.
  float* norms = nullptr;    ///< [length] Of the patch that starts here; NaN where none does.

  Packed(const View& map, const NearestOptions& options);

  HOTLOOP_INLINE void take_memory(Arena& arena) {
    values = arena.take<float>(channels * plane());
    energy = arena.take<double>(length);
    norms = arena.take<float>(length);
  }

  HOTLOOP_INLINE int64_t plane() const { return int64_t{length} + longest_run; }

  /// `rows` rows on from a position, around the cycle.
  HOTLOOP_INLINE int32_t below(int64_t position, int64_t rows) const {
    return static_cast<int32_t>((position + rows * pitch) % length);
  }

  HOTLOOP_INLINE float at(int64_t channel, int64_t y, int64_t x) const {
    return source[channel * strides[0] + y * strides[1] + x * strides[2]];
  }

  /// Magnitudes order as their bits do. NaN and infinity count as 0.
  HOTLOOP_INLINE static uint32_t finite_magnitude(float value) {
    const uint32_t bits = bits_as<uint32_t>(value) & 0x7FFFFFFF;
    return bits < 0x7F800000 ? bits : 0;
  }

  HOTLOOP_INLINE float scale() const {
    const int32_t peak_exponent = static_cast<int32_t>(*peak >> 23) - 127;
    return bits_as<float>((greater(lesser(48 - peak_exponent, most_scaling), least_scaling) + 127)
                          << 23);
  }

  /// Fills one position of every channel, and its energy.
  HOTLOOP_INLINE void pack(int64_t position) const {
    const auto cyclic = static_cast<int32_t>(position % length);
    const int32_t y = cyclic / pitch - radius;
    const int32_t x = cyclic % pitch - radius;
    const bool inside = y >= 0 && x >= 0 && x < width;
    const float factor = scale();
    double sum = 0;
    for (int64_t channel = 0; channel < channels; ++channel) {
      const float value = inside ? factor * at(channel, y, x) : 0;
      values[channel * plane() + position] = value;
      sum += double{value} * value;
    }
    if (position < length) energy[position] = sum;
  }

  HOTLOOP_INLINE void measure(int32_t position) const {
    if (position / pitch >= height || position % pitch >= width) {
      norms[position] = not_a_number<float>;
      return;
    }
    double sum = 0;
    for (int32_t j = 0; j <= 2 * radius; ++j) {
      const int32_t start = below(position, j);
      for (int32_t i = start; i <= start + 2 * radius; ++i)
        sum += energy[i < length ? i : i - length];
    }
    norms[position] = static_cast<float>(square_root(sum));
  }
};

}  // namespace hotloop::match

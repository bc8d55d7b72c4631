// A map, copied into the form that the sweeps read.
//
// Its positions form one cycle. Each row of pixels has a gap of zeros before it, and rows of zeros
// come before the first. Since the cycle wraps, the same gaps pad the right and the bottom. For a
// map 3 wide and 2 high, and patches of radius 1:
//
//   position 0   . . . .
//            4   . a b c     The patch centred on a starts at position 0, and that on f at 6.
//            8   . d e f
//           12   . . . .     From here on, the start of the cycle is repeated.
//
// The patch centred on (x, y) starts at position y * pitch + x, and its tap (i, j) is i + j * pitch
// further on, with no test for borders. The repeated part lets a run be read without wrapping.
//
// Values are multiplied by a power of two that brings the largest to about 2^48, so that no sum of
// products overflows and few underflow, whatever the scale of the input.
#pragma once

#include "core/arena.hpp"
#include "match/search/patch_scorer.hpp"

namespace hotloop::match {

/// The bits of |value|, which order as the magnitudes do. NaN and infinity count as 0.
template <class Bits>
HOTLOOP_INLINE Bits finite_magnitudes(Bits of_values) {
  const Bits bits = of_values & 0x7FFFFFFF;
  return bits < 0x7F800000 ? bits : Bits{};
}

HOTLOOP_INLINE uint32_t finite_magnitude(float value) {
  return finite_magnitudes(bits_as<uint32_t>(value));
}

/// The power of two that gives `peak` the exponent `target`, clamped to between 2^least and 2^most.
HOTLOOP_INLINE float scale_for(uint32_t peak, int32_t target, int32_t least, int32_t most) {
  const int32_t exponent = static_cast<int32_t>(peak >> 23) - 127;
  return bits_as<float>((max_of(min_of(target - exponent, most), least) + 127) << 23);
}

struct Packed {
  /// How many positions share a flag of `busy`.
  static constexpr int group = 8;
  /// Stored in place of a cut patch's norm, which depends on the patch that it is compared with.
  static constexpr float cut = -1;

  Map map;
  Mask mask;
  int32_t radius;
  int32_t step;
  bool cuts;  ///< Whether taps outside a map are left out, instead of counting as zeros.
  int32_t least_scaling;  ///< The limits of the exponent of scale().
  int32_t most_scaling;

  int32_t pitch = 0;
  int32_t descent = 0;  ///< How far a sweep's run moves for each row. It is the pitch, or 0.
  int32_t cycle_rows = 0;
  int32_t length = 0;  ///< Positions in one cycle.
  int32_t stored = 0;  ///< Positions in memory, the repeated ones included.
  int32_t panel = 0;   ///< How many positions of one channel lie side by side.

  PerItem<uint32_t> peak;    ///< The bits of the largest finite magnitude.
  PerItem<float> values;     ///< [stored / panel, channels, panel]
  PerItem<uint32_t> inside;  ///< [stored] All ones at a pixel, and 0 in the gaps.
  PerItem<double> energy;    ///< [length] The sum of squares over the channels.
  PerItem<float> norms;      ///< [stored] Of the patch that starts here; NaN if it is closed.
  PerItem<uint8_t> busy;     ///< [stored / group] Whether an open patch starts in the group.

  Packed(const Map& map, const Mask& mask, const PatchScorer& scorer);

  /// Positions are 32-bit, and the padded count must leave room for a run past the end.
  static bool can_hold(const Extent& map, int radius);

  /// Rows start on multiples of `alignment`. A `panel_width` of 0 makes each channel one plane.
  void lay_out(Arena& arena, int alignment, int longest_run, int panel_width);

  /// For keys of one pixel, once they are laid out. Those need no rows above or below, so their
  /// runs can stay where they are as a sweep goes down, and their rows need no gaps to be aligned.
  void close_gaps(int alignment);

  HOTLOOP_INLINE float scale() const { return scale_for(*peak, 48, least_scaling, most_scaling); }
  HOTLOOP_INLINE int32_t position(Point p) const { return p.y * pitch + p.x; }
  HOTLOOP_INLINE Point point(int32_t position) const {
    return Extent{0, pitch}.point(static_cast<uint32_t>(position) % length);
  }

  /// The position that is some rows below another, wrapping around the cycle.
  HOTLOOP_INLINE int32_t below(int32_t position, uint32_t rows) const {
    const int32_t further = position + static_cast<int32_t>(rows % cycle_rows) * descent;
    return further < length ? further : further - length;
  }

  HOTLOOP_INLINE int32_t next_row(int32_t position) const {
    return position + descent - (position + descent >= length ? length : 0);
  }

  /// False only if no patch of a run is open.
  HOTLOOP_INLINE bool is_busy(int32_t first, int32_t count) const {
    uint8_t any = 0;
    HOTLOOP_ROLLED
    for (int32_t i = first / group; i <= (first + count - 1) / group; ++i) any |= busy[i];
    return any != 0;
  }

  /// The pixel whose values a position holds. In a gap it is outside the map.
  HOTLOOP_INLINE Point pixel_at(int32_t position) const {
    const Point p = point(position);
    return {p.x - radius, p.y - radius};
  }

  /// A position's first channel. The others follow it, `panel` apart.
  HOTLOOP_INLINE float* values_at(int32_t position) const {
    return values + int64_t{position / panel} * panel * map.channels + position % panel;
  }

  /// Records what is known of a position, once its values are copied and their squares summed.
  HOTLOOP_INLINE void describe(int32_t position, double squares) const {
    inside[position] = map.holds(pixel_at(position)) ? ~0U : 0;
    if (position < length) energy[position] = squares;
    if (position % group == 0) busy[position / group] = 0;
  }

  /// Finds a patch's norm, and so must wait until every position has been described. A NaN norm is
  /// stored as infinity, which leaves NaN to mean closed.
  HOTLOOP_INLINE void measure(int32_t position) const {
    const Point p = point(position);
    norms[position] = not_a_number<float>;
    if (!map.holds(p) || !mask(p)) return;
    busy[position / group] = 1;
    norms[position] =
        cuts && !map.holds(p, radius) ? cut : min_of(infinity<float>, norm(p, taps_inside(p)));
  }

  /// A rectangle of taps, as offsets from the centre.
  struct Taps {
    Point first;
    Point last;  ///< A limit: it may lie between two taps.
  };

  HOTLOOP_INLINE Taps taps_inside(Point p) const {
    const auto first = [&](int32_t at) {
      return at >= radius ? -radius : round_up(radius - at, step) - radius;
    };
    return {{first(p.x), first(p.y)},
            {min_of(radius, map.width - 1 - p.x), min_of(radius, map.height - 1 - p.y)}};
  }

  HOTLOOP_INLINE float norm(Point p, const Taps& taps) const {
    const double* const centre = energy + position({p.x + radius, p.y + radius});
    double sum = 0;
    HOTLOOP_ROLLED
    for (int32_t dy = taps.first.y; dy <= taps.last.y; dy += step) {
      HOTLOOP_ROLLED
      for (int32_t dx = taps.first.x; dx <= taps.last.x; dx += step) sum += centre[dy * pitch + dx];
    }
    return static_cast<float>(square_root(sum));
  }
};

}  // namespace hotloop::match

// The operations on fields. All but vote are made of steps. A step is a grid of independent items,
// layers() by pixels(), and `job(T{}, layer, pixel)` does one of them, where T is the element type
// of its map. A back end only has to loop over the grid. Fetch and Blend do little but move
// values, so each back end has loops of its own for those two.
#pragma once

#include <variant>

#include "core/arena.hpp"
#include "core/backend.hpp"
#include "core/interrupt.hpp"
#include "match/blocked_map.hpp"
#include "match/search/starts.hpp"

namespace hotloop::match {

/// An element that is only copied. It is one word, or for a complex number two.
template <class Word, int Count = 1>
struct Opaque {
  Word words[Count];

  HOTLOOP_INLINE static Opaque of(uint64_t bits) {
    Opaque element;
    for (Word& word : element.words) word = static_cast<Word>(bits);
    return element;
  }
};

/// The step of neighbours, and with a radius of 0, of warp.
struct Fetch {
  Map map;
  Field field;
  MutableMap out;
  int64_t tap_stride;
  int32_t radius;
  uint64_t spoilt;  ///< The bits that a bad entry gives: NaN's, or for an integer 0.

  HOTLOOP_INLINE int64_t side() const { return 2 * int64_t{radius} + 1; }
};

struct Blend {
  Map map;
  Map other;
  Mask mask;
  float alpha;
  MutableMap out;

  template <class Floats>
  HOTLOOP_INLINE Floats mix(Floats a, Floats b) const {
    return alpha * a + (1 - alpha) * b;
  }
};

/// Coverage has two steps: Uncover clears the output, and Cover marks the matches in it.
struct Uncover {
  MutableMap out;

  static int64_t layers() { return 1; }
  int32_t pixels() const { return out.pixels(); }
  HOTLOOP_INLINE void operator()(float, int64_t, int32_t pixel) const {
    out.at<bool>(0, out.point(pixel)) = false;
  }
};

struct Cover {
  Field field;
  Mask mask;
  MutableMap out;
  int32_t radius;

  static int64_t layers() { return 1; }
  int32_t pixels() const { return field.pixels(); }

  HOTLOOP_INLINE void operator()(float, int64_t, int32_t pixel) const {
    const Point p = field.point(pixel);
    const Point match = field(p);
    if (!out.holds(match) || !mask(p)) return;
    const Point first = Extent::first_near(match, radius);
    const Point last = out.last_near(match, radius);
    InterruptPoller poller;
    for (int32_t y = first.y; y <= last.y; ++y) {
      for (int32_t x = first.x; x <= last.x; ++x) out.at<bool>(0, {x, y}) = true;
      poller.did(last.x - first.x + 1);
    }
  }
};

struct Upsample {
  Field field;
  MutableMap out;
  Extent new_key;

  static int64_t layers() { return 1; }
  int32_t pixels() const { return out.pixels(); }

  HOTLOOP_INLINE void operator()(float, int64_t, int32_t pixel) const {
    const Point p = out.point(pixel);
    const Axis x(p.x, field.width, out.width);
    const Axis y(p.y, field.height, out.height);
    const Point match = field({x.cell, y.cell});
    if (!field.key.holds(match)) return set_entry(out, p, match.is_none() ? match : Point{});
    set_entry(out, p,
              {x.scale(match.x, field.key.width, new_key.width),
               y.scale(match.y, field.key.height, new_key.height)});
  }

 private:
  /// The centre of a new position lies `part / whole` of the way through the old position `cell`.
  struct Axis {
    int64_t whole;
    int64_t part;
    int32_t cell;

    HOTLOOP_INLINE Axis(int64_t p, int64_t old_size, int64_t new_size)
        : whole(2 * new_size),
          part((2 * p + 1) * old_size % whole),
          cell(static_cast<int32_t>((2 * p + 1) * old_size / whole)) {}

    // Dividing in two steps gives the same floor, and keeps to 64 bits.
    HOTLOOP_INLINE int32_t scale(int64_t match, int64_t key_size, int64_t new_key_size) const {
      return static_cast<int32_t>((match * new_key_size + part * new_key_size / whole) / key_size);
    }
  };
};

/// One iteration of smooth.
struct SmoothSweep {
  Map map;
  Field field;
  Mask mask;
  MutableMap out;
  int32_t radius;
  /// Only the last iteration replaces a bad entry. Until then it stays bad, and so proposes
  /// nothing.
  bool last;

  static int64_t layers() { return 1; }
  int32_t pixels() const { return field.pixels(); }

  template <class T>
  HOTLOOP_INLINE void operator()(T, int64_t, int32_t pixel) const {
    const Point p = field.point(pixel);
    Point best = field(p);
    if (!field.key.holds(best) || !mask(p))
      return set_entry(out, p, last && field.is_bad(best) ? Point{} : best);
    double least = infinity<double>;
    Point previous{-1, -1};
    InterruptPoller poller;
    field.for_each_proposal(p, radius, [&](Point candidate) __attribute__((always_inline)) {
      poller.did(1);
      // In a coherent field most proposals repeat the one before.
      if (!field.key.holds(candidate, radius) || map.pixel(candidate) == map.pixel(previous))
        return;
      previous = candidate;
      const double total = distances<T>(p, candidate, poller);
      if (total < least) best = candidate;
      least = min_of(least, total);
    });
    set_entry(out, p, best);
  }

 private:
  template <class T>
  HOTLOOP_INLINE double distances(Point p, Point candidate, InterruptPoller& poller) const {
    double total = 0;
    double distance = 0;
    int32_t previous = -1;
    field.for_each_proposal(p, radius, [&](Point other) __attribute__((always_inline)) {
      if (map.pixel(other) != previous) {
        double squares = 0;
        for (int64_t c = 0; c < map.channels; ++c) {
          const double gap = double{widen(map.at<T>(c, candidate))} - widen(map.at<T>(c, other));
          squares += gap * gap;
        }
        distance = square_root(squares);
        previous = map.pixel(other);
        poller.did(map.channels);
      }
      total += distance;
    });
    return total;
  }
};

/// Clears the matches that the search the other way does not return. A layer is one of the k.
struct KeepMutual {
  MutableMap field;
  MutableMap score;  ///< Its channels are the k.
  int64_t place_stride;
  Field back;

  int64_t layers() const { return score.channels; }
  int32_t pixels() const { return field.pixels(); }

  HOTLOOP_INLINE void operator()(float, int64_t place, int32_t pixel) const {
    const Point p = field.point(pixel);
    int32_t& x = (&field.at<int32_t>(0, p))[place * place_stride];
    int32_t& y = (&field.at<int32_t>(1, p))[place * place_stride];
    if (x < 0 || back({x, y}) == p) return;
    x = y = -1;
    score.at<float>(place, p) = not_a_number<float>;
  }
};

/// Throws for a field's first bad entry, or on a GPU records it.
struct CheckField {
  Field field;
  const FaultSite* site;
};

using Step = std::variant<CheckField, Fetch, Blend, Uncover, Cover, Upsample, SmoothSweep,
                          KeepMutual, CountOpenKeys, DrawStarts>;

/// Calls `body(T{})` with the type that a step's items take.
template <class Job, class Body>
void with_step_type(const Job& job, Body body) {
  if constexpr (requires { job.map; }) {
    with_map_type(job.map.dtype, body);
  } else {
    body(float{});
  }
}

template <class Body>
void with_step_type(const Fetch& job, Body body) {
  if (job.map.dtype == DType::complex64) return body(Opaque<uint32_t, 2>{});
  switch (size_of(job.map.dtype)) {
    case 1: return body(Opaque<std::uint8_t>{});
    case 2: return body(Opaque<std::uint16_t>{});
    case 4: return body(Opaque<uint32_t>{});
    case 8: return body(Opaque<uint64_t>{});
    default: return body(Opaque<uint64_t, 2>{});
  }
}

template <Isa isa>
void take(Cpu<isa> cpu, const Step& step);
void take(const Cuda& gpu, const Step& step);
void move_values(const Cuda& gpu, const Fetch& job);
void move_values(const Cuda& gpu, const Blend& job);

struct Vote {
  BlockedMap source;  ///< Block-major, so that the channel block in use stays in the cache.
  Field field;
  MutableMap out;
  int32_t radius;

  /// Calls `add(pixel of the source)` for each vote, and returns what to divide their sum by.
  template <class Add>
  HOTLOOP_INLINE float count(int32_t pixel, Add add) const {
    int votes = 0;
    const bool good = field.for_each_proposal(field.point(pixel), radius, [&](Point from) {
      add(field.key.pixel(from));
      ++votes;
    });
    return good ? static_cast<float>(max_of(votes, 1)) : not_a_number<float>;
  }
};

template <Isa isa>
void take(Cpu<isa> cpu, const Vote& job);
void take(const Cuda& gpu, const Vote& job);

}  // namespace hotloop::match

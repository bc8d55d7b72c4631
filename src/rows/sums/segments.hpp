// Pooling rows by segments, in a time that follows the work however uneven the segments are. Every
// sum in this family is one: a list of terms, in which a segment is a bag, or a run of equal ids
// after a sort. It is Merrill and Garland's "Merge-based parallel sparse matrix-vector
// multiplication" (2016), changed so that a segment's bits do not depend on its neighbours.
//
// Terms and segments' ends are laid along a line of *places*, which is divided into equal
// *windows*, one for each worker. A short segment goes whole to the window where it starts. A long
// one is divided into *stretches*, counted from its own start, and each of those goes to the window
// where it starts. With stretches and windows of four:
//
//   windows     | . . . . | . . . . | . . . . | . . . . |
//   segments      a a b b   b c c c   c c c c   c c d d
//   workers       0 0 0 0   0 1 1 1   1 2 2 2   2 3 3 3        c has three stretches
//
// A stretch's pool is left in a *slot*. Those of one segment are then combined as a tree: whichever
// worker finishes last in a group adds up the group, in order, and goes on to the next level. No
// worker waits, and no order depends on timing.
//
// A kind of segments supplies:
//
//   places()           the length of the line
//   holding(place)     the segment there, with the position of the place's term in it
//   after(cut)         the start of the next segment. One past the last has a higher number still
//   locate(i, from)    the Membership of term i, whose segment is `from` or a later one
#pragma once

#include "core/scalar.hpp"

namespace hotloop::rows {

/// Where one worker's terms end and the next one's start, and the segment that comes next there.
struct alignas(16) Cut {
  int64_t position;
  int64_t segment;
  int64_t begin;
  int64_t end;

  HOTLOOP_INLINE bool is_inside() const { return position > begin; }

  HOTLOOP_INLINE bool precedes(const Cut& other) const {
    return segment < other.segment || position < other.position;
  }
};

struct Membership {
  int64_t segment;
  bool is_last;
};

/// Stretches whose pools are added up together: `count` of them, `step` apart.
struct Group {
  int64_t first;
  int64_t step;
  int count;
  int64_t counter;  ///< One that no other group has, below Stretches::counters().
};

class Stretches {
 public:
  static constexpr int most_shift = 10;
  static constexpr int longest = 1 << most_shift;

  /// For a list of `terms` rows of `dim` elements.
  HOTLOOP_INLINE Stretches(int64_t terms, int64_t dim)
      : terms_(terms), shift_(dim <= most_narrow_dim ? least_shift + 1 : least_shift) {
    while (shift_ < most_shift && (terms >> shift_) * dim > ample_elements) ++shift_;
  }

  HOTLOOP_INLINE int64_t length() const { return int64_t{1} << shift_; }
  HOTLOOP_INLINE int64_t counters() const { return terms_ > length() ? (terms_ >> shift_) + 1 : 0; }
  HOTLOOP_INLINE int64_t slots() const { return 2 * counters(); }

  /// The first start of a segment or a stretch that is not before a place.
  template <class Segments>
  HOTLOOP_INLINE Cut cut_at(const Segments& segments, int64_t place) const {
    Cut cut = segments.holding(place);
    cut.position = cut.begin + ((cut.position - cut.begin + length() - 1) >> shift_ << shift_);
    return !cut.is_inside() || cut.position < cut.end ? cut : segments.after(cut);
  }

  HOTLOOP_INLINE int64_t number_of(const Cut& cut) const {
    return (cut.position - cut.begin) >> shift_;
  }

  /// Within any length() terms, at most one first stretch starts, and at most one later one.
  HOTLOOP_INLINE int64_t slot(const Cut& segment, int64_t stretch) const {
    return 2 * ((segment.begin >> shift_) + stretch) + (stretch == 0 ? 1 : 0);
  }

  /// Takes a finished stretch up its segment's tree. `meet(own, group)` says that the stretch `own`
  /// has its pool. If it is the group's last to say so, it combines the group's pools as that of
  /// the first, and returns true. Returns whether the caller ends with the whole segment's pool.
  template <class Meet>
  HOTLOOP_INLINE bool climb(const Cut& segment, int64_t own, Meet meet) const {
    const int64_t last = (segment.end - segment.begin - 1) >> shift_;
    for (int level = 0; last >> level > 0; level += group_shift) {
      const int64_t first = own >> (level + group_shift) << (level + group_shift);
      const int64_t step = int64_t{1} << level;
      const auto count = static_cast<int>(min_of(((last - first) >> level) + 1, 1 << group_shift));
      // A stretch is the first of groups on several levels, but the second of only one.
      const int64_t counter = (segment.begin >> shift_) + first + step;
      if (count > 1 && !meet(own, Group{first, step, count, counter})) return false;
      own = first;
    }
    return true;
  }

 private:
  // Short stretches spread a small job over more workers, and are summed more accurately. They are
  // made longer where their slots would take much memory, and for rows so narrow that the tree
  // would cost as much as the terms.
  static constexpr int least_shift = 7;
  static constexpr int64_t ample_elements = 1 << 24;
  static constexpr int64_t most_narrow_dim = 32;
  static constexpr int group_shift = 5;

  int64_t terms_;
  int shift_;
};

/// Whether a later value replaces the greatest so far. The first NaN stays. Scalars or vectors.
template <class T>
HOTLOOP_INLINE auto beats(T value, T best) {
  // NOLINTNEXTLINE(misc-redundant-expression): only NaN differs from itself.
  return (value > best) | ((value != value) & (best == best));
}

/// Whether a term is one of those that gave a maximum.
template <class T>
HOTLOOP_INLINE bool attains(T value, T best) {
  // NOLINTNEXTLINE(misc-redundant-expression)
  return (value == best) | (value != value);
}

/// What a maximum notes beside each of its entries.
enum class Marks : std::uint8_t { none, winners, ties };

}  // namespace hotloop::rows

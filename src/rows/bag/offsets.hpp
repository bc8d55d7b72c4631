// Where bags start and end among the ids. They are segments, as sums/segments.hpp has them: bag b
// takes the places from offsets[b] + b on, one for each id and one for its end.
#pragma once

#include "core/strided.hpp"
#include "rows/sums/segments.hpp"

namespace hotloop::rows {

struct Offsets {
  Indices given;
  int64_t count;  ///< One more than there are bags, whether or not the caller has listed the last.
  int64_t ids;
  int64_t last_start;  ///< The most that the first may be.
  int64_t implied;     ///< The first offset that is not given.
  int64_t step = 0;    ///< Between those that are not.

  Offsets(const View& offsets, int64_t ids, bool last_is_implied, bool starts_at_zero)
      : given(offsets),
        count(given.count + (last_is_implied ? 1 : 0)),
        ids(ids),
        last_start(starts_at_zero ? 0 : ids),
        implied(ids) {}

  /// Bags that all have one length.
  Offsets(int64_t bags, int64_t length)
      : count(bags + 1), ids(bags * length), last_start(0), implied(0), step(length) {}

  HOTLOOP_INLINE int64_t bags() const { return count - 1; }

  HOTLOOP_INLINE int64_t operator[](int64_t i) const {
    return i < given.count ? given.listed(i) : implied + (i - given.count) * step;
  }

  HOTLOOP_INLINE bool is_outside(int64_t i) const {
    return (*this)[i] < 0 || (*this)[i] > (i == 0 ? last_start : ids);
  }

  HOTLOOP_INLINE bool is_bad(int64_t i) const {
    return is_outside(i) || (i > 0 && (*this)[i] < (*this)[i - 1]);
  }

  /// Whether an offset falls or turns negative after any of `first`, `first + apart` and so on, up
  /// to `end`. It has no branch for each. The call that starts at 0 also checks the two ends,
  /// between which offsets that never fall must lie. So if calls together cover 0 up to `count`,
  /// one returns true exactly if some offset is bad.
  HOTLOOP_INLINE bool has_bad(int64_t first, int64_t end, int64_t apart = 1) const {
    const uint64_t signs = given.with_reader([=, last = min_of(end, given.count - 1)](auto read) {
      uint64_t found = 0;
      for (int64_t i = first; i < last; i += apart)
        found |= read(i + 1) | (uint64_t{0} + read(i + 1) - read(i));
      return found;
    });
    return signs >> 63 != 0 || (first == 0 && (is_bad(0) || is_bad(bags())));
  }

  /// The bag of the id at a position: -1 before the first, and bags() after the last. With bad
  /// offsets it is still one of those numbers.
  HOTLOOP_INLINE int64_t bag_of(int64_t position) const {
    return last_up_to(position, ids, [&](int64_t bag) { return (*this)[bag]; });
  }

  HOTLOOP_INLINE int64_t places() const { return ids + bags(); }

  HOTLOOP_INLINE Cut holding(int64_t place) const {
    const auto start = [&](int64_t bag) { return (*this)[bag] + bag; };
    Cut cut = start_of(max_of<int64_t>(last_up_to(place, places(), start), 0));
    if (cut.segment < bags()) cut.position = max_of(cut.begin, place - cut.segment);
    return cut;
  }

  HOTLOOP_INLINE Cut after(const Cut& cut) const { return start_of(cut.segment + 1); }

  HOTLOOP_INLINE Membership locate(int64_t i, int64_t from) const {
    const int64_t bag = gallop(from, bags(), [&](int64_t b) { return (*this)[b + 1] > i; });
    return {bag, (*this)[bag + 1] == i + 1};
  }

 private:
  HOTLOOP_INLINE Cut start_of(int64_t bag) const {
    const int64_t begin = (*this)[bag];
    return {begin, bag, begin, bag < bags() ? (*this)[bag + 1] : begin};
  }

  /// The last bag whose start is not past `value`, out of `all`. The search begins where that
  /// would be if the bags were alike.
  template <class Start>
  HOTLOOP_INLINE int64_t last_up_to(int64_t value, int64_t all, Start start) const {
    const float share = static_cast<float>(value) / static_cast<float>(all + 1);
    const int64_t guess = min_of(static_cast<int64_t>(share * static_cast<float>(count)), bags());
    if (start(guess) <= value)
      return gallop(guess + 1, count, [&](int64_t bag) { return start(bag) > value; }) - 1;
    return guess - gallop(1, guess + 1, [&](int64_t back) { return start(guess - back) <= value; });
  }
};

}  // namespace hotloop::rows

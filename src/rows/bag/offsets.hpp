// Where bags start and end among the ids.
#pragma once

#include "core/strided.hpp"

namespace hotloop::rows {

/// One more than there are bags, whether or not the caller has listed the last.
struct Offsets {
  Indices given;
  int64_t count;
  int64_t ids;

  Offsets(const View& offsets, const View& ids, bool last_is_implied)
      : given(offsets), count(given.count + (last_is_implied ? 1 : 0)), ids(ids.size()) {}

  HOTLOOP_INLINE int64_t bags() const { return count - 1; }
  HOTLOOP_INLINE int64_t operator[](int64_t i) const {
    return i < given.count ? given.listed(i) : ids;
  }
};

}  // namespace hotloop::rows

// Where an id repeats in a scatter, its last position must win. This finds the positions that lose,
// in one parallel pass with no sort.
//
// A hash table with linear probing, at most half full, keeps the latest position seen for each
// distinct id. A thread that finds its id already there leaves the later of the two positions in
// the table, and marks the earlier as overwritten. Whatever the order of the threads, every
// position but an id's last ends up marked.
#pragma once

#include "core/arena.hpp"
#include "core/atomic.hpp"
#include "rows/table.hpp"

namespace hotloop::rows {

struct Repeats {
  static constexpr int64_t most_ids = largest<uint32_t>;

  int64_t slot_count;
  uint32_t* slots = nullptr;    ///< A position plus 1, or 0.
  bool* overwritten = nullptr;  ///< For each position.

  /// The back end zeroes bytes() from `slots` on, which covers both arrays. With no ids, both are
  /// null.
  HOTLOOP_INLINE Repeats(Arena& arena, int64_t ids) : slot_count(2 * ids) {
    char* const memory = arena.take<char>(bytes());
    if (arena.sizing() || ids == 0) return;
    slots = reinterpret_cast<uint32_t*>(memory);
    overwritten = reinterpret_cast<bool*>(slots + slot_count);
  }

  HOTLOOP_INLINE int64_t bytes() const { return slot_count * 4 + slot_count / 2; }

  HOTLOOP_INLINE int64_t home(int64_t id) const { return spread_over(id, slot_count); }

  /// Enters one position. It is fastest to enter them from last to first, since most repeats then
  /// lose at once, without writing to the table.
  HOTLOOP_INLINE void enter(const Indices& ids, int64_t position, int64_t id) const {
    const auto mine = static_cast<uint32_t>(position + 1);
    for (int64_t slot = home(id);; slot = slot + 1 == slot_count ? 0 : slot + 1) {
      uint32_t other = atomic_claim(slots + slot, mine);
      if (other == 0) return;
      if (ids[other - 1] != id) continue;
      if (other < mine) other = atomic_raise(slots + slot, mine);
      overwritten[min_of(other, mine) - 1] = true;
      return;
    }
  }
};

}  // namespace hotloop::rows

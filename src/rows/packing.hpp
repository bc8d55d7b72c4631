// An id and its position as one word, with the id above, which halves what a sort has to move.
#pragma once

#include "core/scalar.hpp"

namespace hotloop {
class Call;
}

namespace hotloop::rows {

struct Packing {
  int key_bits;

  HOTLOOP_INLINE uint64_t entry(int64_t key, int64_t position) const {
    return static_cast<uint64_t>(key) << (64 - key_bits) | position;
  }

  HOTLOOP_INLINE int64_t key_in(uint64_t entry) const {
    return static_cast<int64_t>(entry >> (64 - key_bits));
  }

  HOTLOOP_INLINE int64_t position_in(uint64_t entry) const {
    return static_cast<int64_t>(entry & ~uint64_t{0} >> key_bits);
  }
};

/// For a table's rows and `spare_keys` more. Refuses what does not fit.
Packing check_packing(const Call& call, int64_t table_rows, int spare_keys, int64_t ids);

}  // namespace hotloop::rows

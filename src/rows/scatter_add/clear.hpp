// Zeroing the rows that a reduction will not write.
#pragma once

#include "rows/sums/runs.hpp"

namespace hotloop::rows {

/// An item is `Bytes` of a row.
template <int Bytes>
struct ClearRows {
  struct alignas(Bytes) Word {
    char bytes[Bytes];
  };

  SpacedSink rows;
  int64_t words;
  SortedTerms spared;  ///< If it has entries, the row of the first of each run is left alone.

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end) const {
    const Runs& runs = spared.runs;
    for (int64_t row = begin / words, i = begin; i < end; ++row) {
      const int64_t stop = min_of((row + 1) * words, end);
      const bool is_spared = runs.entries != nullptr && runs.key(row) != spared.skipped &&
                             (row == 0 || runs.key(row - 1) != runs.key(row));
      for (i = is_spared ? stop : i; i < stop; ++i) rows.at<Word>(row)[i - row * words] = {};
    }
  }
};

template <class Backend>
void clear_rows(const Backend& backend, SpacedSink rows, int64_t count, int64_t bytes,
                const SortedTerms& spared = {}) {
  if (spared.runs.entries == nullptr && (count == 1 || rows.stride == bytes))
    return clear(backend, rows.data, count * bytes);
  const uint64_t bits = reinterpret_cast<uintptr_t>(rows.data) | rows.stride | bytes;
  if (bits % 16 == 0)
    return each(backend, count * bytes / 16, ClearRows<16>{rows, bytes / 16, spared});
  if (bits % 4 == 0) return each(backend, count * bytes / 4, ClearRows<4>{rows, bytes / 4, spared});
  each(backend, count * bytes / 2, ClearRows<2>{rows, bytes / 2, spared});
}

}  // namespace hotloop::rows

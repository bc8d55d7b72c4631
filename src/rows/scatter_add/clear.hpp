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

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t row = begin / words, i = begin; i < end; ++row) {
      for (const int64_t stop = min_of((row + 1) * words, end); i < stop; ++i)
        rows.at<Word>(row)[i - row * words] = {};
    }
  }
};

template <class Backend>
void clear_rows(const Backend& backend, SpacedSink rows, int64_t count, int64_t bytes) {
  if (count == 1 || rows.stride == bytes) return clear(backend, rows.data, count * bytes);
  const uint64_t bits = reinterpret_cast<uintptr_t>(rows.data) | rows.stride | bytes;
  if (bits % 16 == 0) return each(backend, count * bytes / 16, ClearRows<16>{rows, bytes / 16});
  if (bits % 4 == 0) return each(backend, count * bytes / 4, ClearRows<4>{rows, bytes / 4});
  each(backend, count * bytes / 2, ClearRows<2>{rows, bytes / 2});
}

}  // namespace hotloop::rows

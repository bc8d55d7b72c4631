// dispatch sorts the slots by expert, and then spreads each token's row to its slots' places. Going
// by tokens reads each once, where a gather in the experts' order would read it k times.
#pragma once

#include "hotloop/rows/experts.hpp"
#include "rows/convert.hpp"
#include "rows/sums/runs.hpp"

namespace hotloop::rows {

/// A dropped slot's key is the number of experts, and so is a bad one's.
struct ListSlots {
  Lookup experts;
  Packing packing;
  Reporter bad_experts;
  uint64_t* entries;

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t expert = experts.ids[i];
      if (experts.is_bad(expert)) bad_experts.report(i, expert, experts.table_rows);
      entries[i] = packing.entry(experts.names_row(expert) ? expert : experts.table_rows, i);
    }
  }
};

/// The items are the offsets, and then the sorted slots.
struct PlaceSlots {
  Lookup experts;
  Runs sorted;
  SpacedSink offsets;
  bool has_wide_offsets;
  int64_t* places;

  HOTLOOP_INLINE int64_t items() const { return experts.table_rows + 1 + sorted.count; }

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i)
      i <= experts.table_rows ? write_offset(i) : write_place(i - experts.table_rows - 1);
  }

 private:
  HOTLOOP_INLINE void write_offset(int64_t expert) const {
    const int64_t start =
        first_where(sorted.count, [&](int64_t i) { return sorted.key(i) >= expert; });
    if (has_wide_offsets) {
      *offsets.at<int64_t>(expert) = start;
    } else {
      *offsets.at<int32_t>(expert) = static_cast<int32_t>(start);
    }
  }

  HOTLOOP_INLINE void write_place(int64_t row) const {
    const int64_t slot = sorted.packing.position_in(sorted.entries[row]);
    const bool is_sent = sorted.key(row) < experts.table_rows;
    places[slot] = is_sent ? row : experts.ids[slot] < 0 ? -1 - row : sorted.count + row;
  }
};

struct Spread {
  TypedSource tokens;
  int64_t count;
  int64_t slots;  ///< For each token.
  int64_t dim;
  const int64_t* places;
  TypedSource gates;  ///< May be null.
  TypedSink rows;

  struct Destination {
    char* row;  ///< Null if the place did not come from dispatch.
    int fill;   ///< If not negative, every byte of the row is this.
  };

  HOTLOOP_INLINE Destination destination(int64_t slot) const {
    const int64_t place = places[slot], all = count * slots;
    const int64_t row = place < 0 ? -1 - place : place < all ? place : place - all;
    return {row < all ? rows.even_row(row) : nullptr, place < 0     ? 0
                                                      : place < all ? -1
                                                                    : spoilt_byte(rows.dtype)};
  }

  template <class Real>
  HOTLOOP_INLINE Real gate(int64_t slot) const {
    return number_at<Real>(gates.even_row(slot), gates.dtype);
  }
};

template <Isa isa>
void run(Cpu<isa> cpu, const Spread& job, Arena& arena);
void run(const Cuda& gpu, const Spread& job, Arena& arena);

}  // namespace hotloop::rows

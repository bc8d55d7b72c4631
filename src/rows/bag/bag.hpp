// bag, as its back ends see it.
#pragma once

#include "core/arena.hpp"
#include "rows/bag/offsets.hpp"
#include "rows/convert.hpp"

namespace hotloop::rows {

[[noreturn]] void throw_bad_offset(const FaultSite& site, int64_t position, int64_t value);

inline constexpr FaultSite bag_site{"rows.bag", "ids", "rows"};
inline constexpr FaultSite offsets_site{"rows.bag", nullptr, nullptr, throw_bad_offset};
inline constexpr FaultSite strict_offsets_site{"rows.bag", nullptr, nullptr, throw_bad_offset};

/// After this many rows, a sum is set aside and a new one begun. Otherwise it could grow so large
/// that rounding would lose the later rows.
inline constexpr int rows_per_sum = 1024;

struct Bag {
  TypedSource table;
  Lookup lookup;
  Offsets offsets;
  TypedSource weights;
  TypedSink out;
  SpacedSink winners;  ///< May be null.
  int64_t dim;
  Mode mode;

  HOTLOOP_INLINE int64_t bags() const { return offsets.bags(); }

  template <class Real>
  HOTLOOP_INLINE Real weight(int64_t i) const {
    return weights.data != nullptr ? number_at<Real>(weights.even_row(i), weights.dtype) : 1;
  }

  HOTLOOP_INLINE bool is_bad_offset(int64_t position, int64_t offset, int64_t previous) const {
    const int64_t most = position == 0 && lookup.rules.strict ? 0 : lookup.count();
    return offset < max_of<int64_t>(previous, 0) || offset > most;
  }

  const FaultSite& site_of_offsets() const {
    return lookup.rules.strict ? strict_offsets_site : offsets_site;
  }
};

/// Whether a later value replaces the greatest so far. The first NaN stays. Scalars or vectors.
template <class T>
HOTLOOP_INLINE auto beats(T value, T best) {
  // NOLINTNEXTLINE(misc-redundant-expression): only NaN differs from itself.
  return (value > best) | ((value != value) & (best == best));
}

template <Isa isa>
void run(Cpu<isa> cpu, const Bag& job, Arena& arena);
void run(const Cuda& gpu, const Bag& job, Arena& arena);

}  // namespace hotloop::rows

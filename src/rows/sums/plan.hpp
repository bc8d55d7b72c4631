// On the CPU, ids are first turned into rows' addresses and weights, some hundreds at a time. That
// is done in vectors, and leaves the loop that adds the rows with no types, strides or padding to
// test.
#pragma once

#include "core/parallel.hpp"
#include "rows/sums/add_rows.hpp"
#include "rows/sums/segments.hpp"

namespace hotloop::rows {
inline namespace HOTLOOP_ISA {

template <class Real>
class Plan {
 public:
  /// `zeros` stands for the row of a term that does not count.
  explicit Plan(const char* zeros) : zeros_(zeros) {}

  /// Starts on the terms before `limit`, whose rows have this many bytes.
  void start(int64_t limit, int64_t row_bytes, bool prefetches) {
    begin_ = end_ = 0;
    limit_ = limit;
    batch_ = min_of<int64_t>(grain_for(row_bytes), usual_batch);
    // A long row is its own stream, so it is the columns further on that are asked for.
    const bool is_long = row_bytes >= simd::prefetch_bytes;
    ahead_ = prefetches && !is_long ? terms_ahead(row_bytes) : 0;
    prefetches_ = prefetches;
    lead_ = is_long ? simd::prefetch_bytes / 4 : 0;
  }

  /// The terms from `begin` on, which reach at least to `end`. Calls must come in order.
  /// `fill(begin, count, rows, weights)` writes any that are not there yet.
  template <class Fill>
  HOTLOOP_INLINE Terms<Real> cover(int64_t begin, int64_t end, Fill fill) {
    if (end > end_) [[unlikely]] {
      begin_ = begin;
      end_ = min_of(max_of(end, begin + batch_), limit_);
      const int64_t count = min_of(end_ + ahead_, limit_) - begin;
      fill(begin, count, rows_, weights_);
      for (int64_t i = count; i < end_ - begin + ahead_; ++i) rows_[i] = zeros_;
    }
    const int64_t skipped = begin - begin_;
    return {rows_ + skipped, weights_ + skipped, prefetches_ ? rows_ + skipped + ahead_ : nullptr,
            lead_};
  }

  int64_t end() const { return end_; }
  const char* zeros() const { return zeros_; }

 private:
  static constexpr int usual_batch = 512;
  static constexpr int capacity = Stretches::longest + most_terms_ahead;

  const char* zeros_;
  int64_t begin_ = 0;
  int64_t end_ = 0;
  int64_t limit_ = 0;
  int64_t batch_ = 0;
  int64_t ahead_ = 0;
  int64_t lead_ = 0;
  bool prefetches_ = false;
  const char* rows_[capacity];
  Real weights_[capacity];
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::rows

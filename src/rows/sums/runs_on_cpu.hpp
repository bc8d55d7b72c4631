// SortedTerms, as add_rows.hpp takes them.
#pragma once

#include "rows/sums/pieces.hpp"
#include "rows/sums/runs.hpp"

namespace hotloop::rows {
inline namespace HOTLOOP_ISA {

struct RunTerms {
  SortedTerms list;
  int64_t ahead;
  SpacedSource weights = {};  ///< By position. If not null, used in place of the terms' own.
  DType weights_type = {};

  RunTerms(const SortedTerms& list, int64_t dim)
      : list(list), ahead(terms_ahead(dim * list.format.bytes)) {}

  HOTLOOP_INLINE const char* row(int64_t i) const { return list.term(i).row; }

  template <class Real>
  HOTLOOP_INLINE Real weight(int64_t i) const {
    if (weights.data == nullptr) return static_cast<Real>(list.term(i).weight);
    return number_at<Real>(weights.at<char>(list.position(i)), weights_type);
  }

  HOTLOOP_INLINE static bool prefetches() { return true; }

  /// The term that says where a row is must itself be asked for, further ahead still.
  HOTLOOP_INLINE const char* later_row(int64_t i) const {
    const int64_t last = list.runs.count - 1;
    if (list.terms != nullptr)
      simd::prefetch(list.terms + list.position(min_of(i + 2 * ahead, last)));
    return row(min_of(i + ahead, last));
  }
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::rows

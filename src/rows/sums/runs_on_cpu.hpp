// A Plan of SortedTerms.
#pragma once

#include "rows/sums/pieces.hpp"
#include "rows/sums/runs.hpp"

namespace hotloop::rows {
inline namespace HOTLOOP_ISA {

template <class Real>
HOTLOOP_INLINE Terms<Real> planned(Plan<Real>& plan, const SortedTerms& list, int64_t begin,
                                   int64_t end) {
  return plan.cover(begin, end,
                    [&](int64_t first, int64_t count, const char** rows, Real* weights) {
                      const SortedTerms own = list;
                      for (int64_t i = 0; i < count; ++i) {
                        const Term term = own.term(first + i);
                        rows[i] = term.row != nullptr ? term.row : plan.zeros();
                        weights[i] = static_cast<Real>(term.weight);
                      }
                    });
}

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::rows

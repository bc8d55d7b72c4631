// Reduces sorted terms into the rows of a table. scatter_add, aggregate and the gradients of all
// the lookups end with this job.
#pragma once

#include "hotloop/rows/graph.hpp"
#include "rows/convert.hpp"
#include "rows/sums/runs.hpp"

namespace hotloop::rows {

/// What is done with the result of a run.
enum class Ending : std::uint8_t {
  add,    ///< table[key] += alpha * result
  store,  ///< table[key] = result
  list,   ///< table[the run's first position in the sorted list] = result; its others = 0
};

/// A weight for each term and each `width` of its columns.
struct Heads {
  SpacedSource weights = {};  ///< By position before the sort. Null if there is one head.
  Format format = {};
  int64_t width = 0;
};

struct Reduction {
  SortedTerms list;
  TypedSink table;
  int64_t dim;
  Ending ending = Ending::add;
  double alpha = 1;
  Reduce reduce = Reduce::sum;
  Heads heads = {};
  SpacedSink counts = {};  ///< As in AggregateOptions. May be null.
  /// If not null, this is the gradient of a maximum, for `own`. A term's row then has `dim` shares
  /// of a gradient followed by `dim` maxima. A column counts only where the term's weight times
  /// own[key] attains its maximum.
  TypedSource own = {};

  DType sums_type() const { return working_type(table.dtype, list.format.dtype); }
  HOTLOOP_INLINE bool is_extreme() const { return reduce >= Reduce::max; }
  /// A minimum is the negated maximum of the negated terms.
  HOTLOOP_INLINE int sign() const { return reduce == Reduce::min ? -1 : 1; }

  HOTLOOP_INLINE char* target(int64_t key, int64_t position) const {
    return table.even_row(ending == Ending::list ? list.runs.first_of_run(position) : key);
  }
};

/// One column of a term of a maximum's gradient.
template <class Real>
HOTLOOP_INLINE Real gated(Real share, Real best, Real weight, Real own, DType dtype) {
  return attains(as_stored(weight * own, dtype), best) ? share : 0;
}

template <Isa isa>
void run(Cpu<isa> cpu, const Reduction& job, Arena& arena);
void run(const Cuda& gpu, const Reduction& job, Arena& arena);

}  // namespace hotloop::rows

// The gradient of the weights in a weighted sum of rows: for each term, the dot product of its row
// with the upstream gradient of its result. A pass first lists those pairs of rows, so that the
// products need know nothing of bags, edges or experts.
#pragma once

#include "core/arena.hpp"
#include "rows/bag/bags.hpp"
#include "rows/scatter_add/reduction.hpp"

namespace hotloop::rows {

struct Pair {
  const char* row;
  const char* upstream;
  int64_t width;  ///< Of one head. It is 0 for a term that does not count.
};

struct Dots {
  int64_t count;
  int64_t heads;
  RowsFormat rows;  ///< Its `widest` is a head's.
  RowsFormat upstream;
  TypedSink out;  ///< [count, heads]
  /// For a maximum, whose upstream rows are as with Reduction::own: the weights, like `out`.
  TypedSource gates = {};
  const Pair* pairs = nullptr;

  DType sums_type() const { return working_type(rows.dtype, upstream.dtype); }
};

template <Isa isa>
void run(Cpu<isa> cpu, const Dots& job, Arena& arena);
void run(const Cuda& gpu, const Dots& job, Arena& arena);

/// `lister` is a pass that fills its `pairs`.
template <class Backend, class Lister>
void list_and_multiply(const Backend& backend, Lister lister, Dots job, Arena& arena) {
  job.pairs = lister.pairs = arena.take<Pair>(job.count);
  if (!arena.sizing()) each(backend, job.count, lister);
  run(backend, job, arena);
}

struct ListBagPairs {
  Bags bags;
  TypedSource upstream;
  Pair* pairs = nullptr;

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end) const {
    const auto skip = [&](int64_t i) { pairs[i] = {}; };
    const auto visit = [&](int64_t i, int64_t, const Home& home) {
      const int64_t id = bags.ids.listed(i);
      if (!bags.names_row(id, home.table)) return skip(i);
      pairs[i] = {home.table.rows.at<char>(id), upstream.even_row(home.sample, home.column),
                  home.table.dim};
    };
    bags.for_each_id(begin, end, visit, skip);
  }
};

/// `out` has one number for each id.
template <class Backend>
void multiply_bags(const Backend& backend, const Bags& bags, const TypedSource& upstream,
                   const TypedSink& out, Arena& arena) {
  const Dots job{bags.ids.count, 1, bags.format, {upstream, bags.format.widest}, out};
  list_and_multiply(backend, ListBagPairs{bags, upstream}, job, arena);
}

}  // namespace hotloop::rows

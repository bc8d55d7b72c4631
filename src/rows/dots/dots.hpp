// The gradient of the weights in a weighted sum of rows: for each term, the dot product of its row
// with the upstream gradient of its result. Those pairs of rows are listed first, so that the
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

  DType sums_type() const { return working_type(rows.dtype, upstream.dtype); }
};

/// A lister's `operator()(begin, end, to)` writes those pairs from the start of `to`. This is one
/// whose type is hidden.
struct AnyLister {
  const void* lister;
  void (*list)(const void* lister, int64_t begin, int64_t end, Pair* to);
};

template <Isa isa>
void multiply(Cpu<isa> cpu, const Dots& job, AnyLister lister, Arena& arena);
void multiply(const Cuda& gpu, const Dots& job, const Pair* pairs);

/// A CPU thread lists each piece as it comes to it, so the pairs never leave its cache.
template <Isa isa, class Lister>
void list_and_multiply(Cpu<isa> cpu, const Lister& lister, const Dots& job, Arena& arena) {
  const auto list = [](const void* erased, int64_t begin, int64_t end, Pair* to) {
    const Lister own = *static_cast<const Lister*>(erased);
    own(begin, end, to);
  };
  multiply(cpu, job, {&lister, list}, arena);
}

template <class Lister>
struct ListAll {
  Lister lister;
  Pair* pairs;

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end) const {
    lister(begin, end, pairs + begin);
  }
};

template <class Lister>
void list_and_multiply(const Cuda& gpu, const Lister& lister, const Dots& job, Arena& arena) {
  auto* const pairs = arena.take<Pair>(job.count);
  if (arena.sizing()) return;
  each(gpu, job.count, ListAll<Lister>{lister, pairs});
  multiply(gpu, job, pairs);
}

struct ListBagPairs {
  Bags bags;
  TypedSource upstream;

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end, Pair* to) const {
    const auto skip = [&](int64_t i) { to[i - begin] = {}; };
    const auto visit = [&](int64_t i, int64_t, const Home& home) {
      const int64_t id = bags.ids.listed(i);
      if (!bags.names_row(id, home.table)) return skip(i);
      to[i - begin] = {home.table.rows.at<char>(id), upstream.even_row(home.sample, home.column),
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

// The passes that the gradients of bags start with. Each id's term is the upstream row of its bag,
// so they go by ids and search for the bag, which takes the same time however the ids fall.
#pragma once

#include "rows/bag/bags.hpp"
#include "rows/sums/runs.hpp"

namespace hotloop::rows {

/// For frameworks' backward passes. Bad ids and offsets are for the forward pass to report; here
/// they only never lead outside an array.
///
/// table += the gradient of bag(table, ids, offsets), given `upstream`, that of its output.
void bag_backward(const MutableView& table, const View& ids, const View& offsets,
                  const View& upstream, const BagOptions& options, const Context& context);

/// That gradient, or with no offsets gather's, with an entry for each id: int64 `keys` [ids] in
/// rising order, and `values` [ids, dim]. Of equal keys the first has the whole sum and the rest
/// zeros, so that no order of adding them can show. Padding takes a key that is in use anyway.
void sparse_gradient(const MutableView& keys, const MutableView& values, int64_t table_rows,
                     const View& ids, const std::optional<View>& offsets, const View& upstream,
                     const BagOptions& options, const Context& context);

/// Counts the ids of each bag that a mean leaves out, into zeros.
struct CountPadding {
  Bags bags;
  uint64_t* padding;

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end) const {
    const auto count = [&](int64_t i, int64_t bag, const Home& home) {
      if (!bags.names_row(bags.ids.listed(i), home.table)) atomic_add(padding + bag, 1);
    };
    bags.for_each_id(begin, end, count, [](int64_t) {});
  }
};

struct ListBags {
  Bags bags;
  TypedSource upstream;
  SortedTerms list;
  Reporter bad_ids;
  const uint64_t* padding;  ///< For a mean.
  uint64_t* entries;
  Term* terms;

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end) const {
    const Packing& packing = list.runs.packing;
    const auto skip = [&](int64_t i) {
      entries[i] = packing.entry(list.skipped, i);
      terms[i] = {};
    };
    const auto visit = [&](int64_t i, int64_t bag, const Home& home) {
      const int64_t id = bags.ids.listed(i);
      if (bags.is_bad(id, home.table)) bad_ids.report(i, id, home.table.length);
      if (!bags.names_row(id, home.table)) return skip(i);
      entries[i] = packing.entry(home.table.first_key + id, i);
      terms[i] = {upstream.even_row(home.sample, home.column),
                  bags.mode == Mode::mean ? share(bag) : bags.weight<double>(i)};
    };
    bags.for_each_id(begin, end, visit, skip);
  }

 private:
  HOTLOOP_INLINE double share(int64_t bag) const {
    const uint64_t length = uint64_t{0} + bags.offsets[bag + 1] - bags.offsets[bag];
    return 1 / static_cast<double>(static_cast<int64_t>(length - padding[bag]));
  }
};

/// The list for tables of `rows` in all, with nothing in it yet.
SortedTerms terms_of(const Call& call, const Bags& bags, const TypedSource& upstream, int64_t rows);

/// Fills that list. Bad ids are reported if `reports`.
template <class Backend>
void sort_bags(const Backend& backend, const Bags& bags, const TypedSource& upstream, bool reports,
               SortedTerms& list, Arena& arena) {
  const int64_t count = bags.ids.count, means = bags.mode == Mode::mean ? bags.offsets.bags() : 0;
  Listing listing(backend, arena, count, true);
  auto* const padding = arena.take<uint64_t>(means);
  if (arena.sizing() || count == 0) return;
  if (means > 0) {
    clear(backend, padding, means * sizeof(uint64_t));
    each(backend, count, CountPadding{bags, padding});
  }
  const Reporter bad_ids = reports ? Reporter(backend, bags.sites->ids) : Reporter();
  each(backend, count,
       ListBags{bags, upstream, list, bad_ids, padding, listing.entries(), listing.terms()});
  listing.sort(backend, list);
}

/// Writes sparse_gradient's keys.
struct ListKeys {
  SortedTerms list;
  int64_t spare;  ///< For when no key is in use.
  SpacedSink keys;

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end) const {
    const Runs& runs = list.runs;
    int64_t i = begin;
    for (; i < end && runs.key(i) != list.skipped; ++i) *keys.at<int64_t>(i) = runs.key(i);
    if (i == end) return;
    const int64_t used = runs.first_of_run(i);
    for (; i < end; ++i) *keys.at<int64_t>(i) = used > 0 ? runs.key(used - 1) : spare;
  }
};

}  // namespace hotloop::rows

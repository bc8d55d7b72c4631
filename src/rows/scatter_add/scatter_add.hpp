// Scatters rows by id, and reduces those that meet. It lists each id's key and term, sorts them,
// and hands them to a Reduction; or where that would be most of the time, takes a device's
// shortcut.
#pragma once

#include "rows/scatter_add/clear.hpp"
#include "rows/scatter_add/reduction.hpp"

namespace hotloop::rows {

/// How an operation words a bad id, and a bad pick.
struct ScatterSites {
  FaultSite ids;
  FaultSite picks;
};

/// What becomes of an id whose pick is no row of the source.
enum class BadPick : std::uint8_t {
  skipped,  ///< It is padding.
  spoils,   ///< Its row's result is NaN. Padding has no row, and may pick anything.
  empty,    ///< It adds nothing, but its row is written.
};

/// Which row of the source goes to which row of the table.
struct Scattering {
  Lookup lookup;  ///< If it has no ids, each of `count` items has its own row.
  int64_t count;
  TypedSource source;
  int64_t source_rows;
  Indices picks = {};        ///< If there are any, which row of the source each id has.
  TypedSource weights = {};  ///< May be null.
  BadPick bad_pick = BadPick::skipped;
  const ScatterSites* sites = nullptr;  ///< Null if another call reports what is bad.

  HOTLOOP_INLINE bool is_identity() const { return lookup.count() == 0; }
  HOTLOOP_INLINE bool is_bad_pick(int64_t pick) const { return pick < 0 || pick >= source_rows; }
  HOTLOOP_INLINE bool minds_pick_of(int64_t id) const {
    return bad_pick != BadPick::spoils || id >= 0;
  }

  /// Whether the terms are worked out before the sort, because a position alone does not give them.
  bool lists_terms() const {
    return picks.count > 0 || weights.data != nullptr || !source.layout.is_even();
  }

  /// The CPU's check, made before anything is written.
  void check(int threads) const;
};

struct ListScattering {
  Scattering input;
  Packing packing;
  Reporter bad_ids;
  Reporter bad_picks;
  uint64_t* entries = nullptr;
  Term* terms = nullptr;

  /// Returns the item's key.
  HOTLOOP_INLINE int64_t read(int64_t i, Term& term) const {
    const Lookup& lookup = input.lookup;
    const int64_t id = input.is_identity() ? i : lookup.ids[i];
    const int64_t pick = input.picks.count > 0 ? input.picks[i] : i;
    if (lookup.is_bad(id)) bad_ids.report(i, id, lookup.table_rows);
    if (input.is_bad_pick(pick)) {
      if (input.minds_pick_of(id)) bad_picks.report(i, pick, input.source_rows);
      term = {nullptr, input.bad_pick == BadPick::spoils ? not_a_number<double> : 0};
      if (input.bad_pick == BadPick::skipped) return lookup.table_rows;
    } else {
      const TypedSource& weights = input.weights;
      term = {input.source.row(pick),
              weights.data != nullptr ? number_at<double>(weights.row(i), weights.dtype) : 1};
    }
    return lookup.names_row(id) ? id : lookup.table_rows;
  }

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) {
      if (terms != nullptr) {
        entries[i] = packing.entry(read(i, terms[i]), i);
      } else {
        Term unused;
        entries[i] = packing.entry(read(i, unused), i);
      }
    }
  }
};

struct ScatterAdd {
  Scattering input;
  Reduction result;     ///< Its list comes from `terms_of`.
  bool clears = false;  ///< Whether the rows and counts that no id names become 0.
  bool may_use_atomics = false;

  template <class Backend>
  ListScattering lister(const Backend& backend) const {
    const Packing& packing = result.list.runs.packing;
    if (input.sites == nullptr) return {input, packing, {}, {}};
    return {input, packing, {backend, input.sites->ids}, {backend, input.sites->picks}};
  }
};

/// The list, with nothing in it yet.
SortedTerms terms_of(const Call& call, const Scattering& input, int64_t dim);

/// For narrow rows, the CPU keeps a sum for each distinct id (narrow.cpu.cpp). A GPU uses atomics,
/// if it may. The first says whether that suits a job.
template <Isa isa>
bool has_shortcut(Cpu<isa> cpu, const ScatterAdd& job);
template <Isa isa>
void take_shortcut(Cpu<isa> cpu, const ScatterAdd& job, Arena& arena);
bool has_shortcut(const Cuda& gpu, const ScatterAdd& job);
void take_shortcut(const Cuda& gpu, const ScatterAdd& job, Arena& arena);

/// Returns the sorted terms, unless it took a shortcut. They last as long as the arena's memory.
template <class Backend>
std::optional<SortedTerms> scatter_and_reduce(const Backend& backend, const ScatterAdd& job,
                                              Arena& arena) {
  const Scattering& input = job.input;
  Reduction result = job.result;
  if constexpr (!std::is_same_v<Backend, Cuda>) {
    if (!arena.sizing()) input.check(backend.threads);
  }
  if (job.clears && !arena.sizing()) {
    const int64_t rows = input.lookup.table_rows;
    const int64_t counted = result.is_extreme() ? result.dim : 1;
    clear_rows(backend, result.table.spaced(), rows, result.dim * result.table.bytes);
    if (result.counts.data != nullptr)
      clear_rows(backend, result.counts, rows, counted * size_of(result.sums_type()));
  }
  if (input.count == 0) return result.list;
  if (has_shortcut(backend, job)) {
    take_shortcut(backend, job, arena);
    return std::nullopt;
  }
  Listing listing(backend, arena, input.count, input.lists_terms());
  if (!arena.sizing()) {
    ListScattering lister = job.lister(backend);
    lister.entries = listing.entries();
    lister.terms = listing.terms();
    each(backend, input.count, lister);
    listing.sort(backend, result.list, input.is_identity());
  }
  run(backend, result, arena);
  return result.list;
}

template <class Backend>
void run(const Backend& backend, const ScatterAdd& job, Arena& arena) {
  scatter_and_reduce(backend, job, arena);
}

}  // namespace hotloop::rows

// Terms that have been sorted by the row that they go to. Floating-point atomics would add a row's
// terms in another order on each run. After a stable sort, each run of equal keys is a segment (see
// segments.hpp), which is pooled in an order that the keys alone decide, and written once.
#pragma once

#include "core/each.hpp"
#include "core/sort.hpp"
#include "rows/packing.hpp"
#include "rows/sums/segments.hpp"
#include "rows/table.hpp"

namespace hotloop::rows {

/// A segment's number is its key, and a place is a position in the sorted list.
struct Runs {
  const uint64_t* entries;
  int64_t count;
  Packing packing;

  HOTLOOP_INLINE int64_t key(int64_t i) const { return packing.key_in(entries[i]); }
  HOTLOOP_INLINE int64_t places() const { return count; }

  HOTLOOP_INLINE int64_t first_of_run(int64_t i) const {
    const int64_t own = key(i);
    if (i >= far && key(i - far) == own) return first_above(own - 1);
    return i + 1 - gallop(1, i + 1, [&](int64_t back) { return key(i - back) != own; });
  }

  HOTLOOP_INLINE Cut holding(int64_t place) const {
    Cut cut = start_at(place);
    if (place < count) cut.begin = first_of_run(place);
    return cut;
  }

  HOTLOOP_INLINE Cut after(const Cut& cut) const { return start_at(cut.end); }

  HOTLOOP_INLINE Membership locate(int64_t i, int64_t) const {
    return {key(i), key(min_of(i + 1, count - 1)) != key(i) || i + 1 == count};
  }

 private:
  // The ends of a run this long are found by bisecting the whole list. All that search for them
  // then take the same path, which stays in the cache.
  static constexpr int64_t far = 256;

  HOTLOOP_INLINE int64_t first_above(int64_t own) const {
    return first_where(count, [&](int64_t i) { return key(i) > own; });
  }

  HOTLOOP_INLINE Cut start_at(int64_t i) const {
    if (i >= count) return {count, largest<int64_t>, count, count};
    const int64_t own = key(i);
    if (i + far < count && key(i + far) == own) return {i, own, i, first_above(own)};
    return {i, own, i, gallop(i + 1, count, [&](int64_t later) { return key(later) != own; })};
  }
};

/// What one id adds. With no row it adds nothing, or if its weight is NaN it spoils the result.
struct alignas(16) Term {
  const char* row;
  double weight;
};

struct SortedTerms {
  Runs runs;
  int64_t skipped;  ///< The key of padding and bad ids, which sorts last.
  RowsFormat format;
  SpacedSource rows = {};
  const Term* terms =
      nullptr;  ///< By position before the sort. If not null, used in place of `rows`.

  HOTLOOP_INLINE int64_t position(int64_t i) const {
    return runs.packing.position_in(runs.entries[i]);
  }

  HOTLOOP_INLINE Term term(int64_t i) const {
    return terms != nullptr ? terms[position(i)] : Term{rows.at<char>(position(i)), 1};
  }
};

/// The memory in which a pass lists each id's entry and term, for the sort.
class Listing {
 public:
  template <class Backend>
  Listing(const Backend& backend, Arena& arena, int64_t count, bool has_terms)
      : buffers_(take_sort_buffers(backend, arena, count)),
        terms_(has_terms ? arena.take<Term>(count) : nullptr) {}

  uint64_t* entries() const { return buffers_.words; }
  Term* terms() const { return terms_; }

  template <class Backend>
  void sort(const Backend& backend, SortedTerms& list, bool is_in_order = false) {
    if (!is_in_order) hotloop::sort(backend, buffers_, list.runs.packing.key_bits);
    list.runs.entries = buffers_.words;
    list.terms = terms_;
  }

 private:
  SortBuffers buffers_;
  Term* terms_;
};

}  // namespace hotloop::rows

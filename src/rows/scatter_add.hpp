// scatter_add, as its back ends see it: sort the ids, then sum each run of equal ones.
//
// The sorted list is cut into chunks, which are summed independently. A run that lies within one
// chunk goes straight to the table. A run that crosses a chunk's edge leaves a partial sum in that
// chunk's head or tail slot. Those slots form a much shorter sorted list, which is summed the same
// way, until one chunk is left. No row is written twice, so there are no atomics.
#pragma once

#include "core/arena.hpp"
#include "core/backend.hpp"
#include "core/fault.hpp"
#include "core/sort.hpp"
#include "core/strided.hpp"

namespace hotloop::rows {

inline constexpr FaultSite scatter_add_site{"rows.scatter_add", "ids", "rows"};

struct ScatterAdd {
  Sink table;
  Indices ids;
  Source source;
  int64_t table_rows;
  int64_t dim;
  float alpha;

  /// The key of what is not to be added: padding, bad ids and unused slots. It sorts last.
  HOTLOOP_INLINE uint64_t skipped() const { return table_rows; }

  HOTLOOP_INLINE uint64_t key_of(int64_t id) const { return lesser<uint64_t>(id, skipped()); }
};

template <Isa isa>
void run(Cpu<isa> cpu, const ScatterAdd& job, Arena& arena);
void run(const Cuda& gpu, const ScatterAdd& job, Arena& arena);

// Longer chunks leave fewer partial sums; shorter ones give more parallel work.
inline constexpr int chunk_length = 64;

/// A list of rows with their keys, in which equal keys are neighbours.
struct List {
  uint64_t* keys;
  const int64_t* positions;  ///< Of the rows in the source. Null in a list of partial sums.
  float* sums;               ///< The partial sums, [count, dim].
  int64_t count;

  HOTLOOP_INLINE int64_t chunks() const { return ceil_div(count, chunk_length); }

  HOTLOOP_INLINE const float* row(const ScatterAdd& job, int64_t entry) const {
    return positions != nullptr ? job.source.at<float>(positions[entry]) : sums + entry * job.dim;
  }
};

/// One chunk of a list, and the keys of the runs that it shares with its neighbours.
struct Chunk {
  int64_t begin;
  int64_t end;
  uint64_t head;  ///< The key that continues from the chunk before, or skipped().
  uint64_t tail;  ///< The key that continues into the chunk after, or skipped().

  HOTLOOP_INLINE Chunk(const ScatterAdd& job, const List& list, int64_t number)
      : begin(number * chunk_length), end(lesser(begin + chunk_length, list.count)) {
    const uint64_t* keys = list.keys;
    head = begin > 0 && keys[begin - 1] == keys[begin] ? keys[begin] : job.skipped();
    tail = end < list.count && keys[end] == keys[end - 1] ? keys[end] : job.skipped();
  }

  /// The slot in the next list for a run's sum, or -1 if the run is complete.
  HOTLOOP_INLINE int64_t slot_for(uint64_t key) const {
    return key == head ? head_slot() : key == tail ? tail_slot() : -1;
  }

  HOTLOOP_INLINE int64_t head_slot() const { return 2 * (begin / chunk_length); }
  HOTLOOP_INLINE int64_t tail_slot() const { return head_slot() + 1; }

  /// Whether one run passes right through. Its sum is in the head slot; the tail slot holds zeros
  /// under the same key, to keep the run unbroken in the next list.
  HOTLOOP_INLINE bool passed_through(const ScatterAdd& job) const {
    return head == tail && head != job.skipped();
  }
};

/// Room for the lists of partial sums. Two are enough: each is read once, to make the next.
class Partials {
 public:
  Partials(Arena& arena, const ScatterAdd& job);

  /// Calls `sum_chunks(list, next)` on the sorted ids, then on each list of partial sums in turn.
  template <class SumChunks>
  void sum(const SortBuffers& sorted, SumChunks sum_chunks) const {
    List list{sorted.keys, sorted.positions, nullptr, sorted.count};
    for (int depth = 0; list.count > 0; ++depth) {
      List next = lists_[depth % 2];
      next.count = 2 * list.chunks();
      sum_chunks(list, next);
      if (list.chunks() == 1) return;
      list = next;
    }
  }

 private:
  List lists_[2] = {};
};

}  // namespace hotloop::rows

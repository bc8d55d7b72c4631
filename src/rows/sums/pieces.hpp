// Pooling by segments on the CPU (segments.hpp has the method). A thread takes a window of many
// stretches, and goes through its segments one by one. Bound by memory latency and bandwidth.
//
// An operation makes a worker for each window, with:
//
//   place_for(cut)         where the result may be pooled directly, or null
//   pool(cut, end, pool)   pools the terms from the cut's position to `end`
//   finish(cut, pool)
//   dim(cut)
//
// and one of:
//
//   targets_of(cut)        comes some segments before those, so that they can be prefetched
//   hurry(cut, end, most)  may do all of that itself for some segments before the number `end`, of
//                          up to `most` terms each. It then moves `cut` to the last, and says so
#pragma once

#include "core/arena.hpp"
#include "core/parallel.hpp"
#include "core/simd/row.hpp"
#include "rows/sums/plan.hpp"

namespace hotloop::rows {
inline namespace HOTLOOP_ISA {

template <class Real>
struct Pool {
  Real* row;
  int64_t* marks;
  int64_t count;
};

/// The memory that finishing a segment will touch.
struct Targets {
  const char* row = nullptr;
  int64_t row_bytes = 0;
  const char* state = nullptr;
  int64_t state_bytes = 0;

  HOTLOOP_INLINE void prefetch(int64_t most_bytes) const {
    prefetch_row(row, min_of(row_bytes, most_bytes));
    if (state_bytes > 0) prefetch_row(state, min_of(state_bytes, most_bytes));
  }
};

/// How pools grow, a row at a time.
template <class Real>
struct Pooling {
  bool is_greatest = false;
  Marks marks = Marks::none;

  void begin(Pool<Real>& pool, int64_t dim) const {
    pool.count = 0;
    __builtin_memset(pool.row, 0, dim * sizeof(Real));
    if (marks != Marks::none)
      __builtin_memset(pool.marks, marks == Marks::winners ? 0xFF : 0, dim * sizeof(int64_t));
  }

  /// Takes a row that stands for `count` terms. `mark_of(column)` gives its marks.
  template <class MarkOf>
  void take(Pool<Real>& pool, const Real* __restrict row, int64_t dim, int64_t count,
            MarkOf mark_of) const {
    if (count == 0) return;
    const bool is_first = pool.count == 0;
    pool.count += count;
    Real* __restrict const own = pool.row;
    int64_t* __restrict const own_marks = pool.marks;
    if (!is_greatest) {
      simd::for_each_vector<Real>(dim,
                                  [=](auto at) { at.store(own, at.load(own) + at.load(row)); });
    } else if (marks == Marks::none) {
      simd::for_each_vector<Real>(dim, [=](auto at) {
        const auto value = at.load(row);
        at.store(own, is_first ? value : beats(value, at.load(own)) ? value : at.load(own));
      });
    } else {
      const bool counts_ties = marks == Marks::ties;
      for (int64_t i = 0; i < dim; ++i) {
        const bool wins = is_first | beats(row[i], own[i]);
        const int64_t mark = mark_of(i), tied = (counts_ties & attains(row[i], own[i])) ? mark : 0;
        own_marks[i] = wins ? mark : own_marks[i] + tied;
        own[i] = wins ? row[i] : own[i];
      }
    }
  }
};

template <class Real>
HOTLOOP_INLINE void divide(Real* row, int64_t dim, int64_t count) {
  if (count <= 1) return;
  simd::for_each_vector<Real>(
      dim, [=](auto at) { at.store(row, at.load(row) / static_cast<Real>(count)); });
}

/// Returns `to`, which may be `row`.
template <class Real>
HOTLOOP_INLINE Real* scaled(Real* to, const Real* row, int64_t dim, Real factor) {
  simd::for_each_vector<Real>(dim, [=](auto at) { at.store(to, factor * at.load(row)); });
  return to;
}

/// The division of one job, and its scratch.
template <class Real>
class Pieces {
 public:
  /// Each worker gets `spare_rows` of `dim` for its own use.
  Pieces(int threads, Arena& arena, int64_t places, int64_t terms, int64_t dim,
         Pooling<Real> pooling, int spare_rows)
      : threads_(threads),
        places_(places),
        length_(grain_for(dim * int64_t{sizeof(Real)})),
        stretches_(terms, dim),
        pooling_(pooling),
        dim_(dim),
        row_pitch_(round_up(dim, simd::lanes<Real>)),
        own_pitch_(round_up((1 + spare_rows) * row_pitch_, simd::cache_line)),
        marks_pitch_(pooling.marks != Marks::none ? round_up(dim, 8) : 0) {
    const int workers = workers_for(threads, places, length_);
    own_rows_ = arena.take<Real>(workers * own_pitch_);
    own_marks_ = arena.take<int64_t>(workers * marks_pitch_);
    rows_ = arena.take<Real>(stretches_.slots() * dim);
    marks_ = arena.take<int64_t>(stretches_.slots() * marks_pitch_);
    counts_ = arena.take<int64_t>(stretches_.slots());
    counters_ = arena.take<int>(stretches_.counters());
    zeros_ = arena.take<char>(dim * sizeof(Real));
  }

  /// `make(spare_rows, plan)` gives a worker.
  template <class Segments, class Make>
  void run(const Segments& segments, Make make) const {
    for (int64_t i = 0; i < stretches_.counters(); ++i) counters_[i] = 0;
    __builtin_memset(zeros_, 0, dim_ * sizeof(Real));
    parallel_by_shares(threads_, places_, length_, [&](Piece piece) {
      Real* const own = own_rows_ + piece.worker * own_pitch_;
      Plan<Real> plan(zeros_);
      auto worker = make(own + row_pitch_, plan);
      pool_window(segments, piece, worker, {own, own_marks_ + piece.worker * marks_pitch_, 0});
    });
  }

 private:
  template <class Segments, class Worker>
  void pool_window(const Segments segments, Piece piece, Worker& worker, Pool<Real> own) const {
    const Cut to = stretches_.cut_at(segments, piece.end);
    const auto take = [&](const Cut& cut) {
      if (cut.end - cut.begin > stretches_.length()) [[unlikely]]
        return pool_stretches(cut, min_of(cut.end, to.position), worker);
      Real* const direct = worker.place_for(cut);
      Pool<Real> pool{direct != nullptr ? direct : own.row, own.marks, 0};
      worker.pool(cut, cut.end, pool);
      worker.finish(cut, pool);
    };
    const auto after = [&](const Cut& cut) {
      return cut.segment < to.segment ? segments.after(cut) : to;
    };
    Cut next = stretches_.cut_at(segments, piece.begin);
    if constexpr (requires { worker.targets_of(next); }) {
      // As in RowPrefetcher, the targets' first lines are asked for in bursts, and the rest later.
      constexpr unsigned burst = 16, near = 4;
      Cut cuts[2 * burst];
      Targets targets[2 * burst];
      for (unsigned taken = 0, queued = 0;; take(cuts[taken++ % (2 * burst)])) {
        if (const unsigned first = queued; queued - taken <= burst) {
          for (; queued - taken < 2 * burst && next.precedes(to); next = after(next), ++queued)
            targets[queued % (2 * burst)] = worker.targets_of(cuts[queued % (2 * burst)] = next);
          for (unsigned i = first; i != queued; ++i) targets[i % (2 * burst)].prefetch(1);
        }
        if (taken == queued) return;
        if (queued - taken > near) targets[(taken + near) % (2 * burst)].prefetch(largest<int64_t>);
      }
    } else {
      for (; next.precedes(to); next = after(next)) {
        if (!worker.hurry(next, to.segment, stretches_.length())) take(next);
      }
    }
  }

  template <class Worker>
  [[gnu::noinline]] void pool_stretches(Cut cut, int64_t end, Worker& worker) const {
    const auto in_slot = [&](int64_t stretch) {
      const int64_t slot = stretches_.slot(cut, stretch);
      return Pool<Real>{rows_ + slot * dim_, marks_ + slot * marks_pitch_, 0};
    };
    const auto count_of = [&](int64_t stretch) -> int64_t& {
      return counts_[stretches_.slot(cut, stretch)];
    };
    for (; cut.position < end; cut.position += stretches_.length()) {
      const int64_t stretch = stretches_.number_of(cut);
      Pool<Real> pool = in_slot(stretch);
      worker.pool(cut, min_of(cut.position + stretches_.length(), end), pool);
      const auto meet = [&](int64_t own, const Group& group) {
        count_of(own) = pool.count;
        if (__atomic_add_fetch(counters_ + group.counter, 1, __ATOMIC_ACQ_REL) < group.count)
          return false;
        pool = in_slot(group.first);
        pool.count = count_of(group.first);
        for (int64_t k = 1, other = group.first + group.step; k < group.count;
             ++k, other += group.step) {
          const Pool<Real> later = in_slot(other);
          pooling_.take(pool, later.row, worker.dim(cut), count_of(other),
                        [&](int64_t i) { return later.marks[i]; });
        }
        return true;
      };
      if (stretches_.climb(cut, stretch, meet)) worker.finish(cut, pool);
    }
  }

  int threads_;
  int64_t places_;
  int64_t length_;
  Stretches stretches_;
  Pooling<Real> pooling_;
  int64_t dim_;
  int64_t row_pitch_;
  int64_t own_pitch_;
  int64_t marks_pitch_;
  Real* own_rows_;
  int64_t* own_marks_;
  Real* rows_;
  int64_t* marks_;
  int64_t* counts_;
  int* counters_;
  char* zeros_;
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::rows

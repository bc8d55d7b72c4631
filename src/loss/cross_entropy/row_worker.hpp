// Cross entropy and its gradient on a CPU. A thread takes whole rows, and goes through each in
// blocks that are small enough to stay in L1.
//
// As in rows.cuh, the first pass keeps a running maximum and rescales its sum when that rises
// (Milakov and Gimelshein, "Online normalizer calculation for softmax", 2018). But exponentials are
// costly on a CPU, so they are kept in scratch instead of being computed twice. With m[b] the row's
// maximum up to and including block b:
//
//   first pass    scratch  = exp(z - m[b])
//   second pass   gradient = scratch * (factor * exp(m[b] - max))
//
// The bracket is one number for the whole block. The cost is thus one exponential an element, and
// one read and one write of the row.
//
// A short row is a chain of steps that wait for each other: maximum, exponentials, sum, logarithm.
// So the first pass takes a batch of short rows through each step together, and their chains
// overlap. A row of only a few classes would also leave most of each vector idle, so those go side
// by side, with a row in each lane.
#pragma once

#include "core/parallel.hpp"
#include "core/simd/cache.hpp"
#include "core/simd/exp.hpp"
#include "core/simd/row.hpp"
#include "loss/cross_entropy/cross_entropy.hpp"

namespace hotloop::loss {
inline namespace HOTLOOP_ISA {

// Longer blocks spend less on reductions; shorter ones keep each float32 sum accurate.
inline constexpr int64_t block_length = 512;
// With more classes, moving them one by one into the lanes costs what it saves.
inline constexpr int few_classes = 8;
// A row of more vectors has enough work of its own to overlap, and a batch of them would crowd L1.
inline constexpr int few_vectors = 8;

template <class T>
class RowWorker {
 public:
  using Task = CrossEntropy::Task;
  using Real = RealOf<T>;
  using Vec = simd::Vec<Real>;

  static int64_t padded(int64_t length) { return round_up(length, simd::cache_line); }
  static int64_t scratch_size(int64_t classes) {
    return padded(classes) + padded(ceil_div(classes, block_length));
  }

  RowWorker(const CrossEntropy& job, Real* scratch)
      : job_(job),
        gain_(job.gain<Real>()),
        cap_(static_cast<Real>(job.softcap)),
        exponentials_(scratch),
        maxima_(scratch + padded(job.classes)) {}

  /// Comes before any work on a row. The rows after it, up to `end`, must be this worker's next.
  HOTLOOP_INLINE void turn_to(int64_t row, int64_t end) {
    if (!is_batched() || ++lane_ < lanes) return;
    lane_ = 0;
    const auto rows = static_cast<int>(min_of<int64_t>(end - row, lanes));
    job_.classes <= few_classes ? sum_side_by_side(row, rows) : sum_step_by_step(row, rows);
  }

  /// Returns the row's loss.
  Real process(const Totals& totals, int64_t row) const {
    const int64_t target = job_.targets[row];
    const T* const logits = job_.logits.at<T>(row);
    T* const out = job_.out.at<T>(row);
    if (job_.is_ignored(target)) {
      if (job_.writes()) clear(out);
      return 0;
    }

    const Real target_logit = logit(logits, target);
    const Row<Real> result(job_, totals, row, target, target_logit, sum(logits));
    if (job_.task == Task::log_softmax) {
      simd::for_each_vector<Real>(job_.classes, [&](auto at) {
        at.store(out, (at.load(logits) - result.max) - result.log_sum);
      });
    } else if (job_.writes()) {
      write_gradient(logits, result, out);
      out[target] = narrow<T>(result.target_gradient(job_, target, target_logit));
    }
    return result.loss;
  }

  void describe(int64_t row) const {
    const int64_t target = job_.targets[row];
    const T* const logits = job_.logits.at<T>(row);
    const Sums<Real> sums = sum(logits);
    // The maxima say which block to look in, unless there is a NaN.
    int64_t argmax = 0;
    if (is_finite(sums.sum)) {
      while (argmax < job_.classes && maxima_[argmax / block_length] < sums.max)
        argmax += block_length;
    }
    for (int64_t i = argmax; i < job_.classes && !is_nan(widen(logits[argmax])); ++i) {
      const Real z = widen(logits[i]);
      if (z > widen(logits[argmax]) || is_nan(z)) argmax = i;
      if (z == sums.max && is_finite(sums.sum)) break;
    }
    set_stats<Real>(job_, row, target, job_.is_ignored(target) ? 0 : widen(logits[target]), sums,
                    argmax);
  }

  /// After the scale and the cap.
  Real logit(const T* logits, int64_t column) const {
    if (is_batched()) return batch_.logits[lane_][column];
    return cap(simd::broadcast(widen(logits[column])))[0];
  }

  /// The first pass.
  HOTLOOP_INLINE Sums<Real> sum(const T* logits) const {
    if (!is_batched()) return sum_by_blocks(logits);
    maxima_[0] = batch_.max[lane_];
    return {maxima_[0], batch_.sum[lane_], batch_.spread[lane_]};
  }

  /// The second pass, for all but the target's entry.
  void write_gradient(const T* logits, const Row<Real>& row, T* out) const {
    for (int64_t start = 0; start < job_.classes; start += block_length) {
      const Real below = maxima_[start / block_length] - row.max;
      const Real factor = below == 0 ? row.factor : row.factor * std::exp(below);
      const int64_t length = min_of(block_length, job_.classes - start);
      const Real* const kept = is_batched() ? batch_.exponentials[lane_] : exponentials_ + start;
      if (!job_.is_general()) {
        simd::for_each_vector<Real>(
            length, [=](auto at) { at.store(out + start, factor * at.load(kept)); });
        continue;
      }
      simd::for_each_vector<Real>(length, [&](auto at) {
        const Vec value = factor * at.load(kept) - row.even * weights(at, start);
        if (cap_ == 0) return at.store(out + start, value);
        const Vec z = is_batched() ? at.load(batch_.logits[lane_]) : cap(at.load(logits + start));
        at.store(out + start, value * cap_slope(z, cap_));
      });
    }
  }

  void clear(T* out) const {
    if (job_.classes > 0) __builtin_memset(out, 0, job_.classes * sizeof(T));
  }

 private:
  static constexpr int lanes = simd::lanes<Real>;
  static constexpr int short_row = few_vectors * lanes;
  static_assert(short_row >= few_classes);

  /// The first pass of some short rows.
  struct Batch {
    Real logits[lanes][short_row];  ///< After the scale and the cap.
    Real exponentials[lanes][short_row];
    Vec max, sum, spread;
  };

  static bool is_nan(Real value) { return !(value <= infinity<Real>); }
  bool is_batched() const { return job_.classes > 0 && job_.classes <= short_row; }

  void sum_side_by_side(int64_t first, int rows) {
    const auto classes = static_cast<int>(job_.classes);
    T columns[few_classes][lanes];
    for (int lane = 0; lane < lanes; ++lane) {
      const T* const row = job_.logits.at<T>(first + min_of(lane, rows - 1));
      HOTLOOP_ROLLED
      for (int c = 0; c < classes; ++c) columns[c][lane] = row[c];
    }
    Vec z[few_classes], max = simd::broadcast(-largest<Real>), sum{}, spread{};
    for (int c = 0; c < classes; ++c) max = max_of(max, z[c] = cap(simd::load(columns[c])));
    for (int c = 0; c < classes; ++c) {
      const Vec below = z[c] - max, exponentials = simd::exp(below);
      sum += exponentials;
      if (job_.smoothing != 0) spread -= weighted(simd::broadcast(job_.weight<Real>(c)), below);
      if (job_.task == Task::stats) spread -= weighted(exponentials, below);
      for (int lane = 0; lane < lanes; ++lane) {
        batch_.logits[lane][c] = z[c][lane];
        batch_.exponentials[lane][c] = exponentials[lane];
      }
    }
    batch_.max = max, batch_.sum = sum, batch_.spread = spread;
  }

  void sum_step_by_step(int64_t first, int rows) {
    const bool for_entropy = job_.task == Task::stats;
    const auto for_each_needed = [&](auto step) {
      for (int i = 0; i < rows; ++i)
        if (for_entropy || !job_.is_ignored(job_.targets[first + i])) step(i);
    };
    for_each_needed([&](int i) {
      const T* const row = job_.logits.at<T>(first + i);
      Vec maxima = simd::broadcast(-largest<Real>);
      simd::for_each_vector<Real>(job_.classes, [&](auto at) {
        const Vec z = at.or_else(cap(at.load(row)), -infinity<Real>);
        maxima = max_of(maxima, z);
        simd::store(batch_.logits[i] + at.index, z);
      });
      batch_.max[i] = simd::max(maxima);
    });
    for_each_needed([&](int i) {
      Vec sums{}, spreads{};
      simd::for_each_vector<Real>(job_.classes, [&, max = batch_.max[i]](auto at) {
        const Vec below = simd::load(batch_.logits[i] + at.index) - max;
        const Vec exponentials = simd::exp(below);
        simd::store(batch_.exponentials[i] + at.index, exponentials);
        sums += exponentials;
        if (job_.smoothing != 0) spreads -= weighted(weights(at, 0), below);
        if (for_entropy) spreads -= weighted(exponentials, below);
      });
      batch_.sum[i] = simd::sum(sums), batch_.spread[i] = simd::sum(spreads);
    });
  }

  Sums<Real> sum_by_blocks(const T* logits) const {
    Real max = -largest<Real>;
    double sum = 0;
    double spread = 0;
    double weight = 0;  // For smoothing: of the logits so far.
    for (int64_t start = 0; start < job_.classes; start += block_length) {
      const T* const block = logits + start;
      const int64_t length = min_of(block_length, job_.classes - start);
      Real* const kept = exponentials_ + (job_.task == Task::gradient ? start : 0);
      // The scratch is padded, and takes whole vectors: a masked store would stall the next load.
      Vec maxima = simd::broadcast(max);
      simd::for_each_vector<Real>(length, [&](auto at) {
        const Vec z = at.or_else(cap(at.load(block)), -infinity<Real>);
        maxima = max_of(maxima, z);
        simd::store(kept + at.index, z);
      });
      if (const Real raised = simd::max(maxima); start == 0) {
        max = raised;
      } else if (raised > max) {
        const double shrink = exp(double{max} - raised);
        if (job_.task == Task::stats && sum != 0)
          spread = (spread + sum * (double{raised} - max)) * shrink;
        spread += weighted(weight, double{raised} - max);
        sum *= shrink;
        max = raised;
      }
      maxima_[start / block_length] = max;

      Vec spreads{};
      if (job_.smoothing != 0) {
        Vec added{};
        simd::for_each_vector<Real>(length, [&](auto at) {
          spreads += weighted(weights(at, start), max - at.load(kept));
          added += weights(at, start);
        });
        weight += simd::sum(added);
      }
      Vec sums{};
      const bool for_entropy = job_.task == Task::stats;
      simd::for_each_vector<Real>(length, [&](auto at) {
        // Memory would otherwise stand idle through the arithmetic.
        simd::prefetch(reinterpret_cast<const char*>(block + at.index) + simd::prefetch_bytes);
        const Vec below = simd::load(kept + at.index) - max;
        const Vec exponentials = simd::exp(below);
        simd::store(kept + at.index, exponentials);
        sums += exponentials;
        if (for_entropy) spreads -= weighted(exponentials, below);
      });
      sum += simd::sum(sums);
      spread += simd::sum(spreads);
    }
    return {max, static_cast<Real>(sum), static_cast<Real>(spread)};
  }

  HOTLOOP_INLINE Vec cap(Vec z) const {
    return cap_ == 0 ? z * gain_ : capped(z, gain_, cap_, [](Vec x) { return simd::tanh(x); });
  }

  template <class At>
  HOTLOOP_INLINE Vec weights(At at, int64_t start) const {
    if (job_.weights != nullptr) return at.load(static_cast<const Real*>(job_.weights) + start);
    return at.or_else(Vec{} + 1, Real{0});
  }

  const CrossEntropy& job_;
  const Real gain_;
  const Real cap_;
  Real* const exponentials_;  // [classes]
  Real* const maxima_;        // [blocks]: the row's maximum up to and including each block.
  Batch batch_;
  int lane_ = lanes;  // That of the row at hand.
};

/// A worker for each thread, with its scratch.
template <class T>
class RowWorkers {
 public:
  RowWorkers(int threads, const CrossEntropy& job, Arena& arena)
      : job_(job),
        threads_(threads),
        grain_(grain_for(job.classes * int64_t{sizeof(RealOf<T>)})),
        stride_(job.task == CrossEntropy::Task::divisor ? 0
                                                        : RowWorker<T>::scratch_size(job.classes)),
        scratch_(arena.take<RealOf<T>>(workers_for(threads, job.rows(), grain_) * stride_)) {}

  /// Calls `body(worker, row)`.
  template <class Body>
  void for_each_row(Body body) const {
    parallel_by_shares(threads_, job_.rows(), grain_, [&](Piece piece) {
      RowWorker<T> worker(job_, scratch_ + piece.worker * stride_);
      for (int64_t row = piece.begin; row < piece.end; ++row) {
        worker.turn_to(row, piece.end);
        body(worker, row);
      }
    });
  }

 private:
  const CrossEntropy& job_;
  const int threads_;
  const int64_t grain_;
  const int64_t stride_;
  RealOf<T>* const scratch_;
};

inline void check_targets(int threads, const CrossEntropy& job) {
  check_indices(threads, *job.site, job.targets, job.classes,
                [&](int64_t target) { return job.is_bad(target); });
}

template <class Real>
Totals totals_of(const CrossEntropy& job) {
  Totals totals{};
  for (int64_t row = 0; row < job.rows(); ++row)
    totals.targets += job.share<Real>(job.targets[row]);
  for (int64_t i = 0; job.weights != nullptr && i < job.classes; ++i)
    totals.classes += job.weight<Real>(i);
  return totals;
}

template <class Real>
void reduce_losses(const CrossEntropy& job, const Totals& totals, const Real* losses) {
  if (job.reduction == Reduction::none) return;
  double total = 0;
  for (int64_t row = 0; row < job.rows(); ++row) total += losses[row];
  *job.loss.at<Real>(0) = static_cast<Real>(total * job.reducer(totals));
}

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::loss

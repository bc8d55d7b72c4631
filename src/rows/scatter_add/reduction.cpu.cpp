// Reduction on the CPU, as an operation of sums/pieces.hpp.
#include "rows/scatter_add/reduction.hpp"

#include "rows/sums/runs_on_cpu.hpp"

namespace hotloop::rows {
namespace {

// For a term, and for a row of the table or of `own`, that have another type.
constexpr int spare_rows = 2;

template <class Real>
class Worker {
 public:
  Worker(Cpu<simd::isa> cpu, const Reduction& job, Pooling<Real> pooling, Real* spare)
      : job_(job),
        pooling_(pooling),
        spare_(spare),
        width_(job.heads.weights.data != nullptr ? job.heads.width : job.dim),
        terms_(job.list, job.dim),
        add_(job.list.format.dtype, width_),
        adds_(add_.is_possible() && !job.is_extreme() && job.own.data == nullptr),
        widen_term_{converter(cpu, dtype_of<Real>(), job.list.format.dtype), job.dim},
        widen_table_{converter(cpu, dtype_of<Real>(), job.table.dtype), job.dim},
        round_(converter(cpu, job.table.dtype, dtype_of<Real>())) {
    terms_.weights_type = job.heads.format.dtype;
  }

  int64_t dim(const Cut&) const { return job_.dim; }

  Targets targets_of(const Cut& cut) const {
    if (cut.segment == job_.list.skipped) return {};
    return {target(cut), job_.dim * job_.table.bytes};
  }

  Real* place_for(const Cut& cut) const {
    const bool is_direct =
        job_.ending != Ending::add && round_ == nullptr && cut.segment != job_.list.skipped;
    return is_direct ? reinterpret_cast<Real*>(target(cut)) : nullptr;
  }

  void pool(const Cut& cut, int64_t end, Pool<Real>& pool) {
    if (cut.segment == job_.list.skipped) return;
    if (!adds_) return pool_row_by_row(cut, end, pool);
    for_each_head(
        [&](int64_t first) { pool.count = add_(terms_, cut.position, end, first, pool.row); });
  }

  void finish(const Cut& cut, const Pool<Real>& pool) const {
    if (cut.segment == job_.list.skipped) return;
    const int64_t dim = job_.dim;
    if (job_.reduce != Reduce::sum) conclude(cut.segment, pool);
    char* const to = target(cut);
    const Real* result = pool.row;
    if (job_.ending == Ending::add) {
      auto* const sum = const_cast<Real*>(widen_table_(to, spare_));
      add_to(sum, pool.row, dim, static_cast<Real>(job_.alpha));
      result = sum;
    }
    if (round_ != nullptr) {
      round_(to, result, dim);
    } else if (result != reinterpret_cast<Real*>(to)) {
      __builtin_memcpy(to, result, dim * sizeof(Real));
    }
  }

 private:
  char* target(const Cut& cut) const {
    return job_.table.even_row(job_.ending == Ending::list ? cut.begin : cut.segment);
  }

  // A few columns go one by one, since a masked load must wait for the stores that made them.
  static void add_to(Real* to, const Real* row, int64_t dim, Real alpha) {
    int64_t i = 0;
    for (; i + simd::lanes<Real> <= dim; i += simd::lanes<Real>)
      simd::store(to + i, simd::load(to + i) + alpha * simd::load(row + i));
    for (; i < dim; ++i) to[i] += alpha * row[i];
  }

  template <class Body>
  HOTLOOP_INLINE void for_each_head(Body body) {
    const Heads& heads = job_.heads;
    if (heads.weights.data == nullptr) return body(0);
    terms_.weights = heads.weights;
    for (int64_t first = 0; first < job_.dim; first += width_) {
      body(first);
      terms_.weights.data = static_cast<const char*>(terms_.weights.data) + heads.format.bytes;
    }
  }

  [[gnu::noinline]] void pool_row_by_row(const Cut& cut, int64_t end, Pool<Real>& pool) {
    const int64_t dim = job_.dim;
    const bool is_gated = job_.own.data != nullptr;
    Real* const own = spare_ + dim;
    for (int64_t j = 0; is_gated && j < dim; ++j)
      own[j] = number_at<Real>(job_.own.even_row(cut.segment, j), job_.own.dtype);
    pooling_.begin(pool, dim);
    for (int64_t i = cut.position; i < end; ++i) {
      prefetch_row(terms_.later_row(i), (is_gated ? 2 : 1) * dim * job_.list.format.bytes);
      if (terms_.row(i) == nullptr) continue;
      const Real* const row = widen_term_(terms_.row(i), spare_);
      for_each_head([&](int64_t first) {
        const Real weight = job_.sign() * terms_.weight<Real>(i);
        const DType dtype = is_gated ? job_.own.dtype : job_.list.format.dtype;
        Real* const to = spare_;
        const int64_t last = first + width_;
        if (is_gated) {
          for (int64_t j = first; j < last; ++j)
            to[j] = weight * gated(row[j], row[dim + j], weight, own[j], dtype);
        } else if (job_.is_extreme() && widen_term_.convert != nullptr && magnitude(weight) != 1) {
          for (int64_t j = first; j < last; ++j) to[j] = as_stored(weight * row[j], dtype);
        } else {
          for (int64_t j = first; j < last; ++j) to[j] = weight * row[j];
        }
      });
      pooling_.take(pool, spare_, dim, 1, [](int64_t) { return 1; });
    }
  }

  void conclude(int64_t key, const Pool<Real>& pool) const {
    if (job_.reduce == Reduce::mean) divide(pool.row, job_.dim, pool.count);
    if (job_.reduce == Reduce::min) scaled(pool.row, pool.row, job_.dim, Real{-1});
    if (job_.counts.data == nullptr) return;
    Real* const counts = job_.counts.at<Real>(key);
    for (int64_t j = 0; j < (job_.is_extreme() ? job_.dim : 1); ++j)
      counts[j] = static_cast<Real>(job_.is_extreme() ? pool.marks[j] : pool.count);
  }

  const Reduction& job_;
  Pooling<Real> pooling_;
  Real* spare_;
  int64_t width_;
  RunTerms terms_;
  RowAdder<Real, RunTerms> add_;
  bool adds_;
  Widener<Real> widen_term_;
  Widener<Real> widen_table_;
  ConvertRow round_;
};

template <class Real>
void reduce(Cpu<simd::isa> cpu, const Reduction& job, Arena& arena) {
  const Runs& runs = job.list.runs;
  const bool counts_ties = job.is_extreme() && job.counts.data != nullptr;
  const Pooling<Real> pooling{job.is_extreme(), counts_ties ? Marks::ties : Marks::none};
  const Pieces<Real> pieces(cpu.threads, arena, runs.count, runs.count, job.dim, pooling,
                            spare_rows);
  if (arena.sizing() || job.dim == 0) return;
  pieces.run(runs, [&](Real* spare) { return Worker<Real>(cpu, job, pooling, spare); });
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Reduction& job, Arena& arena) {
  with_dtype<float, double>(job.sums_type(),
                            [&]<class Real>(Real) { reduce<Real>(cpu, job, arena); });
}

}  // namespace hotloop::rows

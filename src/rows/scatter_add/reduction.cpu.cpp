// Reduction on the CPU, as an operation of sums/pieces.hpp.
#include "rows/scatter_add/reduction.hpp"

#include "core/simd/row.hpp"
#include "rows/sums/runs_on_cpu.hpp"

namespace hotloop::rows {
namespace {

// For a term, and for a row of the table or of `own`, that have another type.
constexpr int spare_rows = 2;

template <class Real>
class Worker {
 public:
  Worker(Cpu<simd::isa> cpu, const Reduction& job, Pooling<Real> pooling, Real* spare,
         Plan<Real>& plan)
      : job_(job),
        pooling_(pooling),
        spare_(spare),
        width_(job.heads.weights.data != nullptr ? job.heads.width : job.dim),
        plan_(plan),
        add_(job.list.format.dtype, width_),
        adds_(add_.is_possible() && !job.is_extreme() && job.own.data == nullptr),
        widen_term_{converter(cpu, dtype_of<Real>(), job.list.format.dtype), job.dim},
        widen_table_{converter(cpu, dtype_of<Real>(), job.table.dtype), job.dim},
        round_(converter(cpu, job.table.dtype, dtype_of<Real>())),
        adds_in_place_(job.ending == Ending::add && job.reduce == Reduce::sum &&
                       job.heads.weights.data == nullptr && widen_term_.convert == nullptr) {
    plan.start(job.list.runs.count, job.dim * job.list.format.bytes, true);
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
    if (job_.ending == Ending::list) clear_others(cut, end);
    if (cut.segment == job_.list.skipped) return;
    const Terms<Real> terms = planned(plan_, job_.list, cut.position, end);
    if (!adds_) return pool_row_by_row(terms, cut, end, pool);
    pool.count = end - cut.position;
    if (is_own_sum(cut, terms)) {
      // This path skips add_, which is what otherwise prefetches the later rows.
      prefetch_row(terms.later_rows[0], job_.dim * sizeof(Real));
      pool.row = const_cast<Real*>(reinterpret_cast<const Real*>(terms.rows[0]));
      return;
    }
    if (job_.heads.weights.data == nullptr) return add_(terms, pool.count, 0, pool.row);
    if (width_ == 1) return add_by_columns(terms, cut.position, pool);
    for (int64_t head = 0; head * width_ < job_.dim; ++head) {
      weigh(terms, cut.position, pool.count, head);
      add_(terms, pool.count, head * width_, pool.row);
    }
  }

  [[gnu::always_inline]] void finish(const Cut& cut, const Pool<Real>& pool) const {
    if (cut.segment == job_.list.skipped) return;
    const int64_t dim = job_.dim;
    if (job_.reduce != Reduce::sum) conclude(cut.segment, pool);
    char* const to = target(cut);
    const Real* result = pool.row;
    if (job_.ending == Ending::add) {
      if constexpr (std::is_same_v<Real, float>) {
        if (round_ != nullptr) [[unlikely]]
          return add_to_16_bits(to, pool.row);
      }
      auto* const sum = const_cast<Real*>(widen_table_(to, spare_));
      add_to(sum, pool.row);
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

  // A lone term can be added to the table from where it lies, so that both rows stream in together.
  // `finish` then only reads the pool.
  bool is_own_sum(const Cut& cut, const Terms<Real>& terms) const {
    return adds_in_place_ && cut.end - cut.begin == 1 && terms.weights[0] == 1;
  }

  void clear_others(const Cut& cut, int64_t end) const {
    const bool has_result = !cut.is_inside() && cut.segment != job_.list.skipped;
    const SpacedSink rows = job_.table.spaced();
    const int64_t first = cut.position + (has_result ? 1 : 0), bytes = job_.dim * job_.table.bytes;
    const int64_t together = rows.stride == bytes ? end - first : 1;
    for (int64_t row = first; row < end; row += together)
      __builtin_memset(rows.at<char>(row), 0, together * bytes);
  }

  // The last columns go a few at a time, since a masked load must wait for the stores that made
  // them.
  template <class T>
  HOTLOOP_INLINE void add_to(T* to, const Real* row) const {
    const auto alpha = static_cast<Real>(job_.alpha);
    const int64_t dim = job_.dim;
    int64_t i = 0;
    const auto add_by = [&]<int Count>(std::integral_constant<int, Count>) {
      for (; i + Count <= dim; i += Count) {
        simd::store_few(to + i,
                        simd::load_few<Count>(to + i) + alpha * simd::load_few<Count>(row + i));
      }
    };
    add_by(std::integral_constant<int, simd::lanes<Real>>{});
    if (i == dim) return;
    add_by(std::integral_constant<int, min_of(4, simd::lanes<Real>)>{});
    add_by(std::integral_constant<int, 1>{});
  }

  // In place, with no copy of the table's row in scratch.
  [[gnu::noinline]] void add_to_16_bits(char* to, const Real* row) const {
    with_dtype<Float16, BFloat16>(job_.table.dtype,
                                  [&]<class T>(T) { add_to(reinterpret_cast<T*>(to), row); });
  }

  HOTLOOP_INLINE Real weight_of(int64_t i, int64_t head) const {
    const Heads& heads = job_.heads;
    return number_at<Real>(
        heads.weights.at<char>(job_.list.position(i)) + head * heads.format.bytes,
        heads.format.dtype);
  }

  // Gives the terms, from the place `first` of the list on, their weights for one head. It copies
  // nothing of the job, since for a few terms that would cost more than the loop.
  void weigh(const Terms<Real>& terms, int64_t first, int64_t count, int64_t head) const {
    const SortedTerms& list = job_.list;
    const Heads& heads = job_.heads;
    const char* const zeros = plan_.zeros();
    with_real_type(heads.format.dtype, [&]<class T>(T) {
      for (int64_t i = 0; i < count; ++i) {
        const T weight = heads.weights.at<T>(list.position(first + i))[head];
        terms.weights[i] = terms.rows[i] != zeros ? static_cast<Real>(widen(weight)) : 0;
      }
    });
  }

  // With a weight for each column, a term is the product of two rows, and a vector spans heads.
  [[gnu::noinline]] void add_by_columns(const Terms<Real> terms, int64_t first,
                                        const Pool<Real>& pool) const {
    const SortedTerms list = job_.list;
    const SpacedSource weights = job_.heads.weights;
    const char* const zeros = plan_.zeros();
    const int64_t ahead = terms_ahead(2 * job_.dim * list.format.bytes), last = list.runs.count - 1;
    with_types_of<Real>(list.format.dtype, job_.heads.format.dtype, [&]<class T, class W>(T, W) {
      simd::for_each_vector<Real>(job_.dim, [&](auto at) {
        simd::Vec<Real> sums{};
        for (int64_t i = 0; i < pool.count; ++i) {
          const int64_t later = list.position(min_of(first + i + ahead, last));
          simd::prefetch(weights.at<W>(later) + at.index);
          simd::prefetch(simd::unchecked_row(terms.later_rows[i], at.index, sizeof(T)));
          if (terms.rows[i] == zeros) continue;
          sums = simd::fused(at.load(weights.at<W>(list.position(first + i))),
                             at.load(reinterpret_cast<const T*>(terms.rows[i])), sums);
        }
        at.store(pool.row, sums);
      });
    });
  }

  [[gnu::noinline]] void pool_row_by_row(const Terms<Real>& terms, const Cut& cut, int64_t end,
                                         Pool<Real>& pool) {
    const int64_t dim = job_.dim;
    const bool is_gated = job_.own.data != nullptr;
    Real* const own = spare_ + dim;
    for (int64_t j = 0; is_gated && j < dim; ++j)
      own[j] = number_at<Real>(job_.own.even_row(cut.segment, j), job_.own.dtype);
    pooling_.begin(pool, dim);
    for (int64_t i = 0; i < end - cut.position; ++i) {
      prefetch_row(terms.later_rows[i], (is_gated ? 2 : 1) * dim * job_.list.format.bytes);
      if (terms.rows[i] == plan_.zeros()) continue;
      const Real* const row = widen_term_(terms.rows[i], spare_);
      for (int64_t head = 0, first = 0; first < dim; ++head, first += width_) {
        const bool has_heads = job_.heads.weights.data != nullptr;
        const Real weight =
            job_.sign() * (has_heads ? weight_of(cut.position + i, head) : terms.weights[i]);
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
      }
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
  Plan<Real>& plan_;
  RowAdder<Real> add_;
  bool adds_;
  Widener<Real> widen_term_;
  Widener<Real> widen_table_;
  ConvertRow round_;
  bool adds_in_place_;
};

template <class Real>
void reduce(Cpu<simd::isa> cpu, const Reduction& job, Arena& arena) {
  const Runs& runs = job.list.runs;
  const bool counts_ties = job.is_extreme() && job.counts.data != nullptr;
  const Pooling<Real> pooling{job.is_extreme(), counts_ties ? Marks::ties : Marks::none};
  const Pieces<Real> pieces(cpu.threads, arena, runs.count, runs.count, job.dim, pooling,
                            spare_rows);
  if (arena.sizing() || job.dim == 0) return;
  pieces.run(runs, [&](auto&&... own) { return Worker<Real>(cpu, job, pooling, own...); });
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Reduction& job, Arena& arena) {
  with_dtype<float, double>(job.sums_type(),
                            [&]<class Real>(Real) { reduce<Real>(cpu, job, arena); });
}

}  // namespace hotloop::rows

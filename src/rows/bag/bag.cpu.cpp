// Bags on the CPU, as an operation of sums/pieces.hpp.
#include "rows/bag/bag.hpp"

#include "rows/sums/pieces.hpp"

namespace hotloop::rows {
namespace {

// A table smaller than this is likely to be in the cache, where prefetching only costs.
constexpr int64_t least_prefetched_bytes = 1 << 20;

// The rows that one table's ids name. They have been checked, so any other id is padding.
struct Terms {
  SpacedSource ids;
  bool is_wide;
  int64_t padding;
  const char* table;
  int64_t stride;
  int64_t ahead;
  int64_t last;
  SpacedSource weights;
  DType weights_type;

  Terms(const Bags& bags, const TableEntry& own)
      : ids(bags.ids.source.spaced()),
        is_wide(bags.ids.wide),
        padding(bags.rules.padding),
        table(static_cast<const char*>(own.rows.data)),
        stride(own.rows.stride),
        ahead(own.length * magnitude(stride) >= least_prefetched_bytes
                  ? terms_ahead(own.dim * bags.format.bytes)
                  : 0),
        last(bags.ids.count - 1),
        weights(bags.weights.spaced()),
        weights_type(bags.weights.dtype) {}

  HOTLOOP_INLINE int64_t id(int64_t i) const {
    return is_wide ? *ids.at<int64_t>(i) : *ids.at<int32_t>(i);
  }

  HOTLOOP_INLINE const char* row(int64_t i) const {
    const int64_t own = id(i);
    return own < 0 || own == padding ? nullptr : table + own * stride;
  }

  template <class Real>
  HOTLOOP_INLINE Real weight(int64_t i) const {
    return weights.data != nullptr ? number_at<Real>(weights.at<char>(i), weights_type) : 1;
  }

  HOTLOOP_INLINE bool prefetches() const { return ahead > 0; }

  HOTLOOP_INLINE const char* later_row(int64_t i) const {
    return simd::unchecked_row(table, id(min_of(i + ahead, last)), stride);
  }
};

// Short bags have so few terms that even a call for each would double the time. Returns the first
// bag that it has not done.
template <class T, int Half>
int64_t pool_short_bags(const Bag& job, const Terms& given, int64_t dim, SpacedSink out,
                        int64_t first, int64_t last, int64_t most) {
  using Real = decltype(widen(T{}));
  const auto loop = [&, terms = given, is_mean = job.bags.mode == Mode::mean](auto is_plain) {
    const Indices& offsets = job.bags.offsets.given;
    Terms own = terms;
    if (is_plain) own.weights.data = nullptr, own.ahead = 0;
    T* row = out.at<T>(0);
    for (int64_t bag = first, begin = job.bags.offsets[bag]; bag < last; ++bag) {
      const int64_t end =
          bag + 1 < offsets.count ? offsets.listed(bag + 1) : job.bags.offsets[bag + 1];
      if (end - begin > most) return bag;
      add_rows<T, Half>(own, begin, end, 0, dim, [=](int64_t column, auto sum, int64_t count) {
        if (is_mean && count > 1) sum /= static_cast<Real>(count);
        simd::store_few(row + column, sum);
      });
      begin = end;
      row = SpacedSink(row, out.stride).at<T>(1);
    }
    return last;
  };
  return given.weights.data == nullptr && !given.prefetches() ? loop(std::true_type{})
                                                              : loop(std::false_type{});
}

template <class Real>
class Worker {
 public:
  Worker(Cpu<simd::isa> cpu, const Bag& job, Pooling<Real> pooling, Real* spare)
      : job_(job),
        pooling_(pooling),
        spare_(spare),
        widen_(converter(cpu, dtype_of<Real>(), job.bags.format.dtype)),
        round_(converter(cpu, job.out.dtype, dtype_of<Real>())),
        terms_(job.bags, home_.table),
        add_(job.bags.format.dtype, 1) {}

  bool hurry(Cut& cut, int64_t end, int64_t most) {
    enter(cut.segment);
    if (hurried_ == nullptr) return false;
    const int64_t stop =
        hurried_(job_, terms_, home_.table.dim, {out(cut), job_.out.spaced().stride}, cut.segment,
                 min_of(end, end_bag_), most);
    if (stop == cut.segment) return false;
    cut.segment = stop - 1;
    return true;
  }

  int64_t dim(const Cut&) const { return home_.table.dim; }

  Real* place_for(const Cut& cut) {
    enter(cut.segment);
    return round_ == nullptr ? static_cast<Real*>(out(cut)) : nullptr;
  }

  void pool(const Cut& cut, int64_t end, Pool<Real>& pool) {
    enter(cut.segment);
    if (adds_) {
      pool.count = add_(terms_, cut.position, end, 0, pool.row);
    } else {
      pool_row_by_row(cut.position, end, pool);
    }
  }

  void finish(const Cut& cut, const Pool<Real>& pool) const {
    const int64_t dim = home_.table.dim;
    if (job_.bags.mode == Mode::mean) divide(pool.row, dim, pool.count);
    if (round_ != nullptr) {
      round_(out(cut), pool.row, dim);
    } else if (pool.row != out(cut)) {
      __builtin_memcpy(out(cut), pool.row, dim * sizeof(Real));
    }
    if (pooling_.marks == Marks::winners)
      __builtin_memcpy(job_.winners.at<int64_t>(cut.segment), pool.marks, dim * sizeof(int64_t));
  }

 private:
  using ShortLoop = decltype(&pool_short_bags<Real, 1>);

  void* out(const Cut& cut) const {
    return job_.out.even_row(cut.segment - first_bag_, home_.column);
  }

  // Bags come in rising order.
  HOTLOOP_INLINE void enter(int64_t bag) {
    if (bag < end_bag_) [[likely]]
      return;
    const Bags& bags = job_.bags;
    home_ = bags.home(bag);
    first_bag_ = bag - home_.sample;
    end_bag_ = bags.features != nullptr ? first_bag_ + bags.samples : bags.offsets.bags();
    terms_ = {bags, home_.table};
    add_ = {bags.format.dtype, home_.table.dim};
    adds_ = add_.is_possible() && !pooling_.is_greatest;
    if (!adds_ || job_.out.dtype != bags.format.dtype) {
      hurried_ = nullptr;
      return;
    }
    hurried_ = choose_loop<Real>(
        bags.format.dtype, home_.table.dim,
        []<class T, int Half>() -> ShortLoop { return pool_short_bags<T, Half>; });
  }

  [[gnu::noinline]] void pool_row_by_row(int64_t begin, int64_t end, Pool<Real>& pool) const {
    const int64_t dim = home_.table.dim;
    pooling_.begin(pool, dim);
    for (int64_t i = begin; i < end && dim > 0; ++i) {
      prefetch_row(terms_.later_row(i), dim * job_.bags.format.bytes);
      if (terms_.row(i) == nullptr) continue;
      const Real* row = Widener<Real>{widen_, dim}(terms_.row(i), spare_);
      if (terms_.weights.data != nullptr) row = scaled(spare_, row, dim, terms_.weight<Real>(i));
      pooling_.take(pool, row, dim, 1, [id = terms_.id(i)](int64_t) { return id; });
    }
  }

  const Bag& job_;
  Pooling<Real> pooling_;
  Real* spare_;
  ConvertRow widen_;
  ConvertRow round_;
  // These are for the feature that the worker is in.
  Home home_ = {};
  int64_t first_bag_ = 0;
  int64_t end_bag_ = 0;
  Terms terms_;
  RowAdder<Real, Terms> add_;
  bool adds_ = false;
  ShortLoop hurried_ = nullptr;
};

template <class Real>
void pool(Cpu<simd::isa> cpu, const Bag& job, Arena& arena) {
  const Bags& bags = job.bags;
  const Pooling<Real> pooling{bags.mode == Mode::max,
                              job.winners.data != nullptr ? Marks::winners : Marks::none};
  const Pieces<Real> pieces(cpu.threads, arena, bags.offsets.places(), bags.ids.count,
                            bags.format.widest, pooling, 1);
  if (arena.sizing()) return;
  bags.check(cpu.threads);
  if (bags.format.widest == 0) return;
  pieces.run(bags.offsets, [&](Real* spare) { return Worker<Real>(cpu, job, pooling, spare); });
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Bag& job, Arena& arena) {
  with_dtype<float, double>(working_type(job.bags.format.dtype, job.out.dtype),
                            [&]<class Real>(Real) { pool<Real>(cpu, job, arena); });
}

}  // namespace hotloop::rows

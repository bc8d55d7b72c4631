// Bags on the CPU, as an operation of sums/pieces.hpp.
#include "rows/bag/bag.hpp"

#include "rows/sums/pieces.hpp"

namespace hotloop::rows {
namespace {

// A table smaller than this is likely to be in a core's own cache, where prefetching only costs.
constexpr int64_t least_prefetched_bytes = 1 << 20;
// Up to here, a maximum is found a column at a time.
constexpr int64_t most_scalar_dim = 4;

template <class Real>
int64_t count_present(const Terms<Real>& terms, int64_t count, const char* zeros) {
  int64_t present = 0;
  for (int64_t i = 0; i < count; ++i) present += terms.rows[i] != zeros ? 1 : 0;
  return present;
}

// Short bags have so few terms that even a call for each would double the time. Returns the first
// bag that it has not done.
template <class T, Span Takes, class Real = decltype(widen(T{}))>
int64_t pool_short_bags(const Bags& bags, const Plan<Real>& plan, Terms<Real> terms, int64_t dim,
                        SpacedSink out, int64_t first, int64_t last, int64_t most) {
  const Offsets& offsets = bags.offsets;
  const bool is_mean = bags.mode == Mode::mean;
  const int64_t planned = plan.end();
  T* row = out.at<T>(0);
  for (int64_t bag = first, begin = offsets[bag]; bag < last; ++bag) {
    const int64_t end = offsets[bag + 1], count = end - begin;
    if (count > most || end > planned) return bag;
    const int64_t divisor = is_mean ? count_present(terms, count, plan.zeros()) : 1;
    add_rows<T, Takes>(terms, count, 0, dim, [=](int64_t column, auto sum) {
      if (divisor > 1) [[unlikely]]
        sum /= static_cast<Real>(divisor);
      simd::store_few(row + column, sum);
    });
    terms = terms.after(count);
    begin = end;
    row = SpacedSink(row, out.stride).at<T>(1);
  }
  return last;
}

template <class Real>
class Worker {
 public:
  Worker(Cpu<simd::isa> cpu, const Bag& job, Pooling<Real> pooling, Real* spare, Plan<Real>& plan)
      : job_(job),
        pooling_(pooling),
        spare_(spare),
        widen_(converter(cpu, dtype_of<Real>(), job.bags.format.dtype)),
        round_(converter(cpu, job.out.dtype, dtype_of<Real>())),
        plan_(plan),
        add_(job.bags.format.dtype, 1) {}

  bool hurry(Cut& cut, int64_t end, int64_t most) {
    enter(cut.segment);
    if (hurried_ == nullptr || cut.end - cut.begin > most) return false;
    const int64_t stop =
        hurried_(job_.bags, plan_, planned(cut.begin, cut.end), home_.table.dim,
                 {out(cut), job_.out.spaced().stride}, cut.segment, min_of(end, end_bag_), most);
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
    const Terms<Real> terms = planned(cut.position, end);
    if (pooling_.is_greatest && home_.table.dim <= most_scalar_dim)
      return find_narrow_maxima(terms, cut.position, end, pool);
    if (!adds_) return pool_row_by_row(terms, cut.position, end, pool);
    const int64_t count = end - cut.position;
    add_(terms, count, 0, pool.row);
    pool.count = job_.bags.mode == Mode::mean ? count_present(terms, count, plan_.zeros()) : count;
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
  using ShortLoop = decltype(&pool_short_bags<Real, Span{1}>);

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
    const TableEntry& table = home_.table;
    plan_.start(bags.offsets[end_bag_], table.dim * bags.format.bytes,
                table.length * magnitude(table.rows.stride) >= least_prefetched_bytes);
    add_ = {bags.format.dtype, home_.table.dim};
    adds_ = add_.is_possible() && !pooling_.is_greatest;
    if (!adds_ || job_.out.dtype != bags.format.dtype) {
      hurried_ = nullptr;
      return;
    }
    hurried_ = choose_loop<Real>(
        bags.format.dtype, home_.table.dim,
        []<class T, Span Takes>() -> ShortLoop { return pool_short_bags<T, Takes>; });
  }

  HOTLOOP_INLINE Terms<Real> planned(int64_t begin, int64_t end) {
    return plan_.cover(begin, end, [this](auto... given) { list_terms(given...); });
  }

  // The ids and the weights are read in bursts, between which the processor's own prefetcher stops.
  static void prefetch_next(SpacedSource list, int64_t first, int64_t count) {
    if (list.stride <= 0 || list.stride > int64_t{sizeof(int64_t)}) return;
    const char* const next = simd::unchecked_row(list.data, first, list.stride);
    for (int64_t at = 0; at < count * list.stride; at += simd::cache_line)
      simd::prefetch(simd::unchecked_row(next, at, 1));
  }

  // The ids have been checked, so any that names no row is padding.
  [[gnu::noinline]] void list_terms(int64_t first, int64_t count, const char** __restrict rows,
                                    Real* __restrict weights) const {
    const Bags& bags = job_.bags;
    const char* const zeros = plan_.zeros();
    bags.ids.with_reader([=, table = home_.table.rows, padding = bags.rules.padding](auto id_at) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t id = id_at(first + i);
        const char* const row = simd::unchecked_row(table.data, id, table.stride);
        rows[i] = ((id < 0) | (id == padding)) ? zeros : row;
      }
    });
    prefetch_next(bags.ids.source.spaced(), first + count, count);
    if (bags.weights.data == nullptr) {
      for (int64_t i = 0; i < count; ++i) weights[i] = 1;
      return;
    }
    prefetch_next(bags.weights.spaced(), first + count, count);
    with_real_type(bags.weights.dtype, [=, given = bags.weights.spaced()]<class T>(T) {
      const auto convert = [=](auto weight_at) {
        for (int64_t i = 0; i < count; ++i) {
          const auto weight = static_cast<Real>(simd::load_few<1>(weight_at(first + i)));
          weights[i] = rows[i] != zeros ? weight : 0;
        }
      };
      // Only contiguous weights can be loaded in vectors.
      given.stride == sizeof(T) ? convert([=](int64_t i) { return given.at<T>(0) + i; })
                                : convert([=](int64_t i) { return given.at<T>(i); });
    });
  }

  void find_narrow_maxima(const Terms<Real>& terms, int64_t begin, int64_t end,
                          Pool<Real>& pool) const {
    const int64_t count = end - begin;
    const char* const zeros = plan_.zeros();
    int64_t first = 0;
    while (first < count && terms.rows[first] == zeros) ++first;
    pool.count = count - first;
    if (first == count) return pooling_.begin(pool, home_.table.dim);
    with_real_type(job_.bags.format.dtype, [&]<class T>(T) {
      for (int64_t j = 0; j < home_.table.dim; ++j) {
        const auto value = [&](int64_t i) -> Real {
          return simd::load_few<1>(reinterpret_cast<const T*>(terms.rows[i]) + j);
        };
        Real best = value(first);
        int64_t winner = first;
        for (int64_t i = first + 1; i < count; ++i) {
          if (!(value(i) <= best) && terms.rows[i] != zeros && beats(value(i), best))
            best = value(winner = i);
        }
        pool.row[j] = best;
        if (pooling_.marks == Marks::winners) pool.marks[j] = job_.bags.ids.listed(begin + winner);
      }
    });
  }

  [[gnu::noinline]] void pool_row_by_row(const Terms<Real>& terms, int64_t begin, int64_t end,
                                         Pool<Real>& pool) const {
    const int64_t dim = home_.table.dim;
    pooling_.begin(pool, dim);
    for (int64_t i = 0; i < end - begin && dim > 0; ++i) {
      if (terms.later_rows != nullptr)
        prefetch_row(terms.later_rows[i], dim * job_.bags.format.bytes);
      if (terms.rows[i] == plan_.zeros()) continue;
      const Real* row = Widener<Real>{widen_, dim}(terms.rows[i], spare_);
      if (job_.bags.weights.data != nullptr) row = scaled(spare_, row, dim, terms.weights[i]);
      pooling_.take(pool, row, dim, 1,
                    [id = job_.bags.ids.listed(begin + i)](int64_t) { return id; });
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
  Plan<Real>& plan_;
  RowAdder<Real> add_;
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
  pieces.run(bags.offsets, [&](auto&&... own) { return Worker<Real>(cpu, job, pooling, own...); });
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Bag& job, Arena& arena) {
  with_dtype<float, double>(working_type(job.bags.format.dtype, job.out.dtype),
                            [&]<class Real>(Real) { pool<Real>(cpu, job, arena); });
}

}  // namespace hotloop::rows

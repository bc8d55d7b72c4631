// The CPU's shortcut for rows of a few numbers, where sorting would cost several times the sums.
//
// Each thread owns a range of the table's rows. It goes through all the ids in order, and keeps a
// *tally* for each of its rows that they name: the result so far, in float64 so that a frequent id
// loses nothing. A row's terms are therefore added in the same order on any number of threads. If
// the table is not much longer than the list of ids, every row has a tally. Otherwise a hash table
// finds them. Bound by the latency of the caches.
//
// Many ids that name only the first few rows, as in a histogram, would share out badly. They are
// cut into a fixed number of parts instead. Each part has a tally for each of those rows, and the
// parts' tallies are added up in order.
#include "core/simd/cache.hpp"
#include "core/simd/few.hpp"
#include "rows/scatter_add/scatter_add.hpp"

namespace hotloop::rows {
namespace {

constexpr int most_dim = 4;
// A tally for every row must be cleared and looked at, which costs about as much as hashing an id.
constexpr int64_t most_rows_for_each_id = 2;
constexpr int64_t slots_for_each_id = 3;
constexpr int64_t batch = 256;
constexpr int64_t ahead = 24;
// Fewer ids are done before a second thread has woken.
constexpr int64_t least_ids_for_each_thread = 1 << 13;
// Every thread reads every id, so more threads than this only add to the traffic.
constexpr int most_threads = 8;
// With this many ids for each row, adding up the parts' tallies costs little beside making them.
constexpr int64_t least_ids_for_parts = 8 * most_threads;

// A tally starts with these bits, which no sum has. Taken as a number they are a NaN.
constexpr uint64_t unused = ~uint64_t{0};

// Which loop takes the terms in. The first three are for single numbers, and `plain` has neither
// picks nor weights.
enum class Loop : std::uint8_t { plain, sum, mean, sums, extremes, gated };

Loop loop_for(const ScatterAdd& job) {
  const Reduction& to = job.result;
  if (to.own.data != nullptr) return Loop::gated;
  if (to.is_extreme()) return Loop::extremes;
  if (to.dim > 1) return Loop::sums;
  if (to.reduce == Reduce::mean) return Loop::mean;
  return job.input.lists_terms() ? Loop::sum : Loop::plain;
}

// A mean's tally ends with its count, and a maximum's with the ties of each column.
int64_t width_of(const Reduction& to) {
  return to.dim + (to.is_extreme() ? to.dim : to.reduce == Reduce::mean ? 1 : 0);
}

// Some of the ids and some of the rows, with their part of the workspace.
struct Share {
  int64_t begin;  // Among the ids.
  int64_t end;
  int64_t first_row;
  int64_t rows;
  int64_t capacity;  // In tallies.
  double* tallies;
  int64_t* keys;  // Null if every row has a tally.
  uint32_t* slots;

  HOTLOOP_INLINE bool owns(int64_t id, const IdRules& rules) const {
    return (static_cast<uint64_t>(id) - first_row < static_cast<uint64_t>(rows)) &
           (id != rules.padding);
  }
};

class Tallies {
 public:
  Tallies(const ScatterAdd& job, const Share& share)
      : job_(job),
        share_(share),
        width_(width_of(job.result)),
        slot_count_(share.keys != nullptr ? slots_for_each_id * share.capacity : 0),
        count_(share.keys != nullptr ? 0 : share.capacity) {}

  template <class T>
  void take_terms() {
    __builtin_memset(share_.tallies, 0xFF, share_.capacity * width_ * sizeof(double));
    if (slot_count_ > 0) __builtin_memset(share_.slots, 0xFF, slot_count_ * sizeof(uint32_t));
    const auto take = [&] {
      switch (loop_for(job_)) {
        case Loop::plain: return &Tallies::take_batch<T, Loop::plain>;
        case Loop::sum: return &Tallies::take_batch<T, Loop::sum>;
        case Loop::mean: return &Tallies::take_batch<T, Loop::mean>;
        case Loop::sums: return &Tallies::take_batch<T, Loop::sums>;
        case Loop::extremes: return &Tallies::take_batch<T, Loop::extremes>;
        default: return &Tallies::take_batch<T, Loop::gated>;
      }
    }();
    Batch own;
    for (int64_t first = share_.begin; first < share_.end;) {
      first = list_own(first, own);
      if (share_.keys != nullptr) find_tallies(own);
      (this->*take)(own);
    }
  }

  // Adds the sums of a later part over the same rows.
  void absorb(const Share& later) const {
    for (int64_t i = 0; i < count_; ++i) {
      double* const own = share_.tallies + i * width_;
      const double* const other = later.tallies + i * width_;
      if (bits_as<uint64_t>(other[0]) == unused) continue;
      const bool is_first = bits_as<uint64_t>(own[0]) == unused;
      for (int64_t j = 0; j < width_; ++j) own[j] = is_first ? other[j] : own[j] + other[j];
    }
  }

  // Which tallies are in use cannot be predicted, so they are listed first, with no branch.
  template <class T>
  void write() const {
    for (int64_t first = 0; first < count_; first += batch) {
      int64_t used[batch], count = 0;
      for (int64_t i = first; i < min_of(first + batch, count_); ++i) {
        if (share_.keys != nullptr) simd::prefetch(job_.result.table.even_row(key_of(i)));
        used[count] = i;
        count += bits_as<uint64_t>(share_.tallies[i * width_]) != unused;
      }
      write_rows<T>(used, count);
    }
  }

 private:
  // Some of the thread's terms. A place starts as a row of the share, and ends as a tally.
  struct Batch {
    int64_t count;
    int64_t positions[2 * batch];
    int64_t places[2 * batch + ahead];
  };

  // Whose an id is cannot be predicted either. Returns the first position that it has not read.
  int64_t list_own(int64_t first, Batch& own) const {
    const Lookup& lookup = job_.input.lookup;
    int64_t count = 0;
    lookup.ids.with_reader([&, share = share_, rules = lookup.rules](auto id_at) {
      int64_t i = first, listed = 0;
      while (i < share.end && listed < batch) {
        for (const int64_t end = min_of(i + batch, share.end); i < end; ++i) {
          const int64_t id = id_at(i);
          own.positions[listed] = i;
          own.places[listed] = static_cast<int64_t>(static_cast<uint64_t>(id) - share.first_row);
          listed += share.owns(id, rules);
        }
      }
      first = i, count = listed;
    });
    own.count = count;
    for (int64_t k = 0; k < ahead; ++k) own.places[count + k] = 0;
    return first;
  }

  // Linear probing.
  void find_tallies(Batch& own) {
    uint32_t* const slots = share_.slots;
    int64_t* const keys = share_.keys;
    int64_t distinct = count_;
    for (int64_t k = 0; k < own.count; ++k) {
      simd::prefetch(slots + spread_over(own.places[k + ahead], slot_count_));
      const int64_t key = own.places[k];
      int64_t slot = spread_over(key, slot_count_);
      while (slots[slot] != static_cast<uint32_t>(unused) && keys[slots[slot]] != key)
        slot = slot + 1 == slot_count_ ? 0 : slot + 1;
      if (slots[slot] == static_cast<uint32_t>(unused)) {
        keys[distinct] = key;
        slots[slot] = distinct++;
      }
      own.places[k] = slots[slot];
    }
    count_ = distinct;
  }

  HOTLOOP_INLINE int64_t key_of(int64_t tally) const {
    return share_.first_row + (share_.keys != nullptr ? share_.keys[tally] : tally);
  }

  template <class T, Loop Kind>
  void take_batch(const Batch& own) const {
    using Real = decltype(widen(T{}));
    const Scattering input = job_.input;
    const Reduction& to = job_.result;
    const int64_t dim = Kind <= Loop::mean ? 1 : to.dim;
    const int64_t width = Kind < Loop::mean ? 1 : Kind == Loop::mean ? 2 : width_;
    double* const tallies = share_.tallies;
    for (int64_t k = 0; k < own.count; ++k) {
      simd::prefetch(tallies + own.places[k + ahead] * width);
      const int64_t i = own.positions[k];
      const int64_t pick = Kind != Loop::plain && input.picks.count > 0 ? input.picks.listed(i) : i;
      if (Kind != Loop::plain && input.is_bad_pick(pick)) continue;
      const T* const row = input.source.spaced().at<T>(pick);
      const double weight = Kind == Loop::plain || input.weights.data == nullptr
                                ? 1
                                : number_at<double>(input.weights.even_row(i), input.weights.dtype);
      double* const tally = tallies + own.places[k] * width;
      const bool is_first = bits_as<uint64_t>(tally[0]) == unused;
      for (int64_t j = 0; j < (Kind == Loop::extremes ? dim : width); ++j) {
        Real value = j < dim ? simd::load_few<1>(row + j) : 0;
        if constexpr (Kind == Loop::extremes) {
          const double term = widen(rounded<T>(static_cast<Real>(to.sign() * weight) * value));
          const bool wins = is_first | beats(term, tally[j]);
          tally[dim + j] = wins ? 1 : tally[dim + j] + attains(term, tally[j]);
          tally[j] = wins ? term : tally[j];
          continue;
        }
        if constexpr (Kind == Loop::gated) {
          const void* const mine = to.own.even_row(key_of(own.places[k]), j);
          value = gated<Real>(value, simd::load_few<1>(row + dim + j), static_cast<Real>(weight),
                              number_at<Real>(mine, to.own.dtype), to.own.dtype);
        }
        const uint64_t so_far = bits_as<uint64_t>(tally[j]) & (is_first - uint64_t{1});
        tally[j] = (j < dim ? weight * value : 1) + bits_as<double>(so_far);
      }
      // A NaN in the source could have any bits.
      if (bits_as<uint64_t>(tally[0]) == unused) [[unlikely]]
        tally[0] = not_a_number<double>;
    }
  }

  template <class T>
  void write_rows(const int64_t* used, int64_t count) const {
    const Reduction& to = job_.result;
    const SpacedSink table = to.table.spaced();
    const int64_t dim = to.dim, width = width_;
    const bool adds = to.ending == Ending::add, is_mean = to.reduce == Reduce::mean;
    const double alpha = to.alpha * to.sign();
    for (int64_t k = 0; k < count; ++k) {
      const double* const tally = share_.tallies + used[k] * width;
      const int64_t key = key_of(used[k]);
      T* const row = table.at<T>(key);
#pragma GCC unroll most_dim
      for (int64_t j = 0; j < most_dim; ++j) {
        if (j == dim) break;
        const double result = alpha * (is_mean ? tally[j] / tally[dim] : tally[j]);
        row[j] = rounded<T>(adds ? simd::load_few<1>(row + j) + result : result);
      }
      if (to.counts.data == nullptr) continue;
      const TypedSink counts({to.counts.at<char>(key), {}}, to.sums_type());
      for (int64_t j = dim; j < width; ++j)
        store_number(counts.even_row(0, j - dim), counts.dtype, tally[j]);
    }
  }

  const ScatterAdd& job_;
  Share share_;
  int64_t width_;
  int64_t slot_count_;
  int64_t count_;
};

int64_t count_own(const Lookup& lookup, const Share& share) {
  int64_t count = 0;
  lookup.ids.with_reader([&](auto id_at) {
    for (int64_t i = 0; i < lookup.count(); ++i) count += share.owns(id_at(i), lookup.rules);
  });
  return count;
}

void take_terms(const ScatterAdd& job, Tallies& tallies) {
  with_real_type(job.input.source.dtype, [&]<class T>(T) { tallies.take_terms<T>(); });
}

void write(const ScatterAdd& job, const Tallies& tallies) {
  with_real_type(job.result.table.dtype, [&]<class T>(T) { tallies.write<T>(); });
}

// This must not depend on the table's length, since the ids alone are to fix the order of a sum.
bool suits_parts(const ScatterAdd& job) {
  const Lookup& lookup = job.input.lookup;
  const int64_t count = lookup.count(), rows = count / least_ids_for_parts;
  if (count <= 2 * least_ids_for_each_thread || job.result.is_extreme()) return false;
  int64_t i = lookup.table_rows <= rows ? count : 0;
  lookup.ids.with_reader([&](auto id_at) {
    while (i < count && id_at(i) < rows) ++i;
  });
  return i == count;
}

void sum_by_parts(int threads, const ScatterAdd& job, double* tallies) {
  const int64_t count = job.input.count;
  const int64_t rows = min_of(job.input.lookup.table_rows, count / least_ids_for_parts);
  const int64_t length = max_of(ceil_div(count, most_threads), least_ids_for_each_thread);
  const int64_t pitch = round_up(rows * width_of(job.result), simd::cache_line);
  const auto part_from = [&](int64_t begin) {
    double* const own = tallies + begin / length * pitch;
    return Share{begin, min_of(begin + length, count), 0, rows, rows, own, nullptr, nullptr};
  };
  parallel_for(threads, count, length, [&](Piece piece) {
    Tallies own(job, part_from(piece.begin));
    take_terms(job, own);
  });
  const Tallies all(job, part_from(0));
  for (int64_t begin = length; begin < count; begin += length) all.absorb(part_from(begin));
  write(job, all);
}

}  // namespace

template <>
bool has_shortcut(Cpu<simd::isa>, const ScatterAdd& job) {
  const Scattering& input = job.input;
  const Reduction& to = job.result;
  const bool is_even = input.lookup.ids.source.layout.is_even() && input.source.layout.is_even() &&
                       input.picks.source.layout.is_even() && input.weights.layout.is_even();
  return to.dim > 0 && to.dim <= most_dim && is_even && to.ending != Ending::list &&
         to.heads.weights.data == nullptr && !input.is_identity() &&
         input.count < largest<uint32_t>;
}

template <>
void take_shortcut(Cpu<simd::isa> cpu, const ScatterAdd& job, Arena& arena) {
  const Lookup& lookup = job.input.lookup;
  const int64_t count = job.input.count, rows = lookup.table_rows, width = width_of(job.result);
  // There is room for either way, so that the workspace does not depend on the table.
  auto* const tallies = arena.take<double>(most_rows_for_each_id * count * width);
  auto* const keys = arena.take<int64_t>(count);
  auto* const slots = arena.take<uint32_t>(slots_for_each_id * count);
  if (arena.sizing()) return;

  if (suits_parts(job)) return sum_by_parts(cpu.threads, job, tallies);

  const bool is_hashed = rows > most_rows_for_each_id * count;
  const int threads =
      workers_for(min_of(cpu.threads, most_threads), count, least_ids_for_each_thread);
  const auto for_each_share = [&](auto body) {
    parallel_by_shares(threads, threads, 1, [&](Piece piece) {
      for (int64_t share = piece.begin; share < piece.end; ++share) body(share);
    });
  };
  Share shares[most_threads];
  for (int64_t i = 0, each = ceil_div<int64_t>(rows, threads); i < threads; ++i) {
    const int64_t first = min_of(i * each, rows), own = min_of(each, rows - first);
    shares[i] = {0, count, first, own, is_hashed ? count : own, nullptr, nullptr, nullptr};
  }
  if (is_hashed && threads > 1)
    for_each_share([&](int64_t i) { shares[i].capacity = count_own(lookup, shares[i]); });
  for (int64_t i = 0, start = 0; i < threads; start += shares[i++].capacity) {
    shares[i].tallies = tallies + start * width;
    shares[i].keys = is_hashed ? keys + start : nullptr;
    shares[i].slots = slots + (is_hashed ? slots_for_each_id * start : 0);
  }
  for_each_share([&](int64_t i) {
    if (shares[i].capacity == 0) return;
    Tallies own(job, shares[i]);
    take_terms(job, own);
    write(job, own);
  });
}

}  // namespace hotloop::rows

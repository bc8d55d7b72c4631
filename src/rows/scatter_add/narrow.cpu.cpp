// The CPU's shortcut for rows of a few numbers, where sorting would cost several times the sums.
//
// One thread goes through the ids in order, and keeps a *tally* for each row that they name: its
// result so far, in float64 so that a frequent id loses nothing. If the table is not much longer
// than the list of ids, every row has one. Otherwise a hash table finds them. All the threads then
// write the tallies to the table. Bound by the latency of the caches.
#include "core/simd/cache.hpp"
#include "core/simd/few.hpp"
#include "rows/scatter_add/scatter_add.hpp"

namespace hotloop::rows {
namespace {

constexpr int most_dim = 4;
// A tally for every row must be cleared and looked at, which costs about as much as hashing an id.
constexpr int64_t most_rows_for_each_id = 2;
constexpr int64_t slots_for_each_id = 3;
constexpr int64_t ahead = 24;
constexpr int64_t batch = 128;
// Fewer are still in the cache of the thread that made them.
constexpr int64_t least_shared_tallies = 1 << 18;

// A tally starts with these bits, which no sum has. Taken as a number they are a NaN.
constexpr uint64_t unused = ~uint64_t{0};

bool has_all_rows(const Scattering& input) {
  return input.lookup.table_rows <= most_rows_for_each_id * input.count;
}

class Tallies {
 public:
  Tallies(const ScatterAdd& job, Arena& arena)
      : job_(job),
        width_(job.result.dim + (job.result.reduce == Reduce::mean ? 1 : 0)),
        is_hashed_(!has_all_rows(job.input)),
        count_(is_hashed_ ? job.input.count : job.input.lookup.table_rows),
        slot_count_(is_hashed_ ? slots_for_each_id * count_ : 0),
        // There is room for either way, so that the workspace does not depend on the table.
        tallies_(arena.take<double>(most_rows_for_each_id * job.input.count * width_)),
        keys_(arena.take<int64_t>(job.input.count)),
        slots_(arena.take<uint32_t>(slots_for_each_id * job.input.count)) {}

  template <class T>
  void gather() {
    __builtin_memset(tallies_, 0xFF, count_ * width_ * sizeof(double));
    __builtin_memset(slots_, 0xFF, slot_count_ * sizeof(uint32_t));
    const auto with = [&](auto hashed) {
      if (job_.result.dim > 1 || job_.result.is_extreme()) return go_through<T, hashed()>();
      if (width_ == 2) return go_through<T, hashed(), 2>();
      job_.input.lists_terms() ? go_through<T, hashed(), 1>() : go_through<T, hashed(), 1, true>();
    };
    is_hashed_ ? with(std::true_type{}) : with(std::false_type{});
  }

  template <class T>
  void write(Cpu<simd::isa> cpu) const {
    parallel_for(cpu.threads, count_, least_shared_tallies, [&](Piece piece) {
      for (int64_t first = piece.begin; first < piece.end; first += batch)
        write_batch<T>(first, min_of(first + batch, piece.end));
    });
  }

 private:
  // Which tallies are in use cannot be predicted, so they are listed first, with no branch.
  template <class T>
  void write_batch(int64_t begin, int64_t end) const {
    const Reduction& to = job_.result;
    const SpacedSink table = to.table.spaced();
    const int64_t dim = to.dim, width = width_;
    const bool adds = to.ending == Ending::add, is_mean = to.reduce == Reduce::mean;
    const double alpha = to.alpha * to.sign();
    const int64_t* const keys = is_hashed_ ? keys_ : nullptr;
    int64_t used[batch], count = 0;
    for (int64_t i = begin; i < end; ++i) {
      if (keys != nullptr) simd::prefetch(table.at<T>(keys[i]));
      used[count] = i;
      count += bits_as<uint64_t>(tallies_[i * width]) != unused;
    }
    for (int64_t k = 0; k < count; ++k) {
      const double* const tally = tallies_ + used[k] * width;
      const int64_t key = keys != nullptr ? keys[used[k]] : used[k];
      T* const row = table.at<T>(key);
#pragma GCC unroll most_dim
      for (int64_t j = 0; j < most_dim; ++j) {
        if (j == dim) break;
        const double result = alpha * (is_mean ? tally[j] / tally[dim] : tally[j]);
        row[j] = rounded<T>(adds ? simd::load_few<1>(row + j) + result : result);
      }
      if (to.counts.data != nullptr)
        store_number(to.counts.at<char>(key), to.sums_type(), tally[dim]);
    }
  }

  // `Width` is 1 for a sum of single numbers, 2 for their mean, and otherwise 0. A plain job has
  // neither picks nor weights.
  template <class T, bool IsHashed, int Width = 0, bool IsPlain = false>
  void go_through() {
    const Scattering input = job_.input;
    const Reduction& to = job_.result;
    const int64_t dim = Width > 0 ? 1 : to.dim, width = Width > 0 ? Width : width_;
    const int64_t last = input.count - 1;
    const bool is_extreme = Width == 0 && to.is_extreme();
    const double sign = to.sign();
    double* const tallies = tallies_;
    int64_t distinct = 0;
    for (int64_t i = 0; i <= last; ++i) {
      const int64_t id = input.lookup.ids.listed(i);
      const int64_t later = input.lookup.ids.listed(min_of(i + ahead, last));
      simd::prefetch(IsHashed ? static_cast<void*>(slots_ + home(later))
                              : tallies + (input.lookup.names_row(later) ? later : 0) * width);
      if (!input.lookup.names_row(id)) continue;
      const int64_t pick = !IsPlain && input.picks.count > 0 ? input.picks.listed(i) : i;
      if (!IsPlain && input.is_bad_pick(pick)) continue;
      const T* const row = input.source.spaced().at<T>(pick);
      const TypedSource& weights = input.weights;
      const double weight = IsPlain || weights.data == nullptr
                                ? 1
                                : number_at<double>(weights.even_row(i), weights.dtype);
      double* const tally = tallies + (IsHashed ? find(id, distinct) : id) * width;
      const bool is_first = bits_as<uint64_t>(tally[0]) == unused;
      for (int64_t j = 0; j < width; ++j) {
        const double term = j < dim ? weight * simd::load_few<1>(row + j) : 1;
        if (is_extreme) {
          tally[j] = is_first | beats(sign * term, tally[j]) ? sign * term : tally[j];
        } else {
          tally[j] = term + bits_as<double>(bits_as<uint64_t>(tally[j]) & (is_first - uint64_t{1}));
        }
      }
      // A NaN in the source could have any bits.
      if (bits_as<uint64_t>(tally[0]) == unused) [[unlikely]]
        tally[0] = not_a_number<double>;
    }
    if (IsHashed) count_ = distinct;
  }

  int64_t home(int64_t id) const { return spread_over(id, slot_count_); }

  // Linear probing.
  HOTLOOP_INLINE int64_t find(int64_t id, int64_t& distinct) const {
    for (int64_t slot = home(id);; slot = slot + 1 == slot_count_ ? 0 : slot + 1) {
      if (slots_[slot] == static_cast<uint32_t>(unused)) {
        keys_[distinct] = id;
        slots_[slot] = distinct;
        return distinct++;
      }
      if (keys_[slots_[slot]] == id) return slots_[slot];
    }
  }

  const ScatterAdd& job_;
  int64_t width_;  // A mean's tally ends with its count.
  bool is_hashed_;
  int64_t count_;
  int64_t slot_count_;
  double* tallies_;
  int64_t* keys_;
  uint32_t* slots_;
};

}  // namespace

template <>
bool has_shortcut(Cpu<simd::isa>, const ScatterAdd& job) {
  const Scattering& input = job.input;
  const Reduction& to = job.result;
  const bool is_even = input.lookup.ids.source.layout.is_even() && input.source.layout.is_even() &&
                       input.picks.source.layout.is_even() && input.weights.layout.is_even();
  const bool is_simple = to.ending != Ending::list && to.heads.weights.data == nullptr &&
                         to.own.data == nullptr && (!to.is_extreme() || to.counts.data == nullptr);
  return to.dim > 0 && to.dim <= most_dim && is_even && is_simple && !input.is_identity() &&
         input.count < largest<uint32_t>;
}

template <>
void take_shortcut(Cpu<simd::isa> cpu, const ScatterAdd& job, Arena& arena) {
  Tallies tallies(job, arena);
  if (arena.sizing()) return;
  with_real_type(job.input.source.dtype, [&]<class T>(T) { tallies.gather<T>(); });
  with_real_type(job.result.table.dtype, [&]<class T>(T) { tallies.write<T>(cpu); });
}

}  // namespace hotloop::rows

// The histogram on a CPU. A thread takes a band of one channel's pixels at a time. It copies runs
// of the values in the mask to a buffer, finds their bins by vectors, and counts them in a private
// table, which it adds to the result at the end. The table's increments are the bound.
#include "match/histograms/histogram.hpp"

#include "core/parallel.hpp"
#include "match/pixel_runs.hpp"

namespace hotloop::match {
namespace {

// Calls `body(values, count)` on runs that hold all the masked values of some pixels.
template <class T, class Body>
void for_each_run(const Histogram& job, int64_t channel, int32_t first, int32_t end, Body body) {
  for (; first < end; first += PixelRun::longest) {
    const PixelRun run{first, min_of(end - first, PixelRun::longest)};
    T buffer[PixelRun::longest];
    const T* const stored = run.read(job.map, channel, buffer);
    NumberOf<T> values[PixelRun::longest];
    if constexpr (std::is_integral_v<T>) {
      for (int32_t i = 0; i < run.count; ++i) values[i] = number_of(stored[i]);
    } else {
      simd::for_each_vector<NumberOf<T>>(run.count,
                                         [&](auto at) { at.store(values, at.load(stored)); });
    }
    int32_t kept = run.count;
    if (job.mask.values.data != nullptr) {
      std::uint8_t flags[PixelRun::longest];
      const std::uint8_t* const counts = run.read(job.mask, flags);
      kept = 0;
      for (int32_t i = 0; i < run.count; ++i) {
        values[kept] = values[i];
        kept += counts[i] != 0 ? 1 : 0;
      }
    }
    body(values, kept);
  }
}

template <class T, class Real = NumberOf<T>>
void find_extremes(const Histogram& job, int64_t channel, int32_t first, int32_t end,
                   Extremes& all) {
  auto least = simd::broadcast(infinity<Real>);
  auto greatest = -least;
  for_each_run<T>(job, channel, first, end, [&](const Real* values, int32_t count) {
    simd::for_each_vector<Real>(count, [&](auto at) {
      const auto value = at.or_else(at.load(values), not_a_number<Real>);
      least = min_of(least, value + zero_if_finite(value));
      greatest = max_of(greatest, value + zero_if_finite(value));
    });
  });
  const Extremes mine = Extremes::of(-simd::max(-least), simd::max(greatest));
  atomic_raise(&all.inverted_least, mine.inverted_least);
  atomic_raise(&all.greatest, mine.greatest);
}

// `table` has an extra entry before the first bin, so that uncounted values need no branch.
template <class T, class Real = NumberOf<T>>
void count(const Histogram& job, int64_t channel, int32_t first, int32_t end, Binning<Real> binning,
           uint32_t* table) {
  const int bins = job.bins;
  __builtin_memset(table, 0, (bins + 1) * sizeof(uint32_t));
  for_each_run<T>(job, channel, first, end, [&](const Real* values, int32_t length) {
    int32_t places[PixelRun::longest];
    if constexpr (std::is_same_v<Real, float>) {
      simd::for_each_vector<float>(length, [&](auto at) {
        at.store(places,
                 __builtin_convertvector(binning.place_of(at.load(values)), simd::Vec<int32_t>));
      });
    } else {
      for (int32_t i = 0; i < length; ++i) places[i] = binning.estimate(values[i]);
    }
    for (int32_t i = 0; i < length; ++i)
      ++table[1 + (places[i] == unsure ? binning.settle(values[i], bins) : places[i])];
  });
  auto* const counts = job.counts_of(channel);
  for (int bin = 0; bin < bins; ++bin) {
    if (table[bin + 1] > 0) atomic_add(counts + bin, table[bin + 1]);
  }
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Histogram& job, Arena& arena) {
  const int32_t band = max_of(1 << 16, 4 * job.bins);
  const int64_t bands = ceil_div(job.map.pixels(), band);
  const int64_t table_stride = round_up(job.bins + 1, 64);
  auto* const extremes = arena.take<Extremes>(job.map.channels);
  auto* const tables =
      arena.take<uint32_t>(workers_for(cpu.threads, job.map.channels * bands, 1) * table_stride);
  if (arena.sizing()) return;
  vet(cpu, job);

  for (int64_t channel = 0; channel < job.map.channels; ++channel) extremes[channel] = {};
  for (int64_t channel = 0; channel < job.map.channels; ++channel)
    __builtin_memset(job.counts_of(channel), 0, job.bins * sizeof(int64_t));
  for (const bool counting : {false, true}) {
    if (!counting && !job.needs_extremes()) continue;
    parallel_for(cpu.threads, job.map.channels * bands, 1, [&](Piece piece) {
      const int64_t channel = piece.begin / bands;
      const auto first = static_cast<int32_t>(piece.begin % bands * band);
      const int32_t end = min_of(first + band, job.map.pixels());
      with_real_type(job.map.dtype, [&]<class T>(T) {
        if (!counting) return find_extremes<T>(job, channel, first, end, extremes[channel]);
        count<T>(job, channel, first, end, job.binning<NumberOf<T>>(channel, extremes),
                 tables + piece.worker * table_stride);
      });
    });
  }
}

}  // namespace hotloop::match

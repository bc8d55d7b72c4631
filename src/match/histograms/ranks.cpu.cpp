// remap and match_histograms on a CPU; ranks.hpp explains them. Large channels go one at a time,
// so that the workspace holds only one, and the threads share each stage. Of small ones, each
// thread takes its own. The radix sort is the bound.
//
// Pictures of 8 or 16 bits have few values, so match_histograms counts those in place of sorting.
#include "match/histograms/ranks.hpp"

#include "core/simd/vec.hpp"
#include "core/sort.hpp"

namespace hotloop::match {
namespace {

constexpr int64_t grain = 8192;

// `make(threads, arena)` takes the memory for one channel, and unless the arena is sizing, returns
// a function that is ready to do any.
template <class Make>
void for_each_channel(int threads, int64_t channels, int64_t pixels, Arena& arena, Make make) {
  // Past this, sharing a channel's stages wastes little, and saves memory.
  constexpr int64_t most_small_pixels = 1 << 17;
  constexpr int64_t pieces_each = 4;
  const int64_t together =
      max_of(ceil_div(grain, max_of<int64_t>(pixels, 1)), channels / (pieces_each * threads));
  const int workers =
      pixels > most_small_pixels ? 1 : max_of(workers_for(threads, channels, together), 1);
  const int helpers = workers == 1 ? threads : 1;
  Arena sizer;
  make(helpers, sizer);
  const auto each = static_cast<int64_t>(sizer.bytes());
  char* const memory = arena.take<char>(workers * each);
  if (arena.sizing()) return;
  parallel_for(workers, channels, workers == 1 ? max_of<int64_t>(channels, 1) : together,
               [&](Piece piece) {
                 Arena own(memory + piece.worker * each);
                 auto take = make(helpers, own);
                 for (int64_t channel = piece.begin; channel < piece.end; ++channel) take(channel);
               });
}

// Lists and sorts the values in the mask, for one channel of a map at a time.
class Sorter {
 public:
  Sorter(int threads, Arena& arena, const Masked& values)
      : threads_(threads),
        values_(values),
        buffers_(take_sort_buffers(threads, arena, values.map.pixels())),
        starts_(arena.take<int64_t>(ceil_div(buffers_.count, grain) + 1)) {
    if (arena.sizing()) return;
    // Finds where each piece's masked pixels go in a channel's list.
    const int64_t pixels = values_.map.pixels();
    parallel_for(threads_, pixels, grain, [&](Piece piece) {
      int64_t count = 0;
      for_each_point(piece, [&](Point p, int64_t) { count += values_.mask(p) ? 1 : 0; });
      starts_[piece.begin / grain + 1] = count;
    });
    starts_[0] = 0;
    for (int64_t i = 0; i < ceil_div(pixels, grain); ++i) starts_[i + 1] += starts_[i];
    buffers_.count = starts_[ceil_div(pixels, grain)];
  }

  // Also copies the channel to `out`, if there is one.
  Ranked sort_channel(int64_t channel, const MutableMap* out) {
    bool wide = false;
    with_real_type(values_.map.dtype, [&]<class T>(T) {
      wide = is_wide<T>;
      parallel_for(threads_, values_.map.pixels(), grain, [&](Piece piece) {
        uint64_t* next = buffers_.words + starts_[piece.begin / grain];
        for_each_point(piece, [&](Point p, int64_t pixel) {
          const T value = values_.map.at<T>(channel, p);
          if (out != nullptr) out->at<T>(channel, p) = value;
          if (values_.mask(p)) *next++ = word_of(value, pixel);
        });
      });
    });
    sort(threads_, buffers_, 32);
    if (wide) {
      parallel_for(threads_, buffers_.count, grain, [&](Piece piece) {
        for (int64_t i = piece.begin; i < piece.end; ++i)
          buffers_.words[i] = second_word(values_.map, channel, buffers_.words[i]);
      });
      sort(threads_, buffers_, 32);
    }
    Ranked ranked{buffers_.words, buffers_.count, 0, 0, wide ? &values_.map : nullptr, channel};
    ranked.drop_nans();
    return ranked;
  }

 private:
  template <class Body>
  void for_each_point(Piece piece, Body body) const {
    Point p = values_.map.point(piece.begin);
    for (int64_t pixel = piece.begin; pixel < piece.end; ++pixel) {
      body(p, pixel);
      if (++p.x == values_.map.width) p = {0, p.y + 1};
    }
  }

  int threads_;
  const Masked& values_;
  SortBuffers buffers_;
  int64_t* starts_;
};

// Calls `body(first pixel, count)` for each piece of a row in some pixels.
void for_each_row(const Extent& map, Piece piece, auto body) {
  for (int64_t pixel = piece.begin, count = 0; pixel < piece.end; pixel += count) {
    const Point p = map.point(pixel);
    count = min_of(piece.end - pixel, map.width - p.x);
    body(p, static_cast<int32_t>(count));
  }
}

// How many of a channel's values in the mask are at most each level of a small integer type. It
// stands in for a Ranked.
class Tally {
 public:
  static constexpr int64_t piece_pixels = int64_t{1} << 16;

  // It must not take longer to go through the levels than to sort.
  static bool suits(const MatchHistograms& job) {
    const auto levels = [](const Map& map) {
      return is_floating(map.dtype) ? largest<int32_t> : levels_of(map);
    };
    const Map &mine = job.source.map, &theirs = job.reference.map;
    return max_of(levels(mine), levels(theirs)) <=
           min_of(int64_t{mine.pixels()} + theirs.pixels(), 1 << 16);
  }

  Tally(int threads, Arena& arena, const Masked& values)
      : levels(static_cast<int32_t>(levels_of(values.map))),
        least(values.map.dtype < DType::uint8 ? -levels / 2 : 0),
        values_(values),
        workers_(max_of(workers_for(threads, values.map.pixels(), piece_pixels), 1)),
        reached_(arena.take<uint32_t>(int64_t{workers_} * copies() * levels)) {}

  void take(int64_t channel) {
    const int64_t tables = int64_t{workers_} * copies();
    __builtin_memset(reached_, 0, tables * levels * sizeof(uint32_t));
    with_small_type(values_.map.dtype, [&]<class T>(T) {
      parallel_for(workers_, values_.map.pixels(), piece_pixels, [&](Piece piece) {
        uint32_t* const own = reached_ + int64_t{piece.worker} * copies() * levels;
        for_each_row(values_.map, piece, [&, least = least](Point p, int32_t length) {
          const T* const row = &values_.map.at<T>(channel, p);
          const int64_t stride = values_.map.column_stride;
          const bool is_whole = values_.mask.values.data == nullptr;
          for (int32_t i = 0; i < length; ++i) {
            const int copy = sizeof(T) == 1 ? i % byte_copies * 256 : 0;
            own[copy + row[i * stride] - least] += is_whole || values_.mask({p.x + i, p.y}) ? 1 : 0;
          }
        });
      });
    });
    count = passed_ = 0;
    for (int32_t level = 0; level < levels; ++level) {
      for (int64_t table = 0; table < tables; ++table) count += reached_[table * levels + level];
      reached_[level] = static_cast<uint32_t>(count);
    }
  }

  Run run_of(int64_t level) const { return {level > 0 ? reached_[level - 1] : 0, reached_[level]}; }

  // The ranks must rise from call to call. Until the next, value() serves this run and the one
  // below.
  Run run_at(int64_t rank) const {
    const Run run = run_of(level_at(rank));
    if (run.first > 0) passed_ = level_at(run.first - 1);
    return run;
  }

  double value(int64_t rank) const { return static_cast<double>(least + level_at(rank)); }

  static void with_small_type(DType dtype, auto body) {
    with_dtype<std::int8_t, std::uint8_t, std::int16_t, std::uint16_t>(dtype, body);
  }

  const int32_t levels;
  const int32_t least;  // The value of level 0.
  int64_t count = 0;

 private:
  // Neighbouring pixels are often equal. In separate tables, their increments need not wait.
  static constexpr int byte_copies = 4;

  static int64_t levels_of(const Map& map) {
    return int64_t{1} << 8 * min_of(size_of(map.dtype), 4);
  }
  int copies() const { return levels == 256 ? byte_copies : 1; }
  int64_t level_at(int64_t rank) const {
    return gallop(passed_, levels, [&](int64_t level) { return reached_[level] > rank; });
  }

  const Masked& values_;
  int workers_;
  uint32_t* reached_;
  mutable int64_t passed_ = 0;  // No level below this will be asked for again.
};

template <class T>
void match_by_counting(int threads, const MatchHistograms& job, int64_t channel, Tally& mine,
                       Tally& theirs, T* replacements) {
  mine.take(channel);
  theirs.take(channel);
  for (int32_t level = 0; level < mine.levels; ++level) {
    const auto [first, end] = mine.run_of(level);
    replacements[level] = first < end && theirs.count > 0
                              ? rounded_to<T>(MatchHistograms::value(end, mine.count, theirs))
                              : static_cast<T>(mine.least + level);
  }
  parallel_for(threads, job.out.pixels(), Tally::piece_pixels, [&](Piece piece) {
    for_each_row(job.out, piece, [&, table = replacements - mine.least](Point p, int32_t length) {
      const T* const from = &job.source.map.at<T>(channel, p);
      T* const to = &job.out.at<T>(channel, p);
      const int64_t from_stride = job.source.map.column_stride, to_stride = job.out.column_stride;
      const bool is_whole = job.source.mask.values.data == nullptr;
      for (int32_t i = 0; i < length; ++i) {
        const T value = from[i * from_stride];
        to[i * to_stride] = is_whole || job.source.mask({p.x + i, p.y}) ? table[value] : value;
      }
    });
  });
}

void match_by_sorting(int threads, const MatchHistograms& job, int64_t channel, Sorter& source,
                      Sorter& reference) {
  const Ranked mine = source.sort_channel(channel, &job.out);
  const Ranked theirs = reference.sort_channel(channel, nullptr);
  if (theirs.count == 0) return;
  parallel_for(threads, mine.count, grain, [&](Piece piece) {
    double value = 0;
    for (int64_t rank = piece.begin; rank < piece.end; ++rank) {
      if (rank == piece.begin || mine.key(rank) != mine.key(rank - 1))
        value = MatchHistograms::value(rank + mine.run_from(rank, 1), mine.count, theirs);
      assign(job.out, channel, mine.words[rank], value);
    }
  });
}

void remap(int threads, const Remap& job, int64_t channel, Sorter& sorter, Bin* bins) {
  const Ranked ranked = sorter.sort_channel(channel, &job.out);
  uint64_t total = 0;
  for (int bin = 0; bin < job.bins; ++bin) total += job.count(channel, bin);
  if (total == 0) return;
  uint64_t before = 0;
  for (int bin = 0; bin < job.bins; before += job.count(channel, bin++))
    bins[bin] = job.bin(channel, bin, before, total, ranked.count);
  parallel_for(threads, ranked.count, grain, [&](Piece piece) {
    int found = 0;
    for (int64_t rank = piece.begin; rank < piece.end; ++rank)
      assign(job.out, channel, ranked.words[rank], job.value(bins, rank, found));
  });
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Remap& job, Arena& arena) {
  if (!arena.sizing()) vet(cpu, job);
  for_each_channel(cpu.threads, job.out.channels, int64_t{job.out.pixels()} + job.bins, arena,
                   [&job](int threads, Arena& own) {
                     Sorter sorter(threads, own, job.source);
                     Bin* const bins = own.take<Bin>(job.bins);
                     return [=, &job](int64_t channel) mutable {
                       remap(threads, job, channel, sorter, bins);
                     };
                   });
}

template <>
void run(Cpu<simd::isa> cpu, const MatchHistograms& job, Arena& arena) {
  const auto share_out = [&](auto make) {
    for_each_channel(cpu.threads, job.out.channels,
                     int64_t{job.source.map.pixels()} + job.reference.map.pixels(), arena, make);
  };
  if (!Tally::suits(job)) {
    return share_out([&job](int threads, Arena& own) {
      Sorter source(threads, own, job.source), reference(threads, own, job.reference);
      return [=, &job](int64_t channel) mutable {
        match_by_sorting(threads, job, channel, source, reference);
      };
    });
  }
  Tally::with_small_type(job.out.dtype, [&]<class T>(T) {
    share_out([&job](int threads, Arena& own) {
      Tally mine(threads, own, job.source), theirs(threads, own, job.reference);
      T* const replacements = own.take<T>(mine.levels);
      return [=, &job](int64_t channel) mutable {
        match_by_counting(threads, job, channel, mine, theirs, replacements);
      };
    });
  });
}

}  // namespace hotloop::match

// The exact search on a CPU. nearest.hpp explains sweeps.
//
// A thread takes whole sweeps, and has its own tile and ring. For each row of a sweep:
//
//   packed maps --> tile --> ring of the last rows' diagonal sums --> job.best
//            multiply   add_row                                  select
//
// The tile is a matrix product, computed in registers for six queries by two vectors of keys at a
// time. The maps are packed in the order that this reads them: the query pixel by pixel, and the
// key in panels two vectors wide. Vectors always run along the keys, so a diagonal sum is a few
// unaligned loads, each one tile row down and one key along from the last.
//
// The multiply-add units are the bound when there are many channels, and the loads of the sums when
// there are few.
#include "match/search/exact/nearest.hpp"

#include "core/atomic.hpp"
#include "core/interrupt.hpp"
#include "core/simd/cache.hpp"
#include "hotloop/match/index.hpp"
#include "match/search/exact/packing.hpp"
#include "match/search/exact/products.hpp"
#include "match/search/exact/selection.hpp"
#include "match/search/one_thread.hpp"
#include "match/search/reservoir.hpp"

namespace hotloop::match {
namespace {

using Floats = simd::Vec<float>;
using Bits = simd::Vec<uint32_t>;
constexpr int lanes = simd::lanes<float>;

// The shape of multiply(), whose sums and operands must fit 16 vector registers.
constexpr int kernel_queries = 6;
constexpr int kernel_vectors = 2;
constexpr int panel = kernel_vectors * lanes;

// Vectors of sums that are added side by side, to cover an addition's latency.
constexpr int batch_vectors = 4;
constexpr int batch = batch_vectors * lanes;

// For a Selection. With less, more rows of the query are multiplied twice, at the windows' edges.
constexpr int64_t table_bytes = int64_t{32} << 20;
// A shorter chunk is quicker to read again, but its reductions would then be most of the work.
constexpr int least_chunk_shift = 5;

// The tile's size, as queries by keys. A larger one wastes fewer products on its edges, which
// counts with many channels or a wide patch. The ring of a smaller one stays in L2. A table of
// few channels is bound by its stores, which the processor foresees only along long rows.
Extent tile_for(const Nearest& job) {
  const bool is_deep = job.query.map.channels >= 16;
  if (job.fills_table && job.span() == 0 && !is_deep) return {kernel_queries, 4096};
  if (job.fills_table && job.span() <= 6 && job.query.map.channels <= 3)
    return {3 * kernel_queries, 2048};
  return is_deep || job.span() > 12 ? Extent{96, 512} : Extent{48, 256};
}

// Runs one sweep, in a thread's scratch memory.
class Sweeper {
 public:
  static int64_t floats_for(const Nearest& job) {
    const int64_t ring = int64_t{job.span() + 1} * job.query_run * job.key_run;
    return tile_rows(job) * tile_pitch(job) + ring + 2 * job.key_run;
  }

  static int tile_rows(const Nearest& job) {
    return round_up(job.query_run + job.span(), kernel_queries);
  }

  // A run can start anywhere in a panel, so a row needs one panel more. An odd number of panels
  // spreads the rows over the cache's sets.
  static int tile_pitch(const Nearest& job) {
    return ((ceil_div(job.key_run + job.span(), panel) + 1) | 1) * panel;
  }

  Sweeper(const Nearest& job, const Sweep& sweep, float* scratch)
      : job_(job),
        sweep_(sweep),
        similarity_(job.similarity()),
        unscale_(job.unscale()),
        queries_(job.queries_in(sweep)),
        taps_(job.taps()),
        span_(job.span()),
        pitch_(tile_pitch(job)),
        tile_(scratch),
        sums_(tile_ + tile_rows(job) * pitch_),
        similarities_(sums_ + job.key_run),
        ring_(similarities_ + job.key_run) {}

  void go() const {
    int32_t row = sweep_.first_row;
    for (int32_t y = sweep_.first_row; y < sweep_.end_row; ++y) {
      if (!job_.is_wanted(sweep_, y, job_.key_run)) continue;
      for (row = max_of(row, y); row <= y + span_; ++row) add_row(row);
      select(y);
    }
  }

 private:
  float* ring_at(int32_t row) const {
    return ring_ + int64_t{row % (span_ + 1)} * job_.query_run * job_.key_run;
  }

  // Calls `use(j, sums)` for each vector of the key run. `term(tap)` points to a row of floats, and
  // `sums` adds up those rows' vectors at j.
  HOTLOOP_INLINE void add_taps(auto term, auto use) const {
    const int taps = taps_;
    for (int j = 0, keys = job_.key_run; j < keys; j += batch) {
      Floats sums[batch_vectors];
      for (int v = 0; v < batch_vectors; ++v) sums[v] = simd::load(term(0) + j + v * lanes);
      for (int tap = 1; tap < taps; ++tap) {
        for (int v = 0; v < batch_vectors; ++v) sums[v] += simd::load(term(tap) + j + v * lanes);
      }
      for (int v = 0; v < batch_vectors; ++v) use(j + v * lanes, sums[v]);
    }
  }

  // Multiplies one row of both runs, and puts the tile's diagonal sums in the ring. Patches of one
  // pixel are left in the tile.
  void add_row(int32_t row) const {
    const int64_t channels = job_.query.map.channels;
    const int32_t query = job_.query.below(sweep_.query_x, row);
    const int32_t start = job_.key.below(sweep_.key_start, row);
    const int32_t key = start / panel * panel;
    const int keys = round_up(start - key + job_.key_run + span_, panel);
    const bool distance = job_.scorer.metric == Metric::l2;
    for (int j = 0; j < keys; j += panel) {
      poller_.did((channels + taps_) * (queries_ + span_));
      for (int i = 0; i < queries_ + span_; i += kernel_queries) {
        const float* const a = job_.query.values + (query + i) * channels;
        const auto b = [first = job_.key.values + (key + j) * channels](int64_t channel,
                                                                        int vector) {
          return first + channel * panel + vector * lanes;
        };
        multiply<kernel_queries, kernel_vectors>(distance, a, channels, b, tile_ + i * pitch_ + j,
                                                 pitch_);
      }
    }
    for (int i = 0; job_.query.cuts && i < queries_ + span_; ++i) {
      for (int j = 0; j < keys; j += lanes) {
        float* const products = tile_ + i * pitch_ + j;
        const Bits both = simd::load(job_.key.inside + key + j) & job_.query.inside[query + i];
        simd::store(products, bits_as<Floats>(bits_as<Bits>(simd::load(products)) & both));
      }
    }
    if (span_ == 0) return;
    const int64_t diagonal = job_.scorer.step * int64_t{pitch_ + 1};
    float* to = ring_at(row);
    for (int i = 0; i < queries_; ++i, to += job_.key_run) {
      const float* const from = tile_ + i * pitch_ + start - key;
      add_taps([=](int tap) { return from + tap * diagonal; },
               [=](int j, Floats sums) { simd::store(to + j, sums); });
    }
  }

  // Adds the ring's rows into whole patches, and offers each query of row `y` its best key.
  void select(int32_t y) const {
    const float* rows[largest_patch];
    for (int tap = 0; tap < taps_; ++tap) rows[tap] = ring_at(y + tap * job_.scorer.step);
    const int32_t start = job_.key.below(sweep_.key_start, y);
    if (span_ == 0) rows[0] = tile_ + start % panel;
    const int64_t pitch = span_ == 0 ? pitch_ : job_.key_run;
    const float* const key_norms = job_.key.norms + start;
    for (int i = 0; i < queries_; ++i) {
      const Point q{sweep_.query_x + i, y};
      const float norm = job_.query.norms[job_.query.position(q)];
      if (__builtin_isnan(norm) != 0 && !job_.fills_table) continue;
      Floats maxima = simd::broadcast(-infinity<float>);
      add_taps([&, offset = i * pitch](int tap) { return rows[tap] + offset; },
               [&, similarity = similarity_, sums = sums_, similarities = similarities_](
                   int j, Floats sum) {
                 const Floats values = similarity(sum, norm, simd::load(key_norms + j));
                 simd::store(sums + j, sum);
                 simd::store(similarities + j, values);
                 maxima = max_of(maxima, values);
               });
      if (job_.query.cuts && norm >= Packed::cut) maxima = correct_cuts(q, norm, start);
      job_.fills_table ? tabulate(q, norm, start) : offer(q, simd::max(maxima), start);
    }
  }

  // The vector pass treats no patch as cut. This redoes the pairs that are, one at a time, and
  // returns the new maxima.
  Floats correct_cuts(Point q, float norm, int32_t start) const {
    Floats maxima = simd::broadcast(-infinity<float>);
    for (int j = 0; j < job_.key_run; j += lanes) {
      const Floats key_norms = simd::load(job_.key.norms + start + j);
      uint32_t cut = simd::lane_bits(norm == Packed::cut ? key_norms >= Packed::cut
                                                         : key_norms == Packed::cut);
      for (; cut != 0; cut &= cut - 1) {
        const int k = j + __builtin_ctz(cut);
        poller_.did(int64_t{taps_} * taps_);
        similarities_[k] = job_.cut_similarity(similarity_, sums_[k], q, job_.key.point(start + k));
      }
      maxima = max_of(maxima, simd::load(similarities_ + j));
    }
    return maxima;
  }

  // Raises a query's best candidate. The key that has `max` is looked for only if it could win.
  void offer(Point q, float max, int32_t start) const {
    uint64_t* const best = job_.best + job_.query.map.pixel(q);
    const uint64_t seen = __atomic_load_n(best, __ATOMIC_RELAXED);
    // Ties go to the lowest position. If the run wraps around the cycle, that is just after the
    // wrap.
    const int wrap = job_.key.length - start;
    while (Nearest::candidate(max, 0) > seen) {
      int j = first_with(max, wrap);
      if (j >= job_.key_run) j = first_with(max, 0);
      if (!job_.is_barred(q, start + j)) {
        atomic_raise(best, Nearest::candidate(max, (start + j) % job_.key.length));
        return;
      }
      similarities_[j] = -infinity<float>;
      Floats maxima = simd::broadcast(-infinity<float>);
      for (j = 0; j < job_.key_run; j += lanes)
        maxima = max_of(maxima, simd::load(similarities_ + j));
      max = simd::max(maxima);
    }
  }

  // The first key from `from` on that has this similarity, or else the run's length.
  int first_with(float similarity, int from) const {
    uint32_t wanted = ~0U << from % lanes;
    for (int j = from / lanes * lanes; j < job_.key_run; j += lanes, wanted = ~0U) {
      const uint32_t found = simd::lane_bits(simd::load(similarities_ + j) == similarity) & wanted;
      if (found != 0) return j + __builtin_ctz(found);
    }
    return job_.key_run;
  }

  // Writes a query's scores to the table, for each stretch of the run that has no gap.
  void tabulate(Point q, float norm, int32_t start) const {
    const Packed& key = job_.key;
    const int64_t stride = job_.table.column_stride;
    const int keys = min_of(job_.key_run, key.length - sweep_.key_start);
    const int32_t rows = key.pitch == key.map.width ? key.cycle_rows : 1;  // In a stretch, at most.
    float* const row = &job_.cell(q, 0);
    Point k = key.point(start);
    for (int j = 0; j < keys;) {
      const int32_t end_row = min_of(k.y + rows, key.cycle_rows);
      const int length = (end_row - k.y) * key.pitch - k.x;
      const int count = key.map.holds(k) ? min_of(keys - j, length - key.pitch + key.map.width) : 0;
      float* const to = row + (count > 0 ? key.map.pixel(k) * stride : 0);
      const bool sound = copy_scores(similarities_ + j, count, to, stride);
      for (int i = 0; !sound && i < count; ++i) {
        if (is_finite(similarities_[j + i])) continue;
        const int32_t position = start + j + i;
        to[i * stride] =
            job_.odd_score(sums_[j + i], norm, key.norms[position], q, key.point(position));
      }
      j += length;
      k = {0, end_row < key.cycle_rows ? end_row : 0};
    }
  }

  // Returns whether all of the similarities are finite.
  bool copy_scores(const float* similarities, int count, float* to, int64_t stride) const {
    const Nearest::Unscale unscale = unscale_;
    Floats poison = {};
    simd::for_each_vector<float>(count, [&](auto at) {
      const Floats values = at.load(similarities);
      poison += zero_if_finite(values);
      if (stride == 1) at.store(to, unscale(values));
    });
    for (int i = 0; stride != 1 && i < count; ++i) to[i * stride] = unscale(similarities[i]);
    return !simd::any(poison != 0);
  }

  const Nearest& job_;
  Sweep sweep_;
  Nearest::Similarity similarity_;
  Nearest::Unscale unscale_;
  int queries_;
  int taps_;
  int span_;
  int64_t pitch_;
  float* tile_;
  float* sums_;  // Of one query.
  float* similarities_;
  float* ring_;  // [span + 1, query_run, key_run]
  mutable InterruptPoller poller_;
};

// Writes the results of a row of the table, if a place bars no key but its own.
void keep_best(const Nearest& job, int32_t row) {
  const auto k = static_cast<int>(job.score.channels);
  const float* const values = &job.table.at<float>(0, {0, row});
  uint64_t memory[2 * most_neighbours], best[most_neighbours];
  Reservoir reservoir(memory, k);
  simd::for_each_vector<float>(job.key.map.pixels(), [&](auto at) {
    const float least = reservoir.bar() != 0 ? value_of(reservoir.bar()) : -infinity<float>;
    uint32_t left = simd::lane_bits(at.or_else(at.load(values), -infinity<float>) > least);
    for (; left != 0; left &= left - 1) {
      const auto key = static_cast<int32_t>(at.index) + __builtin_ctz(left);
      reservoir.offer(Nearest::candidate(values[key], key));
    }
  });
  reservoir.write(best);
  const Point q = job.window.query_at(row);
  for (int place = 0; place < k; ++place) {
    const Point found = best[place] != 0 ? job.key.map.point(index_of(best[place])) : Point{-1, -1};
    job.report(q, place, found, best[place]);
  }
}

void select_best(int threads, const Nearest& job, const Selection& selection) {
  // A Selection takes longer for each place, but its time does not depend on the keys' order.
  constexpr int64_t most_keys_for_a_place = 128;
  const bool is_plain =
      job.earlier.radius == 0 && job.key.map.pixels() <= most_keys_for_a_place * job.score.channels;
  const int64_t grain = grain_for(job.key.map.pixels() * int64_t{sizeof(float)});
  interruptible_for(threads, job.window.pixels(), grain, [&](Piece piece) {
    for (auto row = static_cast<int32_t>(piece.begin); row < piece.end; ++row) {
      if (is_plain) {
        keep_best(job, row);
        continue;
      }
      for (int32_t chunk = 0; chunk < selection.chunks(); ++chunk)
        selection.note<OneThread>(job, row, chunk);
      selection.pick<OneThread>(job, row);
    }
  });
}

// The length of the fewest equal runs, of at most `most`, that cover `count`.
int32_t even_run(int32_t count, int32_t most) {
  return count > 0 ? ceil_div(count, ceil_div(count, most)) : 1;
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Nearest& request, Arena& arena) {
  Nearest job = request;
  job.take_results(arena);
  const Selection selection(job, arena, table_bytes, least_chunk_shift);
  const Extent tile = tile_for(job);
  job.query.lay_out(arena, 1, tile.height, 1);
  job.key.lay_out(arena, 1, tile.width + job.span() + panel, panel);
  job.query_run = even_run(job.window.width, tile.height - job.span());
  job.key_run = round_up(even_run(job.key.length, tile.width), batch);
  job.choose_bands(cpu.threads, job.span());
  const int64_t each = round_up(Sweeper::floats_for(job), simd::cache_line);
  auto* const scratch = arena.take<float>(workers_for(cpu.threads, job.sweeps(), 1) * each);
  if (arena.sizing()) return;

  __builtin_memset(job.best, 0, job.best.stride * sizeof(uint64_t));
  for (const Packed* map : {&job.query, &job.key})
    with_map_type(map->map.dtype, [&]<class T>(T) { find_peak<T>(cpu.threads, *map); });
  for (const Packed* map : {&job.query, &job.key})
    with_map_type(map->map.dtype, [&]<class T>(T) { pack<T>(cpu.threads, *map); });
  job.for_each_window([&] {
    interruptible_for(cpu.threads, job.is_settled() ? 0 : job.sweeps(), 1, [&](Piece piece) {
      Sweeper(job, job.sweep(piece.begin), scratch + piece.worker * each).go();
    });
    if (job.ranks) select_best(cpu.threads, job, selection);
  });
  if (job.ranks) return;
  parallel_for(cpu.threads, job.query.map.pixels(), grain_for(simd::cache_line), [&](Piece piece) {
    for (int64_t pixel = piece.begin; pixel < piece.end; ++pixel)
      job.finish(static_cast<int32_t>(pixel));
  });
}

}  // namespace hotloop::match

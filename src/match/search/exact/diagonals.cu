// The sweeps on a GPU for few channels, where adding up the taps costs more than the products do.
// nearest.hpp explains sweeps.
//
// A warp takes one sweep of 16 queries, and each lane one diagonal of the tile:
//
//             key
//             0 1 2 3 4 ...
//   query  0  0 1 2 3 4        Lane l pairs query i with key i + l.
//          1    0 1 2 3
//          2      0 1 2
//
// A row of taps lies along a diagonal, so each lane forms its horizontal sums, and keeps the last
// rows for its vertical sums, in its own registers. Nothing is ever subtracted from a sum, so no
// error builds up down a sweep. Few pairs beat a query's best so far, so a cheap screen comes
// before the search for a winner. A job that fills a table of scores (table.cuh) needs neither.
//
// The next row is copied to shared memory while this one is multiplied. Each product reads one key
// value from there, and those reads and the additions are the bound.
#include "core/cuda/ptx.cuh"
#include "match/search/exact/table.cuh"

namespace hotloop::match {
namespace {

constexpr int block_warps = 4;
constexpr int block_threads = block_warps * gpu::warp_size;
constexpr int queries_in_run = 16;
constexpr int keys_in_run = gpu::warp_size + queries_in_run - 1;
constexpr int widest_patch = 9;

// From this many channels up, tiles.cu is as fast, because it reuses the values that it loads.
constexpr int64_t least_tile_channels = 16;

// The query run and the key run of one plane: a channel, the norms, or the `inside` flags.
struct alignas(16) Runs {
  float queries[queries_in_run + widest_patch - 1];
  float keys[keys_in_run + widest_patch];
};

// What a warp reads for one row of a sweep. In shared memory, a Runs for each channel follows it.
struct Row {
  Runs norms;
  Runs inside;
  // For each query, the least similarity that could still win. It is NaN for a closed query.
  alignas(16) float thresholds[queries_in_run];

  __device__ Runs* channels() { return reinterpret_cast<Runs*>(this + 1); }
  HOTLOOP_INLINE static int bytes(const Nearest& job) {
    return static_cast<int>(sizeof(Row) + job.query.map.channels * sizeof(Runs));
  }
};

// Copies a sweep's rows to shared memory in turn. A lane copies the same 16 bytes of every Runs.
class RowLoader {
 public:
  __device__ RowLoader(const Nearest& job, const Sweep& sweep)
      : map_(is_key() ? job.key : job.query),
        first_row_(map_.below(is_key() ? sweep.key_start : sweep.query_x, sweep.first_row)),
        last_row_(first_row_) {}

  // Values come from the patches' last row, and norms from their first, where they are stored. So
  // the first row starts to move only once rows `complete` patches.
  __device__ void fetch(const Nearest& job, bool complete, Row& row) {
    if (at() < sizeof(Runs) / sizeof(float)) {
      const int offset = at() - (is_key() ? query_floats : 0);
      const auto place = [](Runs& runs) { return reinterpret_cast<float*>(&runs) + at(); };
      gpu::copy_async(place(row.norms), map_.norms + first_row_ + offset);
      if (job.query.cuts) gpu::copy_async(place(row.inside), map_.inside + last_row_ + offset);
      const float* from = map_.values + last_row_ + offset;
      const auto channels = static_cast<int>(job.query.map.channels);
#pragma unroll 1
      for (int channel = 0; channel < channels; ++channel, from += map_.stored)
        gpu::copy_async(place(row.channels()[channel]), from);
    }
    gpu::commit_copies();
    last_row_ = map_.next_row(last_row_);
    if (complete) first_row_ = map_.next_row(first_row_);
  }

 private:
  static constexpr int query_floats = sizeof Runs::queries / sizeof(float);

  __device__ static uint32_t at() { return 4 * gpu::Warp::rank(); }
  __device__ static bool is_key() { return at() >= query_floats; }

  const Packed& map_;
  int32_t first_row_;
  int32_t last_row_;
};

// The sum of `Count` neighbours. Halving lets one diagonal's overlapping sums share their parts.
template <int Count>
__device__ float sum_of(const float* terms) {
  if constexpr (Count == 1) {
    return *terms;
  } else {
    constexpr int half = Count > 8 ? 8 : Count > 4 ? 4 : Count > 2 ? 2 : 1;
    return sum_of<half>(terms) + sum_of<Count - half>(terms + half);
  }
}

// Sums over the channels along this lane's diagonal: products, or for l2 squared differences.
template <bool Distance, int Length>
__device__ void multiply(const Nearest& job, Row& row, float (&products)[Length]) {
  const int lane = gpu::Warp::rank();
  const Runs* const end = row.channels() + job.query.map.channels;
#pragma unroll 1
  for (const Runs* runs = row.channels(); runs < end; ++runs) {
#pragma unroll
    for (int i = 0; i < Length; ++i) {
      const float a = runs->queries[i];
      const float b = runs->keys[lane + i];
      products[i] = Distance ? fmaf(a - b, a - b, products[i]) : fmaf(a, b, products[i]);
    }
  }
  if (!job.query.cuts) return;
#pragma unroll
  for (int i = 0; i < Length; ++i)
    products[i] = if_both_inside(products[i], row.inside.queries[i], row.inside.keys[lane + i]);
}

// Returns a bit for each query whose threshold some lane reaches. Only cosine reads the norms here,
// so for other metrics a closed key may pass; it cannot win.
template <bool Distance>
__device__ uint32_t screen(Nearest::Similarity similarity, const Row& row,
                           const float (&sums)[queries_in_run]) {
  uint32_t passed = 0;
  if (!Distance && similarity.cosine) {
#pragma unroll
    for (int i = 0; i < queries_in_run; ++i) {
      const float key_norm = row.norms.keys[gpu::Warp::rank() + i];
      if (similarity(sums[i], row.norms.queries[i], key_norm) >= row.thresholds[i])
        passed |= 1 << i;
    }
  } else {
#pragma unroll
    for (int i = 0; i < queries_in_run; ++i) {
      if ((Distance ? -sums[i] : sums[i] * similarity.weight) >= row.thresholds[i])
        passed |= 1 << i;
    }
  }
  return __reduce_or_sync(~0U, passed);
}

// Whether any patch of the row is cut.
__device__ bool has_cuts(const Nearest& job, const Row& row) {
  if (!job.query.cuts) return false;
  const int lane = gpu::Warp::rank();
  const float least = fminf(fminf(row.norms.keys[lane], row.norms.keys[lane + queries_in_run - 1]),
                            row.norms.queries[lane % queries_in_run]);
  return __any_sync(~0U, least == Packed::cut) != 0;
}

// For each query i whose bit is set, gives lane i the best of the warp's keys. None may be cut. The
// queries go a few at a time, so that their reductions overlap.
__device__ uint64_t winners(const Nearest& job, Nearest::Similarity similarity, const Row& row,
                            uint32_t queries, int32_t first_key,
                            const float (&sums)[queries_in_run]) {
  constexpr int together = 4;
  const int lane = gpu::Warp::rank();
  const bool wraps = first_key + keys_in_run > job.key.length;
  uint64_t mine = 0;
#pragma unroll
  for (int first = 0; first < queries_in_run; first += together) {
    if ((queries >> first) % (1 << together) == 0) continue;
    uint32_t position = first_key + lane + first;
    if (wraps) position %= job.key.length;
#pragma unroll
    for (int i = first; i < first + together; ++i) {
      const float value = similarity(sums[i], row.norms.queries[i], row.norms.keys[lane + i]);
      const uint64_t winner = gpu::warp_max(Nearest::candidate(value, position));
      if (lane == i) mine = winner;
      if (++position == job.key.length) position = 0;
    }
  }
  return (queries >> lane & 1) != 0 ? mine : 0;
}

// The same for any keys, cut or barred ones too, and one query at a time.
__device__ uint64_t careful_winners(const Nearest& job, Nearest::Similarity similarity,
                                    const Row& row, uint32_t queries, Point first_query,
                                    int32_t first_key, const float (&sums)[queries_in_run]) {
  uint64_t mine = 0;
  for (; queries != 0; queries &= queries - 1) {
    const int i = __ffs(static_cast<int>(queries)) - 1;
    const Point q{first_query.x + i, first_query.y};
    const int j = gpu::Warp::rank() + i;
    const float sum = pick(sums, i);
    const float value = Nearest::is_cut(row.norms.queries[i], row.norms.keys[j])
                            ? job.cut_similarity(similarity, sum, q, job.key.point(first_key + j))
                            : similarity(sum, row.norms.queries[i], row.norms.keys[j]);
    if (__any_sync(~0U, value >= row.thresholds[i]) == 0) continue;
    const uint64_t own = Nearest::candidate(value, (first_key + j) % job.key.length);
    const uint64_t winner = gpu::warp_max(own != 0 && job.is_barred(q, first_key + j) ? 0 : own);
    if (gpu::Warp::rank() == i) mine = winner;
  }
  return mine;
}

// Gives lane i a candidate for query i, or 0. It is the row's best if that beats the `best` so far.
template <bool Distance>
__device__ uint64_t judge(const Nearest& job, Nearest::Similarity similarity, Row& row,
                          Point first_query, int32_t first_key, uint64_t best, bool exists,
                          const float (&sums)[queries_in_run]) {
  const int lane = gpu::Warp::rank();
  if (lane < queries_in_run) {
    const bool wraps = first_key + keys_in_run > job.key.length;
    const bool is_open = exists && !isnan(row.norms.queries[lane]);
    row.thresholds[lane] = is_open ? bar_of(best, wraps ? 0 : first_key) : not_a_number<float>;
  }
  __syncwarp();
  // The screen cannot judge a cut pair by a metric that divides by its norms or its number of taps.
  const bool divides = !Distance && job.scorer.metric != Metric::dot;
  uint32_t queries = divides && has_cuts(job, row) ? (1U << queries_in_run) - 1
                                                   : screen<Distance>(similarity, row, sums);
  if (queries == 0) return 0;
  uint64_t winner = 0;
  if (!has_cuts(job, row)) {
    winner = winners(job, similarity, row, queries, first_key, sums);
    const bool is_barred = winner > best && job.is_barred({first_query.x + lane, first_query.y},
                                                          static_cast<int32_t>(index_of(winner)));
    if (is_barred) winner = 0;
    queries = __ballot_sync(~0U, is_barred);
  }
  return winner | careful_winners(job, similarity, row, queries, first_query, first_key, sums);
}

// Writes the row's part of the table. Where the last run of keys wraps, a lane's are another's.
__device__ void tabulate(const Nearest& job, const TableWriter& table, const Sweep& sweep,
                         int32_t y, int32_t first_key, const Row& row,
                         const float (&sums)[queries_in_run]) {
  const int lane = gpu::Warp::rank(), queries = job.queries_in(sweep);
  const int32_t first_query = job.query_start(sweep, y);
  __shared__ TableWriter::Patch of_warps[block_warps][queries_in_run + keys_in_run];
  TableWriter::Patch* const patches = of_warps[gpu::Block::warp()];
  TableWriter::Patch* const keys = patches + queries_in_run;
  if (lane < queries) patches[lane] = table.query(first_query + lane, row.norms.queries[lane]);
  for (int j = lane; j < keys_in_run; j += gpu::warp_size)
    keys[j] = table.key(first_key + j, row.norms.keys[j]);
  __syncwarp();
  if (sweep.key_start + lane >= job.key.length) return;
  uint32_t odd = 0;
#pragma unroll
  for (int i = 0; i < queries_in_run; ++i) {
    if (i < queries && zero_if_finite(table.write(sums[i], patches[i], keys[lane + i])) != 0)
      odd |= 1 << i;
  }
  for (; odd != 0; odd &= odd - 1) {
    const int i = __ffs(static_cast<int>(odd)) - 1;
    table.mend(pick(sums, i), first_query + i, first_key + lane + i);
  }
}

template <int Patch, bool Distance, bool Table>
__global__ void __launch_bounds__(block_threads, Patch > 7   ? 2
                                                 : Patch > 3 ? 3
                                                             : 4)
    search(const __grid_constant__ Nearest job) {
  if (gpu::Warp::number() >= job.sweeps() || (Table && job.is_settled())) return;
  const Nearest::Similarity similarity = job.similarity();
  const TableWriter table(job);
  const int lane = gpu::Warp::rank();
  const auto row_for = [&](int32_t y) -> Row& {
    const int index = 2 * gpu::Block::warp() + (y & 1);
    return *reinterpret_cast<Row*>(gpu::dynamic_shared<char>() + index * Row::bytes(job));
  };

  for_each_part(job, job.sweep(gpu::Warp::number()), keys_in_run, [&](const Sweep& sweep) {
    // Step y completes the patches of query row y. The steps before the first row only fill
    // last_rows.
    RowLoader loader(job, sweep);
    int32_t first_key = job.key.below(sweep.key_start, sweep.first_row);
    // last_rows[n] is the sum of the last n + 1 rows.
    float last_rows[Patch][queries_in_run] = {};
    const bool exists = lane < job.queries_in(sweep);
    __syncwarp();
    loader.fetch(job, false, row_for(sweep.first_row - (Patch - 1)));
    for (int32_t y = sweep.first_row - (Patch - 1); y < sweep.end_row; ++y) {
      const auto my_best = [&] {
        return job.best + job.query.map.pixel({sweep.query_x + lane, y});
      };
      const uint64_t best = !Table && exists && y >= sweep.first_row ? __ldcg(my_best()) : 0;
      gpu::await_copies<0>();
      __syncwarp();  // This row is in, and the other is free.
      if (y + 1 < sweep.end_row) loader.fetch(job, y + 1 >= sweep.first_row, row_for(y + 1));

      Row& row = row_for(y);
      float products[queries_in_run + Patch - 1] = {};
      multiply<Distance>(job, row, products);
#pragma unroll
      for (int i = 0; i < queries_in_run; ++i) {
        const float sum = sum_of<Patch>(products + i);
#pragma unroll
        for (int n = Patch - 1; n > 0; --n) last_rows[n][i] = last_rows[n - 1][i] + sum;
        last_rows[0][i] = sum;
      }
      if (y < sweep.first_row) continue;

      const auto& sums = last_rows[Patch - 1];
      if constexpr (Table) {
        tabulate(job, table, sweep, y, first_key, row, sums);
      } else {
        const uint64_t winner = judge<Distance>(job, similarity, row, {sweep.query_x, y}, first_key,
                                                best, exists, sums);
        if (winner > best) atomic_raise(my_best(), winner);
      }
      first_key = job.key.next_row(first_key);
    }
  });
}

template <int Patch>
auto kernel_for(const Nearest& job) {
  const bool distance = job.scorer.metric == Metric::l2;
  if (job.fills_table) return distance ? search<Patch, true, true> : search<Patch, false, true>;
  return distance ? search<Patch, true, false> : search<Patch, false, false>;
}

}  // namespace

bool sweep_diagonals(const Cuda& gpu, Nearest job) {
  const int patch = job.taps();
  if (job.query.map.channels >= least_tile_channels || job.scorer.step > 1 || patch == 1 ||
      patch > widest_patch)
    return false;
  const auto kernel = patch == 3   ? kernel_for<3>(job)
                      : patch == 5 ? kernel_for<5>(job)
                      : patch == 7 ? kernel_for<7>(job)
                                   : kernel_for<9>(job);
  job.query_run = queries_in_run;
  job.key_run = gpu::warp_size;
  const std::size_t shared_bytes = std::size_t{2} * block_warps * Row::bytes(job);
  job.choose_bands(
      ceil_div(gpu::resident_blocks(gpu, kernel, block_threads, shared_bytes) * block_warps,
               gpu.batch),
      job.span());
  gpu::launch(gpu, kernel, {ceil_div(job.sweeps(), block_warps), block_threads, shared_bytes}, job);
  return true;
}

}  // namespace hotloop::match

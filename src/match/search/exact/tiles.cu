// The sweeps on a GPU for any search, built like a float32 matrix product. nearest.hpp explains
// sweeps.
//
// A block of four warps takes one sweep, and each thread holds 8 x 8 of the 64 x 128 tile in
// registers. For each row of the sweep:
//
//   packed maps --> ring of stages --> registers --> shared tile --> job.best
//              copy             multiply        update         select
//
// A stage is 16 channels of both runs. The copies are asynchronous, and run ahead from one row into
// the next. The tile goes through shared memory because its diagonals cross threads. Only each
// query's winner reaches global memory, unless the job is to fill a table of scores (table.cuh).
//
// For 3 x 3 patches of adjacent taps, a thread keeps the two previous rows in registers. Other
// patches are "folded": all of their rows are multiplied afresh and summed into one tile, as if
// they were more channels. The float32 multiply-add units are the bound.
#include "core/cuda/ptx.cuh"
#include "match/search/exact/table.cuh"

namespace hotloop::match {
namespace {

constexpr int tile_queries = 64;
constexpr int tile_keys = longest_run;
constexpr int block_threads = 128;
constexpr int warps = block_threads / gpu::warp_size;
constexpr int side = 8;  // Of a thread's part of the tile.
// A deeper stage needs fewer barriers, but wastes more on a depth that is not a multiple of it.
constexpr int stage_depth = 16;
constexpr int stages = 3;

struct Stage {
  float queries[stage_depth][tile_queries];
  float keys[stage_depth][tile_keys];
};

struct alignas(16) Shared {
  Stage ring[stages];
  float tile[tile_queries][tile_keys];
  float past_the_end[tile_keys];  // The diagonals of unused keys run on into this.
};

using Part = float[side][side];

// A thread's rows and columns come in two groups of four, half a tile apart, so that a warp's
// 16-byte reads touch each bank once.
__device__ int first_query() { return gpu::Block::rank() / 16 * 4; }
__device__ int first_key() { return gpu::Block::rank() % 16 * 4; }

__device__ void read_eight(const float* first, int gap, float (&values)[side]) {
  reinterpret_cast<float4*>(values)[0] = *reinterpret_cast<const float4*>(first);
  reinterpret_cast<float4*>(values)[1] = *reinterpret_cast<const float4*>(first + gap);
}

// The positions of the two runs that are multiplied next. Each row of a sweep multiplies `folds`
// rows of taps, and `fold` counts them.
struct Runs {
  int32_t query;  // At the patches' first row.
  int32_t key;
  int fold = 0;

  __device__ Runs(const Nearest& job, const Sweep& sweep)
      : query(job.query_start(sweep, sweep.first_row)),
        key(job.key.below(sweep.key_start, sweep.first_row)) {}

  __device__ int32_t folded(const Packed& map, int32_t start) const {
    return fold == 0 ? start : map.below(start, fold * map.step);
  }

  __device__ void advance(const Nearest& job, int folds) {
    fold = folds == 1 || fold + 1 == folds ? 0 : fold + 1;
    if (fold > 0) return;
    query = job.reflow.width > 0 ? query + job.reflow.width : job.query.next_row(query);
    key = job.key.next_row(key);
  }
};

// Copies the next stage into the ring. The last stage of a row is padded with channels of zeros.
class Loader {
 public:
  __device__ Loader(const Nearest& job, const Sweep& sweep, int32_t rows, int folds)
      : job_(job), runs_(job, sweep), folds_(folds), rows_left_(rows) {}

  __device__ void load(Stage& stage) {
    if (rows_left_ > 0) {
      copy<tile_queries>(job_.query, runs_.folded(job_.query, runs_.query), stage.queries);
      copy<tile_keys>(job_.key, runs_.folded(job_.key, runs_.key), stage.keys);
      done_ += stage_depth;
      if (done_ >= job_.query.map.channels) {
        done_ = 0;
        runs_.advance(job_, folds_);
        if (runs_.fold == 0) --rows_left_;
      }
    }
    gpu::commit_copies();  // Even an empty group, so that the count in flight stays the same.
  }

 private:
  template <int Run>
  __device__ void copy(const Packed& packed, int32_t start, float (&runs)[stage_depth][Run]) const {
    constexpr int threads_per_run = Run / 4;
    const int column = gpu::Block::rank() % threads_per_run * 4;
#pragma unroll
    for (int step = 0; step < stage_depth; step += block_threads / threads_per_run) {
      const int k = step + gpu::Block::rank() / threads_per_run;
      const bool present = done_ + k < packed.map.channels;
      const int64_t channel = present ? done_ + k : 0;
      gpu::copy_async(&runs[k][column], packed.values + channel * packed.stored + start + column,
                      present);
    }
  }

  const Nearest& job_;
  Runs runs_;
  const int folds_;
  int32_t rows_left_;
  int64_t done_ = 0;
};

template <bool Distance>
__device__ void multiply(const Stage& stage, int depth, Part& sums) {
#pragma unroll 8
  for (int k = 0; k < depth; ++k) {
    alignas(16) float a[side];
    alignas(16) float b[side];
    read_eight(&stage.queries[k][first_query()], tile_queries / 2, a);
    read_eight(&stage.keys[k][first_key()], tile_keys / 2, b);
#pragma unroll
    for (int i = 0; i < side; ++i) {
#pragma unroll
      for (int j = 0; j < side; ++j) {
        sums[i][j] =
            Distance ? fmaf(a[i] - b[j], a[i] - b[j], sums[i][j]) : fmaf(a[i], b[j], sums[i][j]);
      }
    }
  }
}

// Replaces each value of this thread's part of the shared tile with change(i, j, value). If the
// tile is `blank`, its old values count as 0.
template <class Change>
__device__ void update(Shared& shared, bool blank, Change change) {
#pragma unroll
  for (int i = 0; i < side; ++i) {
#pragma unroll
    for (int j = 0; j < side; j += 4) {
      auto& four =
          reinterpret_cast<float4&>(shared.tile[first_query() + i % 4 + i / 4 * (tile_queries / 2)]
                                               [first_key() + j / 4 * (tile_keys / 2)]);
      const float4 old = blank ? float4{} : four;
      four = {change(i, j, old.x), change(i, j + 1, old.y), change(i, j + 2, old.z),
              change(i, j + 3, old.w)};
    }
  }
}

// Clears the products of taps that are outside either map.
__device__ void cut_off(const Nearest& job, const Runs& runs, Part& sums) {
  alignas(16) float a[side];
  alignas(16) float b[side];
  read_eight(reinterpret_cast<const float*>(job.query.inside.get()) +
                 runs.folded(job.query, runs.query) + first_query(),
             tile_queries / 2, a);
  read_eight(reinterpret_cast<const float*>(job.key.inside.get()) + runs.folded(job.key, runs.key) +
                 first_key(),
             tile_keys / 2, b);
#pragma unroll
  for (int i = 0; i < side; ++i) {
#pragma unroll
    for (int j = 0; j < side; ++j) sums[i][j] = if_both_inside(sums[i][j], a[i], b[j]);
  }
}

// A finished tile, as a warp reads it. The warp takes every fourth query, and each lane four keys.
struct Diagonals {
  static constexpr int keys = tile_keys / gpu::warp_size;

  const Shared& shared;
  int taps;
  int step;
  int32_t query_start;
  int32_t key_start;
  int queries;

  __device__ static int key(int k) { return k * gpu::warp_size + gpu::Warp::rank(); }

  // Lane l sees to the trips to global memory for the warp's l-th query, which keeps them out of
  // the loop over the queries.
  __device__ static int own_query() { return gpu::Block::warp() + gpu::Warp::rank() * warps; }

  __device__ void add_up(int query, float (&sums)[keys]) const {
    const float* diagonal = &shared.tile[query][gpu::Warp::rank()];
#pragma unroll
    for (int k = 0; k < keys; ++k) sums[k] = diagonal[k * gpu::warp_size];
#pragma unroll 2
    for (int tap = 1; tap < taps; ++tap) {
      diagonal += step * (tile_keys + 1);
#pragma unroll
      for (int k = 0; k < keys; ++k) sums[k] += diagonal[k * gpu::warp_size];
    }
  }
};

// Raises each query's `job.best` to its best key in the tile.
__device__ void select(const Nearest& job, const Diagonals& tile) {
  int32_t positions[Diagonals::keys];
  float key_norms[Diagonals::keys];
  bool has_cut_keys = false;
#pragma unroll
  for (int k = 0; k < Diagonals::keys; ++k) {
    const int j = Diagonals::key(k);
    positions[k] = (tile.key_start + j) % job.key.length;
    key_norms[k] = j < job.key_run ? job.key.norms[tile.key_start + j] : not_a_number<float>;
    has_cut_keys |= key_norms[k] == Packed::cut;
  }
  const Nearest::Similarity similarity = job.similarity();
  const int mine = Diagonals::own_query();
  const float my_norm =
      mine < tile.queries ? job.query.norms[tile.query_start + mine] : not_a_number<float>;
  uint64_t* const my_best =
      job.best + job.query.map.pixel(job.query.point(tile.query_start + mine));
  // Few pairs reach their query's best so far. Cut ones must be worked out in any case.
  const bool skips = __all_sync(~0U, !has_cut_keys) != 0 && my_norm >= 0;
  const uint64_t so_far = skips ? __ldcg(my_best) : 0;
  const float my_bar = so_far != 0 ? value_of(so_far) : not_a_number<float>;
  uint64_t my_winner = 0;
#pragma unroll 1
  for (int i = gpu::Block::warp(); i < tile.queries; i += warps) {
    const auto q = [&] { return job.query.point(tile.query_start + i); };
    const float query_norm = __shfl_sync(~0U, my_norm, i / warps);
    float sums[Diagonals::keys];
    tile.add_up(i, sums);
    float values[Diagonals::keys], most = -infinity<float>;
#pragma unroll
    for (int k = 0; k < Diagonals::keys; ++k)
      most = fmaxf(most, values[k] = similarity(sums[k], query_norm, key_norms[k]));
    if (__all_sync(~0U, most < __shfl_sync(~0U, my_bar, i / warps)) != 0) continue;
    uint64_t best = 0;
    const auto record = [&](float value, int32_t position) {
      const uint64_t next = Nearest::candidate(value, position);
      if (next > best && (job.earlier.count == 0 || !job.is_barred(q(), position))) best = next;
    };
    uint32_t cut = 0;  // Those pairs are rare, and wait for a second loop.
#pragma unroll
    for (int k = 0; k < Diagonals::keys; ++k) {
      if (Nearest::is_cut(query_norm, key_norms[k])) {
        cut |= 1 << k;
      } else {
        record(values[k], positions[k]);
      }
    }
    for (; cut != 0; cut &= cut - 1) {
      const int k = __ffs(static_cast<int>(cut)) - 1;
      const Point key = job.key.point(tile.key_start + Diagonals::key(k));
      record(job.cut_similarity(similarity, pick(sums, k), q(), key), job.key.position(key));
    }
    best = gpu::warp_max(best);
    if (i == mine) my_winner = best;
  }
  if (my_winner != 0) atomic_raise(my_best, my_winner);
}

// Writes the tile's part of the table. Past its first `own_keys`, the last run of keys wraps.
__device__ void tabulate(const Nearest& job, const Diagonals& tile, int own_keys) {
  const TableWriter table(job);
  TableWriter::Patch keys[Diagonals::keys];
#pragma unroll
  for (int k = 0; k < Diagonals::keys; ++k) {
    const int32_t position = tile.key_start + Diagonals::key(k);
    keys[k] = table.key(position, job.key.norms[position]);
    if (Diagonals::key(k) >= own_keys) keys[k].exists = 0;
  }
  const int32_t my_position = tile.query_start + min_of(Diagonals::own_query(), tile.queries - 1);
  const TableWriter::Patch mine = table.query(my_position, job.query.norms[my_position]);
  uint32_t odd = 0;  // A bit for each turn.
#pragma unroll 2
  for (int turn = 0, i = gpu::Block::warp(); i < tile.queries; ++turn, i += warps) {
    const TableWriter::Patch query = gpu::shuffle(mine, turn);
    if (query.exists == 0) continue;
    float sums[Diagonals::keys], poison = 0;
    tile.add_up(i, sums);
#pragma unroll
    for (int k = 0; k < Diagonals::keys; ++k)
      poison += zero_if_finite(table.write(sums[k], query, keys[k]));
    if (poison != 0) odd |= 1 << turn;
  }
  uint32_t existing = 0;
#pragma unroll
  for (int k = 0; k < Diagonals::keys; ++k) existing |= keys[k].exists << k;
  for (; odd != 0; odd &= odd - 1) {
    const int i = gpu::Block::warp() + (__ffs(static_cast<int>(odd)) - 1) * warps;
    float sums[Diagonals::keys];
    tile.add_up(i, sums);
    for (uint32_t left = existing; left != 0; left &= left - 1) {
      const int k = __ffs(static_cast<int>(left)) - 1;
      table.mend(pick(sums, k), tile.query_start + i, tile.key_start + Diagonals::key(k));
    }
  }
}

template <bool Folded, bool Distance, bool Table>
__global__ void __launch_bounds__(block_threads, Folded ? 3 : 2)
    search(const __grid_constant__ Nearest job) {
  if (job.is_settled()) return;
  constexpr int lead = Folded ? 0 : 2;
  const int folds = Folded ? job.taps() : 1;
  const int64_t channels = job.query.map.channels;
  Shared& shared = *gpu::dynamic_shared<Shared>();
  for_each_part(job, job.sweep(blockIdx.x), job.key_run, [&](const Sweep& sweep) {
    Loader loader(job, sweep, sweep.end_row - sweep.first_row + lead, folds);
    for (int slot = 0; slot < stages - 1; ++slot) loader.load(shared.ring[slot]);

    Runs runs(job, sweep);
    Part last_row = {};
    Part last_two_rows = {};
    int slot = 0;
    for (int32_t y = sweep.first_row - lead; y < sweep.end_row; ++y) {
      bool blank = true;
      for (int64_t done = 0;;) {
        Part sums = {};
        do {
          gpu::await_copies<stages - 2>();
          __syncthreads();  // This stage is in; the one before, and the last row's tile, are free.
          loader.load(shared.ring[slot == 0 ? stages - 1 : slot - 1]);
          const auto depth = static_cast<int>(min_of<int64_t>(channels - done, stage_depth));
          multiply<Distance>(shared.ring[slot], Folded ? depth : stage_depth, sums);
          slot = slot + 1 == stages ? 0 : slot + 1;
          done += stage_depth;
        } while (done < channels && done % block_depth != 0);
        if (job.query.cuts) cut_off(job, runs, sums);

        // Each block_depth channels are summed apart. There are no registers left for a second set
        // of sums, so the partial sums add up in the shared tile.
        if (Folded || done < channels) {
          update(shared, blank, [&](int i, int j, float earlier) { return earlier + sums[i][j]; });
        } else {
          update(shared, blank, [&](int i, int j, float earlier) {
            const float row = earlier + sums[i][j];
            const float three_rows = last_two_rows[i][j] + row;
            last_two_rows[i][j] = last_row[i][j] + row;
            last_row[i][j] = row;
            return three_rows;
          });
        }
        blank = false;
        if (done < channels) continue;
        done = 0;
        runs.advance(job, folds);
        if (runs.fold == 0) break;
      }
      __syncthreads();
      if (y < sweep.first_row) continue;
      const Diagonals tile{shared,
                           Folded ? folds : 3,
                           Folded ? job.scorer.step : 1,
                           job.query_start(sweep, y),
                           job.key.below(sweep.key_start, y),
                           job.queries_in(sweep, y)};
      if constexpr (Table) {
        tabulate(job, tile, min_of(job.key_run, job.key.length - sweep.key_start));
      } else {
        select(job, tile);
      }
    }
  });
}

template <bool Folded, bool Distance>
auto kernel_for(const Nearest& job) {
  return job.fills_table ? search<Folded, Distance, true> : search<Folded, Distance, false>;
}

// Folding 3 x 3 patches triples their products. But it lets a tile take several rows of the query,
// where a narrow one would leave most of it empty.
bool is_too_narrow(const Nearest& job) {
  constexpr int64_t overhead = 40;  // What else a tile costs, in multiply-adds for each pair.
  const Map& map = job.query.map;
  const int64_t each = job.scorer.metric == Metric::l2 ? 2 : 1;
  const int64_t by_rows = ceil_div(map.width, job.query_run) * (map.height + int64_t{2}) *
                          (each * round_up(map.channels, stage_depth) + overhead);
  const int64_t folded = ceil_div(int64_t{job.query.pitch} * map.height, job.query_run) *
                         (each * 3 * map.channels + overhead);
  return folded < by_rows;
}

}  // namespace

void sweep_tiles(const Cuda& gpu, Nearest job) {
  job.query_run = (tile_queries - job.span()) / run_alignment * run_alignment;
  job.key_run = (tile_keys - job.span()) / run_alignment * run_alignment;
  const bool folded = job.taps() != 3 || job.scorer.step != 1 || is_too_narrow(job);
  const bool distance = job.scorer.metric == Metric::l2;
  const auto kernel = folded ? distance ? kernel_for<true, true>(job) : kernel_for<true, false>(job)
                      : distance ? kernel_for<false, true>(job)
                                 : kernel_for<false, false>(job);
  if (folded) job.reflow_window();
  job.choose_bands(
      ceil_div(gpu::resident_blocks(gpu, kernel, block_threads, sizeof(Shared)), gpu.batch),
      folded ? 0 : 2);
  gpu::launch(gpu, kernel, {job.sweeps(), block_threads, sizeof(Shared)}, job);
}

}  // namespace hotloop::match

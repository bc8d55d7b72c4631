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
// query's winner reaches global memory.
//
// For 3 x 3 patches of adjacent taps, a thread keeps the two previous rows in registers. Other
// patches are "folded": all of their rows are multiplied afresh and summed into one tile, as if
// they were more channels. The float32 multiply-add units are the bound.
#include "core/cuda/ptx.cuh"
#include "match/search/exact/sweeps.cuh"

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
      : query(job.query.below(sweep.query_x, sweep.first_row)),
        key(job.key.below(sweep.key_start, sweep.first_row)) {}

  __device__ int32_t folded(const Packed& map, int32_t start) const {
    return fold == 0 ? start : map.below(start, fold * map.step);
  }

  __device__ void advance(const Nearest& job, int folds) {
    fold = folds == 1 || fold + 1 == folds ? 0 : fold + 1;
    if (fold > 0) return;
    query = job.query.next_row(query);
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

// Adds up the tile's diagonals, and raises each query's `job.best` to its best key, or else fills
// the `Table`. A warp takes every fourth query, and each lane four keys.
template <bool Table>
__device__ void select(const Nearest& job, const Sweep& sweep, int32_t y, int taps, int step,
                       const Shared& shared) {
  constexpr int keys_per_lane = tile_keys / gpu::warp_size;
  const int32_t key_start = job.key.below(sweep.key_start, y);
  int32_t positions[keys_per_lane];
  int32_t pixels[keys_per_lane];  // For the table: -1 in a gap, or where the last run wraps.
  float key_norms[keys_per_lane];
#pragma unroll
  for (int k = 0; k < keys_per_lane; ++k) {
    const int j = k * gpu::warp_size + gpu::Warp::rank();
    positions[k] = (key_start + j) % job.key.length;
    key_norms[k] = j < job.key_run ? job.key.norms[key_start + j] : not_a_number<float>;
    const Point key = job.key.point(positions[k]);
    const bool is_own =
        j < min_of(job.key_run, job.key.length - sweep.key_start) && job.key.map.holds(key);
    pixels[k] = is_own ? job.key.map.pixel(key) : -1;
  }
  const Nearest::Similarity similarity = job.similarity();
  const Nearest::Unscale unscale = job.unscale();
  const int queries = job.queries_in(sweep);

  // Lane l loads the norm and stores the winner of the warp's l-th query, which keeps those trips
  // to global memory out of the loop.
  const Point mine{sweep.query_x + gpu::Block::warp() + gpu::Warp::rank() * warps, y};
  const float my_norm =
      mine.x < sweep.query_x + queries ? job.query.norms[job.query.position(mine)] : 0;
  uint64_t my_winner = 0;
#pragma unroll 1
  for (int i = gpu::Block::warp(); i < queries; i += warps) {
    const Point q{sweep.query_x + i, y};
    const float query_norm = __shfl_sync(~0U, my_norm, i / warps);
    const float* diagonal = &shared.tile[i][gpu::Warp::rank()];
    float sums[keys_per_lane] = {};
#pragma unroll 3
    for (int tap = 0; tap < taps; ++tap, diagonal += step * (tile_keys + 1)) {
#pragma unroll
      for (int k = 0; k < keys_per_lane; ++k) sums[k] += diagonal[k * gpu::warp_size];
    }
    uint64_t best = 0;
    const auto record = [&](float value, int32_t position, int32_t pixel) {
      if constexpr (Table) {
        job.cell(q, pixel) = value;
      } else {
        const uint64_t next = Nearest::candidate(value, position);
        if (next > best && !job.is_barred(q, position)) best = next;
      }
    };
    // Pairs that are cut, and in a table those with no finite similarity, wait for a second loop.
    uint32_t rare = 0;
#pragma unroll
    for (int k = 0; k < keys_per_lane; ++k) {
      if (Table && pixels[k] < 0) continue;
      const float value = similarity(sums[k], query_norm, key_norms[k]);
      if (Nearest::is_cut(query_norm, key_norms[k]) || (Table && !is_finite(value))) {
        rare |= 1 << k;
      } else {
        record(Table ? unscale(value) : value, positions[k], pixels[k]);
      }
    }
    for (; rare != 0; rare &= rare - 1) {
      const int k = __ffs(static_cast<int>(rare)) - 1;
      const Point key = job.key.point(key_start + k * gpu::warp_size + gpu::Warp::rank());
      const float sum = pick(sums, k), key_norm = pick(key_norms, k);
      float value = !Table || Nearest::is_cut(query_norm, key_norm)
                        ? job.cut_similarity(similarity, sum, q, key)
                        : not_a_number<float>;
      if (Table)
        value =
            is_finite(value) ? unscale(value) : job.odd_score(sum, query_norm, key_norm, q, key);
      record(value, job.key.position(key), job.key.map.pixel(key));
    }
    if (Table) continue;
    best = gpu::warp_max(best);
    if (q.x == mine.x) my_winner = best;
  }
  if (my_winner != 0) atomic_raise(job.best + job.query.map.pixel(mine), my_winner);
}

template <bool Folded, bool Distance, bool Table>
__global__ void __launch_bounds__(block_threads, 2) search(const __grid_constant__ Nearest job) {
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
      if (y >= sweep.first_row)
        select<Table>(job, sweep, y, Folded ? folds : 3, Folded ? job.scorer.step : 1, shared);
    }
  });
}

template <bool Folded, bool Distance>
auto kernel_for(const Nearest& job) {
  return job.fills_table ? search<Folded, Distance, true> : search<Folded, Distance, false>;
}

}  // namespace

void sweep_tiles(const Cuda& gpu, Nearest job) {
  const bool folded = job.taps() != 3 || job.scorer.step != 1;
  const bool distance = job.scorer.metric == Metric::l2;
  const auto kernel = folded ? distance ? kernel_for<true, true>(job) : kernel_for<true, false>(job)
                      : distance ? kernel_for<false, true>(job)
                                 : kernel_for<false, false>(job);
  job.query_run = (tile_queries - job.span()) / run_alignment * run_alignment;
  job.key_run = (tile_keys - job.span()) / run_alignment * run_alignment;
  job.choose_bands(
      ceil_div(gpu::resident_blocks(gpu, kernel, block_threads, sizeof(Shared)), gpu.batch),
      folded ? 0 : 2);
  gpu::launch(gpu, kernel, {job.sweeps(), block_threads, sizeof(Shared)}, job);
}

}  // namespace hotloop::match

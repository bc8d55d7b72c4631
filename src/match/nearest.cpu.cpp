// A thread takes whole walks. For each tile it copies a block of both runs into panels that fit L1,
// and multiplies them with a register kernel of a few queries by a few vectors of keys. Bound by
// the multiply-add units when there are many channels, and by the diagonal sums when there are few.
#include "match/nearest.hpp"

#include "core/atomic.hpp"
#include "core/parallel.hpp"
#include "core/simd/cache.hpp"
#include "core/simd/row.hpp"

namespace hotloop::match {
namespace {

using Floats = simd::Vec<float>;
constexpr int lanes = simd::lanes<float>;

// The register kernel: its sums and operands must fit the 16 or 32 vector registers.
constexpr int kernel_queries = 4;
constexpr int kernel_vectors = simd::isa == Isa::avx512 ? 4 : 2;
constexpr int kernel_keys = kernel_vectors * lanes;

// The diagonal sums read whole vectors, so a row has zeros after it.
using Tile = float[tile_queries][tile_keys + lanes];

struct alignas(simd::cache_line) Scratch {
  Tile tiles[3];  // The last three rows' products.
  float queries[block_depth][tile_queries];
  float keys[tile_keys / kernel_keys][block_depth][kernel_keys];
  float key_norms[tile_keys];
  float merits[tile_keys];
};

template <bool Distance>
void multiply_panels(const Scratch& scratch, int depth, int queries, bool first, Tile& tile) {
  for (int key = 0; key < tile_keys; key += kernel_keys) {
    for (int query = 0; query < queries; query += kernel_queries) {
      Floats sums[kernel_queries][kernel_vectors] = {};
      for (int k = 0; k < depth; ++k) {
        for (int i = 0; i < kernel_queries; ++i) {
          const Floats a = simd::broadcast(scratch.queries[k][query + i]);
          for (int j = 0; j < kernel_vectors; ++j) {
            const Floats b = simd::load(&scratch.keys[key / kernel_keys][k][j * lanes]);
            sums[i][j] += Distance ? (a - b) * (a - b) : a * b;
          }
        }
      }
      for (int i = 0; i < kernel_queries; ++i) {
        for (int j = 0; j < kernel_vectors; ++j) {
          float* sum = &tile[query + i][key + j * lanes];
          simd::store(sum, first ? sums[i][j] : simd::load(sum) + sums[i][j]);
        }
      }
    }
  }
}

// The tile for one row of a walk, for its first `queries` positions.
void multiply(const Nearest& job, const Walk& walk, int32_t row, int queries, Scratch& scratch,
              Tile& tile) {
  int filled = 0;
  bool first = true;
  const auto flush = [&] {
    (job.metric == Metric::l2 ? multiply_panels<true>
                              : multiply_panels<false>)(scratch, filled, queries, first, tile);
    filled = 0;
    first = false;
  };
  for (int fold = 0; fold < job.folded_rows(); ++fold) {
    const float* query = job.query.values + job.query.below(walk.query_x, row + fold);
    const float* key = job.key.values + job.key.below(walk.key_start, row + fold);
    for (int64_t channel = 0; channel < job.query.channels; ++channel) {
      __builtin_memcpy(scratch.queries[filled], query + channel * job.query.plane(),
                       sizeof scratch.queries[0]);
      for (int part = 0; part < tile_keys / kernel_keys; ++part) {
        __builtin_memcpy(scratch.keys[part][filled],
                         key + channel * job.key.plane() + part * kernel_keys,
                         sizeof scratch.keys[0][0]);
      }
      if (++filled == block_depth) flush();
    }
  }
  if (filled > 0 || first) flush();
}

// Sums the diagonals of a tile whose rows are complete, and offers each query its best key.
void select(const Nearest& job, const Walk& walk, int32_t y, int queries, Scratch& scratch,
            const Tile& tile) {
  const int keys = job.complete(tile_keys);
  const int32_t key_start = job.key.below(walk.key_start, y);
  for (int32_t j = 0, position = key_start; j < tile_keys; ++j) {
    scratch.key_norms[j] = j < keys ? job.key.norms[position] : not_a_number<float>;
    if (++position == job.key.length) position = 0;
  }
  const float floor = job.cosine_floor();

  for (int i = 0; i < queries; ++i) {
    const float query_norm = job.query.norms[y * job.query.pitch + walk.query_x + i];
    Floats maxima = simd::broadcast(-infinity<float>);
    for (int j = 0; j < keys; j += lanes) {
      Floats sum = simd::load(&tile[i][j]);
      for (int tap = 1; tap < job.patch; ++tap) sum += simd::load(&tile[i + tap][j + tap]);
      const Floats merits = job.merit(sum, query_norm, simd::load(scratch.key_norms + j), floor);
      simd::store(scratch.merits + j, merits);
      maxima = greater(maxima, merits);
    }
    const float max = simd::max(maxima);
    uint64_t* best = job.best + int64_t{y} * job.query.width + walk.query_x + i;
    const uint32_t rank = Nearest::rank_of(max);
    if (!is_finite(max) || rank < __atomic_load_n(best, __ATOMIC_RELAXED) >> 32) continue;

    int32_t first = largest<int32_t>;
    for (int j = 0; j < keys; ++j) {
      if (scratch.merits[j] == max) first = lesser(first, (key_start + j) % job.key.length);
    }
    atomic_raise(best, Nearest::candidate(rank, first));
  }
}

void search(const Nearest& job, const Walk& walk, Scratch& scratch) {
  const int queries = lesser(job.complete(tile_queries), job.query.width - walk.query_x);
  const int taps = queries + job.patch - 1;
  const int lead = job.summed_rows() - 1;
  for (int32_t row = walk.first_row; row < walk.end_row + lead; ++row) {
    Tile& newest = scratch.tiles[row % job.summed_rows()];
    multiply(job, walk, row, taps, scratch, newest);
    if (row - lead < walk.first_row) continue;
    // The oldest tile is not needed again, so it takes the sum.
    Tile& oldest = scratch.tiles[(row - lead) % job.summed_rows()];
    if (lead > 0) {
      const Tile& middle = scratch.tiles[(row - 1) % job.summed_rows()];
      for (int i = 0; i < taps; ++i) {
        for (int j = 0; j < tile_keys; ++j)
          oldest[i][j] = oldest[i][j] + middle[i][j] + newest[i][j];
      }
    }
    select(job, walk, row - lead, queries, scratch, oldest);
  }
}

void find_peak(int threads, const Packed& map) {
  parallel_for(threads, map.channels * map.height, grain_for(map.width * int64_t{sizeof(float)}),
               [&](Piece piece) {
                 uint32_t peak = 0;
                 for (int64_t row = piece.begin; row < piece.end; ++row) {
                   for (int32_t x = 0; x < map.width; ++x) {
                     peak = greater(peak, Packed::finite_magnitude(
                                              map.at(row / map.height, row % map.height, x)));
                   }
                 }
                 atomic_raise(map.peak, peak);
               });
}

void pack(int threads, const Packed& map) {
  parallel_for(threads, map.plane(), grain_for(map.channels * int64_t{sizeof(float)}),
               [&](Piece piece) {
                 for (int64_t position = piece.begin; position < piece.end; ++position)
                   map.pack(position);
               });
  parallel_for(threads, map.length, grain_for(simd::cache_line), [&](Piece piece) {
    for (int64_t position = piece.begin; position < piece.end; ++position)
      map.measure(static_cast<int32_t>(position));
  });
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Nearest& request, Arena& arena) {
  Nearest job = request;
  job.choose_bands(cpu.threads);
  const std::size_t zeroed = job.take_memory(arena);
  const int workers = workers_for(cpu.threads, job.walks(), 1);
  auto* const scratch = arena.take<Scratch>(workers);
  if (arena.sizing()) return;

  __builtin_memset(job.best, 0, zeroed);
  for (int worker = 0; worker < workers; ++worker)
    __builtin_memset(scratch[worker].tiles, 0, sizeof scratch->tiles);
  find_peak(cpu.threads, job.query);
  find_peak(cpu.threads, job.key);
  pack(cpu.threads, job.query);
  pack(cpu.threads, job.key);
  parallel_for(cpu.threads, job.walks(), 1,
               [&](Piece piece) { search(job, job.walk(piece.begin), scratch[piece.worker]); });
  parallel_for(cpu.threads, job.queries(), grain_for(simd::cache_line), [&](Piece piece) {
    for (int64_t item = piece.begin; item < piece.end; ++item) job.finish(item);
  });
}

}  // namespace hotloop::match

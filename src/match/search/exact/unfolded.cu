// Tables of scores and searches on a GPU, as a plain matrix product of the unfolded patches. It is
// for patches of few terms, on which the sweeps would spend most of their time in adding up
// diagonals and finding cells. A search comes here only if its patches are single pixels.
//
// A tile is 64 queries by 128 keys, counted in pixels, so no part of it falls in the gaps between
// rows. A warp has 16 of the queries, and each of its lanes four of the keys:
//
//              key  0 1 .. 31  32 33 .. 63  64 .. 95  96 .. 127
//   lane            0 1 .. 31   0  1 .. 31   0 .. 31   0 .. 31
//
// So a warp's loads of keys and its stores of scores are both coalesced, and neither passes through
// shared memory. The queries do, since every lane reads them all. A block keeps them for several
// tiles. The bound is the multiply-add units, or below about eight terms the writing of a table.
#include "match/search/exact/table.cuh"

namespace hotloop::match {
namespace {

constexpr int block_warps = 4, warp_queries = 16, lane_keys = 4;
constexpr int block_threads = block_warps * gpu::warp_size;
constexpr int tile_queries = block_warps * warp_queries, tile_keys = lane_keys * gpu::warp_size;

// Past this many operations for a pair, the sweeps' quicker products outweigh their other costs.
constexpr int most_operations = 48;

// More tiles for a block spare it loading queries, and raise a search's bars. But they leave fewer
// blocks to share out.
constexpr int64_t most_table_tiles = 8, most_search_tiles = 64;
constexpr int64_t least_waves = 8;

using Sums = float[warp_queries * lane_keys];

struct alignas(16) WarpQueries {
  float values[warp_queries];
};

// One term of a patch's sum: a channel of a tap.
struct alignas(16) Term {
  const float* plane;
  uint32_t offset;

  __device__ static Term of(const Nearest& job, const Packed& packed, uint32_t number) {
    const uint32_t taps = job.taps(), tap = number % (taps * taps);
    return {packed.values + int64_t{number / (taps * taps)} * packed.stored,
            packed.below(0, tap / taps * packed.step) + tap % taps * packed.step};
  }

  // For the patch that starts at a position. The subtraction wraps unless the cycle has ended.
  __device__ const float* at(uint32_t position, uint32_t length) const {
    return plane + min_of(position + offset, position + offset - length);
  }
};

struct alignas(16) Shared {
  float queries[most_operations][tile_queries];
  Term of_queries[most_operations];
  Term of_keys[most_operations];
};

// A block's queries, and the keys that it takes a tile at a time.
struct Share {
  int32_t first_query;
  int32_t first_key;
  int32_t end_key;

  __device__ Share(const Nearest& job, int32_t block_keys) {
    const uint32_t down = ceil_div(job.window.pixels(), tile_queries);
    first_query = static_cast<int32_t>(blockIdx.x % down * tile_queries);
    first_key = static_cast<int32_t>(blockIdx.x / down * block_keys);
    end_key = min_of(first_key + block_keys, job.key.map.pixels());
  }
};

// A lane's keys in a tile. Keys that are single `Pixels` are packed with no gaps, and a run of them
// never wraps, so one address serves for all four.
template <bool Pixels>
struct Keys {
  int32_t first_pixel;
  int32_t positions[lane_keys];

  __device__ Keys(const Packed& key, int32_t tile_start)
      : first_pixel(tile_start + gpu::Warp::rank()) {
#pragma unroll
    for (int j = 0; j < lane_keys; ++j) {
      positions[j] =
          Pixels ? pixel(j) : key.position(key.map.point(min_of(pixel(j), key.map.pixels() - 1)));
    }
  }

  __device__ int32_t pixel(int j) const { return first_pixel + j * gpu::warp_size; }

  __device__ const float* address(const Packed& key, const Term& term, int j) const {
    if constexpr (Pixels) return term.plane + first_pixel + j * gpu::warp_size;
    return term.at(positions[j], key.length);
  }
};

__device__ int32_t query_position(const Nearest& job, int32_t number) {
  return job.query.position(job.window.query_at(min_of(number, job.window.pixels() - 1)));
}

// Fills shared memory for the whole block, and ends with a barrier.
__device__ void stage(const Nearest& job, int terms, int32_t first_query, Shared& shared) {
  const int rank = gpu::Block::rank();
  const int32_t query = query_position(job, first_query + rank % tile_queries);
  if (rank < terms) {
    shared.of_queries[rank] = Term::of(job, job.query, rank);
    shared.of_keys[rank] = Term::of(job, job.key, rank);
  }
  __syncthreads();
#pragma unroll 4
  for (int k = rank / tile_queries; k < terms; k += block_threads / tile_queries) {
    gpu::copy_async_cached(&shared.queries[k][rank % tile_queries],
                           shared.of_queries[k].at(query, job.query.length));
  }
  gpu::commit_copies();
  gpu::await_copies<0>();
  __syncthreads();
}

template <bool Distance, bool Pixels>
__device__ void multiply(const Nearest& job, const Shared& shared, int terms,
                         const Keys<Pixels>& keys, Sums& sums) {
  const auto load = [&](int k, float (&values)[lane_keys]) {
    const Term term = shared.of_keys[min_of(k, terms - 1)];
#pragma unroll
    for (int j = 0; j < lane_keys; ++j) values[j] = __ldg(keys.address(job.key, term, j));
  };
  const auto add = [&](int k, const float (&b)[lane_keys]) {
    const WarpQueries a =
        reinterpret_cast<const WarpQueries*>(shared.queries[k])[gpu::Block::warp()];
#pragma unroll
    for (int n = 0; n < warp_queries * lane_keys; ++n) {
      const float x = a.values[n / lane_keys], y = b[n % lane_keys];
      sums[n] = Distance ? fmaf(x - y, x - y, sums[n]) : fmaf(x, y, sums[n]);
    }
  };
  // The keys' values are loaded some terms before they are used.
  constexpr int ahead = 4;
  float values[ahead][lane_keys];
#pragma unroll
  for (int i = 0; i < ahead; ++i) load(i, values[i]);
#pragma unroll 1
  for (int k = 0; k < terms; k += ahead) {
#pragma unroll
    for (int i = 0; i < ahead; ++i) {
      if (k + i < terms) add(k + i, values[i]);
      load(k + i + ahead, values[i]);
    }
  }
}

// `queries` are this warp's, from number `first_query` on.
template <bool Pixels>
__device__ void tabulate(const Nearest& job, const TableWriter& table,
                         const TableWriter::Patch* queries, int32_t first_query,
                         const Keys<Pixels>& keys, const Sums& sums) {
  TableWriter::Patch patches[lane_keys];
#pragma unroll
  for (int j = 0; j < lane_keys; ++j) {
    patches[j] = table.key_at(keys.pixel(j), job.key.norms[keys.positions[j]],
                              keys.pixel(j) < job.key.map.pixels());
  }
  uint32_t odd = 0;
#pragma unroll
  for (int i = 0; i < warp_queries; ++i) {
    if (i >= job.window.pixels() - first_query) break;
    const TableWriter::Patch query = queries[i];
    float poison = 0;
#pragma unroll
    for (int j = 0; j < lane_keys; ++j)
      poison += zero_if_finite(table.write(sums[i * lane_keys + j], query, patches[j]));
    if (poison != 0) odd |= 1 << i;
  }
  for (; odd != 0; odd &= odd - 1) {
    const int i = __ffs(static_cast<int>(odd)) - 1;
#pragma unroll 1
    for (int j = 0; j < lane_keys && keys.pixel(j) < job.key.map.pixels(); ++j) {
      table.mend(pick(sums, i * lane_keys + j), query_position(job, first_query + i),
                 job.key.position(job.key.map.point(keys.pixel(j))));
    }
  }
}

template <bool Distance, bool Pixels>
__global__ void __launch_bounds__(block_threads, 4)
    fill_table(const __grid_constant__ Nearest job, int terms, int32_t block_keys) {
  if (job.is_settled()) return;
  __shared__ Shared shared;
  __shared__ TableWriter::Patch queries[tile_queries];
  const TableWriter table(job);
  const Share share(job, block_keys);
  if (gpu::Block::rank() < tile_queries) {
    const int32_t query = query_position(job, share.first_query + gpu::Block::rank());
    queries[gpu::Block::rank()] = table.query(query, job.query.norms[query]);
  }
  stage(job, terms, share.first_query, shared);

  const int first = gpu::Block::warp() * warp_queries;
  if (share.first_query + first >= job.window.pixels()) return;
  for (int32_t tile = share.first_key; tile < share.end_key; tile += tile_keys) {
    const Keys<Pixels> keys(job.key, tile);
    Sums sums = {};
    multiply<Distance>(job, shared, terms, keys, sums);
    tabulate(job, table, queries + first, share.first_query + first, keys, sums);
  }
}

// What a warp's lanes must all know of its queries, to screen a tile.
struct Screen {
  WarpQueries norms;
  WarpQueries bars;  // From bar_of, or NaN for a closed query.

  // A bit for each query whose bar some key reaches. Only cosine reads the norms here, so for other
  // metrics a closed key may pass; it cannot win.
  template <bool Distance>
  __device__ uint32_t passes(Nearest::Similarity similarity, const float (&key_norms)[lane_keys],
                             const Sums& sums) const {
    uint32_t passed = 0;
    const auto test = [&](auto value) {
#pragma unroll
      for (int i = 0; i < warp_queries; ++i) {
        float most = value(i, 0);
#pragma unroll
        for (int j = 1; j < lane_keys; ++j) most = fmaxf(most, value(i, j));
        if (most >= bars.values[i]) passed |= 1 << i;
      }
    };
    if (!Distance && similarity.cosine) {
      test([&](int i, int j) {
        return similarity(sums[i * lane_keys + j], norms.values[i], key_norms[j]);
      });
    } else {
      test([&](int i, int j) { return (Distance ? -1 : 1) * sums[i * lane_keys + j]; });
    }
    return __reduce_or_sync(~0U, passed);
  }
};

// Lane i keeps the best candidate of its warp's i-th query.
template <bool Distance>
__global__ void __launch_bounds__(block_threads, 4)
    search_pixels(const __grid_constant__ Nearest job, int terms, int32_t block_keys) {
  if (job.is_settled()) return;
  __shared__ Shared shared;
  __shared__ Screen screens[block_warps];
  const Share share(job, block_keys);
  stage(job, terms, share.first_query, shared);

  Screen& screen = screens[gpu::Block::warp()];
  const int lane = gpu::Warp::rank();
  const int32_t first_query = share.first_query + gpu::Block::warp() * warp_queries;
  const bool exists = lane < warp_queries && first_query + lane < job.window.pixels();
  const float norm =
      exists ? job.query.norms[query_position(job, first_query + lane)] : not_a_number<float>;
  if (__all_sync(~0U, isnan(norm)) != 0) return;
  if (lane < warp_queries) screen.norms.values[lane] = norm;
  const Nearest::Similarity similarity = job.similarity();
  const uint64_t known = exists ? __ldcg(job.best + first_query + lane) : 0;
  uint64_t best = known;

  for (int32_t tile = share.first_key; tile < share.end_key; tile += tile_keys) {
    const Keys<true> keys(job.key, tile);
    float key_norms[lane_keys];
    bool is_closed = true;
#pragma unroll
    for (int j = 0; j < lane_keys; ++j) {
      key_norms[j] =
          keys.pixel(j) < share.end_key ? job.key.norms[keys.pixel(j)] : not_a_number<float>;
      is_closed &= isnan(key_norms[j]);
    }
    if (__all_sync(~0U, is_closed) != 0) continue;
    __syncwarp();
    if (lane < warp_queries) screen.bars.values[lane] = isnan(norm) ? norm : bar_of(best, tile);
    __syncwarp();

    Sums sums = {};
    multiply<Distance>(job, shared, terms, keys, sums);
    const uint32_t passed = screen.passes<Distance>(similarity, key_norms, sums);
    const auto challenge = [&](int i, auto sum_with, auto is_barred) {
      uint64_t own = 0;
#pragma unroll
      for (int j = 0; j < lane_keys; ++j) {
        const float value = similarity(sum_with(j), screen.norms.values[i], key_norms[j]);
        const uint64_t next = Nearest::candidate(value, keys.pixel(j));
        if (next > own && !is_barred(j)) own = next;
      }
      own = gpu::warp_max(own);
      if (lane == i) best = max_of(best, own);
    };
    if (job.earlier.count > 0) {
      for (uint32_t left = passed; left != 0; left &= left - 1) {
        const int i = __ffs(static_cast<int>(left)) - 1;
        const Point q = job.window.query_at(first_query + i);
        challenge(
            i,
            [&](int j) {
              return pick<warp_queries>(i, [&](int n) { return sums[n * lane_keys + j]; });
            },
            [&](int j) { return job.is_barred(q, keys.pixel(j)); });
      }
      continue;
    }
    constexpr int together = 4;  // So that their reductions overlap.
#pragma unroll
    for (int first = 0; first < warp_queries; first += together) {
      if ((passed >> first) % (1 << together) == 0) continue;
#pragma unroll
      for (int i = first; i < first + together; ++i)
        challenge(i, [&](int j) { return sums[i * lane_keys + j]; }, [](int) { return false; });
    }
  }
  if (best > known) atomic_raise(job.best + first_query + lane, best);
}

template <bool Distance>
auto kernel_for(const Nearest& job) {
  if (!job.fills_table) return search_pixels<Distance>;
  return job.scorer.radius == 0 ? fill_table<Distance, true> : fill_table<Distance, false>;
}

}  // namespace

bool multiply_unfolded(const Cuda& gpu, const Nearest& job) {
  const bool distance = job.scorer.metric == Metric::l2;
  const int64_t terms = job.query.map.channels * job.taps() * job.taps();
  if ((!job.fills_table && job.scorer.radius > 0) || job.query.cuts || terms == 0 ||
      terms * (distance ? 2 : 1) > most_operations)
    return false;
  const auto kernel = distance ? kernel_for<true>(job) : kernel_for<false>(job);
  const int64_t down = ceil_div(job.window.pixels(), tile_queries);
  const int64_t across = ceil_div(job.key.map.pixels(), tile_keys);
  const int64_t waves =
      down * across * gpu.batch / gpu::resident_blocks(gpu, kernel, block_threads, 0);
  const int64_t in_turn =
      min_of(waves / least_waves + 1, job.fills_table ? most_table_tiles : most_search_tiles);
  gpu::launch(gpu, kernel, {down * ceil_div(across, in_turn), block_threads}, job,
              static_cast<int>(terms), static_cast<int32_t>(in_turn * tile_keys));
  return true;
}

}  // namespace hotloop::match

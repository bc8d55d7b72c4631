// A table of scores on a GPU, as a plain matrix product of the unfolded patches. It is for patches
// of few terms, on which the sweeps would spend most of their time in adding up diagonals and
// finding cells.
//
// A tile is 64 queries by 128 keys, counted in pixels, so no part of it falls in the gaps between
// rows. A warp has 16 of the queries, and each of its lanes four of the keys:
//
//              key  0 1 .. 31  32 33 .. 63  64 .. 95  96 .. 127
//   lane            0 1 .. 31   0  1 .. 31   0 .. 31   0 .. 31
//
// So a warp's loads of keys and its stores of scores are both coalesced, and neither passes through
// shared memory. The queries do, since every lane reads them all. A block keeps them for several
// tiles. The bound is writing the table, and from about eight terms up the multiply-add units.
#include "match/search/exact/table.cuh"

namespace hotloop::match {
namespace {

constexpr int block_warps = 4, warp_queries = 16, lane_keys = 4;
constexpr int block_threads = block_warps * gpu::warp_size;
constexpr int tile_queries = block_warps * warp_queries, tile_keys = lane_keys * gpu::warp_size;

// Past this many operations for a pair, the sweeps' quicker products outweigh their other costs.
constexpr int most_operations = 48;

// More tiles for a block spare it loading queries, but leave fewer blocks to share out.
constexpr int64_t most_tiles_in_turn = 8;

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
  TableWriter::Patch patches[tile_queries];
};

// Fills shared memory for the whole block. A thread is given the position of one of the queries.
__device__ void stage(const Nearest& job, const TableWriter& table, int terms, int32_t query,
                      Shared& shared) {
  const int rank = gpu::Block::rank();
  if (rank < tile_queries) shared.patches[rank] = table.query(query, job.query.norms[query]);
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

template <bool Distance>
__device__ void multiply(const Nearest& job, const Shared& shared, int terms,
                         const int32_t (&keys)[lane_keys], Sums& sums) {
  const auto load = [&](int k, float (&values)[lane_keys]) {
    const Term term = shared.of_keys[min_of(k, terms - 1)];
#pragma unroll
    for (int j = 0; j < lane_keys; ++j) values[j] = __ldg(term.at(keys[j], job.key.length));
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

__device__ int32_t query_position(const Nearest& job, int32_t number) {
  return job.query.position(job.window.query_at(min_of(number, job.window.pixels() - 1)));
}

__device__ void tabulate(const Nearest& job, const TableWriter& table, const Shared& shared,
                         int32_t first_query, int32_t my_key, const int32_t (&keys)[lane_keys],
                         const Sums& sums) {
  TableWriter::Patch patches[lane_keys];
#pragma unroll
  for (int j = 0; j < lane_keys; ++j) {
    const int32_t pixel = my_key + j * gpu::warp_size;
    patches[j] = table.key_at(pixel, job.key.norms[keys[j]], pixel < job.key.map.pixels());
  }
  const int first = gpu::Block::warp() * warp_queries;
  const int queries = job.window.pixels() - first_query - first;
  uint32_t odd = 0;
#pragma unroll
  for (int i = 0; i < warp_queries; ++i) {
    if (i >= queries) break;
    const TableWriter::Patch query = shared.patches[first + i];
    float poison = 0;
#pragma unroll
    for (int j = 0; j < lane_keys; ++j) {
      poison += zero_if_finite(table.write(sums[i * lane_keys + j], query, patches[j]));
    }
    if (poison != 0) odd |= 1 << i;
  }
  for (; odd != 0; odd &= odd - 1) {
    const int i = __ffs(static_cast<int>(odd)) - 1;
#pragma unroll 1
    for (int j = 0; j < lane_keys && my_key + j * gpu::warp_size < job.key.map.pixels(); ++j) {
      table.mend(pick(sums, i * lane_keys + j), query_position(job, first_query + first + i),
                 job.key.position(job.key.map.point(my_key + j * gpu::warp_size)));
    }
  }
}

template <bool Distance>
__global__ void __launch_bounds__(block_threads, 4)
    fill_table(const __grid_constant__ Nearest job, int terms, int32_t block_keys) {
  if (job.is_settled()) return;
  __shared__ Shared shared;
  const TableWriter table(job);
  const uint32_t down = ceil_div(job.window.pixels(), tile_queries);
  const auto first_query = static_cast<int32_t>(blockIdx.x % down * tile_queries);
  stage(job, table, terms, query_position(job, first_query + gpu::Block::rank() % tile_queries),
        shared);

  const auto begin = static_cast<int32_t>(blockIdx.x / down * block_keys);
  const int32_t end = min_of(begin + block_keys, job.key.map.pixels());
  for (int32_t first_key = begin; first_key < end; first_key += tile_keys) {
    const int32_t my_key = first_key + gpu::Warp::rank();
    int32_t keys[lane_keys];
#pragma unroll
    for (int j = 0; j < lane_keys; ++j)
      keys[j] = job.key.position(job.key.map.point(min_of(my_key + j * gpu::warp_size, end - 1)));
    Sums sums = {};
    multiply<Distance>(job, shared, terms, keys, sums);
    tabulate(job, table, shared, first_query, my_key, keys, sums);
  }
}

}  // namespace

bool fill_unfolded(const Cuda& gpu, const Nearest& job) {
  const bool distance = job.scorer.metric == Metric::l2;
  const int64_t terms = job.query.map.channels * job.taps() * job.taps();
  if (!job.fills_table || job.query.cuts || terms == 0 ||
      terms * (distance ? 2 : 1) > most_operations)
    return false;
  const auto kernel = distance ? fill_table<true> : fill_table<false>;
  const int64_t down = ceil_div(job.window.pixels(), tile_queries);
  const int64_t across = ceil_div(job.key.map.pixels(), tile_keys);
  const int64_t waves =
      down * across * gpu.batch / gpu::resident_blocks(gpu, kernel, block_threads, 0);
  const int64_t in_turn = min_of(waves / most_tiles_in_turn + 1, most_tiles_in_turn);
  gpu::launch(gpu, kernel, {down * ceil_div(across, in_turn), block_threads}, job,
              static_cast<int>(terms), static_cast<int32_t>(in_turn * tile_keys));
  return true;
}

}  // namespace hotloop::match

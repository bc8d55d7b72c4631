// The float32 stages of a bank's search on a GPU. filter.cuh explains the method.
//
// Both sum a pair in the same order, each channel block in turn and then the blocks in turn, so
// they agree to the bit. Refining is bound by the latency of its scattered keys, and the sweep by
// the multiply-add units.
#include "match/search/index/filter.cuh"

namespace hotloop::match {
namespace {

static_assert(block_depth == channel_block_width);

// Adds four channels to a pair's similarity.
template <bool Distance>
__device__ void add(float& sum, float4 query, float4 key) {
  const auto one = [&](float a, float b) {
    sum = Distance ? fmaf(b - a, a - b, sum) : fmaf(a, b, sum);
  };
  one(query.x, key.x);
  one(query.y, key.y);
  one(query.z, key.z);
  one(query.w, key.w);
}

// How many runs of four channels a channel block has.
__device__ int quads_in(const Bank& bank, int channel_block) {
  return min_of(bank.pitch - channel_block * block_depth, block_depth) / 4;
}

// A warp of the sweep has eight queries, and each of its lanes four keys. A warp with no query only
// copies, so a few queries take little more than the reading of the keys.
struct SweepTile {
  static constexpr int warps = 8, warp_queries = 8, lane_keys = 4;
  static constexpr int queries = warps * warp_queries, keys = lane_keys * gpu::warp_size;

  // The queries and then the keys. The padding puts neighbouring keys in different banks.
  float4 rows[queries + keys][block_depth / 4 + 1];
};

template <bool Distance>
__global__ void __launch_bounds__(SweepTile::warps* gpu::warp_size, 2)
    sweep_tiles(const __grid_constant__ BankFilter filter) {
  using Tile = SweepTile;
  auto& rows = gpu::dynamic_shared<Tile>()->rows;
  const Bank& bank = filter.job.bank;
  const auto count = static_cast<int32_t>(filter.overflow_counts[filter.round]);
  const int32_t down = ceil_div(count, Tile::queries);
  const int64_t tiles = int64_t{down} * ((filter.end - filter.begin) / Tile::keys);
  const int own_row = gpu::Block::warp() * Tile::warp_queries;

  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int32_t first = static_cast<int32_t>(tile % down) * Tile::queries;
    const int32_t first_slot = filter.begin + static_cast<int32_t>(tile / down) * Tile::keys;
    float totals[Tile::warp_queries][Tile::lane_keys] = {};
    for (int channel_block = 0; channel_block < filter.channel_blocks; ++channel_block) {
      const int quads = quads_in(bank, channel_block), quad = gpu::Block::rank() % 16;
      __syncthreads();  // The last channel block may still be being read.
      for (int row = gpu::Block::rank() / 16; quad < quads && row < Tile::queries + Tile::keys;
           row += 2 * Tile::warps) {
        const float* const from =
            row >= Tile::queries
                ? bank.keys + int64_t{first_slot + row - Tile::queries} * bank.pitch
                : filter.query_at(filter.overflowed[min_of(first + row, count - 1)]);
        gpu::copy_async(&rows[row][quad], from + channel_block * block_depth + 4 * quad);
      }
      gpu::commit_copies();
      gpu::await_copies<0>();
      __syncthreads();
      if (first + own_row >= count) continue;

      float sums[Tile::warp_queries][Tile::lane_keys] = {};
#pragma unroll 2
      for (int c = 0; c < quads; ++c) {
        float4 keys[Tile::lane_keys];
#pragma unroll
        for (int j = 0; j < Tile::lane_keys; ++j)
          keys[j] = rows[Tile::queries + j * gpu::warp_size + gpu::Warp::rank()][c];
#pragma unroll
        for (int i = 0; i < Tile::warp_queries; ++i) {
          const float4 query = rows[own_row + i][c];
#pragma unroll
          for (int j = 0; j < Tile::lane_keys; ++j) add<Distance>(sums[i][j], query, keys[j]);
        }
      }
#pragma unroll
      for (int i = 0; i < Tile::warp_queries * Tile::lane_keys; ++i)
        totals[i / Tile::lane_keys][i % Tile::lane_keys] +=
            sums[i / Tile::lane_keys][i % Tile::lane_keys];
    }

    int32_t ids[Tile::lane_keys];
    const auto slot_of = [&](int j) { return first_slot + j * gpu::warp_size + gpu::Warp::rank(); };
#pragma unroll
    for (int j = 0; j < Tile::lane_keys; ++j)
      ids[j] = isnan(filter.terms[slot_of(j)]) ? -1 : bank.ids[slot_of(j)];
    // Each lane fetches one query's k-th best, so that the warp waits for them all at once.
    const int32_t own = filter.overflowed[min_of(
        first + own_row + gpu::Warp::rank() % Tile::warp_queries, count - 1)];
    const uint64_t own_kth = filter.best[(int64_t{own} + 1) * filter.job.k - 1];
#pragma unroll
    for (int i = 0; i < Tile::warp_queries; ++i) {
      const int32_t query = gpu::shuffle(own, i);
      const uint64_t kth = gpu::shuffle(own_kth, i);
      const float least =
          first + own_row + i < count ? IndexSearch::to_beat(kth) : not_a_number<float>;
#pragma unroll
      for (int j = 0; j < Tile::lane_keys; ++j) {
        if (!(totals[i][j] >= least) || ids[j] < 0 ||
            Nearest::candidate(totals[i][j], ids[j]) <= kth)
          continue;
        const uint32_t place = atomicAdd(&filter.infos[query].swept, 1);
        if (place < filter.list_capacity)
          filter.list_of(query)[place] = {infinity<float>, slot_of(j)};
      }
    }
  }
}

HOTLOOP_INLINE int power_of_two_from(int least) {
  int power = 1;
  while (power < least) power *= 2;
  return power;
}

// A block sorts words in shared memory, greatest first, by Batcher's bitonic network. There must be
// room to pad them to a power of two. It is a barrier at both ends.
__device__ void sort_down(uint64_t* words, int count) {
  const int padded = power_of_two_from(count);
  for (int i = count + gpu::Block::rank(); i < padded; i += gpu::Block::size()) words[i] = 0;
  for (int run = 2; run <= padded; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      __syncthreads();
      for (int pair = gpu::Block::rank(); pair < padded / 2; pair += gpu::Block::size()) {
        const int i = 2 * pair - (pair & (distance - 1));
        const uint64_t a = words[i], b = words[i + distance];
        if ((a < b) == ((i & run) == 0)) words[i] = b, words[i + distance] = a;
      }
    }
  }
  __syncthreads();
}

// The similarity of a query and a key, or of nothing if the slot is -1. A few neighbouring `lanes`
// share a pair, and take a channel block each. The whole warp must call it.
template <bool Distance>
__device__ float similarity(const BankFilter& filter, const float* query, int32_t slot, int lanes) {
  const Bank& bank = filter.job.bank;
  const auto* const a = reinterpret_cast<const float4*>(query);
  const auto* const b =
      reinterpret_cast<const float4*>(bank.keys + int64_t{max_of(slot, 0)} * bank.pitch);
  float total = 0;
  for (int first = 0; first < filter.channel_blocks; first += lanes) {
    const int own = first + (gpu::Warp::rank() & (lanes - 1));
    const int begin = own * block_depth / 4, end = begin + (slot >= 0 ? quads_in(bank, own) : 0);
    float sum = 0;
#pragma unroll 4
    for (int c = begin; c < end; ++c) add<Distance>(sum, __ldg(a + c), __ldg(b + c));
    for (int lane = 0; lane < lanes; ++lane) total += __shfl_sync(~0U, sum, lane, lanes);
  }
  return total;
}

HOTLOOP_INLINE int lanes_for(const BankFilter& filter) {
  return min_of(power_of_two_from(filter.channel_blocks), gpu::warp_size);
}

// `parts` blocks share each list.
template <bool Distance>
__global__ void rescore_lists(const __grid_constant__ BankFilter filter, uint32_t parts) {
  const int64_t query = blockIdx.x % filter.count;
  const uint32_t length = filter.length_of(filter.infos[query]);
  if (length > filter.list_capacity) return;
  const int lanes = lanes_for(filter), each = gpu::Block::size() / lanes;
  for (uint32_t first = blockIdx.x / filter.count * each; first < length; first += parts * each) {
    const uint32_t i = first + gpu::Block::rank() / lanes;
    Listed* const entry = filter.list_of(query) + i;
    int32_t slot = i >= length ? -1 : filter.lists_all() ? static_cast<int32_t>(i) : entry->slot;
    if (filter.lists_all() && slot >= 0 && isnan(filter.terms[slot])) slot = -1;
    const float value = similarity<Distance>(filter, filter.query_at(query), slot, lanes);
    __syncwarp();
    if (i < length && gpu::Block::rank() % lanes == 0)
      *entry =
          slot >= 0 ? Listed{value, filter.job.bank.ids[slot]} : Listed{not_a_number<float>, 0};
  }
}

// A block takes a query. It rescores the list in batches, from the highest upper end down, and
// merges each batch into the best so far. The first batch is little more than k, and usually raises
// the bar above all the rest.
template <bool Distance>
__global__ void refine_lists(const __grid_constant__ BankFilter filter) {
  constexpr int most_batch = most_neighbours;
  __shared__ uint64_t kept[most_neighbours + most_batch];
  auto* const list = gpu::dynamic_shared<uint64_t>();
  const IndexSearch& job = filter.job;
  const int64_t query = blockIdx.x;
  const int rank = gpu::Block::rank(), threads = gpu::Block::size(), k = job.k;
  const QueryInfo info = filter.infos[query];
  const uint32_t listed = filter.length_of(info);
  const bool takes_all = listed > filter.list_capacity;
  const int32_t length = takes_all ? filter.end - filter.begin : static_cast<int32_t>(listed);

  for (int i = rank; i < k; i += threads) kept[i] = filter.best[query * k + i];
  for (int i = rank; !takes_all && i < length; i += threads) {
    const Listed entry = filter.list_of(query)[i];
    list[i] = filter.is_spread ? Nearest::candidate(entry.upper, entry.slot)
                               : ranking(entry.upper, entry.slot);
  }
  sort_down(list, takes_all ? 0 : length);

  const bool is_rescored = filter.is_spread && !takes_all;
  if (is_rescored) {
    for (int i = rank; i < min_of(k, length); i += threads) kept[k + i] = list[i];
    sort_down(kept, k + min_of(k, length));
  }
  const int lanes = lanes_for(filter);
  for (int32_t done = 0, batch = 0; !is_rescored && done < length; done += batch) {
    const int most =
        min_of(min_of(done == 0 ? k + k / 4 + 2 : most_batch, most_batch), length - done);
    const float height = info.height_for(kept[k - 1]);
    batch = takes_all ? most : static_cast<int32_t>(first_where(most, [&](int64_t i) {
      return value_of(list[done + i]) < height;
    }));
    if (batch == 0) break;
    for (int first = 0; first < batch; first += threads / lanes) {
      const int i = first + rank / lanes;
      int32_t slot = -1;
      if (i < batch)
        slot = takes_all ? filter.begin + done + i : static_cast<int32_t>(index_of(list[done + i]));
      if (takes_all && slot >= 0 && isnan(filter.terms[slot])) slot = -1;
      const int32_t id = slot >= 0 ? job.bank.ids[slot] : -1;
      const float value = similarity<Distance>(filter, filter.query_at(query), slot, lanes);
      if (i < batch && rank % lanes == 0) kept[k + i] = id >= 0 ? Nearest::candidate(value, id) : 0;
    }
    sort_down(kept, k + batch);
  }

  if (filter.end == job.bank.slots) {
    for (int i = rank; i < k; i += threads)
      job.write(filter.first_query + query, i, kept[i], info.ratio);
    return;
  }
  for (int i = rank; i < k; i += threads) filter.best[query * k + i] = kept[i];
  if (rank != 0) return;
  filter.bars[query].height = info.height_for(kept[k - 1]);
  filter.infos[query].listed = filter.infos[query].swept = 0;
}

}  // namespace

void sweep(const Cuda& gpu, const BankFilter& filter) {
  gpu::launch(
      gpu, filter.job.bank.metric == Metric::l2 ? sweep_tiles<true> : sweep_tiles<false>,
      {int64_t{2} * gpu.multiprocessors, SweepTile::warps * gpu::warp_size, sizeof(SweepTile)},
      filter);
}

void refine(const Cuda& gpu, const BankFilter& filter, int threads) {
  const int longest = min_of(static_cast<int32_t>(filter.list_capacity), filter.end - filter.begin);
  if (filter.is_spread) {
    const auto parts =
        static_cast<uint32_t>(min_of(ceil_div(longest * lanes_for(filter), gpu::small_block),
                                     ceil_div(8 * gpu.multiprocessors, filter.count)));
    gpu::launch(gpu,
                filter.job.bank.metric == Metric::l2 ? rescore_lists<true> : rescore_lists<false>,
                {int64_t{parts} * filter.count, gpu::small_block}, filter, parts);
  }
  gpu::launch(gpu, filter.job.bank.metric == Metric::l2 ? refine_lists<true> : refine_lists<false>,
              {filter.count, threads, power_of_two_from(longest) * sizeof(uint64_t)}, filter);
}

}  // namespace hotloop::match

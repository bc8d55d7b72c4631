// Refining the lists of a bank's search on a GPU. filter.cuh explains the method.
//
// It is bound by the latency of its scattered keys, or where the lists are long by sorting them.
#include "match/search/index/filter.cuh"

namespace hotloop::match {
namespace {

HOTLOOP_INLINE int power_of_two_from(int least) {
  int power = 1;
  while (power < least) power *= 2;
  return power;
}

// A block sorts the `wanted` greatest words in shared memory to the front, by Batcher's bitonic
// network. Once its runs are that long, each merge first drops the lesser half, as in Shanbhag,
// Pirk and Madden, "Efficient top-k query processing on massively parallel hardware" (2018). There
// must be room to pad the words to a power of two. It is a barrier at both ends.
__device__ void sort_down(uint64_t* words, int count, int wanted) {
  const int padded = power_of_two_from(count), longest = power_of_two_from(wanted);
  const int rank = gpu::Block::rank(), threads = gpu::Block::size();
  for (int i = count + rank; i < padded; i += threads) words[i] = 0;
  __syncthreads();
  for (int run = 2, live = padded, spacing = 1; run <= padded; run *= 2) {
    const auto place = [&](int n) { return (n & -longest) * spacing + (n & (longest - 1)); };
    if (run > longest) {
      live /= 2;
      spacing *= 2;
      __syncthreads();
      for (int n = rank; n < live; n += threads)
        words[place(n)] = max_of(words[place(n)], words[place(n) + run / 2]);
      __syncthreads();
    }
    for (int distance = min_of(run, longest) / 2; distance > 0; distance /= 2) {
      // Over short distances, a warp keeps to the same 64 words.
      distance >= gpu::warp_size ? __syncthreads() : __syncwarp();
      for (int pair = rank; pair < live / 2; pair += threads) {
        const int i = place(2 * pair - (pair & (distance - 1)));
        const uint64_t a = words[i], b = words[i + distance];
        if ((a < b) == ((i & run) == 0)) words[i] = b, words[i + distance] = a;
      }
    }
  }
  __syncthreads();
}

// Drops most of the words that are not among the `wanted` greatest, and returns how many are left.
// The words are dealt into groups, and the wanted-th greatest of the groups' maxima is the bar.
// A short list is left as it is, with no barrier.
__device__ int prune(uint64_t* words, int count, int wanted) {
  __shared__ uint64_t maxima[2 * most_neighbours];
  __shared__ int left;
  const int rank = gpu::Block::rank(), threads = gpu::Block::size();
  const int groups = power_of_two_from(max_of(2 * wanted, gpu::warp_size));
  if (count <= 2 * groups) return count;
  __syncthreads();
  for (int group = rank; group < groups; group += threads) {
    uint64_t most = 0;
    for (int i = group; i < count; i += groups) most = max_of(most, words[i]);
    maxima[group] = most;
  }
  if (rank == 0) left = 0;
  sort_down(maxima, groups, wanted);
  const uint64_t bar = maxima[wanted - 1];
  for (int first = 0; first < count; first += threads) {
    const bool exists = first + rank < count;
    const uint64_t word = exists ? words[first + rank] : 0;
    __syncthreads();
    if (exists && word >= bar) words[atomicAdd(&left, 1)] = word;
  }
  __syncthreads();
  return left;
}

// Makes `kept` the k greatest of two sorted lists. Each word finds its own place, by a search of
// the other list. `kept` must have room for 2 k words. It ends with a barrier.
__device__ void merge(uint64_t* kept, int k, const uint64_t* more, int count) {
  const int rank = gpu::Block::rank(), threads = gpu::Block::size();
  for (int i = rank; i < k + count; i += threads) {
    const bool is_kept = i < k;
    const uint64_t word = is_kept ? kept[i] : more[i - k];
    const auto place = (is_kept ? i : i - k) + first_where(is_kept ? count : k, [&](int64_t other) {
                         return is_kept ? more[other] <= word : kept[other] < word;
                       });
    if (place < k) kept[k + place] = word;
  }
  __syncthreads();
  for (int i = rank; i < k; i += threads) kept[i] = kept[k + i];
  __syncthreads();
}

// Each lane adds up a channel block in order, so its loads would each touch a cache line of their
// own, and L1 takes a cycle for each. Instead, four neighbouring lanes load 64 bytes of each one's
// block together, and then trade. With a letter for a block, and a digit for its float4:
//
//   lane    0  1  2  3          0  1  2  3
//   loads   a0 a1 a2 a3   gets  a0 b0 c0 d0
//           b0 b1 b2 b3         a1 b1 c1 d1   and so on.
constexpr int traders = 4;

__device__ void trade(float4 (&quads)[traders]) {
#pragma unroll
  for (int distance = 1; distance < traders; distance *= 2) {
    const bool is_upper = (gpu::Warp::rank() & distance) != 0;
    const auto across = [=](uint32_t word) { return __shfl_xor_sync(~0U, word, distance); };
#pragma unroll
    for (int low = 0; low < traders; ++low) {
      if ((low & distance) != 0) continue;
      // Choosing between values, and not between references, keeps the array in registers.
      const auto choose = [=](float4 if_upper, float4 if_lower) {
        return is_upper ? if_upper : if_lower;
      };
      const float4 got = gpu::by_words(choose(quads[low], quads[low + distance]), across);
      quads[low] = choose(got, quads[low]);
      quads[low + distance] = choose(quads[low + distance], got);
    }
  }
}

// The similarity of a query and a key, or of nothing if the slot is -1. A few neighbouring `lanes`
// share a pair, and take a channel block each. The whole warp must call it.
template <bool Distance>
__device__ float similarity(const BankFilter& filter, const float* query, int32_t slot, int lanes) {
  const Bank& bank = filter.job.bank;
  float total = 0;
  if (__all_sync(~0U, slot < 0) != 0) return total;
  const int own = gpu::Lanes<traders>::rank(), first_trader = gpu::Warp::rank() - own;
  int32_t slots[traders];
#pragma unroll
  for (int i = 0; i < traders; ++i) slots[i] = __shfl_sync(~0U, slot, i, traders);
  for (int first = 0; first < bank.pitch; first += lanes * block_depth) {
    float sum = 0;
#pragma unroll 1
    for (int c = first; c < min_of(first + block_depth, bank.pitch); c += 4 * traders) {
      float4 a[traders] = {}, b[traders] = {};  // Zeros change no sum.
#pragma unroll
      for (int i = 0; i < traders; ++i) {
        const int channel = c + ((first_trader + i) & (lanes - 1)) * block_depth + 4 * own;
        if (slots[i] < 0 || channel >= bank.pitch) continue;
        a[i] = __ldg(reinterpret_cast<const float4*>(query + channel));
        b[i] = __ldg(
            reinterpret_cast<const float4*>(bank.keys + int64_t{slots[i]} * bank.pitch + channel));
      }
      trade(a);
      trade(b);
#pragma unroll
      for (int i = 0; i < traders; ++i) add_quad<Distance>(sum, a[i], b[i]);
    }
    for (int lane = 0; lane < lanes; ++lane) total += __shfl_sync(~0U, sum, lane, lanes);
  }
  return total;
}

HOTLOOP_INLINE int lanes_for(const BankFilter& filter) {
  return min_of(power_of_two_from(ceil_div(filter.job.bank.width, block_depth)), gpu::warp_size);
}

// `parts` blocks share each list.
template <bool Distance>
__global__ void rescore_lists(const __grid_constant__ BankFilter filter, uint32_t parts) {
  const int64_t query = blockIdx.x % filter.count;
  const uint32_t length = filter.length_of(filter.infos[query]);
  if (filter.is_swept(filter.infos[query])) return;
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
__global__ void __launch_bounds__(most_refining_threads, 2)
    refine_lists(const __grid_constant__ BankFilter filter) {
  constexpr int most_batch = most_neighbours;
  __shared__ uint64_t kept[most_neighbours + most_batch];
  auto* const list = gpu::dynamic_shared<uint64_t>();
  const IndexSearch& job = filter.job;
  const int64_t query = blockIdx.x;
  const int rank = gpu::Block::rank(), threads = gpu::Block::size(), k = job.k;
  const QueryInfo info = filter.infos[query];
  const uint32_t listed = filter.length_of(info);
  const bool takes_all = listed > filter.list_capacity;
  const bool is_rescored = !takes_all && (filter.is_spread || filter.is_swept(info));
  const int32_t length = takes_all ? filter.end - filter.begin : static_cast<int32_t>(listed);

  for (int i = rank; i < k; i += threads) kept[i] = filter.best[query * k + i];
  for (int i = rank; !takes_all && i < length; i += threads) {
    const Listed entry = filter.list_of(query)[i];
    list[i] = is_rescored ? Nearest::candidate(entry.upper, entry.slot)
                          : ranking(entry.upper, entry.slot);
  }
  const int32_t left = takes_all ? 0 : is_rescored ? prune(list, length, k) : length;
  sort_down(list, left, is_rescored ? k : length);

  if (is_rescored) merge(kept, k, list, min_of(k, length));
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
    sort_down(kept, k + batch, k);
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

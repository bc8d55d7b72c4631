// The search of a bank on a CPU, which scores every pair.
//
// A thread takes a block of queries, which stays in its cache, through a part of the bank. Each
// tile of sums is compared with its queries' k-th best so far while it is in L1, and the few that
// pass go into heaps. The bank has several parts only if there are too few blocks for the threads.
//
// The multiply-add units are the bound, or for a few queries the reading of the bank.
#include "match/search/index/index.hpp"

#include "core/atomic.hpp"
#include "core/interrupt.hpp"
#include "match/search/exact/products.hpp"
#include "match/search/one_thread.hpp"

namespace hotloop::match {
namespace {

constexpr int lanes = simd::lanes<float>;

// One channel of a panel is a cache line.
constexpr int panel = 16;

// A tile, whose sums and operands must fit the vector registers: AVX-512 has 32, and the rest 16.
constexpr int tile_queries = 6;
constexpr int tile_vectors = simd::isa == Isa::avx512 ? 4 : 2;
constexpr int tile_keys = tile_vectors * lanes;

// A larger block of queries reads the bank less often, but must stay in L2.
constexpr int64_t block_bytes = int64_t{256} * 1024;
constexpr int64_t least_block = 48, most_block = 192;

// The k greatest rankings so far, with the least at the root. It starts as zeros.
struct Heap {
  uint64_t* at;
  int size;

  void offer(uint64_t ranking) const {
    if (ranking > at[0]) replace_root(ranking);
  }

  uint64_t pop() {
    const uint64_t least = at[0];
    replace_root(at[--size]);
    return least;
  }

  void replace_root(uint64_t ranking) const {
    int hole = 0;
    for (int child = 1; child < size; child = 2 * hole + 1) {
      child += child + 1 < size && at[child + 1] < at[child] ? 1 : 0;
      if (at[child] >= ranking) break;
      at[hole] = at[child];
      hole = child;
    }
    at[hole] = ranking;
  }
};

// One block of queries on its way through the bank.
struct Scan {
  const IndexSearch& job;
  const float* queries;
  int64_t count;
  uint64_t* heaps;  // [count, k]

  void over(int64_t begin, int64_t end) const {
    InterruptPoller poller;
    for (int64_t slot = begin; slot < end; slot += tile_keys) {
      uint64_t open = 0;
      if (job.allowed.data == nullptr && slot + tile_keys <= job.bank.size) {
        open = ~uint64_t{0};
      } else {
        for (int j = 0; j < tile_keys; ++j)
          open |= (job.allows(job.bank.ids[slot + j]) ? uint64_t{1} : 0) << j;
      }
      poller.did(count * job.bank.width);
      for (int64_t i = 0; open != 0 && i < count; i += tile_queries)
        take<tile_queries>(i, slot, open);
    }
  }

  template <int Queries>
  void take(int64_t first, int64_t slot, uint64_t open) const {
    if constexpr (Queries > 1) {
      if (count - first < Queries) return take<Queries - 1>(first, slot, open);
    }
    const int64_t width = job.bank.width;
    const bool distance = job.bank.metric == Metric::l2;
    const float* const start = job.bank.keys + slot / panel * panel * width + slot % panel;
    const auto keys = [start, width](int64_t channel, int vector) {
      return start + (vector * lanes / panel * width + channel) * panel + vector * lanes % panel;
    };
    alignas(64) float tile[Queries][tile_keys];
    multiply<Queries, tile_vectors>(distance, queries + first * width, width, keys, tile[0],
                                    tile_keys);

    const float sign = distance ? -1 : 1;
    for (int i = 0; i < Queries; ++i) {
      const Heap heap{heaps + (first + i) * job.k, job.k};
      const float least = IndexSearch::to_beat(heap.at[0]);
      uint64_t passed = 0;
      for (int j = 0; j < tile_keys; j += lanes)
        passed |= uint64_t{simd::lane_bits(sign * simd::load(tile[i] + j) >= least)} << j;
      for (passed &= open; passed != 0; passed &= passed - 1) {
        const int j = __builtin_ctzll(passed);
        heap.offer(Nearest::candidate(sign * tile[i][j], job.bank.ids[slot + j]));
      }
    }
  }
};

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Build& job, Arena& arena) {
  Bank& bank = *job.bank;
  bank.panel = panel;
  bank.pitch = bank.width;
  bank.keys = arena.take<float>(int64_t{bank.slots} * bank.pitch);
  bank.ids = arena.take<int32_t>(bank.slots);
  bank.peak = arena.take<uint32_t>(1);
  if (arena.sizing()) return;

  const int64_t row_bytes = bank.width * int64_t{sizeof(float)};
  const int64_t grain = round_up(grain_for(row_bytes), panel);
  *bank.peak = 0;
  parallel_for(cpu.threads, bank.metric == Metric::cosine ? 0 : bank.size, grain, [&](Piece piece) {
    uint32_t peak = 0;
    for (int64_t id = piece.begin; id < piece.end; ++id)
      peak = max_of(peak, job.vectors.peak<OneThread>(id));
    atomic_raise(bank.peak, peak);
  });
  const int64_t whole = bank.size / panel * int64_t{panel};
  __builtin_memset(bank.keys + whole * bank.pitch, 0, (bank.slots - whole) * row_bytes);
  parallel_for(cpu.threads, bank.slots, grain, [&](Piece piece) {
    for (int64_t slot = piece.begin; slot < piece.end; ++slot)
      bank.store<OneThread>(job.vectors, slot);
  });
}

template <>
void run(Cpu<simd::isa> cpu, const IndexSearch& job, Arena& arena) {
  const Bank& bank = job.bank;
  const int64_t queries = job.queries.count, row_bytes = bank.width * int64_t{sizeof(float)};
  if (queries == 0) return;
  const int64_t most = min_of(max_of(block_bytes / row_bytes, least_block), most_block);
  int64_t blocks = ceil_div(queries, most);
  if (queries >= least_block * cpu.threads) blocks = round_up(blocks, cpu.threads);
  const int64_t block = min_of(round_up(ceil_div(queries, blocks), tile_queries), queries);
  blocks = ceil_div(queries, block);
  const int64_t part = round_up(
      max_of(ceil_div(bank.size, blocks < cpu.threads ? cpu.threads : 1), grain_for(row_bytes)),
      tile_keys);
  const int64_t parts = max_of(ceil_div<int64_t>(bank.size, part), 1);

  auto* const prepared =
      arena.take<float>(workers_for(cpu.threads, blocks * parts, 1) * block * bank.width);
  auto* const ratios = arena.take<double>(queries);
  auto* const heaps = arena.take<uint64_t>(parts * queries * job.k);
  if (arena.sizing()) return;

  interruptible_for(cpu.threads, blocks * parts, 1, [&](Piece piece) {
    const int64_t first = piece.begin / parts * block, own_part = piece.begin % parts;
    float* const own = prepared + piece.worker * block * bank.width;
    const Scan scan{job, own, min_of(block, queries - first),
                    heaps + (own_part * queries + first) * job.k};
    for (int64_t i = 0; i < scan.count; ++i) {
      const double ratio = bank.prepare<OneThread>(job.queries, first + i, own + i * bank.width);
      if (own_part == 0) ratios[first + i] = ratio;
    }
    __builtin_memset(scan.heaps, 0, scan.count * job.k * sizeof(uint64_t));
    scan.over(own_part * part, min_of((own_part + 1) * part, bank.size));
  });
  parallel_for(cpu.threads, queries, grain_for(parts * job.k * 64), [&](Piece piece) {
    for (int64_t query = piece.begin; query < piece.end; ++query) {
      Heap heap{heaps + query * job.k, job.k};
      for (int64_t other = 1; other < parts; ++other) {
        for (int i = 0; i < job.k; ++i) heap.offer(heap.at[other * queries * job.k + i]);
      }
      for (int place = job.k - 1; place >= 0; --place)
        job.write(query, place, heap.pop(), ratios[query]);
    }
  });
}

}  // namespace hotloop::match

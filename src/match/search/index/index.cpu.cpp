// The search of a bank on a CPU, which multiplies every pair.
//
// A thread takes a block of queries, which stays in its cache, through a part of the bank. Each
// tile of sums is compared with its queries' k-th best so far while it is in L1, and the few that
// pass are kept. The bank has several parts only if there are too few blocks for the threads.
//
// The multiply-add units are the bound, or for a few queries the reading of the bank.
#include "match/search/index/index.hpp"

#include "core/atomic.hpp"
#include "core/interrupt.hpp"
#include "match/search/exact/products.hpp"
#include "match/search/index/screen.hpp"
#include "match/search/one_thread.hpp"
#include "match/search/reservoir.hpp"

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

// One block of queries on its way through the bank.
struct Scan {
  const IndexSearch& job;
  int64_t count;
  float* queries;
  Reservoir* best;
  float* centred;
  Screen* screens;  // Null if there is no screening.

  // A query that passes the screen is multiplied again, alone. So the screen is used only while
  // few do, which rules out the first slots, and banks that are full of ties.
  void over(int64_t begin, int64_t end) const {
    constexpr int spared_for_one = 4;
    InterruptPoller poller;
    int64_t passing = count;
    for (int64_t slot = begin; slot < end; slot += tile_keys) {
      const uint64_t open = open_keys(slot);
      const bool screened = screens != nullptr && spared_for_one * passing < count;
      poller.did(count * job.bank.width);
      passing = 0;
      for (int64_t i = 0; open != 0 && i < count; i += tile_queries)
        passing += take<tile_queries>(i, slot, open, screened);
    }
  }

  uint64_t open_keys(int64_t slot) const {
    if (job.allowed.data == nullptr && slot + tile_keys <= job.bank.size) return ~uint64_t{0};
    uint64_t open = 0;
    for (int j = 0; j < tile_keys; ++j)
      open |= (job.allows(job.bank.ids[slot + j]) ? uint64_t{1} : 0) << j;
    return open;
  }

  // Returns how many of the queries had a key that passed.
  template <int Queries>
  int take(int64_t first, int64_t slot, uint64_t open, bool screened) const {
    if constexpr (Queries > 1) {
      if (count - first < Queries) return take<Queries - 1>(first, slot, open, screened);
    }
    const int64_t width = job.bank.width;
    const bool distance = job.bank.metric == Metric::l2 && !screened;
    const float* const start = job.bank.keys + slot / panel * panel * width + slot % panel;
    const auto keys = [start, width](int64_t channel, int vector) {
      return start + (vector * lanes / panel * width + channel) * panel + vector * lanes % panel;
    };
    alignas(64) float tile[Queries][tile_keys];
    multiply<Queries, tile_vectors>(distance, (screened ? centred : queries) + first * width, width,
                                    keys, tile[0], tile_keys);

    const float sign = distance ? -1 : 1;
    int passing = 0;
    for (int i = 0; i < Queries; ++i) {
      const float least = IndexSearch::to_beat(best[first + i].bar());
      uint64_t passed = 0;
      for (int j = 0; j < tile_keys; j += lanes) {
        const simd::Vec<float> sums = simd::load(tile[i] + j);
        passed |= uint64_t{screened ? screens[first + i].passes(
                                          sums, simd::load(job.bank.terms + slot + j), least)
                                    : simd::lane_bits(sign * sums >= least)}
                  << j;
      }
      passed &= open;
      if (passed == 0) continue;
      ++passing;
      if (screened) take<1>(first + i, slot, passed, false);
      for (; !screened && passed != 0; passed &= passed - 1) {
        const int j = __builtin_ctzll(passed);
        best[first + i].offer(Nearest::candidate(sign * tile[i][j], job.bank.ids[slot + j]));
      }
    }
    return passing;
  }
};

// Finds what Screen needs of a bank whose keys are stored.
void describe_keys(int threads, const Bank& bank) {
  const int sample = min_of(bank.size, centre_sample);
  parallel_for(threads, bank.width, grain_for(sample * int64_t{sizeof(float)}), [&](Piece piece) {
    for (int64_t c = piece.begin; c < piece.end; ++c) {
      double sums[panel] = {}, sum = 0;
      for (int slot = 0; slot < sample; slot += panel) {
        const float* const values = bank.key(slot) + c * panel;
        for (int j = 0; j < panel; ++j) sums[j] += is_finite(values[j]) ? values[j] : 0;
      }
      for (const double part : sums) sum += part;
      bank.centre[c] = static_cast<float>(sum / max_of(sample, 1));
    }
  });
  const int64_t grain = grain_for(bank.width * int64_t{panel * sizeof(float)});
  parallel_for(threads, bank.slots / panel, grain, [&](Piece piece) {
    for (int64_t slot = piece.begin * panel; slot < piece.end * panel; slot += panel) {
      const float* values = bank.key(slot);
      double energies[panel] = {};
      for (int32_t c = 0; c < bank.width; ++c, values += panel) {
        for (int j = 0; j < panel; ++j) {
          const double v = double{values[j]} - bank.centre[c];
          energies[j] += v * v;
        }
      }
      for (int j = 0; j < panel; ++j) bank.terms[slot + j] = Screen::term(bank, energies[j]);
    }
  });
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Build& job, Arena& arena) {
  Bank& bank = *job.bank;
  bank.panel = panel;
  bank.pitch = bank.width;
  bank.keys = arena.take<float>(int64_t{bank.slots} * bank.pitch);
  bank.ids = arena.take<int32_t>(bank.slots);
  bank.peak = arena.take<uint32_t>(1);
  bank.centre = arena.take<float>(Screen::suits(bank) ? bank.width : 0);
  bank.terms = arena.take<float>(Screen::suits(bank) ? bank.slots : 0);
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
  if (Screen::suits(bank)) describe_keys(cpu.threads, bank);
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

  // Fewer queries than a tile's wait for memory in any case, and in a small bank too many pass.
  const bool screening =
      Screen::suits(bank) && queries >= tile_queries && bank.size / job.k >= 1024;
  const int64_t in_hand = workers_for(cpu.threads, blocks * parts, 1) * block;
  auto* const prepared = arena.take<float>(in_hand * bank.width);
  auto* const centred = arena.take<float>(screening ? in_hand * bank.width : 0);
  auto* const screens = arena.take<Screen>(screening ? in_hand : 0);
  auto* const ratios = arena.take<double>(queries);
  auto* const reservoirs = arena.take<Reservoir>(in_hand);
  auto* const rankings = arena.take<uint64_t>(in_hand * 2 * job.k);
  auto* const found = arena.take<uint64_t>(parts > 1 ? queries * parts * job.k : 0);
  if (arena.sizing()) return;

  const auto report = [&](int64_t query, const Reservoir& best) {
    uint64_t sorted[most_neighbours];
    best.write(sorted);
    for (int place = 0; place < job.k; ++place)
      job.write(query, place, sorted[place], ratios[query]);
  };
  interruptible_for(cpu.threads, blocks * parts, 1, [&](Piece piece) {
    const int64_t first = piece.begin / parts * block, own_part = piece.begin % parts;
    const int64_t own = piece.worker * block;
    const Scan scan{.job = job,
                    .count = min_of(block, queries - first),
                    .queries = prepared + own * bank.width,
                    .best = reservoirs + own,
                    .centred = screening ? centred + own * bank.width : nullptr,
                    .screens = screening ? screens + own : nullptr};
    for (int64_t i = 0; i < scan.count; ++i) {
      float* const query = scan.queries + i * bank.width;
      const double ratio = bank.prepare<OneThread>(job.queries, first + i, query);
      if (own_part == 0) ratios[first + i] = ratio;
      scan.best[i] = Reservoir(rankings + (own + i) * 2 * job.k, job.k);
      if (screening) scan.screens[i] = Screen(bank, query, scan.centred + i * bank.width);
    }
    scan.over(own_part * part, min_of((own_part + 1) * part, bank.size));
    for (int64_t i = 0; i < scan.count; ++i) {
      parts == 1 ? report(first + i, scan.best[i])
                 : scan.best[i].write(found + ((first + i) * parts + own_part) * job.k);
    }
  });
  if (parts == 1) return;
  parallel_for(cpu.threads, queries, grain_for(parts * job.k * 64), [&](Piece piece) {
    for (int64_t query = piece.begin; query < piece.end; ++query) {
      uint64_t memory[2 * most_neighbours];
      Reservoir best(memory, job.k);
      for (int64_t i = 0; i < parts * job.k; ++i) best.offer(found[query * parts * job.k + i]);
      report(query, best);
    }
  });
}

}  // namespace hotloop::match

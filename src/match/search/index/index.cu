// Making a bank on a GPU, and the order of a search's work. filter.cuh explains the method.
//
// In the kernels here a warp or a block takes a vector, and memory is the bound.
#include "core/atomic.hpp"
#include "core/cuda/each.cuh"
#include "match/search/exact/rounding.hpp"
#include "match/search/index/filter.cuh"

namespace hotloop::match {
namespace {

using Warp = gpu::Warp;

// The memory for one group's lists. More makes fewer groups, and so fewer launches.
constexpr int64_t list_bytes = int64_t{256} << 20;

// Up to this many queries, a round's launches cost more than its candidates do.
constexpr int64_t few_queries = 256;

// The whole GPU rescores the lists of up to this many. Their first round, in which it scores every
// pair, is to have about so many terms.
constexpr int64_t spread_queries = 32;
constexpr int64_t unfiltered_terms = int64_t{1} << 23;

// Refining a pair takes about as long as sweeping this many. But refining so few results in all
// takes less than one tile of the sweep does.
constexpr int32_t swept_for_one = 32;
constexpr int64_t few_results = 24'000;

// Sweeping the first round is about as quick as listing all of its keys, or quicker, and does not
// suffer from ties. But l2 takes it twice as long, and so is swept only up to this width.
constexpr int32_t widest_swept_first = 640;

// A sweep of up to this many pairs for each multiprocessor takes no longer than the smallest.
constexpr int64_t idle_pairs = 2048;

// Rescoring so many spare copies of a key costs less than a launch to close them.
constexpr int32_t few_copies = 8;

// From this width up a block prepares each query, since one warp's loop would be too long a wait.
// With many queries there are other warps to run meanwhile.
constexpr int32_t wide = 384;
constexpr int32_t many_queries = 2048;

// Few channels, or tight clusters, put keys too close together for float16 to tell apart. Each
// value is then split into a high and a low half, for twice the precision. The three products lie
// end to end along the channels:
//
//   query   low   high  high
//   key     high  low   high     The product of the lows is left to the error factors.
HOTLOOP_INLINE int32_t channel_blocks_of(const Bank& bank) {
  return ceil_div(bank.width * (bank.is_split ? 3 : 1), channel_block_width);
}

float rounding_for(const Cuda& gpu, const Bank& bank) {
  // Tensor cores err in proportion to the sum so far. The products with a low half come first, and
  // are under 2^-9 of the others, so their channel blocks count for that much.
  const int32_t before = bank.is_split ? 2 * bank.width / channel_block_width : 0;
  const int64_t blocks = channel_blocks_of(bank) - before + ceil_div(before, 1 << 9);
  return rounding_bound(config::hopper && gpu.hopper, blocks * channel_block_width) +
         bank.float32_error();
}

// What brings the centred keys, which may reach twice the peak, just inside float16's range.
__device__ float half_scale(const Bank& bank) {
  const float peak = bank.metric == Metric::cosine ? 1 : bits_as<float>(*bank.peak) * bank.scale();
  return scale_for(bits_as<uint32_t>(peak), 13, -126, 100);
}

struct Rounded {
  double energy;  // The sum of squares. It is not finite if a value is not.
  double error_factor;
};

// Writes `value(channel)` to one position of a float16 copy.
template <class Team>
__device__ Rounded round_to_float16(const Bank& bank, float rounding, bool is_key, void* halves,
                                    int64_t positions, int64_t position, auto value) {
  const auto nearest = [](float x) {
    return Float16{static_cast<std::uint16_t>(gpu::pack_float16(x, 0))};
  };
  const bool split = bank.is_split;
  double energy = 0;
  float residue = 0, lows = 0;
  const auto store = [=](int place, Float16 half) {
    static_cast<Float16*>(
        halves)[(place / channel_block_width * positions + position) * channel_block_width +
                place % channel_block_width] = half;
  };
  for_own_channels<Team>(bank.width, value, [&](int channel, float exact) {
    const float finite = is_finite(exact) ? exact : 0;
    const Float16 high = nearest(finite), low = split ? nearest(finite - widen(high)) : Float16{};
    store(channel, split && !is_key ? low : high);
    if (split) {
      store(bank.width + channel, is_key ? low : high);
      store(2 * bank.width + channel, high);
    }
    const float lost = finite - widen(high) - widen(low);
    energy += double{exact} * exact;
    residue += lost * lost;
    lows += widen(low) * widen(low);
  });
  for (int place = bank.width * (split ? 3 : 1) + Team::rank();
       place < channel_blocks_of(bank) * channel_block_width; place += Team::size())
    store(place, {});
  const float squared = lows + squared_error_factor(static_cast<float>(energy), residue, rounding,
                                                    usual_residue * (split ? usual_residue : 1));
  return {Team::reduce(energy, gpu::Sum{}),
          square_root(Team::reduce(squared, gpu::Sum{})) + least_error_factor};
}

__global__ void find_peak(const __grid_constant__ Vectors vectors, uint32_t* peak) {
  if (Warp::number() >= vectors.count) return;
  const uint32_t own = vectors.peak<Warp>(Warp::number());
  if (Warp::rank() == 0 && own > __ldcg(peak)) atomic_raise(peak, own);
}

__global__ void store_keys(const __grid_constant__ Vectors vectors,
                           const __grid_constant__ Bank bank) {
  bank.store<Warp>(vectors, Warp::number());
}

// Here a warp takes a channel.
__global__ void find_centre(const __grid_constant__ Bank bank) {
  if (Warp::number() >= bank.width) return;
  const int count = min_of(bank.size, centre_sample);
  double sum = 0;
  for (int slot = Warp::rank(); slot < count; slot += Warp::size()) {
    const float value = bank.key(slot)[Warp::number()];
    sum += is_finite(value) ? value : 0;
  }
  sum = Warp::reduce(sum, gpu::Sum{});
  if (Warp::rank() == 0) bank.centre[Warp::number()] = static_cast<float>(sum / max_of(count, 1));
}

__global__ void round_keys(const __grid_constant__ Bank bank, float rounding) {
  const int64_t slot = Warp::number();
  const float* const key = bank.key(slot);
  const float scale = half_scale(bank);
  const auto [energy, factor] =
      round_to_float16<Warp>(bank, rounding, true, bank.halves, bank.slots, slot,
                             [&](int c) { return (key[c] - bank.centre[c]) * scale; });
  const double term = bank.metric == Metric::l2 ? (factor * factor - energy) / 2 : factor;
  if (Warp::rank() == 0)
    bank.terms[slot] =
        slot < bank.size && is_finite(energy) ? static_cast<float>(term) : not_a_number<float>;
}

__global__ void close_keys(const __grid_constant__ IndexSearch job, float* terms) {
  const int64_t slot = gpu::thread_number();
  const Bank& bank = job.bank;
  // A key cannot win once k copies of it come first, unless those may not be allowed.
  const bool is_open =
      job.allowed.data != nullptr ? job.allows(bank.ids[slot]) : bank.earlier_copies[slot] < job.k;
  terms[slot] = is_open ? bank.terms[slot] : not_a_number<float>;
}

// Makes both copies of a query, and its first bar. The last tile is padded with closed queries. If
// the whole bank is to be swept, only the float32 copy is needed.
template <class Team>
__global__ void prepare_queries(const __grid_constant__ BankFilter filter) {
  const Bank& bank = filter.job.bank;
  const int64_t query = Team::number();
  const bool exists = query < filter.count, distance = bank.metric == Metric::l2;
  if (gpu::thread_number() < BankFilter::most_rounds)
    filter.overflow_counts[gpu::thread_number()] = 0;
  float* const own = filter.queries + query * bank.pitch;
  for (int c = (exists ? bank.width : 0) + Team::rank(); c < bank.pitch; c += Team::size())
    own[c] = 0;
  QueryInfo info{exists ? bank.prepare<Team>(filter.job.queries, filter.first_query + query, own)
                        : 0};
  for (int place = Team::rank(); place < filter.job.k; place += Team::size())
    filter.best[query * filter.job.k + place] = 0;
  if (filter.halves == nullptr) {
    if (Team::rank() == 0) filter.infos[query] = info;
    return;
  }
  Team::sync();

  const auto centred = [&](int c) { return distance ? own[c] - bank.centre[c] : own[c]; };
  uint32_t peak = 0;
  double along_centre = 0, centre_energy = 0;
  for (int c = Team::rank(); c < bank.width; c += Team::size()) {
    peak = max_of(peak, finite_magnitude(centred(c)));
    along_centre += double{own[c]} * bank.centre[c];
    centre_energy += double{bank.centre[c]} * bank.centre[c];
  }
  along_centre = Team::reduce(along_centre, gpu::Sum{});
  centre_energy = Team::reduce(centre_energy, gpu::Sum{});

  // Each query has its own scale. For l2, the weight makes up the difference from the keys', and
  // must not make a term overflow.
  const double keys_scale = half_scale(bank);
  float scale = scale_for(Team::reduce(peak, gpu::Max{}), 14, -126, 127);
  if (distance) scale = static_cast<float>(min_of(double{scale}, keys_scale * 0x1p24));
  const auto [energy, factor] =
      round_to_float16<Team>(bank, filter.rounding, false, filter.halves, filter.group_size, query,
                             [&](int c) { return centred(c) * scale; });
  const double error = bank.float32_error(), both = scale * keys_scale;
  info.slope = distance ? both * (1 + error) / 2 : both;
  info.intercept =
      distance ? keys_scale / scale * (energy - factor * factor) / 2
               : -both * along_centre - keys_scale * error * square_root(energy * centre_energy);
  if (Team::rank() != 0) return;
  filter.infos[query] = info;
  filter.bars[query] = {static_cast<float>(distance ? scale / keys_scale : factor),
                        exists ? info.height_for(0) : not_a_number<float>};
}

gpu::Grid warps_for(int64_t count) { return gpu::grid_for(count * gpu::warp_size); }

// Whether one sweep of a small bank is quicker than rounds, of which the first would sweep `swept`
// slots. With narrow vectors it never is, since sorting a query's list costs more than making it.
bool is_quicker_swept(const Cuda& gpu, const IndexSearch& job, int64_t swept) {
  constexpr int32_t least_width = 512;
  if (job.bank.width < least_width) return false;
  if (job.queries.count * job.bank.slots <= idle_pairs * gpu.multiprocessors) return swept > 0;
  return job.queries.count * job.k > few_results && job.bank.slots - swept < swept_for_one * job.k;
}

}  // namespace

void run(const Cuda& gpu, const Build& job, Arena& arena) {
  Bank& bank = *job.bank;
  bank.pitch = round_up(bank.width, run_alignment);
  const int64_t values = int64_t{bank.slots} * bank.pitch;
  bank.keys = arena.take<float>(values);
  bank.ids = arena.take<int32_t>(bank.slots);
  bank.peak = arena.take<uint32_t>(1);
  bank.centre = arena.take<float>(bank.pitch);
  bank.earlier_copies = arena.take<std::uint16_t>(bank.slots);
  bank.terms = arena.take<float>(bank.slots);
  if (arena.sizing()) return;

  gpu::clear(gpu, bank.keys, values * sizeof(float));
  gpu::clear(gpu, bank.peak, sizeof *bank.peak);
  if (bank.metric != Metric::cosine)
    gpu::launch(gpu, find_peak, warps_for(bank.size), job.vectors, bank.peak);
  gpu::launch(gpu, store_keys, warps_for(bank.slots), job.vectors, bank);
  gpu::launch(gpu, find_centre, warps_for(bank.width), bank);
  count_copies(gpu, bank);
  bank.is_split = true;
  if (channel_blocks_of(bank) > 1)  // In a single block, splitting costs nothing.
    bank.is_split = has_tight_clusters(gpu, bank, rounding_for(gpu, bank));
  *job.halves = Buffer(Device::cuda(gpu.device), sizeof(Float16) * channel_block_width *
                                                     channel_blocks_of(bank) * bank.slots);
  bank.halves = job.halves->data();
  gpu::launch(gpu, round_keys, warps_for(bank.slots), bank, rounding_for(gpu, bank));
  gpu::wait(gpu);  // Any stream may search it.
}

void run(const Cuda& gpu, const IndexSearch& job, Arena& arena) {
  const Bank& bank = job.bank;
  const bool few = job.queries.count <= few_queries;
  BankFilter filter{job, channel_blocks_of(bank), rounding_for(gpu, bank)};
  filter.is_spread = job.queries.count <= spread_queries;
  // A round is to fill at most half of a list, which leaves the rest for near ties.
  const int32_t longest_list = job.k > (filter.is_spread ? 16 : 64) ? 4096 : 2048;
  const int32_t growth = min_of(longest_list / (2 * job.k + 32), few ? 32 : 8);
  filter.list_capacity = min_of(longest_list, bank.slots);
  const bool may_be_dense = job.queries.count * job.k > few_results;
  const bool sweeps_first =
      !filter.is_spread && (bank.metric != Metric::l2 || bank.width <= widest_swept_first);
  const int64_t idle_slots = idle_pairs * gpu.multiprocessors / max_of(job.queries.count, 1);
  const int64_t few_sample = max_of(sweeps_first ? idle_slots / 2 : 0, 2 * slot_group);
  const int64_t sample = filter.is_spread
                             ? unfiltered_terms / max_of(job.queries.count * bank.width, 1)
                             : max_of(few ? few_sample : 0, may_be_dense ? 6 * job.k : 0);
  // Working back from the end leaves no short last round.
  int64_t first_end = bank.slots;
  while (first_end > min_of(max_of(2 * sample, slot_group), filter.list_capacity))
    first_end = ceil_div(first_end, growth);
  first_end = min_of(round_up(max_of(first_end, 2 * job.k), slot_group), filter.list_capacity);
  const bool sweeps_all = !filter.is_spread && bank.slots <= longest_list &&
                          ((sweeps_first && first_end == bank.slots) ||
                           is_quicker_swept(gpu, job, sweeps_first ? first_end : 0));
  if (sweeps_all) first_end = bank.slots;
  const int64_t most = list_bytes / int64_t{sizeof(Listed)} / filter.list_capacity;
  const int64_t groups = max_of(ceil_div(job.queries.count, most), 1);
  const int64_t group = round_up(ceil_div(job.queries.count, groups), tile_side);
  filter.group_size = static_cast<int32_t>(group);

  const bool closes = job.allowed.data != nullptr ||
                      bank.most_copies >= min_of(job.k + few_copies, most_neighbours);
  auto* const terms = arena.take<float>(closes ? bank.slots : 0);
  filter.terms = closes ? terms : bank.terms;
  filter.queries = arena.take<float>(group * bank.pitch);
  if (!sweeps_all) filter.halves = arena.take<uint4>(group * filter.channel_blocks * 8);
  filter.bars = arena.take<Bar>(group);
  filter.infos = arena.take<QueryInfo>(group);
  filter.best = arena.take<uint64_t>(group * job.k);
  filter.lists = arena.take<Listed>(min_of(group, job.queries.count) * filter.list_capacity);
  filter.overflowed = arena.take<int32_t>(group);
  filter.overflow_counts = arena.take<uint32_t>(BankFilter::most_rounds);
  if (arena.sizing()) return;

  if (closes) gpu::launch(gpu, close_keys, gpu::grid_for(bank.slots, slot_group), job, terms);
  for (; filter.first_query < job.queries.count; filter.first_query += group) {
    filter.count = static_cast<int32_t>(min_of(group, job.queries.count - filter.first_query));
    const int64_t padded = round_up(filter.count, tile_side);
    if (bank.width >= wide && filter.count < many_queries) {
      gpu::launch(gpu, prepare_queries<gpu::Block>, {padded, gpu::usual_block}, filter);
    } else {
      gpu::launch(gpu, prepare_queries<Warp>, warps_for(padded), filter);
    }
    for (filter.round = filter.end = 0; filter.end < bank.slots; ++filter.round) {
      filter.begin = filter.end;
      filter.end = static_cast<int32_t>(
          filter.round == 0 ? first_end : min_of(int64_t{filter.end} * growth, bank.slots));
      const int32_t slots = filter.end - filter.begin;
      // The prefilter lists about `usual` keys, of which the bar spares all but k from rescoring.
      const int32_t usual = filter.round == 0 ? slots : ceil_div(slots, filter.begin) * job.k;
      const int32_t most_listed = filter.is_spread ? slots : 2 * usual + slots / swept_for_one + 32;
      filter.most_listed = min_of(most_listed, filter.list_capacity);
      filter.is_dense = sweeps_all || (may_be_dense && slots < swept_for_one * job.k) ||
                        (filter.round == 0 && sweeps_first);
      if (!filter.lists_all() && !filter.is_dense) prefilter(gpu, filter);
      if (filter.is_dense || slots > static_cast<int32_t>(filter.most_listed)) sweep(gpu, filter);
      refine(gpu, filter, few ? most_refining_threads : gpu::small_block);
    }
  }
}

}  // namespace hotloop::match

template void hotloop::each(const Cuda&, int64_t, const match::Unshuffle&);

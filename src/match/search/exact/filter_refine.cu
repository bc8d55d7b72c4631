// The filter's plan, and its rounds. filter_refine.cuh explains the method.
//
//   settle_blanks   settles the queries of zeros
//   list_strips     lists the strips that open patches need       |  twice: the second time
//   prefilter       lists each query's candidates                 |  for the queries whose
//   settle          rescores them from float32                    |  lists overflowed
//
// Only the prefilter looks at every pair. The kernels here take one pass each, bound by memory.
#include "match/search/exact/filter_refine.cuh"

#include "core/config.hpp"
#include "match/search/exact/rounding.hpp"
#include "match/search/scoring_lanes.cuh"

namespace hotloop::match {
namespace {

// With fewer channels, most of a channel block would be padding, and near ties are common.
constexpr int64_t least_channels = 16;
// With more products to a sum, the bound on the tensor cores' rounding lets too many keys through.
constexpr int64_t most_depth = int64_t{1} << 18;
// A list holds this many at most, or down to half as many where single pixels are quicker swept.
constexpr int64_t most_candidates = 256;
// Every query is rescored at least once. That costs more than sweeping it over a key of single
// pixels with this few values, and with this many queries the difference outweighs the launches.
constexpr int64_t few_key_values = 1 << 14, many_queries = 1024;
// A warp for each of so few queries leaves a GPU waiting on loads, so if their patches have this
// many values, each is rescored by a block.
constexpr int64_t few_queries = 4096, deep_patch = 4096;

// Whether a query patch is all zeros. An energy of 0 does not prove it, since squares can
// underflow. The whole warp must call it.
__device__ bool is_blank(const FilterRefine& filter, Point q) {
  const BlockedMap& query = filter.query.exact;
  bool blank = true;
  for_each_tap(filter, [&](Point tap) {
    const Point p{q.x - filter.radius + tap.x, q.y - filter.radius + tap.y};
    ScoringLanes<gpu::warp_size>::each(
        query.map.holds(p) ? query.at(0, query.map.pixel(p)) : nullptr, nullptr, query.pixel_stride,
        [&](float x, float) { blank &= x == 0; });
  });
  return __all_sync(~0U, blank) != 0;
}

// Settles a query: stores its result at the sweeps' scale, and closes it to the later stages. One
// thread calls it.
__device__ void record_match(const FilterRefine& filter, const Nearest& job, int32_t pixel,
                             int32_t key, double similarity) {
  const auto scaled = static_cast<float>(similarity * magnitude(job.similarity_scale()));
  job.best[pixel] = Nearest::candidate(scaled, job.key.position(job.key.map.point(key)));
  filter.query.is_open(job.query.map.point(pixel)) = 0;
  filter.lower_bound_of(pixel) = infinity<float>;
}

// A query of zeros scores 0 against every key, so the first key that is open to it wins. A thread
// tests one query's energy, and its warp then checks and settles each suspect in turn.
__global__ void settle_blanks(const __grid_constant__ FilterRefine filter,
                              const __grid_constant__ Nearest job) {
  using Team = ScoringLanes<gpu::warp_size>;
  const auto mine = static_cast<int32_t>(gpu::thread_number());
  const HalfMap& query = filter.query;
  bool seems = mine < job.query.map.pixels() && query.is_open(job.query.map.point(mine)) != 0;
  if (seems) {
    const HalfMap::Pixel* const pixels = query.pixels + query.position(job.query.map.point(mine));
    for_each_tap(filter,
                 [&](Point tap) { seems &= pixels[tap.y * query.pitch + tap.x].energy == 0; });
  }
  const auto first_key = [&](int32_t from, auto wanted) {
    for (; from < job.key.map.pixels(); from += gpu::warp_size) {
      const int32_t key = from + Team::rank();
      const uint32_t found =
          __ballot_sync(~0U, key < job.key.map.pixels() && wanted(job.key.map.point(key)));
      if (found != 0) return from + __ffs(static_cast<int>(found)) - 1;
    }
    return job.key.map.pixels();
  };
  uint32_t left = __ballot_sync(~0U, seems);
  const int32_t unmasked =
      left != 0 ? first_key(0, [&](Point k) { return job.scorer.key_mask(k); }) : 0;
  for (; left != 0; left &= left - 1) {
    const int32_t pixel = __shfl_sync(~0U, mine, __ffs(static_cast<int>(left)) - 1);
    const Point q = job.query.map.point(pixel);
    const int32_t first = first_key(unmasked, [&](Point k) { return job.scorer.is_open(q, k); });
    if (first == job.key.map.pixels() || !is_blank(filter, q)) continue;
    // If that key's score is not finite, the query stays open and the prefilter deals with it.
    if (job.scorer.similarity<Team>(q, job.key.map.point(first)) == 0 && Team::rank() == 0)
      record_match(filter, job, pixel, first, 0);
  }
}

// Builds the strip lists, by a running sum over the strips in column order. Block 0 takes the
// query, and block 1 the key. A strip is needed if an open patch starts in it, or up to `lead` rows
// above it.
__global__ void list_strips(const __grid_constant__ FilterRefine filter) {
  const HalfMap& map = blockIdx.x == 0 ? filter.query : filter.key;
  const int32_t height = map.exact.map.height;
  const auto is_busy = [&](int32_t column, int32_t y) {
    return column >= 0 && y >= 0 && y < height &&
           reinterpret_cast<const uint64_t&>(map.is_open({column * strip_width, y})) != 0;
  };
  const Extent strips{map.columns, height + filter.lead};
  int32_t length = 0;
  for (int32_t done = 0; done < strips.pixels(); done += gpu::Block::size()) {
    const auto [row, column] = strips.point(done + gpu::Block::rank());
    bool wanted = false;
    for (int above = 0; column < map.columns && above <= filter.lead; ++above)
      wanted |= is_busy(column, row - above);
    // Row 0 is the border of zeros above a column. If the previous column's strips ended with the
    // border below it, that row of zeros serves for both.
    if (wanted && filter.lead > 0 && row == 0 && is_busy(column - 1, height - 1)) wanted = false;
    const auto places = gpu::Block::running_sum<int32_t>(wanted ? 1 : 0);
    if (wanted) map.strip_list[length + places.before] = map.position({column * strip_width, row});
    length += places.all;
  }
  if (gpu::Block::rank() == 0) *map.strip_count = length;
}

// The refining stage. A team takes a query, rescores those keys on its list that reach the final
// lower bound, and records the best. If the list overflowed, it empties it and leaves the query
// open: for the second round or, if this is the `last`, for the sweeps. Where the lists are long,
// a whole block's teams `share` one.
template <class Team>
__global__ void __launch_bounds__(gpu::usual_block)
    settle(const __grid_constant__ FilterRefine filter, const __grid_constant__ Nearest job,
           bool last, bool share) {
  const int64_t pixel = share ? gpu::Block::number() : Team::number();
  if (pixel >= job.query.map.pixels()) return;
  const Point q = job.query.map.point(pixel);
  if (filter.query.is_open(q) == 0) return;
  const float lower_bound = filter.lower_bound_of(pixel);
  const uint32_t length = filter.list_lengths[pixel];
  if (length > filter.list_capacity) {
    Team::sync();
    if (Team::rank() == 0 && !last) filter.list_lengths[pixel] = 0;
    if (Team::rank() == 0 && last) *filter.unsettled = 1;
    return;
  }

  double best = -infinity<double>;
  int32_t winner = 0;
  const int step = share ? gpu::Block::size() : gpu::warp_size;
  for (uint32_t done = 0; done < length; done += step) {
    // The warps of one team all go through the same entries.
    const uint32_t place = done + (share ? gpu::Block::rank() : gpu::Warp::rank());
    const Candidate mine = place < length ? filter.lists[pixel * filter.list_capacity + place]
                                          : Candidate{-infinity<float>, 0};
    const bool may_win =
        mine.upper >= lower_bound && !filter.earlier.bars(q, job.key.map.point(mine.pixel));
    for (uint32_t left = __ballot_sync(~0U, may_win); left != 0; left &= left - 1) {
      const int32_t key = __shfl_sync(~0U, mine.pixel, __ffs(static_cast<int>(left)) - 1);
      const double similarity = job.scorer.similarity<Team>(q, job.key.map.point(key));
      if (similarity < best || (similarity == best && key > winner)) continue;
      best = similarity;
      winner = key;
    }
  }
  Team::sync();
  if (share) {
    const double own = best;
    best = gpu::Block::reduce(own, gpu::Max{});
    winner = -gpu::Block::reduce(own == best ? -winner : -largest<int32_t>, gpu::Max{});
  }
  if ((share ? gpu::Block::rank() : Team::rank()) == 0)
    record_match(filter, job, static_cast<int32_t>(pixel), winner, best);
}

// How many keys of a query can be rescored in the time that the sweeps would spend on it.
int64_t worth_rescoring(const FilterRefine& filter) {
  // Rescoring a pair costs what this many more values would, and each value this many of a sweep's
  // operations.
  constexpr int64_t overhead = 600, operations_for_one = 14;
  const Map& key = filter.key.exact.map;
  const int64_t sweeping =
      key.channels * (filter.lead > 0 ? 1 : filter.taps) * (filter.metric == Metric::l2 ? 2 : 1);
  return key.pixels() * sweeping /
         ((key.channels * filter.taps * filter.taps + overhead) * operations_for_one);
}

// The filter for the second round. Its lists may be longer, since they can borrow the packed key,
// which only the sweeps fill.
FilterRefine with_long_lists(FilterRefine filter, const Nearest& job) {
  constexpr int64_t longest = 2048;  // More would keep the GPU waiting for one block.
  const int64_t channels = job.key.map.channels, queries = job.query.map.pixels();
  const int64_t worth = min_of(worth_rescoring(filter), longest);
  const int64_t room =
      channels * job.key.stored * int64_t{sizeof(float)} / (queries * int64_t{sizeof(Candidate)});
  if (min_of(worth, room) <= filter.list_capacity) return filter;
  filter.list_capacity = static_cast<uint32_t>(min_of(worth, room));
  filter.lists = {reinterpret_cast<Candidate*>(job.key.values.first), job.key.values.stride / 2};
  return filter;
}

int64_t positions_of(const Map& map, int radius) {
  return (map.height + 2 * int64_t{radius} + 1) *
         (round_up<int64_t>(map.width, strip_width) + 2 * int64_t{radius});
}

void take_memory(HalfMap& map, const FilterRefine& filter, Arena& arena) {
  const Map& source = map.exact.map;
  map.columns = ceil_div(source.width, strip_width);
  map.pitch = map.columns * strip_width + 2 * filter.radius;
  map.positions = static_cast<int32_t>(positions_of(source, filter.radius));
  map.exact.take_memory(arena);
  map.values = take_each<uint4>(arena, int64_t{filter.channel_blocks} * map.positions * 8);
  map.pixels = take_each<HalfMap::Pixel>(arena, map.positions);
  map.patches = take_each<PatchInfo>(arena, map.positions);
  map.open = take_each<uint8_t>(arena, int64_t{source.height} * map.columns * strip_width);
  map.strip_list = take_each<int32_t>(arena, int64_t{map.columns} * (source.height + filter.lead));
  map.strip_count = take_each<int32_t>(arena, 1);
}

Mask open_positions(const HalfMap& map) {
  Mask mask;
  static_cast<Extent&>(mask.values) = map.exact.map;
  mask.values.data = map.open.first;
  mask.values.batch_stride = map.open.stride;
  mask.values.dtype = DType::boolean;
  mask.values.row_stride = int64_t{map.columns} * strip_width;
  mask.values.column_stride = 1;
  return mask;
}

}  // namespace

std::optional<FilterRefine> FilterRefine::plan(const Cuda& gpu, const Nearest& job, Arena& arena) {
  const PatchScorer& scorer = job.scorer;
  const int64_t channels = job.query.map.channels;
  const bool shares_rows = scorer.radius == 1 && scorer.step == 1;
  const int64_t depth =
      round_up(channels, channel_block_width) * job.taps() * (shares_rows ? 1 : job.taps());
  if (job.fills_table || channels < least_channels || depth > most_depth ||
      (job.query.cuts && !shares_rows))
    return {};
  if (job.taps() == 1 && job.key.map.pixels() * channels <= few_key_values &&
      job.query.map.pixels() >= many_queries)
    return {};
  for (const Map& map : {job.query.map, job.key.map}) {
    // A side cannot describe a patch that is cut at both ends of one axis.
    if (min_of(map.height, map.width) < (job.query.cuts ? 2 : 1)) return {};
    if (positions_of(map, scorer.radius) >= int64_t{1} << pixel_bits) return {};
  }

  FilterRefine filter{
      .query = {scorer.query, scorer.query_mask, job.query.peak},
      .key = {scorer.key, scorer.key_mask, job.key.peak},
      .metric = scorer.metric,
      .border = scorer.border,
      .radius = scorer.radius,
      .step = scorer.step,
      .taps = job.taps(),
      .lead = shares_rows ? 2 : 0,
      .channel_blocks = static_cast<int32_t>(ceil_div(channels, channel_block_width)),
      .earlier = job.earlier};
  filter.rounding = rounding_bound(config::hopper && gpu.hopper, depth);
  take_memory(filter.query, filter, arena);
  take_memory(filter.key, filter, arena);
  const int64_t queries = job.query.map.pixels();
  filter.list_capacity = min_of(round_up(channels, channel_block_width) * 3 / 4, most_candidates);
  if (job.taps() == 1)
    filter.list_capacity =
        min_of<int64_t>(filter.list_capacity, max_of(worth_rescoring(filter), most_candidates / 2));
  filter.lists = take_each<Candidate>(arena, queries * filter.list_capacity);

  filter.table_size = 2;
  while (filter.table_size < 2 * int64_t{job.key.map.pixels()}) filter.table_size *= 2;
  const int64_t words = filter.table_size + ceil_div(queries + 1, 2);
  filter.first_copies = take_each<uint64_t>(arena, words);
  filter.list_lengths = filter.first_copies.part<uint32_t>(filter.table_size);
  filter.unsettled = filter.list_lengths.part<uint32_t>(queries);
  return filter;
}

void FilterRefine::run(const Cuda& gpu, Nearest& job) const {
  job.scorer.query = query.exact;
  job.scorer.key = key.exact;
  prepare(gpu);
  if (earlier.count == 0 && metric != Metric::l2)
    gpu::launch(gpu, settle_blanks, gpu::grid_for(job.query.map.pixels(), pixel_block), *this, job);

  const int64_t queries = job.query.map.pixels();
  const bool is_deep =
      queries <= few_queries && query.exact.pixel_stride * taps * taps >= deep_patch;
  for (const bool last : {false, true}) {
    // The key's strip list does not change, so the second round rebuilds only the query's.
    gpu::launch(gpu, list_strips, {last ? 1 : 2, gpu::largest_block}, *this);
    // Timing decides which round settles a query, so both must score a pair with the same kind of
    // team, and only warps can share a long list.
    const FilterRefine round = last && !is_deep ? with_long_lists(*this, job) : *this;
    prefilter(gpu, round);
    const bool share = round.list_capacity > list_capacity;
    const gpu::Grid grid = share || is_deep
                               ? gpu::Grid{queries, gpu::usual_block}
                               : gpu::grid_for(queries * gpu::warp_size, gpu::small_block);
    gpu::launch(gpu, is_deep ? settle<Scoring<gpu::Block>> : settle<Scoring<gpu::Warp>>, grid,
                round, job, last, share);
  }
  job.query.mask = open_positions(query);
  job.key.mask = open_positions(key);
  job.unsettled = unsettled;
}

}  // namespace hotloop::match

#include "match/search/exact/nearest.hpp"

#include "hotloop/match.hpp"
#include "match/fields/fields.hpp"
#include "match/map_call.hpp"
#include "match/search/exact/selection.hpp"

namespace hotloop::match {
namespace {

constexpr const char* operation = "match.nearest";

Nearest check(MapCall& call, const View& query, const View& key, const Comparison& comparison) {
  const PatchScorer scorer = make_scorer(call, query, key, comparison);
  const auto check_size = [&](const char* name, const Map& map, const View& view) {
    if (!Packed::can_hold(map, scorer.radius))
      call.fail(name, " may have 2^30 positions, padding included, got shape ", view.shape);
  };
  check_size("query", scorer.query.map, query);
  check_size("key", scorer.key.map, key);
  return Nearest(scorer);
}

// The job of k_nearest. The channels of the first search's `score` are the k.
struct Ranking {
  Nearest first;
  bool mutual;
};

// For more places than this, one pass that fills a table is quicker than a search for each. A GPU's
// search has the tensor cores, which the table cannot use. On a CPU, a second search is cheaper
// than the table only if the products are few.
template <class Backend>
int most_searches(const Nearest& job) {
  constexpr int64_t many_channels = 64;
  return std::is_same_v<Backend, Cuda> ? 4 : job.query.map.channels < many_channels ? 2 : 1;
}

// The searches run one after another, and so share their workspace.
template <class Backend>
void run(const Backend& backend, const Ranking& job, Arena& arena) {
  const Extent keys = job.first.key.map;
  const auto back_field = take_each<int32_t>(arena, job.mutual ? int64_t{2} * keys.pixels() : 0);
  const auto back_score = take_each<float>(arena, job.mutual ? keys.pixels() : 0);
  const Arena start = arena;
  const auto search = [&](const Nearest& one) {
    Arena own = start;
    run(backend, one, own);
    if (own.bytes() > arena.bytes()) arena = own;
  };

  Nearest next = job.first;
  next.fills_table = next.ranks = next.score.channels > most_searches<Backend>(next);
  do {
    search(next);
  } while (!next.ranks && !arena.sizing() && ++next.earlier.count < next.score.channels);
  if (!job.mutual) return;

  PatchScorer turned = job.first.scorer;
  std::swap(turned.query, turned.key);
  std::swap(turned.query_mask, turned.key_mask);
  Nearest back(turned);
  back.field = planes_in(back_field, keys, 2);
  back.score = planes_in(back_score, keys, 1);
  search(back);
  if (arena.sizing()) return;
  take(backend, KeepMutual{job.first.field,
                           job.first.score,
                           job.first.earlier.stride,
                           {back.field.read_only(), job.first.query.map}});
}

Ranking check(MapCall& call, const View& query, const View& key, const Matches& out,
              const RankingOptions& options, const Comparison& comparison) {
  Nearest first = check(call, query, key, comparison);
  const Item fields = call.item_of(call.writes("the result's field", out.field), 4,
                                   "[k, height, width, 2], after any batch");
  const Item scores =
      call.item_of(call.writes("score", out.score), 3, "[k, height, width], after any batch");
  const int64_t k = fields.view.shape[0];
  if (k < 1 || k > most_neighbours) call.fail("k must be from 1 to ", most_neighbours, ", got ", k);
  if (options.exclude_radius < 0)
    call.fail("exclude_radius must not be negative, got ", options.exclude_radius);
  fields.dtype({DType::int32}).shape({k, first.query.map.height, first.query.map.width, 2});
  scores.dtype({DType::float32}).shape(fields.view.shape.first(3));
  first.field = fields.planes<void>(3, 1, 2);
  first.score = scores.planes<void>();
  first.earlier = {first.field.read_only(), fields.view.strides[0], 0, options.exclude_radius};
  return {first, options.mutual};
}

}  // namespace

Packed::Packed(const Map& map, const Mask& mask, const PatchScorer& scorer)
    : map(map),
      mask(mask),
      radius(scorer.radius),
      step(scorer.step),
      cuts(scorer.border != Border::zero && scorer.radius > 0),
      // For l2 a huge map is scaled down only so far. A distance that overflows merely loses, as it
      // should, whereas making room for one no-data value of 3e38 could make every other distance
      // underflow to zero.
      least_scaling(scorer.metric == Metric::l2 ? -32 : -126),
      // Cosine's epsilon is scaled along with the maps, and must still fit a float. In a map so
      // faint that it needs more scaling than this, the epsilon outweighs the norms anyway.
      most_scaling(scorer.metric == Metric::cosine ? 64 : 127) {}

bool Packed::can_hold(const Extent& map, int radius) {
  return map.height + radius + 1 <= most_positions / (map.width + radius + run_alignment);
}

void Packed::lay_out(Arena& arena, int alignment, int longest_run, int panel_width) {
  descent = pitch = round_up(max_of(map.width + radius, 1), alignment);
  cycle_rows = max_of(map.height + radius, 1);
  length = cycle_rows * pitch;
  stored = round_up(length + longest_run, max_of(panel_width, group));
  panel = panel_width > 0 ? panel_width : stored;
  values = take_each<float>(arena, map.channels * stored);
  inside = take_each<uint32_t>(arena, stored);
  energy = take_each<double>(arena, length);
  norms = take_each<float>(arena, stored);
  busy = take_each<uint8_t>(arena, stored / group);
}

void Packed::close_gaps(int alignment) {
  pitch = max_of(map.width, 1);
  descent = 0;
  length = round_up(max_of(map.pixels(), 1), alignment);
}

Nearest::Nearest(const PatchScorer& scorer)
    : scorer(scorer),
      query(scorer.query.map, scorer.query_mask, scorer),
      key(scorer.key.map, scorer.key_mask, scorer),
      window{scorer.query.map} {}

void Nearest::take_results(Arena& arena) {
  const int64_t queries = query.map.pixels();
  best = take_each<uint64_t>(arena, queries + 1);
  query.peak = key.peak = best.part<uint32_t>(queries);
  if (scorer.metric != Metric::l2)
    key.peak = query.peak.part<uint32_t>(1);  // A difference needs one scale.
}

void Nearest::reflow_window() {
  if (window.pixels() == 0) return;
  reflow.first = query.position(window.first);
  reflow.end = query.position(window.query_at(window.pixels() - 1)) + 1;
  const int32_t runs = ceil_div(reflow.end - reflow.first, query_run);
  const int32_t runs_in_row = ceil_div(runs, window.height);
  reflow.width = runs_in_row * query_run;
  reflow.height = ceil_div(runs, runs_in_row);
}

void Nearest::choose_bands(int at_once, int lead) {
  const int32_t height = course().height;
  // More bands fill the machine more evenly, but each spends `lead` rows on starting up. Masks make
  // some sweeps much cheaper than others, so bands are then kept short to balance the load.
  constexpr int32_t most_bands = 64;
  const bool masked = query.mask.values.data != nullptr || key.mask.values.data != nullptr;
  const int32_t most_rows = min_of(height, masked ? 16 * (lead + 1) : largest<int32_t>);
  int64_t least_steps = largest<int64_t>;
  for (int32_t bands = 1; bands <= most_bands; ++bands) {
    const int32_t rows = max_of(min_of(ceil_div(height, bands), most_rows), 1);
    const int64_t waves = ceil_div(query_runs() * key_runs() * ceil_div(height, rows), at_once);
    if (const int64_t steps = waves * (rows + lead); steps < least_steps) {
      least_steps = steps;
      band_rows = rows;
    }
  }
}

Selection::Selection(Nearest& job, Arena& arena, int64_t table_bytes, int least_shift)
    : shift_(least_shift) {
  if (!job.ranks) return;
  const int32_t keys = job.key.map.pixels();
  while (int64_t{1} << 2 * shift_ < keys) ++shift_;
  chunks_ = ceil_div(keys, 1 << shift_);
  // A narrower window would leave most of a tile empty.
  constexpr int64_t least_width = 14 * run_alignment;
  const int64_t fitting = table_bytes / int64_t{sizeof(float)} / arena.batch / max_of(keys, 1);
  Window& window = job.window;
  window.width = min_of<int64_t>(window.width, max_of(fitting / least_width, 1) * least_width);
  window.height = min_of<int64_t>(window.height, max_of(fitting / max_of(window.width, 1), 1));
  const auto memory = take_each<float>(arena, int64_t{window.pixels()} * keys);
  job.table = planes_in(memory, {window.pixels(), keys}, 1);
  notes_ = take_each<uint32_t>(arena, int64_t{window.pixels()} * chunks_);
}

void nearest(const View& query, const View& key, const Matches& out, const Comparison& comparison,
             const Context& context) {
  run_batch(operation, context, [&](MapCall& call) {
    Nearest job = check(call, query, key, comparison);
    job.field = write_field(call, "the result's field", out.field, job.query.map);
    job.score = write_scores(call, "score", out.score, job.query.map);
    return job;
  });
}

std::size_t nearest_workspace(const View& query, const View& key, const Comparison& comparison) {
  return batch_workspace(operation,
                         [&](MapCall& call) { return check(call, query, key, comparison); });
}

void k_nearest(const View& query, const View& key, const Matches& out,
               const RankingOptions& options, const Comparison& comparison,
               const Context& context) {
  run_batch(operation, context,
            [&](MapCall& call) { return check(call, query, key, out, options, comparison); });
}

std::size_t k_nearest_workspace(const View& query, const View& key, const Matches& out,
                                const RankingOptions& options, const Comparison& comparison) {
  return batch_workspace(
      operation, [&](MapCall& call) { return check(call, query, key, out, options, comparison); });
}

}  // namespace hotloop::match

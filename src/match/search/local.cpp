#include "match/search/local.hpp"

#include "match/map_call.hpp"
#include "match/search/exact/nearest.hpp"

namespace hotloop::match {
namespace {

constexpr const char* scores_operation = "match.scores";
constexpr FaultSite window_site = field_site("match.search_window");
constexpr FaultSite random_site = field_site("match.search_random");

// The job of all three operations: a first pass, and for PatchMatch the iterations that follow it.
struct Search {
  Pass first;
  const FaultSite* site = nullptr;
  int iterations = 0;
  bool draws_starts = false;
};

template <class Backend>
void run(const Backend& backend, const Search& job, Arena& arena) {
  Pass pass = job.first;
  pass.scorer.query.take_memory(arena);
  pass.scorer.key.take_memory(arena);
  pass.after = take_each<Best>(arena, pass.scorer.query.map.pixels());
  auto spare = take_each<Best>(arena, pass.scorer.query.map.pixels());
  const OpenKeys open(pass.scorer, arena);
  if (arena.sizing()) return;
  if (pass.field.data != nullptr) take(backend, CheckField{pass.field, job.site});
  if (job.draws_starts) {
    // The spare results are not needed until the first jump, so the starts borrow their memory.
    const MutableMap starts = planes_in(spare.template part<int32_t>(0), pass.scorer.query.map, 2);
    for (int level = 1; level <= open.top(); ++level) take(backend, CountOpenKeys{open, level});
    take(backend, DrawStarts{open, pass.field, starts, pass.seed});
    pass.field = {starts.read_only(), pass.scorer.key.map};
  }
  take(backend, pass.scorer.query);
  take(backend, pass.scorer.key);

  if (job.iterations > 0) pass.out_field = {};
  take(backend, pass);
  pass.task = Pass::Task::jump;
  for (int left = job.iterations; left > 0; --left) {
    ++pass.iteration;
    for (pass.jump = 1 << (jumps - 1); pass.jump > 0; pass.jump /= 2) {
      std::swap(pass.after, spare);
      pass.before = spare;
      if (left == 1 && pass.jump == 1) pass.out_field = job.first.out_field;
      take(backend, pass);
    }
  }
}

template <Isa isa>
void vet(Cpu<isa> cpu, const Search& job) {
  if (job.first.field.data != nullptr) take(cpu, CheckField{job.first.field, job.site});
}

// The job of `scores`. The sweeps decide on the device whether they can fill the table.
struct Table {
  Search by_pairs;
  std::optional<Nearest> by_sweeps;
};

template <class Backend>
void run(const Backend& backend, const Table& request, Arena& arena) {
  Table job = request;
  if (job.by_sweeps) {
    job.by_pairs.first.wanted = job.by_sweeps->declined = take_each<uint32_t>(arena, 1);
    run(backend, *job.by_sweeps, arena);
    if (!std::is_same_v<Backend, Cuda> && !arena.sizing() && *job.by_sweeps->declined == 0) return;
  }
  run(backend, job.by_pairs, arena);
}

Table table_for(MapCall& call, const View& query, const View& key, const Comparison& comparison) {
  Table job{{{make_scorer(call, query, key, comparison), Pass::Task::scores}}, {}};
  const PatchScorer& scorer = job.by_pairs.first.scorer;
  if (Packed::can_hold(scorer.query.map, scorer.radius) &&
      Packed::can_hold(scorer.key.map, scorer.radius)) {
    job.by_sweeps.emplace(scorer).fills_table = true;
  }
  return job;
}

void check_fields(MapCall& call, const std::optional<View>& field, const Matches& out, Pass& pass) {
  const Extent query = pass.scorer.query.map;
  if (field) pass.field = read_field(call, *field, pass.scorer.key.map, query);
  pass.out_field = write_field(call, "the result's field", out.field, query);
  pass.out_score = write_scores(call, "score", out.score, query);
}

// No window reaches further than across the key.
int32_t check_reach(const Call& call, int radius, const Extent& key) {
  if (radius < 0) call.fail("radius must not be negative, got ", radius);
  return min_of(radius, max_of(key.height, key.width));
}

}  // namespace

void search_window(const View& query, const View& key, const View& field, const Matches& out,
                   int radius_x, int radius_y, const Comparison& comparison,
                   const Context& context) {
  run_batch(window_site.operation, context, [&](MapCall& call) {
    Pass pass{make_scorer(call, query, key, comparison), Pass::Task::window};
    check_fields(call, field, out, pass);
    pass.reach = {check_reach(call, radius_x, pass.scorer.key.map),
                  check_reach(call, radius_y, pass.scorer.key.map)};
    return Search{pass, &window_site};
  });
}

void search_random(const View& query, const View& key, const Matches& out,
                   const RandomOptions& options, const Comparison& comparison,
                   const Context& context) {
  run_batch(random_site.operation, context, [&](MapCall& call) {
    Pass pass{make_scorer(call, query, key, comparison)};
    check_fields(call, options.field, out, pass);
    if (options.iterations < 0)
      call.fail("iterations must not be negative, got ", options.iterations);
    pass.reach.x = check_reach(call, options.radius.value_or(largest<int>), pass.scorer.key.map);
    pass.seed = options.seed;
    return Search{pass, &random_site, options.iterations, !options.field || options.iterations > 0};
  });
}

void scores(const View& query, const View& key, const MutableView& out, float fill,
            const Comparison& comparison, const Context& context) {
  bool has_room = true;
  const auto make = [&](MapCall& call) {
    Table job = table_for(call, query, key, comparison);
    Pass& pass = job.by_pairs.first;
    pass.out_score = write_scores(call, "out", out,
                                  {pass.scorer.query.map.pixels(), pass.scorer.key.map.pixels()});
    pass.fill = fill;
    if (!has_room) job.by_sweeps.reset();
    if (job.by_sweeps) job.by_sweeps->table = pass.out_score, job.by_sweeps->fill = fill;
    return job;
  };
  if (context.workspace.data != nullptr)
    has_room = context.workspace.bytes >= batch_workspace(scores_operation, make);
  run_batch(scores_operation, context, make);
}

std::size_t search_workspace(const View& query, const View& key) {
  return batch_workspace("match.search_workspace", [&](MapCall& call) {
    return Search{{make_scorer(call, query, key, {})}};
  });
}

std::size_t scores_workspace(const View& query, const View& key, const Comparison& comparison) {
  return batch_workspace(scores_operation,
                         [&](MapCall& call) { return table_for(call, query, key, comparison); });
}

}  // namespace hotloop::match

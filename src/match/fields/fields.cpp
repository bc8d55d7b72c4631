#include "match/fields/fields.hpp"

#include "match/map_call.hpp"

namespace hotloop::match {
namespace {

constexpr FaultSite warp_site = field_site("match.warp");
constexpr FaultSite neighbours_site = field_site("match.neighbours");
constexpr FaultSite vote_site = field_site("match.vote");
constexpr FaultSite coverage_site = field_site("match.coverage");
constexpr FaultSite upsample_site = field_site("match.upsample");
constexpr FaultSite smooth_site = field_site("match.smooth");

// Keeps a position plus a radius within 32 bits.
constexpr int most_radius = 1 << 29;

// A job that is some steps in turn, on either back end. The first checks the field, if there is
// one.
template <std::size_t Count>
struct Steps {
  Step steps[Count];
};

template <class Backend, std::size_t Count>
void run(const Backend& backend, const Steps<Count>& job, Arena& arena) {
  if (arena.sizing()) return;
  for (const Step& step : job.steps) take(backend, step);
}

template <Isa isa, std::size_t Count>
void vet(Cpu<isa> cpu, const Steps<Count>& job) {
  if (std::holds_alternative<CheckField>(job.steps[0])) take(cpu, job.steps[0]);
}

uint64_t bits_of_nan(DType dtype) {
  switch (dtype) {
    case DType::float8_e4m3fnuz:
    case DType::float8_e5m2fnuz: return 0x80;
    default: return is_floating(dtype) ? ~uint64_t{0} : 0;
  }
}

int32_t check_radius(const Call& call, int radius) {
  if (radius < 0 || radius > most_radius) call.fail("radius must be from 0 to 2^29, got ", radius);
  return radius;
}

int32_t radius_of_patch(const Call& call, int patch) {
  if (patch < 1 || patch % 2 == 0) call.fail("patch must be odd and positive, got ", patch);
  return min_of(patch / 2, most_radius);
}

struct Voting {
  Vote vote;
};

template <class Backend>
void run(const Backend& backend, const Voting& job, Arena& arena) {
  Vote vote = job.vote;
  vote.source.take_memory(arena);
  if (arena.sizing()) return;
  take(backend, CheckField{vote.field, &vote_site});
  take(backend, vote.source);
  take(backend, vote);
}

template <Isa isa>
void vet(Cpu<isa> cpu, const Voting& job) {
  take(cpu, CheckField{job.vote.field, &vote_site});
}

Voting check_vote(MapCall& call, const View& source, const View& field, const MutableView& out,
                  int patch) {
  const Map map = check_map(call, "source", source);
  const Field matches = read_field(call, field, map);
  return {{BlockedMap(map, BlockedMap::Order::block_major), matches,
           check_out(call, out, map, matches), radius_of_patch(call, patch)}};
}

struct Smoothing {
  SmoothSweep sweep;
  int iterations;
};

// The iterations write to the output and a spare field by turns, so that the last writes the
// output.
template <class Backend>
void run(const Backend& backend, const Smoothing& job, Arena& arena) {
  SmoothSweep sweep = job.sweep;
  const auto memory =
      take_each<int32_t>(arena, job.iterations > 1 ? int64_t{2} * sweep.field.pixels() : 0);
  if (arena.sizing()) return;
  take(backend, CheckField{sweep.field, &smooth_site});
  const MutableMap spare = planes_in(memory, sweep.field, 2);
  if (job.iterations == 0) sweep.radius = 0;  // A position's only proposal is then its own match.
  for (int left = max_of(job.iterations, 1); left > 0; --left) {
    sweep.out = left % 2 == 1 ? job.sweep.out : spare;
    sweep.last = left == 1;
    take(backend, sweep);
    sweep.field = {sweep.out.read_only(), sweep.field.key};
  }
}

template <Isa isa>
void vet(Cpu<isa> cpu, const Smoothing& job) {
  take(cpu, CheckField{job.sweep.field, &smooth_site});
}

Smoothing check_smooth(MapCall& call, const View& field, const View& guide, const MutableView& out,
                       const SmoothOptions& options) {
  Field matches = read_field(call, field, {});
  const Map map = check_map(call, "guide", guide);
  matches.key = map;
  const MutableMap result = write_field(call, "out", out, matches);
  if (options.iterations < 0)
    call.fail("iterations must not be negative, got ", options.iterations);
  return {{map, matches, check_mask(call, "mask", options.mask, matches), result,
           radius_of_patch(call, options.patch), true},
          options.iterations};
}

}  // namespace

void warp(const View& source, const View& field, const MutableView& out, const Context& context) {
  run_batch(warp_site.operation, context, [&](MapCall& call) {
    const Map map = check_map(call, "source", source, Types::any);
    const Field matches = read_field(call, field, map);
    return Steps<2>{
        {CheckField{matches, &warp_site},
         Fetch{map, matches, check_out(call, out, map, matches), 0, 0, bits_of_nan(map.dtype)}}};
  });
}

void neighbours(const View& source, const View& field, const MutableView& out, int radius,
                const Context& context) {
  run_batch(neighbours_site.operation, context, [&](MapCall& call) {
    const Map map = check_map(call, "source", source, Types::any);
    const Field matches = read_field(call, field, map);
    const int64_t side = 2 * int64_t{check_radius(call, radius)} + 1;
    const Item taps = call.item_of(call.writes("out", out), 4,
                                   "[channels, height, taps, width], after any batch");
    taps.dtype({map.dtype}).shape({map.channels, matches.height, side * side, matches.width});
    return Steps<2>{{CheckField{matches, &neighbours_site},
                     Fetch{map, matches, taps.planes<void>(0, 1, 3), taps.view.strides[2], radius,
                           bits_of_nan(map.dtype)}}};
  });
}

void vote(const View& source, const View& field, const MutableView& out, int patch,
          const Context& context) {
  run_batch(vote_site.operation, context,
            [&](MapCall& call) { return check_vote(call, source, field, out, patch); });
}

std::size_t vote_workspace(const View& source, const View& field, const MutableView& out) {
  return batch_workspace(vote_site.operation,
                         [&](MapCall& call) { return check_vote(call, source, field, out, 1); });
}

void coverage(const View& field, const MutableView& out, const CoverageOptions& options,
              const Context& context) {
  run_batch(coverage_site.operation, context, [&](MapCall& call) {
    Field matches = read_field(call, field, {});
    const Item key = call.item_of(call.writes("out", out).dtype({DType::boolean}), 2,
                                  "[height, width], after any batch");
    matches.key = check_extent(call, "the key", {key.view.shape[0], key.view.shape[1]});
    const MutableMap covered = key.planes<void>(-1, 0, 1);
    const Cover cover{matches, check_mask(call, "mask", options.mask, matches), covered,
                      check_radius(call, options.radius)};
    return Steps<3>{{CheckField{matches, &coverage_site}, Uncover{covered}, cover}};
  });
}

void upsample(const View& field, const MutableView& out, const UpsampleOptions& options,
              const Context& context) {
  run_batch(upsample_site.operation, context, [&](MapCall& call) {
    Field matches = read_field(call, field, {});
    const MutableMap result = write_field(call, "out", out);
    matches.key = check_extent(call, "key_size",
                               options.key_size.value_or(Size{matches.height, matches.width}));
    const Extent new_key = check_extent(
        call, "new_key_size", options.new_key_size.value_or(Size{result.height, result.width}));
    if (result.pixels() > 0 && (matches.pixels() == 0 || new_key.pixels() == 0))
      call.fail("the field and new_key_size must not be empty, unless the result is");
    return Steps<2>{{CheckField{matches, &upsample_site}, Upsample{matches, result, new_key}}};
  });
}

void smooth(const View& field, const View& guide, const MutableView& out,
            const SmoothOptions& options, const Context& context) {
  run_batch(smooth_site.operation, context,
            [&](MapCall& call) { return check_smooth(call, field, guide, out, options); });
}

std::size_t smooth_workspace(const View& field, const View& guide, const MutableView& out,
                             const SmoothOptions& options) {
  return batch_workspace(smooth_site.operation, [&](MapCall& call) {
    return check_smooth(call, field, guide, out, options);
  });
}

void blend(const View& a, const View& b, const View& mask, float alpha, const MutableView& out,
           const Context& context) {
  run_batch("match.blend", context, [&](MapCall& call) {
    const Map map = check_map(call, "a", a);
    const Item other =
        call.item_of(call.reads("b", b), 3, "[channels, height, width], after any batch");
    other.dtype({a.dtype}).shape({map.channels, map.height, map.width});
    const Mask mixed{check_mask(call, "mask", mask, map).values, 0.05};
    return Steps<1>{{Blend{map, other.planes(), mixed, alpha, check_out(call, out, map, map)}}};
  });
}

}  // namespace hotloop::match

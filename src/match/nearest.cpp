#include "match/nearest.hpp"

#include "core/call.hpp"
#include "match/maps.hpp"

namespace hotloop::match {
namespace {

constexpr const char* operation = "match.nearest";

// Positions are 32-bit, and the padded count must leave room for a run past the end.
void check_size(const Call& call, const char* name, const View& map, int radius) {
  const int64_t height = map.shape[1] + radius + 1;
  const int64_t pitch = map.shape[2] + radius + run_alignment;
  if (height > most_positions / pitch) {
    call.fail(name, " may have 2^30 positions, padding included, got shape ", map.shape);
  }
}

Nearest check(Call& call, const View& query, const View& key, const MutableView& field,
              const MutableView& score, const NearestOptions& options) {
  call.reads("query", query).dtype({DType::float32}).rank(3, "[channels, height, width]");
  call.reads("key", key)
      .dtype({DType::float32})
      .rank(3, "[channels, height, width]")
      .shape({query.shape[0], key.shape[1], key.shape[2]});
  call.writes("field", field).dtype({DType::int32}).shape({query.shape[1], query.shape[2], 2});
  call.writes("score", score).dtype({DType::float32}).shape({query.shape[1], query.shape[2]});
  if (options.patch < 1 || options.patch > largest_patch || options.patch % 2 == 0) {
    call.fail("patch must be odd and from 1 to ", largest_patch, ", got ", options.patch);
  }
  const int radius = options.patch / 2;
  check_size(call, "query", query, radius);
  check_size(call, "key", key, radius);
  return {.query = Packed(query, options),
          .key = Packed(key, options),
          .field = elements_of(field),
          .score = elements_of(score),
          .patch = options.patch,
          .metric = options.metric};
}

}  // namespace

Packed::Packed(const View& map, const NearestOptions& options)
    : source(static_cast<const float*>(map.data)),
      strides{map.strides[0], map.strides[1], map.strides[2]},
      channels(map.shape[0]),
      height(static_cast<int32_t>(map.shape[1])),
      width(static_cast<int32_t>(map.shape[2])),
      radius(options.patch / 2),
      pitch(round_up(greater(width + radius, 1), run_alignment)),
      length(greater(height + radius, 1) * pitch),
      // A distance that overflows only loses, as it should. Shrinking the map to spare it could
      // make every other distance vanish beside one no-data value of 3e38.
      least_scaling(options.metric == Metric::l2 ? -32 : -126),
      // Cosine's 1e-9 is scaled along with the maps, and must stay a float. It outweighs whatever
      // would need more.
      most_scaling(options.metric == Metric::cosine ? 64 : 127) {}

void Nearest::choose_bands(int at_once) {
  // More bands fill the machine more evenly, but each must first repeat the rows above it.
  constexpr int32_t most_bands = 64;
  const int64_t walks_per_band = query_runs() * key_runs();
  int64_t least_steps = largest<int64_t>;
  for (int32_t bands = 1; bands <= most_bands; ++bands) {
    const int32_t rows = greater(ceil_div(query.height, bands), 1);
    const int64_t waves = ceil_div(walks_per_band * ceil_div(query.height, rows), at_once);
    if (const int64_t steps = waves * (rows + summed_rows() - 1); steps < least_steps) {
      least_steps = steps;
      band_rows = rows;
    }
  }
}

void nearest(const View& query, const View& key, const MutableView& field, const MutableView& score,
             const NearestOptions& options, const Context& context) {
  Call call(operation);
  call.run(context, check(call, query, key, field, score, options));
}

std::size_t nearest_workspace(const View& query, const View& key, const MutableView& field,
                              const MutableView& score, const NearestOptions& options) {
  Call call(operation);
  return call.workspace_bytes(check(call, query, key, field, score, options));
}

}  // namespace hotloop::match

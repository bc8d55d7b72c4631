#include "match/search/patch_scorer.hpp"

#include "match/map_call.hpp"

namespace hotloop::match {

PatchScorer make_scorer(MapCall& call, const View& query, const View& key,
                        const Comparison& comparison) {
  const Map queries = check_map(call, "query", query);
  const Map keys = check_map(call, "key", key);
  Dims wanted = key.shape;
  wanted[key.rank() - 3] = queries.channels;
  Argument{call.operation(), "key", key}.shape(wanted);
  const int patch = comparison.patch;
  if (patch < 1 || patch > largest_patch || patch % 2 == 0)
    call.fail("patch must be odd and from 1 to ", largest_patch, ", got ", patch);
  if (comparison.step < 1) call.fail("step must be positive, got ", comparison.step);
  return {BlockedMap(queries, BlockedMap::Order::pixel_major),
          BlockedMap(keys, BlockedMap::Order::pixel_major),
          check_mask(call, "query_mask", comparison.query_mask, queries),
          check_mask(call, "key_mask", comparison.key_mask, keys),
          comparison.metric,
          comparison.border,
          patch / 2,
          min_of(comparison.step, patch)};
}

}  // namespace hotloop::match

#include "match/histograms/ranks.hpp"

#include "match/map_call.hpp"

namespace hotloop::match {
namespace {

constexpr const char* matching = "match.match_histograms";

Remap check(MapCall& call, const View& x, const View& counts, const Bound& lo, const Bound& hi,
            const MutableView& out, const RemapOptions& options) {
  const Map map = check_map(call, "x", x, Types::reals);
  const Map table = check_counts(call, call.reads("counts", counts), map.channels).planes(0, -1, 1);
  return {{map, check_mask(call, "mask", options.mask, map)},
          check_out(call, out, map, map),
          table,
          check_ends(call, lo, hi, map),
          table.width};
}

MatchHistograms check(MapCall& call, const View& source, const View& reference,
                      const MutableView& out, const MatchHistogramsOptions& options) {
  const Map mine = check_map(call, "source", source, Types::reals);
  const Map theirs = check_map(call, "reference", reference, Types::reals);
  if (theirs.channels != mine.channels)
    call.fail("reference must have the source's ", mine.channels, " channels, got shape ",
              reference.shape);
  return {{mine, check_mask(call, "source_mask", options.source_mask, mine)},
          check_out(call, out, mine, mine),
          {theirs, check_mask(call, "reference_mask", options.reference_mask, theirs)}};
}

}  // namespace

void remap(const View& x, const View& counts, const Bound& lo, const Bound& hi,
           const MutableView& out, const RemapOptions& options, const Context& context) {
  run_batch(remap_site.operation, context,
            [&](MapCall& call) { return check(call, x, counts, lo, hi, out, options); });
}

std::size_t remap_workspace(const View& x, const View& counts, const MutableView& out,
                            const RemapOptions& options) {
  return batch_workspace(remap_site.operation, [&](MapCall& call) {
    return check(call, x, counts, 0.0F, 0.0F, out, options);
  });
}

void match_histograms(const View& source, const View& reference, const MutableView& out,
                      const MatchHistogramsOptions& options, const Context& context) {
  run_batch(matching, context,
            [&](MapCall& call) { return check(call, source, reference, out, options); });
}

std::size_t match_histograms_workspace(const View& source, const View& reference,
                                       const MutableView& out,
                                       const MatchHistogramsOptions& options) {
  return batch_workspace(
      matching, [&](MapCall& call) { return check(call, source, reference, out, options); });
}

}  // namespace hotloop::match

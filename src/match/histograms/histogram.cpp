#include "match/histograms/histogram.hpp"

#include "match/map_call.hpp"

namespace hotloop::match {
namespace {

End check_end(MapCall& call, const char* name, const std::optional<Bound>& bound, const Map& map) {
  if (!bound) return {};
  End end{true, is_floating(map.dtype) && map.dtype != DType::float64};
  if (const auto* const each = std::get_if<View>(&*bound)) {
    const Argument& given = call.reads(name, *each).dtype({DType::float32, DType::float64});
    if (each->rank() == 0) {
      end.each = Map(*each, -1, -1, -1);
    } else {
      const Item item = call.item_of(given, 1, "[channels] or [batch, channels]");
      item.shape({map.channels});
      end.each = item.planes(0, -1, -1);
    }
    return end;
  }
  end.all =
      std::holds_alternative<float>(*bound) ? std::get<float>(*bound) : std::get<double>(*bound);
  if (!is_finite(end[0]))
    call.fail(name, " must be finite", end.single ? " in float32" : "", ", got ", end.all);
  return end;
}

Histogram check(MapCall& call, const View& x, const MutableView& counts,
                const HistogramOptions& options) {
  const Map map = check_map(call, "x", x, Types::reals);
  const Item rows = check_counts(call, call.writes("counts", counts), map.channels);
  Argument{call.operation(), "counts", counts}.contiguous_rows();
  const MutableMap table = rows.planes<void>(0, -1, 1);
  return {map, check_mask(call, "mask", options.mask, map),
          check_ends(call, options.lo, options.hi, map), table, table.width};
}

}  // namespace

Ends check_ends(MapCall& call, const std::optional<Bound>& lo, const std::optional<Bound>& hi,
                const Map& map) {
  const Ends ends{check_end(call, "lo", lo, map), check_end(call, "hi", hi, map)};
  const auto is_number = [](const auto& bound) {
    return bound && !std::holds_alternative<View>(*bound);
  };
  if (is_number(lo) && is_number(hi) && ends.are_bad(0))
    call.fail("lo must be at most hi, got ", ends.lo[0], " and ", ends.hi[0]);
  return ends;
}

Item check_counts(MapCall& call, const Argument& counts, int64_t channels) {
  const Item item =
      call.item_of(counts.dtype({DType::int64}), 2, "[channels, bins] or [batch, channels, bins]");
  const int64_t bins = item.view.shape[1];
  item.shape({channels, bins});
  if (bins < 1 || bins > most_bins) call.fail("bins must be from 1 to 2^24, got ", bins);
  return item;
}

void throw_bad_channel(const FaultSite& site, int64_t channel, int64_t value) {
  if (value == 0)
    throw ValueError(text(site.operation,
                          ": lo and hi must be finite, with lo <= hi, but those of channel ",
                          channel, " are not"));
  throw ValueError(text(site.operation, ": counts must be from 0 to 2^38, but channel ", channel,
                        " has ", value));
}

void histogram(const View& x, const MutableView& counts, const HistogramOptions& options,
               const Context& context) {
  run_batch(histogram_site.operation, context,
            [&](MapCall& call) { return check(call, x, counts, options); });
}

std::size_t histogram_workspace(const View& x, const MutableView& counts,
                                const HistogramOptions& options) {
  return batch_workspace(histogram_site.operation,
                         [&](MapCall& call) { return check(call, x, counts, options); });
}

}  // namespace hotloop::match

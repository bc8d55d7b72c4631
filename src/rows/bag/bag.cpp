#include "rows/bag/bag.hpp"

#include "core/call.hpp"

namespace hotloop::rows {
namespace {

Bag check(Call& call, const View& table, const View& ids, const View& offsets,
          const MutableView& out, const BagOptions& options) {
  const Table<const void> from = check_table(call, table, ids, options.ids);
  require_real({call.operation(), "table", table});
  Argument{call.operation(), "ids", ids}.rank(1, "[ids]");
  call.reads("offsets", offsets).indices().rank(1, "[bags + 1]");
  const Offsets bounds(offsets, ids, options.last_offset_implied);
  if (bounds.count == 0)
    call.fail("offsets must have one entry more than there are bags, got none");
  if (options.weights && options.mode != Mode::sum) call.fail("weights go only with mode sum");
  if (options.winners && options.mode != Mode::max) call.fail("winners go only with mode max");

  const Dims shape{bounds.bags(), from.dim};
  require_real(call.writes("out", out)).shape(shape).contiguous_rows();
  if (options.winners)
    call.writes("winners", *options.winners).dtype({DType::int64}).shape(shape).contiguous_rows();
  return {.table = from.rows,
          .lookup = from.lookup,
          .offsets = bounds,
          .weights = check_weights(call, options.weights, ids),
          .out = TypedSink(out),
          .winners = options.winners ? SpacedSink(*options.winners) : SpacedSink(),
          .dim = from.dim,
          .mode = options.mode};
}

}  // namespace

void throw_bad_offset(const FaultSite& site, int64_t position, int64_t value) {
  throw IndexError(text(site.operation, ": offsets[", position, "] is ", value,
                        ", but offsets must ", &site == &strict_offsets_site ? "start at 0, " : "",
                        "lie between 0 and the number of ids, and never fall"));
}

void bag(const View& table, const View& ids, const View& offsets, const MutableView& out,
         const BagOptions& options, const Context& context) {
  Call call(bag_site.operation);
  call.run(context, check(call, table, ids, offsets, out, options));
}

std::size_t bag_workspace(const View& table, const View& ids, const View& offsets,
                          const MutableView& out, const BagOptions& options) {
  Call call(bag_site.operation);
  return call.workspace_bytes(check(call, table, ids, offsets, out, options));
}

}  // namespace hotloop::rows

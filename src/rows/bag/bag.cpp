#include "rows/bag/bag.hpp"

#include "core/call.hpp"

namespace hotloop::rows {
namespace {

constexpr BagSites bag_sites("rows.bag");

Bag check(Call& call, const View& table, const View& ids, const View& offsets,
          const MutableView& out, const BagOptions& options) {
  const Table<const void> from = check_table(call, table, ids, options.ids);
  require_real({call.operation(), "table", table});
  Bags bags = check_bags(call, bag_sites, ids, offsets, options);
  bags.use_table(from.rows, table.shape[0], from.dim);
  bags.format.is_pinned = table.device != ids.device;
  if (options.winners && options.mode != Mode::max) call.fail("winners go only with mode max");

  const Dims shape{bags.offsets.bags(), from.dim};
  require_real(call.writes("out", out)).shape(shape).contiguous_rows();
  if (options.winners)
    call.writes("winners", *options.winners).dtype({DType::int64}).shape(shape).contiguous_rows();
  return {bags, TypedSink(out), options.winners ? SpacedSink(*options.winners) : SpacedSink()};
}

}  // namespace

void BagSites::throw_bad_offset(const FaultSite& site, int64_t position, int64_t value) {
  throw IndexError(text(site.operation, ": offsets[", position, "] is ", value,
                        ", but offsets must ", site.limit,
                        "lie between 0 and the number of ids, and never fall"));
}

Bags check_bags(Call& call, const BagSites& sites, const View& ids, const View& offsets,
                const BagOptions& options) {
  Argument{call.operation(), "ids", ids}.rank(1, "[ids]");
  call.reads("offsets", offsets).indices().rank(1, "[bags + 1]");
  const Offsets bounds(offsets, ids.size(), options.last_offset_implied, options.ids.strict);
  if (bounds.count == 0)
    call.fail("offsets must have one entry more than there are bags, got none");
  if (options.weights && options.mode != Mode::sum) call.fail("weights go only with mode sum");
  const TypedSource weights = check_weights(call, options.weights, ids);
  return {Indices(ids), options.ids, bounds, weights, options.mode, &sites, {}};
}

void Bags::use_table(const TypedSource& table, int64_t length, int64_t dim) {
  only = {{const_cast<void*>(table.data), table.spaced().stride}, length, dim};
  format = {table, dim};
}

void Bags::check(int threads) const {
  int32_t has_bad = 0;
  parallel_by_shares(threads, offsets.count, 4 * grain_for(sizeof(int64_t)), [&](Piece piece) {
    if (offsets.has_bad(piece.begin, piece.end)) atomic_raise(&has_bad, 1);
  });
  const auto is_bad = [&](int64_t i) { return offsets.is_bad(i); };
  const int64_t bad = has_bad != 0 ? find_first(threads, 0, offsets.count, is_bad) : offsets.count;
  if (bad < offsets.count) BagSites::throw_bad_offset(site_of_offsets(), bad, offsets[bad]);
  const int64_t each = features != nullptr ? samples : offsets.bags();
  for (int64_t bag = 0; bag < offsets.bags(); bag += each) {
    Lookup{ids, home(bag).table.length, rules}.check(threads, sites->ids, offsets[bag],
                                                     offsets[bag + each]);
  }
}

void bag(const View& table, const View& ids, const View& offsets, const MutableView& out,
         const BagOptions& options, const Context& context) {
  Call call(bag_sites.ids.operation);
  call.run(context, check(call, table, ids, offsets, out, options));
}

std::size_t bag_workspace(const View& table, const View& ids, const View& offsets,
                          const MutableView& out, const BagOptions& options) {
  Call call(bag_sites.ids.operation);
  return call.workspace_bytes(check(call, table, ids, offsets, out, options));
}

}  // namespace hotloop::rows

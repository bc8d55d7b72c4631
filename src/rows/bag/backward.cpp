#include "rows/bag/backward.hpp"

#include "core/call.hpp"

namespace hotloop::rows {
namespace {

struct BagBackward {
  ScatterAdd add;  ///< With the caller's ids, and no picks yet.
  Offsets offsets;
  Mode mode;
};

// On one thread, since segments overlap where offsets are bad, and the sort takes far longer.
template <Isa isa>
void list_bags(Cpu<isa>, const BagListing& listing) {
  for (int64_t segment = 0; segment < listing.segments(); ++segment) {
    const int64_t counted = listing.list(segment, 0, 1);
    if (listing.shares != nullptr) listing.share(segment, 0, 1, counted);
  }
}

template <class Backend>
void run(const Backend& backend, const BagBackward& job, Arena& arena) {
  const int64_t count = job.add.lookup.count();
  if (count == 0 || job.add.source_rows == 0) return;
  const bool mean = job.mode == Mode::mean;
  const BagListing listing{job.add.lookup, job.offsets, arena.take<int64_t>(count),
                           arena.take<int64_t>(count), mean ? arena.take<double>(count) : nullptr};
  if (!arena.sizing()) list_bags(backend, listing);

  ScatterAdd add = job.add;
  add.lookup = {Indices(View(listing.ids, {count})), add.lookup.table_rows, {}};
  add.picks = Indices(View(listing.bags, {count}));
  if (mean) add.weights = {elements_of(View(listing.shares, {count})), DType::float64};
  run_backend(backend, add, arena);
}

}  // namespace

void bag_backward(const MutableView& table, const View& ids, const View& offsets,
                  const View& upstream, const BagOptions& options, const Context& context) {
  Call call("rows.bag_backward");
  const Table<void> to = check_table(call, table, ids, options.ids);
  require_real({call.operation(), "table", table});
  Argument{call.operation(), "ids", ids}.rank(1, "[ids]");
  call.reads("offsets", offsets).indices().rank(1, "[bags + 1]");
  const Offsets bounds(offsets, ids, options.last_offset_implied);
  const int64_t bags = bounds.bags();
  require_real(call.reads("upstream", upstream)).shape({bags, to.dim}).contiguous_rows();
  if (options.mode == Mode::max) call.fail("the gradient of mode max goes by its winners");
  if (options.weights && options.mode != Mode::sum) call.fail("weights go only with mode sum");

  const ScatterAdd add{.table = to.rows,
                       .lookup = to.lookup,
                       .source = TypedSource(upstream),
                       .weights = check_weights(call, options.weights, ids),
                       .picks = {},
                       .source_rows = bags,
                       .dim = to.dim,
                       .alpha = 1,
                       .may_use_atomics = false,
                       .packing = check_packing(call, table.shape[0], 1, ids.size())};
  call.run(context, BagBackward{add, bounds, options.mode});
}

}  // namespace hotloop::rows

#include "rows/scatter_add/scatter_add.hpp"

#include "core/call.hpp"

namespace hotloop::rows {
namespace {

constexpr ScatterSites sites{{"rows.scatter_add", "ids", "rows"},
                             {"rows.scatter_add", "source_ids", "rows of source"}};

ScatterAdd check(Call& call, const MutableView& table, const View& ids, const View& source,
                 const ScatterAddOptions& options) {
  const Table<void> to = check_table(call, table, ids, options.ids);
  require_real({call.operation(), "table", table});
  const Argument& rows = require_real(call.reads("source", source));
  Indices picks;
  if (options.source_ids) {
    rows.rank(2, "[rows, dim]").shape({source.shape[0], to.dim});
    call.reads("source_ids", *options.source_ids).indices().shape(ids.shape);
    picks = Indices(*options.source_ids);
  } else {
    rows.shape(to.shape_for_ids);
  }
  rows.contiguous_rows();

  const Scattering input{.lookup = to.lookup,
                         .count = ids.size(),
                         .source = TypedSource(source),
                         .source_rows = options.source_ids ? source.shape[0] : ids.size(),
                         .picks = picks,
                         .weights = check_weights(call, options.weights, ids),
                         .sites = &sites};
  const bool pinned = table.device != ids.device;
  return {.input = input,
          .result = {terms_of(call, input, to.dim), to.rows, to.dim, Ending::add, options.alpha},
          .may_use_atomics = !options.ordered && !pinned};
}

}  // namespace

SortedTerms terms_of(const Call& call, const Scattering& input, int64_t dim) {
  const int64_t rows = input.lookup.table_rows;
  return {{nullptr, input.count, check_packing(call, rows, 1, input.count)},
          rows,
          RowsFormat(input.source, dim),
          input.source.spaced()};
}

void Scattering::check(int threads) const {
  if (sites == nullptr) return;
  lookup.check(threads, sites->ids, 0, lookup.count());
  const int64_t bad = find_first(threads, 0, picks.count, [this](int64_t i) {
    return is_bad_pick(picks[i]) && minds_pick_of(lookup.ids[i]);
  });
  if (bad < picks.count) throw_fault(sites->picks, bad, picks[bad], source_rows);
}

void scatter_add(const MutableView& table, const View& ids, const View& source,
                 const ScatterAddOptions& options, const Context& context) {
  Call call(sites.ids.operation);
  call.run(context, check(call, table, ids, source, options));
}

std::size_t scatter_add_workspace(const MutableView& table, const View& ids, const View& source,
                                  const ScatterAddOptions& options) {
  Call call(sites.ids.operation);
  return call.workspace_bytes(check(call, table, ids, source, options));
}

}  // namespace hotloop::rows

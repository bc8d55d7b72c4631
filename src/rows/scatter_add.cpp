#include "rows/scatter_add.hpp"

#include "hotloop/rows.hpp"
#include "rows/table.hpp"

namespace hotloop::rows {
namespace {

ScatterAdd check(Call& call, const MutableView& table, const View& ids, const View& source,
                 const ScatterAddOptions& options) {
  const Dims shape =
      check_table_and_ids(call, call.writes("table", table).dtype({DType::float32}), ids);
  call.reads("source", source).dtype({table.dtype}).shape(shape).contiguous_rows();
  return {.table = rows_of(table),
          .ids = Indices(ids),
          .source = rows_of(source),
          .table_rows = table.shape[0],
          .dim = table.shape[1],
          .alpha = options.alpha};
}

}  // namespace

Partials::Partials(Arena& arena, const ScatterAdd& job) {
  int64_t count = job.ids.count;
  for (List& list : lists_) {
    count = 2 * ceil_div(count, chunk_length);
    list.keys = arena.take<uint64_t>(count);
    list.sums = arena.take<float>(count * job.dim);
  }
}

void scatter_add(const MutableView& table, const View& ids, const View& source,
                 const ScatterAddOptions& options, const Context& context) {
  Call call(scatter_add_site.operation);
  call.run(context, check(call, table, ids, source, options));
}

std::size_t scatter_add_workspace(const MutableView& table, const View& ids, const View& source,
                                  const ScatterAddOptions& options) {
  Call call(scatter_add_site.operation);
  return call.workspace_bytes(check(call, table, ids, source, options));
}

}  // namespace hotloop::rows

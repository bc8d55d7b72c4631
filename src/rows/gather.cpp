#include "rows/gather.hpp"

#include "hotloop/rows.hpp"
#include "rows/table.hpp"

namespace hotloop::rows {

void gather(const View& table, const View& ids, const MutableView& out,
            const GatherOptions& options, const Context& context) {
  Call call(gather_site.operation);
  const Dims shape = check_table_and_ids(call, call.reads("table", table), ids);
  call.writes("out", out).dtype({table.dtype}).shape(shape).contiguous_rows();

  call.run(context, Gather{.table = rows_of(table),
                           .ids = Indices(ids),
                           .out = rows_of(out),
                           .table_rows = table.shape[0],
                           .row_bytes = table.shape[1] * size_of(table.dtype),
                           .keep_padding = options.padding == Padding::keep,
                           .floating = is_floating(table.dtype)});
}

}  // namespace hotloop::rows

// The local half of a table whose rows are spread over ranks, each with one range of them. The
// caller makes the collectives: nothing here communicates. After route, and an all-to-all of
// `counts` and then of `rows`, where => is an all-to-all of rows:
//
//                 on the rank with the ids                  on the rank with the rows
//   gather        gather(received, slots)               <=  gather(shard, asked)
//   scatter       gather(source, last)                  =>  scatter(shard, asked, received)
//   scatter_add   scatter_add(zeros, slots, source)     =>  scatter_add(shard, asked, received)
#pragma once

#include "hotloop/rows.hpp"

namespace hotloop::rows {

/// All are int64. The first two have an entry for each id, and are -1 past the distinct ones.
struct Routes {
  /// The distinct ids in rising order, and so shard by shard, each less its shard's start.
  MutableView rows;
  MutableView last;   ///< Where each of them comes last among the ids, in row-major order.
  MutableView slots;  ///< Shaped like `ids`: each one's place in `rows`, or -1 if it names no row.
  /// [shards + 1]: how many of `rows` belong to each shard, and then how many ids and starts were
  /// bad. With that, ranks on GPUs can agree to stop before any table is written.
  MutableView counts;
};

/// `starts` is int32 or int64 [shards]: the first row of each, rising from 0 to at most
/// `table_rows`. Anything else is a ValueError, reported as a bad id is. The table's length and the
/// number of ids must fit in 64 bits together.
void route(const View& ids, const View& starts, std::int64_t table_rows, const Routes& routes,
           const IdRules& rules = {}, const Context& context = {});

/// About 16 bytes an id.
std::size_t route_workspace(const View& ids);

}  // namespace hotloop::rows

// The arguments that every row operation starts with: a table and ids into it.
#pragma once

#include "core/call.hpp"
#include "core/strided.hpp"

namespace hotloop::rows {

/// Checks the table and the ids, and returns the shape of the array that has a row for each id.
inline Dims check_table_and_ids(Call& call, const Argument& table, const View& ids) {
  table.rank(2, "[rows, dim]").contiguous_rows();
  call.reads("ids", ids)
      .dtype({DType::int32, DType::int64})
      .rank(0, max_rank - 1, "of 7 axes or fewer");
  Dims shape = ids.shape;
  shape.push_back(table.view.shape[1]);
  return shape;
}

}  // namespace hotloop::rows

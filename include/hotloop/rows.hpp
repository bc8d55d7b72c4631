// Gathering and scattering the rows of a table.
//
// A table is [rows, dim], contiguous along dim, with any row stride and start. Ids are int32 or
// int64, of any shape and strides. A negative id is padding and is skipped; an id at or past the
// table's length is an error (promise 5 in core.hpp). Nothing between rows is read or written.
#pragma once

#include <cstddef>
#include <cstdint>

#include "hotloop/core.hpp"

namespace hotloop::rows {

/// What gather does with the row of `out` that belongs to a negative id.
enum class Padding : std::uint8_t { zero, keep };

struct GatherOptions {
  Padding padding = Padding::zero;
};

/// out[i] = table[ids[i]], bit for bit. `out` has the table's type, which may be any, and the shape
/// of `ids` followed by dim. Needs no workspace.
void gather(const View& table, const View& ids, const MutableView& out,
            const GatherOptions& options = {}, const Context& context = {});

struct ScatterAddOptions {
  float alpha = 1;
};

/// table[ids[i]] += alpha * source[i], in float32. `source` has the shape of `ids` followed by dim.
///
/// A row's contributions are summed first, in an order fixed by the ids, and added to it once. An
/// id that repeats many times is summed as a tree, so it costs no more than distinct ids.
void scatter_add(const MutableView& table, const View& ids, const View& source,
                 const ScatterAddOptions& options = {}, const Context& context = {});

/// Grows with the number of ids, and not with the table.
std::size_t scatter_add_workspace(const MutableView& table, const View& ids, const View& source,
                                  const ScatterAddOptions& options = {});

}  // namespace hotloop::rows

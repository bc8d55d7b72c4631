// gather, as its back ends see it: rows are plain bytes.
#pragma once

#include "core/arena.hpp"
#include "core/backend.hpp"
#include "core/fault.hpp"
#include "core/strided.hpp"

namespace hotloop::rows {

inline constexpr FaultSite gather_site{"rows.gather", "ids", "rows"};

struct Gather {
  Source table;
  Indices ids;
  Sink out;
  int64_t table_rows;
  int64_t row_bytes;
  bool keep_padding;
  bool floating;
};

template <Isa isa>
void run(Cpu<isa> cpu, const Gather& job, Arena& arena);
void run(const Cuda& gpu, const Gather& job, Arena& arena);

}  // namespace hotloop::rows

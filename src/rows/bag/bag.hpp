// bag, as its back ends see it. bag_tables and combine are the same job.
#pragma once

#include "core/arena.hpp"
#include "rows/bag/bags.hpp"

namespace hotloop::rows {

struct Bag {
  Bags bags;
  TypedSink out;
  SpacedSink winners = {};  ///< May be null.
};

template <Isa isa>
void run(Cpu<isa> cpu, const Bag& job, Arena& arena);
void run(const Cuda& gpu, const Bag& job, Arena& arena);

}  // namespace hotloop::rows

// Work that is written once for both devices. A team takes one item, such as a scenario, and its
// members share that item's buses and branches. A GPU's team is a block, and the CPU's is a thread.
//
// A job has `items()`, `widest()` for the length of its longest loop, and `work<Team>(item)`. A
// Team has the functions of gpu::Block.
#pragma once

#include "core/arena.hpp"
#include "core/backend.hpp"

namespace hotloop::grid {

struct Round;
struct BranchPower;

template <Isa isa>
void run(Cpu<isa> cpu, const Round& job, Arena& arena);
void run(const Cuda& gpu, const Round& job, Arena& arena);

template <Isa isa>
void run(Cpu<isa> cpu, const BranchPower& job, Arena& arena);
void run(const Cuda& gpu, const BranchPower& job, Arena& arena);

/// Calls `body(i)` for this member's share of the items. It is not a barrier.
template <class Team, class Integer, class Body>
HOTLOOP_INLINE void each(Integer count, Body body) {
  for (Integer i = Team::rank(); i < count; i += Team::size()) body(i);
}

/// These are barriers, and give every member the result.
template <class Team, class T>
HOTLOOP_INLINE T team_sum(T value) {
  return Team::reduce(value, [](T a, T b) { return a + b; });
}

template <class Team, class T>
HOTLOOP_INLINE T team_max(T value) {
  return Team::reduce(value, [](T a, T b) { return max_of(a, b); });
}

}  // namespace hotloop::grid

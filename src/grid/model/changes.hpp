// What each scenario's outages do to the grid, as a short list that a team can apply.
#pragma once

#include "grid/memory.hpp"
#include "grid/model/forest.hpp"
#include "grid/model/tables.hpp"

namespace hotloop::grid {

struct Change {
  enum class Kind : std::uint8_t {
    branch_out,
    end_out,  ///< A bus at an end of such a branch.
    generator_out,
    dead,              ///< The buses at the forest's places from `first` up to `end`.
    island_reference,  ///< A bus leads a part that was split off, at the angle that it had.
    stand_in,          ///< A bus replaces a lost reference, at its stored angle.
  };

  Kind kind;
  int32_t first;  ///< A row of its table, unless it is a place.
  int32_t end = 0;
};

struct ChangeList {
  const Change* changes;
  int64_t count;

  HOTLOOP_INLINE const Change* begin() const { return changes; }
  HOTLOOP_INLINE const Change* end() const { return changes + count; }
};

/// Every scenario's list, on a device.
struct Changes {
  int64_t count = 0;  ///< Of lists. If there is one, it serves every scenario.
  const int64_t* start = nullptr;
  const Change* changes = nullptr;

  HOTLOOP_INLINE ChangeList of(int64_t scenario) const {
    if (count == 0) return {};
    const int64_t* const own = count == 1 ? start : start + scenario;
    return {changes + own[0], own[1] - own[0]};
  }
};

/// For checked scenarios, by the rules that grid.hpp gives with Outages. An outage of one branch
/// needs no search of the grid, but at most of its generators. Any other takes one pass over it.
Changes changes_of(const Tables& tables, const HostNetwork& network, const Forest& forest,
                   const Scenarios& scenarios, Memory& memory);

}  // namespace hotloop::grid

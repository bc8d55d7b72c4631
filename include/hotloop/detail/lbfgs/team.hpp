// The solver's names for the core's teams; compiled/team.hpp says what one supplies. Not part of
// the public interface.
#pragma once

#include "hotloop/detail/core/compiled/lane_team.hpp"

namespace hotloop::lbfgs::detail {

using compiled::Chunked;
using compiled::InPlace;
using compiled::LaneTeam;
using compiled::Maximum;
using compiled::plain_sum;
using compiled::Sum;
using compiled::unrolled;
using compiled::warp_lanes;

/// Calls `body(at, totals...)` at each position, and then reduces the totals. The body must change
/// nothing else that positions have in common, so that the CPU's overload can use several threads.
template <class Team, class Body, class... Totals>
HOTLOOP_INLINE void each_apart(const Team& team, Body body, Totals&... totals) {
  team.each([&](auto at) { body(at, totals...); });
  if constexpr (sizeof...(Totals) > 0) team.reduce(totals...);
}

}  // namespace hotloop::lbfgs::detail

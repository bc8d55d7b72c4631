// branch_power, as a job for teams.hpp. An item is a scenario.
#pragma once

#include "core/strided.hpp"
#include "grid/model/changes.hpp"
#include "grid/teams.hpp"

namespace hotloop::grid {

struct BranchPower {
  const Branch* branches;
  int32_t branch_count;
  double base_mva;
  Changes changes;
  int64_t scenarios;
  SpacedSource voltage;
  Sink out;

  HOTLOOP_INLINE int64_t items() const { return scenarios; }
  HOTLOOP_INLINE int64_t widest() const { return branch_count; }

  template <class Team>
  HOTLOOP_INLINE void work(int64_t scenario) const {
    const Complex128* const voltages = voltage.at<Complex128>(scenario);
    const auto set = [&](int32_t row, Branch::Powers powers, double scale) {
      const int64_t first = 2 * (scenario * branch_count + row);
      *out.at<Complex128>(first) = Complex128::of(powers.from * scale);
      *out.at<Complex128>(first + 1) = Complex128::of(powers.to * scale);
    };
    each<Team>(branch_count,
               [&](int32_t row) { set(row, branches[row].powers(voltages), base_mva); });
    Team::sync();
    const ChangeList list = changes.of(scenario);
    each<Team>(list.count, [&](int64_t i) {
      // Scaling by 0 leaves a scenario that diverged NaN throughout.
      if (const Change change = list.changes[i]; change.kind == Change::Kind::branch_out)
        set(change.first, branches[change.first].powers(voltages), 0);
    });
  }
};

}  // namespace hotloop::grid

// The host's work for the frontal engine, in its order.
#pragma once

#include "sparse/analysis/elimination.hpp"

namespace hotloop::sparse {

/// The time that a front takes on some device, in any unit.
using FrontCost = double (*)(int32_t pivots, int32_t border);

/// amalgamation.cpp: groups the pivots into fronts, and sets `order` to the columns front by front.
/// `partner` is that of Pivots.
FrontTree find_fronts(const Elimination& elimination, const std::vector<int32_t>& partner,
                      FrontCost cost_of, std::vector<int32_t>& order);

/// borders.cpp: finds each front's border in A, which is permuted to that order.
void find_borders(const Call& call, const HostMatrix& matrix, FrontTree& tree);

/// cpu/symbolic.cpp lays the fronts out in strips. cpu/tasks.cpp then cuts the tree into tasks,
/// lists their steps, and finds a place for every update.
double cost_in_strips(int32_t pivots, int32_t border);
HostFronts lay_out_strips(const HostMatrix& matrix, FrontTree tree);
void plan_tasks(HostFronts& plan);

/// gpu/layout.cpp lays them out in tiles. gpu/scheduling.cpp lists the tasks, when a plan first
/// meets a GPU.
double cost_in_tiles(int32_t pivots, int32_t border);
HostTiles lay_out_tiles(FrontTree tree);
HostTileSchedule schedule(const HostMatrix& matrix, const HostTiles& tiles);

/// Calls visit(half, row, column, source) for each entry of A that starts in a front's panel. The
/// row is a pivot's number, and the column counts from the front's first. The first half takes each
/// pivot's column from the diagonal down, and the second takes its row. Entries at or past
/// `block_end` are couplings.
template <class Visit>
void for_each_panel_entry(const HostMatrix& matrix, const Supernode& front, int32_t halves,
                          int32_t block_end, Visit visit) {
  for (int32_t half = 0; half < halves; ++half) {
    for (int32_t k = 0; k < front.pivots; ++k) {
      const int32_t pivot = front.first + k;
      for (const auto [source, other] :
           entries_of(half == 0 ? matrix.columns : matrix.rows, pivot)) {
        if (other >= pivot + half && other < block_end) visit(half, other, k, source);
      }
    }
  }
}

/// Takes the fronts in order, and calls visit(number, children, block_end) for each.
template <class Front, class Visit>
void for_each_front(const HostMatrix& matrix, const std::vector<Front>& fronts, Visit visit) {
  InterruptPoller poller;
  std::vector<int32_t> waiting;  // Fronts whose parents are still to come.
  auto block_end = matrix.block_start.begin();
  for (int32_t number = 0; number < std::ssize(fronts); ++number) {
    const Supernode& front = fronts[number];
    if (front.first == *block_end) ++block_end;
    auto children = waiting.end();
    while (children != waiting.begin() && fronts[children[-1]].parent == number) --children;
    visit(number, std::span<const int32_t>(children, waiting.end()), *block_end);
    waiting.erase(children, waiting.end());
    if (front.parent != none) waiting.push_back(number);
    poller.did(front.pivots + front.border);
  }
}

}  // namespace hotloop::sparse

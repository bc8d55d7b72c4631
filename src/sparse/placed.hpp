// Each `placed` turns a struct of vectors into the same struct of pointers. `place(vector)` says
// where an array is to be found, and may copy it there.
#pragma once

#include "sparse/solve.hpp"

namespace hotloop::sparse {

template <class Place>
Matrix placed(const HostMatrix& host, Place place) {
  const auto lines = [&](const HostLines& each) {
    return Lines{.pivot_of = place(each.pivot_of),
                 .line_of = place(each.line_of),
                 .start = place(each.start),
                 .entries = place(each.entries),
                 .mirrors = place(each.mirrors),
                 .coupling_start = place(each.coupling_start),
                 .couplings = place(each.couplings)};
  };
  return {.n = host.n,
          .nnz = host.nnz,
          .blocks = host.blocks,
          .kind = host.kind,
          .has_repeats = host.has_repeats,
          .is_half = host.is_half,
          .has_diagonal_pivots = host.has_diagonal_pivots,
          .is_odd = host.is_odd,
          .rows = lines(host.rows),
          .columns = lines(host.columns),
          .next_repeat = place(host.next_repeat),
          .block_start = place(host.block_start)};
}

template <class Place>
Structure placed(const HostStructure& host, Place place) {
  return {.n = host.n,
          .off_diagonals = host.off_diagonals,
          .origins = place(host.origins),
          .column_start = place(host.column_start),
          .row_of_off_diagonal = place(host.row_of_off_diagonal),
          .row_start = place(host.row_start),
          .row_entries = place(host.row_entries)};
}

template <class Place>
Schedule placed(const HostSchedule& host, Place place) {
  const auto program = [&]<class Index>(const BasicProgram<Owned, Index>& each) {
    return Program<Index>{each.steps, each.size, place(each.bundles), place(each.step_of)};
  };
  const auto programs = [&]<class Index>(const BasicPrograms<Owned, Index>& all) {
    return BasicPrograms<Pointer, Index>{program(all.factor), program(all.forward),
                                         program(all.backward)};
  };
  return {.wide = programs(host.wide),
          .narrow = programs(host.narrow),
          .by_blocks = {program(host.by_blocks[0]), program(host.by_blocks[1])},
          .destinations = place(host.destinations)};
}

template <class Place>
Slices placed(const HostSlices& host, Place place) {
  return {host.size, place(host.slices)};
}

template <class Place>
Tiles placed(const HostTiles& host, Place place) {
  return {.halves = host.halves,
          .count = host.count,
          .tile_rows = host.tile_rows,
          .panels_size = host.panels_size,
          .updates_size = host.updates_size,
          .vector_updates_size = host.vector_updates_size,
          .fronts = place(host.fronts),
          .border_pivots = place(host.border_pivots),
          .partner = place(host.partner)};
}

template <class Place>
TileSchedule placed(const HostTileSchedule& host, Place place) {
  return {.size = host.size,
          .tasks = place(host.tasks),
          .entries = place(host.entries),
          .contributions = place(host.contributions),
          .block_start = place(host.block_start),
          .levels = place(host.levels),
          .forward = place(host.forward),
          .backward = place(host.backward),
          .row_contributions = place(host.row_contributions)};
}

template <class Place>
Fronts placed(const HostFronts& host, Place place) {
  return {.halves = host.halves,
          .stages = host.stages,
          .most_strips = host.most_strips,
          .most_tasks = host.most_tasks,
          .factors_size = host.factors_size,
          .handed_over_size = host.handed_over_size,
          .worker_size = host.worker_size,
          .fronts = place(host.fronts),
          .block_start = place(host.block_start),
          .border_pivots = place(host.border_pivots),
          .parent_rows = place(host.parent_rows),
          .placements = place(host.placements),
          .partner = place(host.partner),
          .steps = place(host.steps),
          .tasks = place(host.tasks),
          .stage_start = place(host.stage_start)};
}

}  // namespace hotloop::sparse

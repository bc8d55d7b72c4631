// The frontal engine's plan for the CPU. ../tree.hpp should be read first.
//
// Rows are stored in strips of eight, and a strip column by column, so that a column of a strip is
// a vector and a strip is read from end to end. The pivots' rows are padded to whole strips, and a
// strip stops at the diagonal. Sizes and offsets count such columns of eight numbers.
#pragma once

#include "sparse/frontal/tree.hpp"

namespace hotloop::sparse {

inline constexpr int32_t strip_rows = 8;
static_assert(strip_rows % pair_boundary == 0);

/// The columns in the first `strips` strips of a triangle, which have 8, 16, 24 and so on.
HOTLOOP_INLINE int64_t triangle_size(int64_t strips) {
  return strip_rows / 2 * strips * (strips + 1);
}

struct Front : Supernode {
  int32_t first_placement = 0;
  int32_t placements = 0;
  int64_t panel = 0;   ///< Its offset in the factors.
  int64_t update = 0;  ///< Its offset in the memory that `is_handed_over` selects.
  /// Whether another task adds its update to the parent. If not, that is in the worker's own
  /// memory.
  bool is_handed_over = false;

  HOTLOOP_INLINE int32_t pivot_strips() const { return ceil_div(pivots, strip_rows); }
  HOTLOOP_INLINE int32_t border_strips() const { return ceil_div(border, strip_rows); }
  HOTLOOP_INLINE int32_t strips() const { return pivot_strips() + border_strips(); }

  /// Where a strip begins in one half of the panel.
  HOTLOOP_INLINE int64_t panel_offset(int32_t strip) const {
    const int32_t whole = min_of(strip, pivot_strips() - 1);
    return triangle_size(whole) + int64_t{strip - whole} * pivots;
  }

  HOTLOOP_INLINE int64_t panel_size() const { return panel_offset(strips()); }  ///< Of one half.
  HOTLOOP_INLINE int64_t update_size() const { return triangle_size(border_strips()); }

  /// The multiply-adds that eliminate one half.
  HOTLOOP_INLINE double work() const {
    const double rest = border;
    const double all = rest + pivots;
    return (all * all * all - rest * rest * rest) / 6;
  }
};

/// Where an entry of A starts out: in row `row` of a column of its front's panel.
struct Placement {
  int64_t column;
  int32_t row;
  int32_t source;
};

/// A front is opened just before it is first needed, and each child is added to it as soon as that
/// is eliminated. So the order of every sum is fixed, and few updates are held at once.
struct Step {
  enum class Action : std::uint8_t {
    open,       ///< Clear the front, and place A's entries in it.
    eliminate,  ///< Factor its panel, and compute its update.
    pass_up,    ///< Add its update to its parent.
  };

  Action action;
  int32_t front;
};

/// The steps of a connected part of the tree of fronts, which one worker can take alone.
struct Task {
  int64_t first_step = 0;
  int64_t steps = 0;
  double work = 0;
  /// Whether most of that is in fronts large enough to be shared among threads.
  bool is_divisible = false;
};

/// What it has in common with a FrontTree is described there.
template <template <class> class Array>
struct BasicFronts {
  int32_t halves = 0;
  int32_t stages = 0;
  int32_t most_strips = 0;  ///< Of any front.
  int32_t most_tasks = 0;   ///< Of any stage.
  int64_t factors_size = 0;
  int64_t handed_over_size = 0;
  int64_t worker_size = 0;

  Array<Front> fronts;
  Array<int32_t> block_start;
  Array<int32_t> border_pivots;
  Array<int32_t> parent_rows;  ///< The row of the parent that each of those is.
  Array<Placement> placements;
  Array<std::int16_t> partner;

  Array<Step> steps;
  Array<Task> tasks;  ///< Stage by stage, and the heaviest first.
  /// [stages + 1] Into `tasks`. A task needs only those of earlier stages.
  Array<int32_t> stage_start;
};

using Fronts = BasicFronts<Pointer>;
using HostFronts = BasicFronts<Owned>;

/// A front with less work than this is not shared among threads, since waking them takes as long.
inline constexpr double least_divisible_work = 2e6;

}  // namespace hotloop::sparse

// The frontal engine's plan for a GPU. ../tree.hpp should be read first.
//
// A front is cut into tiles of 32 x 32, with no regard to where its pivots end, so that most fronts
// near the leaves are a single tile. Making one tile is a task, and is one warp's work. This front
// has 70 pivots and a border of 50:
//
//          0      1      2      3
//       +------+                            d   a diagonal tile, which is factored
//    0  |  d   |                            p   a tile of the panel, which is solved against the d
//       +------+------+                         above it
//    1  |  p   |  d   |                     u   a tile of the update
//       +------+------+------+
//    2  |  p   |  p   |d:  u |              Column 2 holds the last 6 pivots, and then begins the
//       +------+------+------+----+         update. An unsymmetric front has the tiles above the
//    3  |  p   |  p   |p:  u | u  |         diagonal too.
//       +------+------+------+----+
//
// The tasks are listed so that each comes after all that it needs. Fronts are taken by levels: the
// roots are the last level, their children the one before, and so on. A level reads only the
// updates of the level before, so two buffers, used by turns, hold them all.
#pragma once

#include "sparse/frontal/tree.hpp"

namespace hotloop::sparse {

inline constexpr int32_t tile_side = 32;

/// Sizes and offsets count numbers. A half of the panel is stored by columns of tiles, each from
/// its diagonal down. A tile is dense and column-major, and so is the update, but of a symmetric
/// update each column starts at the diagonal.
struct TiledFront : Supernode {
  int32_t depth = 0;           ///< Below its root.
  int32_t first_tile_row = 0;  ///< Among those of all the fronts.
  int64_t panel = 0;           ///< Its offset in the factors.
  int64_t update = 0;          ///< Its offset in the two buffers.
  int64_t vector_update = 0;   ///< The same in a substitution, where an update is one column.

  HOTLOOP_INLINE int32_t rows() const { return pivots + border; }
  HOTLOOP_INLINE int32_t tile_rows() const { return ceil_div(rows(), tile_side); }
  HOTLOOP_INLINE int32_t pivot_tiles() const { return ceil_div(pivots, tile_side); }

  /// How many rows there are in a row of tiles, and how many pivots in a column of the panel.
  HOTLOOP_INLINE int32_t rows_in(int32_t i) const {
    return min_of(rows() - i * tile_side, tile_side);
  }
  HOTLOOP_INLINE int32_t pivots_in(int32_t j) const {
    return min_of(pivots - j * tile_side, tile_side);
  }

  /// Where tile (i, j) begins in one half of the panel.
  HOTLOOP_INLINE int64_t tile_offset(int32_t i, int32_t j) const {
    const int64_t rows_before = int64_t{j} * (rows() - (j - 1) * (tile_side / 2));
    return (rows_before + (i - j) * pivots_in(j)) * tile_side;
  }

  HOTLOOP_INLINE int64_t panel_size() const {  ///< Of one half.
    const int32_t last = pivot_tiles() - 1;
    return tile_offset(last, last) + (rows() - last * tile_side) * pivots_in(last);
  }
};

/// Where a column of an update would have its row 0.
HOTLOOP_INLINE int64_t update_column(int32_t halves, int32_t border, int64_t column) {
  return column * border - (halves == 1 ? column * (column + 1) / 2 : 0);
}

template <template <class> class Array>
struct BasicTiles {
  int32_t halves = 0;
  int32_t count = 0;      ///< Of the fronts.
  int32_t tile_rows = 0;  ///< Of all the fronts.
  int64_t panels_size = 0;
  int64_t updates_size = 0;
  int64_t vector_updates_size = 0;

  Array<TiledFront> fronts;
  Array<int32_t> border_pivots;
  Array<std::int16_t> partner;
};

/// The rows of a child's update that fall in one of its parent's rows of tiles. Both fronts have
/// their rows in the order of the pivots, so these are consecutive, from `first`. Bit r of `mask`
/// says that one of them goes to row r of the tile.
struct Overlap {
  int32_t first;
  uint32_t mask;
};

/// The part of a child's update that falls in one tile.
struct alignas(16) Contribution {
  int64_t update;
  int32_t border;
  Overlap rows;
  Overlap columns;
};

/// An entry of A, and its place in a tile.
struct alignas(8) TileEntry {
  int32_t source;
  std::int16_t row;
  std::int16_t column;
};

/// Some consecutive items of one of the schedule's lists.
struct Items {
  int32_t begin = 0;
  int32_t end = 0;
};

struct alignas(16) TileTask {
  int32_t front;
  int32_t i;
  int32_t j;
  int32_t earlier_tasks;  ///< How many there are in the levels before its own.
  Items entries;
  Items contributions;
};

/// A task of a substitution: the 32 elements of the vector that go with a row of tiles.
struct alignas(16) RowTask {
  int32_t front;
  int32_t i;
  Items contributions;  ///< Only going forward.
};

/// A child's part of a RowTask.
struct alignas(16) RowContribution {
  int64_t first;  ///< In the vector's updates.
  uint32_t mask;
};

struct alignas(16) Level {
  Items forward;
  Items backward;
};

template <template <class> class Array>
struct BasicTileSchedule {
  int32_t size = 0;  ///< The number of `tasks`.
  Array<TileTask> tasks;
  Array<TileEntry> entries;
  Array<Contribution> contributions;

  /// A substitution takes the matrix's blocks in turn, so each has its own levels.
  Array<int32_t> block_start;  ///< [blocks + 1] Into `levels`.
  Array<Level> levels;         ///< The deepest first.
  Array<RowTask> forward;
  Array<RowTask> backward;
  Array<RowContribution> row_contributions;
};

using Tiles = BasicTiles<Pointer>;
using HostTiles = BasicTiles<Owned>;
using TileSchedule = BasicTileSchedule<Pointer>;
using HostTileSchedule = BasicTileSchedule<Owned>;

}  // namespace hotloop::sparse

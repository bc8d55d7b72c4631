// What the two GPU paths of gather and scatter share. The rows to move are cut into tiles of a
// bounded size, one for each block, so that blocks have similar work at any row length. A tile is
// as many whole rows as fit, or the same piece of a few long rows. A block first turns each row's
// id into a Route, which holds the addresses to copy from and to.
#pragma once

#include "core/cuda/fault.hpp"
#include "core/cuda/launch.cuh"
#include "rows/move/move.hpp"

namespace hotloop::rows {

/// A kernel's arguments. A word is whatever the kernel moves at a time.
struct Tiles {
  static constexpr int position_bits = 48;
  static constexpr uint32_t most_cut_rows = 4;
  /// In words. With the widest, pieces are then whole cache lines.
  static constexpr int piece_alignment = 8;

  Move job;
  const bool* overwritten;
  const uint64_t* order;  ///< If not null, its low bits are the positions of the ids, as visited.
  gpu::FaultReporter faults;
  int64_t row_words = 0;
  uint32_t pieces = 0;      ///< Tiles to a row.
  uint32_t width = 0;       ///< Words of each row in a tile.
  uint32_t height = 0;      ///< Rows in a tile.
  uint32_t reciprocal = 0;  ///< 2^31 / width, rounded up.

  /// Returns how many tiles there are. Rows are cut finer until a tile is `least_fill` full, or has
  /// `most_cut_rows`.
  int64_t cut(int64_t words, int tile_words, int most_rows, double least_fill = 0) {
    row_words = words;
    // An empty row still gets a tile, to check its id.
    words = max_of<int64_t>(words, 1);
    const auto cut_into = [&](int64_t across) {
      pieces = static_cast<uint32_t>(across);
      width = across == 1 ? words : round_up(ceil_div(words, across), piece_alignment);
      height = min_of(tile_words / width, most_rows);
    };
    int64_t across = ceil_div(words, tile_words);
    for (cut_into(across); height * words < least_fill * static_cast<double>(across * tile_words) &&
                           height < most_cut_rows;)
      cut_into(++across);
    reciprocal = ceil_div(1U << 31, width);
    return ceil_div(job.lookup.count(), height) * across;
  }

  /// word / width, by a multiplication, since a GPU has no instruction for integer division.
  __device__ uint32_t row_of(uint32_t word) const { return __umulhi(2 * word, reciprocal); }
};

/// This block's tile. A row's last piece overlaps the one before it, so as to be as wide as the
/// rest. Both then write the same values there.
struct Tile {
  int64_t first_row;
  int64_t first_word;
  uint32_t rows;
  uint32_t width;  ///< That of Tiles, or 0 for empty rows.

  __device__ explicit Tile(const Tiles& tiles) {
    const uint32_t band = tiles.pieces == 1 ? blockIdx.x : blockIdx.x / tiles.pieces;
    first_row = int64_t{band} * tiles.height;
    width = min_of<int64_t>(tiles.width, tiles.row_words);
    first_word = min_of(int64_t{blockIdx.x - band * tiles.pieces} * width, tiles.row_words - width);
    rows = min_of<int64_t>(tiles.height, tiles.job.lookup.count() - first_row);
  }

  __device__ Route route(const Tiles& tiles, uint32_t row) const {
    const Lookup& lookup = tiles.job.lookup;
    int64_t i = first_row + row;
    if (tiles.order != nullptr)
      i = static_cast<int64_t>(tiles.order[i] % (uint64_t{1} << Tiles::position_bits));
    const int64_t id = lookup.ids[i];
    if (lookup.is_bad(id)) tiles.faults.report(i, id, lookup.table_rows);
    return tiles.job.route(i, id, tiles.overwritten);
  }
};

/// move_hopper.cu: for rows that are made of aligned 16-byte words, and are not converted.
void move_in_bulk(const Cuda& gpu, Tiles tiles);

}  // namespace hotloop::rows

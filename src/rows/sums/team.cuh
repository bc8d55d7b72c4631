// How a GPU's lanes lie across rows. A team is up to 32 lanes of one warp, each with a word of up
// to 16 bytes. It covers a row, or a piece of a wide one. Where rows are narrow, a warp has
// several teams:
//
//   words in a row     3                          40
//   a warp's lanes     0 1 2 | 0 1 2 | ...        0 ... 19    and in another block    20 ... 39
#pragma once

#include "core/cuda/team.cuh"

namespace hotloop::rows {

struct Teams {
  uint32_t pieces;
  uint32_t lanes;
  uint32_t per_warp;
  uint32_t reciprocal;  ///< Of `per_warp`, times 2^16.

  explicit Teams(int64_t row_words)
      : pieces(max_of<int64_t>(ceil_div(row_words, gpu::warp_size), 1)),
        lanes(max_of<int64_t>(ceil_div(row_words, pieces), 1)),
        per_warp(gpu::warp_size / lanes),
        reciprocal(ceil_div(1U << 16, per_warp)) {}

  template <class Floats>
  static Teams across(int64_t dim) {
    const int64_t words = ceil_div(dim, Floats::width);
    return Teams(Floats::is_spread ? round_up(words, gpu::warp_size) : words);
  }

  /// The most that any of a warp's teams takes of up to 32 items.
  __device__ uint32_t each_takes(uint32_t items) const {
    return (items + per_warp - 1) * reciprocal >> 16;
  }
};

/// A thread's place in its team.
struct Member {
  uint32_t team;  ///< In the warp. It is `per_warp` for the lanes that are left over.
  uint32_t lane;
  uint32_t piece;
  uint32_t word;
  uint32_t mask;

  __device__ explicit Member(const Teams& teams)
      : team(gpu::Warp::rank() / teams.lanes),
        lane(gpu::Warp::rank() - team * teams.lanes),
        piece(blockIdx.x % teams.pieces),
        word(piece * teams.lanes + lane),
        mask(~0U >> (gpu::warp_size - teams.lanes) << team * teams.lanes) {}

  /// The first column of this lane's word.
  template <class Floats>
  __device__ int64_t column() const {
    if (Floats::is_spread) return int64_t{word - lane} * Floats::width + lane;
    return int64_t{word} * Floats::width;
  }

  /// How many of a team's lanes have a word in a row of `dim`. With spread words the count goes
  /// on round the warp, for their later elements.
  template <class Floats>
  __device__ std::uint8_t lanes_in(int64_t dim) const {
    constexpr int turns = Floats::is_spread ? Floats::width : 1;
    const int64_t left = static_cast<int64_t>(uint64_t(dim) / (Floats::width / turns)) -
                         int64_t{word - lane} * turns;
    return min_of<int64_t>(max_of<int64_t>(left, 0), gpu::warp_size * turns);
  }

  /// What the team's first lane holds.
  template <class T>
  __device__ T from_leader(T value) const {
    return __shfl_sync(mask, value, gpu::Warp::rank() - lane);
  }
};

}  // namespace hotloop::rows

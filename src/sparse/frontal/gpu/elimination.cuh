// Eliminates up to 32 pivots from one tile, with a warp. Each lane holds a line of the tile in its
// registers: a row, or in a tile above the diagonal a column. For each pivot, it writes its first
// element to the panel, and subtracts a multiple of the pivot's own line from the rest.
//
// Registers cannot be indexed at run time, so each subtraction also shifts the line down by one.
// The pivot's element is then always the first, and the loop need not be unrolled:
//
//     before    a  b  c  d            pivot's line, in shared memory    1  u  v  w
//     after     b-au  c-av  d-aw
#pragma once

#include "sparse/frontal/gpu/tile.cuh"

namespace hotloop::sparse {

/// Which of a tile's pivots are the first, and the second, of a pair.
struct Pairs {
  uint32_t leaders;

  __device__ bool leads(int k) const { return (leaders >> k & 1) != 0; }
  __device__ bool follows(int k) const { return (leaders << 1 >> k & 1) != 0; }
};

template <class T>
class TileElimination {
 public:
  /// Takes the lines out of the tile, whose memory then holds those of the pivots. A line has
  /// `length` elements that matter.
  __device__ TileElimination(SharedTile<T> tile, bool by_columns, int length, Pairs pairs,
                             bool is_hermitian)
      : tile_(tile),
        by_columns_(by_columns),
        length_(length),
        pairs_(pairs),
        is_hermitian_(is_hermitian) {
#pragma unroll
    for (int j = 0; j < tile_side; ++j) line_[j] = in_tile(j);
    __syncwarp();
  }

  /// For a diagonal tile of a symmetric front. A pivot's line is its column of L.
  __device__ void factor_symmetric(PanelTile<T> lower, Pivot<T>* pivots) {
    T diagonal{};
    T second{};  // A pair's two columns of L are found together.
#pragma unroll 1
    for (int k = 0; k < lower.columns; ++k) {
      T entry = second;
      if (pairs_.leads(k)) {
        Pivot<T> pair[2];
        invert_pair(gpu::shuffle(line_[0], k), gpu::shuffle(line_[0], k + 1),
                    gpu::shuffle(line_[1], k + 1), is_hermitian_, pair);
        if (lane() == 0) pivots[k] = pair[0], pivots[k + 1] = pair[1];
        entry = divided(line_[0], pair[0].inverse_own, line_[1], pair[0].inverse_cross);
        second = divided(line_[1], pair[1].inverse_own, line_[0], pair[1].inverse_cross);
        if (lane() == k + 1) entry = {};
      } else if (!pairs_.follows(k)) {
        if (lane() == k) diagonal = line_[0];
        entry = line_[0] * single_pivot(gpu::shuffle(line_[0], k), is_hermitian_).inverse_own;
      }
      if (lane() <= k) entry = {};
      own_element(k) = entry;
      store(lower, k, entry);
      __syncwarp();
      subtract_and_shift(k, line_[0]);
    }
    if (lane() < lower.columns && !pairs_.leads(lane()) && !pairs_.follows(lane()))
      pivots[lane()] = single_pivot(diagonal, is_hermitian_);
  }

  /// For a diagonal tile of an unsymmetric front. A pivot's line is its row, not yet divided.
  __device__ void factor_general(PanelTile<T> lower, PanelTile<T> upper, Pivot<T>* pivots) {
    T diagonal{};
#pragma unroll 1
    for (int k = 0; k < lower.columns; ++k) {
      const Pivot<T> pivot = single_pivot(gpu::shuffle(line_[0], k), false);
      if (lane() == k) {
        for_each_run(k, [&](int first) {
          Run<T> run;
#pragma unroll
          for (int j = 0; j < Run<T>::size; ++j) run.at[j] = line_[first + j];
          run_at(pivots_line(k) + first) = run;
        });
        diagonal = line_[0];
      }
      __syncwarp();
      const bool is_later = lane() > k && lane() < length_;
      const T entry = is_later ? line_[0] * pivot.inverse_own : T{};
      store(lower, k, entry);
      store(upper, k, is_later ? own_element(k) * pivot.inverse_own : T{});
      subtract_and_shift(k, entry);
    }
    if (lane() < lower.columns) pivots[lane()] = single_pivot(diagonal, false);
  }

  /// For a tile that is beside a factored diagonal one. The pivots' lines are the columns of that,
  /// in the other half of the panel.
  __device__ void solve(PanelTile<T> target, PanelTile<T> diagonal, const Pivot<T>* pivots) {
    diagonal.template copy_columns<4>(0, target.columns, [&](int k) { return &own_element(k); });
    gpu::commit_copies();
    const Pivot<T>& own = pivots[min_of(lane(), target.columns - 1)];
    const T inverse_own = own.inverse_own;
    const T inverse_cross = own.inverse_cross;
    gpu::await_copies<0>();
    __syncwarp();

    T previous{};
#pragma unroll 1
    for (int k = 0; k < target.columns; ++k) {
      const T inverse = gpu::shuffle(inverse_own, k);
      T entry = line_[0] * inverse;
      if (pairs_.leads(k) || pairs_.follows(k))
        entry = divided(line_[0], inverse, pairs_.leads(k) ? line_[1] : previous,
                        gpu::shuffle(inverse_cross, k));
      store(target, k, entry);
      previous = line_[0];
      subtract_and_shift(k, line_[0]);
    }
  }

  /// Puts what is left of the lines back in the tile, after this many pivots.
  __device__ void put_back(int pivots) const {
    __syncwarp();
#pragma unroll
    for (int j = 0; j < tile_side - 1; ++j) {
      if (pivots + j < length_) in_tile(pivots + j) = line_[j];
    }
  }

 private:
  // The lines get shorter, and their ends are skipped in groups of this many elements.
  static constexpr int group = 8;

  __device__ static int lane() { return gpu::Warp::rank(); }
  __device__ T& in_tile(int j) const { return by_columns_ ? tile_(j, lane()) : tile_(lane(), j); }

  // A pivot's line is stored shifted as the others are by then.
  __device__ T* pivots_line(int k) const { return tile_.data + k * tile_side; }
  __device__ T& own_element(int k) const { return pivots_line(k)[(lane() - k) & (tile_side - 1)]; }

  __device__ static void store(PanelTile<T> tile, int k, T entry) {
    if (lane() < tile.rows) tile(lane(), k) = entry;
  }

  __device__ static T divided(T own, T inverse_own, T partners, T inverse_cross) {
    T entry = own * inverse_own;
    add_product(entry, partners, inverse_cross);
    return entry;
  }

  template <class Body>
  __device__ void for_each_run(int k, Body body) const {
#pragma unroll
    for (int first = 0; first < tile_side; first += group) {
      if (first >= length_ - k) break;
#pragma unroll
      for (int j = 0; j < group; j += Run<T>::size) body(first + j);
    }
  }

  __device__ void subtract_and_shift(int k, T multiple) {
    for_each_run(k, [&](int first) {
      const Run<T> run = run_at(pivots_line(k) + first);
#pragma unroll
      for (int j = first == 0 ? 1 : 0; j < Run<T>::size; ++j) {
        T element = line_[first + j];
        subtract_product(element, multiple, conjugate_if(is_hermitian_, run.at[j]));
        line_[first + j - 1] = element;
      }
    });
  }

  const SharedTile<T> tile_;
  const bool by_columns_;
  const int length_;
  const Pairs pairs_;
  const bool is_hermitian_;
  T line_[tile_side];
};

}  // namespace hotloop::sparse

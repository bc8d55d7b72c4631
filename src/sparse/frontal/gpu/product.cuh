// Subtracts products of panel tiles from a tile, with a warp. Nearly all the arithmetic of a large
// front is here.
//
// A lane holds 4 x 8 of the tile's sums in registers, so it makes 32 products from 12 numbers. The
// two operands come through the tile's shared memory in slabs of 8 pivots, and one slab is copied
// while the one before it is multiplied.
#pragma once

#include "sparse/frontal/gpu/tile.cuh"

namespace hotloop::sparse {

inline constexpr int slab_pivots = pair_boundary;

template <class T>
class TileProduct {
 public:
  /// Takes the sums out of the tile, whose memory then holds two slabs.
  __device__ explicit TileProduct(SharedTile<T> tile) : tile_(tile) {
    for_each_sum([&](T& sum, int row, int column) { sum = tile_(row, column); });
    __syncwarp();
  }

  /// Starts to copy slab number `slab`, whose pivots begin at column `first` of these tiles.
  __device__ void start_loading(int32_t slab, PanelTile<T> left, PanelTile<T> right,
                                int first) const {
    left.template copy_columns<slab_pivots>(first, slab_pivots,
                                            [&](int k) { return operand(slab, 0, k) + lane(); });
    right.template copy_columns<slab_pivots>(first, slab_pivots,
                                             [&](int k) { return operand(slab, 1, k) + lane(); });
  }

  /// Multiplies a slab's right operand by D. Lane l takes 8 rows of column l % 8, and gives that
  /// column of D, with its partner's distance. It starts at another row than its neighbours, for
  /// another bank.
  __device__ void scale(int32_t slab, T own, T cross, int partner, bool is_hermitian) const {
    T* const column = operand(slab, 1, lane() % slab_pivots) + lane() / slab_pivots * slab_pivots;
    const auto row = [](int i) { return (lane() + i) % slab_pivots; };
    __syncwarp();
    T weights[slab_pivots];
#pragma unroll
    for (int i = 0; i < slab_pivots; ++i) weights[i] = column[row(i)] * own;
    if (partner != 0) {
#pragma unroll
      for (int i = 0; i < slab_pivots; ++i)
        add_product(weights[i], column[partner * tile_side + row(i)], cross);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < slab_pivots; ++i) column[row(i)] = conjugate_if(is_hermitian, weights[i]);
  }

  __device__ void subtract(int32_t slab) {
    __syncwarp();
#pragma unroll 2
    for (int k = 0; k < slab_pivots; ++k) {
      Run<T> left[rows / run];
#pragma unroll
      for (int a = 0; a < rows; a += run) left[a / run] = run_at(operand(slab, 0, k) + row_of(a));
#pragma unroll
      for (int b = 0; b < columns; b += run) {
        const Run<T> right = run_at(operand(slab, 1, k) + column_of(b));
#pragma unroll
        for (int c = 0; c < run; ++c) {
#pragma unroll
          for (int a = 0; a < rows; ++a)
            subtract_product(sums_[b + c][a], left[a / run].at[a % run], right.at[c]);
        }
      }
    }
    __syncwarp();
  }

  __device__ void put_back() {
    for_each_sum([&](T& sum, int row, int column) { tile_(row, column) = sum; });
    __syncwarp();
  }

 private:
  static constexpr int rows = 4;
  static constexpr int columns = 8;
  static constexpr int run = Run<T>::size;
  static constexpr int row_lanes = tile_side / rows;
  static constexpr int column_lanes = tile_side / columns;

  __device__ static int lane() { return gpu::Warp::rank(); }

  // Neighbouring lanes load neighbouring runs, which have no bank in common.
  __device__ static int row_of(int a) {
    return (a / run * row_lanes + lane() % row_lanes) * run + a % run;
  }
  __device__ static int column_of(int b) {
    return (b / run * column_lanes + lane() / row_lanes) * run + b % run;
  }

  __device__ T* operand(int32_t slab, int side, int k) const {
    return tile_.data + ((slab % 2 * 2 + side) * slab_pivots + k) * tile_side;
  }

  template <class Visit>
  __device__ void for_each_sum(Visit visit) {
#pragma unroll
    for (int b = 0; b < columns; ++b) {
#pragma unroll
      for (int a = 0; a < rows; ++a) visit(sums_[b][a], row_of(a), column_of(b));
    }
  }

  const SharedTile<T> tile_;
  T sums_[columns][rows];
};

}  // namespace hotloop::sparse

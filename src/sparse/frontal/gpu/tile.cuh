// One matrix's factors in tiles (see tiles.hpp), and a warp's copy of a tile in shared memory.
#pragma once

#include "core/cuda/ptx.cuh"
#include "core/cuda/signals.cuh"
#include "sparse/frontal/pivot.hpp"
#include "sparse/solve.hpp"

namespace hotloop::sparse {

static_assert(tile_side == gpu::warp_size && tile_side % pair_boundary == 0);

/// The most numbers that one instruction loads or stores.
template <class T>
struct alignas(16) Run {
  static constexpr int size = 16 / sizeof(T);
  T at[size];
};

template <class T>
__device__ Run<T>& run_at(T* aligned) {
  return *reinterpret_cast<Run<T>*>(aligned);
}

/// A tile in shared memory. Its columns are padded, so lanes may run along a row or down a column
/// with no bank conflict.
template <class T>
struct SharedTile {
  static constexpr int pitch = tile_side + 1;
  static constexpr int size = pitch * tile_side;

  T* data;

  __device__ T& operator()(int row, int column) const { return data[column * pitch + row]; }
};

/// A tile of a panel, in global memory.
template <class T>
struct PanelTile {
  T* data;
  int rows;
  int columns;

  __device__ T& operator()(int row, int column) const { return data[column * rows + row]; }

  /// Each lane starts copying its elements of `count` columns to `place(k)`, where k counts from
  /// the first. It gets zeros where the tile has none.
  template <int Unrolled, class Place>
  __device__ void copy_columns(int first, int count, Place place) const {
    const int existing = gpu::Warp::rank() < rows ? columns - first : 0;
    const T* source = &(*this)(gpu::Warp::rank(), first);
#pragma unroll Unrolled
    for (int k = 0; k < count; ++k, source += rows)
      gpu::copy_async_cached(place(k), source, k < existing);
  }
};

/// The panels are followed by the pivots.
template <class T>
class Panels {
 public:
  HOTLOOP_INLINE static int64_t size(const Uploaded& plan) {
    constexpr int64_t pivot_size = sizeof(Pivot<T>) / sizeof(T);
    return round_up(plan.tiles.panels_size + plan.matrix.n * pivot_size, tile_side);
  }

  __device__ Panels(const Solve& job, int64_t matrix)
      : job_(job), matrix_(matrix), panels_(static_cast<T*>(job.kept) + matrix * size(job.plan)) {}

 protected:
  __device__ const Tiles& tiles() const { return job_.plan.tiles; }
  __device__ const TileSchedule& schedule() const { return job_.plan.tile_schedule; }

  /// Whether U is the conjugate transpose of L.
  __device__ bool is_hermitian() const {
    return tiles().halves == 1 && job_.plan.matrix.conjugates();
  }

  __device__ PanelTile<T> panel(const TiledFront& front, int half, int32_t i, int32_t j) const {
    return {panels_ + front.panel + (half == 0 ? 0 : front.panel_size()) + front.tile_offset(i, j),
            front.rows_in(i), front.pivots_in(j)};
  }

  __device__ Pivot<T>& pivot(int32_t number) const {
    return reinterpret_cast<Pivot<T>*>(panels_ + tiles().panels_size)[number];
  }

  /// Whether this lane's row of a tile is in a mask of an Overlap, and how many before it are.
  __device__ static bool has_lane(uint32_t mask) { return (mask >> gpu::Warp::rank() & 1) != 0; }
  __device__ static int lanes_before(uint32_t mask) {
    return __popc(mask & ((1U << gpu::Warp::rank()) - 1));
  }

  const Solve& job_;
  const int64_t matrix_;

 private:
  T* const panels_;
};

}  // namespace hotloop::sparse

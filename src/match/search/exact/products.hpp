// The CPU's tile of one-pixel scores, which the searches of maps and of banks share. Only
// *.cpu.cpp files include it.
#pragma once

#include "core/simd/vec.hpp"
#include "match/search/exact/nearest.hpp"

namespace hotloop::match {
inline namespace HOTLOOP_ISA {

template <bool Distance, int Queries, int Vectors>
void multiply(const float* queries, int64_t channels, auto keys, float* tile, int64_t pitch) {
  using Floats = simd::Vec<float>;
  for (int64_t first = 0; first == 0 || first < channels; first += block_depth) {
    Floats sums[Queries][Vectors] = {};
    const int64_t end = min_of(first + block_depth, channels);
#pragma GCC unroll 2
    for (int64_t k = first; k < end; ++k) {
#pragma GCC unroll 6
      for (int i = 0; i < Queries; ++i) {
        const Floats a = simd::broadcast(queries[i * channels + k]);
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) {
          const Floats b = simd::load(keys(k, j));
          sums[i][j] =
              Distance ? simd::fused(a - b, a - b, sums[i][j]) : simd::fused(a, b, sums[i][j]);
        }
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < Queries; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        float* const sum = tile + i * pitch + j * simd::lanes<float>;
        simd::store(sum, first == 0 ? sums[i][j] : simd::load(sum) + sums[i][j]);
      }
    }
  }
}

/// Fills `Queries` rows of a tile with their dot products, or squared distances, to `Vectors`
/// vectors of keys. The queries lie one after another, and `keys(channel, vector)` points to one
/// channel of a vector's keys. Every pair is summed in the same order, whatever the tile's shape.
template <int Queries, int Vectors>
void multiply(bool distance, const float* queries, int64_t channels, auto keys, float* tile,
              int64_t pitch) {
  distance ? multiply<true, Queries, Vectors>(queries, channels, keys, tile, pitch)
           : multiply<false, Queries, Vectors>(queries, channels, keys, tile, pitch);
}

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::match

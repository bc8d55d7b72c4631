// What the prefilter's two kernels share with each other, and ask of a search.
//
// The prefilter is a matrix product whose result is never stored. In one step, a block multiplies
// 16 strips of eight queries by 16 or 32 strips of eight keys, and tests that tile of sums while it
// is in registers. Each of eight warps holds two query strips of the tile. The operands pass
// through shared memory in stages of one channel block each.
//
// The kernels only move and multiply. Which tiles there are, and what is done with their sums, is
// up to a class `Tiles`: patch_tiles.cuh has that of `nearest`, and index/bank_tiles.cuh that of
// an Index. It is a cursor over one block's steps, with these members:
//
//   Filter, Notes              the kernel's argument, and what a test needs in shared memory
//   shifts, key_strips         the shape of a stage; see Strips
//   blocks(gpu, filter)        how many blocks share the steps
//   stages(filter)             how many stages make a step
//   more(), advance()          the cursor
//   is_complete()              false for a step that only prepares later ones, and has no test
//   position(filter, keys, rank), copy(...), copy_notes(...)
//                              where one of 128 threads copies the queries or the keys from
//   Carry                      what a thread adds to its sums from earlier steps
//   test(filter, notes, warp, sums)
#pragma once

#include "core/config.hpp"
#include "core/cuda/ptx.cuh"
#include "core/cuda/team.cuh"

namespace hotloop::match {

/// The float16 copies are stored and multiplied in blocks of this many channels, which fill 128
/// bytes. A copy is [channel blocks, positions, 8] chunks of 16 bytes.
inline constexpr int channel_block_width = 64;

/// A strip is this many consecutive positions: the unit in which the prefilter loads them.
inline constexpr int strip_width = 8;

inline constexpr int tile_strips = 16;
inline constexpr int tile_side = tile_strips * strip_width;
inline constexpr int prefilter_warps = tile_strips / 2;

/// A thread's part of a tile, in the tensor cores' order: [key strip][query strip][key]. Lane l has
/// query l / 4 of each of its warp's two strips, and the two keys from l % 4 * 2 of every key
/// strip.
template <int KeyStrips>
using Sums = float[KeyStrips * 4];

/// One channel block of a tile's query strips, or of its key strips. A stage is multiplied `Shifts`
/// times, a position further on each time, so its strips are loaded that much longer.
template <int Count, int Shifts>
struct alignas(1024) Strips {
  static constexpr int pixels = strip_width + Shifts - 1;

  uint4 chunks[Count * pixels * 8];

  /// The chunks are swizzled, so that the same chunk of eight consecutive pixels lies in different
  /// banks. It is the pattern that Hopper's tensor cores expect.
  __device__ uint4* at(int strip, int pixel, int chunk) {
    const int row = strip * pixels + pixel;
    return chunks + row * 8 + (chunk ^ row % 8);
  }

  /// Starts copying one chunk of each of a strip's pixels, or writes zeros. Eight threads together
  /// copy the strip.
  __device__ void copy(int strip, int chunk, const uint4* first_pixel, bool present = true) {
#pragma unroll
    for (int pixel = 0; pixel < pixels; ++pixel)
      gpu::copy_async(at(strip, pixel, chunk), first_pixel + pixel * 8 + chunk, present);
  }
};

template <int KeyStrips, int Shifts>
struct Stage {
  Strips<tile_strips, Shifts> queries;
  Strips<KeyStrips, Shifts> keys;
};

template <class Tiles>
using StageOf = Stage<Tiles::key_strips, Tiles::shifts>;

/// The Carry of steps that share no work.
struct NoCarry {
  __device__ static void add_to(auto&) {}
};

/// Runs all of a filter's tiles. Each kernel's file instantiates these for both kinds of filter.
template <class Filter>
void prefilter_anywhere(const Cuda& gpu, const Filter& filter);
template <class Filter>
void prefilter_on_hopper(const Cuda& gpu, const Filter& filter);

template <class Filter>
void prefilter(const Cuda& gpu, const Filter& filter) {
  if constexpr (config::hopper) {
    if (gpu.hopper) return prefilter_on_hopper(gpu, filter);
  }
  prefilter_anywhere(gpu, filter);
}

}  // namespace hotloop::match

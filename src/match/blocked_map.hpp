// A float32 copy of a map with each pixel's channels side by side. In a planar map they are far
// apart, and at a scattered position each would cost a trip to memory.
#pragma once

#include "core/arena.hpp"
#include "core/backend.hpp"
#include "match/maps.hpp"

namespace hotloop::match {

/// The channels are split into channel blocks, and the last is padded with zeros.
struct BlockedMap {
  static constexpr int widest = 32;

  enum class Order : std::uint8_t { block_major, pixel_major };

  Map map;
  int width = 4;  ///< 4, 8, 16 or 32 channels.
  int64_t block_stride;
  int64_t pixel_stride;
  PerItem<float> data = {};

  HOTLOOP_INLINE BlockedMap(const Map& map, Order order) : map(map) {
    while (width < min_of<int64_t>(map.channels, widest)) width *= 2;
    block_stride = order == Order::block_major ? int64_t{map.pixels()} * width : width;
    pixel_stride = order == Order::block_major ? width : count() * width;
  }

  HOTLOOP_INLINE int64_t count() const { return ceil_div(map.channels, width); }
  void take_memory(Arena& arena) { data = take_each<float>(arena, count() * width * map.pixels()); }
  HOTLOOP_INLINE float* at(int64_t channel_block, int32_t pixel) const {
    return data + channel_block * block_stride + pixel * pixel_stride;
  }
};

/// Makes the copy.
template <Isa isa>
void take(Cpu<isa> cpu, const BlockedMap& channel_blocks);
void take(const Cuda& gpu, const BlockedMap& channel_blocks);

}  // namespace hotloop::match

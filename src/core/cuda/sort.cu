// CUB's radix sort, confined to this file because its header is slow to compile.
#include <cub/device/device_radix_sort.cuh>

#include "core/cuda/runtime.hpp"
#include "core/sort.hpp"

namespace hotloop {
namespace {

// With no scratch, CUB only reports how much it needs.
void radix_sort(const Cuda& gpu, SortBuffers& buffers) {
  cub::DoubleBuffer keys(buffers.keys, buffers.spare_keys);
  cub::DoubleBuffer positions(buffers.positions, buffers.spare_positions);
  gpu::check(
      cub::DeviceRadixSort::SortPairs(buffers.scratch, buffers.scratch_bytes, keys, positions,
                                      buffers.count, 0, buffers.key_bits, gpu.stream),
      "sorting");
  buffers.keys = keys.Current();
  buffers.spare_keys = keys.Alternate();
  buffers.positions = positions.Current();
  buffers.spare_positions = positions.Alternate();
}

}  // namespace

SortBuffers take_sort_buffers(const Cuda& gpu, Arena& arena, int64_t count, uint64_t largest_key) {
  SortBuffers buffers(arena, count, largest_key);
  radix_sort(gpu, buffers);
  buffers.scratch = arena.take<char>(static_cast<int64_t>(buffers.scratch_bytes));
  return buffers;
}

void sort(const Cuda& gpu, SortBuffers& buffers) { radix_sort(gpu, buffers); }

}  // namespace hotloop

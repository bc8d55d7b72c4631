// CUB's radix sort, confined to this file because its header is slow to compile.
#include <cub/device/device_radix_sort.cuh>

#include "core/cuda/runtime.hpp"
#include "core/sort.hpp"

namespace hotloop {

SortBuffers take_sort_buffers(const Cuda& gpu, Arena& arena, int64_t count) {
  SortBuffers buffers(arena, count);
  sort(gpu, buffers, 64);  // With no scratch, CUB only reports how much it needs.
  buffers.scratch = arena.take<char>(static_cast<int64_t>(buffers.scratch_bytes));
  return buffers;
}

void sort(const Cuda& gpu, SortBuffers& buffers, int key_bits) {
  cub::DoubleBuffer words(buffers.words, buffers.spare);
  gpu::check(cub::DeviceRadixSort::SortKeys(buffers.scratch, buffers.scratch_bytes, words,
                                            buffers.count, 64 - key_bits, 64, gpu.stream),
             "sorting");
  buffers.words = words.Current();
  buffers.spare = words.Alternate();
}

}  // namespace hotloop

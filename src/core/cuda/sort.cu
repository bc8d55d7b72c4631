// CUB's radix sort, confined to this file because its header is slow to compile. A few words are
// sorted by counting instead: every block reads them all, and a warp then places one, by counting
// those that go before it.
#include <cub/device/device_radix_sort.cuh>
#include <utility>

#include "core/cuda/team.cuh"
#include "core/sort.hpp"

namespace hotloop {
namespace {

// Counting is quadratic, but up to here it is quicker than a radix sort's passes.
constexpr int most_counted_words = 4096;

__global__ void __launch_bounds__(gpu::largest_block)
    place_by_counting(const uint64_t* words, uint64_t* sorted, int count, int spare_bits) {
  __shared__ uint64_t keys[most_counted_words];
  for (int i = threadIdx.x; i < count; i += gpu::largest_block) keys[i] = words[i] >> spare_bits;
  __syncthreads();

  const int64_t own = gpu::Warp::number();
  if (own >= count) return;
  const uint64_t key = keys[own];
  int before = 0;
  for (int i = gpu::Warp::rank(); i < count; i += gpu::warp_size)
    before += keys[i] < key || (keys[i] == key && i < own);
  before = __reduce_add_sync(~0U, before);
  if (gpu::Warp::rank() == 0) sorted[before] = words[own];
}

}  // namespace

SortBuffers take_sort_buffers(const Cuda& gpu, Arena& arena, int64_t count) {
  SortBuffers buffers(arena, count);
  if (count <= most_counted_words) return buffers;
  sort(gpu, buffers, 64);  // With no scratch, CUB only reports how much it needs.
  buffers.scratch = arena.take<char>(static_cast<int64_t>(buffers.scratch_bytes));
  return buffers;
}

void sort(const Cuda& gpu, SortBuffers& buffers, int key_bits) {
  if (buffers.count <= most_counted_words) {
    gpu::launch(gpu, place_by_counting,
                gpu::grid_for(buffers.count * gpu::warp_size, gpu::largest_block), buffers.words,
                buffers.spare, static_cast<int>(buffers.count), 64 - key_bits);
    return std::swap(buffers.words, buffers.spare);
  }
  cub::DoubleBuffer words(buffers.words, buffers.spare);
  gpu::check(cub::DeviceRadixSort::SortKeys(buffers.scratch, buffers.scratch_bytes, words,
                                            buffers.count, 64 - key_bits, 64, gpu.stream),
             "sorting");
  buffers.words = words.Current();
  buffers.spare = words.Alternate();
}

}  // namespace hotloop

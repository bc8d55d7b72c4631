// A stable radix sort of 64-bit words by their highest bits, on either back end. The lower bits
// carry whatever goes with the key.
#pragma once

#include "core/arena.hpp"
#include "core/backend.hpp"

namespace hotloop {

/// The input goes in `words`, which the sort leaves pointing at the result.
struct SortBuffers {
  uint64_t* words;
  uint64_t* spare;
  int64_t count;
  char* scratch = nullptr;
  std::size_t scratch_bytes = 0;

  SortBuffers(Arena& arena, int64_t count)
      : words(arena.take<uint64_t>(count)), spare(arena.take<uint64_t>(count)), count(count) {}
};

SortBuffers take_sort_buffers(int threads, Arena& arena, int64_t count);
SortBuffers take_sort_buffers(const Cuda& gpu, Arena& arena, int64_t count);

void sort(int threads, SortBuffers& buffers, int key_bits);
void sort(const Cuda& gpu, SortBuffers& buffers, int key_bits);

/// For code that is written once for both back ends.
template <Isa isa>
SortBuffers take_sort_buffers(Cpu<isa> cpu, Arena& arena, int64_t count) {
  return take_sort_buffers(cpu.threads, arena, count);
}

template <Isa isa>
void sort(Cpu<isa> cpu, SortBuffers& buffers, int key_bits) {
  sort(cpu.threads, buffers, key_bits);
}

}  // namespace hotloop

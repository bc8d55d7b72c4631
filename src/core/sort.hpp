// A stable radix sort of keys with their original positions, on either back end.
#pragma once

#include "core/arena.hpp"
#include "core/backend.hpp"

namespace hotloop {

/// Two pairs of arrays that the sort's passes go back and forth between. The input goes in `keys`
/// and `positions`; the sort leaves those two pointing at the result.
struct SortBuffers {
  uint64_t* keys;
  int64_t* positions;
  uint64_t* spare_keys;
  int64_t* spare_positions;
  int64_t count;
  int key_bits;  ///< Only this many low bits are compared.
  char* scratch = nullptr;
  std::size_t scratch_bytes = 0;

  SortBuffers(Arena& arena, int64_t count, uint64_t largest_key);
};

SortBuffers take_sort_buffers(int threads, Arena& arena, int64_t count, uint64_t largest_key);
SortBuffers take_sort_buffers(const Cuda& gpu, Arena& arena, int64_t count, uint64_t largest_key);

void sort(int threads, SortBuffers& buffers);
void sort(const Cuda& gpu, SortBuffers& buffers);

}  // namespace hotloop

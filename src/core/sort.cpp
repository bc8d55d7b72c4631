// A radix sort on a CPU, from the least significant digit up. The words are split into slices,
// about one for each thread, and each pass has three steps:
//
//   1. Each thread counts the digits in its slice.
//   2. A running sum, by digit and then by slice, turns the counts into places in the output.
//   3. Each thread moves its slice's words to those places, in order.
//
// A stable sort has only one right answer, so the number of threads cannot change the result. A
// pass reads the words twice and writes them once, and those scattered writes are its main cost.
#include "core/sort.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/parallel.hpp"

namespace hotloop {
namespace {

int64_t slice_length(int threads, int64_t count) {
  return max_of(ceil_div(count, threads), grain_for(sizeof(uint64_t)));
}

// Wider digits mean fewer passes, but more counts to add up and more cache lines being written at
// once. So a slice should have a line of words for each digit, and those lines should fit in L2.
int most_digit_bits(int threads, int64_t count) {
  constexpr int least = 8, most = 13;
  const auto lines = static_cast<uint64_t>(min_of(slice_length(threads, count), count) / 8);
  return std::clamp(static_cast<int>(std::bit_width(lines)) - 1, least, most);
}

}  // namespace

SortBuffers take_sort_buffers(int threads, Arena& arena, int64_t count) {
  SortBuffers buffers(arena, count);
  const int64_t bytes = ceil_div(count, slice_length(threads, count)) * 8
                        << most_digit_bits(threads, count);
  buffers.scratch = arena.take<char>(bytes);
  buffers.scratch_bytes = bytes;
  return buffers;
}

void sort(int threads, SortBuffers& buffers, int key_bits) {
  const int64_t length = slice_length(threads, buffers.count);
  const int64_t slices = ceil_div(buffers.count, length);
  const int digit_bits =
      ceil_div(key_bits, ceil_div(key_bits, most_digit_bits(threads, buffers.count)));
  const int64_t digits = int64_t{1} << digit_bits;
  auto* const cursors = reinterpret_cast<int64_t*>(buffers.scratch);

  for (int shift = 64 - key_bits; shift < 64; shift += digit_bits) {
    const SortBuffers pass = buffers;
    const auto digit_of = [=](int64_t i) { return (pass.words[i] >> shift) & (digits - 1); };
    parallel_for(threads, pass.count, length, [=](Piece slice) {
      int64_t* counts = cursors + slice.begin / length * digits;
      std::fill_n(counts, digits, 0);
      for (int64_t i = slice.begin; i < slice.end; ++i) ++counts[digit_of(i)];
    });
    int64_t start = 0;
    for (int64_t digit = 0; digit < digits; ++digit) {
      for (int64_t slice = 0; slice < slices; ++slice) {
        start += std::exchange(cursors[slice * digits + digit], start);
      }
    }
    parallel_for(threads, pass.count, length, [=](Piece slice) {
      int64_t* cursor = cursors + slice.begin / length * digits;
      for (int64_t i = slice.begin; i < slice.end; ++i)
        pass.spare[cursor[digit_of(i)]++] = pass.words[i];
    });
    std::swap(buffers.words, buffers.spare);
  }
}

}  // namespace hotloop

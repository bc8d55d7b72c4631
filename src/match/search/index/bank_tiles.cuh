// The prefilter's tiles for a bank: 128 queries by 256 slots. exact/prefilter.cuh explains tiles,
// steps and stages, and filter.cuh the test.
//
// Blocks take the tiles in turn, down a band of queries and then along the slots. The band stays in
// L2, and the blocks that share a tile's keys load them at about the same time.
#pragma once

#include "match/search/index/filter.cuh"

namespace hotloop::match {

class BankTiles {
 public:
  using Filter = BankFilter;
  using Carry = NoCarry;
  static constexpr int shifts = 1;
  static constexpr int key_strips = slot_group / strip_width;

  struct alignas(16) Notes {
    Bar bars[tile_side];
    float terms[slot_group];
  };

  __device__ explicit BankTiles(const Filter& filter)
      : rows_(ceil_div(filter.count, tile_side)),
        columns_((filter.end - filter.begin) / slot_group) {}

  static int blocks(const Cuda& gpu, const Filter&) { return gpu.multiprocessors; }
  __device__ static int stages(const Filter& filter) { return filter.channel_blocks; }
  __device__ static bool is_complete() { return true; }
  __device__ bool more() const { return number_ < rows_ * columns_; }
  __device__ void advance() { number_ += gridDim.x; }

  /// The tile's first slot, or its first query.
  __device__ int32_t position(const Filter& filter, bool keys, int = 0) const {
    const uint32_t top = number_ / (band * columns_) * band;
    const uint32_t in_band = number_ - top * columns_, height = min_of(rows_ - top, band);
    return static_cast<int32_t>(keys ? filter.begin + in_band / height * slot_group
                                     : (top + in_band % height) * tile_side);
  }

  __device__ static void copy(const Filter& filter, bool keys, int32_t position, int stage,
                              int rank, Stage<key_strips, shifts>& to) {
    const int strip = rank / 8, chunk = rank % 8;
    const int32_t first = position + strip * strip_width;
    if (!keys) {
      return to.queries.copy(strip, chunk,
                             filter.halves + (int64_t{stage} * filter.group_size + first) * 8,
                             first < filter.count);
    }
    const Bank& bank = filter.job.bank;
    const uint4* const from =
        static_cast<const uint4*>(bank.halves) + (int64_t{stage} * bank.slots + first) * 8;
    to.keys.copy(strip, chunk, from);
    to.keys.copy(strip + tile_strips, chunk, from + tile_side * 8);
  }

  __device__ static void copy_notes(const Filter& filter, bool keys, int32_t position, int rank,
                                    Notes& to) {
    if (rank >= sizeof to.terms / 16) return;
    if (keys) return gpu::copy_async(to.terms + 4 * rank, filter.terms + position + 4 * rank);
    gpu::copy_async(to.bars + 2 * rank, filter.bars + position + 2 * rank);
  }

  /// A `row` is one of a lane's two queries, and `n` one of its 64 keys.
  __device__ void test(const Filter& filter, const Notes& notes, int warp,
                       Sums<key_strips>& sums) const {
    const int query = 2 * warp * strip_width + gpu::Warp::rank() / 4,
              key = gpu::Warp::rank() % 4 * 2;
    const Bar bars[2] = {notes.bars[query], notes.bars[query + strip_width]};
    float highest[2] = {-infinity<float>, -infinity<float>};
#pragma unroll
    for (int n = 0; n < 2 * key_strips; ++n) {
      const float term = notes.terms[key + offset_of(n)];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        at(sums, row, n) = fmaf(bars[row].weight, term, at(sums, row, n));
        highest[row] = fmaxf(highest[row], at(sums, row, n));
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (highest[row] >= bars[row].height) {
        list(filter, position(filter, false) + query + row * strip_width,
             position(filter, true) + key, bars[row].height,
             [&](int n) { return at(sums, row, n); });
      }
    }
  }

 private:
  // Tiles down a band. More read the bank less often, but the band's queries must stay in L2.
  static constexpr uint32_t band = 16;

  __device__ static constexpr int offset_of(int n) { return n / 2 * strip_width + n % 2; }
  __device__ static float& at(Sums<key_strips>& sums, int row, int n) {
    return sums[n / 2 * 4 + 2 * row + n % 2];
  }

  // `upper(n)` by a tree of selections, since an array that is indexed at run time cannot stay in
  // registers.
  template <int First, int Count>
  __device__ static float pick(int n, auto upper) {
    if constexpr (Count == 1) {
      return upper(First);
    } else {
      const float low = pick<First, Count / 2>(n, upper);
      const float high = pick<First + Count / 2, Count / 2>(n, upper);
      return (n & Count / 2) != 0 ? high : low;
    }
  }

  __device__ static void list(const Filter& filter, int32_t query, int32_t slot, float height,
                              auto upper) {
    uint64_t passed = 0;
#pragma unroll
    for (int n = 0; n < 2 * key_strips; ++n) {
      if (upper(n) >= height) passed |= uint64_t{1} << n;
    }
    const uint32_t place = atomicAdd(&filter.infos[query].listed, __popcll(passed));
    if (place + __popcll(passed) > filter.most_listed) {
      // Exactly one thread takes a list past its end.
      if (place <= filter.most_listed)
        filter.overflowed[atomicAdd(filter.overflow_counts + filter.round, 1)] = query;
      return;
    }
#pragma unroll 1
    for (Listed* to = filter.list_of(query) + place; passed != 0; passed &= passed - 1) {
      const int n = __ffsll(static_cast<long long>(passed)) - 1;
      *to++ = {pick<0, 2 * key_strips>(n, upper), slot + offset_of(n)};
    }
  }

  uint32_t rows_;
  uint32_t columns_;
  uint32_t number_ = blockIdx.x;
};

void with_tiles_for(const BankFilter&, auto body) { body.template operator()<BankTiles>(); }

}  // namespace hotloop::match

// Steering the cache: asking for rows before they are needed, and writing past it.
#pragma once

#include "core/simd/vec.hpp"

namespace hotloop::simd {
inline namespace HOTLOOP_ISA {

inline constexpr int cache_line = 64;

// How far ahead to ask for memory: enough to cover its latency, little enough to stay in L1.
inline constexpr int64_t prefetch_bytes = 4096;

/// Asks for the line that holds an address, which need not be valid.
HOTLOOP_INLINE void prefetch(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");  // Or else g++ deletes calls to a function that only prefetches.
}

/// The address of a row that may not exist, and is only to be prefetched.
HOTLOOP_INLINE const char* unchecked_row(const void* table, uint64_t id, int64_t stride) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(table) + id * stride);
}

/// Prefetches ahead of a loop over scattered rows. A prefetch whose page is not in the TLB holds up
/// the instructions behind it. So the first lines of many rows are asked for in one burst, which
/// lets their walks of the page table overlap.
class RowPrefetcher {
 public:
  explicit RowPrefetcher(int64_t row_bytes)
      : ahead_(ceil_div(prefetch_bytes, max_of<int64_t>(row_bytes, 4 * int64_t{cache_line}))) {}

  /// Call this for each i in turn. It returns a later row, whose first line has been asked for. The
  /// caller should prefetch that row's other lines one at a time between its own loads, since a
  /// burst of them would fill the queue of cache misses and stall. `row_of` is called past the
  /// loop's end.
  template <class RowOf>
  HOTLOOP_INLINE const char* advance(int64_t i, RowOf row_of) {
    if (taken_ == burst) {
      for (int k = 0; k < burst; ++k) rows_[k] = row_of(i + ahead_ + k);
      for (const char* row : rows_) prefetch(row);
      taken_ = 0;
    }
    return rows_[taken_++];
  }

 private:
  static constexpr int burst = 32;

  int64_t ahead_;
  int taken_ = burst;
  const char* rows_[burst] = {};
};

HOTLOOP_INLINE void stream(char* to, const char* from) {
#ifdef __AVX512F__
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), bits_as<__m512i>(load(from)));
#elif defined(__AVX2__)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), bits_as<__m256i>(load(from)));
#elif defined(__x86_64__)
  _mm_stream_si128(reinterpret_cast<__m128i*>(to), bits_as<__m128i>(load(from)));
#else
  store(to, load(from));
#endif
}

/// Copies at least one cache line's worth of bytes. The destination's whole lines are written
/// without being read into the cache first, and other threads are sure to see them only after
/// finish_streaming(). Meanwhile it prefetches as many bytes from `next`.
HOTLOOP_INLINE void stream_copy(char* to, const char* from, int64_t bytes, const char* next) {
  auto done = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % cache_line);
  if (done > 0) __builtin_memcpy(to, from, done);
  for (; done + cache_line <= bytes; done += cache_line) {
    prefetch(next + done);
    for (int i = 0; i < cache_line; i += vector_bytes) stream(to + done + i, from + done + i);
  }
  if (done < bytes) __builtin_memcpy(to + done, from + done, bytes - done);
}

/// Less than 16 MiB is likely to be read again while it is still in the cache.
HOTLOOP_INLINE bool is_worth_streaming(int64_t rows, int64_t row_bytes) {
  return row_bytes >= 2 * int64_t{cache_line} && rows * row_bytes >= int64_t{16} << 20;
}

HOTLOOP_INLINE void finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::simd

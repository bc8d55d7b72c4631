// Sends small objects to the device as kernels' arguments. Unlike a copy from the host's memory,
// that needs no waiting, and a graph can capture it.
#pragma once

#include "core/each.hpp"

namespace hotloop::rows {

struct Parcel {
  static constexpr int most_words = 480;  // All of a kernel's arguments must fit in 4 KiB.

  uint64_t* to;
  uint64_t words[most_words];

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) __builtin_memcpy(to + i, words + i, sizeof *to);
  }
};

/// Lays objects end to end from an address on. They have all been sent once `flush` returns.
template <class Backend>
class Courier {
 public:
  Courier(const Backend& backend, void* to)
      : backend_(backend), parcel_{static_cast<uint64_t*>(to), {}} {}

  template <class T>
  void send(const T& object) {
    static_assert(sizeof(T) % sizeof(uint64_t) == 0);
    constexpr int words = sizeof(T) / 8;
    if (count_ + words > Parcel::most_words) flush();
    std::memcpy(parcel_.words + count_, &object, sizeof object);
    count_ += words;
  }

  void flush() {
    each(backend_, count_, parcel_);
    parcel_.to += count_;
    count_ = 0;
  }

 private:
  const Backend& backend_;
  Parcel parcel_;
  int count_ = 0;
};

}  // namespace hotloop::rows

// A copy between two arrays on one device, element by element, for any strides.
#pragma once

#include "core/each.hpp"
#include "core/strided.hpp"

namespace hotloop {

struct StridedCopy {
  Source from;
  Sink to;
  int element_bytes;

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) copy(i);
  }

  HOTLOOP_INLINE void copy(int64_t i) const {
    const char* source = from.at<char>(i);
    char* target = to.at<char>(i);
    if (element_bytes % 4 != 0) {
      for (int byte = 0; byte < element_bytes; ++byte) target[byte] = source[byte];
      return;
    }
    for (int word = 0; word < element_bytes / 4; ++word) {
      reinterpret_cast<uint32_t*>(target)[word] = reinterpret_cast<const uint32_t*>(source)[word];
    }
  }
};

}  // namespace hotloop

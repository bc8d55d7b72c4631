// A CPU's thread, as the `Team` of code that a GPU runs with a warp.
#pragma once

#include "hotloop/core/inline.hpp"

namespace hotloop::match {

struct OneThread {
  HOTLOOP_INLINE static constexpr int rank() { return 0; }
  HOTLOOP_INLINE static constexpr int size() { return 1; }
  HOTLOOP_INLINE static void sync() {}
  HOTLOOP_INLINE static auto reduce(auto value, auto) { return value; }
};

}  // namespace hotloop::match

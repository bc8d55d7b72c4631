// Stopping CPU work part of the way. Only work whose time is not bounded by its memory can be
// stopped; the rest always finishes, so that it never leaves an array half updated.
#pragma once

#include "core/parallel.hpp"

namespace hotloop {

/// Throws if the interrupt check does, or if another thread of this interruptible_for has thrown.
/// It costs about as much as reading the clock.
void poll_interrupt();

void run_interruptibly(int threads, int64_t count, int64_t grain, void (*run)(const void*, Piece),
                       const void* body);

/// A parallel_for that polls before each piece. The body may poll too, or throw: the pieces that
/// are left are then dropped, and the first exception is thrown on.
template <class Body>
void interruptible_for(int threads, int64_t count, int64_t grain, const Body& body) {
  run_interruptibly(threads, count, grain, run_erased<Body>, &body);
}

}  // namespace hotloop

// The one place where CPU work is spread over threads.
#pragma once

#include "core/scalar.hpp"

namespace hotloop {

/// A piece of a parallel loop: the items [begin, end), and which worker has them.
struct Piece {
  int64_t begin;
  int64_t end;
  int worker;  ///< Below workers_for(...): an index for per-thread scratch.
};

/// How many workers a loop can keep busy.
HOTLOOP_INLINE int workers_for(int threads, int64_t count, int64_t grain) {
  return static_cast<int>(min_of<int64_t>(threads, ceil_div(count, grain)));
}

/// Items to a piece when each touches `bytes`: enough to outweigh waking a thread.
HOTLOOP_INLINE int64_t grain_for(int64_t bytes) {
  constexpr int64_t piece_bytes = int64_t{128} * 1024;
  return ceil_div(piece_bytes, max_of<int64_t>(bytes, 16));
}

template <class Body>
void run_erased(const void* body, Piece piece) {
  (*static_cast<const Body*>(body))(piece);
}

/// How pieces are handed out. In `rising` order, a loop can put its longest first. `by_shares`
/// gives a thread mostly the same items from one loop to the next, which are then still in its
/// cache.
enum class Order : std::uint8_t { rising, by_shares };

/// If there is a `watch`, the calling thread keeps running it from the end of its own last piece to
/// the end of the other threads'.
void run_pieces(int threads, int64_t count, int64_t grain, void (*run)(const void*, Piece),
                const void* body, void (*watch)(const void*) = nullptr,
                Order order = Order::rising);

/// Calls `body(piece)` on [0, count) in pieces of `grain` items. Where the pieces start does not
/// depend on the thread count, so neither does a result. The body must not throw.
template <class Body>
void parallel_for(int threads, int64_t count, int64_t grain, const Body& body) {
  run_pieces(threads, count, grain, run_erased<Body>, &body);
}

/// The same for items that are all alike, and bound by memory.
template <class Body>
void parallel_by_shares(int threads, int64_t count, int64_t grain, const Body& body) {
  run_pieces(threads, count, grain, run_erased<Body>, &body, nullptr, Order::by_shares);
}

}  // namespace hotloop

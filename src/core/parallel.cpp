#include "core/parallel.hpp"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "core/text.hpp"
#include "hotloop/core/error.hpp"
#include "hotloop/core/runtime.hpp"

namespace hotloop {
namespace {

// Past this, a count is a mistake that OpenMP would answer by ending the process.
constexpr int most_threads = 4096;

std::atomic<int> requested_threads{0};
std::atomic<bool> forked{false};

// libgomp's threads do not survive a fork, and a child that opens a parallel region waits for them
// for ever. Anyone may have started them (PyTorch shares the pool), so this is set up on loading.
[[maybe_unused]] const int fork_hook = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// Waits for the other workers. It spins at first, and starts to sleep and to call `watch` only once
// the wait is so long that waking late adds about a hundredth to it.
[[maybe_unused]] void watch_until(const std::atomic<int>& finished, int workers,
                                  void (*watch)(const void*), const void* body) {
  using std::chrono::steady_clock;
  const auto spin_until = steady_clock::now() + std::chrono::milliseconds(10);
  while (finished < workers) {
    if (steady_clock::now() < spin_until) {
      std::this_thread::yield();
    } else {
      watch(body);
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

}  // namespace

int threads() {
#ifdef _OPENMP
  if (!forked) return requested_threads > 0 ? requested_threads.load() : omp_get_max_threads();
#endif
  return 1;
}

void set_threads(int count) {
  if (count < 0 || count > most_threads) {
    throw ValueError(text("set_threads: count must be from 0 to ", most_threads, ", got ", count));
  }
  requested_threads = count;
}

void run_pieces(int threads, int64_t count, int64_t grain, void (*run)(const void*, Piece),
                const void* body, [[maybe_unused]] void (*watch)(const void*), Order order) {
  // Each worker starts on a share of its own, and then helps with the others'.
  struct alignas(64) Share {
    int64_t next;
  };
  constexpr int most_shares = 64;
  Share taken[most_shares];
  const int64_t pieces = ceil_div(count, grain);
  const int shares =
      order == Order::rising ? 1 : min_of(workers_for(threads, count, grain), most_shares);
  const auto start = [&](int share) { return pieces * share / shares; };
  for (int share = 0; share < shares; ++share) taken[share].next = start(share);
  const auto work = [&](int worker) {
    for (int turn = 0; turn < shares; ++turn) {
      const int share = (worker + turn) % shares;
      const std::atomic_ref next(taken[share].next);
      for (int64_t piece = next++, end = start(share + 1); piece < end; piece = next++)
        run(body, {piece * grain, min_of(count, (piece + 1) * grain), worker});
    }
  };
  if ([[maybe_unused]] const int workers = workers_for(threads, count, grain); workers > 1) {
#ifdef _OPENMP
    std::atomic<int> finished{0};
    // Every thread is asked for, even if some have nothing to do: libgomp ends the threads that a
    // smaller region leaves out, and has to start new ones for the next large one.
#pragma omp parallel num_threads(threads)
    if (const int worker = omp_get_thread_num(); worker < workers) {
      work(worker);
      if (watch != nullptr && ++finished < workers && worker == 0)
        watch_until(finished, min_of(workers, omp_get_num_threads()), watch, body);
    }
    return;
#endif
  }
  work(0);
}

}  // namespace hotloop

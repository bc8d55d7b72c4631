#include "core/interrupt.hpp"

#include <atomic>
#include <chrono>
#include <exception>
#include <utility>

#include "hotloop/core/runtime.hpp"

namespace hotloop {
namespace {

using Clock = std::chrono::steady_clock;

// A shorter interval stops work sooner, but each of Python's checks may wait 5 ms for its lock.
constexpr std::chrono::milliseconds between_checks{100};

// What a thread is doing for an interruptible_for.
struct WorkerState {
  const std::atomic_flag* stopped = nullptr;
  bool is_caller = true;
};

struct Stopped : std::exception {};

std::atomic<void (*)()> interrupt_check{nullptr};
thread_local WorkerState worker_state;
thread_local Clock::rep next_check = 0;  // In the clock's ticks.

struct Loop {
  void (*run)(const void*, Piece);
  const void* body;
  mutable std::atomic_flag stopped = {};
  mutable std::exception_ptr first = {};

  static void take(const void* erased, Piece piece) {
    const Loop& loop = *static_cast<const Loop*>(erased);
    if (loop.stopped.test()) return;
    const bool is_caller = piece.worker == 0 && worker_state.is_caller;  // Loops may be nested.
    const WorkerState before = std::exchange(worker_state, {&loop.stopped, is_caller});
    try {
      poll_interrupt();
      if (piece.begin < piece.end) loop.run(loop.body, piece);
    } catch (...) {
      if (!loop.stopped.test_and_set()) loop.first = std::current_exception();
    }
    worker_state = before;
  }

  // Only the caller may run the check, so it must go on polling when it has no work left.
  static void watch(const void* loop) { take(loop, {0, 0, 0}); }
};

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void poll_interrupt() {
  if (worker_state.stopped != nullptr && worker_state.stopped->test()) throw Stopped();
  const auto check = interrupt_check.load();
  if (check == nullptr || !worker_state.is_caller) return;
  if (const auto now = Clock::now().time_since_epoch(); now.count() >= next_check) {
    next_check = (now + between_checks).count();
    check();
  }
}

void run_interruptibly(int threads, int64_t count, int64_t grain, void (*run)(const void*, Piece),
                       const void* body) {
  const Loop loop{run, body};
  run_pieces(threads, count, grain, Loop::take, &loop,
             interrupt_check != nullptr ? Loop::watch : nullptr);
  if (loop.first) std::rethrow_exception(loop.first);
}

}  // namespace hotloop

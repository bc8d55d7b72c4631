#include "core/interrupt.hpp"

#include <atomic>
#include <chrono>
#include <exception>
#include <utility>

#include "hotloop/core/runtime.hpp"

namespace hotloop {
namespace {

using Clock = std::chrono::steady_clock;

// Shorter answers sooner, but Python's check may have to wait 5 ms for its lock.
constexpr std::chrono::milliseconds between_checks{100};

// What a thread is doing for an interruptible_for.
struct Duty {
  const std::atomic_flag* stopped = nullptr;
  bool is_caller = true;
};

struct Stopped : std::exception {};

std::atomic<void (*)()> interrupt_check{nullptr};
thread_local Duty duty;
thread_local Clock::rep next_check = 0;  // In the clock's ticks.

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void poll_interrupt() {
  if (duty.stopped != nullptr && duty.stopped->test()) throw Stopped();
  const auto check = interrupt_check.load();
  if (check == nullptr || !duty.is_caller) return;
  if (const auto now = Clock::now().time_since_epoch(); now.count() >= next_check) {
    next_check = (now + between_checks).count();
    check();
  }
}

void run_interruptibly(int threads, int64_t count, int64_t grain, void (*run)(const void*, Piece),
                       const void* body) {
  std::atomic_flag stopped;
  std::exception_ptr first;
  parallel_for(threads, count, grain, [&](Piece piece) {
    if (stopped.test()) return;
    const Duty before = std::exchange(duty, {&stopped, piece.worker == 0});
    try {
      poll_interrupt();
      run(body, piece);
    } catch (...) {
      if (!stopped.test_and_set()) first = std::current_exception();
    }
    duty = before;
  });
  if (first) std::rethrow_exception(first);
}

}  // namespace hotloop

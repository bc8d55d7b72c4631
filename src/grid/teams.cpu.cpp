// A thread for each item of a job (see teams.hpp). The code is scalar, and is built for each
// instruction set for the sake of its fused multiply-adds.
#include "core/interrupt.hpp"
#include "core/simd/vec.hpp"
#include "grid/branch_power.hpp"
#include "grid/newton/round.hpp"

namespace hotloop::grid {
namespace {

struct Alone {
  static int size() { return 1; }
  static int rank() { return 0; }
  static void sync() {}

  template <class T, class Combine>
  static T reduce(T value, Combine) {
    return value;
  }

  struct RunningSum {
    int32_t before;
    int32_t all;
  };

  static RunningSum running_sum(int32_t value) { return {0, value}; }
};

template <class Job>
void share_out(int threads, const Job& job, const Arena& arena) {
  constexpr int64_t bytes_each = 64;
  if (arena.sizing()) return;
  interruptible_for(threads, job.items(), grain_for(job.widest() * bytes_each), [&](Piece piece) {
    for (int64_t item = piece.begin; item < piece.end; ++item) job.template work<Alone>(item);
  });
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Round& job, Arena& arena) {
  share_out(cpu.threads, job, arena);
}

template <>
void run(Cpu<simd::isa> cpu, const BranchPower& job, Arena& arena) {
  share_out(cpu.threads, job, arena);
}

}  // namespace hotloop::grid

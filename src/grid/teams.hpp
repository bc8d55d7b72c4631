// Work that is written once for both devices. A team takes one item, such as a scenario, and its
// members share that item's buses and branches. A GPU's team is a block, and the CPU's is a thread.
//
// A job has `items()`, `widest()` for the length of its longest loop, and `run<Team>(item)`.
#pragma once

#include "core/config.hpp"
#include "core/gpu.hpp"
#include "core/interrupt.hpp"

namespace hotloop::grid {

/// A team of one, with the functions of gpu::Block.
struct Alone {
  static int size() { return 1; }
  static int rank() { return 0; }
  static void sync() {}

  template <class T, class Combine>
  static T reduce(T value, Combine) {
    return value;
  }

  template <class T>
  struct RunningSum {
    T before;
    T all;
  };

  template <class T>
  static RunningSum<T> running_sum(T value) {
    return {0, value};
  }
};

/// Calls `body(i)` for this member's share of the items. It is not a barrier.
template <class Team, class Integer, class Body>
HOTLOOP_INLINE void each(Integer count, Body body) {
  for (Integer i = Team::rank(); i < count; i += Team::size()) body(i);
}

/// teams.cu has one for each job.
template <class Job>
void launch(const Cuda& gpu, const Job& job);

template <class Job>
void run_teams(Device device, Stream stream, const Job& job) {
  if (device.is_cuda()) {
    const gpu::Scope scope(device.index);  // Throws in a build without CUDA.
    if constexpr (config::cuda) launch(scope.backend(stream), job);
    return;
  }
  constexpr int64_t bytes_each = 64;
  interruptible_for(threads(), job.items(), grain_for(job.widest() * bytes_each), [&](Piece piece) {
    for (int64_t item = piece.begin; item < piece.end; ++item) job.template run<Alone>(item);
  });
}

}  // namespace hotloop::grid

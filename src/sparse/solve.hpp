// A batch of solves, as the back ends see it.
#pragma once

#include "core/arena.hpp"
#include "core/backend.hpp"
#include "hotloop/sparse.hpp"
#include "sparse/schedule.hpp"

namespace hotloop::sparse {

/// A [systems, sides, length] array with any strides; a stride of 0 broadcasts.
template <class T>
struct Batched {
  T* data;
  int64_t system_stride;
  int64_t side_stride;
  int64_t stride;

  HOTLOOP_INLINE T& operator()(int64_t system, int64_t side = 0, int64_t i = 0) const {
    return data[system * system_stride + side * side_stride + i * stride];
  }
};

struct Solve {
  Schedule schedule;
  int64_t systems;
  int64_t sides;  ///< Right-hand sides for each system.
  Batched<const double> values;
  Batched<const double> rhs;
  Batched<double> x;
  Batched<Status> status;
  Batched<double> backward_error;
  SolveOptions options;
};

template <Isa isa>
void run(Cpu<isa> cpu, const Solve& job, Arena& arena);
void run(const Cuda& gpu, const Solve& job, Arena& arena);

}  // namespace hotloop::sparse

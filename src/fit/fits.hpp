// Running a batch of fits, whose code is the caller's: see hotloop/detail/fit/job.hpp.
#pragma once

#include "core/arena.hpp"
#include "core/backend.hpp"
#include "hotloop/fit.hpp"

namespace hotloop::fit {

struct Fits {
  const detail::Compiled& model;
  int predictors;
  detail::Job job;

  int64_t equations_bytes(bool precise) const {
    return int64_t{detail::equations_size(model.n, precise)} * model.value_bytes;
  }
};

void run_on_threads(int threads, const Fits& fits, Arena& arena);

// The solver is compiled with the model, for the caller's instruction set.
template <Isa isa>
void run(Cpu<isa> cpu, const Fits& fits, Arena& arena) {
  run_on_threads(cpu.threads, fits, arena);
}

void run(const Cuda& gpu, const Fits& fits, Arena& arena);

}  // namespace hotloop::fit

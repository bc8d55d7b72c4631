// The parts of a solve on a GPU, which solve.cpp puts together. Each takes its memory from the
// arena, and only does that if the arena is sizing.
#pragma once

#include "sparse/solve.hpp"

namespace hotloop::sparse {

/// lockstep/fused.cu: does any task in one launch, with a block for each system. Kept factors can
/// be solved with only if they fit in shared memory, and a matrix of several blocks can only be
/// factored.
void run_fused(const Cuda& gpu, const Solve& job, Arena& arena);
bool fits_on_chip(const Cuda& gpu, const Solve& job);

/// frontal/gpu/factor.cu: makes the factors of the active systems in `kept`.
void factor_tiles(const Cuda& gpu, const Solve& job, Arena& arena);

/// check.cu: solves from the factors in `kept`, and checks the answers; and the size of one
/// matrix's.
void solve_with_crews(const Cuda& gpu, const Solve& job, Arena& arena);
int64_t factors_bytes(const Solve& job);

}  // namespace hotloop::sparse

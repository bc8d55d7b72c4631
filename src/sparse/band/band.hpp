// A short cut for one solve with a narrow band matrix, on the CPU. Analysing such a matrix takes
// several times as long as solving with it, and finds nothing: its own order has no fill outside
// the band. So it is eliminated straight from the caller's arrays, with its pivots on the diagonal.
//
// The short cut only ever says `solved`. Whatever it cannot vouch for is left to a plan.
#pragma once

#include "core/strided.hpp"
#include "sparse/solve.hpp"

namespace hotloop::sparse {

/// Diagonals on either side. A wider band is quicker in the frontal engine's dense blocks.
inline constexpr int most_half_band = 48;

struct Band {
  const Solve& solve;  ///< Of one system. It has no plan.
  Indices starts;
  Indices columns;
  int below = 0;  ///< The diagonals on each side of the main one.
  int above = 0;
  bool* is_solved = nullptr;

  HOTLOOP_INLINE int64_t n() const { return starts.count - 1; }
};

template <Isa isa>
void run(Cpu<isa> cpu, const Band& band, Arena& arena);

/// A GPU would wait at every row, so it is never given this job.
inline void run(const Cuda&, const Band&, Arena&) {}

}  // namespace hotloop::sparse

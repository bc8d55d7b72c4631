// The lines of A, cut into slices of similar length for computing residuals on a GPU. A lane sums
// one slice, so a long line is shared by up to 32 lanes. All the slices of a line lie in one group
// of 32, which falls to one warp, and that adds them up with shuffles.
#pragma once

#include "sparse/matrix.hpp"

namespace hotloop::sparse {

inline constexpr int32_t slices_per_warp = 32;

template <template <class> class Array>
struct BasicSlices {
  int32_t size = 0;  ///< A whole number of groups.
  Array<Slice> slices = {};
};

using Slices = BasicSlices<Pointer>;
using HostSlices = BasicSlices<Owned>;

HostSlices sliced(const HostLines& lines);

}  // namespace hotloop::sparse

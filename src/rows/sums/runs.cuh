// What the GPU's operations on SortedTerms share.
#pragma once

#include "rows/sums/pooling.cuh"
#include "rows/sums/runs.hpp"

namespace hotloop::rows {

/// The step for term i, of which `lanes` lanes have a word.
template <class Step>
__device__ Step step_for(const SortedTerms& list, int64_t i, std::uint8_t lanes) {
  gpu::prefetch(list.runs.entries + min_of(i + gpu::warp_size, list.runs.count - 1));
  const Term term = list.term(i);
  Step step{};
  step.is_bad = term.row == nullptr && isnan(term.weight);
  if (term.row == nullptr || lanes == 0) return step;
  step.row = term.row;
  step.weight = static_cast<decltype(step.weight)>(term.weight);
  step.lanes = lanes;
  return step;
}

}  // namespace hotloop::rows

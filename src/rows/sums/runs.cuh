// What the GPU's operations on SortedTerms share.
#pragma once

#include "rows/sums/runs.hpp"
#include "rows/sums/windows.cuh"

namespace hotloop::rows {

/// The step for term i, of which `lanes` lanes have a word.
template <class Step>
__device__ Step step_for(const SortedTerms& list, int64_t i, std::uint8_t lanes) {
  const Term term = list.term(i);
  Step step{};
  step.row = term.row;
  step.weight = static_cast<decltype(step.weight)>(term.weight);
  step.lanes = term.row != nullptr ? lanes : 0;
  step.is_bad = term.row == nullptr && isnan(step.weight);
  return step;
}

}  // namespace hotloop::rows

// A team walks each row of logits and probabilities twice, the second time mostly from the cache.
#include "loss/cross_entropy/probabilities.hpp"
#include "loss/cross_entropy/totals.cuh"
#include "loss/walk/gpu_team.cuh"

namespace hotloop::loss {

void run(const Cuda& gpu, const SoftCrossEntropy& job, Arena& arena) {
  const CrossEntropy& whole = job.whole;
  float* const losses = arena.take<float>(whole.kept_losses());
  if (arena.sizing()) return;
  // The length stands in for the rows' alignment, so that no sum's order depends on an address.
  whole.classes % InRuns<WalkingBlock>::run == 0
      ? walk_rows<InRuns>(gpu, whole.rows(), whole.classes, job, losses)
      : walk_rows<InTurn>(gpu, whole.rows(), whole.classes, job, losses);
  if (!whole.written_for_unit_scale) launch_reduction(gpu, whole, nullptr, losses);
}

}  // namespace hotloop::loss

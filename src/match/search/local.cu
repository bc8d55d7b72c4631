// The passes of local.hpp on a GPU. With many channels a warp takes each item, and its lanes read
// 16 bytes each along the channels; with few, a thread does. Every candidate's patch is read whole,
// mostly from L2, and that is the bound.
#include "match/search/local.hpp"
#include "match/search/scoring_lanes.cuh"

namespace hotloop::match {
namespace {

// From here up, a run of taps keeps most of a warp busy.
constexpr int64_t least_deep_channels = 32;

// Latency is hidden by warps, so the registers are held to what lets seven blocks run at once.
template <class Team>
__global__ void __launch_bounds__(gpu::small_block, 7)
    take_items(const __grid_constant__ Pass pass) {
  if (Team::number() < pass.items()) pass(Team{}, Team::number());
}

// The table is seldom wanted, so its grid must be small enough to end at once.
template <class Team>
__global__ void take_pairs(const __grid_constant__ Pass pass) {
  if (pass.wanted != nullptr && *pass.wanted == 0) return;
  const int64_t teams = int64_t{gridDim.x} * blockDim.x / Team::size();
  for (int64_t pair = Team::number(); pair < pass.items(); pair += teams) pass(Team{}, pair);
}

template <class Team>
void launch(const Cuda& gpu, const Pass& pass) {
  if (pass.task == Pass::Task::scores) {
    const int64_t blocks = ceil_div(int64_t{16} * gpu.multiprocessors, gpu.batch);
    return gpu::launch(gpu, take_pairs<Team>, {blocks, gpu::small_block}, pass);
  }
  gpu::launch(gpu, take_items<Team>, gpu::grid_for(pass.items() * Team::size(), gpu::small_block),
              pass);
}

}  // namespace

void take(const Cuda& gpu, const Pass& pass) {
  if (pass.scorer.query.pixel_stride >= least_deep_channels)
    return launch<ScoringLanes<gpu::warp_size>>(gpu, pass);
  launch<ScoringLanes<1>>(gpu, pass);
}

}  // namespace hotloop::match

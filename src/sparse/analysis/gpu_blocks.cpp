// Whether a GPU should solve by blocks. They save fill, but each waits for those that it depends
// on, and a GPU pays a barrier for every step of the longest such chain. Taken as one block, with
// its pattern made symmetric, the matrix may be put in any order. A bidiagonal one then takes log n
// steps and not n, for little fill; but a triangle with entries at random fills in almost
// completely.
#include <algorithm>

#include "sparse/analysis/elimination.hpp"

namespace hotloop::sparse {
namespace {

// What a step and a stored entry cost, in multiply-adds, in a batch of moderate size.
constexpr double step_cost = 2000;
constexpr double entry_cost = 4;

// Steps that have this many entries each keep a block of threads busy.
constexpr int64_t entries_to_fill_a_step = 512;

}  // namespace

bool are_blocks_quicker_on_gpu(const Pattern& pattern, const Candidate& for_cpu) {
  const Stats& stats = for_cpu.analysis->stats;
  const int64_t chain = std::ranges::max(joined_blocks(pattern, for_cpu.pivots)) + 1;

  // Where the waiting is slight and there is much to lose, no other order need be found.
  const bool is_mostly_couplings =
      2 * std::ssize(for_cpu.analysis->matrix.rows.couplings) > stats.fill;
  if (chain * entries_to_fill_a_step <= stats.fill &&
      (is_mostly_couplings || stats.engine == Engine::frontal))
    return true;

  const Graph graph = pivot_graph(pattern, {for_cpu.pivots.row_of});
  const Elimination whole(graph, minimum_degree_order(graph));
  const int64_t steps = min_of(chain * (2 * stats.levels - 1), 2 * stats.n);
  const auto cost = [](auto operations, int64_t fill) {
    return static_cast<double>(operations) + entry_cost * static_cast<double>(fill);
  };
  // As one block, a system has the fused kernels, which take about half the time.
  return 2 * cost(stats.operations, stats.fill) + step_cost * static_cast<double>(steps) <
         cost(whole.operations(), 2 * whole.off_diagonals() + stats.n);
}

}  // namespace hotloop::sparse

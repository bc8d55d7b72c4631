// Whether a GPU should solve by blocks. They save fill, but each waits for those that it depends
// on, and a GPU pays a barrier for every step of the longest such chain. Taken as one block, with
// its pattern made symmetric, the matrix may be put in any order. A bidiagonal one then takes log n
// steps and not n, for little fill; but a triangle with entries at random fills in almost
// completely. An order from tearing.cpp saves fill at the same price, and is judged alike.
#include <algorithm>

#include "sparse/analysis/elimination.hpp"

namespace hotloop::sparse {
namespace {

// What a stored entry costs, in multiply-adds; and a step, in a batch of moderate size and for one
// system that has the GPU to itself.
constexpr double entry_cost = 4;
constexpr double step_cost_in_batch = 2000;
constexpr double step_cost_alone = 1e6;

// For one solve, finding another order counts too: this much for each entry of A.
constexpr double ordering_cost = 2e4;

double cost_of(const Elimination& elimination) {
  return elimination.operations() + entry_cost * static_cast<double>(elimination.fill());
}

}  // namespace

std::optional<Pivots> as_one_block(const Pattern& pattern, const Pivots& pivots, const Graph& graph,
                                   bool is_alone) {
  if (pivots.block_of.empty() && !pivots.filled) return std::nullopt;
  const Elimination by_blocks(graph, pivots.order);
  const int64_t chain =
      pivots.block_of.empty() ? 1 : std::ranges::max(joined_blocks(pattern, pivots)) + 1;
  const int64_t steps = min_of(chain * (2 * by_blocks.height() - 1), 2 * int64_t{pattern.n});
  const double waiting =
      static_cast<double>(steps) * (is_alone ? step_cost_alone : step_cost_in_batch);
  const int64_t couplings =
      max_of<int64_t>(std::ssize(pattern.columns) - std::ssize(graph.neighbours), 0);
  const double work = cost_of(by_blocks) + entry_cost * static_cast<double>(couplings);

  // Where the waiting is slight and there is much to lose, no other order need be found.
  const bool has_much_to_lose = couplings > by_blocks.off_diagonals() || is_heavy(by_blocks);
  if (waiting <= work && has_much_to_lose) return std::nullopt;
  if (is_alone && waiting <= ordering_cost * static_cast<double>(pattern.columns.size()))
    return std::nullopt;

  Pivots joined{pivots.row_of};
  const Graph whole = pivot_graph(pattern, joined);
  joined.order = minimum_degree_order(whole);
  // As one block, a batch has the fused kernels, which take about half the time.
  if (2 * work + waiting < cost_of(Elimination(whole, joined.order))) return std::nullopt;
  return joined;
}

}  // namespace hotloop::sparse

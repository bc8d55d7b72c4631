// Lays the fronts out in strips, and finds where in those each entry of A and of an update goes.
#include <algorithm>

#include "sparse/frontal/planning.hpp"

namespace hotloop::sparse {
namespace {

// What a front, a column of a strip in its panel, and one in its update cost, in multiply-adds.
constexpr double front_cost = 3000;
constexpr double panel_cost = 200;
constexpr double update_cost = 120;

}  // namespace

double cost_in_strips(int32_t pivots, int32_t border) {
  const Front front{{.pivots = pivots, .border = round_up(border, strip_rows)}};
  return front_cost + front.work() + panel_cost * static_cast<double>(front.panel_size()) +
         update_cost * static_cast<double>(front.update_size());
}

HostFronts lay_out_strips(const HostMatrix& matrix, FrontTree tree) {
  HostFronts plan;
  plan.halves = tree.halves;
  plan.fronts.reserve(tree.fronts.size());
  plan.parent_rows.resize(tree.border_pivots.size());
  plan.placements.reserve((matrix.rows.entries.size() + matrix.n) * plan.halves / 2);

  std::vector<int32_t> row_of(matrix.n);  // Each pivot's row in the front at hand.
  for_each_front(matrix, tree.fronts, [&](int32_t number, auto children, int32_t block_end) {
    Front& front = plan.fronts.emplace_back(Front{tree.fronts[number]});
    front.panel = plan.factors_size;
    plan.factors_size += plan.halves * front.panel_size();
    plan.most_strips = max_of(plan.most_strips, front.strips());

    for (int32_t k = 0; k < front.pivots; ++k) row_of[front.first + k] = k;
    for (int32_t row = front.pivot_strips() * strip_rows;
         const int32_t pivot : tree.border_of(front))
      row_of[pivot] = row++;
    for (const int32_t child : children) {
      const Supernode& below = tree.fronts[child];
      std::ranges::transform(tree.border_of(below), plan.parent_rows.begin() + below.first_border,
                             [&](int32_t pivot) { return row_of[pivot]; });
    }

    front.first_placement = static_cast<int32_t>(plan.placements.size());
    for_each_panel_entry(
        matrix, front, plan.halves, block_end,
        [&](int32_t half, int32_t pivot, int32_t column, int32_t source) {
          const int32_t row = row_of[pivot];
          plan.placements.push_back(
              {half * front.panel_size() + front.panel_offset(row / strip_rows) + column,
               row % strip_rows, source});
        });
    front.placements = static_cast<int32_t>(plan.placements.size()) - front.first_placement;
  });
  plan.block_start = std::move(tree.block_start);
  plan.border_pivots = std::move(tree.border_pivots);
  plan.partner = std::move(tree.partner);
  return plan;
}

}  // namespace hotloop::sparse

// Groups pivots into fronts. Each pivot starts as a front of its own, and from the leaves up, a
// child is merged into its parent if that is estimated to save time. The child's columns then get
// all the parent's rows, so some zeros are stored and computed with; but its update is never formed
// or passed up. This is the relaxed supernode of Ashcraft and Grimes, "The influence of relaxed
// supernode partitions on the multifrontal method" (1989).
#include <algorithm>

#include "sparse/frontal/planning.hpp"

namespace hotloop::sparse {
namespace {

// For each step, the last step of its front.
std::vector<int32_t> merge(const Elimination& elimination, const std::vector<int32_t>& partner,
                           FrontCost cost_of) {
  const std::vector<int32_t>& parents = elimination.parents();
  const std::vector<int32_t>& below = elimination.below();
  const auto leads_pair = [&](int32_t step) {
    return !partner.empty() &&
           partner[elimination.order()[step]] == elimination.order()[parents[step]];
  };
  std::vector<int32_t> pivots(elimination.size(), 1);
  std::vector<int32_t> last_of = identity(elimination.size());
  std::vector<int32_t> waiting;  // Finished subtrees. In postorder, a step's children are on top.
  for (int32_t step = 0; step < elimination.size(); ++step) {
    auto children = waiting.end();
    while (children != waiting.begin() && parents[children[-1]] == step) --children;
    // The child with the longest border gains the fewest zeros, so it has the first chance.
    std::sort(children, waiting.end(), [&](int32_t a, int32_t b) {
      return std::pair(below[a], a) > std::pair(below[b], b);
    });
    for (const int32_t child : std::span(children, waiting.end())) {
      const bool has_same_rows = below[child] == pivots[step] + below[step];
      if (has_same_rows || leads_pair(child) ||
          cost_of(pivots[child] + pivots[step], below[step]) <=
              cost_of(pivots[child], below[child]) + cost_of(pivots[step], below[step])) {
        pivots[step] += pivots[child];
        last_of[child] = step;
      }
    }
    waiting.erase(children, waiting.end());
    if (parents[step] != none) waiting.push_back(step);
  }
  for (int32_t step = elimination.size() - 1; step >= 0; --step)
    last_of[step] = last_of[last_of[step]];
  return last_of;
}

// Notes a front's pairs. One that would span a boundary has an odd number of pivots between it and
// the boundary before, so one of those is single, and is moved to just after the pair.
void place_pairs(std::span<int32_t> columns, const std::vector<int32_t>& partner,
                 std::int16_t* distance) {
  const auto leads_pair = [&](std::size_t i) { return partner[columns[i]] == columns[i + 1]; };
  for (std::size_t last = pair_boundary - 1; last + 1 < columns.size(); last += pair_boundary) {
    if (!leads_pair(last)) continue;
    auto single = columns.begin() + static_cast<int64_t>(last);
    while (partner[*single] != none) --single;
    std::rotate(single, single + 1, columns.begin() + static_cast<int64_t>(last) + 2);
  }
  for (std::size_t i = 0; i + 1 < columns.size(); ++i) {
    if (!leads_pair(i)) continue;
    distance[i] = 1;
    distance[i + 1] = -1;
  }
}

}  // namespace

FrontTree find_fronts(const Elimination& elimination, const std::vector<int32_t>& partner,
                      FrontCost cost_of, std::vector<int32_t>& order) {
  const int32_t n = elimination.size();
  const std::vector<int32_t> last_of = merge(elimination, partner, cost_of);
  FrontTree tree;
  std::vector<int32_t> front_of(n);  // By its last step.
  for (int32_t step = 0; step < n; ++step) {
    if (last_of[step] != step) continue;
    front_of[step] = static_cast<int32_t>(tree.fronts.size());
    tree.fronts.push_back({.border = elimination.below()[step]});
  }
  for (int32_t step = 0; step < n; ++step) {
    Supernode& front = tree.fronts[front_of[last_of[step]]];
    ++front.pivots;
    if (const int32_t parent = elimination.parents()[step]; last_of[step] == step && parent != none)
      front.parent = front_of[last_of[parent]];
  }

  std::vector<int32_t> cursor;
  for (int32_t first = 0; Supernode& front : tree.fronts) {
    cursor.push_back(front.first = first);
    first += front.pivots;
  }
  order.resize(n);
  for (int32_t step = 0; step < n; ++step)
    order[cursor[front_of[last_of[step]]]++] = elimination.order()[step];

  tree.partner.resize(n);
  if (partner.empty()) return tree;
  for (const Supernode& front : tree.fronts) {
    place_pairs(std::span(order).subspan(front.first, front.pivots), partner,
                &tree.partner[front.first]);
  }
  return tree;
}

}  // namespace hotloop::sparse

// Symbolic factorisation, front by front. A front's border is the later pivots that are in its own
// rows and columns of A, or in its children's borders.
#include <algorithm>
#include <utility>

#include "sparse/frontal/planning.hpp"

namespace hotloop::sparse {
namespace {

// Factors of more than this, 8 TiB in float64, fit in no machine, and even their borders may not.
constexpr int64_t most_entries = int64_t{1} << 40;

}  // namespace

void find_borders(const Call& call, const HostMatrix& matrix, FrontTree& tree) {
  tree.halves = matrix.kind != Kind::general && matrix.has_diagonal_pivots ? 1 : 2;
  int64_t borders = 0;
  int64_t entries = 0;
  for (Supernode& front : tree.fronts) {
    front.first_border = std::exchange(borders, borders + front.border);
    entries += int64_t{front.pivots} * (front.pivots / 2 + front.border) * tree.halves;
  }
  if (entries > most_entries)
    call.fail("the factors would have ", entries, " entries, and the limit is 2^40");
  tree.border_pivots.resize(borders);

  std::vector<int32_t> seen_by(matrix.n, none);
  for_each_front(matrix, tree.fronts, [&](int32_t number, auto children, int32_t block_end) {
    const Supernode& front = tree.fronts[number];
    if (front.first == matrix.block_start[tree.block_start.size()])
      tree.block_start.push_back(number);
    const int32_t end = front.first + front.pivots;
    const auto border = tree.border_pivots.begin() + front.first_border;
    auto next = border;
    const auto add = [&](int32_t pivot) {
      if (pivot >= end && pivot < block_end && std::exchange(seen_by[pivot], number) != number)
        *next++ = pivot;
    };
    for (const int32_t child : children)
      std::ranges::for_each(tree.border_of(tree.fronts[child]), add);
    for (int32_t pivot = front.first; pivot < end; ++pivot) {
      std::ranges::for_each(entries_of(matrix.rows, pivot), add, &Entry::other);
      std::ranges::for_each(entries_of(matrix.columns, pivot), add, &Entry::other);
    }
    std::sort(border, next);
  });
  tree.block_start.resize(matrix.blocks + 1, static_cast<int32_t>(tree.fronts.size()));
}

}  // namespace hotloop::sparse

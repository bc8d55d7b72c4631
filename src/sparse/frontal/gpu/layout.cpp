// Finds a place for every panel and update of tiles.hpp.
#include <ranges>
#include <utility>

#include "sparse/frontal/planning.hpp"

namespace hotloop::sparse {
namespace {

// In cycles of a multiprocessor: what a task costs, what each pivot costs in each tile that it
// changes, and what an entry of a panel or of an update costs in trips to memory.
constexpr double task_cost = 400;
constexpr double pivot_cost = 25;
constexpr double panel_cost = 3;
constexpr double update_cost = 1.5;

// Gives each front `size_of(front)` numbers in the buffer of its level, and returns the size of
// both.
template <class Size>
int64_t place_by_turns(std::vector<TiledFront>& fronts, int64_t TiledFront::* offset,
                       Size size_of) {
  std::vector<int64_t> used(fronts.size());  // At each depth.
  int64_t sizes[2] = {};
  for (TiledFront& front : fronts) {
    front.*offset = std::exchange(used[front.depth], used[front.depth] + size_of(front));
    sizes[front.depth % 2] = max_of(sizes[front.depth % 2], used[front.depth]);
  }
  for (TiledFront& front : fronts) front.*offset += front.depth % 2 * sizes[0];
  return sizes[0] + sizes[1];
}

}  // namespace

double cost_in_tiles(int32_t pivots, int32_t border) {
  const TiledFront front{{.pivots = pivots, .border = border}};
  const double side = front.tile_rows();
  const double whole = pivots / tile_side;  // NOLINT(bugprone-integer-division)
  // A pivot changes the triangle of tiles that starts at its own.
  const auto triangle = [](double tiles) { return tiles * (tiles + 1) / 2; };
  const auto pyramid = [](double tiles) { return tiles * (tiles + 1) * (tiles + 2) / 6; };
  const double changes = tile_side * (pyramid(side) - pyramid(side - whole)) +
                         pivots % tile_side * triangle(side - whole);
  return task_cost * triangle(side) + pivot_cost * changes +
         panel_cost * static_cast<double>(front.panel_size()) + update_cost * triangle(border);
}

HostTiles lay_out_tiles(FrontTree tree) {
  HostTiles tiles;
  tiles.halves = tree.halves;
  tiles.count = static_cast<int32_t>(tree.fronts.size());
  tiles.fronts.reserve(tiles.count);
  for (const Supernode& node : tree.fronts) {
    TiledFront& front = tiles.fronts.emplace_back(TiledFront{node});
    front.first_tile_row = std::exchange(tiles.tile_rows, tiles.tile_rows + front.tile_rows());
    front.panel = tiles.panels_size;
    tiles.panels_size += tiles.halves * front.panel_size();
  }
  for (TiledFront& front : tiles.fronts | std::views::reverse) {
    if (front.parent != none) front.depth = tiles.fronts[front.parent].depth + 1;
  }
  tiles.updates_size = place_by_turns(tiles.fronts, &TiledFront::update, [&](const auto& front) {
    return update_column(tiles.halves, front.border, front.border - 1) + front.border;
  });
  tiles.vector_updates_size = place_by_turns(tiles.fronts, &TiledFront::vector_update,
                                             [](const auto& front) { return front.border; });
  tiles.border_pivots = std::move(tree.border_pivots);
  tiles.partner = std::move(tree.partner);
  return tiles;
}

}  // namespace hotloop::sparse

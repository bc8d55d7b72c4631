// Lists the tasks of tiles.hpp, with all that each must add up.
//
// Within a level, the fronts advance side by side: first the tiles of every front's first pivots,
// then those of every front's next ones, and so on. Warps start the tasks in this order, so a task
// that must wait for another is seldom started long before it can go on.
#include <algorithm>
#include <numeric>
#include <ranges>
#include <tuple>

#include "sparse/frontal/planning.hpp"

namespace hotloop::sparse {
namespace {

template <class T>
int32_t count_of(const std::vector<T>& list) {
  // Factors that are so large as to pass this are refused before they are scheduled.
  return static_cast<int32_t>(list.size());
}

// What falls in one tile, or one row of tiles, of the front at hand.
template <class Item>
class Buckets {
 public:
  void add(int64_t bucket, const Item& item) { items_.emplace_back(bucket, item); }

  /// Moves them all to the end of a list, bucket by bucket. Each bucket's items keep their order.
  void move_to(std::vector<Item>& list, int64_t buckets) {
    // Filled from its end, each bucket's start comes to rest at its beginning.
    start_.assign(buckets + 1, 0);
    start_[0] = count_of(list);
    for (const Keyed& each : items_) ++start_[each.first];
    std::partial_sum(start_.begin(), start_.end(), start_.begin());
    list.resize(start_.back());
    for (const auto& [bucket, item] : items_ | std::views::reverse) list[--start_[bucket]] = item;
    items_.clear();
  }

  /// Where a bucket went.
  Items operator[](int64_t bucket) const { return {start_[bucket], start_[bucket + 1]}; }

 private:
  using Keyed = std::pair<int64_t, Item>;

  std::vector<Keyed> items_;
  std::vector<int32_t> start_;
};

class TileScheduler {
 public:
  TileScheduler(const HostMatrix& matrix, const HostTiles& tiles)
      : matrix_(matrix), tiles_(tiles), row_of_(matrix.n) {}

  HostTileSchedule run() && {
    result_.entries.reserve(matrix_.rows.entries.size());
    for_each_front(matrix_, tiles_.fronts, [&](int32_t number, auto children, int32_t block_end) {
      const TiledFront& front = tiles_.fronts[number];
      for (int32_t k = 0; k < front.pivots; ++k) row_of_[front.first + k] = k;
      for (int32_t row = front.pivots; const int32_t pivot : border_of(front))
        row_of_[pivot] = row++;
      collect_entries(front, block_end);
      for (const int32_t child : children) collect_update(front, tiles_.fronts[child]);
      add_tasks(number);
      if (front.first + front.pivots == block_end) end_block();
    });
    result_.block_start.resize(matrix_.blocks + 1);
    order_tiles();
    return std::move(result_);
  }

 private:
  std::span<const int32_t> border_of(const TiledFront& front) const {
    return std::span(tiles_.border_pivots).subspan(front.first_border, front.border);
  }

  static int64_t bucket(const TiledFront& front, int32_t i, int32_t j) {
    return int64_t{j} * front.tile_rows() + i;
  }

  void collect_entries(const TiledFront& front, int32_t block_end) {
    for_each_panel_entry(matrix_, front, tiles_.halves, block_end,
                         [&](int32_t half, int32_t pivot, int32_t column, int32_t source) {
                           int32_t row = row_of_[pivot];
                           if (half == 1) std::swap(row, column);
                           entries_.add(bucket(front, row / tile_side, column / tile_side),
                                        {source, static_cast<std::int16_t>(row % tile_side),
                                         static_cast<std::int16_t>(column % tile_side)});
                         });
  }

  void collect_update(const TiledFront& front, const TiledFront& child) {
    overlaps_.clear();
    for (int32_t own = 0; const int32_t pivot : border_of(child)) {
      const int32_t i = row_of_[pivot] / tile_side;
      if (overlaps_.empty() || overlaps_.back().first != i) overlaps_.push_back({i, {own, 0}});
      overlaps_.back().second.mask |= 1U << row_of_[pivot] % tile_side;
      ++own;
    }
    for (const auto& [i, rows] : overlaps_) {
      row_contributions_.add(i, {child.vector_update + rows.first, rows.mask});
      for (const auto& [j, columns] : overlaps_) {
        if (j <= i || tiles_.halves == 2)
          contributions_.add(bucket(front, i, j), {child.update, child.border, rows, columns});
      }
    }
  }

  void add_tasks(int32_t number) {
    const TiledFront& front = tiles_.fronts[number];
    const int64_t square = bucket(front, 0, front.tile_rows());
    entries_.move_to(result_.entries, square);
    contributions_.move_to(result_.contributions, square);
    row_contributions_.move_to(result_.row_contributions, front.tile_rows());
    for (int32_t j = 0; j < front.tile_rows(); ++j) {
      for (int32_t i = tiles_.halves == 1 ? j : 0; i < front.tile_rows(); ++i) {
        const int64_t own = bucket(front, i, j);
        result_.tasks.push_back({number, i, j, 0, entries_[own], contributions_[own]});
      }
      result_.forward.push_back({number, j, row_contributions_[j]});
      if (j < front.pivot_tiles()) result_.backward.push_back({number, j, {}});
    }
  }

  int32_t depth_of(int32_t front) const { return tiles_.fronts[front].depth; }

  // Sorts the block's tasks of substitution, and cuts them into levels.
  void end_block() {
    auto& [forward, backward] = last_level_;
    const auto sort = [&](std::vector<RowTask>& list, Items before, auto step_of) {
      std::ranges::stable_sort(std::span(list).subspan(before.end), {}, [&](const RowTask& task) {
        return std::pair(-depth_of(task.front), step_of(task));
      });
    };
    sort(result_.forward, forward, [](const RowTask& task) { return task.i; });
    sort(result_.backward, backward,
         [&](const RowTask& task) { return tiles_.fronts[task.front].pivot_tiles() - task.i; });

    const auto next_level = [&](const std::vector<RowTask>& list, Items before) {
      const auto rest = std::span(list).subspan(before.end);
      const int32_t depth = depth_of(rest[0].front);
      const auto end = std::ranges::find_if(
          rest, [&](const RowTask& task) { return depth_of(task.front) != depth; });
      return Items{before.end, before.end + static_cast<int32_t>(end - rest.begin())};
    };
    if (result_.block_start.empty()) result_.block_start.push_back(0);
    while (forward.end < count_of(result_.forward)) {
      last_level_ = {next_level(result_.forward, forward), next_level(result_.backward, backward)};
      result_.levels.push_back(last_level_);
    }
    result_.block_start.push_back(count_of(result_.levels));
  }

  void order_tiles() {
    std::vector<TileTask>& tasks = result_.tasks;
    std::ranges::stable_sort(tasks, {}, [&](const TileTask& task) {
      const TiledFront& front = tiles_.fronts[task.front];
      const int32_t step = min_of(min_of(task.i, task.j), front.pivot_tiles());
      return std::tuple(-front.depth, step, task.i != step || task.j != step);
    });
    result_.size = count_of(tasks);
    for (int32_t number = 1; number < result_.size; ++number) {
      const bool starts_level = depth_of(tasks[number].front) != depth_of(tasks[number - 1].front);
      tasks[number].earlier_tasks = starts_level ? number : tasks[number - 1].earlier_tasks;
    }
  }

  const HostMatrix& matrix_;
  const HostTiles& tiles_;
  HostTileSchedule result_;
  Level last_level_;
  std::vector<int32_t> row_of_;                        // Each pivot's row in the front at hand.
  std::vector<std::pair<int32_t, Overlap>> overlaps_;  // Of one child, with their rows of tiles.
  Buckets<TileEntry> entries_;
  Buckets<Contribution> contributions_;
  Buckets<RowContribution> row_contributions_;
};

}  // namespace

HostTileSchedule schedule(const HostMatrix& matrix, const HostTiles& tiles) {
  return TileScheduler(matrix, tiles).run();
}

}  // namespace hotloop::sparse

// Chooses one pivot in each row and column so that the product of their magnitudes is greatest. The
// solver never swaps rows, so this is its defence against small pivots. The method follows Duff and
// Koster, "On algorithms for permuting large entries to the diagonal of a sparse matrix" (2001),
// which is known as MC64.
//
//     .  [8]  1      Rows 0 and 2 both have their largest entry in column 1. Giving it to row 0
//    [4]  .   .      makes the product 8 * 4 * 2 = 64, and giving it to row 2 only 1 * 4 * 6 = 24.
//     .   6  [2]
//
// With -log|a| as an entry's cost, this is the problem of matching rows to columns at the least
// total cost. A greedy pass matches most rows. Each of the rest takes a column from another row,
// which takes another, until a free column is reached; Dijkstra's search finds the cheapest such
// path. At worst a search visits every entry, but it stops at the nearest free column.
//
// MC64 also scales the matrix by the search's dual variables. Scaling rows or columns changes
// neither this choice nor the accuracy of elimination with fixed pivots, so they are not kept here.
#include <algorithm>
#include <functional>

#include "core/interrupt.hpp"
#include "sparse/analysis/analysis.hpp"

namespace hotloop::sparse {
namespace {

// Dijkstra's search cannot take negative costs, so each row and column has a price (its dual
// variable), and the search runs on each entry's slack: its cost less the two prices. No slack is
// negative and every matched entry's is 0, which proves a complete matching to be the cheapest.
class Assignment {
 public:
  Assignment(const Pattern& pattern, std::vector<double> costs)
      : pattern_(pattern),
        costs_(std::move(costs)),
        row_price_(pattern.n, infinity<double>),
        column_price_(pattern.n, infinity<double>),
        column_of_(pattern.n, none),
        row_of_(pattern.n, none),
        distance_(pattern.n, infinity<double>),
        reached_from_(pattern.n),
        settled_(pattern.n) {
    // The first prices leave every row and column an entry of slack 0. A row takes such an entry if
    // its column is still free.
    for_each_entry([&](int32_t row, int32_t, double cost) {
      row_price_[row] = min_of(row_price_[row], cost);
    });
    for_each_entry([&](int32_t row, int32_t column, double cost) {
      column_price_[column] = min_of(column_price_[column], cost - row_price_[row]);
    });
    for_each_entry([&](int32_t row, int32_t column, double cost) {
      if (!is_matched(row) && row_of_[column] == none && slack(row, column, cost) == 0) {
        column_of_[row] = column;
        row_of_[column] = row;
      }
    });
  }

  bool is_matched(int32_t row) const { return column_of_[row] != none; }
  const std::vector<int32_t>& row_of() const { return row_of_; }

  /// Matches one more row, by Dijkstra's search for the nearest free column. False if none can be
  /// reached.
  bool augment(int32_t start) {
    int32_t free = none;
    nearest_free_ = infinity<double>;
    for (relax(start, 0); free == none && !queue_.empty();) {
      std::ranges::pop_heap(queue_, std::greater{});
      const Candidate nearest = queue_.back();
      queue_.pop_back();
      if (settled_[nearest.column]) continue;
      settled_[nearest.column] = true;
      if (nearest.taken) {
        relax(row_of_[nearest.column], nearest.distance);
      } else {
        free = nearest.column;
      }
    }
    if (free == none) return false;

    // New prices keep every slack non-negative, and make it 0 along the path.
    const double length = distance_[free];
    row_price_[start] += length;
    for (const int32_t column : touched_) {
      if (settled_[column] && column != free) {
        column_price_[column] -= length - distance_[column];
        row_price_[row_of_[column]] += length - distance_[column];
      }
      distance_[column] = infinity<double>;
      settled_[column] = false;
    }
    touched_.clear();
    queue_.clear();

    // Back along the path, each row takes the column that it reached and gives up its old one.
    for (int32_t column = free; column != none;) {
      const int32_t row = reached_from_[column];
      row_of_[column] = row;
      std::swap(column, column_of_[row]);
    }
    return true;
  }

 private:
  struct Candidate {
    double distance;
    bool taken;  // Among equals a free column comes first, which ends the search early.
    int32_t column;
    auto operator<=>(const Candidate&) const = default;
  };

  template <class Visit>
  void for_each_entry(Visit visit) const {
    for (int32_t row = 0; row < pattern_.n; ++row) {
      for (int32_t entry = pattern_.row_start[row]; entry < pattern_.row_start[row + 1]; ++entry) {
        visit(row, pattern_.columns[entry], costs_[entry]);
      }
    }
  }

  double slack(int32_t row, int32_t column, double cost) const {
    return max_of(0.0, cost - row_price_[row] - column_price_[column]);
  }

  void relax(int32_t row, double so_far) {
    for (int32_t entry = pattern_.row_start[row]; entry < pattern_.row_start[row + 1]; ++entry) {
      const int32_t column = pattern_.columns[entry];
      const double distance = so_far + slack(row, column, costs_[entry]);
      if (settled_[column] || distance >= min_of(distance_[column], nearest_free_)) continue;
      if (row_of_[column] == none) nearest_free_ = distance;
      if (distance_[column] == infinity<double>) touched_.push_back(column);
      distance_[column] = distance;
      reached_from_[column] = row;
      queue_.push_back({distance, row_of_[column] != none, column});
      std::ranges::push_heap(queue_, std::greater{});
    }
  }

  const Pattern& pattern_;
  std::vector<double> costs_;
  std::vector<double> row_price_;
  std::vector<double> column_price_;
  std::vector<int32_t> column_of_;
  std::vector<int32_t> row_of_;

  // One search's state, by column. Only what it touched is reset.
  std::vector<double> distance_;
  std::vector<int32_t> reached_from_;
  std::vector<bool> settled_;
  std::vector<int32_t> touched_;
  std::vector<Candidate> queue_;
  double nearest_free_ = 0;  // Nothing further than this is worth queueing.
};

}  // namespace

std::vector<int32_t> match_pivots(const Call& call, const Pattern& pattern,
                                  std::vector<double> costs) {
  Assignment assignment(pattern, std::move(costs));
  for (int32_t row = 0; row < pattern.n; ++row) {
    if (assignment.is_matched(row)) continue;
    poll_interrupt();
    if (!assignment.augment(row)) {
      call.fail("the pattern is structurally singular: no column is left to pivot row ", row,
                " on");
    }
  }
  return assignment.row_of();
}

}  // namespace hotloop::sparse

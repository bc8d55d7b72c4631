// Chooses the order of elimination, which decides both the fill and the height of the elimination
// tree (see elimination.hpp).
//
// Minimum degree is quick, and gives little fill on most patterns. Where its arithmetic is heavy,
// nested dissection is tried too, and the order with less is taken.
//
// Minimum degree also gives a tall tree, and a GPU pays a barrier for every level. The alternative
// there is to eliminate in rounds. A round takes vertices of low degree, no two of which are
// neighbours, so none of them waits for another. That gives a short tree for a little more fill.
// Minimum degree works along a tridiagonal matrix one vertex after another, while rounds halve it
// each time, as cyclic reduction does:
//
//   round 1    [0] - 1 - [2] - 3 - [4] - 5 - [6]
//   round 2         [1] ------ 3 ------ [5]
//   round 3                   [3]
//
// The rounds are the multiple elimination of Liu, "Modification of the minimum-degree algorithm by
// multiple elimination" (1985), with a wide tolerance on the degree. Neither way always wins, so
// the orders are compared by an estimate of their arithmetic, storage and levels. A wide band's
// tree is tall even so. It is then cut at even intervals, and the vertices that cross each cut are
// put off, again as in cyclic reduction. Nested dissection is the last resort.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>

#include "sparse/analysis/elimination.hpp"

namespace hotloop::sparse {
namespace {

// What a level and a stored off-diagonal cost, in multiply-adds.
constexpr int64_t level_cost = 400;
constexpr int64_t off_diagonal_cost = 6;

// A large system seldom comes in a batch that would keep the GPU busy while it waits.
constexpr double large_system_level_cost = 20'000;

// Rounds work on the filled graph itself, so they take about as long as a factorisation. Past this
// much arithmetic they are not tried, unless it is little for the size of the matrix.
int64_t most_work(const Graph& graph) {
  return max_of<int64_t>(20'000'000, 12 * std::ssize(graph.neighbours));
}

// A round may take vertices of degree up to factor * lowest + extra. Reaching further gives fewer
// rounds and more fill.
struct Reach {
  double factor;
  int32_t extra;
};

constexpr Reach reaches[] = {{1.2, 1}, {1.5, 2}, {2, 3}};

// Nested dissection takes as long as several thousand multiply-adds for each entry of the graph.
// With fewer than this many, it would be repaid only after very many factorisations.
constexpr double least_work_to_dissect = 1500;

// An order's cost on a GPU in multiply-adds, or nothing if it passes the limit before levels are
// counted.
std::optional<int64_t> cost_of(const Elimination& elimination, int64_t limit) {
  const double work = elimination.operations() +
                      static_cast<double>(off_diagonal_cost * elimination.off_diagonals());
  if (work > static_cast<double>(limit)) return std::nullopt;
  return static_cast<int64_t>(work) + level_cost * elimination.height();
}

bool is_too_tall(const Elimination& elimination) {
  return sparse::is_too_tall(elimination.size(), elimination.height(), elimination.operations());
}

class Rounds {
 public:
  explicit Rounds(const Graph& graph)
      : adjacent_(graph.size()),
        remaining_(graph.size()),
        state_(graph.size()),
        seen_(graph.size()) {
    std::iota(remaining_.begin(), remaining_.end(), 0);
    for (const int32_t vertex : remaining_) {
      adjacent_[vertex].assign(graph.around(vertex).begin(), graph.around(vertex).end());
      std::erase(adjacent_[vertex], vertex);
    }
  }

  /// Gives up once it has done more than `budget` work.
  std::optional<std::vector<int32_t>> order(Reach reach, int64_t budget) && {
    while (!remaining_.empty()) {
      poll_interrupt();
      pick(reach);
      std::erase_if(remaining_, [&](int32_t vertex) { return state_[vertex] == eliminated; });
      for (const int32_t vertex : remaining_) {
        if (std::exchange(state_[vertex], open) == touched) absorb(vertex);
        if (++work_ > budget) return std::nullopt;
      }
    }
    return std::move(order_);
  }

 private:
  // A touched vertex is a neighbour of one that this round eliminates, so it must sit the round
  // out.
  enum State : std::uint8_t { open, touched, eliminated };

  int32_t degree(int32_t vertex) const { return static_cast<int32_t>(adjacent_[vertex].size()); }

  void pick(Reach reach) {
    int32_t lowest = largest<int32_t>;
    for (const int32_t vertex : remaining_) lowest = min_of(lowest, degree(vertex));
    // If all that is left is one clique, its order does not matter. Rounds would take one vertex
    // each, and as long as factoring it does.
    if (lowest + 1 == std::ssize(remaining_)) {
      for (const int32_t vertex : remaining_) state_[vertex] = eliminated;
      order_.insert(order_.end(), remaining_.begin(), remaining_.end());
      return;
    }
    std::vector<std::pair<int32_t, int32_t>> candidates;
    for (const int32_t vertex : remaining_) {
      if (degree(vertex) <= lowest * reach.factor + reach.extra)
        candidates.emplace_back(degree(vertex), vertex);
    }
    std::ranges::sort(candidates);
    for (const auto& [degree, vertex] : candidates) {
      if (state_[vertex] != open) continue;
      state_[vertex] = eliminated;
      order_.push_back(vertex);
      for (const int32_t neighbour : adjacent_[vertex]) state_[neighbour] = touched;
    }
  }

  // Replaces each eliminated neighbour by that neighbour's neighbours.
  void absorb(int32_t vertex) {
    merged_.clear();
    seen_[vertex] = ++stamp_;
    const auto add = [&](int32_t other) {
      ++work_;
      if (std::exchange(seen_[other], stamp_) != stamp_) merged_.push_back(other);
    };
    for (const int32_t neighbour : adjacent_[vertex]) {
      if (state_[neighbour] == eliminated) {
        std::ranges::for_each(adjacent_[neighbour], add);
      } else {
        add(neighbour);
      }
    }
    adjacent_[vertex] = merged_;
  }

  std::vector<std::vector<int32_t>> adjacent_;
  std::vector<int32_t> remaining_;
  std::vector<State> state_;
  std::vector<int32_t> seen_;
  std::vector<int32_t> merged_;
  std::vector<int32_t> order_;
  int32_t stamp_ = 0;
  int64_t work_ = 0;
};

std::vector<int32_t> shortened_by_rounds(const Graph& graph, const std::vector<int32_t>& sparsest) {
  constexpr int64_t wide_column = 8;
  const Elimination first(graph, sparsest);
  const std::optional<int64_t> first_cost = cost_of(first, most_work(graph));
  const bool is_wide_band =
      is_too_tall(first) && first.off_diagonals() > wide_column * first.size();
  std::vector<int32_t> best = sparsest;
  if (!first_cost || is_wide_band) return best;

  // These trials are most of the analysis, so they run side by side once that repays the threads.
  constexpr int64_t least_parallel_cost = 100'000;
  constexpr int count = std::size(reaches);
  std::optional<std::vector<int32_t>> orders[count];
  std::optional<int64_t> costs[count];
  interruptible_for(*first_cost < least_parallel_cost ? 1 : threads(), count, 1, [&](Piece piece) {
    auto& order = orders[piece.begin];
    order = Rounds(graph).order(reaches[piece.begin], 8 * min_of(*first_cost, most_work(graph)));
    if (order) costs[piece.begin] = cost_of(Elimination(graph, *order), most_work(graph));
  });
  int64_t least_cost = *first_cost;
  for (int trial = 0; trial < count; ++trial) {
    auto& order = orders[trial];
    const int64_t cost = costs[trial].value_or(least_cost);
    if (!order || cost >= least_cost) continue;
    least_cost = cost;
    best = std::move(*order);
  }
  return best;
}

// Cuts the order into equal pieces. Every second cut has a height of 2 or more, every fourth 3 or
// more, and so on. A vertex crosses the cuts between its earliest neighbour and itself, and the
// vertices are sorted by the highest that each crosses.
std::vector<int32_t> shortened_by_cuts(const Graph& graph, const Elimination& elimination,
                                       const std::vector<int32_t>& partner) {
  // A cut takes about as many vertices as a column has entries, so the pieces must be a few times
  // that. None need be shorter than fills a tile.
  const int64_t length = max_of<int64_t>(4 * elimination.off_diagonals() / graph.size(), 28);
  std::vector<uint32_t> piece_of(graph.size());
  for (int32_t step = 0; step < graph.size(); ++step)
    piece_of[elimination.order()[step]] = static_cast<uint32_t>(step / length);
  const auto height_of = [&](int32_t vertex) {
    uint32_t earliest = piece_of[vertex];
    for (const int32_t other : graph.around(vertex)) earliest = min_of(earliest, piece_of[other]);
    return std::bit_width(earliest ^ piece_of[vertex]);
  };
  std::vector<int32_t> by_height[33];
  for (const int32_t vertex : elimination.order()) {
    const bool is_single = partner.empty() || partner[vertex] == none;
    by_height[is_single ? height_of(vertex) : max_of(height_of(vertex), height_of(partner[vertex]))]
        .push_back(vertex);
  }
  std::vector<int32_t> order;
  order.reserve(graph.size());
  for (const auto& vertices : by_height)
    order.insert(order.end(), vertices.begin(), vertices.end());
  return order;
}

double cost_if_large(const Elimination& elimination) {
  return elimination.operations() + large_system_level_cost * elimination.height();
}

// Whether the vertices are in an order with no fill already, as a band's are: each one's later
// neighbours are all neighbours of the first of them.
bool has_no_fill(const Graph& graph) {
  for (int32_t vertex = 0; vertex < graph.size(); ++vertex) {
    const auto around = graph.around(vertex);
    const std::span later(std::ranges::upper_bound(around, vertex), around.end());
    if (later.size() < 2) continue;
    const auto next = graph.around(later[0]);
    // A hub's list is too long to read for each of its neighbours.
    const auto is_next_to = [&](int32_t other) { return std::ranges::binary_search(next, other); };
    if (!(next.size() > 8 * later.size() ? std::ranges::all_of(later, is_next_to)
                                         : std::ranges::includes(next, later)))
      return false;
  }
  return true;
}

}  // namespace

std::vector<int32_t> sparsest_order(const Graph& graph) {
  if (has_no_fill(graph)) return identity(graph.size());
  const Elimination first(graph, minimum_degree_order(graph));
  if (first.operations() < least_work_to_dissect * static_cast<double>(graph.neighbours.size()))
    return first.order();
  const std::optional<std::vector<int32_t>> dissected = dissection_order(graph);
  if (dissected && Elimination(graph, *dissected).operations() < first.operations())
    return *dissected;
  return first.order();
}

// A plane mesh's tree has a few times sqrt(n) levels, and dissection would only halve that. Nor can
// it gain where the levels are few beside the arithmetic.
bool is_too_tall(int64_t n, int64_t levels, double operations) {
  constexpr double most_operations_per_level = 5e5;
  const auto height = static_cast<double>(levels);
  return height > 200 + 16 * std::sqrt(n) && operations < most_operations_per_level * height;
}

std::vector<int32_t> short_enough_order(const Graph& graph, const std::vector<int32_t>& sparsest,
                                        const std::vector<int32_t>& partner) {
  const Elimination first(graph, sparsest);
  if (!is_too_tall(first)) return sparsest;
  std::vector<int32_t> cut = shortened_by_cuts(graph, first, partner);
  return cost_if_large(Elimination(graph, cut)) < cost_if_large(first) ? cut : sparsest;
}

std::vector<int32_t> shortest_order(const Graph& graph, const std::vector<int32_t>& sparsest) {
  std::vector<int32_t> order = short_enough_order(graph, shortened_by_rounds(graph, sparsest));
  const Elimination first(graph, order);
  if (!is_too_tall(first)) return order;
  const std::optional<std::vector<int32_t>> dissected = dissection_order(graph);
  const bool gains =
      dissected && cost_if_large(Elimination(graph, *dissected)) < cost_if_large(first);
  return gains ? *dissected : order;
}

}  // namespace hotloop::sparse

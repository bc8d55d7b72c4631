// The graphs that an order of elimination is chosen for.
#include <algorithm>
#include <numeric>
#include <utility>

#include "sparse/analysis/analysis.hpp"

namespace hotloop::sparse {

Graph pivot_graph(const Pattern& pattern, const Pivots& pivots) {
  if (pivots.filled) return *pivots.filled;
  const auto for_each_edge = [&](int32_t vertex, auto visit) {
    for_each_in_block(pattern, pivots, vertex, visit);
  };
  // `mirror` is the transpose, made by a counting sort. Each `start` begins as its list's end and
  // is counted down as the list fills, which leaves it at the beginning and the list sorted.
  Graph mirror{std::vector<int32_t>(pattern.n + 1)};
  for (int32_t vertex = 0; vertex < pattern.n; ++vertex)
    for_each_edge(vertex, [&](int32_t column) { ++mirror.start[column]; });
  std::partial_sum(mirror.start.begin(), mirror.start.end(), mirror.start.begin());
  mirror.neighbours.resize(mirror.start.back());
  for (int32_t vertex = pattern.n - 1; vertex >= 0; --vertex)
    for_each_edge(vertex, [&](int32_t to) { mirror.neighbours[--mirror.start[to]] = vertex; });

  Graph graph;
  graph.start.reserve(pattern.n + 1);
  graph.neighbours.reserve(mirror.neighbours.size());
  std::vector<int32_t> own;
  for (int32_t vertex = 0; vertex < pattern.n; ++vertex) {
    own.clear();
    for_each_edge(vertex, [&](int32_t column) { own.push_back(column); });
    // A symmetric matrix's pivots are on its diagonal even where that is not stored.
    if (const auto at = std::ranges::lower_bound(own, vertex); at == own.end() || *at != vertex)
      own.insert(at, vertex);
    std::ranges::set_union(own, mirror.around(vertex), std::back_inserter(graph.neighbours));
    graph.end_vertex();
  }
  return graph;
}

Graph contracted(const Graph& graph, const Groups& groups) {
  const auto members = [&](int32_t group) {
    return std::span(groups[group].begin(), std::ranges::find(groups[group], none));
  };
  const auto count = static_cast<int32_t>(groups.size());
  std::vector<int32_t> group_of(graph.size());
  for (int32_t group = 0; group < count; ++group) {
    for (const int32_t vertex : members(group)) group_of[vertex] = group;
  }
  Graph smaller;
  std::vector<int32_t> seen_by(count, none);
  for (int32_t group = 0; group < count; ++group) {
    for (const int32_t vertex : members(group)) {
      for (const int32_t neighbour : graph.around(vertex)) {
        if (std::exchange(seen_by[group_of[neighbour]], group) != group)
          smaller.neighbours.push_back(group_of[neighbour]);
      }
    }
    std::sort(smaller.neighbours.begin() + smaller.start.back(), smaller.neighbours.end());
    smaller.end_vertex();
  }
  return smaller;
}

}  // namespace hotloop::sparse

// The stages of analysis, in order. Each has a file of its name.
#pragma once

#include <vector>

#include "core/call.hpp"
#include "sparse/schedule.hpp"

namespace hotloop::sparse {

template <class T>
using Owned = std::vector<T>;

using HostSchedule = BasicSchedule<Owned>;

/// A checked CSR pattern, with each row's columns sorted and distinct.
struct Pattern {
  int32_t n = 0;
  std::vector<int32_t> row_start;     ///< [n + 1]
  std::vector<int32_t> columns;       ///< One for each distinct entry.
  std::vector<int32_t> source_start;  ///< Into `sources`, for each distinct entry and one more.
  std::vector<int32_t> sources;       ///< [nnz] Positions in the caller's arrays.
};

/// pattern.cpp
Pattern read_pattern(const Call& call, const View& indptr, const View& indices);

/// matching.cpp: for each column, the row that holds its pivot.
std::vector<int32_t> match_pivots(const Call& call, const Pattern& pattern, const View& samples);

/// The neighbours of each vertex. Here: the pattern of A + A', once each row has been
/// moved to its pivot's column.
struct Graph {
  std::vector<int32_t> start;
  std::vector<int32_t> neighbours;
};

/// ordering.cpp
Graph pivot_graph(const Pattern& pattern, const std::vector<int32_t>& pivot_row);

/// ordering.cpp: the columns in an order of elimination that keeps the fill low.
std::vector<int32_t> order_for_fill(const Graph& graph);

/// symbolic.cpp
HostSchedule build_schedule(const Call& call, const Pattern& pattern,
                            const std::vector<int32_t>& pivot_row, const Graph& graph,
                            const std::vector<int32_t>& order);

/// The inverse of a permutation.
inline std::vector<int32_t> inverse(const std::vector<int32_t>& permutation) {
  std::vector<int32_t> result(permutation.size());
  for (std::size_t i = 0; i < permutation.size(); ++i)
    result[permutation[i]] = static_cast<int32_t>(i);
  return result;
}

}  // namespace hotloop::sparse

// Two orders that keep the fill low, both computed by Eigen. Minimum degree
// always eliminates next the vertex with the fewest neighbours, since those all become joined.
//
// AMD serves pivots that are fixed: Amestoy, Davis and Duff, "An approximate minimum degree
// ordering algorithm" (1996). COLAMD serves pivot rows that are yet to be chosen: Davis, Gilbert,
// Larimore and Ng, "A column approximate minimum degree ordering algorithm" (2004).
#include <Eigen/OrderingMethods>
#include <Eigen/SparseCore>

#include "sparse/analysis/analysis.hpp"

namespace hotloop::sparse {
namespace {

using Columns = Eigen::SparseMatrix<char, Eigen::ColMajor, int32_t>;
using Permutation = Eigen::PermutationMatrix<Eigen::Dynamic, Eigen::Dynamic, int32_t>;

Columns pattern_of(const std::vector<int32_t>& start, const std::vector<int32_t>& rows) {
  const std::vector<char> values(rows.size());
  const int64_t n = std::ssize(start) - 1;
  return Eigen::Map<const Columns>(n, n, std::ssize(rows), start.data(), rows.data(),
                                   values.data());
}

}  // namespace

std::vector<int32_t> minimum_degree_order(const Graph& graph) {
  const Columns matrix = pattern_of(graph.start, graph.neighbours);
  Permutation order;
  Eigen::AMDOrdering<int32_t>()(matrix.selfadjointView<Eigen::Lower>(), order);
  return {order.indices().begin(), order.indices().end()};
}

std::vector<int32_t> order_for_any_pivots(const HostMatrix& matrix, bool transposed) {
  const HostLines& equations = transposed ? matrix.columns : matrix.rows;
  const HostLines& unknowns = transposed ? matrix.rows : matrix.columns;
  std::vector<int32_t> rows;
  rows.reserve(unknowns.entries.size());
  for (const Entry entry : unknowns.entries) rows.push_back(equations.line_of[entry.other]);
  Permutation steps;  // Unlike AMD's, this gives each column's step.
  Eigen::COLAMDOrdering<int32_t>()(pattern_of(unknowns.start, rows), steps);
  std::vector<int32_t> order(matrix.n);
  for (int32_t column = 0; column < matrix.n; ++column) order[steps.indices()[column]] = column;
  return order;
}

}  // namespace hotloop::sparse

// The pivots' graph, and its approximate minimum degree order, both from Eigen.
#include <Eigen/OrderingMethods>
#include <Eigen/SparseCore>

#include "sparse/analysis.hpp"

namespace hotloop::sparse {

Graph pivot_graph(const Pattern& pattern, const std::vector<int32_t>& pivot_row) {
  std::vector<Eigen::Triplet<char, int32_t>> edges;
  for (int32_t vertex = 0; vertex < pattern.n; ++vertex) {
    const int32_t row = pivot_row[vertex];
    for (int32_t entry = pattern.row_start[row]; entry < pattern.row_start[row + 1]; ++entry) {
      edges.emplace_back(vertex, pattern.columns[entry]);
      edges.emplace_back(pattern.columns[entry], vertex);
    }
  }
  Eigen::SparseMatrix<char, Eigen::ColMajor, int32_t> matrix(pattern.n, pattern.n);
  matrix.setFromTriplets(edges.begin(), edges.end());
  return {{matrix.outerIndexPtr(), matrix.outerIndexPtr() + pattern.n + 1},
          {matrix.innerIndexPtr(), matrix.innerIndexPtr() + matrix.nonZeros()}};
}

std::vector<int32_t> minimum_degree_order(const Graph& graph) {
  const int32_t n = graph.size();
  if (n == 0) return {};
  using Matrix = Eigen::SparseMatrix<char, Eigen::ColMajor, int32_t>;
  const std::vector<char> values(graph.neighbours.size());
  const Matrix matrix = Eigen::Map<const Matrix>(n, n, std::ssize(values), graph.start.data(),
                                                 graph.neighbours.data(), values.data());
  Eigen::PermutationMatrix<Eigen::Dynamic, Eigen::Dynamic, int32_t> order;
  Eigen::AMDOrdering<int32_t>()(matrix.selfadjointView<Eigen::Lower>(), order);
  return {order.indices().data(), order.indices().data() + n};
}

}  // namespace hotloop::sparse

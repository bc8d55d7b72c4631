#include "sparse/analysis.hpp"
#include "sparse/plan.hpp"

namespace hotloop::sparse {

Plan analyze(const View& indptr, const View& indices, const View& values) {
  Call call("sparse.analyze");
  call.reads("indptr", indptr).dtype({DType::int32, DType::int64}).rank(1, "[n + 1]");
  call.reads("indices", indices).dtype({DType::int32, DType::int64}).rank(1, "[nnz]");
  const int64_t nnz = indices.size();
  call.reads("values", values)
      .dtype({DType::float64})
      .rank(1, 2, "[nnz] or [samples, nnz]")
      .shape(values.rank() == 1 ? Dims{nnz} : Dims{greater<int64_t>(values.shape[0], 1), nnz});
  if (call.device().is_cuda()) call.fail("the arrays must be on the cpu, got ", call.device());

  const Pattern pattern = read_pattern(call, indptr, indices);
  const std::vector<int32_t> pivot_row = match_pivots(call, pattern, values);
  const Graph graph = pivot_graph(pattern, pivot_row);
  const std::vector<int32_t> order = order_for_fill(graph);
  return Plan(
      std::make_shared<Plan::State>(build_schedule(call, pattern, pivot_row, graph, order)));
}

}  // namespace hotloop::sparse

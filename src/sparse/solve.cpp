#include "sparse/solve.hpp"

#include "sparse/plan.hpp"

namespace hotloop::sparse {
namespace {

constexpr const char* operation = "sparse.Plan.solve";

template <class T, class Void>
Batched<T> batched(const BasicView<Void>& view) {
  return {.data = static_cast<T*>(view.data),
          .system_stride = view.shape[0] == 1 ? 0 : view.strides[0],
          .side_stride = view.rank() == 3 ? view.strides[1] : 0,
          .stride = view.strides.back()};
}

// The job, all but its schedule.
Solve check(Call& call, const Stats& stats, const View& values, const View& rhs,
            const Result& result, const SolveOptions& options) {
  call.reads("values", values)
      .dtype({DType::float64})
      .rank(2, "[batch, nnz]")
      .shape({values.shape[0], stats.nnz});
  const Argument& sides =
      call.reads("rhs", rhs).dtype({DType::float64}).rank(2, 3, "[batch, n] or [batch, k, n]");
  const int64_t systems = values.shape[0] == 1 ? rhs.shape[0] : values.shape[0];
  Dims shape = rhs.shape;
  shape[rhs.rank() - 1] = stats.n;
  if (shape[0] != 1) shape[0] = systems;
  sides.shape(shape);
  shape[0] = systems;
  call.writes("x", result.x).dtype({DType::float64}).shape(shape);
  call.writes("status", result.status).dtype({DType::int32}).shape({systems});
  call.writes("backward_error", result.backward_error).dtype({DType::float64}).shape({systems});
  if (!(options.tolerance >= 0)) call.fail("tolerance must be 0 or more, got ", options.tolerance);
  if (options.max_refinements < 0) {
    call.fail("max_refinements must be 0 or more, got ", options.max_refinements);
  }
  return {.schedule = {},
          .systems = systems,
          .sides = rhs.rank() == 3 ? rhs.shape[1] : 1,
          .values = batched<const double>(values),
          .rhs = batched<const double>(rhs),
          .x = batched<double>(result.x),
          .status = batched<Status>(result.status),
          .backward_error = batched<double>(result.backward_error),
          .options = options};
}

}  // namespace

void Plan::solve(const View& values, const View& rhs, const Result& result,
                 const SolveOptions& options, const Context& context) const {
  Call call(operation);
  Solve job = check(call, stats(), values, rhs, result, options);
  job.schedule = state_->on_device(call.device(), context.stream);
  call.run(context, job);
}

std::size_t Plan::solve_workspace(const View& values, const View& rhs, const Result& result,
                                  const SolveOptions& options) const {
  Call call(operation);
  Solve job = check(call, stats(), values, rhs, result, options);
  job.schedule = state_->on_device(Device::cpu(), nullptr);  // Sizing follows no pointer.
  return call.workspace_bytes(job);
}

}  // namespace hotloop::sparse

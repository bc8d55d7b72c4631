// The front of Plan::solve, whose checks Factors::solve shares.
#include "sparse/checking/recovery.hpp"
#include "sparse/request.hpp"

namespace hotloop::sparse {

Batched batched(const View& view) {
  return {.data = const_cast<void*>(view.data),
          .system_stride = view.shape[0] == 1 ? 0 : view.strides[0],
          .side_stride = view.rank() == 3 ? view.strides[1] : 0,
          .stride = view.strides.back()};
}

double default_tolerance(DType dtype) {
  return real_type_of(dtype) == DType::float32 ? 1e-5 : 1e-12;
}

void check_values(Call& call, const char* name, const Stats& stats, const View& values) {
  call.reads(name, values)
      .dtype({DType::float64, DType::float32, DType::complex128, DType::complex64})
      .rank(2, "[batch, nnz]")
      .shape({values.shape[0], stats.nnz});
}

namespace {

// Checks the arguments other than `values`, which the caller has checked, and returns the job with
// its plan still to be filled in.
Solve check_solve(Call& call, const Stats& stats, const View& values, const View& rhs,
                  const Result& result, const SolveOptions& options) {
  const Argument& sides =
      call.reads("rhs", rhs).dtype({values.dtype}).rank(2, 3, "[batch, n] or [batch, k, n]");
  const int64_t systems = values.shape[0] == 1 ? rhs.shape[0] : values.shape[0];
  Dims shape = rhs.shape;
  shape[rhs.rank() - 1] = stats.n;
  if (shape[0] != 1) shape[0] = systems;
  sides.shape(shape);
  shape[0] = systems;
  if (options.active)
    call.reads("active", *options.active).dtype({DType::boolean}).shape({systems});

  call.writes("x", result.x).dtype({values.dtype}).shape(shape);
  call.writes("status", result.status).dtype({DType::int32}).shape({systems});
  call.writes("backward_error", result.backward_error)
      .dtype({real_type_of(values.dtype)})
      .shape({systems});
  const double tolerance = options.tolerance.value_or(default_tolerance(values.dtype));
  if (!(tolerance >= 0)) call.fail("tolerance must be 0 or more, got ", tolerance);
  if (options.max_refinements < 0)
    call.fail("max_refinements must be 0 or more, got ", options.max_refinements);

  return {.dtype = values.dtype,
          .systems = systems,
          .matrices = values.shape[0],
          .values = batched(values),
          .sides = rhs.rank() == 3 ? rhs.shape[1] : 1,
          .rhs = batched(rhs),
          .active = options.active ? batched(*options.active) : Batched{},
          .x = batched(result.x),
          .status = batched(result.status),
          .backward_error = batched(result.backward_error),
          .transpose = options.transpose,
          .tolerance = tolerance,
          .max_refinements = options.max_refinements,
          .keep_skipped = options.keep_skipped};
}

}  // namespace

Request::Request(const Stats& stats, const View& values, const View& rhs, const Result& result,
                 const SolveOptions& options, std::optional<void*> kept)
    : call_(kept ? "sparse.Factors.solve" : "sparse.Plan.solve"),
      values_(values),
      rhs_(rhs),
      result_(result),
      recovering_(options.recover) {
  check_values(call_, kept ? "the factored values" : "values", stats, values);
  job_ = check_solve(call_, stats, values, rhs, result, options);
  if (!kept) return;
  job_.task = Solve::Task::solve;
  job_.kept = *kept;
}

std::size_t Request::workspace_bytes(const Analysis& analysis) {
  job_.plan = analysis.on_host;
  return call_.workspace_bytes(job_);
}

void Request::run(const Analysis& analysis, const Uploaded& plan, const gpu::Owner& owner,
                  const Context& context) {
  if (recovering_) call_.refuse_capture(context.stream);
  job_.plan = plan;
  call_.keep_for_graph(context, owner);
  call_.run(context, job_);
  if (!recovering_) return;
  call_.on_heap([&] { recover(analysis.matrix, job_, values_, rhs_, result_, context.stream); });
}

void Plan::solve(const View& values, const View& rhs, const Result& result,
                 const SolveOptions& options, const Context& context) const {
  Request request(stats(), values, rhs, result, options);
  const Uploaded& plan = state_->on_device(request.device(), context.stream);
  request.run(state_->analysis_for(request.device()), plan, state_, context);
}

std::size_t Plan::solve_workspace(const View& values, const View& rhs, const Result& result,
                                  const SolveOptions& options) const {
  Request request(stats(), values, rhs, result, options);
  return request.workspace_bytes(state_->analysis_for(request.device()));
}

void solve_on_host(const Analysis& analysis, const View& values, const View& rhs,
                   const Result& result, const SolveOptions& options) {
  Request(analysis.stats, values, rhs, result, options).run(analysis, analysis.on_host, {}, {});
}

}  // namespace hotloop::sparse

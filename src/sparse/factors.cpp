// The fronts for factors that are kept.
#include "sparse/internals.hpp"
#include "sparse/request.hpp"

namespace hotloop::sparse {
namespace {

Solve kept_job(Solve::Task task, const Uploaded& plan, const View& values, void* factors) {
  return {.task = task,
          .plan = plan,
          .dtype = values.dtype,
          .systems = values.shape[0],
          .matrices = values.shape[0],
          .values = batched(values),
          .kept = factors,
          .tolerance = default_tolerance(values.dtype)};
}

void check_factors(const Argument& factors, std::size_t bytes) {
  factors.dtype({DType::uint8}).rank(1, "[bytes]").dense();
  if (factors.view.size() < static_cast<int64_t>(bytes))
    Call(factors.operation).fail("factors must hold ", bytes, " bytes, got ", factors.view.size());
  if (reinterpret_cast<std::uintptr_t>(factors.view.data) % 64 != 0)
    Call(factors.operation).fail("factors must be aligned to 64 bytes, got ", factors.view.data);
}

}  // namespace

std::size_t Internals::factors_bytes(const Plan& plan, const View& values) {
  Call call("sparse.Plan.factor");
  check_values(call, "values", plan.stats(), values);
  const Uploaded& counts = plan.state_->analysis_for(values.device).on_host;
  return call.workspace_bytes(KeptSize{kept_job(Solve::Task::factor, counts, values, nullptr)});
}

void Internals::factor_into(const Plan& plan, const View& values, const MutableView& factors,
                            const Context& context) {
  Call call("sparse.Plan.factor");
  check_values(call, "values", plan.stats(), values);
  check_factors(call.writes("factors", factors), factors_bytes(plan, values));
  const Uploaded& uploaded = plan.state_->on_device(values.device, context.stream);
  call.keep_for_graph(context, plan.state_);
  call.run(context, kept_job(Solve::Task::factor, uploaded, values, factors.data));
}

void Internals::solve_from(const Plan& plan, const View& values, const View& factors,
                           const View& rhs, const Result& result, const SolveOptions& options,
                           const Context& context) {
  Call call("sparse.Factors.solve");
  call.reads("values", values);
  check_factors(call.reads("factors", factors), factors_bytes(plan, values));
  Request request(plan.stats(), values, rhs, result, options, const_cast<void*>(factors.data));
  const Uploaded& uploaded = plan.state_->on_device(values.device, context.stream);
  request.run(plan.state_->analysis_for(values.device), uploaded, plan.state_, context);
}

struct Factors::State {
  Plan plan;
  Buffer factors;
  Buffer memory;
  MutableView values;   // In `memory`.
  Buffer scratch = {};  // For factoring, so that refactor() needs no workspace.

  static const State& of(const Call& call, const std::shared_ptr<State>& state) {
    if (state == nullptr) call.fail("these Factors have been moved from");
    return *state;
  }

  const Analysis& analysis() const { return plan.state_->analysis_for(values.device); }
  const Uploaded& uploaded(Stream stream) const {
    return plan.state_->on_device(values.device, stream);
  }

  Inspect inspection(const Uploaded& with) const {
    const Solve job = kept_job(Solve::Task::solve, with, values, factors.data());
    Inspect both{job, job};
    both.transposed.transpose = Transpose::plain;
    return both;
  }

  // `add_outputs(state, job)` checks the outputs, and points the job to them.
  template <class AddOutputs>
  static void inspect(Call& call, const std::shared_ptr<State>& state, const Context& context,
                      AddOutputs add_outputs) {
    const State& own = of(call, state);
    call.reads("the factored values", own.values);
    Inspect job = own.inspection(own.uploaded(context.stream));
    add_outputs(own.values, job);
    call.keep_for_graph(context, state);
    call.run(context, job);
  }
};

Factors Plan::factor(const View& values, const Context& context) const {
  Factors factors(*this, values);
  factors.refactor(values, context);
  return factors;
}

Factors::Factors(const Plan& plan, const View& values) {
  Buffer factors(values.device, Internals::factors_bytes(plan, values));
  Buffer memory(values.device, values.size() * size_of(values.dtype));
  const MutableView own = memory.view(values.dtype, values.shape);
  state_ = std::make_shared<State>(State{plan, std::move(factors), std::move(memory), own});
}

void Factors::refactor(const View& values, const Context& context) {
  Call call("sparse.Factors.refactor");
  const State& state = State::of(call, state_);
  const MutableView& own = state.values;
  call.reads("values", values).dtype({own.dtype}).shape(own.shape);
  if (values.device != own.device)
    call.fail("values is on ", values.device, " but the factors are on ", own.device);
  const Solve job =
      kept_job(Solve::Task::factor, state.uploaded(context.stream), values, state.factors.data());
  // It grows only if the number of threads does.
  if (const std::size_t bytes = call.workspace_bytes(job); bytes > state.scratch.bytes())
    state_->scratch = Buffer(own.device, bytes);
  call.keep_for_graph(context, state_);
  call.run({context.stream, {state.scratch.data(), state.scratch.bytes(), own.device}}, job);
  copy(values, own, context.stream);
}

void Factors::solve(const View& rhs, const Result& result, const SolveOptions& options,
                    const Context& context) const {
  const State& state = State::of(Call("sparse.Factors.solve"), state_);
  const View values = state.values;
  Request request(state.plan.stats(), values, rhs, result, options, state.factors.data());
  request.run(state.analysis(), state.uploaded(context.stream), state_, context);
}

std::size_t Factors::solve_workspace(const View& rhs, const Result& result,
                                     const SolveOptions& options) const {
  const State& state = State::of(Call("sparse.Factors.solve"), state_);
  return Request(state.plan.stats(), state.values, rhs, result, options, state.factors.data())
      .workspace_bytes(state.analysis());
}

void Factors::slogdet(const MutableView& sign, const MutableView& log_abs,
                      const Context& context) const {
  Call call("sparse.Factors.slogdet");
  State::inspect(call, state_, context, [&](const View& values, Inspect& job) {
    call.writes("sign", sign).dtype({values.dtype}).shape({values.shape[0]});
    call.writes("log_abs", log_abs).dtype({real_type_of(values.dtype)}).shape({values.shape[0]});
    job.sign = batched(sign);
    job.log_abs = batched(log_abs);
  });
}

void Factors::inertia(const MutableView& counts, const Context& context) const {
  Call call("sparse.Factors.inertia");
  State::inspect(call, state_, context, [&](const View& values, Inspect& job) {
    const Kind kind = job.plain.plan.matrix.kind;
    if (kind == Kind::general)
      call.fail("the plan's kind must be definite, symmetric or hermitian, got general");
    if (kind == Kind::symmetric && values.dtype != real_type_of(values.dtype))
      call.fail("a complex symmetric matrix has complex eigenvalues, and so no inertia");
    call.writes("counts", counts).dtype({DType::int32}).shape({values.shape[0], 3});
    job.inertia = batched(counts);
  });
}

void Factors::condition(const MutableView& estimate, const Context& context) const {
  Call call("sparse.Factors.condition");
  State::inspect(call, state_, context, [&](const View& values, Inspect& job) {
    call.writes("estimate", estimate).dtype({real_type_of(values.dtype)}).shape({values.shape[0]});
    job.condition = batched(estimate);
  });
}

std::size_t Factors::inspection_workspace() const {
  Call call("sparse.Factors.inspection_workspace");
  const State& state = State::of(call, state_);
  call.reads("the factored values", state.values);
  return call.workspace_bytes(state.inspection(state.analysis().on_host));
}

}  // namespace hotloop::sparse

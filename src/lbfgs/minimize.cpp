// The host's side of a solve: it checks, then goes back and forth between the objective and the
// state machines until none wants another evaluation.
#include "hotloop/lbfgs.hpp"
#include "lbfgs/problems.hpp"

namespace hotloop::lbfgs {
namespace {

constexpr const char* operation = "lbfgs.minimize";

Source check_bound(Call& call, const char* name, const std::optional<View>& bound, const View& x0) {
  if (!bound) return {};
  call.reads(name, *bound).dtype({x0.dtype}).rank(0, 2, "[], [n] or [batch, n]");
  View spread(bound->data, bound->dtype, x0.shape, {0, 0}, bound->device);
  for (int axis = 0; axis < bound->rank(); ++axis) {
    const int target = axis + 2 - bound->rank();
    if (bound->shape[axis] == 1) continue;
    if (bound->shape[axis] != x0.shape[target]) {
      call.fail(name, " must broadcast to ", x0.shape, ", got ", bound->shape);
    }
    spread.strides[target] = bound->strides[axis];
  }
  return elements_of(spread);
}

void check_result(Call& call, const View& x0, const Result& result) {
  const Dims batch{x0.shape[0]};
  call.writes("x", result.x).dtype({x0.dtype}).shape(x0.shape).contiguous_rows();
  call.writes("fun", result.fun).dtype({x0.dtype}).shape(batch);
  call.writes("grad_norm", result.grad_norm).dtype({x0.dtype}).shape(batch);
  call.writes("status", result.status).dtype({DType::int32}).shape(batch);
  call.writes("iterations", result.iterations).dtype({DType::int32}).shape(batch);
  call.writes("evaluations", result.evaluations).dtype({DType::int32}).shape(batch);
}

detail::Limits<double> check_limits(const Call& call, DType dtype, const Options& options) {
  const double ftol =
      options.ftol.value_or(4 * (dtype == DType::float32 ? epsilon<float> : epsilon<double>));
  for (const auto& [name, value] : {std::pair{"gtol", options.gtol},
                                    {"ftol", ftol},
                                    {"xtol", options.xtol},
                                    {"max_iter", options.max_iter}}) {
    if (!(value >= 0)) call.fail(name, " must be 0 or more, got ", value);
  }
  return {options.gtol, ftol, options.xtol, options.max_iter};
}

// A checked request.
struct Request {
  Call call{operation};
  Source lower;
  Source upper;
  detail::Limits<double> limits;

  Request(const View& x0, const Result& result, const Options& options) {
    check_start(call, x0, options.history);
    lower = check_bound(call, "lower", options.lower, x0);
    upper = check_bound(call, "upper", options.upper, x0);
    check_result(call, x0, result);
    limits = check_limits(call, x0.dtype, options);
  }

  Start lay_out(Arena& arena, const View& x0, int history) const {
    return {.problems = {arena, x0.dtype, x0.shape, history, Solver::vectors},
            .solver = {.progress = arena.take<detail::Progress<double>>(x0.shape[0]),
                       .trials = arena.take<char>(x0.size() * size_of(x0.dtype)),
                       .signal = arena.take<uint64_t>(1)},
            .x0 = elements_of(x0),
            .lower = lower,
            .upper = upper};
  }

  std::size_t bytes(const View& x0, int history) const {
    Arena sizer;
    lay_out(sizer, x0, history);
    return sizer.bytes();
  }
};

void check_evaluation(const View& trials, const Result& result, const Evaluation& evaluation) {
  Call call(operation);
  call.writes("x", result.x);
  call.reads("the objective's f", evaluation.f).dtype({trials.dtype}).shape({trials.shape[0]});
  call.reads("the objective's g", evaluation.g)
      .dtype({trials.dtype})
      .shape(trials.shape)
      .contiguous_rows();
}

}  // namespace

void minimize(const Function& function, const View& x0, const Result& result,
              const Options& options, const Context& context) {
  const Request request(x0, result, options);
  const Call& call = request.call;
  call.refuse_capture(context.stream);
  if (x0.shape[0] == 0) return;
  Buffer borrowed;
  Arena arena(call.find_workspace(context, request.bytes(x0, options.history), borrowed));
  const Start start = request.lay_out(arena, x0, options.history);

  uint64_t signal = 0;
  const MutableView signal_here(&signal, {});
  const MutableView signal_there(start.solver.signal, {}, x0.device);
  copy(signal_here, signal_there, context.stream);
  call.run(context, start);
  copy(signal_there, signal_here, context.stream);
  if (signal != 0) {
    call.fail("the bounds of problem ", x0.shape[0] - static_cast<int64_t>(signal),
              " leave no finite point: each lower must be at most its upper, and neither NaN");
  }

  const View trials(start.solver.trials, x0.dtype, x0.shape, dense_strides(x0.shape), x0.device);
  for (uint64_t round = 1; signal == round - 1; ++round) {
    const Evaluation evaluation = function(trials);
    check_evaluation(trials, result, evaluation);
    call.run(context, Tell{.problems = start.problems,
                           .solver = start.solver,
                           .limits = request.limits,
                           .round = round,
                           .f = elements_of(evaluation.f),
                           .g = rows_of(evaluation.g),
                           .x = rows_of(result.x),
                           .fun = elements_of(result.fun),
                           .grad_norm = elements_of(result.grad_norm),
                           .status = elements_of(result.status),
                           .iterations = elements_of(result.iterations),
                           .evaluations = elements_of(result.evaluations)});
    copy(signal_there, signal_here, context.stream);
  }
}

std::size_t minimize_workspace(const View& x0, const Result& result, const Options& options) {
  return Request(x0, result, options).bytes(x0, options.history);
}

}  // namespace hotloop::lbfgs

#include "lbfgs/request.hpp"

#include "hotloop/detail/lbfgs/verification.hpp"

#include <algorithm>

#include "lbfgs/elementwise.hpp"

namespace hotloop::lbfgs {
namespace {

detail::Table check_broadcast(Call& call, const char* name, const std::optional<View>& given,
                              const View& x0) {
  if (!given) return {};
  call.reads(name, *given).dtype({x0.dtype}).rank(0, 2, "[], [n] or [batch, n]");
  View spread(given->data, given->dtype, x0.shape, {0, 0}, given->device);
  for (int axis = 0; axis < given->rank(); ++axis) {
    const int target = axis + 2 - given->rank();
    if (given->shape[axis] == 1) continue;
    if (given->shape[axis] != x0.shape[target])
      call.fail(name, " must broadcast to ", x0.shape, ", got ", given->shape);
    spread.strides[target] = given->strides[axis];
  }
  return table_of(spread);
}

void check_search(const Call& call, DType dtype, const Options& options,
                  detail::Settings& settings) {
  const LineSearch search = options.line_search;
  if (search != LineSearch::wolfe && search != LineSearch::parallel && search != LineSearch::none)
    call.fail("line_search must be wolfe, parallel or none, got ", static_cast<int>(search));
  if (search != LineSearch::parallel && !options.step_lengths.empty())
    call.fail("step_lengths needs the line search 'parallel'");
  if (search != LineSearch::none && (options.step || options.max_step))
    call.fail(options.step ? "step" : "max_step", " needs the line search 'none'");

  constexpr double usual_lengths[] = {0.03, 0.1, 0.3, 1, 3};
  const double step[] = {options.step.value_or(1)};
  std::span<const double> lengths = options.step_lengths;
  if (lengths.empty()) lengths = usual_lengths;
  if (search != LineSearch::parallel) lengths = step;
  if (lengths.size() > detail::most_step_lengths) {
    call.fail("step_lengths may hold ", detail::most_step_lengths, " values, got ", lengths.size());
  }
  for (const double length : lengths) {
    const double rounded = dtype == DType::float32 ? static_cast<float>(length) : length;
    if (rounded <= 0 || !is_finite(rounded)) {
      call.fail(options.step ? "step" : "step_lengths", " must be positive and finite, got ",
                length);
    }
  }
  settings.max_step = options.max_step.value_or(infinity<double>);
  if (!(settings.max_step > 0)) call.fail("max_step must be positive, got ", settings.max_step);
  settings.candidates = static_cast<int>(lengths.size());
  std::ranges::copy(lengths, settings.step_lengths);
  // After a backtrack, the longest candidate is 0.3 times what the shortest was.
  settings.backtrack = 0.3 * std::ranges::min(lengths) / std::ranges::max(lengths);
}

}  // namespace

const Argument& check_start(Call& call, const View& x0, int history) {
  if (history < 1 || history > detail::longest_history)
    call.fail("history must be from 1 to ", detail::longest_history, ", got ", history);
  return call.reads("x0", x0).dtype({DType::float32, DType::float64}).rank(2, "[batch, n]");
}

detail::Table table_of(const View& view) {
  return {const_cast<void*>(view.data), view.strides[0], view.rank() > 1 ? view.strides[1] : 0};
}

detail::Outputs check_result(Call& call, DType dtype, const Dims& shape, const Result& result) {
  const auto each = [&](const char* name, const MutableView& view, DType own) {
    return table_of(call.writes(name, view).dtype({own}).shape({shape[0]}).view);
  };
  return {.x = table_of(call.writes("x", result.x).dtype({dtype}).shape(shape).view),
          .fun = each("fun", result.fun, dtype),
          .grad_norm = each("grad_norm", result.grad_norm, dtype),
          .status = each("status", result.status, DType::int32),
          .iterations = each("iterations", result.iterations, DType::int32),
          .evaluations = each("evaluations", result.evaluations, DType::int32)};
}

Request::Request(Call& call, const View& x0, const Options& options)
    : dtype(x0.dtype), inputs(), settings() {
  check_start(call, x0, options.history);
  inputs.count = x0.shape[0];
  inputs.n = x0.shape[1];
  inputs.x0 = table_of(x0);
  inputs.lowers = check_broadcast(call, "lower", options.lower, x0);
  inputs.uppers = check_broadcast(call, "upper", options.upper, x0);
  inputs.scales = check_broadcast(call, "scale", options.scale, x0);
  if (options.sizes) {
    call.reads("sizes", *options.sizes).indices().shape({inputs.count});
    inputs.sizes = table_of(*options.sizes);
    inputs.wide_sizes = options.sizes->dtype == DType::int64;
  }

  settings.features = {.bounded = options.lower || options.upper,
                       .scaled = options.scale.has_value(),
                       .ragged = options.sizes.has_value(),
                       .verified = options.verify,
                       .line_search = options.line_search};
  settings.history = options.history;
  settings.max_iter = options.max_iter;
  settings.gtol = options.gtol;
  settings.ftol =
      options.ftol.value_or(4 * (x0.dtype == DType::float32 ? epsilon<float> : epsilon<double>));
  settings.xtol = options.xtol;
  // Less forgets a far start sooner, and more sees more directions.
  settings.fades_with_f = inputs.n <= detail::Verification<double>::few_variables;
  settings.retention = settings.fades_with_f ? 0.6 : inputs.n <= 30 ? 0.85 : 0.95;
  for (const auto& [name, value] : {std::pair{"gtol", settings.gtol},
                                    {"ftol", settings.ftol},
                                    {"xtol", settings.xtol},
                                    {"max_iter", settings.max_iter}}) {
    if (!(value >= 0)) call.fail(name, " must be 0 or more, got ", value);
  }
  // This turns on the test for f having stopped falling, and leaves it no room but rounding.
  if (options.verify && settings.gtol == 0 && settings.ftol == 0 && settings.xtol == 0)
    settings.ftol = std::numeric_limits<float>::min();
  check_search(call, x0.dtype, options, settings);
}

void Request::check_inputs(const Call& call, uint64_t* word, const Context& context) const {
  if (!may_be_invalid(settings.features)) return;
  uint64_t found = 0;
  const MutableView here(&found, {});
  const MutableView there(word, {}, call.device());
  copy(here, there, context.stream);
  call.run(context, Check{{dtype, inputs.count, inputs.n}, inputs, word});
  copy(there, here, context.stream);
  if (found != 0)
    throw_input_error(call.operation(), Check::problem_of(found), Check::error_of(found));
}

void throw_input_error(const char* operation, int64_t problem, detail::InputError input_error) {
  if (input_error == detail::InputError::size)
    throw ValueError(text(operation, ": sizes[", problem, "] must be from 0 to n"));
  if (input_error == detail::InputError::scale)
    throw ValueError(
        text(operation, ": the scale of problem ", problem, " must be positive and finite"));
  throw ValueError(
      text(operation, ": the bounds of problem ", problem,
           " leave no finite point: each lower must be at most its upper, and neither NaN"));
}

}  // namespace hotloop::lbfgs

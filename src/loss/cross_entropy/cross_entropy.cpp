#include "loss/cross_entropy/cross_entropy.hpp"

#include "core/call.hpp"
#include "core/convert.hpp"
#include "loss/cross_entropy/probabilities.hpp"

namespace hotloop::loss {
namespace {

using Task = CrossEntropy::Task;

// In Task's order.
constexpr FaultSite sites[] = {{"loss.cross_entropy", "targets", "classes"},
                               {"loss.cross_entropy_with_grad", "targets", "classes"},
                               {"loss.token_stats", "targets", "classes"},
                               {"loss.log_softmax_nll", "targets", "classes"},
                               {"loss.nll_backward", "targets", "classes"},
                               {"loss.mean_divisor", "targets", "classes"}};

const FaultSite* site_of(Task task) { return &sites[static_cast<int>(task)]; }
Call call_for(Task task) { return Call(site_of(task)->operation); }
Dims leading(const View& logits) { return logits.shape.first(logits.rank() - 1); }
const char* input_name(Task task) { return task == Task::nll_backward ? "log_probs" : "logits"; }

void check_logits(Call& call, const char* name, const View& logits) {
  check_logit_type(call, name, logits);
  call.reads(name, logits).rank(1, max_rank, "[..., classes]").contiguous_rows();
}

Sink check_reals(Call& call, const char* name, const MutableView& array, DType dtype,
                 const Dims& shape) {
  call.writes(name, array).dtype({real_of(dtype)}).shape(shape);
  return elements_of(array);
}

void check_counting(Call& call, CrossEntropy& job, const CrossEntropyOptions& options) {
  job.ignores = true;
  job.ignore_index = options.ignore_index;
  if (!options.weight) return;
  call.reads("weight", *options.weight)
      .dtype({real_of(job.dtype)})
      .shape({job.classes})
      .contiguous_rows();
  job.weights = options.weight->data;
}

// Stands for the targets of these logits, where only their shape is needed.
View like_targets(const View& logits) {
  return {static_cast<const int32_t*>(nullptr), leading(logits)};
}

bool are_probabilities(const View& targets, const View& logits) {
  return is_real(targets.dtype) && targets.rank() == logits.rank();
}

CrossEntropy check_probabilities(Call& call, Task task, const View& logits, const View& targets,
                                 const MutableView& loss, CrossEntropyOptions options) {
  check_logits(call, "logits", logits);
  const Argument& given = call.reads("targets", targets).shape(logits.shape).contiguous_rows();
  logits.dtype == DType::float64 ? given.dtype({DType::float64})
                                 : given.dtype({DType::float32, DType::bfloat16, DType::float16});
  if (options.ignore_index >= 0) {
    call.fail(
        "ignore_index is for targets that are classes, but these are probabilities; give a "
        "row a token_weight of 0 instead");
  }
  const View rows = like_targets(logits);
  CrossEntropy job{task,         nullptr,        Indices(rows), logits.shape.back(),
                   logits.dtype, rows_of(logits)};
  if (options.reduction == Reduction::mean && !options.denominator)
    options.denominator = static_cast<double>(job.rows());
  check_options(call, job, rows, options);
  check_loss(call, job, rows, loss);
  return job;
}

CrossEntropy check(Call& call, Task task, const View& logits, const View& targets,
                   const MutableView& loss, const CrossEntropyOptions& options) {
  if (are_probabilities(targets, logits))
    return check_probabilities(call, task, logits, targets, loss, options);
  CrossEntropy job = check_rows(call, task, logits, targets);
  check_options(call, job, targets, options);
  check_loss(call, job, targets, loss);
  return job;
}

void run_for(const View& targets, const Call& call, const Context& context,
             const CrossEntropy& job) {
  is_real(targets.dtype) ? call.run(context, SoftCrossEntropy{job, rows_of(targets), targets.dtype})
                         : call.run(context, job);
}

}  // namespace

CrossEntropy check_rows(Call& call, Task task, const View& logits, const View& targets) {
  check_logits(call, input_name(task), logits);
  call.reads("targets", targets).indices().shape(leading(logits));
  return {task,         site_of(task),  Indices(targets), logits.shape.back(),
          logits.dtype, rows_of(logits)};
}

void check_options(Call& call, CrossEntropy& job, const View& targets,
                   const CrossEntropyOptions& options) {
  check_counting(call, job, options);
  if (options.token_weight) {
    call.reads("token_weight", *options.token_weight)
        .dtype({real_of(job.dtype)})
        .shape(targets.shape);
    job.token_weights = elements_of(*options.token_weight);
  }
  job.reduction = options.reduction;
  job.smoothing = options.label_smoothing;
  job.softcap = options.softcap.value_or(0);
  job.z_loss = options.z_loss;
  job.logit_scale = options.logit_scale;
  if (!is_within(job.smoothing, 0, 1))
    call.fail("label_smoothing must be from 0 to 1, got ", job.smoothing);
  check_shaping(call, job.logit_scale, options.softcap);
  job.float_gain = job.gain<float>();
  if (!is_finite(job.z_loss)) call.fail("z_loss must be finite, got ", job.z_loss);
  if (options.denominator) {
    if (job.reduction != Reduction::mean) call.fail("denominator needs the reduction 'mean'");
    job.has_denominator = true;
    job.denominator = check_number(call, "denominator", *options.denominator);
  }
  if (job.task == Task::gradient) {
    job.scale = check_number(call, "scale", options.scale);
    job.written_for_unit_scale = options.written_for_unit_scale;
  }
}

void check_loss(Call& call, CrossEntropy& job, const View& targets, const MutableView& loss) {
  if (job.written_for_unit_scale && job.reduction != Reduction::none) {
    // It is left alone, and so may even be the scale.
    call.reads("loss", loss).dtype({real_of(job.dtype)}).shape({});
    return;
  }
  job.loss = check_reals(call, "loss", loss, job.dtype,
                         job.reduction == Reduction::none ? targets.shape : Dims{});
}

void check_out(Call& call, CrossEntropy& job, const char* name, const MutableView& out,
               const View& logits) {
  call.writes(name, out, input_name(job.task))
      .dtype({logits.dtype})
      .shape(logits.shape)
      .contiguous_rows();
  job.out = rows_of(out);
  job.in_place = out.data == logits.data;
}

void cross_entropy(const View& logits, const View& targets, const MutableView& loss,
                   const CrossEntropyOptions& options, const Context& context) {
  Call call = call_for(Task::loss);
  run_for(targets, call, context, check(call, Task::loss, logits, targets, loss, options));
}

void cross_entropy_with_grad(const View& logits, const View& targets, const MutableView& loss,
                             const MutableView& out, const CrossEntropyOptions& options,
                             const Context& context) {
  Call call = call_for(Task::gradient);
  CrossEntropy job = check(call, Task::gradient, logits, targets, loss, options);
  check_out(call, job, "out", out, logits);
  if (job.in_place && job.written_for_unit_scale && logits.size() > 0)
    call.fail("out cannot hold both the logits and a gradient that is already written");
  if (options.disposable) job.in_place = false;
  run_for(targets, call, context, job);
}

void mean_divisor(const View& targets, int64_t classes, const MutableView& out,
                  const CrossEntropyOptions& options, const Context& context) {
  Call call = call_for(Task::divisor);
  call.reads("targets", targets).indices();
  if (classes < 0) call.fail("classes must be 0 or more, got ", classes);
  CrossEntropy job{
      Task::divisor, site_of(Task::divisor), Indices(targets), classes,
      options.weight ? real_on(targets.device, options.weight->dtype) : DType::float32};
  check_counting(call, job, options);
  job.loss = check_reals(call, "out", out, DType::float64, {});
  call.run(context, job);
}

void token_stats(const View& logits, const View& targets, const TokenStats& stats,
                 int64_t ignore_index, const Context& context) {
  Call call = call_for(Task::stats);
  CrossEntropy job = check_rows(call, Task::stats, logits, targets);
  if (job.classes > int64_t{1} << 32) call.fail("there may be 2^32 classes, got ", job.classes);
  check_counting(call, job, {.ignore_index = ignore_index});
  job.loss = check_reals(call, "log_prob", stats.log_prob, job.dtype, targets.shape);
  job.logsumexp = check_reals(call, "logsumexp", stats.logsumexp, job.dtype, targets.shape);
  job.entropy = check_reals(call, "entropy", stats.entropy, job.dtype, targets.shape);
  call.writes("argmax", stats.argmax).dtype({DType::int64}).shape(targets.shape);
  job.argmax = elements_of(stats.argmax);
  call.run(context, job);
}

CrossEntropy check_log_softmax_nll(Call& call, const View& logits, const View& targets,
                                   const MutableView& loss, const MutableView& log_probs) {
  CrossEntropy job = check_rows(call, Task::log_softmax, logits, targets);
  job.reduction = Reduction::mean;
  job.has_denominator = true;
  job.denominator = {static_cast<double>(job.rows())};
  job.loss = check_reals(call, "loss", loss, job.dtype, {});
  check_out(call, job, "log_probs", log_probs, logits);
  return job;
}

void log_softmax_nll(const View& logits, const View& targets, const MutableView& loss,
                     const MutableView& log_probs, const Context& context) {
  Call call = call_for(Task::log_softmax);
  call.run(context, check_log_softmax_nll(call, logits, targets, loss, log_probs));
}

CrossEntropy check_nll_backward(Call& call, const View& log_probs, const View& targets,
                                const MutableView& out, const Number& scale) {
  CrossEntropy job = check_rows(call, Task::nll_backward, log_probs, targets);
  job.scale = check_number(call, "scale", scale);
  check_out(call, job, "out", out, log_probs);
  return job;
}

void nll_backward(const View& log_probs, const View& targets, const MutableView& out,
                  const Number& scale, const Context& context) {
  Call call = call_for(Task::nll_backward);
  call.run(context, check_nll_backward(call, log_probs, targets, out, scale));
}

std::size_t cross_entropy_workspace(const View& logits) {
  Call call("loss.cross_entropy_workspace");
  check_logits(call, "logits", logits);
  CrossEntropy job{Task::gradient, nullptr, Indices(like_targets(logits)), logits.shape.back(),
                   logits.dtype};
  job.reduction = Reduction::mean;
  job.weights = &job;  // Class weights need the most room. Sizing never reads them.
  return call.workspace_bytes(job);
}

}  // namespace hotloop::loss

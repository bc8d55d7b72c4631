#include "loss/head/divergence.hpp"

#include "core/call.hpp"
#include "loss/head/tokens.hpp"

namespace hotloop::loss {
namespace {

// Dividing by the temperature after the cap is the same as dividing both the scale and the cap.
Divergence::Side check_side(const Call& call, const Argument& logits, const LogitShaping& given,
                            double temperature) {
  logits.rank(2, "[tokens, classes]").contiguous_rows();
  check_logit_type(call, logits.name, logits.view);
  check_shaping(call, given.logit_scale, given.softcap);
  const double cap = given.softcap.value_or(0);
  return {SpacedSource(logits.view),
          logits.view.dtype,
          {given.logit_scale / (cap != 0 ? cap : temperature), cap / temperature}};
}

Divergence check(Call& call, const Argument& student, const View& teacher, const Argument& sums,
                 const DivergenceOptions& options) {
  if (!is_within(options.beta, 0, 1)) call.fail("beta must be from 0 to 1, got ", options.beta);
  if (!is_within(options.temperature, 1e-6, 1e6))
    call.fail("temperature must be from 1e-6 to 1e6, got ", options.temperature);
  const Dims& shape = student.view.shape;
  Divergence job{check_side(call, student, options.student, options.temperature),
                 check_side(call, call.reads("teacher", teacher).shape(shape), options.teacher,
                            options.temperature),
                 shape[0],
                 shape[1],
                 options.beta,
                 {}};
  const DType real = real_of(job.student.dtype);
  if (real_of(teacher.dtype) != real) {
    call.fail<TypeError>("the student is ", job.student.dtype, " but the teacher is ",
                         teacher.dtype);
  }
  sums.dtype({real}).shape({job.tokens, divergence_width}).dense();
  if (options.mask) {
    call.reads("mask", *options.mask).dtype({DType::boolean}).shape({job.tokens});
    job.mask = SpacedSource(*options.mask);
  }
  return job;
}

}  // namespace

int divergence_rounds(double beta) { return beta == 0 || beta == 1 ? 1 : 2; }

void summarize_divergence(const View& student, const View& teacher, int round,
                          const MutableView& sums, const DivergenceOptions& options,
                          const Context& context) {
  Call call("loss.summarize_divergence");
  const Argument& logits = call.reads("student", student);
  const Divergence job = check(call, logits, teacher, call.writes("sums", sums), options);
  if (const int rounds = divergence_rounds(job.beta); round < 0 || round >= rounds)
    call.fail("round must be from 0 to ", rounds - 1, ", got ", round);
  round == 0 ? call.run(context, SummarizeDivergence{job, sums.data})
             : call.run(context, SummarizeMixture{job, sums.data});
}

void divergence_gradient(const MutableView& student, const View& teacher, const View& sums,
                         const Number& scale, DType dtype, const DivergenceOptions& options,
                         const Context& context) {
  Call call("loss.divergence_gradient");
  const Argument& logits = call.writes("student", student);
  const Divergence job = check(call, logits, teacher, call.reads("sums", sums), options);
  check_gradient_type(call, student.dtype, dtype);
  call.run(context, DivergenceGradient{job, sums.data, check_number(call, "scale", scale),
                                       options.student.logit_scale / options.temperature,
                                       SpacedSink(student), dtype});
}

}  // namespace hotloop::loss

// The fronts of cross entropy's halves in hotloop/loss/shards.hpp.
#include "loss/shards/shards.hpp"

#include "core/call.hpp"

namespace hotloop::loss {
namespace {

using Task = CrossEntropy::Task;

constexpr FaultSite summary_site{"loss.summarize_shard", "targets", "classes"};
constexpr FaultSite merge_site{"loss.merge_summaries", "targets", "classes"};
constexpr FaultSite gradient_site{"loss.shard_gradient", "targets", "classes"};

[[noreturn]] void throw_mismatch(const FaultSite& site, int64_t shard, int64_t mismatch) {
  const auto message = [&](const char* what) {
    return ValueError(text(site.operation, ": the summary of rank ", shard, what));
  };
  switch (static_cast<Mismatch>(mismatch)) {
    case Mismatch::missing: throw message(" is all zeros: that rank failed");
    case Mismatch::foreign:
      throw message(" was made with other targets, options or type of logits");
    case Mismatch::overlapping: throw message(" has classes that an earlier rank has too");
    default: throw ValueError(text(site.operation, ": some classes are in no rank's shard"));
  }
}

// The job for all the classes, and which of them these logits are.
std::pair<CrossEntropy, Columns> check_shard(Call& call, Task task, const FaultSite& site,
                                             const View& logits, const View& targets,
                                             const Shard& shard,
                                             const CrossEntropyOptions& options) {
  CrossEntropy whole = check_rows(call, task, logits, targets);
  const Columns columns = check_columns(call, shard, whole.classes);
  whole.site = &site;
  whole.classes = shard.classes;
  check_options(call, whole, targets, options);
  return {whole, columns};
}

uint64_t fingerprint_of(const CrossEntropy& job) {
  return scramble(fingerprint_options(job) ^ job.rows()) | 1;
}

void check_merged(const Argument& merged, const CrossEntropy& job, Dims shape) {
  shape.push_back(4);
  merged.dtype({real_of(job.dtype)}).shape(shape).contiguous_rows();
}

}  // namespace

const FaultSite mismatch_site{merge_site.operation, nullptr, nullptr, throw_mismatch};

Columns check_columns(const Call& call, const Shard& shard, int64_t count) {
  if (shard.first_class < 0 || count < 0 || shard.classes < count ||
      shard.first_class > shard.classes - count) {
    call.fail("logits with ", count, " classes from first_class ", shard.first_class,
              " do not lie within the ", shard.classes, " classes");
  }
  return {shard.first_class, count};
}

uint64_t fingerprint_options(const CrossEntropy& job) {
  uint64_t hash = 0;
  for (const int64_t word : {job.classes, job.ignore_index, bits_as<int64_t>(job.smoothing + 0),
                             bits_as<int64_t>(job.softcap), bits_as<int64_t>(job.logit_scale),
                             int64_t{size_of(real_of(job.dtype))}})
    hash = scramble(hash + 1) ^ word;
  return scramble(hash);
}

int64_t summary_length(int64_t targets, DType logits) {
  if (targets < 0 || targets > largest<int64_t> / 64)
    throw ValueError(text("loss.summary_length: targets must be from 0 to 2^57, got ", targets));
  const int64_t each =
      logits == DType::float64 ? sizeof(RowSummary<double>) : sizeof(RowSummary<float>);
  return (int64_t{sizeof(Header)} + targets * each) / int64_t{sizeof(int64_t)};
}

void summarize_shard(const View& logits, const View& targets, const Shard& shard,
                     const MutableView& summary, const CrossEntropyOptions& options,
                     const Context& context) {
  Call call(summary_site.operation);
  const auto [whole, columns] =
      check_shard(call, Task::loss, summary_site, logits, targets, shard, options);
  call.writes("summary", summary)
      .dtype({DType::int64})
      .shape({summary_length(whole.rows(), whole.dtype)})
      .contiguous_rows();
  call.run(context,
           Summarize{whole, columns, fingerprint_of(whole), static_cast<Header*>(summary.data)});
}

void merge_summaries(const View& summaries, const View& targets, int64_t classes,
                     const MutableView& loss, const MutableView& merged,
                     const CrossEntropyOptions& options, const Context& context) {
  Call call(merge_site.operation);
  const Argument& all = call.reads("summaries", summaries);
  all.dtype({DType::int64}).rank(2, "[ranks, summary_length]").contiguous_rows();
  call.reads("targets", targets).indices().rank(0, max_rank - 1, "of 7 axes or fewer");
  if (summaries.shape[0] == 0) call.fail("summaries must hold at least one rank's");
  if (classes < 0) call.fail("classes must be 0 or more, got ", classes);
  CrossEntropy whole{Task::loss, &merge_site, Indices(targets), classes,
                     real_on(call.device(), merged.dtype)};
  check_merged(call.writes("merged", merged), whole, targets.shape);
  all.shape({summaries.shape[0], summary_length(whole.rows(), whole.dtype)});
  check_options(call, whole, targets, options);
  check_loss(call, whole, targets, loss);
  call.run(context, Merge{whole, fingerprint_of(whole), SpacedSource(summaries), summaries.shape[0],
                          rows_of(merged)});
}

void shard_gradient(const View& logits, const View& targets, const Shard& shard, const View& merged,
                    const MutableView& out, const CrossEntropyOptions& options,
                    const Context& context) {
  Call call(gradient_site.operation);
  auto [whole, columns] =
      check_shard(call, Task::gradient, gradient_site, logits, targets, shard, options);
  if (options.written_for_unit_scale) call.fail("written_for_unit_scale is not supported");
  check_merged(call.reads("merged", merged), whole, targets.shape);
  check_out(call, whole, "out", out, logits);
  if (options.disposable) whole.in_place = false;
  call.run(context, ShardGradient{whole, columns, rows_of(merged)});
}

}  // namespace hotloop::loss

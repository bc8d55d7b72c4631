// Recognises the patterns that need no plan, and gives the verdict on their solves.
#include "sparse/planless/planless.hpp"

#include "core/overlap.hpp"
#include "sparse/internals.hpp"
#include "sparse/request.hpp"

namespace hotloop::sparse {
namespace {

// More right-hand sides repay an analysis, since a plan solves them side by side.
constexpr int64_t most_sides = 4;
constexpr int64_t most_sides_on_gpu = 64;

// How often a column is no greater than the one stored before it.
int64_t count_descents(const Indices& columns) {
  return columns.with_reader([count = columns.count](auto column) {
    int64_t descents = 0;
    for (int64_t i = 1; i < count; ++i) descents += column(i) <= column(i - 1) ? 1 : 0;
    return descents;
  });
}

bool has_column(const Indices& columns, int64_t begin, int64_t end, int64_t wanted) {
  while (begin < end && columns.listed(begin) != wanted) ++begin;
  return begin < end;
}

// Finds the shape from each row's first and last columns. A band must be at least half full. False
// as soon as the pattern has no such shape, or is malformed. Every row must have its diagonal
// entry, or else a plan might refuse the pattern after x had been written.
bool recognise(Planless& job, int widest) {
  const int64_t n = job.n();
  const int64_t nnz = job.columns.count;
  if (n < 1 || job.starts.listed(0) != 0 || job.starts.listed(n) != nnz) return false;
  int64_t below = 0;
  int64_t above = 0;
  int64_t descents_between_rows = 0;
  bool is_band = true;
  bool is_lower = true;
  bool is_upper = true;
  for (int64_t row = 0, begin = 0, last = -1; row < n; ++row) {
    const int64_t end = job.starts.listed(row + 1);
    if (end <= begin || end > nnz) return false;
    const int64_t first = job.columns.listed(begin);
    descents_between_rows += first <= last ? 1 : 0;
    last = job.columns.listed(end - 1);
    if (first < 0 || first > row || last < row || last >= n) return false;
    const bool has_gaps = last - first >= end - begin;
    if (has_gaps && first != row && last != row && !has_column(job.columns, begin, end, row))
      return false;
    begin = end;
    below = max_of(below, row - first);
    above = max_of(above, last - row);
    is_band = max_of(below, above) <= widest && (below + above + 1) * n <= 2 * nnz;
    is_lower &= last == row;
    is_upper &= first == row;
    if (!is_band && !is_lower && !is_upper) return false;
  }
  if (is_band && below + above > 0) {
    job.below = static_cast<int>(below);
    job.above = static_cast<int>(above);
  } else {
    job.shape = is_lower ? Planless::Shape::lower : Planless::Shape::upper;
  }
  return count_descents(job.columns) == descents_between_rows;
}

}  // namespace

bool Internals::solve_without_plan(const View& indptr, const View& indices, const View& values,
                                   const View& rhs, const Result& result,
                                   const SolveOptions& options, const Context& context) {
  Call call("sparse.analyze");
  call.reads("indptr", indptr).indices().rank(1, "[n + 1]");
  call.reads("indices", indices).indices().rank(1, "[nnz]");
  Stats sizes{};
  sizes.n = indptr.size() - 1;
  sizes.nnz = indices.size();
  const Request request(sizes, values, rhs, result, options);
  const Solve& solve = request.job();
  const bool on_gpu = request.device().is_cuda();
  const bool is_plain = solve.systems == 1 && !solve.transposed() && !options.active &&
                        solve.sides > 0 && solve.sides <= (on_gpu ? most_sides_on_gpu : most_sides);
  if (!is_plain || call.device().is_cuda() || !is_dense(indptr) || !is_dense(indices)) return false;

  double error = 0;
  Planless job{.starts = Indices(indptr),
               .columns = Indices(indices),
               .dtype = solve.dtype,
               .values = solve.values,
               .sides = solve.sides,
               .rhs = solve.rhs,
               .answers = solve.x,
               .error = &error};
  if (!recognise(job, on_gpu ? most_half_band_on_gpu : most_half_band)) return false;
  request.call().refuse_capture(context.stream);
  request.call().run(context, job);
  if (error == infinity<double> || error > solve.tolerance) return false;

  const auto solved = static_cast<int32_t>(Status::solved);
  copy({&solved, {1}}, result.status, context.stream);
  with_dtype<double, float>(result.backward_error.dtype, [&]<class R>(R) {
    const auto stored = static_cast<R>(error);
    copy({&stored, {1}}, result.backward_error, context.stream);
  });
  return true;
}

}  // namespace hotloop::sparse

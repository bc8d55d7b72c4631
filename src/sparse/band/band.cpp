#include "sparse/band/band.hpp"

#include <utility>

#include "sparse/internals.hpp"
#include "sparse/request.hpp"

namespace hotloop::sparse {
namespace {

// More right-hand sides repay an analysis, since a plan solves them side by side.
constexpr int64_t most_sides = 4;

// Finds the band's widths from each row's first and last columns; elimination checks those between.
// False as soon as the band is over half empty, or the pattern is malformed.
bool measure(Band& band) {
  const int64_t n = band.n();
  const int64_t nnz = band.columns.count;
  if (n < 1 || band.starts.listed(0) != 0 || band.starts.listed(n) != nnz) return false;
  int64_t below = 0;
  int64_t above = 0;
  for (int64_t row = 0, begin = 0; row < n; ++row) {
    const int64_t end = band.starts.listed(row + 1);
    if (end <= begin || end > nnz) return false;
    const int64_t first = band.columns.listed(std::exchange(begin, end));
    const int64_t last = band.columns.listed(end - 1);
    if (first < 0 || first > last || last >= n) return false;
    below = max_of(below, row - first);
    above = max_of(above, last - row);
    if (max_of(below, above) > most_half_band || (below + above + 1) * n > 2 * nnz) return false;
  }
  band.below = static_cast<int>(below);
  band.above = static_cast<int>(above);
  return true;
}

}  // namespace

bool Internals::solve_as_band(const View& indptr, const View& indices, const View& values,
                              const View& rhs, const Result& result, const SolveOptions& options,
                              const Context& context) {
  Call call("sparse.analyze");
  call.reads("indptr", indptr).indices().rank(1, "[n + 1]");
  call.reads("indices", indices).indices().rank(1, "[nnz]");
  Stats sizes{};
  sizes.n = indptr.size() - 1;
  sizes.nnz = indices.size();
  const Request request(sizes, values, rhs, result, options);
  const Solve& job = request.job();
  const bool is_plain = job.systems == 1 && !job.transposed() && !options.active;
  if (call.device().is_cuda() || request.device().is_cuda() || !is_plain || job.sides > most_sides)
    return false;

  bool is_solved = false;
  Band band{.solve = job,
            .starts = Indices(indptr),
            .columns = Indices(indices),
            .is_solved = &is_solved};
  if (measure(band)) call.run(context, band);
  return is_solved;
}

}  // namespace hotloop::sparse

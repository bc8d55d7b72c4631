// Tests a plan's pivots on the samples, and looks for better ones if they fail.
//
// The matching sees only the entries of A, but a pivot is what elimination leaves of its entry, and
// that can be nothing. This happens in half of all small matrices of 0, 1 and -1. In this one the
// diagonal is a best matching, yet the second pivot is 1 - 1 * 1 / 1 = 0:
//
//     1  1  .
//     1  1  1
//     .  1  1
//
// So the samples are solved with the plan. If some fail, an LU that pivots by value factors a few
// samples together, the witnesses, and its pivot rows make a new plan. That plan is kept only if it
// fails on fewer samples.
#include "sparse/analysis/repivoting.hpp"

#include <algorithm>

#include "sparse/analysis/elimination.hpp"
#include "sparse/checking/pivoted_lu.hpp"
#include "sparse/plan.hpp"

namespace hotloop::sparse {
namespace {

// Pivots suit a sample if its backward error is within this before refinement, and within the
// default tolerance after. A larger first error means a pivot that is mostly rounding error, which
// another device's rounding could make zero.
constexpr double most_first_error = 1e-9;
constexpr double tolerance = 1e-12;

// With more witnesses the new pivots suit more samples, but the LU takes longer in proportion.
constexpr int most_witnesses = 8;

// New pivots may cost most_growth times the first plan's work, plus free_work. Past that, it is
// cheaper to keep the plan and recover the systems that fail.
constexpr int64_t most_growth = 16;
constexpr int64_t free_work = 10'000'000;

// The attempts are made in turn, gentlest first. The LU keeps a matched pivot that is at least
// `threshold` times its column's largest candidate, so a low threshold moves few pivots, and keeps
// the fill that the order was chosen for. The last attempt gives up that order too.
struct Attempt {
  double threshold;
  bool reorders;
};

constexpr Attempt attempts[] = {{0.01, false}, {0.3, false}, {0.3, true}};

template <class Wide>
class Samples {
 public:
  template <class T>
  Samples(const T* values, const Dims& shape)
      : count_(shape[0]), nnz_(shape[1]), values_(values, values + shape.product()) {}

  std::vector<int64_t> misses_of(const Analysis& analysis) const {
    const int64_t n = analysis.matrix.n;
    const std::vector<Wide> rhs = make_rhs(analysis.matrix);
    std::vector<Wide> x(rhs.size());
    std::vector<Status> statuses(count_);
    std::vector<double> errors(count_);
    const auto solve = [&](int refinements) {
      solve_on_host(
          analysis, {values_.data(), {count_, nnz_}}, {rhs.data(), {count_, n}},
          {{x.data(), {count_, n}}, {statuses.data(), {count_}}, {errors.data(), {count_}}},
          {.max_refinements = refinements});
      return errors;
    };
    const std::vector<double> first = solve(0);
    const auto is_near = [](double error) {
      return error > tolerance && error <= most_first_error;
    };
    if (std::ranges::any_of(first, is_near)) solve(SolveOptions{}.max_refinements);

    std::vector<int64_t> misses;
    for (int64_t sample = 0; sample < count_; ++sample) {
      const bool suited = first[sample] <= most_first_error && errors[sample] <= tolerance;
      const bool is_hopeless =
          statuses[sample] == Status::not_finite || statuses[sample] == Status::not_symmetric;
      if (!suited && !is_hopeless) misses.push_back(sample);
    }
    return misses;
  }

  /// The samples to choose new pivots for: some that were missed, and then others.
  ScaledColumns<Wide> witnesses(const HostMatrix& matrix,
                                const std::vector<int64_t>& misses) const {
    std::vector<const Wide*> chosen;
    const auto add = [&](int64_t sample) {
      if (std::ssize(chosen) < most_witnesses) chosen.push_back(values_of(sample));
    };
    std::ranges::for_each(misses, add);
    for (int64_t sample = 0; sample < count_; ++sample) {
      if (!std::ranges::binary_search(misses, sample)) add(sample);
    }
    return {matrix, false, chosen};
  }

 private:
  const Wide* values_of(int64_t sample) const { return values_.data() + sample * nnz_; }

  // The right-hand side is A x for a pseudo-random x between 1 and 2, which has no pattern that
  // could cancel. Choosing x keeps it small. Had the right-hand side been chosen, an
  // ill-conditioned matrix could give an x so large as to hide a bad residual.
  std::vector<Wide> make_rhs(const HostMatrix& matrix) const {
    std::vector<Wide> rhs;
    for (int64_t sample = 0; sample < count_; ++sample) {
      for (const int32_t row : matrix.rows.pivot_of) {
        Wide& product = rhs.emplace_back();
        for (const auto [source, column] : entries_of(matrix.rows, row)) {
          const uint64_t bits = scramble(matrix.columns.line_of[column] + 1);
          product += wide_entry(matrix, values_of(sample), source) *
                     (1 + static_cast<double>(bits >> 32) * 0x1p-32);
        }
      }
    }
    return rhs;
  }

  int64_t count_;
  int64_t nnz_;
  std::vector<Wide> values_;
};

template <class Body>
void with_samples(const View& samples, Body body) {
  with_dtype<float, double, std::complex<float>, std::complex<double>>(
      samples.dtype, [&]<class T>(T) {
        body(Samples<WideOf<T>>(static_cast<const T*>(samples.data), samples.shape));
      });
}

// With the last block first, the only rows left to a column are those of its own block. So whatever
// pivots an LU chooses, the blocks stay as they are.
std::vector<int32_t> last_block_first(std::vector<int32_t> order, const Pivots& pivots) {
  if (!pivots.block_of.empty())
    std::ranges::stable_sort(order, {}, [&](int32_t column) { return -pivots.block_of[column]; });
  return order;
}

}  // namespace

const std::vector<int64_t>& Trials::misses_of(Candidate& candidate) const {
  if (candidate.misses) return *candidate.misses;
  std::vector<int64_t> misses;
  with_samples(samples_, [&](const auto& all) { misses = all.misses_of(*candidate.analysis); });
  return candidate.misses.emplace(std::move(misses));
}

Candidate Trials::repivoted(Candidate first, bool may_reorder) const {
  const std::vector<int64_t>& misses = misses_of(first);
  if (misses.empty()) return first;
  const HostMatrix& matrix = first.analysis->matrix;
  const Stats& stats = first.analysis->stats;
  const int64_t most_work = most_growth * (stats.operations + stats.fill) + free_work;
  const int64_t missed_witnesses = min_of<int64_t>(std::ssize(misses), most_witnesses);

  Candidate best = first;
  with_samples(samples_, [&]<class Wide>(const Samples<Wide>& samples) {
    const ScaledColumns<Wide> witnesses = samples.witnesses(matrix, misses);
    for (const Attempt attempt : attempts) {
      if (misses_of(best).empty() || (attempt.reorders && !may_reorder)) break;
      const std::vector<int32_t> order = last_block_first(
          attempt.reorders ? order_for_any_pivots(matrix, false) : matrix.columns.line_of,
          first.pivots);
      const PivotedLu<Wide> lu(witnesses,
                               {order, first.pivots.row_of, attempt.threshold, most_work});
      // No pivots can help if all the witnesses that failed are singular.
      bool helps = false;
      for (int system = 0; system < missed_witnesses; ++system) helps |= lu.is_factored(system);
      if (!helps) continue;

      const Pivots pivots{
          .row_of = lu.pivot_rows(), .block_of = first.pivots.block_of, .order = order};
      const Graph graph = pivot_graph(pattern_, pivots);
      if (Elimination(graph, order).operations() > static_cast<double>(most_work)) continue;
      Candidate other{pivots, lay_out(call_, pattern_, pivots, graph, engine_)};
      if (misses_of(other).size() < misses_of(best).size()) best = std::move(other);
    }
  });
  return best;
}

}  // namespace hotloop::sparse

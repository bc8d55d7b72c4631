// The course of an analysis. analysis.hpp lists its stages.
#include <algorithm>
#include <numeric>

#include "core/strided.hpp"
#include "sparse/analysis/analysis.hpp"
#include "sparse/analysis/repivoting.hpp"

namespace hotloop::sparse {
namespace {

std::vector<int32_t> read_permutation(Call& call, const View& permutation, int32_t n) {
  call.reads("permutation", permutation).indices().shape({n});
  const Indices columns(permutation);
  std::vector<int32_t> order;
  std::vector<bool> seen(n);
  for (int32_t i = 0; i < n; ++i) {
    const int64_t column = columns[i];
    if (column < 0 || column >= n || seen[column]) {
      call.fail("permutation must name each of the ", n, " columns once, but permutation[", i,
                "] is ", column);
    }
    seen[column] = true;
    order.push_back(static_cast<int32_t>(column));
  }
  return order;
}

void keep_samples(const View& values, Problem& problem) {
  problem.memory = Buffer(Device::cpu(), values.size() * size_of(values.dtype));
  copy(values, problem.memory.view(values.dtype, values.shape));
  problem.samples = problem.memory.view(
      values.dtype, {values.rank() == 1 ? 1 : values.shape[0], values.shape.back()});
}

class Planner {
 public:
  /// For the CPU.
  Planner(const Problem& problem, std::optional<Engine> engine)
      : problem_(problem), engine_(engine) {}

  /// For a GPU.
  Planner(const Problem& problem, std::optional<Engine> engine, const Candidate& for_cpu,
          bool keeps_blocks)
      : problem_(problem), engine_(engine), for_cpu_(&for_cpu), keeps_blocks_(keeps_blocks) {}

  Candidate best() const {
    // Any order of a definite matrix's diagonal is stable, so there is nothing to try.
    if (!problem_.samples) return on_diagonal();
    const Trials trials(call_, pattern_, *problem_.samples, engine_);
    if (pattern_.kind == Kind::general) return trials.repivoted(on_matching(), !problem_.order);

    // Pivots off the diagonal double the work and hide the inertia, so they come second.
    Candidate symmetric = on_diagonal();
    const std::size_t missed = trials.misses_of(symmetric).size();
    if (missed == 0) return symmetric;
    Candidate general = trials.repivoted(on_matching(), !problem_.order);
    return trials.misses_of(general).size() < missed ? general : symmetric;
  }

 private:
  bool is_for_gpu() const { return for_cpu_ != nullptr; }

  Candidate on_matching() const {
    Pivots pivots{problem_.matched};
    if (is_for_gpu()) {
      if (keeps_blocks_) pivots.block_of = for_cpu_->pivots.block_of;
    } else if (pattern_.kind == Kind::general && !problem_.order) {
      pivots.block_of = find_blocks(pattern_, pivots.row_of);  // A caller's order would mix them.
    }
    const Graph graph = pivot_graph(pattern_, pivots);
    pivots.order = problem_.order ? *problem_.order : order_of(graph, pivots);
    return laid_out(std::move(pivots), graph);
  }

  Candidate on_diagonal() const {
    Pivots pivots{std::vector<int32_t>(pattern_.n)};
    std::iota(pivots.row_of.begin(), pivots.row_of.end(), 0);
    const Graph graph = pivot_graph(pattern_, pivots);
    const Groups& groups = problem_.groups;
    if (problem_.order) {
      pivots.order = *problem_.order;
    } else if (groups.empty()) {
      pivots.order = order_of(graph, pivots);
    } else {
      for (const int32_t group : order_of(contracted(graph, groups)))
        std::ranges::remove_copy(groups[group], std::back_inserter(pivots.order), none);
    }
    // Only the frontal engine has 2 x 2 pivots. The other takes a pair's two one after the other.
    if (engine_ != Engine::lockstep) pair_neighbours(pivots);
    return laid_out(std::move(pivots), graph);
  }

  std::vector<int32_t> order_of(const Graph& graph) const {
    return is_for_gpu() ? shortest_order(graph, sparsest_order(graph)) : sparsest_order(graph);
  }

  std::vector<int32_t> order_of(const Graph& graph, const Pivots& pivots) const {
    const bool has_same_graph = is_for_gpu() && for_cpu_->pivots.row_of == pivots.row_of &&
                                for_cpu_->pivots.block_of == pivots.block_of;
    return has_same_graph ? shortest_order(graph, for_cpu_->pivots.order) : order_of(graph);
  }

  // Makes partners of the pairs that the order has side by side. A caller's order may part some.
  void pair_neighbours(Pivots& pivots) const {
    std::vector<int32_t> step_of(pattern_.n);
    for (int32_t step = 0; step < pattern_.n; ++step) step_of[pivots.order[step]] = step;
    for (const auto& [leader, follower, _] : problem_.groups) {
      if (follower == none || magnitude(step_of[leader] - step_of[follower]) != 1) continue;
      pivots.partner.resize(pattern_.n, none);
      pivots.partner[leader] = follower;
      pivots.partner[follower] = leader;
    }
  }

  Candidate laid_out(Pivots pivots, const Graph& graph) const {
    if (is_for_gpu() && for_cpu_->pivots == pivots) return *for_cpu_;
    auto analysis = lay_out(call_, pattern_, pivots, graph, engine_);
    return {std::move(pivots), std::move(analysis)};
  }

  const Call call_{"sparse.analyze"};
  const Problem& problem_;
  const Pattern& pattern_ = problem_.pattern;
  const std::optional<Engine> engine_ = {};
  const Candidate* const for_cpu_ = nullptr;
  const bool keeps_blocks_ = false;
};

}  // namespace

Problem read_problem(const View& indptr, const View& indices, const View& values,
                     const AnalyzeOptions& options) {
  Call call("sparse.analyze");
  call.reads("indptr", indptr).indices().rank(1, "[n + 1]");
  call.reads("indices", indices).indices().rank(1, "[nnz]");
  const int64_t nnz = indices.size();
  call.reads("values", values)
      .dtype({DType::float64, DType::float32, DType::complex128, DType::complex64})
      .rank(1, 2, "[nnz] or [samples, nnz]")
      .shape(values.rank() == 1 ? Dims{nnz} : Dims{max_of<int64_t>(values.shape[0], 1), nnz});
  if (call.device().is_cuda()) call.fail("the arrays must be on the cpu, got ", call.device());
  if (options.kind == Kind::general && options.triangle != Triangle::both)
    call.fail("triangle is for a definite, symmetric or hermitian kind, got the kind general");

  Problem problem{read_pattern(call, indptr, indices, options.kind, options.triangle)};
  const Pattern& pattern = problem.pattern;
  if (options.permutation) problem.order = read_permutation(call, *options.permutation, pattern.n);
  if (options.kind == Kind::definite) return problem;

  keep_samples(values, problem);
  const std::vector<double> costs = entry_costs(pattern, values);
  problem.matched = match_pivots(call, pattern, costs);
  if (options.kind != Kind::general) problem.groups = group_pivots(pattern, costs, problem.matched);
  return problem;
}

Candidate analyze_for_cpu(const Problem& problem, std::optional<Engine> engine) {
  return Planner(problem, engine).best();
}

// The pivots are still tried on the CPU, so a candidate is laid out for that.
std::shared_ptr<const Analysis> analyze_for_gpu(const Problem& problem, const Candidate& for_cpu,
                                                std::optional<Engine> engine) {
  const Stats& stats = for_cpu.analysis->stats;
  const bool keeps_blocks =
      for_cpu.pivots.block_of.empty() || are_blocks_quicker_on_gpu(problem.pattern, for_cpu);
  // Where the fill is heavy, both devices want the order with the least.
  const bool keeps_pivots =
      keeps_blocks && stats.engine == Engine::frontal &&
      !is_too_tall(stats.n, stats.levels, static_cast<double>(stats.operations));
  Candidate best = keeps_pivots ? for_cpu : Planner(problem, engine, for_cpu, keeps_blocks).best();
  if (best.analysis->stats.engine == Engine::lockstep) return best.analysis;

  Pivots& pivots = best.pivots;
  pivots.block_of = joined_blocks(problem.pattern, pivots);
  return lay_out(Call("sparse.Plan"), problem.pattern, pivots, pivot_graph(problem.pattern, pivots),
                 Engine::frontal, Target::gpu);
}

}  // namespace hotloop::sparse

// The course of an analysis. analysis.hpp lists its stages.
#include <algorithm>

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

// Chooses the pivots' rows and pairs, and keeps the samples if those must be tried on them.
void read_samples(const Call& call, const View& values, Problem& problem) {
  const Pattern& pattern = problem.pattern;
  Buffer memory(Device::cpu(), values.size() * size_of(values.dtype));
  copy(values, memory.view(values.dtype, values.shape));
  const View samples =
      memory.view(values.dtype, {values.rank() == 1 ? 1 : values.shape[0], values.shape.back()});
  problem.matched = identity(pattern.n);
  if (are_dominant(pattern, samples, problem.matched)) return;

  const std::vector<double> costs = entry_costs(pattern, samples);
  problem.matched = match_pivots(call, pattern, costs);
  if (pattern.kind != Kind::general) {
    problem.groups = group_pivots(pattern, costs, problem.matched);
  } else if (are_dominant(pattern, samples, problem.matched)) {
    return;
  }
  problem.memory = std::move(memory);
  problem.samples = samples;
}

/// Pivots, with the graph that their order was chosen for.
struct Choice {
  Pivots pivots;
  Graph graph;
};

class Planner {
 public:
  /// For the least fill, which suits the CPU.
  Planner(const Problem& problem, std::optional<Engine> engine)
      : problem_(problem), engine_(engine) {}

  /// For a GPU. It keeps the blocks of `sparsest`, and starts from its order.
  Planner(const Problem& problem, std::optional<Engine> engine, const Candidate& for_cpu,
          const Pivots& sparsest)
      : problem_(problem), engine_(engine), for_cpu_(&for_cpu), sparsest_(&sparsest) {}

  Choice first() const { return pattern_.kind == Kind::general ? on_matching() : on_diagonal(); }

  Candidate best() const {
    Candidate usual = laid_out(first());
    if (!problem_.samples) return usual;
    const Trials trials(call_, pattern_, *problem_.samples, engine_);
    if (pattern_.kind == Kind::general) return trials.repivoted(usual, !problem_.order);

    // Pivots off the diagonal double the work and hide the inertia, so they come second.
    const std::size_t missed = trials.misses_of(usual).size();
    if (missed == 0) return usual;
    Candidate general = trials.repivoted(laid_out(on_matching()), !problem_.order);
    return trials.misses_of(general).size() < missed ? general : usual;
  }

 private:
  bool is_for_gpu() const { return for_cpu_ != nullptr; }

  Choice on_matching() const {
    Pivots pivots{problem_.matched};
    if (is_for_gpu()) {
      pivots.block_of = sparsest_->block_of;
    } else if (pattern_.kind == Kind::general && !problem_.order) {
      pivots.block_of = find_blocks(pattern_, pivots.row_of);  // A caller's order would mix them.
    }
    Graph graph = pivot_graph(pattern_, pivots);
    if (problem_.order) {
      pivots.order = *problem_.order;
    } else if (!is_for_gpu() && engine_ != Engine::frontal &&
               order_by_tearing(pattern_, graph, pivots)) {
      graph = *pivots.filled;
    } else {
      pivots.order = order_of(graph, pivots);
    }
    return {std::move(pivots), std::move(graph)};
  }

  Choice on_diagonal() const {
    Pivots pivots{identity(pattern_.n)};
    Graph graph = pivot_graph(pattern_, pivots);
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
    if (engine_ != Engine::lockstep && !groups.empty()) pair_neighbours(pivots);
    return {std::move(pivots), std::move(graph)};
  }

  std::vector<int32_t> order_of(const Graph& graph) const {
    return is_for_gpu() ? shortest_order(graph, sparsest_order(graph)) : sparsest_order(graph);
  }

  std::vector<int32_t> order_of(const Graph& graph, const Pivots& pivots) const {
    const bool has_same_graph = is_for_gpu() && sparsest_->row_of == pivots.row_of;
    return has_same_graph ? shortest_order(graph, sparsest_->order) : order_of(graph);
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

  Candidate laid_out(Choice choice) const {
    if (is_for_gpu() && for_cpu_->pivots == choice.pivots) return *for_cpu_;
    auto analysis = lay_out(call_, pattern_, choice.pivots, choice.graph, engine_);
    return {std::move(choice.pivots), std::move(analysis)};
  }

  const Call call_{"sparse.analyze"};
  const Problem& problem_;
  const Pattern& pattern_ = problem_.pattern;
  const std::optional<Engine> engine_ = {};
  const Candidate* const for_cpu_ = nullptr;
  const Pivots* const sparsest_ = nullptr;
};

// Joining blocks that do not touch leaves the graph as it is.
std::shared_ptr<const Analysis> in_tiles(const Pattern& pattern, Pivots pivots,
                                         const Graph& graph) {
  pivots.block_of = joined_blocks(pattern, pivots);
  return lay_out(Call("sparse.Plan"), pattern, pivots, graph, Engine::frontal, Target::gpu);
}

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
  // Any order of a definite matrix's diagonal is stable.
  if (options.kind != Kind::definite) read_samples(call, values, problem);
  return problem;
}

Candidate analyze_for_cpu(const Problem& problem, std::optional<Engine> engine) {
  return Planner(problem, engine).best();
}

// The pivots are still tried on the CPU, so a candidate is laid out for that.
std::shared_ptr<const Analysis> analyze_for_gpu(const Problem& problem, const Candidate& for_cpu,
                                                std::optional<Engine> engine) {
  const Pattern& pattern = problem.pattern;
  const Stats& stats = for_cpu.analysis->stats;
  const std::optional<Pivots> joined =
      as_one_block(pattern, for_cpu.pivots, pivot_graph(pattern, for_cpu.pivots), false);
  if (!joined && for_cpu.pivots.filled) return for_cpu.analysis;
  // Where the fill is heavy, both devices want the order with the least.
  const bool keeps_pivots =
      !joined && stats.engine == Engine::frontal &&
      !is_too_tall(stats.n, stats.levels, static_cast<double>(stats.operations));
  const Candidate best =
      keeps_pivots ? for_cpu
                   : Planner(problem, engine, for_cpu, joined ? *joined : for_cpu.pivots).best();
  if (best.analysis->stats.engine == Engine::lockstep) return best.analysis;
  return in_tiles(pattern, best.pivots, pivot_graph(pattern, best.pivots));
}

std::shared_ptr<const Analysis> analyze_for_one_solve(const Problem& problem, Target target) {
  const Pattern& pattern = problem.pattern;
  auto [pivots, graph] = Planner(problem, std::nullopt).first();
  if (auto joined =
          target == Target::gpu ? as_one_block(pattern, pivots, graph, true) : std::nullopt) {
    pivots = std::move(*joined);
    graph = pivot_graph(pattern, pivots);
  }
  if (target == Target::cpu || pivots.filled)
    return lay_out(Call("sparse.analyze"), pattern, pivots, graph, {});
  pivots.order = short_enough_order(graph, pivots.order, pivots.partner);
  return in_tiles(pattern, std::move(pivots), graph);
}

}  // namespace hotloop::sparse

// From a choice of pivots to a finished analysis: the permuted matrix of matrix.hpp, and the layout
// of the factors for one of the two engines.
#include <algorithm>
#include <numeric>

#include "sparse/analysis/elimination.hpp"
#include "sparse/frontal/pivot.hpp"
#include "sparse/frontal/planning.hpp"
#include "sparse/lockstep/planning.hpp"
#include "sparse/placed.hpp"

namespace hotloop::sparse {
namespace {

// The frontal engine does arithmetic many times faster than the lockstep one, but pays more for
// each entry of the factors, and does not put small systems side by side in vectors. It is chosen
// where there are this many multiply-adds for each entry, and this many in all.
constexpr double least_frontal_intensity = 16;
constexpr double least_frontal_operations = 1e5;

bool is_odd(const std::vector<int32_t>& permutation) {
  std::vector<bool> seen(permutation.size());
  bool odd = false;
  for (int32_t first = 0; first < std::ssize(permutation); ++first) {
    if (seen[first]) continue;
    for (int32_t i = permutation[first]; i != first; i = permutation[i]) {
      seen[i] = true;
      odd = !odd;
    }
  }
  return odd;
}

void list_entries(const Pattern& pattern, HostLines& rows, HostLines& columns) {
  rows.start = pattern.row_start;
  columns.start.resize(pattern.n + 1);
  for (const int32_t column : pattern.columns) ++columns.start[column + 1];
  std::partial_sum(columns.start.begin(), columns.start.end(), columns.start.begin());
  for (HostLines* lines : {&rows, &columns}) {
    lines->entries.resize(pattern.columns.size());
    if (pattern.kind != Kind::general) lines->mirrors.resize(pattern.columns.size());
  }
  std::vector<int32_t> cursor = columns.start;
  for (int32_t row = 0, entry = 0; row < pattern.n; ++row) {
    for (; entry < pattern.row_start[row + 1]; ++entry) {
      const int32_t column = pattern.columns[entry];
      const int32_t in_column = cursor[column]++;
      rows.entries[entry] = {pattern.sources[entry], columns.pivot_of[column]};
      columns.entries[in_column] = {pattern.sources[entry], rows.pivot_of[row]};
      if (pattern.kind == Kind::general) continue;
      const int32_t mirror = pattern.find(column, row);
      rows.mirrors[entry] = columns.mirrors[in_column] =
          mirror == none ? none : pattern.sources[mirror];
    }
  }
}

void list_couplings(const std::vector<int32_t>& block_start, HostLines& lines) {
  lines.coupling_start.reserve(lines.start.size());
  lines.coupling_start.push_back(0);
  lines.couplings.reserve(lines.entries.size() - lines.line_of.size());
  for (std::size_t block = 0; block + 1 < block_start.size(); ++block) {
    const int32_t begin = block_start[block];
    const int32_t end = block_start[block + 1];
    for (int32_t pivot = begin; pivot < end; ++pivot) {
      std::ranges::copy_if(entries_of(lines, pivot), std::back_inserter(lines.couplings),
                           [&](Entry entry) { return entry.other < begin || entry.other >= end; });
      lines.coupling_start.push_back(static_cast<int32_t>(lines.couplings.size()));
    }
  }
}

HostMatrix permuted(const Pattern& pattern, const Pivots& pivots,
                    const std::vector<int32_t>& order) {
  HostMatrix matrix;
  matrix.n = pattern.n;
  matrix.nnz = static_cast<int32_t>(pattern.next_repeat.size());
  matrix.kind = pattern.kind;
  matrix.has_repeats = pattern.has_repeats;
  matrix.is_half = pattern.is_half;
  matrix.has_diagonal_pivots = std::ranges::is_sorted(pivots.row_of);
  matrix.is_odd = is_odd(pivots.row_of);
  if (pattern.has_repeats) matrix.next_repeat = pattern.next_repeat;

  matrix.columns.line_of = order;
  matrix.rows.line_of.reserve(matrix.n);
  for (const int32_t column : order) matrix.rows.line_of.push_back(pivots.row_of[column]);
  for (HostLines* lines : {&matrix.rows, &matrix.columns}) {
    lines->pivot_of.resize(matrix.n);
    for (int32_t pivot = 0; pivot < matrix.n; ++pivot)
      lines->pivot_of[lines->line_of[pivot]] = pivot;
  }
  list_entries(pattern, matrix.rows, matrix.columns);

  matrix.block_start.push_back(0);
  for (int32_t pivot = 1; pivot < matrix.n && !pivots.block_of.empty(); ++pivot) {
    if (pivots.block_of[order[pivot]] != pivots.block_of[order[pivot - 1]])
      matrix.block_start.push_back(pivot);
  }
  matrix.blocks = static_cast<int32_t>(matrix.block_start.size());
  matrix.block_start.push_back(matrix.n);
  if (matrix.blocks > 1) {
    list_couplings(matrix.block_start, matrix.rows);
    list_couplings(matrix.block_start, matrix.columns);
  }
  return matrix;
}

// No tree of the elimination spans two blocks, so the postorder keeps them apart and in this order.
std::vector<int32_t> block_by_block(const Pivots& pivots) {
  std::vector<int32_t> order = pivots.order;
  if (!pivots.block_of.empty())
    std::ranges::stable_sort(order, {}, [&](int32_t column) { return pivots.block_of[column]; });
  return order;
}

}  // namespace

bool is_heavy(const Elimination& elimination) {
  const auto fill = static_cast<double>(elimination.fill());
  return elimination.operations() >=
         max_of(least_frontal_intensity * fill, least_frontal_operations);
}

std::shared_ptr<const Analysis> lay_out(const Call& call, const Pattern& pattern,
                                        const Pivots& pivots, const Graph& graph,
                                        std::optional<Engine> engine, Target target) {
  const Elimination elimination(graph, block_by_block(pivots));
  const int64_t fill = elimination.fill();
  double operations = elimination.operations();
  const Engine suited =
      is_heavy(elimination) || !pivots.partner.empty() ? Engine::frontal : Engine::lockstep;

  auto analysis = std::make_shared<Analysis>();
  auto& [stats, matrix, structure, fronts, tiles, on_host] = *analysis;
  stats.engine = graph.has_its_fill ? Engine::lockstep : engine.value_or(suited);
  if (stats.engine == Engine::lockstep) {
    structure = find_slots(call, elimination);
    matrix = permuted(pattern, pivots, elimination.order());
    find_origins(matrix, structure);
    stats.bytes_per_system = structure.slots() * int64_t{sizeof(Slot<double>)};
  } else {
    std::vector<int32_t> order;
    FrontTree tree = find_fronts(elimination, pivots.partner,
                                 target == Target::cpu ? cost_in_strips : cost_in_tiles, order);
    matrix = permuted(pattern, pivots, order);
    find_borders(call, matrix, tree);
    if (tree.halves == 1) operations /= 2;
    if (target == Target::cpu) {
      fronts = lay_out_strips(matrix, std::move(tree));
      plan_tasks(fronts);
    } else {
      tiles = lay_out_tiles(std::move(tree));
    }
    const int64_t panels =
        target == Target::cpu ? fronts.factors_size * strip_rows : tiles.panels_size;
    stats.bytes_per_system =
        panels * int64_t{sizeof(double)} + matrix.n * int64_t{sizeof(Pivot<double>)};
  }
  stats.n = matrix.n;
  stats.nnz = matrix.nnz;
  stats.fill = fill + std::ssize(matrix.rows.couplings);
  stats.operations = static_cast<int64_t>(operations);
  stats.levels = elimination.height();

  const auto in_place = [](const auto& array) { return array.data(); };
  on_host = {.engine = stats.engine,
             .fill = stats.fill,
             .matrix = placed(matrix, in_place),
             .structure = placed(structure, in_place),
             .fronts = placed(fronts, in_place),
             .tiles = placed(tiles, in_place)};
  return analysis;
}

}  // namespace hotloop::sparse

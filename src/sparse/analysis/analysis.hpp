// Analysis does once, on the host, all the work that the systems of a batch have in common:
//
//   pattern.cpp         checks the caller's CSR arrays, and sorts them
//   magnitudes.cpp      reads the sample values
//   matching.cpp        chooses from those which entries are the pivots
//   pairing.cpp         for a symmetric matrix, turns those into 1 x 1 and 2 x 2 pivots
//   blocks.cpp          finds the block triangular form
//   ordering.cpp        chooses the order to eliminate the pivots in, from the pattern alone
//   tearing.cpp         does that instead for a pattern that is nearly triangular
//   layout.cpp          permutes the matrix, chooses the engine, and has that lay out its factors
//   repivoting.cpp      solves the samples, and chooses other pivots if that fails
//
// analyze.cpp runs these in turn. Fill means the entries of the factors that are zero in A.
#pragma once

#include <memory>
#include <numeric>
#include <optional>
#include <span>

#include "core/call.hpp"
#include "sparse/solve.hpp"

namespace hotloop::sparse {

/// A checked CSR pattern with both its triangles, and with each row's columns sorted and distinct.
struct Pattern {
  int32_t n = 0;
  Kind kind = Kind::general;
  bool is_half = false;  ///< The caller stores only a triangle.
  bool has_repeats = false;
  std::vector<int32_t> row_start;    ///< [n + 1]
  std::vector<int32_t> columns;      ///< One for each distinct entry.
  std::vector<int32_t> sources;      ///< Of each entry's first repeat (see matrix.hpp).
  std::vector<int32_t> next_repeat;  ///< [nnz] The same entry's next position, or none.

  std::span<const int32_t> columns_of(int32_t row) const {
    return {columns.begin() + row_start[row], columns.begin() + row_start[row + 1]};
  }

  /// The number of the entry in this row and column, or none.
  int32_t find(int32_t row, int32_t column) const;
};

inline std::vector<int32_t> identity(int32_t n) {
  std::vector<int32_t> numbers(n);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

/// The entries of a pivot's row, or of its column.
inline std::span<const Entry> entries_of(const HostLines& lines, int32_t pivot) {
  const int32_t line = lines.line_of[pivot];
  return {lines.entries.begin() + lines.start[line], lines.entries.begin() + lines.start[line + 1]};
}

/// pattern.cpp
Pattern read_pattern(const Call& call, const View& indptr, const View& indices, Kind kind,
                     Triangle triangle);

/// An undirected graph, as the list of each vertex's neighbours, itself included.
struct Graph {
  std::vector<int32_t> start{0};
  std::vector<int32_t> neighbours = {};
  bool has_its_fill = false;  ///< It is the pattern of the factors, for one order of elimination.

  int32_t size() const { return static_cast<int32_t>(start.size()) - 1; }

  std::span<const int32_t> around(int32_t vertex) const {
    return {neighbours.begin() + start[vertex], neighbours.begin() + start[vertex + 1]};
  }

  void end_vertex() { start.push_back(static_cast<int32_t>(neighbours.size())); }
};

/// A choice of pivots. Each goes by the number of its column.
struct Pivots {
  std::vector<int32_t> row_of;
  std::vector<int32_t> block_of = {};  ///< Empty if the matrix is taken as one block.
  std::vector<int32_t> partner = {};  ///< The other column of a 2 x 2 pivot, or none. May be empty.
  std::vector<int32_t> order = {};    ///< The columns, in the order to eliminate them.
  /// The pattern of L and U together, if it is not that which a symmetric matrix would give.
  std::shared_ptr<const Graph> filled = {};

  bool share_block(int32_t a, int32_t b) const {
    return block_of.empty() || block_of[a] == block_of[b];
  }

  bool operator==(const Pivots&) const = default;
};

/// Visits the columns of a pivot's row that are in its own block.
template <class Visit>
void for_each_in_block(const Pattern& pattern, const Pivots& pivots, int32_t pivot, Visit visit) {
  for (const int32_t column : pattern.columns_of(pivots.row_of[pivot])) {
    if (pivots.share_block(column, pivot)) visit(column);
  }
}

/// magnitudes.cpp, for dense samples [count, nnz]. An entry's cost is the mean of -log |a| over
/// them. Pivots are dominant if each outweighs the rest of its row, in every sample. Elimination is
/// then stable in any order.
std::vector<double> entry_costs(const Pattern& pattern, const View& samples);
bool are_dominant(const Pattern& pattern, const View& samples, const std::vector<int32_t>& row_of);

/// matching.cpp: for each column, the row that holds its pivot.
std::vector<int32_t> match_pivots(const Call& call, const Pattern& pattern,
                                  std::vector<double> costs);

/// pairing.cpp: groups of up to three columns, to be eliminated one after another. The first two of
/// a group make a 2 x 2 pivot. It is empty if every group would be a single column.
using Groups = std::vector<std::array<int32_t, 3>>;
Groups group_pivots(const Pattern& pattern, const std::vector<double>& costs,
                    const std::vector<int32_t>& matched);

/// blocks.cpp: each pivot's block, or nothing if there is only one; and the same with blocks that
/// can be solved side by side joined into one.
std::vector<int32_t> find_blocks(const Pattern& pattern, const std::vector<int32_t>& row_of);
std::vector<int32_t> joined_blocks(const Pattern& pattern, const Pivots& pivots);

/// graph.cpp: the pattern of the diagonal blocks plus its transpose, once the rows are permuted to
/// put the pivots on the diagonal, or else their `filled`; and a graph with each group made one
/// vertex.
Graph pivot_graph(const Pattern& pattern, const Pivots& pivots);
Graph contracted(const Graph& graph, const Groups& groups);

/// minimum_degree.cpp
std::vector<int32_t> minimum_degree_order(const Graph& graph);

/// An order of the unknowns that keeps the fill low whichever rows hold the pivots, for an LU that
/// chooses those as it goes.
std::vector<int32_t> order_for_any_pivots(const HostMatrix& matrix, bool transposed);

/// tearing.cpp: sets the pivots' `order` and `filled`, and returns true, if that saves much of the
/// work that their graph would take.
bool order_by_tearing(const Pattern& pattern, const Graph& graph, Pivots& pivots);

/// dissection.cpp: nothing, in a build without METIS.
std::optional<std::vector<int32_t>> dissection_order(const Graph& graph);

/// ordering.cpp: the vertices in an order of elimination with little fill; and from that one, the
/// order that is quickest on a GPU. The last makes only the changes that are quick to find, and
/// keeps partners together.
std::vector<int32_t> sparsest_order(const Graph& graph);
std::vector<int32_t> shortest_order(const Graph& graph, const std::vector<int32_t>& sparsest);
std::vector<int32_t> short_enough_order(const Graph& graph, const std::vector<int32_t>& sparsest,
                                        const std::vector<int32_t>& partner = {});

/// Whether a GPU would spend its time waiting for one level of the elimination tree after another.
bool is_too_tall(int64_t n, int64_t levels, double operations);

struct Analysis {
  Stats stats = {};
  HostMatrix matrix = {};
  HostStructure structure = {};
  HostFronts fronts = {};
  HostTiles tiles = {};
  Uploaded on_host = {};  ///< Points into the others.
};

enum class Target : std::uint8_t { cpu, gpu };

/// layout.cpp. The engine is chosen by the counts unless one is given. The lockstep engine has the
/// same layout for both targets.
std::shared_ptr<const Analysis> lay_out(const Call& call, const Pattern& pattern,
                                        const Pivots& pivots, const Graph& graph,
                                        std::optional<Engine> engine, Target target = Target::cpu);

/// All that a caller gave to analysis, and what serves every target.
struct Problem {
  Pattern pattern;
  Buffer memory = {};
  /// [count, nnz], in `memory`. There are none if the pivots are sure to suit them.
  std::optional<View> samples = {};
  std::optional<std::vector<int32_t>> order = {};
  std::vector<int32_t> matched = {};
  Groups groups = {};
};

/// Pivots, and the analysis that follows from them.
struct Candidate {
  Pivots pivots;
  std::shared_ptr<const Analysis> analysis;
  std::optional<std::vector<int64_t>> misses = {};  ///< The samples that it fails, once tried.
};

/// gpu_blocks.cpp: the pivots as one block, in an order with little fill, if a GPU is quicker with
/// that than with their blocks. `graph` is theirs.
std::optional<Pivots> as_one_block(const Pattern& pattern, const Pivots& pivots, const Graph& graph,
                                   bool is_alone);

/// analyze.cpp. The CPU and a GPU are bound by different things, so each has its own analysis. A
/// GPU's takes over what it can from the CPU's.
Problem read_problem(const View& indptr, const View& indices, const View& values,
                     const AnalyzeOptions& options);
Candidate analyze_for_cpu(const Problem& problem, std::optional<Engine> engine);
std::shared_ptr<const Analysis> analyze_for_gpu(const Problem& problem, const Candidate& for_cpu,
                                                std::optional<Engine> engine);

/// For one solve with one matrix, where analysis is most of the time. Its pivots are not tried
/// first, and a GPU gets the frontal engine, which is the quicker to schedule.
std::shared_ptr<const Analysis> analyze_for_one_solve(const Problem& problem, Target target);

}  // namespace hotloop::sparse

// Analysis does once, on the host, all the work that the systems of a batch have in common:
//
//   pattern.cpp         checks the caller's CSR arrays, and sorts them
//   matching.cpp        chooses which entries are the pivots, from sample values
//   pairing.cpp         for a symmetric matrix, turns those into 1 x 1 and 2 x 2 pivots
//   blocks.cpp          finds the block triangular form
//   ordering.cpp        chooses the order to eliminate the pivots in, from the pattern alone
//   layout.cpp          permutes the matrix, chooses the engine, and has that lay out its factors
//   repivoting.cpp      solves the samples, and chooses other pivots if that fails
//
// analyze.cpp runs these in turn. Fill means the entries of the factors that are zero in A.
#pragma once

#include <memory>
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

  bool operator==(const Pivots&) const = default;
};

/// matching.cpp. An entry's cost is the mean of -log |a| over the samples. The matching gives, for
/// each column, the row that holds its pivot.
std::vector<double> entry_costs(const Pattern& pattern, const View& samples);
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
/// put the pivots on the diagonal; and that graph with each group made one vertex.
Graph pivot_graph(const Pattern& pattern, const Pivots& pivots);
Graph contracted(const Graph& graph, const Groups& groups);

/// minimum_degree.cpp
std::vector<int32_t> minimum_degree_order(const Graph& graph);

/// An order of the unknowns that keeps the fill low whichever rows hold the pivots, for an LU that
/// chooses those as it goes.
std::vector<int32_t> order_for_any_pivots(const HostMatrix& matrix, bool transposed);

/// dissection.cpp: nothing, in a build without METIS.
std::optional<std::vector<int32_t>> dissection_order(const Graph& graph);

/// ordering.cpp: the vertices in an order of elimination with little fill; and from that one, the
/// order that is quickest on a GPU.
std::vector<int32_t> sparsest_order(const Graph& graph);
std::vector<int32_t> shortest_order(const Graph& graph, const std::vector<int32_t>& sparsest);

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
  std::optional<View> samples = {};  ///< [count, nnz], in `memory`. A definite kind needs none.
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

/// gpu_blocks.cpp: whether a GPU should use the blocks that the CPU does. If not, it takes the
/// matrix as one block.
bool are_blocks_quicker_on_gpu(const Pattern& pattern, const Candidate& for_cpu);

/// analyze.cpp. The CPU and a GPU are bound by different things, so each has its own analysis. A
/// GPU's takes over what it can from the CPU's.
Problem read_problem(const View& indptr, const View& indices, const View& values,
                     const AnalyzeOptions& options);
Candidate analyze_for_cpu(const Problem& problem, std::optional<Engine> engine = {});
std::shared_ptr<const Analysis> analyze_for_gpu(const Problem& problem, const Candidate& for_cpu,
                                                std::optional<Engine> engine = {});

}  // namespace hotloop::sparse

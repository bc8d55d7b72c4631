// The GPU's programs, checked without a GPU: no races, and every term exactly once.
#include "sparse/lockstep/planning.hpp"
#include "sparse/test_matrices.hpp"

namespace hotloop::test {
namespace {

using namespace sparse;
using test::Matrix;

std::shared_ptr<const Analysis> for_a_gpu(const Matrix& matrix) {
  const Problem problem = read_problem({matrix.indptr.data(), {matrix.n() + 1}},
                                       {matrix.indices.data(), {matrix.nnz()}},
                                       {matrix.values.data(), {matrix.nnz()}}, {});
  return analyze_for_gpu(problem, analyze_for_cpu(problem, Engine::lockstep), Engine::lockstep);
}

struct Counts {
  int64_t terms = 0;
  int64_t merged = 0;
  int64_t finished = 0;
};

// Plays a program's reads and writes in order. A slot may be read only after its last write, in a
// later step, and written only once in a step.
Counts play(const HostStructure& structure, const BasicProgram<Owned, int32_t>& program) {
  std::vector<int32_t> written_at(structure.slots(), -1);
  std::vector<bool> was_read(structure.slots());
  Counts counts;
  int64_t hazards = 0;
  int32_t step = 0;
  for (int32_t number = 0; number <= program.size; ++number) {
    const InstructionBundle<int32_t>& bundle = program.bundles.at(number);
    EXPECT_GE(program.step_of.at(number), step);
    step = program.step_of[number];
    const auto read = [&](int32_t in_row, int32_t in_column, int32_t diagonal) {
      ++counts.terms;
      for (const int32_t slot : {in_row, in_column, diagonal}) {
        hazards += written_at[slot] == step ? 1 : 0;
        was_read[slot] = true;
      }
    };
    for (int lane = 0; lane < bundle_lanes; ++lane) {
      const auto word = [&](Header header) { return bundle.terms[header][lane].header; };
      const int32_t target = word(target_word);
      if (target == none) continue;
      for (const auto& terms : bundle.terms) {
        if (terms[lane].diagonal != none)
          read(terms[lane].in_row, terms[lane].in_column, terms[lane].diagonal);
      }
      if ((word(flags_word) & is_merged) != 0) {
        ++counts.merged;
        const auto row =
            row_entries_of(structure, structure.row_of_off_diagonal[target - structure.n]);
        for (const RowEntry row_entry : row_entries_of(structure, word(column_word))) {
          const auto found = std::ranges::lower_bound(row, row_entry.column, {}, &RowEntry::column);
          if (found->column == row_entry.column)
            read(structure.n + found->off_diagonal, structure.n + row_entry.off_diagonal,
                 row_entry.column);
        }
      }
      counts.finished += (word(flags_word) & is_last) != 0 ? 1 : 0;
      hazards += was_read[target] || written_at[target] == step ? 1 : 0;
      written_at[target] = step;
    }
  }
  EXPECT_EQ(hazards, 0);
  EXPECT_EQ(program.steps, step);
  return counts;
}

TEST(SparsePrograms, ApplyEveryTermOnceWithNoRaces) {
  int64_t merged = 0;
  for (const Matrix& matrix : {grid(1, 1), grid(1, 100), grid(30, 30), grid(70, 70),
                               scrambled(60, 3), scrambled(600, 8)}) {
    const auto analysis = for_a_gpu(matrix);
    const HostStructure& structure = analysis->structure;
    const auto programs = schedule(analysis->matrix, structure).wide;
    int64_t terms = 0;
    for (int32_t k = 0; k < structure.n; ++k) {
      const int64_t below = structure.column_start[k + 1] - structure.column_start[k];
      terms += below * (below + 1) / 2;
    }
    const Counts factor = play(structure, programs.factor);
    EXPECT_EQ(factor.terms, terms);
    EXPECT_EQ(factor.finished, structure.n);
    merged += factor.merged;
    if (analysis->matrix.blocks > 1) continue;
    EXPECT_EQ(play(structure, programs.forward).terms, structure.off_diagonals);
    const Counts backward = play(structure, programs.backward);
    EXPECT_EQ(backward.terms, structure.off_diagonals);
    EXPECT_EQ(backward.finished, structure.n);
  }
  EXPECT_GT(merged, 0);
}

TEST(SparsePrograms, SlicesCoverEachLineWithinOneWarp) {
  for (const Matrix& matrix : {grid(1, 1), grid(30, 30), scrambled(600, 8), scrambled(400, 200)}) {
    const auto analysis = for_a_gpu(matrix);
    const HostLines& rows = analysis->matrix.rows;
    const std::vector<Slice> slices = sliced(rows).slices;
    ASSERT_EQ(slices.size() % slices_per_warp, 0);
    int32_t lines = 0;
    for (std::size_t first = 0; first < slices.size(); ++first) {
      const Slice leader = slices[first];
      if (leader.line == none) continue;
      ASSERT_EQ(leader.line, lines++);
      ASSERT_LT(first % slices_per_warp + leader.following, slices_per_warp);
      int32_t reached = rows.start[leader.line];
      for (int32_t i = 0; i <= leader.following; ++i) {
        ASSERT_EQ(slices[first + i].begin, reached);
        ASSERT_EQ(slices[first + i].following, leader.following - i);
        reached = slices[first + i].end;
      }
      ASSERT_EQ(reached, rows.start[leader.line + 1]);
    }
    EXPECT_EQ(lines, matrix.n());
  }
}

}  // namespace
}  // namespace hotloop::test

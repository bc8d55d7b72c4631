// Symbolic factorisation: finds which slots the factors need, indexes them by column and by row,
// and finds the slot that each entry of A starts in. structure.hpp describes the result.
#include <numeric>

#include "sparse/lockstep/planning.hpp"

namespace hotloop::sparse {

HostStructure find_slots(const Call& call, const Elimination& elimination) {
  HostStructure structure;
  structure.n = elimination.size();
  if (const int64_t fill = elimination.fill(); fill + structure.n >= largest<int32_t>) {
    call.fail("the factors would have ", fill, " entries, and the lockstep engine's limit is 2^31");
  }
  structure.off_diagonals = static_cast<int32_t>(elimination.off_diagonals());
  structure.column_start.resize(structure.n + 1);
  std::partial_sum(elimination.below().begin(), elimination.below().end(),
                   structure.column_start.begin() + 1);

  structure.row_start.resize(structure.n + 1);
  structure.row_of_off_diagonal.resize(structure.off_diagonals);
  std::vector<int32_t> cursor = structure.column_start;
  elimination.for_each_off_diagonal([&](int32_t row, int32_t column) {
    ++structure.row_start[row + 1];
    structure.row_of_off_diagonal[cursor[column]++] = row;
  });
  std::partial_sum(structure.row_start.begin(), structure.row_start.end(),
                   structure.row_start.begin());

  structure.row_entries.resize(structure.off_diagonals);
  cursor = structure.row_start;
  for (int32_t column = 0, off_diagonal = 0; column < structure.n; ++column) {
    for (; off_diagonal < structure.column_start[column + 1]; ++off_diagonal) {
      structure.row_entries[cursor[structure.row_of_off_diagonal[off_diagonal]]++] = {column,
                                                                                      off_diagonal};
    }
  }
  return structure;
}

// Row i of L and column i of U have the same slots, so both are placed while those are at hand.
void find_origins(const HostMatrix& matrix, HostStructure& structure) {
  structure.origins.resize(structure.slots(), {none, none});
  std::vector<int32_t> slot_in(matrix.n);
  for (int32_t block = 0; block < matrix.blocks; ++block) {
    const int32_t begin = matrix.block_start[block];
    for (int32_t i = begin; i < matrix.block_start[block + 1]; ++i) {
      for (const auto [column, off_diagonal] : row_entries_of(structure, i))
        slot_in[column] = matrix.n + off_diagonal;
      slot_in[i] = i;
      for (const auto [source, j] : entries_of(matrix.rows, i)) {
        if (begin <= j && j <= i) structure.origins[slot_in[j]].lower = source;
      }
      for (const auto [source, j] : entries_of(matrix.columns, i)) {
        if (begin <= j && j < i) structure.origins[slot_in[j]].upper = source;
      }
    }
  }
}

}  // namespace hotloop::sparse

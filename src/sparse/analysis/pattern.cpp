// Checks the caller's CSR arrays, sorts and merges each row's columns, and completes a triangle.
#include <algorithm>
#include <numeric>

#include "core/strided.hpp"
#include "sparse/analysis/analysis.hpp"

namespace hotloop::sparse {
namespace {

// The ordering keeps A + A' and some room to spare under 32-bit indices.
constexpr int64_t most_entries = int64_t{1} << 29;

void check_offsets(const Call& call, const Indices& starts, int64_t nnz) {
  if (starts.count == 0) call.fail("indptr must have n + 1 entries, got none");
  const int64_t n = starts.count - 1;
  if (n > most_entries || nnz > most_entries) {
    call.fail("the limit is ", most_entries, " rows and entries, got ", n, " and ", nnz);
  }
  if (starts[0] != 0) call.fail("row 0 must start at 0, but indptr[0] is ", starts[0]);
  for (int64_t row = 0; row < n; ++row) {
    if (starts[row + 1] < starts[row] || starts[row + 1] > nnz) {
      call.fail("row ", row, " runs from ", starts[row], " to ", starts[row + 1],
                ", but indptr must rise from 0 to the ", nnz, " entries of indices");
    }
  }
  if (starts[n] != nnz) {
    call.fail("the last row ends at ", starts[n], ", but indices has ", nnz, " entries");
  }
}

// Each of an entry's repeats is linked to the next, and only the first stays in the row.
void sort_last_row(Pattern& pattern, std::vector<std::pair<int32_t, int32_t>>& stored) {
  const int32_t begin = pattern.row_start.back();
  stored.clear();
  for (std::size_t i = begin; i < pattern.columns.size(); ++i)
    stored.emplace_back(pattern.columns[i], pattern.sources[i]);
  std::ranges::sort(stored);
  pattern.columns.resize(begin);
  pattern.sources.resize(begin);
  for (std::size_t i = 0; i < stored.size(); ++i) {
    const auto [column, source] = stored[i];
    if (i > 0 && column == stored[i - 1].first) {
      pattern.next_repeat[stored[i - 1].second] = source;
      pattern.has_repeats = true;
    } else {
      pattern.columns.push_back(column);
      pattern.sources.push_back(source);
    }
  }
}

Pattern stored_pattern(const Call& call, const Indices& starts, const Indices& columns) {
  Pattern pattern;
  pattern.n = static_cast<int32_t>(starts.count - 1);
  pattern.next_repeat.resize(columns.count, none);
  pattern.row_start.reserve(starts.count);
  pattern.columns.reserve(columns.count);
  pattern.sources.reserve(columns.count);
  pattern.row_start.push_back(0);
  std::vector<std::pair<int32_t, int32_t>> unsorted;  // A row's columns, each with its position.
  for (int32_t row = 0; row < pattern.n; ++row) {
    const auto begin = static_cast<int32_t>(starts.listed(row));
    const auto end = static_cast<int32_t>(starts.listed(row + 1));
    bool ascends = true;
    for (int32_t source = begin; source < end; ++source) {
      const int64_t column = columns.listed(source);
      if (column < 0 || column >= pattern.n) {
        call.fail("row ", row, " has column ", column, " at indices[", source,
                  "], but the matrix is ", pattern.n, " by ", pattern.n);
      }
      ascends &= source == begin || column > pattern.columns.back();
      pattern.columns.push_back(static_cast<int32_t>(column));
      pattern.sources.push_back(source);
    }
    if (!ascends) sort_last_row(pattern, unsorted);
    pattern.row_start.push_back(static_cast<int32_t>(pattern.columns.size()));
  }
  return pattern;
}

// The rows are taken in order, so each one's own entries and its mirror images arrive in order too.
void add_mirror_images(const Call& call, Triangle triangle, Pattern& pattern) {
  const bool lower = triangle == Triangle::lower;
  std::vector<int32_t> start(pattern.n + 1);
  for (int32_t row = 0; row < pattern.n; ++row) {
    for (const int32_t column : pattern.columns_of(row)) {
      if (lower ? column > row : column < row) {
        call.fail("triangle is ", lower ? "lower" : "upper", ", but row ", row,
                  " has an entry in column ", column, "; leave it out if both halves are stored");
      }
      ++start[row + 1];
      if (column != row) ++start[column + 1];
    }
  }
  std::partial_sum(start.begin(), start.end(), start.begin());
  if (start.back() > most_entries)
    call.fail("the limit is ", most_entries, " entries in both triangles, got ", start.back());

  std::vector<int32_t> columns(start.back());
  std::vector<int32_t> sources(start.back());
  std::vector<int32_t> cursor = start;
  const auto add = [&](int32_t row, int32_t column, int32_t source) {
    columns[cursor[row]] = column;
    sources[cursor[row]++] = source;
  };
  for (int32_t row = 0, entry = 0; row < pattern.n; ++row) {
    for (; entry < pattern.row_start[row + 1]; ++entry) {
      const int32_t column = pattern.columns[entry];
      add(row, column, pattern.sources[entry]);
      if (column != row) add(column, row, pattern.sources[entry] + mirrored);
    }
  }
  pattern.row_start = std::move(start);
  pattern.columns = std::move(columns);
  pattern.sources = std::move(sources);
  pattern.is_half = true;
}

}  // namespace

int32_t Pattern::find(int32_t row, int32_t column) const {
  const std::span<const int32_t> candidates = columns_of(row);
  const auto found = std::ranges::lower_bound(candidates, column);
  if (found == candidates.end() || *found != column) return none;
  return row_start[row] + static_cast<int32_t>(found - candidates.begin());
}

Pattern read_pattern(const Call& call, const View& indptr, const View& indices, Kind kind,
                     Triangle triangle) {
  const Indices starts(indptr);
  const Indices columns(indices);
  check_offsets(call, starts, columns.count);
  Pattern pattern = stored_pattern(call, starts, columns);
  pattern.kind = kind;
  if (triangle != Triangle::both) add_mirror_images(call, triangle, pattern);
  for (int32_t row = 0; kind == Kind::definite && row < pattern.n; ++row) {
    if (pattern.find(row, row) == none)
      call.fail("row ", row, " has no entry on the diagonal, so the matrix cannot be definite");
  }
  return pattern;
}

}  // namespace hotloop::sparse

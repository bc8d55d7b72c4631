// Matrices that have a kind, and batches of values that keep to it.
#pragma once

#include "sparse/reference.hpp"

namespace hotloop::test {

using sparse::Engine;
using sparse::Kind;
using sparse::Triangle;

inline constexpr Engine engines[] = {Engine::lockstep, Engine::frontal};

/// The matrix whose entries are `entry(row, column)`, where that gives one.
template <class Entry>
Matrix tabulated(int n, Entry entry) {
  Matrix matrix;
  for (int row = 0; row < n; ++row) {
    for (int column = 0; column < n; ++column) {
      if (const std::optional<double> value = entry(row, column)) matrix.add(column, *value);
    }
    matrix.end_row();
  }
  return matrix;
}

/// A seven-point grid, with `diagonal(i)` on its diagonal and ones beside it.
template <class Diagonal>
Matrix cube(int side, Diagonal diagonal) {
  Matrix matrix;
  for (int i = 0; i < side * side * side; ++i) {
    matrix.add(i, diagonal(i));
    for (const int step : {1, side, side * side}) {
      if (i / step % side > 0) matrix.add(i - step, 1);
      if (i / step % side < side - 1) matrix.add(i + step, 1);
    }
    matrix.end_row();
  }
  return matrix;
}

/// It is diagonally dominant. Unless it must be definite, a third of its eigenvalues are negative.
inline Matrix cube(int side, Kind kind) {
  return cube(side, [&](int i) { return kind != Kind::definite && i % 3 == 0 ? -8.0 : 8.0; });
}

/// A tridiagonal energy in 2 * `count` unknowns, under `count` constraints. Those come first, and
/// have no diagonal.
inline Matrix kkt(int count) {
  return tabulated(3 * count, [&](int row, int column) -> std::optional<double> {
    const auto [low, high] = std::minmax(row, column);
    if (low >= count) return high - low > 1 ? std::nullopt : std::optional(low == high ? 4 : 1);
    if (const int own = count + 2 * low; high == own || high == own + 1) return high - own + 2;
    return std::nullopt;
  });
}

inline Matrix stored_part(const Matrix& whole, Triangle triangle) {
  Matrix part;
  for (int row = 0; row < whole.n(); ++row) {
    for (int32_t e = whole.indptr[row]; e < whole.indptr[row + 1]; ++e) {
      const int column = whole.indices[e];
      if (triangle == Triangle::both ||
          (triangle == Triangle::lower ? column <= row : column >= row))
        part.add(column, whole.values[e]);
    }
    part.end_row();
  }
  return part;
}

/// A batch in which each entry is varied by up to 10%, and turned if it is complex, as far as the
/// kind allows. An entry's value follows from its place, so a triangle's agree with the whole's.
inline Array batch_of(const Matrix& matrix, Kind kind, DType dtype, int64_t systems) {
  std::vector<double> parts;
  for (int64_t system = 0; system < systems; ++system) {
    for (int row = 0; row < matrix.n(); ++row) {
      for (int32_t e = matrix.indptr[row]; e < matrix.indptr[row + 1]; ++e) {
        const int column = matrix.indices[e];
        const int place = kind == Kind::general ? 3 * row + column : row + column;
        const double noise = std::sin(static_cast<double>(place + 31 * system));
        const bool conjugates = kind == Kind::definite || kind == Kind::hermitian;
        const int turn = conjugates ? std::clamp(row - column, -1, 1) : 1;
        const double angle = is_complex(dtype) ? turn * noise : 0;
        const double value = matrix.values[e] * (1 + 0.1 * noise);
        parts.push_back(value * std::cos(angle));
        if (is_complex(dtype)) parts.push_back(value * std::sin(angle));
      }
    }
  }
  Array values(dtype, {systems, matrix.nnz()});
  values.bytes =
      generate(part_of(dtype), {std::ssize(parts)}, [&](int64_t i) { return parts[i]; }).bytes;
  return values;
}

}  // namespace hotloop::test

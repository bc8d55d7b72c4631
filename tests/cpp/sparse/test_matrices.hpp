// Small matrices for the sparse tests, and the scenario that solves them.
#pragma once

#include <cmath>
#include <numeric>
#include <optional>

#include "harness/promises.hpp"
#include "sparse/internals.hpp"

namespace hotloop::test {

using sparse::Status;

struct Matrix {
  std::vector<int32_t> indptr{0};
  std::vector<int32_t> indices;
  std::vector<double> values;

  int64_t n() const { return std::ssize(indptr) - 1; }
  int64_t nnz() const { return std::ssize(indices); }
  void end_row() { indptr.push_back(static_cast<int32_t>(nnz())); }

  void add(int column, double value) {
    indices.push_back(column);
    values.push_back(value);
  }

  sparse::Plan analyze(const sparse::AnalyzeOptions& options = {},
                       std::optional<sparse::Engine> engine = {}) const {
    return sparse::Internals::make({indptr.data(), {n() + 1}}, {indices.data(), {nnz()}},
                                   {values.data(), {nnz()}}, options, {engine});
  }

  /// Copies of the values, each entry varied by up to this share.
  Array batch(int64_t systems, double variation) const {
    std::mt19937 random(5);
    std::uniform_real_distribution<double> change(-1, 1);
    return generate(DType::float64, {systems, nnz()}, [&](int64_t i) {
      return values[i % nnz()] * (variation == 0 ? 1 : 1 + variation * change(random));
    });
  }

  /// A_b x for each system b and each of its vectors x.
  Array times(const Array& batch, const Array& x) const {
    const int64_t per_system = x.size() / max_of<int64_t>(x.shape[0], 1);
    return generate(DType::float64, x.shape, [&](int64_t i) {
      const int64_t start = batch.shape[0] == 1 ? 0 : i / per_system * nnz();
      double sum = 0;
      for (int32_t e = indptr[i % n()]; e < indptr[i % n() + 1]; ++e)
        sum += batch[start + e] * x[i - i % n() + indices[e]];
      return sum;
    });
  }
};

inline Matrix dense(const std::vector<std::vector<double>>& rows) {
  Matrix matrix;
  for (const auto& row : rows) {
    for (int column = 0; const double value : row) matrix.add(column++, value);
    matrix.end_row();
  }
  return matrix;
}

// A five-point grid; with one row, it is the tridiagonal matrix of the founding case.
inline Matrix grid(int height, int width) {
  Matrix matrix;
  for (int i = 0; i < height * width; ++i) {
    if (i >= width) matrix.add(i - width, 1);
    if (i % width > 0) matrix.add(i - 1, 1);
    matrix.add(i, 5);
    if (i % width < width - 1) matrix.add(i + 1, 1);
    if (i + width < height * width) matrix.add(i + width, 1);
    matrix.end_row();
  }
  return matrix;
}

// Well conditioned once its rows are scaled and reordered, but with no diagonal to speak of, rows
// of very different sizes, unsorted columns, repeats and stored zeros.
inline Matrix scrambled(int n, int per_row) {
  std::mt19937 random(n);
  std::vector<int> pivots(n);
  std::iota(pivots.begin(), pivots.end(), 0);
  std::ranges::shuffle(pivots, random);
  Matrix matrix;
  for (const int pivot : pivots) {
    const double scale = std::pow(10, std::uniform_real_distribution<double>(-8, 8)(random));
    matrix.add(pivot, 1.5 * per_row * scale);
    for (int k = 0; k < per_row; ++k) {
      matrix.add(static_cast<int>(random() % n),
                 k == 0 ? 0 : scale * std::uniform_real_distribution<double>(-1, 1)(random));
    }
    matrix.add(pivot, 0.5 * per_row * scale);
    matrix.end_row();
  }
  return matrix;
}

enum class Route : std::uint8_t { fused, kept_factors };

// The outputs are x, the statuses and the backward errors.
inline Scenario solving(const sparse::Plan& plan, const Array& values, const Array& rhs,
                        const sparse::SolveOptions& options = {}, Route route = Route::fused,
                        const std::optional<Array>& active = {}) {
  return [=](Trial& trial) {
    Dims shape = rhs.shape;
    shape[0] = values.shape[0] == 1 ? shape[0] : values.shape[0];
    const bool single = values.dtype == DType::float32 || values.dtype == DType::complex64;
    const View a = trial.input(values, Strides::any);
    const View r = trial.input(rhs, Strides::any);
    sparse::SolveOptions all = options;
    if (active) all.active = trial.input(*active, Strides::any);
    const sparse::Result result{
        trial.output(values.dtype, shape, Strides::any),
        trial.output(DType::int32, {shape[0]}, Strides::any),
        trial.output(single ? DType::float32 : DType::float64, {shape[0]}, Strides::any)};
    const auto run = [&](std::size_t bytes, const Trial::Call& call) {
      options.recover ? trial.run_waiting(bytes, call) : trial.run(bytes, call);
    };
    if (route == Route::fused) {
      return run(plan.solve_workspace(a, r, result, all),
                 [&](const Context& context) { plan.solve(a, r, result, all, context); });
    }
    // Made from other values first, so that a refactor that did nothing would show.
    sparse::Factors factors =
        plan.factor(trial.input(Array(values.dtype, values.shape)), {trial.stream()});
    run(factors.solve_workspace(r, result, all), [&](const Context& context) {
      factors.refactor(a, context);
      factors.solve(r, result, all, context);
    });
  };
}

inline Status status_of(const Outputs& out, int64_t system = 0) {
  return out[1].as<Status>()[system];
}

}  // namespace hotloop::test

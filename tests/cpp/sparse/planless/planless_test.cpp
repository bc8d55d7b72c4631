// One solve of a band or a triangle, with no plan.
#include "core/text.hpp"
#include "sparse/symmetric_matrices.hpp"

namespace hotloop::test {
namespace {

// The entries that `has` says there are, under a diagonal that outweighs them.
template <class Has>
Matrix dominant(int n, Has has) {
  return tabulated(n, [&](int row, int column) -> std::optional<double> {
    if (row == column) return 2 + row % 3;
    if (!has(row, column)) return std::nullopt;
    return std::sin(row + 7 * column) / (1 + (row - column) * (row - column));
  });
}

Matrix band(int n, int below, int above) {
  return dominant(
      n, [=](int row, int column) { return row - column <= below && column - row <= above; });
}

// A chain, with entries at every distance behind it.
Matrix triangle(int n, bool upper) {
  return dominant(n, [=](int row, int column) {
    const int distance = upper ? column - row : row - column;
    return distance == 1 || (distance > 0 && (3 * row + 5 * column) % 41 == 0);
  });
}

class Planless : public OnEachDevice {
 protected:
  // Nothing, if the short cut declines.
  static std::optional<Outputs> solve(const Matrix& matrix, const Array& values, const Array& rhs,
                                      Conditions conditions = {.mode = Mode::own_workspace}) {
    bool is_solved = false;
    conditions.device = device();
    Outputs out = run_once(conditions, [&](Trial& trial) {
      const View a = trial.input(values, Strides::any);
      const View r = trial.input(rhs, Strides::any);
      const sparse::Result result{trial.output(values.dtype, rhs.shape, Strides::any),
                                  trial.output(DType::int32, {1}),
                                  trial.output(part_of(values.dtype), {1})};
      trial.run_waiting(0, [&](const Context& context) {
        is_solved = sparse::Internals::solve_without_plan({matrix.indptr.data(), {matrix.n() + 1}},
                                                          {matrix.indices.data(), {matrix.nnz()}},
                                                          a, r, result, {}, context);
      });
    });
    return is_solved ? std::optional(std::move(out)) : std::nullopt;
  }

  static void expect_right(const Matrix& matrix, DType dtype, int64_t sides) {
    SCOPED_TRACE(text(dtype, ", ", matrix.n(), " rows, ", matrix.nnz(), " entries"));
    const Array values = as_type(dtype, matrix.batch(1, 0));
    const Array rhs = as_type(dtype, normal(DType::float64, {1, sides, matrix.n()}, 1));
    const std::optional<Outputs> out = solve(matrix, values, rhs);
    ASSERT_TRUE(out.has_value());
    expect_solved(out.value_or(Outputs{}), matrix, values, rhs);
    const Conditions awkward{
        .fill = 0xFF, .placement = Placement::awkward, .mode = Mode::own_workspace};
    EXPECT_TRUE(solve(matrix, values, rhs, awkward) == out);
  }

  static bool declines(const Matrix& matrix) {
    return !solve(matrix, matrix.batch(1, 0), normal(DType::float64, {1, matrix.n()}, 1));
  }
};

INSTANTIATE_TEST_SUITE_P(, Planless, testing::Values(Device::cpu(), Device::cuda()), device_name);

TEST_P(Planless, SolvesBandsOfAnyWidthAndLength) {
  for (const DType dtype : dtypes) {
    for (const int n : {2, 3, 256, 257, 1100}) expect_right(band(n, 1, 1), dtype, 1);
    expect_right(band(333, 0, 3), dtype, 2);
    expect_right(band(333, 5, 2), dtype, 3);
    expect_right(band(150, 11, 17), dtype, 1);
    expect_right(band(161, 32, 32), dtype, 4);
    expect_right(band(99, 4, 4), dtype, 1);
    expect_right(band(140, 31, 4), dtype, 2);
    if (!device().is_cuda()) expect_right(band(301, 48, 48), dtype, 1);
  }
}

TEST_P(Planless, SolvesTrianglesEitherWayUp) {
  for (const DType dtype : dtypes) {
    for (const int n : {1, 64, 65, 700}) {
      for (const bool upper : {false, true}) expect_right(triangle(n, upper), dtype, 1 + n % 4);
    }
    expect_right(band(100, 0, 0), dtype, 2);
    expect_right(band(100, 99, 0), dtype, 1);
  }
}

TEST_P(Planless, TakesManyRightHandSidesOnAGpu) {
  if (!device().is_cuda()) GTEST_SKIP() << "the CPU leaves them to a plan";
  expect_right(band(600, 1, 1), DType::complex128, 11);
  expect_right(triangle(200, false), DType::float32, 11);
}

TEST_P(Planless, DeclinesWhatItCannotVouchFor) {
  EXPECT_TRUE(declines(grid(9, 9)));
  for (const Matrix& sound : {band(90, 2, 2), triangle(90, false)}) {
    EXPECT_FALSE(declines(sound));
    for (const double value : {not_a_number<double>, infinity<double>}) {
      Matrix spoilt = sound;
      spoilt.values[spoilt.indptr[70]] = value;
      EXPECT_TRUE(declines(spoilt));
    }
    Matrix singular = sound;
    std::fill_n(singular.values.begin(), singular.indptr[1], 0);
    EXPECT_TRUE(declines(singular));
    // An entry between a row's ends is repeated, or out of order, or out of range.
    const int32_t middle = sound.indptr[80] + 1;
    for (const int32_t column : {sound.indices[middle - 1], 89, 1 << 30, -1}) {
      Matrix unsorted = sound;
      unsorted.indices[middle] = column;
      EXPECT_TRUE(declines(unsorted)) << column;
    }
  }
}

}  // namespace
}  // namespace hotloop::test

// Every kind of matrix, through every engine.
#include "core/text.hpp"
#include "sparse/symmetric_matrices.hpp"

namespace hotloop::test {
namespace {

constexpr Kind kinds[] = {Kind::general, Kind::definite, Kind::symmetric, Kind::hermitian};

Array sides_for(const Array& values, int64_t sides, int64_t n) {
  return as_type(values.dtype, normal(DType::float64, {values.shape[0], sides, n}, 1));
}

// Calls body(kind, engine), with both in any failure's message.
template <class Body>
void for_each_method(Body body) {
  for (const Kind kind : kinds) {
    for (const Engine engine : engines) {
      SCOPED_TRACE(text("kind ", static_cast<int>(kind), " engine ", static_cast<int>(engine)));
      body(kind, engine);
    }
  }
}

HOTLOOP_TEST_ON_EACH_DEVICE(SparseKinds);

TEST_P(SparseKinds, EveryTypeTriangleAndTransposeSolvesUnrefined) {
  for_each_method([&](Kind kind, Engine engine) {
    const Matrix whole = cube(4, kind);
    for (const Triangle triangle : {Triangle::both, Triangle::lower, Triangle::upper}) {
      if (kind == Kind::general && triangle != Triangle::both) continue;
      const Matrix stored = stored_part(whole, triangle);
      const sparse::Plan plan = stored.analyze({.kind = kind, .triangle = triangle}, engine);
      ASSERT_EQ(plan.stats(device()).engine, engine);
      for (const DType dtype : dtypes) {
        for (const Transpose transpose :
             {Transpose::none, Transpose::plain, Transpose::conjugate}) {
          SCOPED_TRACE(text(dtype, " triangle ", static_cast<int>(triangle), " transpose ",
                            static_cast<int>(transpose)));
          // A few systems put their right-hand sides in the lanes, and many put themselves there.
          const int64_t systems = triangle == Triangle::lower ? 9 : 1;
          const Array values = batch_of(stored, kind, dtype, systems);
          const Array rhs = sides_for(values, triangle == Triangle::upper ? 5 : 1, whole.n());
          const Scenario scenario =
              solving(plan, values, rhs, {.transpose = transpose, .max_refinements = 0},
                      routes[transpose == Transpose::plain ? 1 : 0]);
          expect_solved(run_once({device(), 0xFF}, scenario), whole,
                        batch_of(whole, kind, dtype, systems), rhs, transpose);
        }
      }
    }
  });
}

TEST_P(SparseKinds, KeepThePromises) {
  for_each_method([&](Kind kind, Engine engine) {
    const Matrix matrix = kind == Kind::hermitian ? kkt(15) : cube(4, kind);
    const DType dtype = dtypes[static_cast<int>(kind)];
    const Array values = batch_of(matrix, kind, dtype, 3);
    const Array rhs = sides_for(values, 4, matrix.n());
    for (const Route route : routes) {
      hold_to_promises(device(),
                       solving(matrix.analyze({.kind = kind}, engine), values, rhs, {}, route),
                       [&](const Outputs& out) { expect_solved(out, matrix, values, rhs); });
    }
  });
}

// Its largest fronts have many strips or tiles, and are shared among the threads or the blocks.
TEST_P(SparseKinds, HeavyFillSolvesUnrefinedWithTheSameBitsOnAnyThreads) {
  for (const Kind kind : {Kind::general, Kind::definite}) {
    const Matrix matrix = cube(device().is_cuda() ? 13 : 19, kind);
    const sparse::Plan plan = matrix.analyze({.kind = kind});
    ASSERT_EQ(plan.stats(device()).engine, Engine::frontal);
    const Array values =
        batch_of(matrix, kind, kind == Kind::general ? DType::float64 : DType::complex64, 1);
    const Array rhs = sides_for(values, 3, matrix.n());
    const Scenario scenario = solving(plan, values, rhs, {.max_refinements = 0});
    const Outputs alone = run_once({.device = device(), .fill = 0xFF, .threads = 1}, scenario);
    expect_solved(alone, matrix, values, rhs);
    EXPECT_TRUE(run_once({.device = device(), .threads = 5}, scenario) == alone);
  }
}

TEST_P(SparseKinds, AZeroBlockOnTheDiagonalSolves) {
  const Matrix matrix = kkt(60);
  for_each_method([&](Kind kind, Engine engine) {
    if (kind == Kind::definite) return;
    const sparse::Plan plan = matrix.analyze({.kind = kind}, engine);
    for (const DType dtype : dtypes) {
      const Array values = batch_of(matrix, kind, dtype, 2);
      const Array rhs = sides_for(values, 1, matrix.n());
      expect_solved(run_once({device()}, solving(plan, values, rhs)), matrix, values, rhs);
    }
  });
}

TEST_P(SparseKinds, NoDiagonalAtAllSolves) {
  const Matrix matrix = tabulated(30, [](int row, int column) -> std::optional<double> {
    if (std::abs(row - column) != 1) return std::nullopt;
    return std::min(row, column) % 2 == 0 ? 3 : 1;
  });
  for (const Engine engine : engines) {
    const Array values = batch_of(matrix, Kind::hermitian, DType::complex128, 2);
    const Array rhs = sides_for(values, 1, matrix.n());
    const sparse::Plan plan = matrix.analyze({.kind = Kind::hermitian}, engine);
    expect_solved(run_once({device()}, solving(plan, values, rhs)), matrix, values, rhs);
  }
}

TEST_P(SparseKinds, BitsDependNeitherOnTheBatchNorOnOtherRightHandSides) {
  for_each_method([&](Kind kind, Engine engine) {
    const Matrix matrix = cube(4, kind);
    const sparse::Plan plan = matrix.analyze({.kind = kind}, engine);
    for (const DType dtype : dtypes) {
      const auto first_x = [&](int64_t systems, int64_t sides) {
        const Array values = batch_of(matrix, kind, dtype, systems);
        std::vector<std::byte> x =
            run_once({device()}, solving(plan, values, sides_for(values, sides, 64)))[0].bytes;
        x.resize(64 * size_of(dtype));
        return x;
      };
      for (const int64_t systems : {2, 3, 35})  // In narrow vectors, and in full ones.
        EXPECT_TRUE(first_x(systems, 1) == first_x(1, 1)) << text(dtype, " among ", systems);
      for (const int64_t sides : {19, 150})
        EXPECT_TRUE(first_x(1, sides) == first_x(1, 1)) << text(dtype, " with ", sides);
    }
  });
}

// On a GPU, the first goes through one kernel and the second through three.
TEST_P(SparseKinds, KeptFactorsGiveTheBitsOfAFreshSolve) {
  const Matrix matrix = grid(40, 50);
  const sparse::Plan plan = matrix.analyze({}, Engine::lockstep);
  for (const DType dtype : dtypes) {
    const Array values = batch_of(matrix, Kind::general, dtype, 2);
    const auto by = [&](Route route) {
      return run_once({device()}, solving(plan, values, sides_for(values, 1, 2000), {}, route));
    };
    EXPECT_TRUE(by(Route::fused) == by(Route::kept_factors)) << text(dtype);
  }
}

TEST_P(SparseKinds, ASystemThatIsNotOfItsKindGetsItsOwnStatus) {
  for_each_method([&](Kind kind, Engine engine) {
    const Matrix matrix = cube(3, kind);
    const sparse::Plan plan = matrix.analyze({.kind = kind}, engine);
    const Array values = batch_of(matrix, kind, DType::float64, 11);
    const Array rhs = sides_for(values, 2, 27);
    const auto expect_status = [&](int64_t count, int64_t first, double factor, Status expected) {
      Array bad = values;
      for (int64_t i = 5 * matrix.nnz() + first; count-- > 0; ++i) bad.set(i, factor * bad[i]);
      for (const Route route : routes) {
        const sparse::SolveOptions options{.recover = route == Route::fused};
        const Outputs out = hold_to_isolation(device(), solving(plan, values, rhs, options, route),
                                              solving(plan, bad, rhs, options, route), 5);
        EXPECT_EQ(status_of(out, 5), expected);
        EXPECT_EQ(std::isnan(out[0][5 * 54 + 53]), expected != Status::solved);
      }
    };
    const bool is_definite = kind == Kind::definite;
    expect_status(1, 0, -1, is_definite ? Status::not_definite : Status::solved);
    expect_status(1, 1, 1.01, kind == Kind::general ? Status::solved : Status::not_symmetric);
    expect_status(1, 1, 1 + 1e-9, Status::solved);
    expect_status(1, 1, not_a_number<double>, Status::not_finite);
    expect_status(matrix.nnz(), 0, 0, is_definite ? Status::not_definite : Status::singular);
  });
}

TEST_P(SparseKinds, ComplexSymmetricIsNotHermitian) {
  const Matrix matrix = cube(2, Kind::symmetric);
  const Array values = batch_of(matrix, Kind::symmetric, DType::complex128, 1);
  const Scenario scenario =
      solving(matrix.analyze({.kind = Kind::hermitian}), values, sides_for(values, 1, 8));
  EXPECT_EQ(status_of(run_once({device()}, scenario)), Status::not_symmetric);
}

// Blocks of 1 to 12 unknowns, each dense and fed by earlier ones, with the rows shuffled.
TEST_P(SparseKinds, ABlockTriangleHasNoFillOnTheCpu) {
  const auto block_of = [](int i) { return static_cast<int>((std::sqrt(8 * i + 1) - 1) / 2); };
  const Matrix matrix = tabulated(78, [&](int shuffled, int column) -> std::optional<double> {
    const int row = shuffled * 5 % 78;
    if (block_of(row) == block_of(column)) return row == column ? 30 : 1;
    return column < row && (row + column) % 7 == 0 ? std::optional(1.0) : std::nullopt;
  });
  for (const Engine engine : engines) {
    const sparse::Plan plan = matrix.analyze({}, engine);
    EXPECT_EQ(plan.stats().fill, matrix.nnz());
    for (const int64_t systems : {1, 17}) {
      const Array values = batch_of(matrix, Kind::general, DType::complex128, systems);
      const Array rhs = sides_for(values, 3, 78);
      for (const Transpose transpose : {Transpose::none, Transpose::conjugate}) {
        const Scenario scenario =
            solving(plan, values, rhs, {.transpose = transpose, .max_refinements = 0});
        expect_solved(run_once({device()}, scenario), matrix, values, rhs, transpose);
      }
    }
  }
}

// Layers of dense blocks, each fed from all over the layer before. As one block, it would fill in.
Matrix layered(int layers, int blocks, int size) {
  std::mt19937 random(3);
  const int width = blocks * size;
  Matrix matrix;
  for (int row = 0; row < layers * width; ++row) {
    for (int feed = 0; row >= width && feed < 4; ++feed)
      matrix.add((row / width - 1) * width + static_cast<int>(random() % width), 1);
    for (int column = row / size * size; column < (row / size + 1) * size; ++column)
      matrix.add(column, row == column ? 2 * size + 8 : 1);
    matrix.end_row();
  }
  return matrix;
}

TEST_P(SparseKinds, BroadLayersOfBlocksHaveNoFill) {
  for (const Matrix& matrix : {layered(3, 900, 1), layered(4, 90, 3), layered(3, 6, 40)}) {
    for (const Engine engine : engines) {
      const sparse::Plan plan = matrix.analyze({}, engine);
      EXPECT_LE(plan.stats(device()).fill, matrix.nnz());
      for (const auto& [systems, sides] : {std::pair(3, 1), std::pair(1, 140)}) {
        const Array values = batch_of(matrix, Kind::general, DType::complex64, systems);
        const Array rhs = sides_for(values, sides, matrix.n());
        const Transpose transpose = systems == 1 ? Transpose::none : Transpose::conjugate;
        const Scenario scenario =
            solving(plan, values, rhs, {.transpose = transpose, .max_refinements = 0});
        expect_solved(run_once({device(), 0xFF}, scenario), matrix, values, rhs, transpose);
      }
    }
  }
}

// The first layer depends on two unknowns that depend on the last, which makes nearly all one
// block.
TEST_P(SparseKinds, ANearlyTriangularPatternIsNotMadeSymmetric) {
  const Matrix triangle = layered(5, 400, 1);
  Matrix matrix;
  for (int row = 0; row < triangle.n(); ++row) {
    for (int32_t e = triangle.indptr[row]; e < triangle.indptr[row + 1]; ++e)
      matrix.add(triangle.indices[e], triangle.values[e]);
    for (int column = 1600 + row % 2; row >= 1998 && column < 1998; column += 2)
      matrix.add(column, 0.01);
    if (row < 400) matrix.add(1998 + row % 2, 1);
    matrix.end_row();
  }
  const sparse::Plan plan = matrix.analyze();
  EXPECT_LT(plan.stats(device()).fill, 4 * matrix.nnz());
  EXPECT_GT(matrix.analyze({}, Engine::frontal).stats().fill, 20 * matrix.nnz());
  for (const Route route : routes) {
    for (const int64_t systems : {1, 9}) {
      const Array values = batch_of(matrix, Kind::general, DType::complex128, systems);
      const Array rhs = sides_for(values, 1, matrix.n());
      const Transpose transpose = route == Route::fused ? Transpose::none : Transpose::conjugate;
      const Scenario scenario =
          solving(plan, values, rhs, {.transpose = transpose, .max_refinements = 0}, route);
      expect_solved(run_once({device(), 0xFF}, scenario), matrix, values, rhs, transpose);
    }
  }
}

// The sizes fall on either side of the ends of strips and tiles, and the diagonal needs pairs.
TEST_P(SparseKinds, DenseFrontsOfAnySizeSolveUnrefined) {
  for (const int n : {1, 31, 32, 33, 64, 70, 97}) {
    for (const Kind kind : kinds) {
      const bool has_pairs = kind == Kind::symmetric || kind == Kind::hermitian;
      const Matrix matrix = tabulated(n, [&](int row, int column) {
        const int strong =
            has_pairs && row % 5 < 4 && (row ^ 1) < n && (row ^ 1) % 5 < 4 ? row ^ 1 : row;
        return std::optional(column == strong ? 2.0 * n : std::cos(row * column));
      });
      // In single precision, rounding a long row's residual would hide its error.
      const DType dtype = dtypes[(n + static_cast<int>(kind)) & (n > 33 ? 2 : 3)];
      SCOPED_TRACE(text("n ", n, " kind ", static_cast<int>(kind), " ", dtype));
      const Array values = batch_of(matrix, kind, dtype, 2);
      const Array rhs = sides_for(values, n % 2 == 0 ? 1 : 9, n);
      const Scenario scenario = solving(matrix.analyze({.kind = kind}, Engine::frontal), values,
                                        rhs, {.max_refinements = 0});
      expect_solved(run_once({device(), 0xFF}, scenario), matrix, values, rhs);
    }
  }
}

TEST(Analysis, ChoosesTheEngineByTheFill) {
  for (const Device device : {Device::cpu(), Device::cuda(0)}) {
    EXPECT_EQ(grid(1, 5000).analyze().stats(device).engine, Engine::lockstep);
    EXPECT_EQ(cube(3, Kind::general).analyze().stats(device).engine, Engine::lockstep);
    EXPECT_EQ(cube(12, Kind::general).analyze().stats(device).engine, Engine::frontal);
  }
}

TEST(Analysis, GivesABandNoFillOnTheCpuAndAShortTreeOnAGpu) {
  const Matrix band = tabulated(4000, [](int row, int column) -> std::optional<double> {
    return std::abs(row - column) > 12 ? std::nullopt : std::optional(row == column ? 30 : 1);
  });
  const sparse::Plan plan = band.analyze();
  EXPECT_EQ(plan.stats().fill, band.nnz());
  EXPECT_LT(plan.stats(Device::cuda(0)).levels, 300);
}

TEST(Analysis, RefusesAPatternThatCannotBeOfItsKind) {
  const Matrix matrix = grid(1, 3);
  EXPECT_THAT([&] { matrix.analyze({.triangle = Triangle::lower}); },
              throws<ValueError>("got the kind general"));
  EXPECT_THAT([&] { matrix.analyze({.kind = Kind::symmetric, .triangle = Triangle::lower}); },
              throws<ValueError>("row 0"));
  EXPECT_THAT([&] { kkt(2).analyze({.kind = Kind::definite}); },
              throws<ValueError>("cannot be definite"));
}

}  // namespace
}  // namespace hotloop::test

// A batch of systems, as the back ends see it.
#pragma once

#include "core/arena.hpp"
#include "core/backend.hpp"
#include "hotloop/sparse.hpp"
#include "sparse/frontal/cpu/fronts.hpp"
#include "sparse/frontal/gpu/tiles.hpp"
#include "sparse/gpu/slices.hpp"
#include "sparse/lockstep/program.hpp"

namespace hotloop::sparse {

/// A plan with its arrays on one device. Only the parts that its engine needs there are filled in.
struct Uploaded {
  Engine engine = Engine::lockstep;
  int64_t fill = 0;
  Matrix matrix = {};
  Structure structure = {};
  Schedule schedule = {};
  Fronts fronts = {};
  Tiles tiles = {};
  TileSchedule tile_schedule = {};
  Slices row_slices = {};
  Slices column_slices = {};
};

/// A [systems, right-hand sides, length] array with any strides, in elements. A stride of 0
/// broadcasts.
struct Batched {
  void* data = nullptr;
  int64_t system_stride = 0;
  int64_t side_stride = 0;
  int64_t stride = 0;

  /// Where a row starts. It is null for an array that the job does not have.
  template <class T>
  HOTLOOP_INLINE T* row(int64_t system, int64_t side = 0) const {
    return static_cast<T*>(data) + system * system_stride + side * side_stride;
  }

  template <class T>
  HOTLOOP_INLINE T& at(int64_t system, int64_t side = 0, int64_t i = 0) const {
    return static_cast<T*>(data)[system * system_stride + side * side_stride + i * stride];
  }
};

/// The real type of the same precision.
inline DType real_type_of(DType dtype) {
  return dtype == DType::float32 || dtype == DType::complex64 ? DType::float32 : DType::float64;
}

/// A small backward error is not enough for `solved`: the error is divided by |x|, so a singular
/// system can get a small one from a huge x. This cheap test clears nearly every other system. It
/// asks that the residual be small beside the right-hand side alone, and that x not be so large
/// that rounding in A x could hide the right-hand side. R is the caller's precision.
template <class R, class Real>
HOTLOOP_INLINE auto is_plainly_sound(Real residual, Real x, Real rhs) {
  return residual <= R(1e-3) * rhs && epsilon<R> * x <= R(0.05) * rhs;
}

/// A system that fails the test above is ill-conditioned, badly scaled or singular, and probes tell
/// which. A probe is one step of refinement with pseudo-random noise, the size of a rounding error,
/// added to each equation. That changes a singular system's x by about its own size, and any
/// other's only by about its error. One probe could miss by luck, so all must pass.
struct Probe {
  static constexpr int count = 3;
  static constexpr double most_change = 1e-2;  ///< As a share of |x|.

  /// What to add to an equation's residual, as a share of the sum of its terms' magnitudes.
  template <class R>
  HOTLOOP_INLINE static R rounding(int probe, int32_t equation) {
    const uint64_t bits = scramble(uint64_t{count} * equation + probe + 1);
    return static_cast<R>(static_cast<int32_t>(bits)) * (R(0x1p-33) * epsilon<R>);
  }
};

/// |residual| / (|x| + |rhs|), from the three norms as scalars or vectors. It is NaN unless x and
/// the right-hand side are finite. Those two are halved, so that their sum cannot overflow and make
/// the error look like 0.
template <class Real>
HOTLOOP_INLINE Real backward_error_of(Real residual, Real x, Real rhs) {
  const Real half = x / 2 + rhs / 2;
  return (residual == 0 ? Real{} : residual / half / 2) + zero_if_finite(half);
}

/// The job of Plan::solve, which factors and solves, or of a Factors, which does one at a time.
struct Solve {
  enum class Task : std::uint8_t { factor_and_solve, factor, solve };

  Task task = Task::factor_and_solve;
  Uploaded plan = {};
  DType dtype = {};
  int64_t systems = 0;
  int64_t matrices = 0;  ///< The same, or 1 if the values are broadcast.
  Batched values = {};

  /// The memory of a Factors, which each back end lays out as it likes.
  void* kept = nullptr;

  int64_t sides = 0;  ///< Right-hand sides for each system.
  Batched rhs = {};
  Batched active = {};
  Batched x = {};
  Batched status = {};
  Batched backward_error = {};
  Transpose transpose = Transpose::none;
  double tolerance = 0;
  int max_refinements = 0;
  bool keep_skipped = false;

  HOTLOOP_INLINE bool is_fresh() const { return task == Task::factor_and_solve; }
  HOTLOOP_INLINE bool transposed() const { return transpose != Transpose::none; }

  HOTLOOP_INLINE bool is_active(int64_t system) const {
    return active.data == nullptr || active.at<std::uint8_t>(system) != 0;
  }

  /// The lines of A that are the equations, and those that are the unknowns.
  HOTLOOP_INLINE const Lines& equations() const {
    return transposed() ? plan.matrix.columns : plan.matrix.rows;
  }
  HOTLOOP_INLINE const Lines& unknowns() const {
    return transposed() ? plan.matrix.rows : plan.matrix.columns;
  }
  HOTLOOP_INLINE const Slices& equation_slices() const {
    return transposed() ? plan.column_slices : plan.row_slices;
  }
};

/// Fewer systems are worked on at once if their factors would pass this.
inline constexpr int64_t most_workspace_bytes = int64_t{4} << 30;

template <Isa isa>
void run(Cpu<isa> cpu, const Solve& job, Arena& arena);
void run(const Cuda& gpu, const Solve& job, Arena& arena);

/// The job of reading a determinant, an inertia or a condition number from kept factors. Only the
/// outputs that are wanted are set.
struct Inspect {
  Solve plain;  ///< The factors, as for a solve with A; and as for one with its transpose.
  Solve transposed;
  Batched sign = {};
  Batched log_abs = {};
  Batched inertia = {};
  Batched condition = {};
};

template <Isa isa>
void run(Cpu<isa> cpu, const Inspect& job, Arena& arena);
void run(const Cuda& gpu, const Inspect& job, Arena& arena);

/// A job that is only ever sized: its workspace is the memory that a Factors needs for the batch.
struct KeptSize {
  const Solve& job;
};

template <Isa isa>
void run(Cpu<isa> cpu, const KeptSize& size, Arena& arena);
void run(const Cuda& gpu, const KeptSize& size, Arena& arena);

}  // namespace hotloop::sparse

// A GPU's teams for walk.hpp. A row goes to a few lanes, a warp or a block, by its length, and they
// share out its columns in one of two ways. For a team of two:
//
//   InTurn   column    0   1   2   3  ...      InRuns   columns   0-7   8-15   16-23  ...
//            thread    0   1   0   1                    thread     0     1       0
//
// Runs are 16-byte accesses where the row is aligned. Where it is not, each access of a warp would
// be spread over eight times the memory that it uses, whereas columns taken in turn coalesce
// anywhere. A step in runs is also twice as long, which wastes work on a short row, so only long
// rows go in runs.
//
// Nothing is held on chip between walks, so bandwidth is the bound.
#pragma once

#include "loss/cross_entropy/slice.cuh"
#include "loss/walk/walk.hpp"

namespace hotloop::loss {

/// A thread's columns in one step of a walk: `Runs` runs of `Run` adjacent ones, with the other
/// members' runs between them.
template <class Members, int Run, int Runs>
struct StepColumns {
  static constexpr int run = Run;
  static constexpr int runs = Runs;
  using Values = Group<float, Runs * Run>;

  int64_t first;  ///< This thread's first column.
  int left;       ///< The columns from there to the end, which may be negative.

  /// Where a run starts, and where the i-th value lies, counting from `first`.
  __device__ static int offset(int number) { return number * Run * Members::size(); }
  __device__ static int column(int i) { return offset(i / Run) + i % Run; }

  __device__ Values inside() const {
    Values group;
#pragma unroll
    for (int i = 0; i < Values::count; ++i) group[i] = column(i) < left ? 1 : 0;
    return group;
  }
};

template <class Members>
struct InRuns : StepColumns<Members, 8, 2> {
  using Step = StepColumns<Members, 8, 2>;
  using Step::column, Step::first, Step::left, Step::offset, Step::run, Step::runs;
  using typename Step::Values;

  template <class T>
  __device__ bool is_vectors(const T* data) const {
    return offset(runs - 1) + run <= left && reinterpret_cast<uintptr_t>(data) % 16 == 0;
  }

  __device__ Values load(TypedRow<const void> row, float fill) const {
    Values group;
    with_elements<float>(row, [&]<class T>(const T* data) {
      constexpr int width = vector_length<T>;
      data += first;
      if (is_vectors(data)) {
        // A step's loads are used at once, so only this keeps enough of them in flight.
#pragma unroll
        for (int later = runs; later < 2 * runs; ++later) {
          if (offset(later) < left) gpu::prefetch(data + offset(later));
        }
#pragma unroll
        for (int i = 0; i < Values::count; i += width) {
          const auto some = unpack<T>(*reinterpret_cast<const uint4*>(data + column(i)));
          memcpy(&group[i], &some, sizeof some);
        }
      } else {
#pragma unroll
        for (int i = 0; i < Values::count; ++i)
          group[i] = column(i) < left ? widen(data[column(i)]) : fill;
      }
    });
    return group;
  }

  __device__ void store(TypedRow<void> row, const Values& group) const {
    with_elements<float>(row, [&]<class T>(T* data) {
      constexpr int width = vector_length<T>;
      data += first;
      const bool whole = is_vectors(data);
#pragma unroll
      for (int i = 0; i < Values::count; i += width) {
        Logits<width> some;
        memcpy(&some, &group[i], sizeof some);
        const uint4 packed = pack<T>(some);
        if (whole) {
          *reinterpret_cast<uint4*>(data + column(i)) = packed;
          continue;
        }
        const auto elements = bits_as<Group<T, width>>(packed);
#pragma unroll
        for (int k = 0; k < width; ++k) {
          if (column(i + k) < left) data[column(i + k)] = elements[k];
        }
      }
    });
  }
};

// With more columns a step, a short row wastes work past its end; with fewer, too few loads are in
// flight.
template <class Members>
struct InTurn : StepColumns<Members, 1, 8> {
  using Step = StepColumns<Members, 1, 8>;
  using Step::column, Step::first, Step::left;
  using typename Step::Values;

  __device__ Values load(TypedRow<const void> row, float fill) const {
    Values group;
    with_elements<float>(row, [&](const auto* data) {
#pragma unroll
      for (int i = 0; i < Values::count; ++i)
        group[i] = column(i) < left ? widen(data[first + column(i)]) : fill;
    });
    return group;
  }

  __device__ void store(TypedRow<void> row, const Values& group) const {
    with_elements<float>(row, [&]<class T>(T* data) {
#pragma unroll
      for (int i = 0; i < Values::count; ++i) {
        // `pack` rounds in one instruction, where `narrow` takes many.
        const auto rounded = bits_as<Group<T, vector_length<T>>>(pack<T>({{group[i]}}));
        if (column(i) < left) data[first + column(i)] = rounded[0];
      }
    });
  }
};

template <class Members, template <class> class Columns = InTurn>
struct GpuTeam : Members {
  using Real = float;
  using Value = float;
  using At = Columns<Members>;

  static constexpr int64_t span = int64_t{1} << 20;

  template <class Visit>
  __device__ static void each(int64_t begin, int64_t end, Visit visit) {
#pragma unroll 1
    for (; begin < end; begin += At::Values::count * Members::size()) {
      const int64_t first = begin + Members::rank() * At::run;
      visit(At{{first, static_cast<int>(min_of<int64_t>(end - first, largest<int>))}});
    }
  }

  __device__ static bool leads() { return Members::rank() == 0; }
  __device__ static float max(float value) { return Members::reduce(value, gpu::Max{}); }
  __device__ static float sum(float value) { return Members::reduce(value, gpu::Sum{}); }
  __device__ static float exp(float x) { return gpu::fast_exp(x); }
  __device__ static float tanh(float x) { return gpu::branchless_tanh(x); }
  __device__ static float product(float a, float b) { return __fmul_rn(a, b); }
};

/// A block whose size is known to the compiler, so that a thread's columns are constant offsets.
struct WalkingBlock : gpu::Block {
  HOTLOOP_INLINE static constexpr int size() { return gpu::usual_block; }
};

template <class Team, class Job, class... More>
__global__ void __launch_bounds__(gpu::usual_block, 3)
    walk(const __grid_constant__ Job job, int64_t rows, More... more) {
  if (Team::number() < rows) job(Team{}, Team::number(), more...);
}

/// Calls `job(Team{}, row, more...)` on rows of `count` logits. Long ones go in runs by default,
/// which suits the head's tiles, since their rows are padded to be aligned.
template <template <class> class OfLongRows = InRuns, class Job, class... More>
void walk_rows(const Cuda& gpu, int64_t rows, int64_t count, const Job& job, More... more) {
  const auto by = [&]<class Team>(Team) {
    gpu::launch(gpu, walk<Team, Job, More...>, gpu::grid_for(rows * Team::size()), job, rows,
                more...);
  };
  // A larger team reads a row sooner, but has idle threads on a short one, and longer reductions.
  constexpr int64_t most_for_pair = 32, most_for_octet = 256, most_for_warp = 2048;
  if (count <= most_for_pair) return by(GpuTeam<gpu::Lanes<2>>{});
  if (count <= most_for_octet) return by(GpuTeam<gpu::Lanes<8>>{});
  if (count <= most_for_warp) return by(GpuTeam<gpu::Warp>{});
  by(GpuTeam<WalkingBlock, OfLongRows>{});
}

}  // namespace hotloop::loss

// Where a batch keeps its pairs and vectors, and which kind of team works on them. Both are settled
// once, from the shape and the device, since each kind lays out its pairs in its own way. A GPU
// takes the first method that suits, where m is the length of the history:
//
//   method      suits                            team                   computes H g by
//   lanes       n <= 32, pairs fit on chip       1, 2 or 4 lanes        the two-loop recursion
//   reading     n <= 32; or n <= 128 and m > 32  up to 32 lanes         the two-loop recursion
//   resident    n <= 1024, m <= 32, pairs fit    one block              teams/compact.cuh
//   streamed    m <= 32                          one or more blocks     teams/compact.cuh
//   plain       anything                         one or more blocks     the two-loop recursion
//
// A problem gets several blocks when it is large and the batch is too small to fill the GPU, so a
// single problem can have the whole GPU. The CPU always uses `plain`, with a thread for a team.
#pragma once

#include "core/arena.hpp"
#include "core/each.hpp"
#include "hotloop/detail/lbfgs/two_loop.hpp"

namespace hotloop::lbfgs {

using detail::each_apart;

enum class Method : std::uint8_t {
  plain,     ///< Blocks, or a CPU's thread, read the pairs where they lie.
  lanes,     ///< A few lanes copy the pairs to shared memory.
  reading,   ///< Some lanes read the pairs where they lie.
  resident,  ///< A block copies all the pairs to shared memory.
  streamed,  ///< Blocks pass the pairs through shared memory a tile at a time.
};

/// On the CPU, a short row is padded to a power of two, and any other to whole cache lines. Up to
/// this many variables the padding is kept at zero and worked on, so that no store is masked.
inline constexpr int most_padded_variables = 256;
inline constexpr int most_short_variables = 32;

/// The compact form's triangular solves give each pair one lane of a warp.
inline constexpr int most_compact_pairs = 32;
inline constexpr int most_block_threads = 512;

/// The most that one block sends to the others of its team at a time.
inline constexpr int partials_per_block = 2 * most_compact_pairs;

/// The block size nearest above `wanted`: a power of two, from 64 to the most.
int threads_for(int64_t wanted);

/// How many blocks share each of `count` problems. All of them can run at once.
int blocks_for(const Cuda& gpu, int64_t count, int64_t n);

/// How a problem is spread over a GPU.
struct Partition {
  Method method = Method::plain;
  int threads = 1;  ///< A team's lanes, or each block's threads.
  int run = 0;      ///< Variables for each thread, if it keeps them in registers.
  int blocks = 1;
  int64_t segment = 0;  ///< Variables for each block,
  int tile = 0;         ///< and how many of them it has on chip at a time.

  bool is_by_lanes() const { return method == Method::lanes || method == Method::reading; }
  HOTLOOP_INLINE bool is_compact() const {
    return method == Method::resident || method == Method::streamed;
  }
};

/// The variables that each thread keeps in registers, for `resident` and for `reading`.
inline constexpr int resident_run = 2;
inline constexpr int reading_run = 4;

/// The compact methods keep s.y of every two pairs, in rows of odd length to avoid bank conflicts.
HOTLOOP_INLINE int compact_products(int history) { return (history * (history | 1) + 3) & -4; }

/// The values that a block of those methods keeps in shared memory: the dot products, the s.y
/// above, and rows of one tile each. `resident` has a row for one vector, and for every s and y.
/// `streamed` has rows for two vectors, and for either every s or every y.
HOTLOOP_INLINE int compact_values(Method method, int history, int tile) {
  return partials_per_block + compact_products(history) +
         (method == Method::resident ? 2 * history + 1 : history + 2) * tile;
}

struct Problems {
  DType dtype;
  int64_t count;
  int64_t n;
  int history;
  Partition partition;
  int64_t row_stride;
  int64_t problem_stride;
  int scalar_count;
  void* states;
  void* scalars;   ///< [count, scalar_count] Each pair's rho, or the compact method's products.
  void* rows;      ///< For each problem: s and y by turns, and then its vectors.
  void* partials;  ///< [count, 2, blocks, partials_per_block], if a team has several blocks.
  unsigned long long* arrivals;  ///< [count] The counter of such a team's barrier.

  /// Takes the batch's memory from the arena, with `vectors` rows for each problem beside its
  /// pairs.
  Problems(Arena& arena, const View& x0, int history, int vectors);

  template <class T>
  HOTLOOP_INLINE detail::HistoryState<T>& state(int64_t problem) const {
    return static_cast<detail::HistoryState<T>*>(states)[problem];
  }

  template <class T>
  HOTLOOP_INLINE detail::PairRows<T> pairs(int64_t problem) const {
    T* const first = static_cast<T*>(rows) + problem * problem_stride;
    return {.s = {first, 2 * row_stride},
            .y = {first + row_stride, 2 * row_stride},
            .rho = {static_cast<T*>(scalars) + problem * scalar_count, 1},
            .history = history};
  }

  /// Null if `which` is negative. On a GPU, what lies between n and the next row is zero.
  template <class T>
  HOTLOOP_INLINE detail::InPlace<T> vector(int64_t problem, int which) const {
    return {which < 0 ? nullptr : pairs<T>(problem).s[history] + which * row_stride};
  }
};

/// Zeroes a batch's memory for the teams that load whole chunks and count on zeros in the padding.
struct ZeroFill {
  void* memory;
  std::size_t bytes;
  bool on_cpu_too;
};

template <Isa isa>
void run(Cpu<isa> cpu, const ZeroFill& job, Arena& arena) {
  if (!arena.sizing() && job.on_cpu_too) clear(cpu, job.memory, static_cast<int64_t>(job.bytes));
}

inline void run(const Cuda& gpu, const ZeroFill& job, Arena& arena) {
  if (!arena.sizing()) clear(gpu, job.memory, static_cast<int64_t>(job.bytes));
}

}  // namespace hotloop::lbfgs

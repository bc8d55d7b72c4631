// A block takes one system from its values to its checked answer, running the plan's programs (see
// program.hpp) on cells in shared memory, or in global memory if they do not fit. With the cells on
// chip, memory sees only the values, the right-hand side and x; the programs come from the caches.
// Bound by the latency of a step where steps are narrow, and by cell traffic where they are wide.
#include "core/cuda/team.cuh"
#include "sparse/checked_solve.hpp"

namespace hotloop::sparse {
namespace {

template <class Index>
struct Record {
  Term<Index> terms[record_terms];

  __device__ int32_t word(Header header) const { return terms[header].header; }
  __device__ bool has(Flag flag) const { return (word(flags_word) & flag) != 0; }
};

// Calls body(record) for this lane's records, with a barrier after every step.
template <class Index, class Body>
__device__ void execute(const Program<Index>& program, Body body) {
  using Bits = std::conditional_t<sizeof(Term<Index>) == sizeof(uint4), uint4, uint2>;
  const auto fetch = [&](int32_t bundle) {
    Record<Index> record;
#pragma unroll
    for (int i = 0; i < record_terms; ++i) {
      const auto* term =
          &program.bundles[lesser(bundle, program.size - 1)].terms[i][gpu::Warp::rank()];
      record.terms[i] = bits_as<Term<Index>>(__ldg(reinterpret_cast<const Bits*>(term)));
    }
    return record;
  };

  if (program.size == 0) return;
  const int32_t warps = gpu::Block::size() / gpu::warp_size;
  int32_t bundle = gpu::Block::rank() / gpu::warp_size;
  // Two are held, since a warp must know its next step before it may go to the barrier.
  Record<Index> record = fetch(bundle);
  Record<Index> next = fetch(bundle + warps);
#pragma unroll 1
  for (int32_t step = 0; step < program.steps; ++step) {
    while (record.word(step_word) == step && bundle < program.size) {
      if (record.has(is_present)) body(record);
      bundle += warps;
      record = next;
      next = fetch(bundle + warps);
    }
    __syncthreads();
  }
}

template <class T, class Index>
class BlockTeam {
 public:
  using Scalar = T;
  using Value = T;

  Cell<T>* const nodes;

  // `cells` is where the pairs are read from, by their cell numbers.
  __device__ BlockTeam(const Solve& job, const BasicPrograms<Pointer, Index>& programs,
                       int64_t system, Cell<T>* nodes, const Cell<T>* cells)
      : nodes(nodes), job_(job), programs_(programs), cells_(cells), system_(system) {}

  // Through the read-only path, which also lets the compiler move these loads past stores.
  __device__ T value(int32_t source) const {
    const T& element = job_.values.at<T>(system_, 0, source);
    if constexpr (is_complex<T>) {
      return {__ldg(&element.re), __ldg(&element.im)};
    } else {
      return __ldg(&element);
    }
  }

  template <class>
  __device__ T read(const Batched& array, int64_t side, int64_t i) const {
    return array.at<T>(system_, side, i);
  }

  template <class Element, class Number>
  __device__ void write(const Batched& array, int64_t side, int64_t i, Number value,
                        bool where) const {
    if (where) array.at<Element>(system_, side, i) = static_cast<Element>(value);
  }

  __device__ bool is_active() const {
    return job_.active.data == nullptr || job_.active.at<std::uint8_t>(system_) != 0;
  }

  template <class Body>
  __device__ static void each(int32_t count, Body body) {
    for (int32_t i = gpu::Block::rank(); i < count; i += gpu::Block::size()) body(i);
    __syncthreads();
  }

  template <class Fetch, class Use>
  __device__ static void each(int32_t count, Fetch fetch, Use use) {
    walk(gpu::Block::rank(), count, fetch, use, gpu::Block::size());
    __syncthreads();
  }

  // Past the end, a fetch is repeated and not skipped: a branch would keep them from overlapping.
  template <class Fetch, class Use>
  __device__ static void walk(int32_t begin, int32_t end, Fetch fetch, Use use, int32_t step = 1) {
#pragma unroll 1
    for (int32_t first = begin; first < end; first += in_flight * step) {
      decltype(fetch(first)) fetched[in_flight];
#pragma unroll
      for (int k = 0; k < in_flight; ++k)
        fetched[k] = fetch(first + k * step < end ? first + k * step : first);
#pragma unroll
      for (int k = 0; k < in_flight; ++k) {
        if (first + k * step < end) use(first + k * step, fetched[k]);
      }
    }
  }

  __device__ static bool any(bool condition) { return condition; }

  __device__ static Sizes<RealOf<T>> max(Sizes<RealOf<T>> sizes) {
    const auto over_warp = [](Sizes<RealOf<T>> each) {
      return Sizes<RealOf<T>>{
          gpu::warp_max_nonnegative(each.input), gpu::warp_max_nonnegative(each.x),
          gpu::warp_max_nonnegative(each.rhs), gpu::warp_max_nonnegative(each.residual)};
    };
    sizes = over_warp(sizes);
    const int warps = gpu::Block::size() / gpu::warp_size;
    if (warps == 1) return sizes;
    // The barrier that ends each() has come between this and any earlier use.
    __shared__ Sizes<RealOf<T>> of_warp[gpu::warp_size];
    if (gpu::Warp::rank() == 0) of_warp[gpu::Block::rank() / gpu::warp_size] = sizes;
    __syncthreads();
    return over_warp(of_warp[lesser(gpu::Warp::rank(), warps - 1)]);
  }

  // For a node both pairs of a term are the same one, so the lower formula gives its pivot; and the
  // upper one, with the other node's vector for a factor, is its forward substitution.
  __device__ void factor() const {
    execute(programs_.factor, [&](const Record<Index>& record) {
      const int32_t target = record.word(target_word);
      const bool is_node = target < job_.plan.structure.n;
      Cell<T> sum = nodes[target];
      const auto fetch = [&](auto term) {
        return Operands{nodes[term.in_row], nodes[term.in_column], nodes[term.node]};
      };
      const auto subtract = [&](const Operands& operands) {
        const auto& [a, b, node] = operands;
        sum.lower -= a.lower * node.lower * b.upper;
        const T left = is_node && job_.transposed() ? b.upper : b.lower;
        sum.upper -= left * node.lower * (is_node ? node.upper : a.upper);
      };
      for_each_term(record, fetch, subtract);
      if (record.has(is_merged))
        merge(target, record.word(column_word), [&](Term<int32_t> term) { subtract(fetch(term)); });
      if (record.has(is_last)) sum.lower = reciprocal(sum.lower);
      nodes[target] = sum;
    });
  }

  __device__ void forward() const {
    execute(programs_.forward, [&](const Record<Index>& record) {
      T sum = nodes[record.word(target_word)].upper;
      for_each_term(
          record,
          [&](Term<Index> term) {
            const Cell<T> node = nodes[term.node];
            return half(term.in_row, job_.transposed()) * node.lower * node.upper;
          },
          [&](T product) { sum -= product; });
      nodes[record.word(target_word)].upper = sum;
    });
  }

  __device__ void backward() const {
    execute(programs_.backward, [&](const Record<Index>& record) {
      Cell<T> node = nodes[record.word(target_word)];
      for_each_term(
          record,
          [&](Term<Index> term) {
            return half(term.in_row, !job_.transposed()) * nodes[term.node].upper;
          },
          [&](T product) { node.upper -= product; });
      nodes[record.word(target_word)].upper =
          record.has(is_last) ? node.upper * node.lower : node.upper;
    });
  }

 private:
  static constexpr bool on_chip = sizeof(Index) == 2;
  // More loads in flight hide more latency, but take registers.
  static constexpr int in_flight = sizeof(T) < 16 ? 4 : 2;
  static constexpr int terms_in_flight = on_chip ? in_flight / 2 : in_flight;

  struct Operands {
    Cell<T> in_row;
    Cell<T> in_column;
    Cell<T> node;
  };

  __device__ T half(int32_t cell, bool upper) const {
    return reinterpret_cast<const T*>(cells_ + cell)[upper ? 1 : 0];
  }

  // Padding fetches its group's first term again, so that the group's loads go out with no branch.
  template <class Fetch, class Use>
  __device__ static void for_each_term(const Record<Index>& record, Fetch fetch, Use use) {
#pragma unroll
    for (int first = 0; first < record_terms; first += terms_in_flight) {
      if (record.terms[first].in_row == 0) break;
      decltype(fetch(record.terms[0])) fetched[terms_in_flight];
#pragma unroll
      for (int k = 0; k < terms_in_flight; ++k) {
        fetched[k] = fetch(record.terms[first + k].in_row != 0 ? record.terms[first + k]
                                                               : record.terms[first]);
      }
#pragma unroll
      for (int k = 0; k < terms_in_flight; ++k) {
        if (k == 0 || record.terms[first + k].in_row != 0) use(fetched[k]);
      }
    }
  }

  // The terms of the pair at (i, j) are the columns that rows i and j have in common.
  template <class Subtract>
  __device__ void merge(int32_t target, int32_t j, Subtract subtract) const {
    const Structure& structure = job_.plan.structure;
    const Link* in_row =
        structure.links + structure.row_start[structure.row_of_pair[target - structure.n]];
#pragma unroll 1
    for (int32_t at = structure.row_start[j]; at < structure.row_start[j + 1]; ++at) {
      const Link in_column = structure.links[at];
      while (in_row->column < in_column.column)
        ++in_row;  // Stops at the pair itself, if not before.
      if (in_row->column == in_column.column) {
        subtract({structure.n + in_row->pair, structure.n + in_column.pair, in_column.column, 0});
      }
    }
  }

  const Solve& job_;
  const BasicPrograms<Pointer, Index>& programs_;
  const Cell<T>* const cells_;
  const int64_t system_;
};

template <class T>
__device__ void copy_cells(Cell<T>* to, const Cell<T>* from, int32_t count) {
  BlockTeam<T, int32_t>::each(
      count, [&](int32_t i) { return from[i]; }, [&](int32_t i, Cell<T> cell) { to[i] = cell; });
}

template <class T>
__device__ Cell<T>* kept_cells(const Solve& job, int64_t system) {
  return static_cast<Cell<T>*>(job.kept) +
         (job.kept_systems == 1 ? 0 : system * job.plan.structure.cells());
}

// A block of 1,024 has 64 registers a thread, which is enough only for terms from shared memory.
constexpr int most_threads_on_chip = 1024;
constexpr int most_threads_off_chip = 512;

template <class T>
__global__ void __launch_bounds__(most_threads_on_chip)
    solve_on_chip(const __grid_constant__ Solve job) {
  using Team = BlockTeam<T, std::uint16_t>;
  Cell<T>* const cells = gpu::dynamic_shared<Cell<T>>();
  const int32_t count = job.plan.structure.cells();
  const Team team(job, job.plan.narrow, blockIdx.x, cells, cells);
  if (job.task == Solve::Task::solve && team.is_active())
    copy_cells(cells, kept_cells<T>(job, blockIdx.x), count);
  CheckedSolve<Team>(team, job).run();
  if (job.task == Solve::Task::factor) copy_cells(kept_cells<T>(job, blockIdx.x), cells, count);
}

// Kept factors are made in place, and a solve with them needs only its own copy of the nodes.
HOTLOOP_INLINE int64_t scratch_cells(const Solve& job) {
  if (job.task == Solve::Task::factor) return 0;
  return job.task == Solve::Task::solve ? job.plan.structure.n : job.plan.structure.cells();
}

template <class T>
__global__ void __launch_bounds__(most_threads_off_chip, 1)
    solve_off_chip(const __grid_constant__ Solve job, Cell<T>* scratch) {
  using Team = BlockTeam<T, int32_t>;
  Cell<T>* const mine = scratch + blockIdx.x * scratch_cells(job);
  for (int64_t system = blockIdx.x; system < job.systems; system += gridDim.x) {
    Cell<T>* const cells =
        job.task == Solve::Task::factor_and_solve ? mine : kept_cells<T>(job, system);
    const Team team(job, job.plan.wide, system, job.task == Solve::Task::solve ? mine : cells,
                    cells);
    if (job.task == Solve::Task::solve && team.is_active())
      copy_cells(mine, cells, job.plan.structure.n);
    CheckedSolve<Team>(team, job).run();
  }
}

// Enough warps to fill a multiprocessor, given how many systems it will hold; but no more than the
// program's steps can use. Results do not depend on it.
int threads_on_chip(const Cuda& gpu, const Solve& job, std::size_t bytes) {
  constexpr int64_t full = most_threads_on_chip / gpu::warp_size;
  const int64_t resident = lesser<int64_t>(gpu.shared_bytes / (bytes + 2048),
                                           ceil_div(job.systems, gpu.multiprocessors));
  const int64_t useful = ceil_div(job.plan.structure.cells(), 2 * gpu::warp_size);
  return gpu::warp_size * static_cast<int>(greater<int64_t>(
                              lesser(full / greater<int64_t>(resident, 1), useful), 1));
}

template <class T>
void solve_batch(const Cuda& gpu, const Solve& job, Arena& arena) {
  const int32_t cells = job.plan.structure.cells();
  const std::size_t bytes = cells * sizeof(Cell<T>);
  if (is_narrow(cells) && bytes + gpu::warp_size * sizeof(Sizes<double>) <= gpu.shared_bytes) {
    if (!arena.sizing())
      gpu::launch(gpu, solve_on_chip<T>, {job.systems, threads_on_chip(gpu, job, bytes), bytes},
                  job);
    return;
  }
  constexpr int threads = most_threads_off_chip;
  const int64_t affordable =
      ceil_div(most_workspace_bytes, greater<int64_t>(scratch_cells(job) * sizeof(Cell<T>), 1));
  const int64_t blocks = lesser(lesser(job.systems, affordable),
                                gpu::resident_blocks(gpu, solve_off_chip<T>, threads, 0));
  auto* const scratch = arena.take<Cell<T>>(blocks * scratch_cells(job));
  if (!arena.sizing()) gpu::launch(gpu, solve_off_chip<T>, {blocks, threads}, job, scratch);
}

}  // namespace

void run(const Cuda& gpu, const Solve& job, Arena& arena) {
  with_number(job.dtype, [&]<class T>(T) { solve_batch<T>(gpu, job, arena); });
}

void run(const Cuda&, const KeptSize& size, Arena& arena) {
  with_number(size.job.dtype, [&]<class T>(T) {
    arena.take<Cell<T>>(size.job.systems * size.job.plan.structure.cells());
  });
}

}  // namespace hotloop::sparse

// scatter_add on a GPU (scatter_add.hpp has the method). One launch sums each list, and a team (see
// team.cuh) walks down each chunk, with every lane keeping the running sum of its own columns. To
// overlap latencies, a lane loads several source rows before it uses any, together with the table
// rows of the runs that end among them.
//
// The source is read once, and each named table row is read and written once, so bandwidth is the
// bound. A small call is bound by its launches instead. It sorts by counting, as it lists the ids;
// or if it allows any order, it skips the sort and uses atomics.
#include "core/cuda/fault.hpp"
#include "rows/floats.cuh"
#include "rows/scatter_add/scatter_add.hpp"
#include "rows/team.cuh"

namespace hotloop::rows {
namespace {

// Up to here, one kernel of atomics takes less time than the sort's several.
constexpr int64_t most_atomic_ids = 1 << 15;
constexpr int64_t most_atomic_elements = 1 << 22;

// Sorting by counting is quadratic, but up to here it is quicker than a radix sort's passes.
constexpr int64_t most_counted_ids = 1024;

struct Reporters {
  gpu::FaultReporter ids;
  gpu::FaultReporter picks;
};

struct Named {
  int64_t id;
  int64_t pick;

  __device__ Named(const ScatterAdd& job, int64_t i)
      : id(job.lookup.ids[i]), pick(job.picks.count > 0 ? job.picks[i] : i) {}

  __device__ int64_t key(const ScatterAdd& job) const {
    return job.lookup.names_row(id) && !job.is_bad_pick(pick) ? id : job.skipped();
  }
};

__device__ int64_t checked_key(const ScatterAdd& job, int64_t i, const Reporters& faults) {
  const Named named(job, i);
  if (job.lookup.is_bad(named.id)) faults.ids.report(i, named.id, job.lookup.table_rows);
  if (job.is_bad_pick(named.pick)) faults.picks.report(i, named.pick, job.source_rows);
  return named.key(job);
}

__global__ void make_entries(const __grid_constant__ ScatterAdd job, uint64_t* entries, Term* terms,
                             Reporters faults) {
  const int64_t i = gpu::thread_number();
  if (i >= job.lookup.count()) return;
  entries[i] = job.packing.entry(checked_key(job, i, faults), i);
  if (terms != nullptr) terms[i] = job.term(i);
}

// Every block lists all the entries. A warp then places one, by counting those that are less.
__global__ void __launch_bounds__(gpu::largest_block)
    make_sorted_entries(const __grid_constant__ ScatterAdd job, uint64_t* entries, Term* terms,
                        Reporters faults) {
  static_assert(most_counted_ids <= gpu::largest_block);
  __shared__ uint64_t listed[most_counted_ids];
  const auto count = static_cast<int>(job.lookup.count());
  if (const int i = threadIdx.x; i < count)
    listed[i] = job.packing.entry(Named(job, i).key(job), i);
  __syncthreads();

  const int64_t own = gpu::Warp::number();
  if (own >= count) return;
  int less = 0;
  for (int i = gpu::Warp::rank(); i < count; i += gpu::warp_size) less += listed[i] < listed[own];
  less = gpu::Warp::reduce(less, gpu::Sum{});
  if (gpu::Warp::rank() > 0) return;
  entries[less] = job.packing.entry(checked_key(job, own, faults), own);
  if (terms != nullptr) terms[own] = job.term(own);
}

template <class Real>
struct alignas(8) Step {
  const char* row;  // Null if there is nothing to add.
  char* target;     // Where the sum goes, if a run ends here.
  Real weight;
  bool complete;  // The target is a row of the table, and not a slot.
};

template <class Floats>
__global__ void __launch_bounds__(Teams::block_threads)
    sum_chunks(const __grid_constant__ ScatterAdd job, const __grid_constant__ List list,
               Slots slots, Teams teams) {
  using Real = typename Floats::Value;
  constexpr int in_flight = rows_in_flight<Floats>;
  const Member me(teams);
  if (me.mask == 0 || me.number >= list.chunks()) return;
  const int64_t column = me.word * Floats::width;
  const Chunk chunk(job, list, me.number);
  const auto slot = [&](int64_t number) { return slots.sums + number * job.dim * sizeof(Real); };
  if (me.word == 0) chunk.label(job, slots);
  if (chunk.passed_through(job) && column < job.dim)
    reinterpret_cast<Floats*>(slot(chunk.tail_slot()))[me.word] = {};

  const auto plan = [&](int64_t i) -> Step<Real> {
    const uint64_t entry = list.entries[i];
    const int64_t key = job.packing.key_in(entry);
    const bool ends = i + 1 == chunk.end || job.packing.key_in(list.entries[i + 1]) != key;
    if (key == job.skipped()) return {};
    const Term term = list.term(job.packing.position_in(entry));
    const bool complete = ends && !chunk.is_shared(key);
    char* const target = complete ? job.table.even_row(key)
                         : ends   ? slot(chunk.slot_for(key))
                                  : nullptr;
    return {term.row, target, static_cast<Real>(term.weight), complete};
  };

  const int64_t in_term = column * list.format.bytes;
  const int64_t in_table = column * job.table.bytes;
  Floats sum{};
  me.walk<in_flight>(teams, chunk.begin, chunk.end, plan, [&](const Step<Real>* steps, int64_t) {
    if (column >= job.dim) return;
    typename Floats::Bits terms[in_flight];
    typename Floats::Bits before[in_flight];
    Floats::load(list.format.bytes, [&](auto load) {
#pragma unroll
      for (int k = 0; k < in_flight; ++k) {
        if (steps[k].row != nullptr) load(terms[k], steps[k].row + in_term);
      }
    });
    Floats::load(job.table.bytes, [&](auto load) {
#pragma unroll
      for (int k = 0; k < in_flight; ++k) {
        if (steps[k].complete) load(before[k], steps[k].target + in_table);
      }
    });
#pragma unroll
    for (int k = 0; k < in_flight; ++k) {
      const Step<Real>& step = steps[k];
      if (step.row == nullptr) continue;
      sum.add(Floats::from(terms[k], list.format.dtype), step.weight);
      if (step.target == nullptr) continue;
      if (step.complete) {
        Floats after = Floats::from(before[k], job.table.dtype);
        after.add(sum, static_cast<Real>(job.alpha));
        after.store(step.target + in_table, job.table.dtype);
      } else {
        reinterpret_cast<Floats*>(step.target)[me.word] = sum;
      }
      sum = {};
    }
  });
}

// A thread for each element of the source.
template <class Real>
__global__ void add_atomically(const __grid_constant__ ScatterAdd job, Reporters faults) {
  const auto dim = static_cast<uint32_t>(job.dim);
  const uint32_t i = static_cast<uint32_t>(gpu::thread_number()) / dim;
  const uint32_t column = static_cast<uint32_t>(gpu::thread_number()) % dim;
  const int64_t key = i < job.lookup.count() ? checked_key(job, i, faults) : job.skipped();
  if (key == job.skipped()) return;
  const Term term = job.term(i);
  const Real value =
      number_at<Real>(term.row + int64_t{column} * job.source.bytes, job.source.dtype);
  atomicAdd(job.table.spaced().at<Real>(key) + column,
            static_cast<Real>(job.alpha * term.weight) * value);
}

}  // namespace

void run(const Cuda& gpu, const ScatterAdd& job, Arena& arena) {
  const int64_t count = job.lookup.count();
  if (count == 0) return;
  const auto reporters = [&] {
    return Reporters{gpu::fault_reporter(gpu, scatter_add_site),
                     gpu::fault_reporter(gpu, source_ids_site)};
  };
  if (job.may_use_atomics && job.dim > 0 && count <= most_atomic_ids &&
      count * job.dim <= most_atomic_elements) {
    if (arena.sizing()) return;
    return gpu::launch(gpu, job.table.bytes == 8 ? add_atomically<double> : add_atomically<float>,
                       gpu::grid_for(count * job.dim), job, reporters());
  }

  const bool counts = count <= most_counted_ids;
  SortBuffers sorted = counts ? SortBuffers(arena, count) : take_sort_buffers(gpu, arena, count);
  const Partials partials(arena, job);
  Term* const terms = job.lists_terms() ? arena.take<Term>(sorted.count) : nullptr;
  if (arena.sizing()) return;
  if (counts) {
    gpu::launch(gpu, make_sorted_entries, gpu::grid_for(count * gpu::warp_size, gpu::largest_block),
                job, sorted.words, terms, reporters());
  } else {
    gpu::launch(gpu, make_entries, gpu::grid_for(count), job, sorted.words, terms, reporters());
    sort(gpu, sorted, job.packing.key_bits);
  }
  with_floats(job.source, job.table, job.dim, [&]<class Floats>(Floats) {
    const Teams teams(job.dim / Floats::width, rows_in_flight<Floats>);
    partials.sum(job, sorted, terms, [&](const List& list, const Slots& slots) {
      gpu::launch(gpu, sum_chunks<Floats>, teams.grid<Step<typename Floats::Value>>(list.chunks()),
                  job, list, slots, teams);
    });
  });
}

}  // namespace hotloop::rows

// Embedding bags on a GPU: each output row is the sum, mean or maximum of some rows of the table.
//
// A team (see team.cuh) walks down one bag with several rows in flight, and each lane pools its own
// columns in registers. If bags are long on average, each is cut into 2, 4 or more stretches, with
// a team for each. Those teams share a block, and combine their results pairwise in shared memory,
// earlier before later, so that a tie for the maximum still goes to the first row.
//
// A row is read once for each id that names it, and bandwidth is the bound.
#include "core/cuda/fault.hpp"
#include "rows/bag/bag.hpp"
#include "rows/floats.cuh"
#include "rows/team.cuh"

namespace hotloop::rows {
namespace {

// Shorter stretches give more parallel work, but more of the time goes to combining their results.
constexpr int64_t least_stretch = 32;

struct Launch {
  Bag job;
  Teams teams;
  int shift;  // A bag has 2^shift stretches, whose teams are neighbours in one block.
  gpu::FaultReporter bad_ids;
  gpu::FaultReporter bad_offsets;
};

template <class Real>
struct alignas(16) Step {
  const char* row;  // Null if there is none.
  Real weight;
};

template <class Floats>
struct Total {
  Floats values;
  int64_t count;
  bool bad;

  __device__ void take(const Floats& row, typename Floats::Value weight, int64_t) {
    values.add(row, weight);
  }

  // A long bag's sum is moved here every rows_per_sum ids. It waits in shared memory, since few
  // bags need it and registers are scarce.
  __device__ static Floats& aside() {
    __shared__ Floats sums[Teams::block_threads];
    return sums[threadIdx.x];
  }

  __device__ static void begin() { aside() = {}; }
  __device__ void end() { values.add(aside(), 1); }

  __device__ void set_aside() {
    aside().add(values, 1);
    values = {};
  }

  __device__ void append(const Total& later) { values.add(later.values, 1); }

  __device__ void finish(const Bag& job, int64_t, int64_t) {
    if (job.mode != Mode::mean || count == 0) return;
#pragma unroll
    for (auto& value : values.values) value /= static_cast<typename Floats::Value>(count);
  }
};

template <class Floats>
struct Greatest {
  Floats values;
  int64_t count;
  bool bad;
  int64_t winners[Floats::width];  // Positions among the ids.

  template <class Winner>
  __device__ void compare(const Floats& row, Winner winner) {
#pragma unroll
    for (int i = 0; i < Floats::width; ++i) {
      if (count > 0 && !beats(row.values[i], values.values[i])) continue;
      values.values[i] = row.values[i];
      winners[i] = winner(i);
    }
  }

  __device__ void take(const Floats& row, typename Floats::Value, int64_t position) {
    compare(row, [&](int) { return position; });
  }

  __device__ static void begin() {}
  __device__ static void end() {}
  __device__ static void set_aside() {}

  __device__ void append(const Greatest& later) {
    if (later.count > 0) compare(later.values, [&](int i) { return later.winners[i]; });
  }

  __device__ void finish(const Bag& job, int64_t bag, int64_t column) {
    if (job.winners.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < Floats::width; ++i)
      job.winners.at<int64_t>(bag)[column + i] =
          count > 0 && !bad ? job.lookup.ids.listed(winners[i]) : -1;
  }
};

template <class Floats, class Pool>
__device__ void pool_stretch(const Launch& launch, const Member& me, int64_t begin, int64_t end,
                             Pool& pool) {
  using Real = typename Floats::Value;
  constexpr int in_flight = rows_in_flight<Floats>;
  const Bag& job = launch.job;
  const auto plan = [&](int64_t i) -> Step<Real> {
    const int64_t id = job.lookup.ids.listed(i);
    if (job.lookup.names_row(id)) return {job.table.even_row(id), job.weight<Real>(i)};
    if (job.lookup.is_bad(id)) {
      launch.bad_ids.report(i, id, job.lookup.table_rows);
      pool.bad = true;
    }
    return {};
  };
  const int64_t column = me.word * Floats::width;
  const int64_t in_row = column * job.table.bytes;
  pool.begin();
  me.walk<in_flight>(launch.teams, begin, end, plan, [&](const Step<Real>* steps, int64_t first) {
    if (column >= job.dim) return;
    typename Floats::Bits rows[in_flight];
    Floats::load(job.table.bytes, [&](auto load) {
#pragma unroll
      for (int k = 0; k < in_flight; ++k) {
        if (steps[k].row != nullptr) load(rows[k], steps[k].row + in_row);
      }
    });
#pragma unroll
    for (int k = 0; k < in_flight; ++k) {
      if (steps[k].row == nullptr) continue;
      pool.take(Floats::from(rows[k], job.table.dtype), steps[k].weight, first + k);
      ++pool.count;
    }
    if (static_cast<uint32_t>(first - begin) % rows_per_sum == rows_per_sum - in_flight)
      pool.set_aside();
  });
  pool.end();
  pool.bad = __any_sync(me.mask, pool.bad) != 0;
}

template <class Floats, class Pool>
__global__ void __launch_bounds__(Teams::block_threads, 4)
    pool_bags(const __grid_constant__ Launch launch) {
  const Bag& job = launch.job;
  const Member me(launch.teams);
  const uint32_t stretches = 1U << launch.shift;
  const uint32_t stretch = me.team & (stretches - 1);
  const int64_t bag = me.number >> launch.shift;
  Pool pool{};
  // With no bags there is still an offset to check.
  if (me.mask != 0 && bag < max_of<int64_t>(job.bags(), 1)) {
    const int64_t begin = job.offsets[bag];
    const int64_t end = job.offsets[min_of(bag + 1, job.bags())];
    const bool bad_begin = job.is_bad_offset(bag, begin, 0);
    pool.bad = bad_begin || job.is_bad_offset(bag + 1, end, begin);
    if (pool.bad) {
      launch.bad_offsets.report(bad_begin ? bag : bag + 1, bad_begin ? begin : end, 0);
    } else {
      const int64_t length = (end - begin + stretches - 1) >> launch.shift;
      const int64_t first = begin + stretch * length;
      pool_stretch<Floats>(launch, me, first, min_of(first + length, end), pool);
    }
  }

  Pool* const mine = gpu::dynamic_shared<Pool>() + (me.team * launch.teams.lanes + me.lane);
  if (stretches > 1) __syncthreads();  // The steps were kept there.
  for (uint32_t distance = 1; distance < stretches; distance *= 2) {
    const uint32_t place = stretch & (2 * distance - 1);
    if (me.mask != 0 && place == distance) *mine = pool;
    __syncthreads();
    if (me.mask == 0 || place != 0) continue;
    const Pool& later = mine[distance * launch.teams.lanes];
    pool.append(later);
    pool.count += later.count;
    pool.bad |= later.bad;
  }
  const int64_t column = me.word * Floats::width;
  if (me.mask == 0 || stretch > 0 || bag >= job.bags() || column >= job.dim) return;
  pool.finish(job, bag, column);
  if (pool.bad) memset(&pool.values, 0xFF, sizeof pool.values);  // NaN.
  pool.values.store(job.out.even_row(bag, column), job.out.dtype);
}

template <class Floats, class Pool>
void launch(const Cuda& gpu, const Bag& job) {
  const int64_t bags = max_of<int64_t>(job.bags(), 1);
  const Teams teams(job.dim / Floats::width, rows_in_flight<Floats>);
  int shift = 0;
  while (teams.per_block() % (2U << shift) == 0 &&
         least_stretch << (shift + 1) <= job.lookup.count() / bags)
    ++shift;
  gpu::Grid grid = teams.grid<Step<typename Floats::Value>>(bags << shift);
  if (shift > 0) grid.shared_bytes = max_of(grid.shared_bytes, grid.threads * sizeof(Pool));
  gpu::launch(gpu, pool_bags<Floats, Pool>, grid,
              Launch{job, teams, shift, gpu::fault_reporter(gpu, bag_site),
                     gpu::fault_reporter(gpu, job.site_of_offsets())});
}

}  // namespace

void run(const Cuda& gpu, const Bag& job, Arena& arena) {
  if (arena.sizing()) return;
  with_floats(job.table, job.out, job.dim, [&]<class Floats>(Floats) {
    job.mode == Mode::max ? launch<Floats, Greatest<Floats>>(gpu, job)
                          : launch<Floats, Total<Floats>>(gpu, job);
  });
}

}  // namespace hotloop::rows

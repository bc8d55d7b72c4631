// route on a GPU (route.hpp has the method). After the sort, a block takes one stretch, a thread to
// an entry, first in count_runs and then in place_runs. There are no more stretches than a block
// has threads, so each block adds up the counts itself, and no kernel is needed between the two.
//
// Apart from the sort, the entries are read twice and 24 bytes are written for each id. The writes
// to `slots` go back to the ids' original order, so they are scattered, and are the bound.
#include "core/cuda/fault.hpp"
#include "core/cuda/team.cuh"
#include "rows/route/route.hpp"

namespace hotloop::rows {
namespace {

constexpr int threads = Routing::most_stretches;

__global__ void make_entries(const __grid_constant__ Routing job, uint64_t* entries,
                             gpu::FaultReporter faults) {
  const int64_t i = gpu::thread_number();
  if (i >= job.count()) return;
  const int64_t id = job.lookup.ids[i];
  if (job.lookup.is_bad(id)) faults.report(i, id, job.lookup.table_rows);
  entries[i] = job.entry(i, id);
}

// Calls `body(i)` on each of the block's entries, and on a few past the last so that all its
// threads stay together.
template <class Body>
__device__ void walk_stretch(const Routing& job, Body body) {
  const int64_t begin = blockIdx.x * job.stretch_length();
  const int64_t end = min_of(begin + job.stretch_length(), job.count());
  for (int64_t first = begin; first < end; first += threads) body(first + threadIdx.x);
}

__global__ void __launch_bounds__(threads)
    count_runs(const __grid_constant__ Routing job, const uint64_t* sorted, int64_t* runs) {
  int64_t ended = 0;
  walk_stretch(job,
               [&](int64_t i) { ended += i < job.count() && job.ends_run(sorted, i) ? 1 : 0; });
  ended = gpu::Block::reduce(ended, gpu::Sum{});
  if (threadIdx.x == 0) runs[blockIdx.x] = ended;
}

__global__ void __launch_bounds__(threads)
    place_runs(const __grid_constant__ Routing job, const uint64_t* sorted, const int64_t* runs) {
  const int64_t mine = threadIdx.x < gridDim.x ? runs[threadIdx.x] : 0;
  const int64_t distinct = gpu::Block::reduce(mine, gpu::Sum{});
  int64_t slot = gpu::Block::reduce(threadIdx.x < blockIdx.x ? mine : 0, gpu::Sum{});
  walk_stretch(job, [&](int64_t i) {
    const auto ended = gpu::Block::running_sum(i < job.count() && job.ends_run(sorted, i) ? 1 : 0);
    if (i < job.count()) job.place(sorted, i, slot + ended.before, distinct);
    slot += ended.all;
  });
}

__global__ void __launch_bounds__(threads)
    count_shards(const __grid_constant__ Routing job, const uint64_t* sorted,
                 gpu::FaultReporter faults) {
  int64_t bad = 0;
  for (int64_t shard = threadIdx.x; shard < job.starts.count; shard += threads) {
    *job.counts.at<int64_t>(shard) = job.routed_to(sorted, shard);
    if (!job.is_bad_start(shard)) continue;
    faults.report(shard, job.starts[shard], 0);
    ++bad;
  }
  bad = gpu::Block::reduce(bad, gpu::Sum{});
  if (threadIdx.x != 0) return;
  *job.counts.at<int64_t>(job.starts.count) =
      bad + job.count() - job.entries_below(sorted, job.lookup.table_rows + 1);
}

}  // namespace

void run(const Cuda& gpu, const Routing& job, Arena& arena) {
  SortBuffers sorted = take_sort_buffers(gpu, arena, job.count());
  auto* const runs = arena.take<int64_t>(job.stretches());
  if (arena.sizing()) return;
  gpu::launch(gpu, make_entries, gpu::grid_for(job.count()), job, sorted.words,
              gpu::fault_reporter(gpu, route_site));
  sort(gpu, sorted, job.packing.key_bits);
  gpu::launch(gpu, count_runs, {job.stretches(), threads}, job, sorted.words, runs);
  gpu::launch(gpu, place_runs, {job.stretches(), threads}, job, sorted.words, runs);
  gpu::launch(gpu, count_shards, {1, threads}, job, sorted.words,
              gpu::fault_reporter(gpu, starts_site));
}

}  // namespace hotloop::rows

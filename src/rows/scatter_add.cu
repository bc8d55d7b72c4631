// A thread owns one column of words in one chunk, and walks down it: neighbouring threads read
// neighbouring words, and none needs another. Each step asks for several source rows and the table
// rows that they finish before using any. It reads the source once, and reads and writes each named
// table row once; bandwidth is the bound.
#include "core/cuda/fault.hpp"
#include "core/cuda/launch.cuh"
#include "rows/scatter_add.hpp"

namespace hotloop::rows {
namespace {

// More entries in flight hide more latency, but their registers cost resident warps.
constexpr int entries_in_flight = 4;

template <int Width>
struct alignas(Width * sizeof(float)) Word {
  float values[Width];

  __device__ void add(const Word& other, float factor = 1) {
#pragma unroll
    for (int i = 0; i < Width; ++i) values[i] += factor * other.values[i];
  }
};

__global__ void make_keys(const __grid_constant__ ScatterAdd job, uint64_t* keys,
                          int64_t* positions, gpu::FaultReporter faults) {
  const int64_t i = gpu::thread_number();
  if (i >= job.ids.count) return;
  const int64_t id = job.ids[i];
  if (id >= job.table_rows) faults.report(i, id, job.table_rows);
  keys[i] = job.key_of(id);
  positions[i] = i;
}

template <int Width>
__global__ void sum_chunks(const __grid_constant__ ScatterAdd job, List list, List next) {
  using Floats = Word<Width>;
  const int64_t row_words = job.dim / Width;
  const int64_t number = gpu::thread_number() / row_words;
  const int64_t column = gpu::thread_number() - number * row_words;
  if (number >= list.chunks()) return;

  const Chunk chunk(job, list, number);
  auto* const slots = reinterpret_cast<Floats*>(next.sums) + column;
  if (column == 0) {
    next.keys[chunk.head_slot()] = chunk.head;
    next.keys[chunk.tail_slot()] = chunk.tail;
  }
  if (chunk.passed_through(job)) slots[chunk.tail_slot() * row_words] = {};

  const auto target = [&](uint64_t key) {
    return job.table.at<Floats>(static_cast<int64_t>(key)) + column;
  };
  Floats sum{};
  for (int64_t first = chunk.begin; first < chunk.end; first += entries_in_flight) {
    uint64_t keys[entries_in_flight + 1];
    Floats rows[entries_in_flight];
    Floats old[entries_in_flight];
#pragma unroll
    for (int k = 0; k <= entries_in_flight; ++k) {
      keys[k] = first + k < chunk.end ? list.keys[first + k] : job.skipped();
    }
#pragma unroll
    for (int k = 0; k < entries_in_flight; ++k) {
      if (keys[k] == job.skipped()) continue;
      rows[k] = reinterpret_cast<const Floats*>(list.row(job, first + k))[column];
      if (keys[k + 1] != keys[k] && chunk.slot_for(keys[k]) < 0) old[k] = *target(keys[k]);
    }
#pragma unroll
    for (int k = 0; k < entries_in_flight; ++k) {
      if (keys[k] == job.skipped()) continue;
      sum.add(rows[k]);
      if (keys[k + 1] == keys[k]) continue;
      if (const int64_t slot = chunk.slot_for(keys[k]); slot >= 0) {
        slots[slot * row_words] = sum;
      } else {
        old[k].add(sum, job.alpha);
        *target(keys[k]) = old[k];
      }
      sum = {};
    }
  }
}

}  // namespace

void run(const Cuda& gpu, const ScatterAdd& job, Arena& arena) {
  if (job.ids.count == 0) return;
  SortBuffers sorted = take_sort_buffers(gpu, arena, job.ids.count, job.skipped());
  const Partials partials(arena, job);
  if (arena.sizing()) return;

  gpu::launch(gpu, make_keys, gpu::grid_for(job.ids.count), job, sorted.keys, sorted.positions,
              gpu::fault_reporter(gpu, scatter_add_site));
  sort(gpu, sorted);
  const uint64_t bits =
      job.table.address_bits() | job.source.address_bits() | job.dim * sizeof(float);
  const bool wide = bits % sizeof(Word<4>) == 0;
  partials.sum(sorted, [&](const List& list, const List& next) {
    gpu::launch(gpu, wide ? sum_chunks<4> : sum_chunks<1>,
                gpu::grid_for(list.chunks() * job.dim / (wide ? 4 : 1), 128), job, list, next);
  });
}

}  // namespace hotloop::rows

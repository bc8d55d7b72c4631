// Each thread takes whole chunks of the sorted list, so it has its table rows to itself. A run is
// summed in a row of scratch, and its last entry is added on the way to the destination. Source and
// table rows are asked for ahead. Bound by memory latency and bandwidth.
#include "rows/scatter_add.hpp"

#include "core/parallel.hpp"
#include "core/simd/row.hpp"

namespace hotloop::rows {
namespace {

void sum_chunk(const ScatterAdd& job, const List& list, const List& next, int64_t number,
               float* scratch) {
  const Chunk chunk(job, list, number);
  const int64_t row_bytes = job.dim * int64_t{sizeof(float)};
  const int64_t ahead = simd::rows_ahead(2 * row_bytes);
  next.keys[chunk.head_slot()] = chunk.head;
  next.keys[chunk.tail_slot()] = chunk.tail;
  if (chunk.passed_through(job)) {
    __builtin_memset(next.sums + chunk.tail_slot() * job.dim, 0, row_bytes);
  }

  for (int64_t entry = chunk.begin; entry < chunk.end; ++entry) {
    if (const int64_t soon = entry + ahead; soon < list.count && list.keys[soon] != job.skipped()) {
      simd::prefetch(list.row(job, soon), row_bytes);
      simd::prefetch(job.table.at<float>(static_cast<int64_t>(list.keys[soon])), row_bytes);
    }
    const uint64_t key = list.keys[entry];
    if (key == job.skipped()) continue;
    const bool first = entry == chunk.begin || list.keys[entry - 1] != key;
    const bool last = entry + 1 == chunk.end || list.keys[entry + 1] != key;
    const float* row = list.row(job, entry);
    const auto sum = [=](auto at) {
      return first ? at.load(row) : at.load(scratch) + at.load(row);
    };

    const int64_t slot = chunk.slot_for(key);
    if (last && slot < 0) {
      float* target = job.table.at<float>(static_cast<int64_t>(key));
      simd::for_each_vector<float>(job.dim, [=, alpha = job.alpha](auto at) {
        at.store(target, at.load(target) + alpha * sum(at));
      });
    } else {
      float* target = last ? next.sums + slot * job.dim : scratch;
      simd::for_each_vector<float>(job.dim, [=](auto at) { at.store(target, sum(at)); });
    }
  }
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const ScatterAdd& job, Arena& arena) {
  const int64_t grain = grain_for(chunk_length * job.dim * int64_t{sizeof(float)});
  const int workers = workers_for(cpu.threads, ceil_div(job.ids.count, chunk_length), grain);
  const int64_t scratch_stride = round_up(job.dim, simd::cache_line / sizeof(float));
  SortBuffers sorted = take_sort_buffers(cpu.threads, arena, job.ids.count, job.skipped());
  const Partials partials(arena, job);
  auto* const scratch = arena.take<float>(workers * scratch_stride);
  if (arena.sizing()) return;

  check_indices(cpu.threads, scatter_add_site, job.ids, job.table_rows,
                [&](int64_t id) { return id >= job.table_rows; });
  if (job.dim == 0) return;
  parallel_for(cpu.threads, job.ids.count, grain_for(sizeof(int64_t)), [&](Piece piece) {
    for (int64_t i = piece.begin; i < piece.end; ++i) {
      sorted.keys[i] = job.key_of(job.ids[i]);
      sorted.positions[i] = i;
    }
  });
  sort(cpu.threads, sorted);
  partials.sum(sorted, [&](const List& list, const List& next) {
    parallel_for(cpu.threads, list.chunks(), grain, [&](Piece piece) {
      for (int64_t number = piece.begin; number < piece.end; ++number) {
        sum_chunk(job, list, next, number, scratch + piece.worker * scratch_stride);
      }
    });
  });
}

}  // namespace hotloop::rows

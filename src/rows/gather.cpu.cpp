// Each thread copies a run of output rows, asking for the table rows some way ahead. A large output
// is written past the cache, which saves reading it first. Bound by memory latency and bandwidth.
#include "rows/gather.hpp"

#include "core/parallel.hpp"
#include "core/simd/row.hpp"

namespace hotloop::rows {
namespace {

// An output smaller than this is likely to be read while it is still in the cache.
constexpr int64_t least_streamed_bytes = int64_t{16} << 20;

void copy_rows(const Gather& job, Piece piece, bool streaming) {
  const int64_t ahead = simd::rows_ahead(job.row_bytes);
  for (int64_t i = piece.begin; i < piece.end; ++i) {
    if (i + ahead < job.ids.count && job.ids[i + ahead] >= 0) {
      simd::prefetch(job.table.at<char>(job.ids[i + ahead]), job.row_bytes);
    }
    const int64_t id = job.ids[i];
    char* out = job.out.at<char>(i);
    if (id < 0) {
      if (!job.keep_padding) __builtin_memset(out, 0, job.row_bytes);
    } else if (streaming) {
      simd::stream_copy(out, job.table.at<char>(id), job.row_bytes);
    } else {
      __builtin_memcpy(out, job.table.at<char>(id), job.row_bytes);
    }
  }
  if (streaming) simd::finish_streaming();
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Gather& job, Arena& arena) {
  if (arena.sizing()) return;
  check_indices(cpu.threads, gather_site, job.ids, job.table_rows,
                [&](int64_t id) { return id >= job.table_rows; });
  if (job.row_bytes == 0) return;
  const bool streaming = job.ids.count * job.row_bytes >= least_streamed_bytes &&
                         (job.out.address_bits() | job.row_bytes) % simd::stream_alignment == 0;
  parallel_for(cpu.threads, job.ids.count, grain_for(job.row_bytes),
               [&](Piece piece) { copy_rows(job, piece, streaming); });
}

}  // namespace hotloop::rows

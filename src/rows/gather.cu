// The output is treated as one flat run of words, the widest that the alignment allows, so warps
// are full at any dim. A thread reads its ids, then its words, then writes: several loads in flight
// and two round trips to memory. It moves each row once each way, and is bound by bandwidth.
#include "core/cuda/fault.hpp"
#include "core/cuda/launch.cuh"
#include "rows/gather.hpp"

namespace hotloop::rows {
namespace {

constexpr int block_threads = 256;
// More loads in flight hide more latency, but their registers cost resident warps.
constexpr int words_per_thread = 4;
constexpr int tile_words = block_threads * words_per_thread;

// How far, in rows and words, a thread's next word is from its last: spares a division for each.
struct Walk {
  int64_t row_words;
  int64_t rows;
  int64_t words;
};

template <class Word>
__device__ Word filled_with(int byte) {
  Word word;
  memset(&word, byte, sizeof word);
  return word;
}

template <class Word>
__global__ void __launch_bounds__(block_threads)
    gather_words(const __grid_constant__ Gather job, Walk walk, gpu::FaultReporter faults) {
  int64_t rows[words_per_thread];
  int64_t columns[words_per_thread];
  int64_t ids[words_per_thread];
  Word words[words_per_thread];

  const int64_t first = int64_t{blockIdx.x} * tile_words + threadIdx.x;
  int64_t row = first / walk.row_words;
  int64_t column = first - row * walk.row_words;
#pragma unroll
  for (int k = 0; k < words_per_thread; ++k) {
    rows[k] = row;
    columns[k] = column;
    ids[k] = row < job.ids.count ? job.ids[row] : -1;
    const bool wraps = column + walk.words >= walk.row_words;
    row += walk.rows + (wraps ? 1 : 0);
    column += walk.words - (wraps ? walk.row_words : 0);
  }

#pragma unroll
  for (int k = 0; k < words_per_thread; ++k) {
    // A bad id's row is all ones, which is a NaN in every floating type.
    words[k] = filled_with<Word>(ids[k] >= 0 && job.floating ? 0xFF : 0);
    if (ids[k] >= 0 && ids[k] < job.table_rows && job.row_bytes > 0) {
      words[k] = job.table.at<Word>(ids[k])[columns[k]];
    }
  }

#pragma unroll
  for (int k = 0; k < words_per_thread; ++k) {
    if (rows[k] >= job.ids.count || (ids[k] < 0 && job.keep_padding)) continue;
    if (ids[k] >= job.table_rows && columns[k] == 0) faults.report(rows[k], ids[k], job.table_rows);
    if (job.row_bytes > 0) job.out.at<Word>(rows[k])[columns[k]] = words[k];
  }
}

template <class Word>
void launch_with(const Cuda& gpu, const Gather& job) {
  // An empty row still gets a thread, to check its id.
  const int64_t row_words = greater<int64_t>(job.row_bytes / sizeof(Word), 1);
  const Walk walk{row_words, block_threads / row_words, block_threads % row_words};
  gpu::launch(gpu, gather_words<Word>,
              {ceil_div(job.ids.count * row_words, tile_words), block_threads}, job, walk,
              gpu::fault_reporter(gpu, gather_site));
}

}  // namespace

void run(const Cuda& gpu, const Gather& job, Arena& arena) {
  if (arena.sizing()) return;
  const uint64_t bits = job.table.address_bits() | job.out.address_bits() | job.row_bytes;
  if (bits % 16 == 0) return launch_with<uint4>(gpu, job);
  if (bits % 8 == 0) return launch_with<uint64_t>(gpu, job);
  if (bits % 4 == 0) return launch_with<uint32_t>(gpu, job);
  if (bits % 2 == 0) return launch_with<std::uint16_t>(gpu, job);
  launch_with<std::uint8_t>(gpu, job);
}

}  // namespace hotloop::rows

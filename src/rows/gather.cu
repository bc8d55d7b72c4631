// A block copies a tile: as many whole rows as fit, or a piece of one long row. First a thread for
// each row turns its id into two addresses. Then the tile is one flat run of words, the widest that
// the alignment allows, so warps are full at any dim; a thread issues all its loads before any
// store. Each row moves once each way, and bandwidth is the bound.
#include "core/cuda/fault.hpp"
#include "core/cuda/launch.cuh"
#include "rows/gather.hpp"

namespace hotloop::rows {
namespace {

constexpr int block_threads = 256;
constexpr int most_tile_rows = 2 * block_threads;

// More loads in flight hide more latency, but their registers cost resident warps.
template <class Word>
constexpr int words_per_thread = lesser<int>(64 / sizeof(Word), 16);

struct Tiling {
  int64_t row_words;
  uint32_t pieces;      // Tiles to a row.
  uint32_t width;       // Words of each row in a tile.
  uint32_t rows;        // Rows in a tile.
  uint32_t reciprocal;  // 2^31 / width, rounded up.

  __device__ uint32_t row_of(uint32_t word) const { return __umulhi(2 * word, reciprocal); }
};

template <class Word>
struct Routes {
  const Word* from[most_tile_rows];  // Null for a row that is filled with `fill` instead.
  Word* to[most_tile_rows];          // Null for a row that is left alone.
  std::uint8_t fill[most_tile_rows];
};

template <class Word>
__global__ void __launch_bounds__(block_threads)
    gather_tiles(const __grid_constant__ Gather job, Tiling tiling, gpu::FaultReporter faults) {
  __shared__ Routes<Word> routes;
  const int64_t first_row = int64_t{blockIdx.x / tiling.pieces} * tiling.rows;
  const int64_t first_column = int64_t{blockIdx.x % tiling.pieces} * tiling.width;
  const auto rows = static_cast<uint32_t>(lesser<int64_t>(tiling.rows, job.ids.count - first_row));

  for (uint32_t row = threadIdx.x; row < rows; row += block_threads) {
    const int64_t id = job.ids[first_row + row];
    const bool bad = id >= job.table_rows;
    if (bad) faults.report(first_row + row, id, job.table_rows);
    routes.from[row] = id < 0 || bad ? nullptr : job.table.at<Word>(id) + first_column;
    routes.to[row] =
        id < 0 && job.keep_padding ? nullptr : job.out.at<Word>(first_row + row) + first_column;
    routes.fill[row] = bad && job.floating ? 0xFF : 0;  // All ones is a NaN in every floating type.
  }
  __syncthreads();

  // Only a tile of one row can be narrower than `width`.
  const uint32_t count =
      rows * static_cast<uint32_t>(lesser<int64_t>(tiling.width, tiling.row_words - first_column));
  Word words[words_per_thread<Word>];
#pragma unroll
  for (int k = 0; k < words_per_thread<Word>; ++k) {
    const uint32_t word = k * block_threads + threadIdx.x;
    const uint32_t row = tiling.row_of(word);
    const Word* from = word < count ? routes.from[row] : nullptr;
    if (from != nullptr) words[k] = __ldg(from + (word - row * tiling.width));
  }
#pragma unroll
  for (int k = 0; k < words_per_thread<Word>; ++k) {
    const uint32_t word = k * block_threads + threadIdx.x;
    const uint32_t row = tiling.row_of(word);
    if (word >= count || routes.to[row] == nullptr) continue;
    if (routes.from[row] == nullptr) memset(&words[k], routes.fill[row], sizeof(Word));
    __stcs(routes.to[row] + (word - row * tiling.width), words[k]);
  }
}

template <class Word>
void launch_with(const Cuda& gpu, const Gather& job) {
  constexpr int64_t tile_words = int64_t{block_threads} * words_per_thread<Word>;
  const int64_t row_words = job.row_bytes / int64_t{sizeof(Word)};
  // An empty row still gets a tile, to check its id.
  const int64_t width = greater<int64_t>(lesser(row_words, tile_words), 1);
  const int64_t pieces = greater<int64_t>(ceil_div(row_words, width), 1);
  const int64_t rows = lesser<int64_t>(tile_words / width, most_tile_rows);
  const Tiling tiling{row_words, static_cast<uint32_t>(pieces), static_cast<uint32_t>(width),
                      static_cast<uint32_t>(rows),
                      static_cast<uint32_t>(ceil_div(int64_t{1} << 31, width))};
  gpu::launch(gpu, gather_tiles<Word>, {ceil_div(job.ids.count, rows) * pieces, block_threads}, job,
              tiling, gpu::fault_reporter(gpu, gather_site));
}

}  // namespace

void run(const Cuda& gpu, const Gather& job, Arena& arena) {
  if (arena.sizing()) return;
  const uint64_t bits = job.table.address_bits() | job.out.address_bits() | job.row_bytes;
  if (bits % 16 == 0) return launch_with<uint4>(gpu, job);
  if (bits % 8 == 0) return launch_with<uint2>(gpu, job);
  if (bits % 4 == 0) return launch_with<uint32_t>(gpu, job);
  if (bits % 2 == 0) return launch_with<std::uint16_t>(gpu, job);
  launch_with<std::uint8_t>(gpu, job);
}

}  // namespace hotloop::rows

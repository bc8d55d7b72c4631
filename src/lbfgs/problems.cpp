#include "lbfgs/problems.hpp"

#include <bit>

#include "core/gpu.hpp"
#include "hotloop/detail/lbfgs/warp_pairs.hpp"

namespace hotloop::lbfgs {
namespace {

// Past this many variables, a block with the compact form beats lanes with the two-loop recursion.
constexpr int64_t most_lane_variables = 32;
// A barrier between blocks takes microseconds, so each block must have at least this many
// variables.
constexpr int64_t fewest_block_variables = 1024;
// Room for a block's static shared memory, and what the driver keeps for it.
constexpr int64_t block_overhead = 4096;

// With 8 lanes for each pair, the dot products take one turn, and a problem ends soonest. But every
// warp repeats the scalar work, and takes registers. So a batch that has problems to spare gets
// only enough threads to keep a multiprocessor busy, with as many blocks as shared memory holds.
int resident_threads(const Cuda& gpu, int64_t count, int history, int tile, int value_bytes) {
  const int64_t bytes = int64_t{compact_values(Method::resident, history, tile)} * value_bytes;
  const int64_t blocks = min_of(static_cast<int64_t>(gpu.shared_bytes) / (bytes + block_overhead),
                                ceil_div(count, gpu.multiprocessors));
  const int64_t share = most_block_threads / max_of<int64_t>(blocks, 1);
  return threads_for(max_of<int64_t>(tile / resident_run, min_of<int64_t>(8 * history, share)));
}

Partition partition_for(const Cuda& gpu, int64_t count, int64_t n, int history, int value_bytes) {
  // At least two blocks to a multiprocessor, so that one computes while the other loads.
  const int64_t values =
      (static_cast<int64_t>(gpu.shared_bytes) / 2 - block_overhead) / value_bytes;
  const auto by_lanes = [n](Method method, int run) {
    return Partition{method, static_cast<int>(std::bit_ceil<uint64_t>(ceil_div(n, run))), run};
  };
  // Longer runs need fewer shuffles, but more registers, and leave a warp's loads less dense.
  const int run = n <= (value_bytes == sizeof(double) ? 8 : 4) ? 4 : 8;
  if (n <= most_lane_variables && detail::warp_values(run, history) <= values)
    return by_lanes(Method::lanes, run);
  if (n <= (history > most_compact_pairs ? reading_run * detail::warp_lanes : most_lane_variables))
    return by_lanes(Method::reading, reading_run);

  Partition partition;
  partition.blocks = blocks_for(gpu, count, n);
  partition.segment = round_up(ceil_div(max_of<int64_t>(n, 1), partition.blocks), 4);
  if (history > most_compact_pairs) {
    // A block mostly waits for one pair after another, so a large batch is quicker in smaller ones.
    partition.threads = threads_for(partition.segment / (count >= 8 * gpu.multiprocessors ? 4 : 1));
    return partition;
  }

  const int64_t room = values - compact_values(Method::streamed, history, 0);
  const bool fits =
      n <= resident_run * most_block_threads && (2 * history + 1) * partition.segment <= room;
  const int64_t tiles = fits ? 1 : ceil_div(partition.segment, room / (history + 2) / 4 * 4);
  partition.method = fits ? Method::resident : Method::streamed;
  partition.tile = static_cast<int>(round_up(ceil_div(partition.segment, tiles), 4));
  partition.threads = fits ? resident_threads(gpu, count, history, partition.tile, value_bytes)
                           : most_block_threads;
  return partition;
}

}  // namespace

int threads_for(int64_t wanted) {
  return static_cast<int>(
      std::bit_ceil<uint64_t>(min_of<int64_t>(max_of<int64_t>(wanted, 64), most_block_threads)));
}

int blocks_for(const Cuda& gpu, int64_t count, int64_t n) {
  if (n < 4 * fewest_block_variables) return 1;
  const int64_t share =
      min_of(2 * gpu.multiprocessors, most_block_threads) / max_of<int64_t>(count, 1);
  return static_cast<int>(min_of(max_of<int64_t>(share, 1), n / fewest_block_variables));
}

Problems::Problems(Arena& arena, const View& x0, int history, int vectors)
    : dtype(x0.dtype), count(x0.shape[0]), n(x0.shape[1]), history(history) {
  const int value_bytes = size_of(dtype);
  if (x0.device.is_cuda())
    partition =
        partition_for(gpu::Scope(x0.device.index).backend(nullptr), count, n, history, value_bytes);
  // A warp of small teams reads the same row of neighbouring problems, so those are stored
  // together, as [row][problem]. Any other team reads one problem's rows, so they are stored as
  // [problem][row].
  const bool by_row = partition.is_by_lanes();
  const int64_t row_count = 2 * history + vectors;
  // Every row starts on 16 bytes.
  int64_t pitch = partition.method == Method::lanes ? partition.threads * partition.run
                                                    : round_up(max_of<int64_t>(n, 1), 4);
  if (!x0.device.is_cuda()) {
    pitch = n <= most_short_variables ? static_cast<int64_t>(std::bit_ceil<uint64_t>(pitch))
                                      : round_up(n, 64 / value_bytes);
  }
  row_stride = by_row ? count * pitch : pitch;
  problem_stride = by_row ? pitch : row_count * pitch;
  scalar_count = partition.is_compact() ? compact_products(history) : history;
  const int64_t groups = partition.blocks > 1 ? count : 0;

  states = arena.take<detail::HistoryState<double>>(count);
  scalars = arena.take<char>(Dims{count, scalar_count, value_bytes}.product());
  rows = arena.take<char>(Dims{count, row_count, pitch, value_bytes}.product());
  partials = arena.take<char>(groups * 2 * partition.blocks * partials_per_block * value_bytes);
  arrivals = arena.take<unsigned long long>(groups);
}

}  // namespace hotloop::lbfgs

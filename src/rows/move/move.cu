// gather and scatter through registers, on any GPU.
//
// A block moves one tile (see tiles.cuh). It puts the rows' addresses in shared memory, and then
// treats the tile as one flat run of words, each as wide as alignment allows, up to 16 bytes.
// Threads take words in turn, regardless of where rows end, so warps are full at any row length:
//
//   row       0  0  0 | 1  1  1 | 2  2  2
//   thread    0  1  2 | 3  4  5 | 6  7  8
//
// A thread issues all its loads before any store, so that their latencies overlap. Each row is read
// once and written once, and bandwidth is the bound.
#include <bit>
#include <optional>

#include "core/config.hpp"
#include "core/cuda/team.cuh"
#include "core/sort.hpp"
#include "rows/floats.cuh"
#include "rows/move/repeats.hpp"
#include "rows/move/tiles.cuh"

namespace hotloop::rows {
namespace {

constexpr int block_threads = 256;
constexpr int most_tile_rows = 2 * block_threads;

// A tile takes about as long half empty as full, but finer pieces of rows overlap more.
constexpr double least_fill = 0.8;

// From here up, bulk copies scatter faster than vectors. They never gather faster.
constexpr int64_t least_bulk_row_bytes = 256;

// Host memory is read at the speed of the bus only while its pages' translations stay cached, so a
// pinned table is visited in the order of its rows. With fewer ids than this, too few share a page.
constexpr int64_t least_ordered_ids = 1 << 15;

// A carrier says how a word is loaded and stored: Copier keeps its bits, Rounder converts between
// floating types, and Caster between integers. Each thread moves `in_flight` words. For a copy, 32
// bytes hide memory's latency, and more would only cost registers.
template <int Bytes>
struct Copier {
  using Bits = Word<Bytes>;
  static constexpr int in_flight = min_of(32 / Bytes, 8);
  static constexpr int resident_blocks = 8;

  __device__ static uint32_t word_bytes(const Format&) { return Bytes; }

  __device__ static void load(const Move&, auto each) {
    each([](Bits& bits, const void* from) { bits = __ldg(static_cast<const Bits*>(from)); });
  }

  __device__ static void store(char* to, Bits bits, const Move&) {
    __builtin_assume(__isGlobal(to));
    *reinterpret_cast<Bits*>(to) = bits;
  }
};

template <class Floats>
struct Rounder {
  using Bits = typename Floats::Bits;
  static constexpr int in_flight = Floats::width == 1 ? 8 : 4;
  static constexpr int resident_blocks = Floats::doubles ? 4 : 6;

  __device__ static uint32_t word_bytes(const Format& format) {
    return Floats::width * format.bytes;
  }

  __device__ static void load(const Move& job, auto each) { Floats::load(job.from.bytes, each); }

  __device__ static void store(char* to, const Bits& bits, const Move& job) {
    Floats::from(bits, job.from.dtype).store(to, job.to.dtype);
  }
};

struct Caster {
  using Bits = uint64_t;
  static constexpr int in_flight = 4;
  static constexpr int resident_blocks = 6;

  __device__ static uint32_t word_bytes(const Format& format) { return format.bytes; }

  template <class Body>
  __device__ static void with_size(int bytes, Body body) {
    if (bytes <= 2) return bytes == 1 ? body(uint8_t{}) : body(uint16_t{});
    return bytes == 4 ? body(uint32_t{}) : body(uint64_t{});
  }

  __device__ static void load(const Move& job, auto each) {
    with_size(job.from.bytes, [&]<class T>(T) {
      each([](Bits& bits, const void* from) { bits = __ldg(static_cast<const T*>(from)); });
    });
  }

  __device__ static void store(char* to, Bits bits, const Move& job) {
    const int spare = is_signed(job.from.dtype) ? 64 - 8 * job.from.bytes : 0;
    const int64_t value = static_cast<int64_t>(bits << spare) >> spare;
    with_size(job.to.bytes, [&]<class T>(T) { *reinterpret_cast<T*>(to) = static_cast<T>(value); });
  }
};

// The addresses of a tile's rows. Each is moved back by the words that precede its row in the tile,
// so that a thread can add a word's number in the tile without working out its column.
struct TileRoutes {
  const char* from[most_tile_rows];
  char* to[most_tile_rows];
  std::uint8_t fill[most_tile_rows];
  uint32_t words;
};

// In a `Plain` tile every row is copied, and no address is null.
template <class Carrier, bool Plain>
__device__ void move_words(const Tiles& tiles, const TileRoutes& routes) {
  const uint32_t count = routes.words;
  const Move& job = tiles.job;
  const auto each_word = [&](auto body) {
#pragma unroll
    for (int k = 0; k < Carrier::in_flight; ++k) {
      const uint32_t word = k * block_threads + threadIdx.x;
      if (word < count) body(k, word, tiles.row_of(word));
    }
  };
  typename Carrier::Bits words[Carrier::in_flight];
  if (!Plain)
    each_word([&](int k, uint32_t, uint32_t row) {
      memset(&words[k], routes.fill[row], sizeof words[k]);
    });
  Carrier::load(job, [&](auto load) {
    each_word([&](int k, uint32_t word, uint32_t row) {
      const char* const from = routes.from[row];
      if (Plain || from != nullptr)
        load(words[k], from + uint64_t{word} * Carrier::word_bytes(job.from));
    });
  });
  each_word([&](int k, uint32_t word, uint32_t row) {
    char* const to = routes.to[row];
    if (Plain || to != nullptr)
      Carrier::store(to + uint64_t{word} * Carrier::word_bytes(job.to), words[k], job);
  });
}

// The limit is on registers, and not on blocks, since some GPUs hold only 1,536 threads.
template <class Carrier>
__global__ void __maxnreg__(65536 / (block_threads * Carrier::resident_blocks) / 8 * 8)
    move_tiles(const __grid_constant__ Tiles tiles) {
  __shared__ TileRoutes routes;
  const Tile tile(tiles);
  if (threadIdx.x == 0) routes.words = tile.rows * tile.width;
  const auto place = [&](uint32_t row, const char* from, char* to, int64_t shift) {
    routes.from[row] =
        from != nullptr ? from + shift * Carrier::word_bytes(tiles.job.from) : nullptr;
    routes.to[row] = to != nullptr ? to + shift * Carrier::word_bytes(tiles.job.to) : nullptr;
  };
  bool plain = true;
#pragma unroll 1
  for (uint32_t row = threadIdx.x; row < tile.rows; row += block_threads) {
    const Route route = tile.route(tiles, row);
    place(row, route.from, route.to, -int64_t{row * tiles.width});
    routes.fill[row] = route.fill;
    plain &= route.from != nullptr;
  }
  // Only a tile of a few rows can start within them. In the loop, this would cost a spilled
  // register.
  if (const uint32_t row = threadIdx.x; tiles.pieces > 1 && row < tile.rows)
    place(row, routes.from[row], routes.to[row], Tile(tiles).first_word);
  if (__syncthreads_and(plain) != 0) return move_words<Carrier, true>(tiles, routes);
  move_words<Carrier, false>(tiles, routes);
}

template <class Carrier>
void move_with(const Cuda& gpu, Tiles tiles, int64_t row_words) {
  const int64_t count =
      tiles.cut(row_words, block_threads * Carrier::in_flight, most_tile_rows, least_fill);
  gpu::launch(gpu, move_tiles<Carrier>, {count, block_threads}, tiles);
}

void move(const Cuda& gpu, const Tiles& tiles) {
  const Move& job = tiles.job;
  if (job.converts() && is_integer(job.to.dtype)) return move_with<Caster>(gpu, tiles, job.dim);
  if (job.converts()) {
    return with_floats(job.from, job.to, job.dim, [&]<class Floats>(Floats) {
      move_with<Rounder<Floats>>(gpu, tiles, job.dim / Floats::width);
    });
  }
  const int64_t bytes = job.dim * job.to.bytes;
  const uint64_t bits = job.from.address_bits() | job.to.address_bits() | bytes;
  if constexpr (config::hopper) {
    const bool faster = job.scatters() && bytes >= least_bulk_row_bytes;
    const bool wanted = job.path == Path::automatic ? faster : job.path == Path::bulk;
    if (wanted && gpu.hopper && bits % 16 == 0) return move_in_bulk(gpu, tiles);
  }
  if (bits % 16 == 0) return move_with<Copier<16>>(gpu, tiles, bytes / 16);
  if (bits % 8 == 0) return move_with<Copier<8>>(gpu, tiles, bytes / 8);
  if (bits % 4 == 0) return move_with<Copier<4>>(gpu, tiles, bytes / 4);
  if (bits % 2 == 0) return move_with<Copier<2>>(gpu, tiles, bytes / 2);
  move_with<Copier<1>>(gpu, tiles, bytes);
}

// A warp settles its own repeats first, so that a hot id sends one atomic and not 32.
__global__ void find_repeats(const __grid_constant__ Lookup lookup, Repeats repeats) {
  const int64_t position = lookup.count() - 1 - gpu::thread_number();
  const int64_t id = position >= 0 ? lookup.ids[position] : -1;
  const int first_lane = __ffs(static_cast<int>(__match_any_sync(~0U, id))) - 1;
  if (!lookup.names_row(id)) return;
  if (gpu::Warp::rank() == first_lane) return repeats.enter(lookup.ids, position, id);
  repeats.overwritten[position] = true;
}

// Makes the words whose sort orders a pinned table's accesses: the leading bits of an id, above its
// position. Those bits are enough to bring nearby rows together.
__global__ void make_order(const __grid_constant__ Lookup lookup, int spare_bits, uint64_t* order) {
  const int64_t i = gpu::thread_number();
  if (i >= lookup.count()) return;
  const uint64_t leading = static_cast<uint64_t>(lookup.ids[i]) << spare_bits;
  order[i] = leading >> Tiles::position_bits << Tiles::position_bits | i;
}

}  // namespace

void run(const Cuda& gpu, const Move& job, Arena& arena) {
  const int64_t count = job.lookup.count();
  const Repeats repeats(arena, job.kind == Move::Kind::scatter ? count : 0);
  std::optional<SortBuffers> order;
  if (job.pinned && count >= least_ordered_ids) order = take_sort_buffers(gpu, arena, count);
  if (arena.sizing()) return;
  if (order) {
    gpu::launch(gpu, make_order, gpu::grid_for(count), job.lookup,
                std::countl_zero<uint64_t>(job.lookup.table_rows | 1), order->words);
    sort(gpu, *order, 64 - Tiles::position_bits);
  }
  if (repeats.slot_count > 0) {
    gpu::clear(gpu, repeats.slots, repeats.bytes());
    gpu::launch(gpu, find_repeats, gpu::grid_for(count), job.lookup, repeats);
  }
  move(gpu, {job, repeats.overwritten, order ? order->words : nullptr,
             gpu::fault_reporter(gpu, job.site())});
}

}  // namespace hotloop::rows

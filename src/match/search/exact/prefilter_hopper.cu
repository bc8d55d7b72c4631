// The prefilter for Hopper, whose tensor cores read their operands straight from shared memory and
// run asynchronously. prefilter.cuh explains tiles, steps and stages.
//
// Each multiprocessor runs one block of three warpgroups, of four warps each, with separate roles:
//
//   producer  -->  ring of stages      -->  consumer 0: queries 0 to 63, by all the keys
//                  ring of notes            consumer 1: queries 64 to 127
//
// The producer only copies, so it gives most of its registers to the consumers, which need them for
// the sums. Only the rings tie the consumers together, so one can keep the tensor cores busy while
// the other tests its finished tile. The tensor cores are the bound.
#include "core/cuda/warpgroup.cuh"
#include "match/search/exact/patch_tiles.cuh"
#include "match/search/index/bank_tiles.cuh"

namespace hotloop::match {
namespace {

constexpr int block_threads = 3 * gpu::warpgroup_size;

// A queue in shared memory. A slot is `filled` once every producer thread's copies have landed, and
// `emptied` once every consumer warp has given it back. Each thread keeps its own place in the
// ring.
template <class Item, int Count>
struct Ring {
  struct Barriers {
    gpu::BulkBarrier filled[Count];
    gpu::BulkBarrier emptied[Count];

    __device__ void start() {
      for (gpu::BulkBarrier& barrier : filled) barrier.start(gpu::warpgroup_size);
      for (gpu::BulkBarrier& barrier : emptied) barrier.start(prefilter_warps);
    }
  };

  Item* items;
  Barriers& barriers;
  int slot = 0;
  uint32_t lap = 0;

  __device__ void fill(auto copy) {
    barriers.emptied[slot].wait(lap - 1);  // On lap 0 this does not wait.
    copy(items[slot]);
    barriers.filled[slot].arrive_after_copies();
    advance();
  }

  __device__ Item& take() {
    barriers.filled[slot].wait(lap);
    Item& item = items[slot];
    advance();
    return item;
  }

  /// Gives back the item that was taken last, or the one that was taken `earlier` items before it.
  __device__ void give_back(int earlier = 0) {
    const int index = slot - 1 - earlier;
    __syncwarp();
    if (gpu::Warp::rank() == 0) barriers.emptied[index < 0 ? index + Count : index].arrive();
  }

 private:
  __device__ void advance() {
    if (++slot < Count) return;
    slot = 0;
    ++lap;
  }
};

template <class Tiles>
struct Shared {
  // As many as leave room for the notes.
  static constexpr int ring_stages = 200 * 1024 / sizeof(StageOf<Tiles>);
  using StageRing = Ring<StageOf<Tiles>, ring_stages>;
  using NoteRing = Ring<typename Tiles::Notes, 2>;

  StageOf<Tiles> stages[ring_stages];
  typename Tiles::Notes notes[2];
  typename StageRing::Barriers stage_barriers;
  typename NoteRing::Barriers note_barriers;
};

template <class Tiles>
__device__ void produce(const typename Tiles::Filter& filter, Shared<Tiles>& shared) {
  typename Shared<Tiles>::StageRing stages{shared.stages, shared.stage_barriers};
  typename Shared<Tiles>::NoteRing notes{shared.notes, shared.note_barriers};
  const int rank = gpu::Block::rank() % gpu::warpgroup_size;
  for (Tiles tiles(filter); tiles.more(); tiles.advance()) {
    const int32_t query = tiles.position(filter, false, rank);
    const int32_t key = tiles.position(filter, true, rank);
#pragma unroll 1
    for (int stage = 0; stage < Tiles::stages(filter); ++stage) {
      stages.fill([&](StageOf<Tiles>& to) {
        Tiles::copy(filter, false, query, stage, rank, to);
        Tiles::copy(filter, true, key, stage, rank, to);
      });
    }
    if (!tiles.is_complete()) continue;
    notes.fill([&](typename Tiles::Notes& to) {
      Tiles::copy_notes(filter, false, query, rank, to);
      Tiles::copy_notes(filter, true, key, rank, to);
    });
  }
  gpu::commit_copies();
  gpu::await_copies<0>();
}

template <int KeyStrips, int Shifts>
__device__ void multiply(Stage<KeyStrips, Shifts>& stage, int half, Sums<KeyStrips>& sums) {
  constexpr int strip_chunks = decltype(stage.keys)::pixels * 8;
  const uint64_t a = gpu::describe_matrix(
      stage.queries.chunks + half * (tile_strips / 2) * strip_chunks, strip_chunks * 16);
  const uint64_t b = gpu::describe_matrix(stage.keys.chunks, strip_chunks * 16);
  gpu::show_to_bulk_copies();
  gpu::begin_products();
  // After a pixel's eight chunks come the next pixel's, which is the next shift.
#pragma unroll
  for (int chunk = 0; chunk < Shifts * 8; chunk += 2) {
    if constexpr (KeyStrips == tile_strips) {
      gpu::multiply_64x128(sums, a + chunk, b + chunk);
    } else {
      gpu::multiply_64x256<Float16>(sums, a + chunk, b + chunk);
    }
  }
  gpu::commit_products();
}

template <class Tiles>
__device__ void consume(const typename Tiles::Filter& filter, Shared<Tiles>& shared) {
  typename Shared<Tiles>::StageRing stages{shared.stages, shared.stage_barriers};
  typename Shared<Tiles>::NoteRing notes{shared.notes, shared.note_barriers};
  // The shuffle changes nothing, but tells the compiler that all lanes have the same value.
  const int warp = __shfl_sync(~0U, gpu::Block::warp(), 0);
  typename Tiles::Carry carry;
  for (Tiles tiles(filter); tiles.more(); tiles.advance()) {
    Sums<Tiles::key_strips> sums = {};
    int stage = 0;
#pragma unroll 1
    do {
      multiply(stages.take(), warp / 4, sums);
      // This stage's products stay in flight. Those of the one before are done, so its slot is
      // free.
      gpu::await_products<1>();
      if (stage > 0) stages.give_back(1);
    } while (++stage < Tiles::stages(filter));
    gpu::await_products(sums);
    stages.give_back();
    carry.add_to(sums);
    if (!tiles.is_complete()) continue;
    tiles.test(filter, notes.take(), warp, sums);
    notes.give_back();
  }
}

template <class Tiles>
__global__ void __launch_bounds__(block_threads, 1)
    prefilter_tiles(const __grid_constant__ typename Tiles::Filter filter) {
  // The hardware swizzles by address, so the stages must lie on multiples of 1,024 bytes.
  Shared<Tiles>& shared = *gpu::dynamic_shared<Shared<Tiles>>();
  if (gpu::shared_address(&shared) % alignof(Shared<Tiles>) != 0) __trap();
  if (gpu::Block::rank() == 0) {
    shared.stage_barriers.start();
    shared.note_barriers.start();
  }
  __syncthreads();
  if (__shfl_sync(~0U, gpu::Block::warp(), 0) >= prefilter_warps) {
    gpu::give_up_registers<40>();
    produce(filter, shared);
  } else {
    gpu::claim_registers<232>();
    consume(filter, shared);
  }
}

}  // namespace

template <class Filter>
void prefilter_on_hopper(const Cuda& gpu, const Filter& filter) {
  with_tiles_for(filter, [&]<class Tiles>() {
    gpu::launch(gpu, prefilter_tiles<Tiles>,
                {Tiles::blocks(gpu, filter), block_threads, sizeof(Shared<Tiles>)}, filter);
  });
}

template void prefilter_on_hopper(const Cuda&, const FilterRefine&);
template void prefilter_on_hopper(const Cuda&, const BankFilter&);

}  // namespace hotloop::match

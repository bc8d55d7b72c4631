// The prefilter for any GPU, on the tensor-core instructions that one warp issues. prefilter.cuh
// explains tiles, steps and stages.
//
// Each multiprocessor runs one block of eight warps, and every warp both copies and multiplies.
// Shared memory holds two stages, which even the smallest has room for: one is being copied while
// the other is multiplied. Every warp reads all of a stage's key strips from shared memory, and
// that is the bound.
#include "match/search/exact/patch_tiles.cuh"
#include "match/search/index/bank_tiles.cuh"

namespace hotloop::match {
namespace {

constexpr int block_threads = prefilter_warps * gpu::warp_size;

template <class Tiles>
struct Shared {
  StageOf<Tiles> stages[2];
  typename Tiles::Notes notes;
};

// Adds one stage to a warp's 16 queries by all the keys, 16 channels at a time. Each lane supplies
// the address of one pixel's chunk, so shifting the strips by a pixel only changes the addresses.
template <int KeyStrips, int Shifts>
__device__ void multiply(Stage<KeyStrips, Shifts>& stage, Sums<KeyStrips>& sums) {
  const int row = gpu::Warp::rank() % 8;
  const int low = gpu::Warp::rank() / 8 % 2;
  const int high = gpu::Warp::rank() / 16;
#pragma unroll 1
  for (int pixel = row; pixel < row + Shifts; ++pixel) {
#pragma unroll 1
    for (int chunk = 0; chunk < 8; chunk += 2) {
      const uint4 a =
          gpu::load_matrices(stage.queries.at(2 * gpu::Block::warp() + low, pixel, chunk + high));
#pragma unroll
      for (int strip = 0; strip < KeyStrips; strip += 2) {
        const uint4 b = gpu::load_matrices(stage.keys.at(strip + high, pixel, chunk + low));
        gpu::multiply_16x8(sums + 4 * strip, a, {b.x, b.y});
        gpu::multiply_16x8(sums + 4 * strip + 4, a, {b.z, b.w});
      }
    }
  }
}

template <class Tiles>
__global__ void __launch_bounds__(block_threads, 1)
    prefilter_tiles(const __grid_constant__ typename Tiles::Filter filter) {
  Shared<Tiles>& shared = *gpu::dynamic_shared<Shared<Tiles>>();
  const int stages = Tiles::stages(filter);

  // Half of the threads copy queries, and half keys.
  const bool keys = gpu::Block::rank() >= tile_side;
  const int rank = gpu::Block::rank() % tile_side;
  Tiles next(filter);
  if (!next.more()) return;
  int32_t position = 0;
  int slot = 0;
  const auto copy = [&](int stage) {
    if (stage == 0) position = next.position(filter, keys, rank);
    Tiles::copy(filter, keys, position, stage, rank, shared.stages[slot]);
  };
  const auto await = [] {
    gpu::commit_copies();
    gpu::await_copies<0>();
    __syncthreads();
  };

  typename Tiles::Carry carry;
  copy(0);
  while (next.more()) {
    const Tiles now = next;
    next.advance();  // The next step's first stage is copied during this one's last.
    Sums<Tiles::key_strips> sums = {};
    for (int stage = 0; stage < stages; ++stage) {
      await();  // This stage is in; the other, and the last step's notes, are free.
      if (stage == 0) Tiles::copy_notes(filter, keys, position, rank, shared.notes);
      slot ^= 1;
      if (stage + 1 < stages || next.more()) copy((stage + 1) % stages);
      multiply(shared.stages[slot ^ 1], sums);
    }
    carry.add_to(sums);
    await();
    if (now.is_complete()) now.test(filter, shared.notes, gpu::Block::warp(), sums);
  }
}

}  // namespace

template <class Filter>
void prefilter_anywhere(const Cuda& gpu, const Filter& filter) {
  with_tiles_for(filter, [&]<class Tiles>() {
    gpu::launch(gpu, prefilter_tiles<Tiles>,
                {Tiles::blocks(gpu, filter), block_threads, sizeof(Shared<Tiles>)}, filter);
  });
}

template void prefilter_anywhere(const Cuda&, const FilterRefine&);
template void prefilter_anywhere(const Cuda&, const BankFilter&);

}  // namespace hotloop::match

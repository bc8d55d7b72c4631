// The product hidden * weight^T on Hopper, with the result handed over in registers.
//
// A cluster of two thread blocks takes 256 tokens by 256 classes at a time, and stays resident
// until all such blocks of the tile are done. Each of its thread blocks has three warpgroups:
//
//   producer --> ring of stages --> consumer 0: 64 tokens by 256 classes, in 128 registers each
//                                   consumer 1: the next 64 tokens
//
// A stage holds 64 columns of both operands. One producer thread asks the tensor memory accelerator
// for its block's tokens, and for half the classes, which are multicast to both blocks. Rows and
// columns past an operand's end arrive as zeros. The producer runs ahead into the next block while
// the consumers finish this one. The tensor cores are the bound.
#pragma once

#include "core/cuda/tensor_map.cuh"
#include "core/cuda/warpgroup.cuh"
#include "loss/head/product.hpp"

namespace hotloop::loss {

inline constexpr int cluster_blocks = 2;
inline constexpr int own_tokens = 128;  ///< Of one thread block.
inline constexpr int block_tokens = cluster_blocks * own_tokens;
inline constexpr int consumer_warps = 8;
inline constexpr int warp_tokens = own_tokens / consumer_warps;
inline constexpr int product_threads = 3 * gpu::warpgroup_size;
inline constexpr int ring_stages = 4;

/// The columns in a row of 128 bytes, which is what shared memory is swizzled in.
inline constexpr int row_columns = 64;
using SwizzledRow = uint4[8];

struct alignas(1024) ProductMemory {
  struct Stage {
    SwizzledRow hidden[own_tokens];
    SwizzledRow weight[block_classes];
  };

  Stage stages[ring_stages];
  SwizzledRow outgoing[consumer_warps][2][warp_tokens];
  gpu::BulkBarrier filled[ring_stages];
  gpu::BulkBarrier emptied[ring_stages];  ///< By the consumers of both thread blocks.
};

struct ProductLaunch {
  gpu::TensorMap hidden;
  gpu::TensorMap weight;
  gpu::TensorMap out;
  int steps;  ///< Stages to a block.
  int token_blocks;
  int first_class_block;
  int class_blocks;
  /// Clusters go through this many token blocks for each class block in turn, so that those tokens
  /// stay in L2 while the weight streams past.
  int band;
  const bool* is_wanted;  ///< For each token block. Null if all are.
};

/// This thread block's parts of the blocks, one after another.
class Blocks {
 public:
  int first_token = 0;
  int first_class = 0;

  __device__ explicit Blocks(const ProductLaunch& launch)
      : launch_(launch), number_(static_cast<int>(gpu::cluster_number()) - clusters()) {
    advance();
  }

  // Each block has output or workspace to itself, so memory keeps their count within an int.
  __device__ bool more() const { return number_ < launch_.token_blocks * launch_.class_blocks; }

  __device__ void advance() {
    for (number_ += clusters(); more(); number_ += clusters()) {
      const unsigned per_band = launch_.band * launch_.class_blocks;
      const int first = static_cast<int>(number_ / per_band) * launch_.band;
      const unsigned height = min(launch_.band, launch_.token_blocks - first);
      const unsigned place = number_ - first * launch_.class_blocks;
      const int token_block = first + static_cast<int>(place % height);
      first_token = token_block * block_tokens + gpu::cluster_rank() * own_tokens;
      first_class = (launch_.first_class_block + static_cast<int>(place / height)) * block_classes;
      if (launch_.is_wanted == nullptr || launch_.is_wanted[token_block]) return;
    }
  }

 private:
  __device__ static int clusters() { return static_cast<int>(gridDim.x / cluster_blocks); }

  const ProductLaunch& launch_;
  int number_;
};

/// A thread's part of a block: 64 classes for each of two tokens. The four lanes of a quad have
/// the same tokens, and take pairs of neighbouring classes in turn.
struct Fragment {
  static constexpr int size = 128;

  float values[size];

  /// Which of its two tokens a value is of, and its class counted from first_column().
  __device__ static constexpr int half(int i) { return i / 2 % 2; }
  __device__ static constexpr int column(int i) { return i / 4 * 8 + i % 2; }

  __device__ static int first_column() { return gpu::Warp::rank() % 4 * 2; }
  __device__ static int row(int half) { return gpu::Warp::rank() / 4 + 8 * half; }

  /// Calls `body(value, half, column)` for each.
  template <class Body>
  __device__ void each(Body body) {
#pragma unroll
    for (int i = 0; i < size; ++i) body(values[i], half(i), column(i));
  }
};

/// Writes a warp's 16 tokens of a block as bfloat16, 64 classes at a time. Each piece is put in
/// shared memory and copied out from there, while the next is computed in the warp's other buffer.
class BlockWriter {
 public:
  __device__ BlockWriter(const gpu::TensorMap& out, SwizzledRow (&buffers)[2][warp_tokens])
      : out_(out), buffers_(buffers) {}

  /// `value(i)` takes the place of the fragment's value i.
  template <class Value>
  __device__ void write(int first_token, int first_class, Value value) const {
    const int lane = gpu::Warp::rank();
#pragma unroll
    for (int piece = 0; piece < block_classes / row_columns; ++piece) {
      uint32_t pairs[16];
#pragma unroll
      for (int k = 0; k < 16; ++k)
        pairs[k] = gpu::pack_bfloat16(value(32 * piece + 2 * k), value(32 * piece + 2 * k + 1));
      if (lane == 0) gpu::await_tensor_stores<1>();
      __syncwarp();
      SwizzledRow* const buffer = buffers_[piece % 2];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        gpu::store_matrices(&buffer[lane % 16][(2 * k + lane / 16) ^ (lane % 8)],
                            {pairs[4 * k], pairs[4 * k + 1], pairs[4 * k + 2], pairs[4 * k + 3]});
      }
      gpu::show_to_bulk_copies();
      __syncwarp();
      if (lane == 0) out_.store(buffer, first_token, first_class + piece * row_columns);
    }
  }

 private:
  const gpu::TensorMap& out_;
  SwizzledRow (&buffers_)[2][warp_tokens];
};

__device__ inline void produce(const ProductLaunch& launch, ProductMemory& memory) {
  constexpr int own_classes = block_classes / cluster_blocks;
  const int mine = gpu::cluster_rank() * own_classes;
  uint32_t turn = 0;
  for (Blocks blocks(launch); blocks.more(); blocks.advance()) {
    for (int step = 0; step < launch.steps; ++step, ++turn) {
      ProductMemory::Stage& stage = memory.stages[turn % ring_stages];
      gpu::BulkBarrier& filled = memory.filled[turn % ring_stages];
      memory.emptied[turn % ring_stages].wait(turn / ring_stages - 1);  // Not on the first lap.
      filled.arrive(sizeof stage);
      launch.hidden.load(stage.hidden, filled, blocks.first_token, step * row_columns);
      launch.weight.multicast(stage.weight + mine, filled, blocks.first_class + mine,
                              step * row_columns, cluster_blocks);
    }
  }
}

/// An Epilogue is made from the job and a warp's first token as each block begins, so that what it
/// loads has arrived by the end. It is then called with the fragment.
template <class Epilogue, class Job>
__device__ void consume(const ProductLaunch& launch, const Job& job, ProductMemory& memory) {
  // The shuffle changes nothing, but tells the compiler that all lanes have the same value.
  const int warp = __shfl_sync(~0U, gpu::Block::warp(), 0);
  const BlockWriter writer(launch.out, memory.outgoing[warp]);
  const auto give_back = [&](uint32_t turn) {
    if (const int block = gpu::Warp::rank(); block < cluster_blocks)
      memory.emptied[turn % ring_stages].arrive_in_block(block);
  };
  const uint64_t a =
      gpu::describe_matrix(memory.stages[0].hidden + warp / 4 * 64, 8 * sizeof(SwizzledRow));
  const uint64_t b = gpu::describe_matrix(memory.stages[0].weight, 8 * sizeof(SwizzledRow));
  uint32_t turn = 0;
  const auto start_stage = [&](Fragment& fragment) {
    const uint32_t slot = turn % ring_stages;
    const uint32_t offset = slot * (sizeof(ProductMemory::Stage) / 16);
    memory.filled[slot].wait(turn++ / ring_stages);
    gpu::begin_products();
#pragma unroll
    for (uint32_t chunk = 0; chunk < 8; chunk += 2)
      gpu::multiply_64x256(fragment.values, a + (offset + chunk), b + (offset + chunk));
    gpu::commit_products();
  };
  for (Blocks blocks(launch); blocks.more();) {
    Fragment fragment{};
    start_stage(fragment);
    // These take hundreds of cycles, so they wait until the tensor cores have work.
    const Epilogue epilogue(job, blocks.first_token + warp * warp_tokens, blocks.first_class);
    blocks.advance();
#pragma unroll 1
    for (int step = 1; step < launch.steps; ++step) {
      start_stage(fragment);
      // That stage's products stay in flight. Those of the one before are done, so it is free.
      gpu::await_products<1>();
      give_back(turn - 2);
    }
    gpu::await_products(fragment.values);
    give_back(turn - 1);
    epilogue(fragment, writer);
  }
  if (gpu::Warp::rank() == 0) gpu::await_tensor_stores<0>();
}

template <class Epilogue, class Job>
__global__ void __launch_bounds__(product_threads, 1)
    multiply(const __grid_constant__ ProductLaunch launch, const __grid_constant__ Job job) {
  // The hardware swizzles by address, so the stages must lie on multiples of 1,024 bytes.
  ProductMemory& memory = *gpu::dynamic_shared<ProductMemory>();
  if (gpu::shared_address(&memory) % alignof(ProductMemory) != 0) __trap();
  if (gpu::Block::rank() == 0) {
    for (gpu::BulkBarrier& each : memory.filled) each.start(1);
    for (gpu::BulkBarrier& each : memory.emptied) each.start(cluster_blocks * consumer_warps);
  }
  // Each thread block uses the other's barriers: only once they are set up, and never after it
  // ends.
  gpu::cluster_arrive();
  gpu::cluster_wait();
  if (__shfl_sync(~0U, gpu::Block::warp(), 0) >= consumer_warps) {
    gpu::give_up_registers<40>();
    if (gpu::Block::rank() == consumer_warps * gpu::warp_size) produce(launch, memory);
    __syncwarp();
  } else {
    gpu::claim_registers<232>();
    consume<Epilogue>(launch, job, memory);
  }
  gpu::cluster_arrive();
  gpu::cluster_wait();
}

/// Runs the Epilogue on `class_blocks` blocks of the job's classes, from `first_class_block` on.
template <class Epilogue, class Job>
void launch_product(const Cuda& gpu, const Job& job, int64_t first_class_block,
                    int64_t class_blocks, const bool* is_wanted = nullptr) {
  // A third of L2, since each half of the chip may keep its own copy.
  constexpr int64_t band_bytes = 16 << 20;
  const int64_t tokens = job.whole.rows();
  const int64_t token_blocks = ceil_div(tokens, block_tokens);
  const int64_t bands = ceil_div(token_blocks * block_tokens * job.width * 2, band_bytes);
  const auto map = [](auto rows, int64_t count, int64_t width, int box_rows) {
    return gpu::TensorMap::of_bfloat16(rows.data, count, width, rows.stride, box_rows);
  };
  const ProductLaunch launch{
      .hidden = map(job.hidden, tokens, job.width, own_tokens),
      .weight = map(job.weight, job.columns.count, job.width, block_classes / cluster_blocks),
      .out = job.out.data != nullptr ? map(job.out, tokens, job.columns.count, warp_tokens)
                                     : gpu::TensorMap{},
      .steps = static_cast<int>(ceil_div(job.width, row_columns)),
      .token_blocks = static_cast<int>(token_blocks),
      .first_class_block = static_cast<int>(first_class_block),
      .class_blocks = static_cast<int>(class_blocks),
      .band = static_cast<int>(ceil_div(token_blocks, bands)),
      .is_wanted = is_wanted};
  const int64_t clusters =
      min_of<int64_t>(gpu.multiprocessors / cluster_blocks, token_blocks * class_blocks);
  gpu::launch(gpu, multiply<Epilogue, Job>,
              {.blocks = clusters * cluster_blocks,
               .threads = product_threads,
               .shared_bytes = sizeof(ProductMemory),
               .cluster = cluster_blocks},
              launch, job);
}

}  // namespace hotloop::loss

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

#include "core/cuda/team.cuh"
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
      : launch_(launch), number_(static_cast<int>(blockIdx.x / cluster_blocks) - clusters()) {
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
      first_token =
          token_block * block_tokens + static_cast<int>(blockIdx.x % cluster_blocks) * own_tokens;
      first_class = (launch_.first_class_block + static_cast<int>(place / height)) * block_classes;
      if (launch_.is_wanted == nullptr || launch_.is_wanted[token_block]) return;
    }
  }

 private:
  __device__ static int clusters() { return static_cast<int>(gridDim.x / cluster_blocks); }

  const ProductLaunch& launch_;
  int number_;
};

/// A thread's logits among 32 of a block's classes: eight for each of two tokens. The four lanes of
/// a quad have the same tokens, and take pairs of neighbouring classes in turn.
struct Strip {
  static constexpr int size = 16;
  static constexpr int classes = 32;

  int number;  ///< Within the block.
  float values[size];

  __device__ static int first_column() { return gpu::Warp::rank() % 4 * 2; }
  __device__ static int row(int half) { return gpu::Warp::rank() / 4 + 8 * half; }

  /// Calls `body(value, half, column)`. `half` says which token a value is of, and `column` is its
  /// class within the block, counted from first_column().
  template <class Body>
  __device__ void each(Body body) {
#pragma unroll
    for (int i = 0; i < size; ++i) body(values[i], i / 2 % 2, number * classes + i / 4 * 8 + i % 2);
  }
};

inline constexpr int strips = block_classes / Strip::classes;
using Accumulators = float[strips * Strip::size];

__device__ inline float2 unpack_pair(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

/// A block's bias, dealt out among a warp's lanes. In each thread it would take 32 registers.
class BlockBias {
 public:
  __device__ BlockBias(const Product& job, int first_class) : exists_(job.bias != nullptr) {
    if (!exists_) return;
    const auto bits = [&](int column) -> uint32_t {
      return column < job.columns.count ? job.bias[column].bits : 0;
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = first_class + 2 * (i * gpu::warp_size + gpu::Warp::rank());
      pairs_[i] = bits(column) | bits(column + 1) << 16;
    }
  }

  __device__ void add_to(Accumulators& sums) const {
    if (!exists_) return;
#pragma unroll
    for (int i = 0; i < strips * Strip::size; i += 4) {
      const float2 bias = unpack_pair(gpu::shuffle(pairs_[i / 32], i % 32 + gpu::Warp::rank() % 4));
#pragma unroll
      for (int k = 0; k < 4; ++k) sums[i + k] += k % 2 == 0 ? bias.x : bias.y;
    }
  }

 private:
  bool exists_;
  uint32_t pairs_[4] = {};
};

/// Writes a warp's 16 tokens of a block as bfloat16. Two strips are put in shared memory and copied
/// out from there, while the next two go to the warp's other buffer.
class BlockWriter {
 public:
  __device__ BlockWriter(const gpu::TensorMap& out, SwizzledRow (&buffers)[2][warp_tokens])
      : out_(out), buffers_(buffers) {}

  __device__ void write(int first_token, int first_class, const Strip& strip) const {
    const int lane = gpu::Warp::rank();
    const int side = strip.number % 2;
    SwizzledRow* const buffer = buffers_[strip.number / 2 % 2];
    if (side == 0) {
      if (lane == 0) gpu::await_tensor_stores<1>();
      __syncwarp();
    }
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const auto pair = [&](int i) {
        return gpu::pack_bfloat16(strip.values[8 * k + 2 * i], strip.values[8 * k + 2 * i + 1]);
      };
      gpu::store_matrices(&buffer[lane % 16][(4 * side + 2 * k + lane / 16) ^ (lane % 8)],
                          {pair(0), pair(1), pair(2), pair(3)});
    }
    if (side == 0) return;
    gpu::show_to_bulk_copies();
    __syncwarp();
    if (lane == 0) out_.store(buffer, first_token, first_class + strip.number / 2 * row_columns);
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

/// A consumer warp's side of the ring.
class Multiplier {
 public:
  __device__ Multiplier(ProductMemory& memory, int warp)
      : memory_(memory),
        hidden_(gpu::describe_matrix(memory.stages[0].hidden + warp / 4 * 64, eight_rows)),
        weight_(gpu::describe_matrix(memory.stages[0].weight, eight_rows)) {}

  /// Starts the products of a block's first stage. If there is no block, it multiplies whatever is
  /// in the ring: were this call conditional, the compiler would run all products one at a time.
  __device__ void begin(Accumulators& sums, bool exists) {
    if (exists) memory_.filled[turn_ % ring_stages].wait(turn_ / ring_stages);
    start(sums);
    ++turn_;
  }

  /// Starts the next stage's, and leaves them in flight. Those of the stage before are then done.
  __device__ void step(Accumulators& sums) {
    memory_.filled[turn_ % ring_stages].wait(turn_ / ring_stages);
    start(sums);
    gpu::await_products<1>();
    give_back();
    ++turn_;
  }

  __device__ void finish(Accumulators& sums) const {
    gpu::await_products(sums);
    give_back();
  }

 private:
  static constexpr uint32_t eight_rows = 8 * sizeof(SwizzledRow);

  // A descriptor's address never carries into its upper half.
  __device__ static uint64_t moved(uint64_t descriptor, uint32_t by) {
    return (descriptor >> 32 << 32) | (static_cast<uint32_t>(descriptor) + by);
  }

  __device__ void start(Accumulators& sums) const {
    const uint32_t offset = turn_ % ring_stages * (sizeof(ProductMemory::Stage) / 16);
    gpu::begin_products();
#pragma unroll
    for (uint32_t chunk = 0; chunk < 8; chunk += 2)
      gpu::multiply_64x256<BFloat16>(sums, moved(hidden_, offset + chunk),
                                     moved(weight_, offset + chunk));
    gpu::commit_products();
  }

  __device__ void give_back() const {
    if (const int block = gpu::Warp::rank(); block < cluster_blocks)
      memory_.emptied[(turn_ - 1) % ring_stages].arrive_in_block(block);
  }

  ProductMemory& memory_;
  const uint64_t hidden_;
  const uint64_t weight_;
  uint32_t turn_ = 0;
};

/// Calls `body(number)` with the strip's number as a constant, since only constants can index
/// registers. Unrolling the loops over strips instead would overflow the instruction cache.
template <int First = 0, int Count = strips, class Body>
__device__ void with_constant(int number, Body body) {
  if constexpr (Count == 1) {
    body(std::integral_constant<int, First>{});
  } else if (number < First + Count / 2) {
    with_constant<First, Count / 2>(number, body);
  } else {
    with_constant<First + Count / 2, Count / 2>(number, body);
  }
}

/// A block's logits, rounded to bfloat16.
class RoundedBlock {
 public:
  __device__ void assign(const Accumulators& sums) {
#pragma unroll
    for (int i = 0; i < strips * per_strip; ++i)
      pairs_[i] = gpu::pack_bfloat16(sums[2 * i], sums[2 * i + 1]);
  }

  __device__ Strip strip(int number) const {
    uint32_t own[per_strip];
    with_constant(number,
                  [&](auto known) { memcpy(own, pairs_ + known.value * per_strip, sizeof own); });
    Strip strip{number};
#pragma unroll
    for (int i = 0; i < per_strip; ++i) {
      const float2 pair = unpack_pair(own[i]);
      strip.values[2 * i] = pair.x;
      strip.values[2 * i + 1] = pair.y;
    }
    return strip;
  }

 private:
  static constexpr int per_strip = Strip::size / 2;

  uint32_t pairs_[strips * per_strip] = {};
};

/// An Epilogue is made from the job and a warp's corner of a block, while that is being multiplied,
/// so that what it loads has arrived by the end. It then takes each Strip, and is finished.
///
/// Logits that are rounded to bfloat16 fit in half the registers. Their strips wait there, and are
/// taken between the next block's steps. Others are taken at once, while the tensor cores idle.
template <class Epilogue, bool Rounds, class Job>
__device__ void consume(const ProductLaunch& launch, const Job& job, ProductMemory& memory) {
  // The shuffle changes nothing, but tells the compiler that all lanes have the same value.
  const int warp = __shfl_sync(~0U, gpu::Block::warp(), 0);
  const BlockWriter writer(launch.out, memory.outgoing[warp]);
  Multiplier multiplier(memory, warp);
  Epilogue epilogue;
  RoundedBlock waiting;
  bool is_waiting = false;
  for (Blocks blocks(launch); blocks.more() || is_waiting;) {
    const int steps = blocks.more() ? launch.steps : 0;
    Accumulators sums = {};
    multiplier.begin(sums, steps > 0);
    int step = 1;
    if (is_waiting) {
      // A strip takes about as long as a step. Spread out, each is covered by the other consumer.
#pragma unroll 1
      for (int number = 0; number <= strips; ++number) {
#pragma unroll 1
        for (; step < steps && step * (strips + 2) <= (number + 1) * steps; ++step)
          multiplier.step(sums);
        number < strips ? epilogue.take(job, waiting.strip(number), writer) : epilogue.finish(job);
      }
    }
    if (steps == 0) {
      gpu::await_products(sums);
      break;
    }

    epilogue = Epilogue(job, blocks.first_token + warp * warp_tokens, blocks.first_class);
    const BlockBias bias(job, blocks.first_class);
    blocks.advance();
#pragma unroll 1
    for (; step < steps; ++step) multiplier.step(sums);
    multiplier.finish(sums);
    bias.add_to(sums);

    is_waiting = Rounds;
    if constexpr (Rounds) {
      waiting.assign(sums);
    } else {
#pragma unroll 1
      for (int number = 0; number < strips; ++number) {
        Strip strip{number};
        with_constant(number, [&](auto known) {
          memcpy(strip.values, sums + known.value * Strip::size, sizeof strip.values);
        });
        epilogue.take(job, strip, writer);
      }
      epilogue.finish(job);
    }
  }
  if (gpu::Warp::rank() == 0) gpu::await_tensor_stores<0>();
}

template <class Epilogue, bool Rounds, class Job>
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
    gpu::give_up_registers<24>();
    if (gpu::Block::rank() == consumer_warps * gpu::warp_size) produce(launch, memory);
    __syncwarp();
  } else {
    gpu::claim_registers<240>();
    consume<Epilogue, Rounds>(launch, job, memory);
  }
  gpu::cluster_arrive();
  gpu::cluster_wait();
}

/// Runs the Epilogue on `class_blocks` blocks of the job's classes, from `first_class_block` on.
template <class Epilogue, class Job>
void launch_product(const Cuda& gpu, const Job& job, int64_t first_class_block,
                    int64_t class_blocks, const bool* is_wanted) {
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
  gpu::launch(gpu, job.rounds ? multiply<Epilogue, true, Job> : multiply<Epilogue, false, Job>,
              {.blocks = clusters * cluster_blocks,
               .threads = product_threads,
               .shared_bytes = sizeof(ProductMemory),
               .cluster = cluster_blocks},
              launch, job);
}

}  // namespace hotloop::loss

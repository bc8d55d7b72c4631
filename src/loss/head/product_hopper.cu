// The softmax in the product's epilogue (see product.cuh), so that logits are never written.
//
// Forward, each token leaves 16 bytes of sums for each block of 256 classes, and a small kernel
// folds those into its TokenSums. The block's exponentials may be kept too, as bfloat16. The
// gradient of cross entropy is those exponentials times one number for each token, except at the
// target. The layer's other two products can take that number on their small operand, so they read
// a kept tile as it is, once its targets' entries have been written.
//
// A token's exponentials must all have one shift, and it is chosen before its maximum is known.
// Where that guess proves too far off, the backward pass makes those tokens' blocks again.
#include "loss/head/product.cuh"
#include "loss/walk/gpu_team.cuh"

namespace hotloop::loss {
namespace {

// A warp's quads never diverge here, so they can shuffle with the whole warp's mask, which is
// quicker.
struct Quads : gpu::Lanes<4> {
  template <class Combine>
  __device__ static float reduce(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(~0U, value, 1));
    return combine(value, __shfl_xor_sync(~0U, value, 2));
  }
};

using Quad = GpuTeam<Quads>;

// What both epilogues know of a thread's two tokens, and the shaping of their logits.
class TokenPair {
 public:
  TokenPair() = default;

  // An ignored token has every class masked, so that nothing that it holds gets any further.
  __device__ TokenPair(const Product& job, int first_token, int first_class)
      : first_token_(first_token), first_class_(first_class) {
    const int64_t first = first_class + Strip::first_column();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t target = job.whole.targets.listed(token(job, half));
      const bool is_here = job.counts(target) && job.columns.holds(target);
      targets_[half] = is_here ? static_cast<int>(target - job.columns.first - first) : -1;
      ends_[half] = job.whole.is_ignored(target) ? 0 : static_cast<int>(job.columns.count - first);
      if (const unsigned column = targets_[half]; column < block_classes)
        unusual_ |= 1U << column / Strip::classes;
    }
    const bool is_shaped =
        job.cap != 0 || job.whole.float_gain != 1 || min(ends_[0], ends_[1]) < block_classes;
    unusual_ = __reduce_or_sync(~0U, is_shaped ? ~0U : unusual_);
  }

 protected:
  // Tokens past the end repeat the last, and write nothing.
  __device__ int64_t token(const Product& job, int half) const {
    return min_of<int64_t>(first_token_ + Strip::row(half), job.whole.rows() - 1);
  }

  // Most strips have no target and need no shaping, and skip both in this one test.
  __device__ bool is_usual(const Strip& z) const { return (unusual_ >> z.number & 1) == 0; }

  // Calls `body(value, half)` on the value of each target that this thread has.
  template <class Body>
  __device__ void at_targets(Strip& z, Body body) const {
    z.each([&](float& value, int half, int column) {
      if (column == targets_[half]) body(value, half);
    });
  }

  __device__ void shape(const Product& job, Strip& z) const {
    const float gain = job.whole.float_gain;
    if (job.cap != 0) {
      z.each([&](float& value, int, int) {
        value = capped(value, gain, job.cap, [](float x) { return gpu::branchless_tanh(x); });
      });
    } else if (gain != 1) {
      z.each([&](float& value, int, int) { value = __fmul_rn(value, gain); });
    }
    z.each([&](float& value, int half, int column) {
      value = column < ends_[half] ? value : -infinity<float>;
    });
  }

  __device__ static void uncap(const Product& job, Strip& gradient, const Strip& z) {
    if (job.cap == 0) return;
#pragma unroll
    for (int i = 0; i < Strip::size; ++i) gradient.values[i] *= cap_slope(z.values[i], job.cap);
  }

  int first_token_ = 0;
  int first_class_ = 0;

 private:
  int targets_[2] = {};  // These are columns as a Strip counts them.
  int ends_[2] = {};
  unsigned unusual_ = 0;  // A bit for each strip, and the same in the whole warp.
};

struct Summarizing : SummarizeProduct {
  BlockSums* blocks;  // [class blocks, tokens]
  int64_t first_block;
};

enum class Also : std::uint8_t { nothing, entropy, exponentials };

template <Also Wanted>
class SumBlock : TokenPair {
 public:
  SumBlock() = default;

  __device__ SumBlock(const Summarizing& job, int first_token, int first_class)
      : TokenPair(job, first_token, first_class) {
#pragma unroll
    for (int half = 0; half < 2 && Wanted == Also::exponentials; ++half)
      references_[half] = *job.reference.at<float>(token(job, half));
  }

  __device__ void take(const Summarizing& job, Strip z, const BlockWriter& writer) {
    if (!is_usual(z)) [[unlikely]] {
      shape(job, z);
      at_targets(z, [&](float value, int half) { target_logits_[half] = value; });
    }
    float maxima[] = {own_[0].max, own_[1].max};
    z.each([&](float value, int half, int) { maxima[half] = fmaxf(maxima[half], value); });
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own_[half].raise_to(maxima[half], spread);
      factors[half] = gpu::fast_exp(maxima[half] - (references_[half] + kept_margin));
    }
    Strip kept = z;
    kept.each([&](float& value, int half, int) {
      const float below = maxima[half] - value;
      const float exponential = gpu::fast_exp(-below);
      own_[half].sum += exponential;
      if (Wanted == Also::entropy) own_[half].spread += exponential * fminf(below, largest<float>);
      value = exponential * factors[half];
    });
    if (Wanted != Also::exponentials) return;
    if (!is_usual(z)) [[unlikely]]
      uncap(job, kept, z);
    writer.write(first_token_, first_class_, kept);
  }

  __device__ void finish(const Summarizing& job) {
    BlockSums* const sums =
        job.blocks + (first_class_ / block_classes - job.first_block) * job.whole.rows();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Tally<Quad, float> all = own_[half].across_team(spread);
      const float target_logit = Quad::sum(target_logits_[half]);
      const int64_t row = first_token_ + Strip::row(half);
      if (Quad::rank() == 0 && row < job.whole.rows())
        sums[row] = {all.max, all.sum, all.spread, target_logit};
    }
  }

 private:
  static constexpr Spread spread = Wanted == Also::entropy ? Spread::of_entropy : Spread::none;

  Tally<Quad, float> own_[2];
  float target_logits_[2] = {};
  float references_[2] = {};
};

template <bool Tilts>
class DifferentiateBlock : TokenPair {
 public:
  DifferentiateBlock() = default;

  __device__ DifferentiateBlock(const ProductGradient& job, int first_token, int first_class)
      : TokenPair(job, first_token, first_class),
        slopes_{job.slopes[token(job, 0)], job.slopes[token(job, 1)]} {}

  __device__ void take(const ProductGradient& job, Strip z, const BlockWriter& writer) const {
    if (!is_usual(z)) [[unlikely]]
      shape(job, z);
    Strip gradient = z;
    gradient.each([&](float& value, int half, int) {
      const float below = value - slopes_[half].shift;
      const float exponential = gpu::fast_exp(below);
      value =
          Tilts ? tilted(slopes_[half], below, exponential) : slopes_[half].factor * exponential;
    });
    if (!is_usual(z)) [[unlikely]] {
      uncap(job, gradient, z);
      at_targets(gradient, [&](float& value, int half) { value = slopes_[half].target; });
    }
    writer.write(first_token_, first_class_, gradient);
  }

  __device__ static void finish(const ProductGradient&) {}

 private:
  Slopes<float> slopes_[2];
};

// Lanes share a token's blocks, since the tokens alone are too few to fill the GPU.
using Folding = GpuTeam<gpu::Lanes<8>>;

// The job's columns are those of the `count` blocks.
__global__ void fold_blocks(const __grid_constant__ Summarizing job, int64_t count) {
  const int64_t token = Folding::number();
  if (token >= job.whole.rows()) return;
  Tally<Folding, float> mine;
  float target_logit = 0;
#pragma unroll 4
  for (int64_t block = Folding::rank(); block < count; block += Folding::size()) {
    const BlockSums its = job.blocks[block * job.whole.rows() + token];
    mine.absorb({its.max, its.sum, its.spread}, job.spread);
    target_logit += its.target_logit;
  }
  const auto tally = mine.across_team(job.spread);
  target_logit = Folding::sum(target_logit);
  if (Folding::rank() == 0)
    job.add(job.sums[token], job.whole.targets.listed(token), tally, target_logit);
}

// Writes the targets' entries of a kept tile, and finds which token blocks must be made again.
__global__ void __launch_bounds__(block_tokens)
    finish_kept(const __grid_constant__ ProductGradient job, bool* is_stale) {
  const int64_t token = gpu::thread_number();
  const bool exists = token < job.whole.rows();
  if (exists) {
    const int64_t target = job.whole.targets.listed(token);
    if (job.counts(target) && job.columns.holds(target)) {
      job.out.at<BFloat16>(token)[target - job.columns.first] =
          narrow<BFloat16>(job.slopes[token].target);
    }
  }
  const bool any = __syncthreads_or(exists && job.slopes[token].is_stale != 0) != 0;
  if (threadIdx.x == 0) is_stale[blockIdx.x] = any;
}

}  // namespace

void run(const Cuda& gpu, const SummarizeProduct& job, Arena& arena) {
  const int64_t tokens = job.whole.rows();
  const int64_t all = ceil_div(job.columns.count, block_classes);
  const int64_t at_once = blocks_at_once(tokens, job.columns.count);
  Summarizing part{job, arena.take<BlockSums>(at_once * tokens), 0};
  if (arena.sizing() || tokens == 0) return;
  const auto launch =
      job.out.data != nullptr            ? launch_product<SumBlock<Also::exponentials>, Summarizing>
      : job.spread == Spread::of_entropy ? launch_product<SumBlock<Also::entropy>, Summarizing>
                                         : launch_product<SumBlock<Also::nothing>, Summarizing>;
  for (; part.first_block < all; part.first_block += at_once) {
    const int64_t count = min_of(at_once, all - part.first_block);
    launch(gpu, part, part.first_block, count, nullptr);
    Summarizing folded = part;
    const int64_t before = part.first_block * block_classes;
    folded.columns = {job.columns.first + before,
                      min_of(count * block_classes, job.columns.count - before)};
    gpu::launch(gpu, fold_blocks, gpu::grid_for(tokens * Folding::size()), folded, count);
  }
}

void run(const Cuda& gpu, const ProductGradient& job, Arena& arena) {
  const int64_t token_blocks = ceil_div(job.whole.rows(), block_tokens);
  bool* const is_stale = job.is_kept ? arena.take<bool>(token_blocks) : nullptr;
  if (arena.sizing() || token_blocks == 0 || job.columns.count == 0) return;
  if (job.is_kept) gpu::launch(gpu, finish_kept, {token_blocks, block_tokens}, job, is_stale);
  const auto launch = job.spread == Spread::of_entropy
                          ? launch_product<DifferentiateBlock<true>, ProductGradient>
                          : launch_product<DifferentiateBlock<false>, ProductGradient>;
  launch(gpu, job, 0, ceil_div(job.columns.count, block_classes), is_stale);
}

}  // namespace hotloop::loss

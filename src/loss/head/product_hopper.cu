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
#include "core/cuda/team.cuh"
#include "loss/head/product.cuh"

namespace hotloop::loss {
namespace {

using Quad = gpu::Lanes<4>;

__device__ float2 unpack(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

// What both epilogues know of a thread's two tokens, and the making of their shaped logits. Each
// option has a loop of its own over the fragment, so the usual case runs past it in one branch.
class TokenPair {
 public:
  __device__ TokenPair(const Product& job, int first_token, int first_class)
      : job_(job), first_token_(first_token), first_class_(first_class) {
#pragma unroll
    for (int half = 0; half < 2; ++half) targets_[half] = job.whole.targets.listed(token(half));
    if (job.bias == nullptr) return;
    const auto bias = [&](int column) -> uint32_t {
      return column < job.columns.count ? job.bias[column].bits : 0;
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = first_class + 2 * (i * gpu::warp_size + gpu::Warp::rank());
      bias_pairs_[i] = bias(column) | bias(column + 1) << 16;
    }
  }

 protected:
  // Tokens past the end repeat the last, and write nothing.
  __device__ int64_t token(int half) const {
    return min_of<int64_t>(first_token_ + Fragment::row(half), job_.whole.rows() - 1);
  }

  __device__ int first_column() const { return first_class_ + Fragment::first_column(); }
  __device__ float cap() const { return static_cast<float>(job_.whole.softcap); }

  // Calls `body(value, half)` on the value of each target that this thread has.
  template <class Body>
  __device__ void at_targets(Fragment& z, Body body) const {
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      const int64_t wanted = targets_[own] - job_.columns.first - first_column();
      if (wanted < 0 || wanted >= block_classes || job_.whole.is_ignored(targets_[own])) continue;
      z.each([&](float& value, int half, int column) {
        if (half == own && column == static_cast<int>(wanted)) body(value, half);
      });
    }
  }

  // An ignored token has every class masked, so that nothing that it holds gets any further.
  __device__ void shape(Fragment& z) const {
    const auto columns = static_cast<int>(job_.columns.count - first_column());
    if (job_.bias != nullptr) {
#pragma unroll
      for (int i = 0; i < Fragment::size; i += 4) {
        const float2 bias = unpack(gpu::shuffle(bias_pairs_[i / 32], i % 32 + Quad::rank()));
#pragma unroll
        for (int k = 0; k < 4; ++k) z.values[i + k] += k % 2 == 0 ? bias.x : bias.y;
      }
    }
    if (job_.rounds)
      z.each([](float& value, int, int) { value = __uint_as_float(gpu::pack_bfloat16(0, value)); });
    const float gain = job_.whole.float_gain;
    if (cap() != 0) {
      z.each([&](float& value, int, int) {
        // With the tanh taken first, the compiler makes no branch for each value.
        const float bent = tanhf(value * gain);
        value = __fmul_rn(capped(value, gain, cap(), [=](float) { return bent; }), 1);
      });
    } else if (gain != 1) {
      z.each([&](float& value, int, int) { value = __fmul_rn(value, gain); });
    }
    const int ends[] = {job_.whole.is_ignored(targets_[0]) ? 0 : columns,
                        job_.whole.is_ignored(targets_[1]) ? 0 : columns};
    if (min(ends[0], ends[1]) <= Fragment::column(Fragment::size - 1)) {
      z.each([&](float& value, int half, int column) {
        value = column < ends[half] ? value : -infinity<float>;
      });
    }
  }

  const Product& job_;
  const int first_token_;
  const int first_class_;
  int64_t targets_[2];
  uint32_t bias_pairs_[4] = {};  // The block's, dealt out among the warp's lanes.
};

struct Summarizing : SummarizeProduct {
  BlockSums* blocks;  // [class blocks, tokens]
  int64_t first_block;
};

class SumBlock : TokenPair {
 public:
  __device__ SumBlock(const Summarizing& job, int first_token, int first_class)
      : TokenPair(job, first_token, first_class),
        sums_(job.blocks + (first_class / block_classes - job.first_block) * job.whole.rows()) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      references_[half] = job.out.data != nullptr ? *job.reference.at<float>(token(half)) : 0;
  }

  __device__ void operator()(Fragment& z, const BlockWriter& writer) const {
    shape(z);
    BlockSums own[2];
    at_targets(z, [&](float value, int half) { own[half].target_logit = value; });
    z.each([&](float value, int half, int) { own[half].max = fmaxf(own[half].max, value); });
    for (BlockSums& each : own) each.max = Quad::reduce(each.max, gpu::Max{});

    const auto exponential = [&](int i) {
      const float value = gpu::fast_exp(z.values[i] - own[Fragment::half(i)].max);
      own[Fragment::half(i)].sum += value;
      return value;
    };
    if (job_.out.data != nullptr) {
      const float factors[] = {expf(own[0].max - (references_[0] + kept_margin)),
                               expf(own[1].max - (references_[1] + kept_margin))};
      const auto kept = [&](int i) { return exponential(i) * factors[Fragment::half(i)]; };
      if (cap() == 0) {
        writer.write(first_token_, first_class_, kept);
      } else {
        writer.write(first_token_, first_class_,
                     [&](int i) { return kept(i) * cap_slope(z.values[i], cap()); });
      }
    } else if (job_.spread == Spread::of_entropy) {
#pragma unroll
      for (int i = 0; i < Fragment::size; ++i) {
        BlockSums& its = own[Fragment::half(i)];
        its.spread += exponential(i) * fminf(its.max - z.values[i], largest<float>);
      }
    } else {
#pragma unroll
      for (int i = 0; i < Fragment::size; ++i) exponential(i);
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const BlockSums all{own[half].max, Quad::reduce(own[half].sum, gpu::Sum{}),
                          Quad::reduce(own[half].spread, gpu::Sum{}),
                          Quad::reduce(own[half].target_logit, gpu::Sum{})};
      const int64_t row = first_token_ + Fragment::row(half);
      if (Quad::rank() == 0 && row < job_.whole.rows()) sums_[row] = all;
    }
  }

 private:
  BlockSums* const sums_;
  float references_[2];
};

class DifferentiateBlock : TokenPair {
 public:
  __device__ DifferentiateBlock(const ProductGradient& job, int first_token, int first_class)
      : TokenPair(job, first_token, first_class),
        slopes_{job.slopes[token(0)], job.slopes[token(1)]} {}

  __device__ void operator()(Fragment& z, const BlockWriter& writer) const {
    shape(z);
    if (cap() == 0 && job_.spread == Spread::none) {
      z.each([&](float& value, int half, int) {
        value = slopes_[half].factor * gpu::fast_exp(value - slopes_[half].shift);
      });
    } else {
      z.each([&](float& value, int half, int) {
        const float below = value - slopes_[half].shift;
        const float gradient = tilted(slopes_[half], below, gpu::fast_exp(below));
        value = cap() != 0 ? gradient * cap_slope(value, cap()) : gradient;
      });
    }
    at_targets(z, [&](float& value, int half) { value = slopes_[half].target; });
    writer.write(first_token_, first_class_, [&](int i) { return z.values[i]; });
  }

 private:
  const Slopes<float> slopes_[2];
};

// Lanes share a token's blocks, since the tokens alone are too few to fill the GPU.
struct Folding : gpu::Lanes<8> {
  using Real = float;

  __device__ static float exp(float x) { return gpu::fast_exp(x); }
  __device__ static float max(float value) { return reduce(value, gpu::Max{}); }
  __device__ static float sum(float value) { return reduce(value, gpu::Sum{}); }
};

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
  for (; part.first_block < all; part.first_block += at_once) {
    const int64_t count = min_of(at_once, all - part.first_block);
    launch_product<SumBlock>(gpu, part, part.first_block, count);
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
  launch_product<DifferentiateBlock>(gpu, job, 0, ceil_div(job.columns.count, block_classes),
                                     is_stale);
}

}  // namespace hotloop::loss

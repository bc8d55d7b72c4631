// The jobs that make a tile's logits on Hopper's tensor cores, and use them before they leave the
// registers. product.cuh has the product, and product_hopper.cu what is done with it.
#pragma once

#include "loss/head/tokens.hpp"

namespace hotloop::loss {

/// The classes that the tensor cores take at a time.
inline constexpr int block_classes = 256;

/// A token's sums over those.
struct alignas(16) BlockSums {
  float max = -largest<float>;
  float sum = 0;
  float spread = 0;
  float target_logit = 0;
};

/// How many blocks' sums wait in the workspace before they are folded. More would save launches.
inline int64_t blocks_at_once(int64_t tokens, int64_t classes) {
  constexpr int64_t most_sums = (int64_t{32} << 20) / sizeof(BlockSums);
  const int64_t all = max_of<int64_t>(ceil_div(classes, block_classes), 1);
  return ceil_div(all, max_of<int64_t>(ceil_div(all * tokens, most_sums), 1));
}

struct Product : Head {
  SpacedSource hidden;
  SpacedSource weight;
  const BFloat16* bias;
  int64_t width;  ///< Of a row of either.
  bool rounds;
  float cap;       ///< The softcap, as a kernel's registers would hold it.
  SpacedSink out;  ///< Null if no tile is written.
};

struct SummarizeProduct : Product {
  TokenSums<float>* sums;
  SpacedSource reference;
};

struct ProductGradient : Product {
  const Slopes<float>* slopes;
  bool is_kept;
};

void run(const Cuda& gpu, const SummarizeProduct& job, Arena& arena);
void run(const Cuda& gpu, const ProductGradient& job, Arena& arena);

}  // namespace hotloop::loss

// The kernels of a language model's head, its last layer together with the loss, for when the
// logits are too large to hold. The caller makes them a tile at a time: some tokens by some
// classes. Types are as in loss.hpp, and every array with a row for each token is dense.
//
//   forward     for each tile: summarize_tile; and then conclude_tokens
//   backward    token_slopes; and then for each tile: tile_gradient, and the layer's two products
//
// On Hopper, summarize_product and product_gradient take the place of the calls on tiles. They make
// the logits themselves, and never write them.
#pragma once

#include "hotloop/loss/shards.hpp"

namespace hotloop::loss {

/// The reals that a token has in `sums`, which start as zeros, and in `slopes`.
inline constexpr std::int64_t sums_width = 6;
inline constexpr std::int64_t slopes_width = 7;

/// Every call for the same tokens must have the same options.
struct HeadOptions {
  /// The calls give each token's own loss, so `reduction`, `token_weight`, `denominator` and the
  /// gradient's options are not read.
  CrossEntropyOptions loss = {};
  bool entropy = false;  ///< Whether the entropy is wanted too. It excludes label smoothing.
};

/// Adds logits [T, n], of the classes that `tile` says, to the tokens' `sums`. Tiles may come in
/// any order. None of the calls on tiles or tokens needs a workspace.
void summarize_tile(const View& logits, const View& targets, const Shard& tile,
                    const MutableView& sums, const HeadOptions& options = {},
                    const Context& context = {});

/// Each is [T], and 0 for an ignored token.
struct TokenLosses {
  MutableView loss;                         ///< Real.
  std::optional<MutableView> entropy = {};  ///< Real. It needs HeadOptions::entropy.
  std::optional<MutableView> is_top = {};   ///< Boolean: no class has a greater logit.
};

/// `parts` is [ranks, T, sums_width], from ranks that each had some of the classes, and `merged`
/// gets their total. Parts that did not see each class once, or had other targets or options, are
/// a ValueError. That and a bad target are reported as promise 5 in core.hpp says.
void conclude_tokens(const View& parts, const View& targets, std::int64_t classes,
                     const TokenLosses& out, const MutableView& merged,
                     const HeadOptions& options = {}, const Context& context = {});

/// Each is real [T].
struct TokenUpstream {
  View loss;  ///< The gradient of something with respect to each token's loss.
  std::optional<View> entropy = {};
  std::optional<View> reference = {};  ///< KeptTile::reference, if any tile was kept.
};

/// Prepares the gradient of that thing with respect to the logits. A token's row of it is the row
/// that the calls below give, times the token's first number in `slopes`. That number is 1 unless
/// there is a reference.
void token_slopes(const View& merged, const View& targets, std::int64_t classes,
                  const TokenUpstream& upstream, const MutableView& slopes,
                  const HeadOptions& options = {}, const Context& context = {});

/// Overwrites the logits with their gradient. If `dtype` is a 16-bit type and the logits are
/// float32, each row of the gradient takes the first half of its row's bytes.
void tile_gradient(const MutableView& logits, const View& targets, const Shard& tile,
                   const View& slopes, DType dtype, const HeadOptions& options = {},
                   const Context& context = {});

/// The operands of a tile's logits, which are hidden * weight^T + bias.
struct Layer {
  View hidden;                    ///< [T, H]
  View weight;                    ///< [n, H]
  std::optional<View> bias = {};  ///< [n], contiguous.
  bool rounds = true;  ///< Whether the logits are rounded to the operands' type, or stay float32.
};

/// Whether the two calls below take these operands: on Hopper, in bfloat16, and in rows that start
/// on multiples of 16 bytes. They take no label smoothing.
bool has_fused_product(const View& hidden, const View& weight);

/// A tile's exponentials. Up to a factor for each token they are its gradient already, so keeping
/// them saves both its product and a pass over it. They exclude the entropy.
struct KeptTile {
  /// float32 [T]: a guess at each token's greatest logit, and the same for all its tiles. Any guess
  /// gives the right result, and one from 70 too low to 10 too high saves the product. After
  /// summarizing some classes, a token's first number in `sums` is the greatest of them.
  View reference;
  MutableView out;  ///< bfloat16 [T, n], in rows that start on multiples of 16 bytes.
};

/// summarize_tile of the layer's logits.
void summarize_product(const Layer& layer, const View& targets, const Shard& tile,
                       const MutableView& sums, const std::optional<KeptTile>& keep = {},
                       const HeadOptions& options = {}, const Context& context = {});

/// tile_gradient of the layer's logits, into `out`, which is like KeptTile::out. If `is_kept`, it
/// is that array, and the product is made again only for tokens whose guess was poor.
void product_gradient(const Layer& layer, const View& targets, const Shard& tile,
                      const View& slopes, const MutableView& out, bool is_kept,
                      const HeadOptions& options = {}, const Context& context = {});

/// Enough for either call: 16 bytes a token for each 256 classes, up to about 32 MiB.
std::size_t product_workspace(const Layer& layer);

}  // namespace hotloop::loss

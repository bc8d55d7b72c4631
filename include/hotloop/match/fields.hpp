// Operations that use a field of matches, such as a search returns. Below, f(p) is its entry at p.
//
// A map is [C, H, W] in float32, float16 or bfloat16, with up to 2^30 positions. A field is int32
// [H, W, 2], or as an input int64, and holds for each query position a key position as (x, y), or
// (-1, -1) for none. Any other entry outside the key is an error (promise 5 in core.hpp). A mask is
// [H, W]: boolean, uint8, or floating and true from 0.1 up. All may have any strides. Sizes are
// {H, W}.
//
// In every operation on maps, any array may have a batch axis before these. An input with none, or
// with a batch of 1, serves every item. Each item gets the result that it would get alone, and the
// workspaces that are described are for each.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "hotloop/core.hpp"

namespace hotloop::match {

using Size = std::array<std::int64_t, 2>;

/// out[:, p] = source[:, f(p)], or 0 where there is no match. Here and in `neighbours` the source
/// may have any type, and `out` has the same.
void warp(const View& source, const View& field, const MutableView& out,
          const Context& context = {});

/// out[:, y, k, x] = source[:, f(p) + o], for the k-th offset o within ±radius in row-major order,
/// or 0 outside. `out` is [C, H, (2 radius + 1)^2, W].
void neighbours(const View& source, const View& field, const MutableView& out, int radius,
                const Context& context = {});

/// out[:, p] = the mean of source[:, f(p + o) - o], over the offsets o of an odd patch for which
/// both positions are inside; or 0 if there are none. Sums are float32.
void vote(const View& source, const View& field, const MutableView& out, int patch,
          const Context& context = {});

/// The workspace holds a float32 copy of the source, with its channels rounded up to 4, 8, 16 or a
/// multiple of 32.
std::size_t vote_workspace(const View& source, const View& field, const MutableView& out);

struct CoverageOptions {
  int radius = 0;
  std::optional<View> mask = {};
};

/// Marks the key positions that are in use. `out`, boolean and of the key's size, is true within
/// ±radius of the match of any position in the mask.
void coverage(const View& field, const MutableView& out, const CoverageOptions& options = {},
              const Context& context = {});

struct UpsampleOptions {
  std::optional<Size> key_size = {};      ///< By default, the field's.
  std::optional<Size> new_key_size = {};  ///< By default, that of `out`.
};

/// The field at the size of `out`. On each axis, with u = (p + 0.5) old size / new size and
/// c = floor(u), the entry is floor((f(c) + u - c) new key size / key size), exactly.
void upsample(const View& field, const MutableView& out, const UpsampleOptions& options = {},
              const Context& context = {});

struct SmoothOptions {
  int patch = 3;
  std::optional<View> mask = {};
  int iterations = 1;
};

/// Makes neighbouring matches agree, by a vector median. `guide` is a map of the key's size.
///
/// Each matched position p in the mask collects the proposals f(p + o) - o, for the offsets o of a
/// patch, that lie inside the key. Among those whose whole patch lies inside too, it takes the one
/// whose guide vector has the least mean Euclidean distance to those of all the proposals. Ties go
/// to the first, with the x offset outermost; if no distance is finite, the match stays. Each
/// iteration reads only the result of the one before.
void smooth(const View& field, const View& guide, const MutableView& out,
            const SmoothOptions& options = {}, const Context& context = {});

/// The workspace holds one more field, if there are several iterations.
std::size_t smooth_workspace(const View& field, const View& guide, const MutableView& out,
                             const SmoothOptions& options = {});

/// out = alpha a + (1 - alpha) b where the mask is true, which here is from 0.05 up; or else b.
void blend(const View& a, const View& b, const View& mask, float alpha, const MutableView& out,
           const Context& context = {});

}  // namespace hotloop::match

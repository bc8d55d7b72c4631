// A checked call of curve_fit, as the kernels see it. Like its neighbours, this is not part of the
// public interface. All but functor.hpp include no standard header, so that NVRTC can compile them.
//
// A job runs in two passes over one algorithm. The *quick* pass takes every fit. It hands over
// those that are ill-conditioned or whose numbers near the ends of the type's range, and the
// *precise* pass continues them, with sums of twice the precision and in units of its own.
#pragma once

#include "hotloop/detail/core/compiled/pack.hpp"
#include "hotloop/fit/status.hpp"

namespace hotloop::fit::detail {

inline constexpr int most_parameters = 32;
inline constexpr int most_predictors = 40;
inline constexpr int most_batch_axes = 7;

/// The batch axes of all the arrays, innermost first. Those that every array could merge are one.
struct Batch {
  long long count;
  int axes;
  long long extents[most_batch_axes];
};

enum class Element : int { i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64 };

/// An array with a row for each fit, where a broadcast axis has a stride of 0. Strides are in
/// bytes.
struct Operand {
  char* data;  ///< Null if it was not given.
  Element type;
  int slot;          ///< Of a stream: where it is staged, or -1 if it is read in place.
  long long stride;  ///< Along the row.
  long long batch_strides[most_batch_axes];

  HOTLOOP_INLINE char* row(const Batch& batch, long long fit) const {
    return data + (batch.axes <= 1 ? fit * batch_strides[0] : offset_over_axes(batch, fit));
  }

  // Out of line, since its divisions would otherwise fill a GPU's instruction cache.
  HOTLOOP_OUTLINED long long offset_over_axes(const Batch& batch, long long fit) const {
    long long offset = 0;
    HOTLOOP_ROLLED
    for (int axis = 0; axis < batch.axes; ++axis) {
      const long long outer = fit / batch.extents[axis];
      offset += (fit - outer * batch.extents[axis]) * batch_strides[axis];
      fit = outer;
    }
    return offset;
  }

  template <class T>
  HOTLOOP_INLINE T& at(const Batch& batch, long long fit, int i = 0) const {
    return *reinterpret_cast<T*>(row(batch, fit) + i * stride);
  }

  HOTLOOP_INLINE bool is_shared() const {
    long long bits = 0;
    for (const long long each : batch_strides) bits |= each;
    return bits == 0;
  }
};

/// The options that decide which branches run.
struct Features {
  Loss loss;
  bool weighted;  ///< There is a sigma, or a mask.
  bool masked;
  bool bounded;
  bool fixes;  ///< Some parameters are named as fixed.
};

/// The same as constants, for a model that is compiled at run time. The unused branches vanish.
template <Loss Kind, bool Weighted, bool Masked, bool Bounded, bool Fixes>
struct KnownFeatures {
  static constexpr Loss loss = Kind;
  static constexpr bool weighted = Weighted, masked = Masked, bounded = Bounded, fixes = Fixes;

  HOTLOOP_INLINE explicit KnownFeatures(Features) {}
};

/// Zero before the quick pass.
struct Counters {
  unsigned long long taken[2];  ///< The fits that each pass has handed out.
  unsigned long long handed_over;
};

/// How a GPU shares out the points. Point k of a fit belongs to member k % members of its team.
struct Plan {
  int lanes;           ///< The lanes of a warp that share a fit,
  int crew;            ///< and the warps. If there are several, `lanes` is 32.
  int slots;           ///< The streams that are staged.
  long long depth;     ///< The most points that a member has.
  char* staging;       ///< Null for shared memory.
  char* partials;      ///< Two sets of sums for each warp of a crew.
  unsigned* arrivals;  ///< For each crew's barrier.
};

struct Job {
  Features features;
  Batch batch;
  long long points;
  int max_iter;
  unsigned fixed;  ///< A bit for each parameter.
  bool absolute_sigma;
  double loss_scale;

  Operand p0, lower, upper;
  Operand params, errors, at_bound, covariance, cost, status, iterations;
  long long covariance_stride;  ///< From one column to the next.

  Counters* counters;
  long long* handed_over;  ///< The fits for the precise pass, in any order.
  Plan plan;

  /// The *streams* are what a point supplies: its y, its weight, and its predictors. The weight
  /// comes from sigma and the mask, and has sigma's slot.
  Operand y, sigma, mask, x[most_predictors];
};

}  // namespace hotloop::fit::detail

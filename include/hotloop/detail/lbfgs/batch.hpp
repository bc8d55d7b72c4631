// A checked request, as kernels see it. Not part of the public interface.
#pragma once

#include "hotloop/detail/core/arithmetic.hpp"
#include "hotloop/lbfgs/status.hpp"

namespace hotloop::lbfgs::detail {

/// A [problems, variables] array with any strides, in elements. One that was not given is null.
struct Table {
  void* data;
  long long problem_stride;
  long long stride;

  HOTLOOP_INLINE bool given() const { return data != nullptr; }

  /// A problem with no variables has no first one to take the address of.
  template <class T>
  HOTLOOP_INLINE T* row(long long problem) const {
    return static_cast<T*>(data) + problem * problem_stride;
  }

  template <class T>
  HOTLOOP_INLINE T& at(long long problem, long long i = 0) const {
    return static_cast<T*>(data)[problem * problem_stride + i * stride];
  }
};

/// The options that decide which branches run. An objective that is compiled at run time gets them
/// as constants, so the unused branches vanish.
struct Features {
  bool bounded;
  bool scaled;
  bool ragged;  ///< The problems have sizes of their own.
  bool verified;
  LineSearch line_search;
};

inline constexpr int most_step_lengths = 16;

struct Settings {
  Features features;
  int history;
  int max_iter;
  double gtol;
  double ftol;
  double xtol;
  double max_step;
  double retention;   ///< What each new pair leaves of verification.hpp's curvatures.
  bool fades_with_f;  ///< Whether they also shrink as f does. That would make rough ones rougher.
  int candidates;     ///< The points that are evaluated together: 1, unless the search is parallel.
  double step_lengths[most_step_lengths];
  double backtrack;  ///< What a parallel search multiplies its lengths by when all were too long.
};

enum class InputError : int { none, bounds, scale, size };

/// The starts, bounds, scales and sizes of `count` problems of up to n variables.
struct Inputs {
  long long count;
  long long n;
  Table x0;
  Table lowers;
  Table uppers;
  Table scales;
  Table sizes;
  bool wide_sizes;  ///< The sizes are int64 and not int32.

  HOTLOOP_INLINE long long size(long long problem) const {
    if (!sizes.given()) return n;
    return wide_sizes ? sizes.at<long long>(problem) : sizes.at<int>(problem);
  }

  template <class T>
  HOTLOOP_INLINE T lower(long long problem, long long i) const {
    return lowers.given() ? lowers.at<T>(problem, i) : -positive_infinity();
  }

  template <class T>
  HOTLOOP_INLINE T upper(long long problem, long long i) const {
    return uppers.given() ? uppers.at<T>(problem, i) : positive_infinity();
  }

  /// What is wrong with a problem's size, or with the options of its variable i if that is in use.
  template <class T>
  HOTLOOP_INLINE InputError input_error(long long problem, long long i) const {
    const long long used = size(problem);
    if (used < 0 || used > n) return InputError::size;
    if (i >= used) return InputError::none;
    const T low = lower<T>(problem, i);
    const T high = upper<T>(problem, i);
    if (!(low <= high && low < positive_infinity() && high > -positive_infinity()))
      return InputError::bounds;
    const T scale = scales.given() ? scales.at<T>(problem, i) : 1;
    return scale > 0 && is_finite(scale) ? InputError::none : InputError::scale;
  }
};

struct Outputs {
  Table x;
  Table fun;
  Table grad_norm;
  Table status;
  Table iterations;
  Table evaluations;

  /// Writes all but x.
  template <class Progress>
  HOTLOOP_INLINE void report(long long problem, const Progress& progress) const {
    using T = decltype(progress.best_f);
    fun.at<T>(problem) = progress.best_f;
    grad_norm.at<T>(problem) = progress.best_grad_norm;
    status.at<Status>(problem) = progress.status;
    iterations.at<int>(problem) = progress.iterations;
    evaluations.at<int>(problem) = progress.evaluations;
  }
};

}  // namespace hotloop::lbfgs::detail

// The jobs that need no team, because each variable is handled alone. A back end calls job(T{},
// problem, i) for each variable i, in any order. The call with i = 0 also sees to the problem's
// scalars, so it is made even if there are no variables.
#pragma once

#include "core/fault.hpp"
#include "lbfgs/teams/jobs.hpp"

namespace hotloop::lbfgs {

struct Extent {
  DType dtype;
  int64_t count;
  int64_t n;
};

inline Extent extent_of(const Problems& problems) {
  return {problems.dtype, problems.count, problems.n};
}

HOTLOOP_INLINE bool is_chosen(const detail::Table& mask, int64_t problem) {
  return !mask.given() || mask.at<std::uint8_t>(problem) != 0;
}

/// History.reset.
struct Reset {
  Extent extent;
  Problems problems;
  detail::Table x;
  detail::Table g;
  detail::Table mask;

  template <class T>
  HOTLOOP_INLINE void operator()(T, int64_t problem, int64_t i) const {
    if (!is_chosen(mask, problem)) return;
    if (i == 0) problems.state<T>(problem) = {};
    if (i == problems.n) return;
    problems.vector<T>(problem, Step::previous_x).values[i] = x.at<T>(problem, i);
    problems.vector<T>(problem, Step::previous_g).values[i] = g.at<T>(problem, i);
  }
};

/// Finds the first problem with an input error. `found` packs the complement of the problem's
/// number above the error's two bits, so that an atomic maximum keeps the lowest problem.
struct Check {
  Extent extent;
  detail::Inputs inputs;
  uint64_t* found;  ///< Starts at 0.

  static int64_t problem_of(uint64_t found) { return static_cast<int64_t>(~found >> 2); }
  static detail::InputError error_of(uint64_t found) {
    return static_cast<detail::InputError>(found & 3);
  }

  template <class T>
  HOTLOOP_INLINE void operator()(T, int64_t problem, int64_t i) const {
    const detail::InputError input_error = inputs.input_error<T>(problem, i);
    if (input_error != detail::InputError::none)
      atomic_raise(found,
                   ~static_cast<uint64_t>(problem) << 2 | static_cast<uint64_t>(input_error));
  }
};

/// Starts a Solver's problems. The first time, it also takes in their bounds, scales and sizes.
struct Start {
  Extent extent;
  Search search;
  detail::Inputs inputs;
  detail::Table mask;
  bool first;

  template <class T>
  HOTLOOP_INLINE void operator()(T, int64_t problem, int64_t i) const {
    if (!is_chosen(mask, problem)) return;
    const detail::Features features = search.settings.features;
    const int64_t size = first ? inputs.size(problem) : search.size(problem);
    if (i == 0) {
      if (first && features.ragged) search.sizes[problem] = size;
      if (first || search.progress_of<T>(problem).finished()) {
        atomic_add(search.unfinished, 1);
        *search.done = false;
      }
      search.progress_of<T>(problem) = {};
      search.problems.state<T>(problem) = {};
    }
    if (i == extent.n) return;

    T start = inputs.x0.at<T>(problem, i);
    if (i < size) {
      const auto own = [&](int which) -> T& {
        return search.problems.vector<T>(problem, which).values[i];
      };
      if (first && features.scaled) own(search.scale) = inputs.scales.at<T>(problem, i);
      if (first && features.bounded) {
        own(search.lower) = inputs.lower<T>(problem, i);
        own(search.upper) = inputs.upper<T>(problem, i);
      }
      if (features.bounded) start = min_of(max_of(start, own(search.lower)), own(search.upper));
      // A NaN stays in x, where it fails the first evaluation, but the trial point is kept in
      // bounds.
      own(Search::x) = own(Search::best) = start;
      if (features.bounded)
        start = detail::clamp_to_bounds(start, own(search.lower), own(search.upper));
      own(Search::g) = own(Search::d) = 0;
      if (features.verified) own(search.curvature) = 0, own(search.unit) = 1;
    }
    for (int k = 0; k < search.settings.candidates; ++k) search.trial<T>(k, problem)[i] = start;
  }
};

/// Solver.result. Variables past a problem's size are read from its trial point, which still holds
/// their starting values.
struct Report {
  Extent extent;
  Search search;
  detail::Outputs outputs;

  template <class T>
  HOTLOOP_INLINE void operator()(T, int64_t problem, int64_t i) const {
    if (i == 0) outputs.report(problem, search.progress_of<T>(problem));
    if (i == extent.n) return;
    outputs.x.at<T>(problem, i) = i < search.size(problem)
                                      ? search.problems.vector<T>(problem, Search::best).values[i]
                                      : search.trial<T>(0, problem)[i];
  }
};

template <class Job>
concept ElementJob = requires(Job job) { job.extent; };

template <Isa isa, ElementJob Job>
void run(Cpu<isa> cpu, const Job& job, Arena& arena) {
  if (arena.sizing()) return;
  const int64_t n = max_of<int64_t>(job.extent.n, 1);
  with_dtype<float, double>(job.extent.dtype, [&]<class T>(T) {
    parallel_by_shares(
        cpu.threads, job.extent.count * n, grain_for(4 * sizeof(T)), [&](Piece piece) {
          for_each_element(piece.begin, piece.end, n,
                           [&](int64_t problem, int64_t i) { job(T{}, problem, i); });
        });
  });
}

template <ElementJob Job>
void run(const Cuda& gpu, const Job& job, Arena& arena);

/// Does the work of Check for a call that does not wait: the GPU records the error as a fault.
void record_input_errors(const Cuda& gpu, const Extent& extent, const detail::Inputs& inputs,
                         const FaultSite& site);

}  // namespace hotloop::lbfgs

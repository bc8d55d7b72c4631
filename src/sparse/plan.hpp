// A plan's contents: its analysis for each target, and a copy on each GPU that has asked for one.
#pragma once

#include <map>
#include <mutex>

#include "sparse/analysis/analysis.hpp"
#include "sparse/internals.hpp"

namespace hotloop::sparse {

struct Plan::State {
  State(Problem given, const Method& method);

  /// The first call for a GPU does that analysis.
  const Analysis& analysis_for(Device device);

  /// The plan with its arrays on a device. The first time on a GPU, it schedules, uploads and
  /// waits.
  const Uploaded& on_device(Device device, Stream stream);

  const Problem problem;
  const Method method;
  const Candidate first;  ///< For the CPU, unless the plan is for one solve on a GPU.

 private:
  struct Upload {
    Buffer memory;
    Uploaded plan;
  };

  std::recursive_mutex mutex_;
  std::shared_ptr<const Analysis> for_gpu_;
  std::map<int, Upload> uploads_;
};

/// Plan::solve, for an analysis that is still on trial.
void solve_on_host(const Analysis& analysis, const View& values, const View& rhs,
                   const Result& result, const SolveOptions& options);

}  // namespace hotloop::sparse

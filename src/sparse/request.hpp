// What the fronts of Plan and Factors share: checking a solve's arguments, and running it.
#pragma once

#include "sparse/plan.hpp"
#include "sparse/solve.hpp"

namespace hotloop::sparse {

Batched batched(const View& view);

double default_tolerance(DType dtype);

void check_values(Call& call, const char* name, const Stats& stats, const View& values);

/// One checked solve, from fresh values or from kept factors.
class Request {
 public:
  Request(const Stats& stats, const View& values, const View& rhs, const Result& result,
          const SolveOptions& options, std::optional<void*> kept = {});

  const Call& call() const { return call_; }
  Device device() const { return call_.device(); }
  const Solve& job() const { return job_; }

  /// Sizing needs only the counts, so nothing is uploaded for it.
  std::size_t workspace_bytes(const Analysis& analysis);

  /// `owner` keeps the plan and any factors alive for a graph that captures the solve.
  void run(const Analysis& analysis, const Uploaded& plan, const gpu::Owner& owner,
           const Context& context);

 private:
  Call call_;
  const View& values_;
  const View& rhs_;
  const Result& result_;
  bool recovering_;
  Solve job_;
};

}  // namespace hotloop::sparse

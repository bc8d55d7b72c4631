// The host's side of the iteration: it analyses the grid, and then alternates rounds (round.hpp)
// with batched linear solves. All that it reads back in between is a few counters.
#pragma once

#include "grid/newton/round.hpp"

namespace hotloop::grid {

class Solver {
 public:
  Solver(const Call& call, const Tables& tables, const Scenarios& scenarios, const Options& options,
         Memory& memory);

  const HostNetwork network;

  /// What a study adds to plain power flows.
  Screen screen = {};
  std::vector<Violation> violations = {};
  std::function<void(int64_t)> progress = {};

  /// Solves the case itself.
  void solve_intact(const Answers& answers);

  /// The same, for the scenarios to start from. Returns whether it converged.
  bool prepare_start();

  void solve_scenarios(const Answers& answers);

 private:
  struct System {
    View derivatives;
    View mismatch;
    sparse::Result result;
    sparse::SolveOptions options;
  };

  System system_of(int64_t slots) const;
  void run(const Batch& batch, const std::function<void(int64_t)>& report);

  const Call& call_;
  Memory& memory_;
  const Forest forest_;
  const HostJacobian jacobian_;
  const sparse::Plan plan_;
  const Model model_;
  Batch batch_;
  const int64_t slot_count_;
  const Slot slots_;
  sparse::Status* const statuses_;
  double* const errors_;
};

}  // namespace hotloop::grid

#include "grid/newton/solver.hpp"

#include <utility>

#include "core/interrupt.hpp"

namespace hotloop::grid {
namespace {

// Newton's method corrects a rough step, so the solver refines only where the pivots were poor.
constexpr double step_tolerance = 1e-8;

Model upload(const HostNetwork& network, const Forest& forest, const HostJacobian& jacobian,
             const Options& options, Memory& memory) {
  return {.network = {network.base_mva, network.bus_count, network.generator_count,
                      network.branch_count, network.link_count, memory.upload(network.buses),
                      memory.upload(network.stored), memory.upload(network.end_start),
                      memory.upload(network.ends), memory.upload(network.link_start),
                      memory.upload(network.links), memory.upload(network.generator_start),
                      memory.upload(network.generators)},
          .jacobian = {jacobian.size, jacobian.entries, memory.upload(jacobian.rows),
                       memory.upload(jacobian.cells)},
          .nodes = memory.upload(forest.nodes),
          .flat_start = memory.upload(forest.flat_start),
          .options = options};
}

// The slots come in whole waves of what the solver works on at once: a vector of systems for each
// thread, or two systems for each multiprocessor. Small grids get many waves, so that a round
// outweighs the cost of starting it.
int64_t slots_for(const Model& model, int64_t scenarios, Device device) {
  constexpr int64_t mebibyte = 1 << 20;
  const int64_t bytes = 8 * (model.jacobian.entries + 2 * int64_t{model.jacobian.size}) +
                        (3 * int64_t{sizeof(Phasor)} + 2) * model.network.bus_count +
                        model.network.branch_count + model.network.generator_count;
  int64_t wave = 8 * int64_t{threads()};
  int64_t wanted_bytes = threads() * mebibyte;
  int64_t most_bytes = 256 * mebibyte;
  if (device.is_cuda()) {
    wave = 2 * int64_t{gpu::Scope(device.index).backend(nullptr).multiprocessors};
    wanted_bytes = 256 * mebibyte;
    most_bytes = 2048 * mebibyte;
  }
  const int64_t slots = max_of<int64_t>(wanted_bytes / (wave * bytes), 1) * wave;
  return max_of<int64_t>(min_of(min_of(slots, most_bytes / bytes), scenarios), 1);
}

Slot take_slots(const Model& model, int64_t count, Memory& memory) {
  const int64_t buses = count * model.network.bus_count;
  const int64_t unknowns = count * model.jacobian.size;
  return {memory.take<Progress>(count),
          memory.take<Phasor>(buses),
          memory.take<Phasor>(buses),
          memory.take<Phasor>(buses),
          memory.take<Role>(buses),
          memory.take<bool>(buses),
          memory.take<bool>(count * model.network.branch_count),
          memory.take<bool>(count * model.network.generator_count),
          memory.take<bool>(count),
          memory.take<double>(count * model.jacobian.entries),
          memory.take<double>(unknowns),
          memory.take<double>(unknowns)};
}

}  // namespace

Solver::Solver(const Call& call, const Tables& tables, const Scenarios& scenarios,
               const Options& options, Memory& memory)
    : network(tables),
      call_(call),
      memory_(memory),
      forest_(network),
      jacobian_(network, options.reactive_limits || scenarios.generator_outages),
      plan_(jacobian_.analyze(network)),
      model_(upload(network, forest_, jacobian_, options, memory)),
      batch_{scenarios.count()},
      slot_count_(slots_for(model_, batch_.count, memory.device)),
      slots_(take_slots(model_, slot_count_, memory)),
      statuses_(memory.take<sparse::Status>(slot_count_)),
      errors_(memory.take<double>(slot_count_)) {
  if (batch_.count > 0) batch_.changes = changes_of(tables, network, forest_, scenarios, memory);
  if (scenarios.demand) batch_.demand = PerScenario<Complex128>(*scenarios.demand);
  if (scenarios.generation) batch_.generation = PerScenario<double>(*scenarios.generation);
}

void Solver::solve_intact(const Answers& answers) { run({.answers = answers}, {}); }

bool Solver::prepare_start() {
  auto* const voltage = memory_.take<Phasor>(network.bus_count);
  auto* const status = memory_.take<Status>(1);
  solve_intact({.voltage = {voltage, 0}, .status = {status, 0}});
  if (memory_.download(status, 1)[0] == Status::converged) batch_.intact = voltage;
  return batch_.intact != nullptr;
}

void Solver::solve_scenarios(const Answers& answers) {
  batch_.answers = answers;
  if (batch_.count > 0) run(batch_, progress);
}

Solver::System Solver::system_of(int64_t slots) const {
  const Device device = memory_.device;
  const Dims vectors{slots, jacobian_.size};
  return {
      {slots_.derivatives, {slots, jacobian_.entries}, device},
      {slots_.mismatch, vectors, device},
      {{slots_.step, vectors, device}, {statuses_, {slots}, device}, {errors_, {slots}, device}},
      {.tolerance = step_tolerance,
       .active = View(slots_.wants_step, {slots}, device),
       .keep_skipped = true,
       .recover = true}};
}

void Solver::run(const Batch& batch, const std::function<void(int64_t)>& report) {
  Round round{model_,
              batch,
              screen,
              slots_,
              min_of(slot_count_, batch.count),
              memory_.upload(std::vector<Counters>(1))};
  const auto [derivatives, mismatch, result, options] = system_of(round.slot_count);
  const Buffer workspace(memory_.device,
                         plan_.solve_workspace(derivatives, mismatch, result, options),
                         memory_.stream);
  for (; std::cmp_less(round.before.finished, batch.count); round.is_first = false) {
    call_.run({memory_.stream}, round);
    const Counters now = memory_.download(round.counters, 1)[0];
    const Counters before = std::exchange(round.before, now);
    if (now.violations_written > before.violations_claimed) {
      const auto count = static_cast<int64_t>(now.violations_written - before.violations_claimed);
      memory_.download(screen.violations, count, violations);
    }
    if (now.steps_wanted > before.steps_wanted)
      plan_.solve(derivatives, mismatch, result, options, {memory_.stream, workspace.workspace()});
    poll_interrupt();
    if (report && now.finished > before.finished) report(static_cast<int64_t>(now.finished));
  }
}

}  // namespace hotloop::grid

#include <algorithm>
#include <tuple>

#include "grid/arguments.hpp"
#include "grid/newton/solver.hpp"

namespace hotloop::grid {
namespace {

// With less room, scenarios that violate much would wait for the host to empty it.
constexpr int64_t usual_capacity = 1 << 18;

double or_unlimited(double limit) { return limit > 0 ? limit : infinity<double>; }

Screen screen_of(const Tables& tables, const HostNetwork& network, Rating rating, Memory& memory) {
  const auto column = static_cast<BranchColumn>(int(BranchColumn::rate_a) + int(rating));
  std::vector<double> ratings(network.branch_count, infinity<double>);
  for (int32_t row = 0; row < network.branch_count; ++row) {
    if (tables.from[row] != none) ratings[row] = or_unlimited(tables.branch.limit(row, column));
  }
  std::vector<Band> bands(network.bus_count);
  for (int32_t row = 0; row < network.bus_count; ++row) {
    if (network.buses[row].role == Role::dead) continue;
    bands[row] = {tables.bus.limit(row, BusColumn::vmin),
                  or_unlimited(tables.bus.limit(row, BusColumn::vmax))};
  }
  const auto zeros = [&](int32_t count) { return memory.upload(std::vector<uint64_t>(count)); };
  const int64_t capacity = usual_capacity + network.bus_count + network.branch_count;
  return {
      memory.upload(network.branches),  memory.upload(ratings),         memory.upload(bands),
      zeros(network.branch_count),      zeros(network.bus_count),       zeros(network.bus_count),
      memory.take<Violation>(capacity), static_cast<uint64_t>(capacity)};
}

void read_extremes(const Screen& screen, const HostNetwork& network, const Memory& memory,
                   Study& study) {
  for (const uint64_t bits : memory.download(screen.highest_flow, network.branch_count))
    study.highest_flow.push_back(bits_as<double>(bits));
  for (const uint64_t bits : memory.download(screen.lowest_voltage, network.bus_count))
    study.lowest_voltage.push_back(bits == 0 ? not_a_number<double> : bits_as<double>(~bits));
  for (const uint64_t bits : memory.download(screen.highest_voltage, network.bus_count))
    study.highest_voltage.push_back(bits == 0 ? not_a_number<double> : bits_as<double>(bits));
}

// The teams wrote them in any order, so ties are settled too.
void sort_worst_first(std::vector<Violation>& violations) {
  std::ranges::sort(violations, {}, [](const Violation& each) {
    return std::tuple(-std::abs(each.value - each.limit) / each.limit, each.contingency, each.kind,
                      each.element);
  });
}

}  // namespace

Study contingencies(const Case& grid, const Scenarios& scenarios, const StudyOptions& options,
                    Stream stream) {
  Call call("grid.contingencies");
  return call.on_heap([&] {
    const Tables tables(call, grid);
    Memory memory(options.device, stream);
    // An empty array on the study's device makes the call hold the others to that.
    call.reads("the study", View(nullptr, DType::uint8, {0}, {1}, options.device));
    check_scenarios(call, tables, scenarios, options.flow);
    if (options.rating != Rating::a && options.rating != Rating::b && options.rating != Rating::c)
      call.fail("rating must be a, b or c, got ", static_cast<int>(options.rating));
    call.refuse_capture(stream);

    Solver solver(call, tables, scenarios, options.flow, memory);
    solver.screen = screen_of(tables, solver.network, options.rating, memory);
    solver.progress = options.progress;
    if (!solver.prepare_start()) {
      call.fail("the power flow diverges even with no outage",
                options.flow.reactive_limits ? ", or cannot keep to the reactive limits" : "");
    }
    const int64_t count = scenarios.count();
    auto* const status = memory.take<Status>(count);
    auto* const lost_load = memory.take<double>(count);
    auto* const dead_buses = memory.take<int32_t>(count);
    solver.solve_scenarios({.status = {status, sizeof *status},
                            .lost_load = {lost_load, sizeof *lost_load},
                            .dead_buses = {dead_buses, sizeof *dead_buses}});

    Study study{.status = memory.download(status, count),
                .lost_load = memory.download(lost_load, count),
                .dead_buses = memory.download(dead_buses, count),
                .violations = std::move(solver.violations)};
    sort_worst_first(study.violations);
    read_extremes(solver.screen, solver.network, memory, study);
    return study;
  });
}

}  // namespace hotloop::grid

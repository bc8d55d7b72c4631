#include "grid/arguments.hpp"
#include "grid/newton/solver.hpp"

namespace hotloop::grid {

void power_flow(const Case& grid, const Scenarios& scenarios, const Flow& flow,
                const Options& options, Stream stream) {
  Call call("grid.power_flow");
  call.on_heap([&] {
    const Tables tables(call, grid);
    check_scenarios(call, tables, scenarios, options);
    const int64_t count = scenarios.count();
    call.writes("voltage", flow.voltage)
        .dtype({DType::complex128})
        .shape({count, tables.bus.rows()})
        .contiguous_rows();
    call.writes("status", flow.status).dtype({DType::int32}).shape({count});
    call.writes("iterations", flow.iterations).dtype({DType::int32}).shape({count});
    call.writes("lost_load", flow.lost_load).dtype({DType::float64}).shape({count});
    call.refuse_capture(stream);
    if (count == 0) return;

    Memory memory(call.device(), stream);
    Solver solver(call, tables, scenarios, options, memory);
    const Answers answers{SpacedSink(flow.voltage), SpacedSink(flow.status),
                          SpacedSink(flow.iterations), SpacedSink(flow.lost_load)};
    if (!scenarios.demand && !scenarios.generation && !scenarios.outages &&
        !scenarios.generator_outages)
      return solver.solve_intact(answers);
    solver.prepare_start();
    solver.solve_scenarios(answers);
  });
}

}  // namespace hotloop::grid

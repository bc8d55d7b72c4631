#include "grid/branch_power.hpp"
#include "grid/arguments.hpp"

namespace hotloop::grid {

void branch_power(const Case& grid, const std::optional<Outages>& outages, const View& voltage,
                  const MutableView& out, Stream stream) {
  Call call("grid.branch_power");
  call.on_heap([&] {
    const Tables tables(call, grid);
    call.reads("voltage", voltage)
        .dtype({DType::complex128})
        .rank(2, "[batch, buses]")
        .shape({voltage.shape[0], tables.bus.rows()})
        .contiguous_rows();
    const int64_t count = voltage.shape[0];
    call.writes("out", out).dtype({DType::complex128}).shape({count, tables.branch.rows(), 2});
    if (outages && outages->size() != 1 && std::ssize(*outages) != count)
      call.fail("outages has ", outages->size(), " scenarios, but voltage has ", count);
    check_rows(call, "outages", outages, tables.branch.rows(), "branches");
    call.refuse_capture(stream);
    if (out.size() == 0) return;

    const HostNetwork network(tables);
    Memory memory(call.device(), stream);
    const Changes changes =
        changes_of(tables, network, Forest(network), {.outages = outages}, memory);
    call.run({stream},
             BranchPower{memory.upload(network.branches), network.branch_count, network.base_mva,
                         changes, count, SpacedSource(voltage), elements_of(out)});
  });
}

}  // namespace hotloop::grid

#include "grid/model/tables.hpp"

#include <algorithm>
#include <iomanip>

namespace hotloop::grid {
namespace {

// The Jacobian has up to 8 entries for a branch and 4 for a bus, and sparse takes 2^29.
constexpr int64_t most_rows = int64_t{1} << 25;

template <class Column>
int32_t find_bus(const std::vector<std::pair<double, int32_t>>& buses, const Table<Column>& table,
                 int32_t row, Column column) {
  table.require_finite(row, {column});
  const double number = table(row, column);
  const auto found = std::ranges::lower_bound(buses, std::pair(number, 0));
  if (found == buses.end() || found->first != number)
    table.refuse(row, "names bus ", std::setprecision(15), number, ", which is not in mpc.bus");
  return found->second;
}

}  // namespace

template <class Column>
Table<Column>::Table(const Call& call, const char* name, const View& view, Column last)
    : call_(call), name_(name), view_(view) {
  Call(call.operation()).reads(name, view).dtype({DType::float64}).rank(2, "[rows, columns]");
  if (view.device.is_cuda()) call.fail(name, " must be on the cpu, got ", view.device);
  if (const int needed = static_cast<int>(last) + 1; view.shape[1] < needed)
    call.fail("mpc.", name, " has ", view.shape[1], " columns, and needs ", needed);
  if (view.shape[0] > most_rows)
    call.fail("mpc.", name, " has more than the limit of ", most_rows, " rows");
}

Tables::Tables(const Call& call, const Case& grid)
    : base_mva(grid.base_mva),
      bus(call, "bus", grid.bus, BusColumn::vmin),
      gen(call, "gen", grid.gen, GenColumn::pmin),
      branch(call, "branch", grid.branch, BranchColumn::status) {
  if (base_mva <= 0 || !is_finite(base_mva))
    call.fail("mpc.baseMVA must be a positive number, got ", base_mva);
  const Numbered buses = check_buses();
  check_generators(buses);
  check_branches(buses);
  const auto regulates = [&](int32_t at) { return at != none && type_of(at) != BusType::pq; };
  if (std::ranges::none_of(bus_of_gen, regulates))
    call.fail("no generator is in service at a reference or PV bus");
}

Tables::Numbered Tables::check_buses() const {
  using enum BusColumn;
  Numbered numbered;
  for (int32_t row = 0; row < bus.rows(); ++row) {
    bus.require_finite(row, {bus_i, pd, qd});
    const double number = bus(row, bus_i);
    if (number < 0 || number != std::floor(number))
      bus.refuse(row, "has a bus number that is negative or not whole");
    numbered.emplace_back(number, row);
    if (const double kind = bus(row, type); kind != 1 && kind != 2 && kind != 3 && kind != 4)
      bus.refuse(row, "has a type other than 1 to 4");
    if (type_of(row) == BusType::isolated) continue;
    bus.require_finite(row, {gs, bs, vm, va});
    if (bus(row, vm) <= 0) bus.refuse(row, "has no positive voltage to start from");
  }
  std::ranges::sort(numbered);
  const auto twin = std::ranges::adjacent_find(numbered, {}, &Numbered::value_type::first);
  if (twin != numbered.end())
    bus.refuse(twin[1].second, "has the same bus number as row ", twin->second + 1);
  return numbered;
}

void Tables::check_generators(const Numbered& buses) {
  for (int32_t row = 0; row < gen.rows(); ++row) {
    const int32_t at = find_bus(buses, gen, row, GenColumn::bus);
    gen.require_finite(row, {GenColumn::status});
    const bool runs = gen(row, GenColumn::status) > 0 && type_of(at) != BusType::isolated;
    bus_of_gen.push_back(runs ? at : none);
    if (!runs) continue;
    gen.require_finite(row, {GenColumn::pg, GenColumn::qg, GenColumn::vg});
    if (type_of(at) != BusType::pq && gen(row, GenColumn::vg) <= 0)
      gen.refuse(row, "has no positive voltage to hold");
  }
}

void Tables::check_branches(const Numbered& buses) {
  using enum BranchColumn;
  for (int32_t row = 0; row < branch.rows(); ++row) {
    const int32_t first = find_bus(buses, branch, row, f_bus);
    const int32_t second = find_bus(buses, branch, row, t_bus);
    branch.require_finite(row, {status});
    const bool is_closed = branch(row, status) != 0 && type_of(first) != BusType::isolated &&
                           type_of(second) != BusType::isolated;
    from.push_back(is_closed ? first : none);
    to.push_back(is_closed ? second : none);
    if (!is_closed) continue;
    branch.require_finite(row, {r, x, b, tap, shift});
    if (branch(row, r) == 0 && branch(row, x) == 0) branch.refuse(row, "has no impedance");
  }
}

void check(const Case& grid) {
  const Call call("grid.check");
  call.on_heap([&] { const Tables checked(call, grid); });
}

}  // namespace hotloop::grid

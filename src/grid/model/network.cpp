#include "grid/model/network.hpp"

#include <algorithm>
#include <numbers>
#include <numeric>
#include <utility>

#include "grid/model/tables.hpp"

namespace hotloop::grid {
namespace {

constexpr double radians_per_degree = std::numbers::pi / 180;

// A pi section, with an ideal transformer at its from end.
Branch branch_of(const Tables& tables, int32_t row, Phasor turn) {
  using enum BranchColumn;
  if (tables.from[row] == none) return {};
  const auto cell = [&](BranchColumn column) { return tables.branch(row, column); };
  const Phasor impedance{cell(r), cell(x)};
  const Phasor series = impedance.conjugate() * (1 / impedance.squared_length());
  const Phasor own = series + Phasor{0, cell(b) / 2};
  const Phasor inverse_ratio = cell(tap) == 0 ? turn : turn * (1 / cell(tap));
  return {{own * inverse_ratio.squared_length(), series * inverse_ratio.conjugate() * -1,
           tables.to[row], row},
          {own, series * inverse_ratio * -1, tables.from[row], row}};
}

// A counting sort, which keeps each bus's items in their order.
template <class T>
void group_by_bus(int32_t buses, const std::vector<std::pair<int32_t, T>>& items,
                  std::vector<int32_t>& start, std::vector<T>& grouped) {
  start.resize(buses + 1);
  for (const auto& [bus, item] : items) ++start[bus + 1];
  std::partial_sum(start.begin(), start.end(), start.begin());
  std::vector<int32_t> cursor = start;
  grouped.resize(items.size());
  for (const auto& [bus, item] : items) grouped[cursor[bus]++] = item;
}

void add_branches(const Tables& tables, HostNetwork& network) {
  std::vector<std::pair<int32_t, End>> ends;
  for (int32_t row = 0; row < network.branch_count; ++row) {
    const Phasor turn = network.shifts.emplace_back(
        Phasor::polar(1, -tables.branch(row, BranchColumn::shift) * radians_per_degree));
    const Branch& branch = network.branches.emplace_back(branch_of(tables, row, turn));
    if (tables.from[row] == none) continue;
    for (End end : {branch.from, branch.to}) {
      const int32_t bus = tables.from[row] + tables.to[row] - end.other;
      if (end.other == bus) end.own += std::exchange(end.mutual, {});
      ends.emplace_back(bus, end);
    }
  }
  group_by_bus(network.bus_count, ends, network.end_start, network.ends);
  for (int32_t bus = 0; bus < network.bus_count; ++bus) {
    std::ranges::sort(network.ends.begin() + network.end_start[bus],
                      network.ends.begin() + network.end_start[bus + 1], {},
                      [](const End& end) { return std::pair(end.other, end.branch); });
  }
}

void add_generators(const Tables& tables, HostNetwork& network) {
  using enum GenColumn;
  std::vector<std::pair<int32_t, Generator>> running;
  for (int32_t row = 0; row < network.generator_count; ++row) {
    if (tables.bus_of_gen[row] == none) continue;
    const auto per_unit = [&](GenColumn of) { return tables.gen(row, of) / tables.base_mva; };
    const Phasor power = Phasor{tables.gen(row, pg), tables.gen(row, qg)} * (1 / tables.base_mva);
    running.emplace_back(tables.bus_of_gen[row], Generator{power, tables.gen(row, vg),
                                                           per_unit(qmin), per_unit(qmax), row});
  }
  group_by_bus(network.bus_count, running, network.generator_start, network.generators);
}

void add_buses(const Tables& tables, HostNetwork& network) {
  using enum BusColumn;
  for (int32_t row = 0; row < network.bus_count; ++row) {
    const auto cell = [&](BusColumn column) { return tables.bus(row, column); };
    const BusType kind = tables.type_of(row);
    const Role role = kind == BusType::pq || network.generators_at(row).empty() ? Role::load
                      : kind == BusType::pv                                     ? Role::generator
                                                                                : Role::reference;
    const Phasor shunt = Phasor{cell(gs), cell(bs)} * (1 / tables.base_mva);
    network.buses.push_back({Phasor{cell(pd), cell(qd)}, shunt, shunt, role});
    network.stored.push_back(Phasor::polar(cell(vm), cell(va) * radians_per_degree));
  }
}

void sum_admittances(HostNetwork& network) {
  std::vector<Link>& links = network.links;
  network.link_start.push_back(0);
  for (int32_t bus = 0; bus < network.bus_count; ++bus) {
    for (int32_t i = network.end_start[bus]; i < network.end_start[bus + 1]; ++i) {
      const End& end = network.ends[i];
      network.buses[bus].own += end.own;
      if (end.other == bus) continue;
      if (links.empty() || links.back().bus != bus || links.back().other != end.other)
        links.push_back({{}, bus, end.other, i, 0});
      links.back().mutual += end.mutual;
      ++links.back().end_count;
    }
    network.link_start.push_back(static_cast<int32_t>(links.size()));
  }
  network.link_count = network.link_start.back();
}

// An isolated bus is an island with no generator.
void settle_islands(HostNetwork& network) {
  std::vector<bool> is_reached(network.bus_count);
  std::vector<int32_t> island;
  for (int32_t first = 0; first < network.bus_count; ++first) {
    if (is_reached[first]) continue;
    is_reached[first] = true;
    island.assign(1, first);
    for (std::size_t i = 0; i < island.size(); ++i) {
      for (const End& end : network.ends_at(island[i])) {
        if (!is_reached[end.other]) island.push_back(end.other);
        is_reached[end.other] = true;
      }
    }
    const auto role_of = [&](int32_t bus) -> Role& { return network.buses[bus].role; };
    const auto claim = [&](int32_t bus) { return std::pair(role_of(bus), -bus); };
    if (Role& best = role_of(std::ranges::max(island, {}, claim)); best != Role::load) {
      best = Role::reference;
    } else {
      for (const int32_t bus : island) role_of(bus) = Role::dead;
    }
  }
}

}  // namespace

HostNetwork::HostNetwork(const Tables& tables) {
  base_mva = tables.base_mva;
  bus_count = tables.bus.rows();
  generator_count = tables.gen.rows();
  branch_count = tables.branch.rows();
  add_branches(tables, *this);
  add_generators(tables, *this);
  add_buses(tables, *this);
  sum_admittances(*this);
  settle_islands(*this);
}

}  // namespace hotloop::grid

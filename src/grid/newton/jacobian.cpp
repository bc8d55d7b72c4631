#include "grid/newton/jacobian.hpp"

namespace hotloop::grid {
namespace {

BusRows scales_of(const HostNetwork& network, int32_t bus) {
  Phasor own = network.buses[bus].shunt;
  double total = 0;
  for (const End& end : network.ends_at(bus)) {
    own += end.own;
    total += end.own.length();
  }
  BusRows rows{};
  rows.turn = own.squared_length() > 0 ? own.direction().times_j() : Phasor{1, 0};
  rows.rounding = 4 * epsilon<double> * total;
  return rows;
}

}  // namespace

HostJacobian::HostJacobian(const HostNetwork& network, bool frees_generators) {
  for (int32_t bus = 0; bus < network.bus_count; ++bus) {
    const Role role = network.buses[bus].role;
    BusRows& own = rows.emplace_back(scales_of(network, bus));
    own.first_unknown = size;
    own.unknowns = role == Role::dead ? 0 : role == Role::load || frees_generators ? 2 : 1;
    size += own.unknowns;
  }
  for (int32_t bus = 0; BusRows& own : rows) {
    own.first_value = entries;
    own.length = own.unknowns;
    const std::span<const End> ends = network.ends_at(bus);
    for (const End& end : ends) {
      const bool is_last = &end == &ends.back() || (&end)[1].other != end.other;
      own.length +=
          columns_after.emplace_back(is_last && end.other != bus ? rows[end.other].unknowns : 0);
    }
    entries += own.unknowns * own.length;
    ++bus;
  }
}

// The sample is the identity, which puts the pivots on the diagonal.
sparse::Plan HostJacobian::analyze(const HostNetwork& network) const {
  std::vector<int32_t> indptr{0};
  std::vector<int32_t> indices;
  std::vector<double> sample(entries);
  const auto add_columns = [&](int32_t bus, int32_t count) {
    for (int32_t i = 0; i < count; ++i) indices.push_back(rows[bus].first_unknown + i);
  };
  for (int32_t bus = 0; bus < network.bus_count; ++bus) {
    for (int32_t row = 0; row < rows[bus].unknowns; ++row) {
      sample[indices.size() + row] = 1;
      add_columns(bus, rows[bus].unknowns);
      for (int32_t i = network.end_start[bus]; i < network.end_start[bus + 1]; ++i)
        add_columns(network.ends[i].other, columns_after[i]);
      indptr.push_back(static_cast<int32_t>(indices.size()));
    }
  }
  return sparse::analyze({indptr.data(), {size + 1}}, {indices.data(), {entries}},
                         {sample.data(), {entries}});
}

}  // namespace hotloop::grid

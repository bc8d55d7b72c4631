#include "grid/newton/jacobian.hpp"

namespace hotloop::grid {
namespace {

BusRows scales_of(const HostNetwork& network, int32_t bus) {
  const Phasor own = network.buses[bus].own;
  BusRows rows{};
  rows.turn = own.squared_length() > 0 ? own.direction().times_j() : Phasor{1, 0};
  for (const End& end : network.ends_at(bus))
    rows.rounding += 4 * epsilon<double> * end.own.length();
  return rows;
}

}  // namespace

HostJacobian::HostJacobian(const HostNetwork& network, bool frees_generators) {
  for (int32_t bus = 0; bus < network.bus_count; ++bus) {
    const Role role = network.buses[bus].role;
    BusRows& added = rows.emplace_back(scales_of(network, bus));
    added.first_unknown = size;
    added.own.columns = role == Role::dead ? 0 : role == Role::load || frees_generators ? 2 : 1;
    size += added.own.columns;
  }
  for (int32_t bus = 0; bus < network.bus_count; ++bus) {
    const int32_t count = rows[bus].own.columns;
    int32_t length = count;
    for (const Link& link : network.links_at(bus)) length += rows[link.other].own.columns;
    int32_t next = entries;
    const auto take = [&](int32_t other) {
      const Cells taken{next, count == 2 ? next + length : none, rows[other].own.columns};
      next += taken.columns;
      return taken;
    };
    rows[bus].own = take(bus);
    for (const Link& link : network.links_at(bus)) cells.push_back(take(link.other));
    entries += count * length;
  }
}

// The sample is the identity, which puts the pivots on the diagonal.
sparse::Plan HostJacobian::analyze(const HostNetwork& network) const {
  std::vector<int32_t> indptr{0};
  std::vector<int32_t> indices;
  std::vector<double> sample(entries);
  const auto add_columns = [&](int32_t bus) {
    for (int32_t i = 0; i < rows[bus].own.columns; ++i)
      indices.push_back(rows[bus].first_unknown + i);
  };
  for (int32_t bus = 0; bus < network.bus_count; ++bus) {
    for (int32_t row = 0; row < rows[bus].own.columns; ++row) {
      sample[indices.size() + row] = 1;
      add_columns(bus);
      for (const Link& link : network.links_at(bus)) add_columns(link.other);
      indptr.push_back(static_cast<int32_t>(indices.size()));
    }
  }
  return sparse::analyze({indptr.data(), {size + 1}}, {indices.data(), {entries}},
                         {sample.data(), {entries}});
}

}  // namespace hotloop::grid

#include "grid/model/forest.hpp"

namespace hotloop::grid {

Forest::Forest(const HostNetwork& network)
    : place_of(network.bus_count, none),
      below(network.branch_count, none),
      flat_start(network.bus_count) {
  struct Visit {
    int32_t place;
    int32_t branch;  // That it was reached by.
    int32_t next_end;
    int32_t highest;  // The least place that a chord reaches from its subtree.
  };
  std::vector<Visit> path;
  const auto reach = [&](int32_t bus, int32_t branch, Phasor start) {
    const auto place = static_cast<int32_t>(nodes.size());
    nodes.push_back({bus, path.empty() ? place : path.front().place, none});
    path.push_back({place, branch, network.end_start[bus], place});
    place_of[bus] = place;
    flat_start[bus] = start;
    if (branch != none) below[branch] = place;
  };

  for (int32_t root = 0; root < network.bus_count; ++root) {
    if (network.buses[root].role == Role::reference && place_of[root] == none)
      reach(root, none, network.stored[root].direction());
    while (!path.empty()) {
      Visit& visit = path.back();
      const int32_t bus = nodes[visit.place].bus;
      if (visit.next_end < network.end_start[bus + 1]) {
        const End& end = network.ends[visit.next_end++];
        if (const int32_t other = place_of[end.other]; other == none) {
          reach(end.other, end.branch, flat_start[bus] * network.shift_from(bus, end.branch));
        } else if (other < visit.place && end.branch != visit.branch) {
          chords.push_back({other, visit.place, end.branch});
          visit.highest = min_of(visit.highest, other);
        }
        continue;
      }
      const Visit done = visit;
      path.pop_back();
      nodes[done.place].end = static_cast<int32_t>(nodes.size());
      nodes[done.place].hangs_by_bridge = done.highest == done.place;
      if (!path.empty()) path.back().highest = min_of(path.back().highest, done.highest);
    }
  }
}

}  // namespace hotloop::grid

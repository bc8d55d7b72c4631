// A grid in per unit, as the iteration reads it. Every scenario shares it.
//
// No scenario has an admittance matrix of its own. Each bus also lists the ends of its branches,
// and the few buses that have lost one sum their rows afresh from those.
#pragma once

#include <span>
#include <vector>

#include "grid/model/phasor.hpp"

namespace hotloop::grid {

class Tables;

inline constexpr int32_t none = -1;

/// Which of a bus's angle and magnitude are unknown, and so which of its powers are scheduled.
/// Roles are compared: the real power is scheduled up to `generator`, the reactive up to `limited`.
enum class Role : std::uint8_t {
  load,       ///< Both: a PQ bus.
  limited,    ///< Both, now that its generators are at their reactive limits.
  generator,  ///< The angle: a PV bus.
  reference,  ///< Neither.
  dead,       ///< Neither, and its voltage is 0.
};

struct Bus {
  Phasor demand;  ///< In MVA, so that lost load is summed as it was given.
  Phasor shunt;
  Phasor own;  ///< Its diagonal entry of the admittance matrix.
  Role role;   ///< With no outage.
};

struct Generator {
  Phasor power;
  double setpoint;
  double least_reactive;
  double most_reactive;
  int32_t row;
};

/// The current that enters a branch at one end is own * V(this bus) + mutual * V(other).
struct End {
  Phasor own;
  Phasor mutual;
  int32_t other;
  int32_t branch;

  HOTLOOP_INLINE Phasor power(Phasor here, Phasor there) const {
    return here * (own * here + mutual * there).conjugate();
  }
};

/// An entry of the admittance matrix off its diagonal: the sum over parallel branches' ends.
struct Link {
  Phasor mutual;
  int32_t bus;
  int32_t other;
  int32_t first_end;
  int32_t end_count;
};

/// Out of service, it joins bus 0 to itself with no admittance.
struct Branch {
  End from;
  End to;

  struct Powers {
    Phasor from;
    Phasor to;
  };

  template <class Voltage>
  HOTLOOP_INLINE Powers powers(const Voltage* voltage) const {
    const Phasor at_from = voltage[to.other];
    const Phasor at_to = voltage[from.other];
    return {from.power(at_from, at_to), to.power(at_to, at_from)};
  }
};

/// The host builds these structures with vectors, and a team gets them with pointers.
template <class T>
using Owned = std::vector<T>;
template <class T>
using Pointer = const T*;

template <template <class> class Array>
struct BasicNetwork {
  double base_mva = 0;
  int32_t bus_count = 0;
  int32_t generator_count = 0;  ///< The table's rows, in service or not; and so is the next.
  int32_t branch_count = 0;
  int32_t link_count = 0;

  Array<Bus> buses;
  Array<Phasor> stored;       ///< [buses] The case's voltages.
  Array<int32_t> end_start;   ///< [buses + 1]
  Array<End> ends;            ///< Those in service, by bus and then by the other bus.
  Array<int32_t> link_start;  ///< [buses + 1]
  Array<Link> links;
  Array<int32_t> generator_start;  ///< [buses + 1]
  Array<Generator> generators;     ///< Those in service, by bus and then by row.
};

using Network = BasicNetwork<Pointer>;

struct HostNetwork : BasicNetwork<Owned> {
  /// Every island gets a reference bus if it has a PV bus, and is otherwise dead.
  explicit HostNetwork(const Tables& tables);

  std::span<const End> ends_at(int32_t bus) const {
    return {ends.begin() + end_start[bus], ends.begin() + end_start[bus + 1]};
  }

  std::span<const Link> links_at(int32_t bus) const {
    return {links.begin() + link_start[bus], links.begin() + link_start[bus + 1]};
  }

  std::span<const Generator> generators_at(int32_t bus) const {
    return {generators.begin() + generator_start[bus],
            generators.begin() + generator_start[bus + 1]};
  }

  /// The turn that a branch's transformer gives a voltage, on its way from one end to the other.
  Phasor shift_from(int32_t bus, int32_t branch) const {
    return branches[branch].to.other == bus ? shifts[branch] : shifts[branch].conjugate();
  }

  std::vector<Branch> branches;
  std::vector<Phasor> shifts;  ///< Each branch's, starting at its from end.
};

}  // namespace hotloop::grid

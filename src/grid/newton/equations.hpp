// Newton's method on the power-flow equations, as in Tinney and Hart, "Power flow solution by
// Newton's method" (1967). Bus i sends S(i) = V(i) conj(sum of Y(i, k) V(k)) into the network, and
// that must be its scheduled power. Call each term of that sum T(i, k). Then
//
//   dS(i) / d log|V(k)| = T(i, k)         and for k = i,   S(i) + T(i, i)
//   dS(i) / d angle(k)  = -j T(i, k)                     j (S(i) - T(i, i))
//
// so no trigonometry is needed but in the step. For the sums, a member takes a bus. For the
// derivatives it takes a link, so that a warp's loads and stores are side by side.
#pragma once

#include "grid/newton/batch.hpp"

namespace hotloop::grid {

template <class Team>
struct Equations {
  const Model& model;
  const Slot& slot;

  /// Sets the slot's `injected`, and returns the greatest mismatch. It is infinite for a NaN, or
  /// for a live bus with no voltage, which balances no power whatever current it takes.
  HOTLOOP_INLINE double greatest_mismatch() const {
    const Network& network = model.network;
    double greatest = 0;
    each<Team>(network.bus_count, [&](int32_t bus) {
      const Role role = slot.role[bus];
      if (role == Role::dead) return;
      const bool lacks_branch = slot.lacks_branch[bus];
      const Phasor voltage = slot.voltage[bus];
      Phasor current = own(bus) * voltage;
      for (int32_t i = network.link_start[bus]; i < network.link_start[bus + 1]; ++i)
        current += mutual(network.links[i], lacks_branch) * slot.voltage[network.links[i].other];
      const Phasor injected = slot.injected[bus] = voltage * current.conjugate();
      const Phasor miss = slot.scheduled[bus] - injected;
      const double size = max_of(role <= Role::generator ? std::abs(miss.re) : 0,
                                 role <= Role::limited ? std::abs(miss.im) : 0);
      const double excess =
          size - model.jacobian.rows[bus].rounding + zero_if_finite(miss.re + miss.im);
      const bool is_shorted = voltage.squared_length() < least_voltage * least_voltage;
      greatest = max_of(greatest, is_shorted ? infinity<double> : min_of(infinity<double>, excess));
    });
    return team_max<Team>(greatest);
  }

  /// Writes the linear system for a step. `injected` must be up to date.
  HOTLOOP_INLINE void linearise() const {
    each<Team>(model.network.bus_count, [&](int32_t bus) { linearise_bus(bus); });
    each<Team>(model.network.link_count, [&](int32_t link) { linearise_link(link); });
  }

  HOTLOOP_INLINE void take_step() const {
    each<Team>(model.network.bus_count, [&](int32_t bus) {
      const Role role = slot.role[bus];
      if (role > Role::generator) return;
      const double* const step = slot.step + model.jacobian.rows[bus].first_unknown;
      const double growth = role == Role::generator ? 0 : step[1];
      slot.voltage[bus] = slot.voltage[bus] * Phasor::polar(1 + growth, step[0]);
    });
    Team::sync();
  }

 private:
  static constexpr double least_voltage = 1e-4;

  HOTLOOP_INLINE Phasor own(int32_t bus) const {
    const Network& network = model.network;
    if (!slot.lacks_branch[bus]) return network.buses[bus].own;
    Phasor sum = network.buses[bus].shunt;
    for (int32_t i = network.end_start[bus]; i < network.end_start[bus + 1]; ++i) {
      if (!slot.branch_out[network.ends[i].branch]) sum += network.ends[i].own;
    }
    return sum;
  }

  HOTLOOP_INLINE Phasor mutual(const Link& link, bool lacks_branch) const {
    if (!lacks_branch) return link.mutual;
    Phasor sum{};
    for (int32_t i = link.first_end; i < link.first_end + link.end_count; ++i) {
      if (!slot.branch_out[model.network.ends[i].branch]) sum += model.network.ends[i].mutual;
    }
    return sum;
  }

  HOTLOOP_INLINE Phasor turn_of(int32_t bus, Role role) const {
    return role <= Role::limited ? model.jacobian.rows[bus].turn : Phasor{1, 0};
  }

  /// A complex power's parts, with `otherwise` in place of those that the role leaves free.
  HOTLOOP_INLINE static Phasor scheduled_parts(Role role, Phasor power, Phasor otherwise = {}) {
    return {role <= Role::generator ? power.re : otherwise.re,
            role <= Role::limited ? power.im : otherwise.im};
  }

  HOTLOOP_INLINE void put(Cells cells, Phasor by_angle, Phasor by_magnitude) const {
    if (cells.columns == 0) return;
    slot.derivatives[cells.real] = by_angle.re;
    if (cells.columns == 2) slot.derivatives[cells.real + 1] = by_magnitude.re;
    if (cells.reactive == none) return;
    slot.derivatives[cells.reactive] = by_angle.im;
    if (cells.columns == 2) slot.derivatives[cells.reactive + 1] = by_magnitude.im;
  }

  HOTLOOP_INLINE void linearise_link(int32_t number) const {
    const Link link = model.network.links[number];
    const Role role = slot.role[link.bus];
    const Phasor current = mutual(link, slot.lacks_branch[link.bus]) * slot.voltage[link.other];
    const Phasor term = turn_of(link.bus, role) * slot.voltage[link.bus] * current.conjugate();
    put(model.jacobian.cells[number], scheduled_parts(role, {term.im, -term.re}),
        scheduled_parts(role, term));
  }

  HOTLOOP_INLINE void linearise_bus(int32_t bus) const {
    const BusRows& rows = model.jacobian.rows[bus];
    const Role role = slot.role[bus];
    const Phasor turn = turn_of(bus, role);
    const Phasor injected = role == Role::dead ? Phasor{} : turn * slot.injected[bus];
    const Phasor term = turn * own(bus).conjugate() * slot.voltage[bus].squared_length();
    put(rows.own, scheduled_parts(role, (injected - term).times_j(), {1, 0}),
        scheduled_parts(role, injected + term, {0, 1}));
    const Phasor miss = scheduled_parts(role, turn * slot.scheduled[bus] - injected);
    if (rows.own.columns > 0) slot.mismatch[rows.first_unknown] = miss.re;
    if (rows.own.columns > 1) slot.mismatch[rows.first_unknown + 1] = miss.im;
  }
};

}  // namespace hotloop::grid

// Newton's method on the power-flow equations, as in Tinney and Hart, "Power flow solution by
// Newton's method" (1967). Bus i sends S(i) = V(i) conj(sum of Y(i, k) V(k)) into the network, and
// that must be its scheduled power. Call each term of that sum T(i, k). Then
//
//   dS(i) / d log|V(k)| = T(i, k)         and for k = i,   S(i) + T(i, i)
//   dS(i) / d angle(k)  = -j T(i, k)                     j (S(i) - T(i, i))
//
// so no trigonometry is needed but in the step. A member takes a bus, and writes only its rows.
#pragma once

#include "grid/newton/batch.hpp"

namespace hotloop::grid {

template <class Team>
struct Equations {
  const Model& model;
  const Slot& slot;

  /// Sets the slot's `injected`, and returns the greatest mismatch. It is infinite for a NaN.
  HOTLOOP_INLINE double greatest_mismatch() const {
    const Network& network = model.network;
    double greatest = 0;
    each<Team>(network.bus_count, [&](int32_t bus) {
      const Role role = slot.role[bus];
      if (role == Role::dead) return;
      Phasor own = network.buses[bus].shunt;
      Phasor current{};
      for (int32_t i = network.end_start[bus]; i < network.end_start[bus + 1]; ++i) {
        const End& end = network.ends[i];
        if (slot.branch_out[end.branch]) continue;
        own += end.own;
        current += end.mutual * slot.voltage[end.other];
      }
      const Phasor voltage = slot.voltage[bus];
      const Phasor injected = slot.injected[bus] = voltage * (current + own * voltage).conjugate();
      const Phasor miss = slot.scheduled[bus] - injected;
      const double size = max_of(role <= Role::generator ? std::abs(miss.re) : 0,
                                 role <= Role::limited ? std::abs(miss.im) : 0);
      const double excess =
          size - model.jacobian.rows[bus].rounding + zero_if_finite(miss.re + miss.im);
      greatest = max_of(greatest, min_of(infinity<double>, excess));
    });
    return team_max<Team>(greatest);
  }

  /// Writes the linear system for a step. `injected` must be up to date.
  HOTLOOP_INLINE void linearise() const {
    each<Team>(model.network.bus_count, [&](int32_t bus) { linearise(bus); });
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
  HOTLOOP_INLINE void linearise(int32_t bus) const {
    const Network& network = model.network;
    const BusRows rows = model.jacobian.rows[bus];
    if (rows.unknowns == 0) return;
    const Role role = slot.role[bus];
    const bool has_real = role <= Role::generator;
    const bool has_reactive = role <= Role::limited;
    double* const real = slot.derivatives + rows.first_value;
    double* const reactive = real + rows.length;
    const auto put = [&](int32_t column, int32_t count, Phasor by_angle, Phasor by_magnitude) {
      real[column] = has_real ? by_angle.re : 0;
      if (count > 1) real[column + 1] = has_real ? by_magnitude.re : 0;
      if (rows.unknowns == 1) return;
      reactive[column] = has_reactive ? by_angle.im : 0;
      if (count > 1) reactive[column + 1] = has_reactive ? by_magnitude.im : 0;
    };

    const Phasor turn = has_reactive ? rows.turn : Phasor{1, 0};
    const Phasor turned = turn * slot.voltage[bus];
    Phasor own = network.buses[bus].shunt;
    Phasor mutual{};  // Parallel branches share their entries.
    int32_t column = rows.unknowns;
    for (int32_t i = network.end_start[bus]; i < network.end_start[bus + 1]; ++i) {
      const End& end = network.ends[i];
      if (!slot.branch_out[end.branch]) own += end.own, mutual += end.mutual;
      const int32_t count = model.jacobian.columns_after[i];
      if (count == 0) continue;
      const Phasor term = turned * (mutual * slot.voltage[end.other]).conjugate();
      put(column, count, {term.im, -term.re}, term);
      column += count;
      mutual = {};
    }

    const Phasor injected = has_real ? turn * slot.injected[bus] : Phasor{};
    const Phasor term = turned * (own * slot.voltage[bus]).conjugate();
    put(0, rows.unknowns, (injected - term).times_j(), injected + term);
    const Phasor miss = turn * slot.scheduled[bus] - injected;
    slot.mismatch[rows.first_unknown] = has_real ? miss.re : 0;
    if (!has_real) real[0] = 1;
    if (rows.unknowns == 1) return;
    slot.mismatch[rows.first_unknown + 1] = has_reactive ? miss.im : 0;
    if (!has_reactive) reactive[1] = 1;
  }
};

}  // namespace hotloop::grid

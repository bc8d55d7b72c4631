// A scenario in its slot: the roles and schedules of its buses, where its voltages start, and how
// reactive limits change those. Each function ends with a barrier.
#pragma once

#include "grid/newton/batch.hpp"

namespace hotloop::grid {

template <class Team>
class Scenario {
 public:
  /// Every member has a copy of `progress`, and changes it in the same way.
  HOTLOOP_INLINE Scenario(const Model& model, const Batch& batch, const Slot& slot,
                          Progress& progress)
      : model_(model), batch_(batch), slot_(slot), progress_(progress) {}

  HOTLOOP_INLINE void begin() const {
    const ChangeList changes = batch_.changes.of(progress_.scenario);
    take_out(changes);
    const Phasor* const start = start_for(changes);
    each<Team>(network().bus_count, [&](int32_t bus) { begin_bus(bus, start[bus]); });
    Team::sync();
    for (const Change change : changes) apply(change);
    Team::sync();

    int32_t references = 0;
    int32_t last = none;
    each<Team>(network().bus_count, [&](int32_t bus) {
      if (slot_.role[bus] != Role::reference) return;
      ++references;
      last = bus;
    });
    last = team_max<Team>(last);
    if (last != none) progress_.reference_direction = slot_.voltage[last].direction();
    progress_.sole_reference = team_sum<Team>(references) == 1 ? last : none;
  }

  enum class Limits : std::uint8_t { hold, moved, cannot_hold };

  /// For a flow that has converged. This follows MATPOWER's `enforce_q_lims`.
  HOTLOOP_INLINE Limits enforce_reactive_limits() const {
    int32_t moved = 0;
    int32_t references = 0;
    int32_t first_pv = largest<int32_t>;
    each<Team>(network().bus_count, [&](int32_t bus) {
      moved += is_newly_limited(bus) ? 1 : 0;
      references += slot_.role[bus] == Role::reference ? 1 : 0;
      if (slot_.role[bus] == Role::generator) first_pv = min_of(first_pv, bus);
    });
    if (team_sum<Team>(moved) == 0) return Limits::hold;
    if (team_sum<Team>(references) > 0) return Limits::moved;
    first_pv = -team_max<Team>(-first_pv);
    if (first_pv == largest<int32_t>) return Limits::cannot_hold;
    if (Team::rank() == 0) slot_.role[first_pv] = Role::reference;
    Team::sync();
    return Limits::moved;
  }

  /// If limits have moved the reference, turns the voltages to give the first one its angle back.
  HOTLOOP_INLINE void restore_angles() const {
    const int32_t first = progress_.sole_reference;
    if (first == none || slot_.role[first] == Role::reference) return;
    const Phasor turn =
        progress_.reference_direction * slot_.voltage[first].direction().conjugate();
    Team::sync();
    each<Team>(network().bus_count,
               [&](int32_t bus) { slot_.voltage[bus] = slot_.voltage[bus] * turn; });
    Team::sync();
  }

  HOTLOOP_INLINE Phasor demand_in_mva(int32_t bus) const {
    return batch_.demand.data != nullptr ? Phasor(batch_.demand(progress_.scenario, bus))
                                         : network().buses[bus].demand;
  }

 private:
  using Kind = Change::Kind;

  // MATPOWER's allowance on a reactive limit, in MVAr.
  static constexpr double reactive_slack = 5e-6;

  HOTLOOP_INLINE const Network& network() const { return model_.network; }
  HOTLOOP_INLINE Phasor demand(int32_t bus) const {
    return demand_in_mva(bus) * (1 / network().base_mva);
  }

  template <class Visit>
  HOTLOOP_INLINE void for_each_running(int32_t bus, Visit visit) const {
    for (int32_t i = network().generator_start[bus]; i < network().generator_start[bus + 1]; ++i) {
      if (!slot_.generator_out[network().generators[i].row]) visit(network().generators[i]);
    }
  }

  HOTLOOP_INLINE void take_out(ChangeList list) const {
    each<Team>(network().bus_count, [&](int32_t bus) { slot_.lacks_branch[bus] = false; });
    each<Team>(network().branch_count, [&](int32_t row) { slot_.branch_out[row] = false; });
    each<Team>(network().generator_count, [&](int32_t row) { slot_.generator_out[row] = false; });
    Team::sync();
    each<Team>(list.count, [&](int64_t i) {
      const Change change = list.changes[i];
      if (change.kind == Kind::branch_out) slot_.branch_out[change.first] = true;
      if (change.kind == Kind::end_out) slot_.lacks_branch[change.first] = true;
      if (change.kind == Kind::generator_out) slot_.generator_out[change.first] = true;
    });
    Team::sync();
  }

  // The intact flow is of no use if the reference is going back to a stored angle.
  HOTLOOP_INLINE const Phasor* start_for(ChangeList changes) const {
    bool has_intact = batch_.intact != nullptr;
    for (const Change change : changes) has_intact &= change.kind != Kind::stand_in;
    const bool is_nearby =
        has_intact && batch_.demand.data == nullptr && batch_.generation.data == nullptr;
    if (progress_.start == Start::nearby && !is_nearby) progress_.start = Start::stored;
    if (progress_.start == Start::stored) return network().stored;
    return has_intact ? batch_.intact : model_.flat_start;
  }

  HOTLOOP_INLINE void begin_bus(int32_t bus, Phasor start) const {
    Phasor generated{};
    bool has_generator = false;
    for_each_running(bus, [&](const Generator& generator) {
      Phasor power = generator.power;
      if (batch_.generation.data != nullptr)
        power.re = batch_.generation(progress_.scenario, generator.row) * (1 / network().base_mva);
      generated += power;
      has_generator = true;
    });
    slot_.scheduled[bus] = generated - demand(bus);
    const Role usual = network().buses[bus].role;
    const Role role = usual == Role::dead || has_generator ? usual : Role::load;
    give(bus, role, role == Role::reference ? network().stored[bus] : start);
  }

  // Of several generators at a bus, the last that has a setpoint sets the voltage.
  HOTLOOP_INLINE void give(int32_t bus, Role role, Phasor start) const {
    if (role == Role::generator || role == Role::reference) {
      double setpoint = 0;
      for_each_running(bus, [&](const Generator& generator) {
        if (generator.setpoint > 0) setpoint = generator.setpoint;
      });
      start = start.direction() * setpoint;
    }
    slot_.role[bus] = role;
    slot_.voltage[bus] = role == Role::dead ? Phasor{} : start;
  }

  HOTLOOP_INLINE void apply(Change change) const {
    if (change.kind == Kind::dead) {
      each<Team>(change.end - change.first,
                 [&](int32_t i) { give(model_.nodes[change.first + i].bus, Role::dead, {}); });
    } else if (change.kind > Kind::dead && Team::rank() == 0) {
      const bool keeps_angle = change.kind == Kind::island_reference && batch_.intact != nullptr;
      give(change.first, Role::reference,
           (keeps_angle ? batch_.intact : network().stored)[change.first]);
    }
  }

  // Generators share a bus's reactive power in proportion to their ranges, so they reach their
  // limits together. At a load bus, each has its own output.
  HOTLOOP_INLINE bool is_newly_limited(int32_t bus) const {
    const Role role = slot_.role[bus];
    const bool is_exempt = role == Role::reference && progress_.sole_reference == none;
    if (role == Role::dead || role == Role::limited || is_exempt) return false;
    double least = 0;
    double most = 0;
    double given = 0;
    for_each_running(bus, [&](const Generator& generator) {
      const double own =
          within(generator.power.im, generator.least_reactive, generator.most_reactive);
      least += role == Role::load ? own : generator.least_reactive;
      most += role == Role::load ? own : generator.most_reactive;
      given += generator.power.im;
    });
    const double output = role == Role::load ? given : slot_.injected[bus].im + demand(bus).im;
    const double allowed = within(output, least, most);
    if (std::abs(output - allowed) * network().base_mva <= reactive_slack) return false;
    if (role == Role::reference) slot_.scheduled[bus].re = slot_.injected[bus].re;
    slot_.scheduled[bus].im = allowed - demand(bus).im;
    slot_.role[bus] = Role::limited;
    return true;
  }

  HOTLOOP_INLINE static double within(double value, double least, double most) {
    return max_of(min_of(value, most), least);
  }

  const Model& model_;
  const Batch& batch_;
  const Slot& slot_;
  Progress& progress_;
};

}  // namespace hotloop::grid

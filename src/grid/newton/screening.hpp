// Holds a scenario that has converged against the grid's limits.
//
// Violations go to a buffer that the host empties after each round. A team counts its own, claims
// room for them all, and then writes them. If they do not fit, it waits for the next round.
#pragma once

#include "core/atomic.hpp"
#include "grid/newton/batch.hpp"

namespace hotloop::grid {

struct Band {
  double lowest;
  double highest;
};

struct Screen {
  const Branch* branches = nullptr;
  const double* ratings = nullptr;  ///< In MVA. These and the bands are infinite for no limit.
  const Band* bands = nullptr;      ///< Null if nothing is to be screened.

  // The extremes so far. None is negative, so they order as their bits do; the lowest voltages'
  // bits are inverted. All start as 0.
  uint64_t* highest_flow = nullptr;
  uint64_t* lowest_voltage = nullptr;
  uint64_t* highest_voltage = nullptr;

  Violation* violations = nullptr;
  uint64_t capacity = 0;  ///< At least a violation for each bus and each branch.
};

template <class Team>
class Screening {
 public:
  /// `intact` is null for the case itself.
  HOTLOOP_INLINE Screening(const Model& model, const Screen& screen, const Slot& slot,
                           const Phasor* intact, int64_t scenario)
      : network_(model.network),
        screen_(screen),
        slot_(slot),
        intact_(intact),
        contingency_(intact != nullptr ? scenario : -1) {}

  /// Returns false if there was no room. The buffer starts at claim number `first_claim`.
  HOTLOOP_INLINE bool run(Counters* counters, uint64_t first_claim) const {
    int32_t own = 0;
    for_each_violation([&](const Violation&) { ++own; });
    const auto count = Team::running_sum(own);
    if (count.all == 0) return true;

    const uint64_t claim = team_sum<Team>(
        Team::rank() == 0 ? atomic_add(&counters->violations_claimed, count.all) : 0);
    if (claim + count.all > first_claim + screen_.capacity) return false;
    if (Team::rank() == 0) atomic_raise(&counters->violations_written, claim + count.all);
    Violation* next = screen_.violations + (claim - first_claim) + count.before;
    if (own > 0) for_each_violation([&](const Violation& found) { *next++ = found; });
    return true;
  }

 private:
  using Kind = Violation::Kind;

  // Shares of a limit. A generator may hold its bus exactly at a limit, but for rounding.
  static constexpr double rounding = 1e-9;
  static constexpr double worsening = 0.01;

  // Few scenarios set a record, and reading it costs far less than an atomic would. A stale value
  // is only too low.
  HOTLOOP_INLINE static void record(uint64_t* extreme, uint64_t bits) {
    if (bits > atomic_peek(extreme)) atomic_raise(extreme, bits);
  }

  HOTLOOP_INLINE double flow(int32_t row, const Phasor* voltage) const {
    const Branch::Powers powers = screen_.branches[row].powers(voltage);
    return square_root(max_of(powers.from.squared_length(), powers.to.squared_length())) *
           network_.base_mva;
  }

  /// `measure(voltages)` gives the element's value.
  template <class Measure, class Visit>
  HOTLOOP_INLINE void test(Kind kind, int32_t element, double value, double limit, Measure measure,
                           Visit& visit) const {
    const auto excess = [&](double of) {
      return kind == Kind::undervoltage ? limit - of : of - limit;
    };
    if (!(excess(value) > rounding * limit)) return;
    const double before = intact_ != nullptr ? measure(intact_) : value;
    const bool is_known = intact_ != nullptr && excess(before) > rounding * limit;
    if (is_known && excess(value) - excess(before) <= worsening * limit) return;
    visit(Violation{contingency_, kind, element, value, limit, before});
  }

  template <class Visit>
  HOTLOOP_INLINE void for_each_violation(Visit visit) const {
    each<Team>(network_.branch_count, [&](int32_t row) {
      if (slot_.branch_out[row]) return;
      const auto measure = [&](const Phasor* voltage) { return flow(row, voltage); };
      const double value = measure(slot_.voltage);
      record(screen_.highest_flow + row, bits_as<uint64_t>(value));
      test(Kind::overload, row, value, screen_.ratings[row], measure, visit);
    });
    each<Team>(network_.bus_count, [&](int32_t bus) {
      if (slot_.role[bus] == Role::dead) return;
      const auto measure = [&](const Phasor* voltage) { return voltage[bus].length(); };
      const double value = measure(slot_.voltage);
      record(screen_.lowest_voltage + bus, ~bits_as<uint64_t>(value));
      record(screen_.highest_voltage + bus, bits_as<uint64_t>(value));
      const Band band = screen_.bands[bus];
      const bool is_low = value < band.lowest;
      test(is_low ? Kind::undervoltage : Kind::overvoltage, bus, value,
           is_low ? band.lowest : band.highest, measure, visit);
    });
  }

  const Network& network_;
  const Screen& screen_;
  const Slot& slot_;
  const Phasor* const intact_;
  const int64_t contingency_;
};

}  // namespace hotloop::grid

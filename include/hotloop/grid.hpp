// AC power flow for batches of scenarios on one grid, and contingency studies.
//
// The model is MATPOWER's, and so is the method: Newton's, on the power mismatch in polar form. The
// whole iteration runs on one device, with hotloop::sparse for its linear systems. A scenario's
// bits depend on no other scenario of its batch.
//
// These calls analyse the grid on the host, allocate their own memory, and wait for the stream, so
// a CUDA graph cannot capture them. Their memory does not grow with scenarios times buses.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "hotloop/core.hpp"

namespace hotloop::grid {

/// MATPOWER's tables, as float64 on the CPU, with any strides. Later columns are ignored. Buses,
/// generators and branches go by their rows, from 0; but an error about a table counts its rows
/// from 1, as the file that it came from does.
struct Case {
  double base_mva;
  View bus;     ///< [buses, 13 or more]
  View gen;     ///< [generators, 10 or more]
  View branch;  ///< [branches, 11 or more]
};

/// Throws ValueError if the tables do not describe a grid that could be solved. So does every call.
void check(const Case& grid);

/// For each scenario, the rows that it takes out of service.
///
/// Where an outage splits an island, the part with the most buses goes on, and so does any part
/// with a reference bus. A largest part with none gets its generator of greatest PMAX, whose bus
/// keeps the angle that it has in the case's own flow. An island that is whole but has no generator
/// at a reference bus gets its first PV bus, at its stored angle. All other buses are dead.
using Outages = std::vector<std::vector<std::int64_t>>;

/// How B scenarios differ from the case. Each may also have a batch of 1, which is broadcast. With
/// none, B is 1.
struct Scenarios {
  std::optional<View> demand = {};      ///< complex128 [B, buses], in MVA, in place of PD and QD.
  std::optional<View> generation = {};  ///< float64 [B, generators], in MW, in place of PG.
  std::optional<Outages> outages = {};
  std::optional<Outages> generator_outages = {};

  /// B. Throws ValueError if the batches differ.
  std::int64_t count() const;
};

struct Options {
  /// A generator bus that would pass the sum of its QMIN or QMAX becomes a load bus at that limit,
  /// and the flow is solved again. So does a reference bus if it is the only one, and the first PV
  /// bus then balances the grid. A scenario that has none left has diverged.
  bool reactive_limits = false;

  /// On each bus's real and reactive mismatch, per unit, beyond what rounding alone may leave.
  double tolerance = 1e-8;

  /// Newton steps from one start. A scenario that needs more is tried from up to two others.
  int max_iter = 20;
};

enum class Status : std::int32_t { converged, diverged };

/// Where power_flow puts its answers. These arrays decide the device.
struct Flow {
  /// complex128 [B, buses], per unit. It is 0 at a dead bus, and all NaN in a diverged scenario.
  MutableView voltage;
  MutableView status;      ///< int32 [B], holding Status values.
  MutableView iterations;  ///< int32 [B]: all of the scenario's Newton steps.
  MutableView lost_load;   ///< float64 [B]: the dead buses' real demand, in MW.
};

/// Throws IndexError, with nothing written, for an outage of a row that the case does not have.
void power_flow(const Case& grid, const Scenarios& scenarios, const Flow& flow,
                const Options& options = {}, Stream stream = nullptr);

/// The complex MVA that enters each branch at its from and to ends, given the voltages that
/// power_flow found with these outages. `out` is complex128 [B, branches, 2].
void branch_power(const Case& grid, const std::optional<Outages>& outages, const View& voltage,
                  const MutableView& out, Stream stream = nullptr);

/// A branch's MVA at its busier end over its rating, or a live bus's voltage outside VMIN and VMAX.
/// A limit of 0 is no limit.
struct Violation {
  enum class Kind : std::int32_t { overload, undervoltage, overvoltage };

  std::int64_t contingency;  ///< -1 with no outage.
  Kind kind;
  std::int32_t element;  ///< A row of `branch` for an overload, and otherwise of `bus`.
  double value;
  double limit;
  double before;  ///< The element's value with no outage.
};

enum class Rating : std::uint8_t { a, b, c };

struct StudyOptions {
  Options flow = {};
  Rating rating = Rating::a;
  Device device = {};
  /// Called now and then, on the calling thread, with the number of contingencies that are done. It
  /// may stop the study by throwing.
  std::function<void(std::int64_t)> progress = {};
};

struct Study {
  std::vector<Status> status;  ///< These three have an entry for each contingency.
  std::vector<double> lost_load;
  std::vector<std::int32_t> dead_buses;

  /// The furthest past its limit, as a share of the limit, comes first. One that is there with no
  /// outage is listed again only where an outage worsens it by over 1% of the limit. A contingency
  /// that diverged has none, and is not safe.
  std::vector<Violation> violations;

  /// Over the case itself and every contingency that converged. A bus that is never live has NaN.
  std::vector<double> highest_flow = {};  ///< [branches], in MVA.
  std::vector<double> lowest_voltage = {};
  std::vector<double> highest_voltage = {};
};

/// Solves each scenario, and keeps what is out of limits. Throws ValueError if the case itself
/// diverges.
Study contingencies(const Case& grid, const Scenarios& scenarios, const StudyOptions& options = {},
                    Stream stream = nullptr);

}  // namespace hotloop::grid

// A batch of scenarios, and the slots that they take turns in, as a team sees them.
#pragma once

#include "core/strided.hpp"
#include "grid/model/changes.hpp"
#include "grid/newton/jacobian.hpp"
#include "grid/teams.hpp"

namespace hotloop::grid {

/// The caller's [scenarios, width] array, which may be missing or have one row for all.
template <class T>
struct PerScenario {
  const T* data = nullptr;
  int64_t scenario_stride = 0;
  int64_t stride = 0;

  PerScenario() = default;
  explicit PerScenario(const View& view)
      : data(static_cast<const T*>(view.data)),
        scenario_stride(view.shape[0] == 1 ? 0 : view.strides[0]),
        stride(view.strides[1]) {}

  HOTLOOP_INLINE T operator()(int64_t scenario, int32_t i) const {
    return data[scenario * scenario_stride + i * stride];
  }
};

/// Each has an item for every scenario, or is null if it is not wanted.
struct Answers {
  SpacedSink voltage = {};
  SpacedSink status = {};
  SpacedSink iterations = {};
  SpacedSink lost_load = {};
  SpacedSink dead_buses = {};
};

struct Batch {
  int64_t count = 1;
  Changes changes = {};
  PerScenario<Complex128> demand = {};
  PerScenario<double> generation = {};
  Answers answers = {};
  /// The case's own voltages, to start from. Null if they are not known, or are what is sought.
  const Phasor* intact = nullptr;
};

/// What every batch on one grid shares.
struct Model {
  Network network;
  Jacobian jacobian;
  const Forest::Node* nodes;
  const Phasor* flat_start;
  Options options;
};

/// Where a try begins, in the order that they are made. The equations have other roots than the one
/// that a grid runs at, and a start from which Newton's method wanders may end at any of them.
enum class Start : std::uint8_t {
  nearby,  ///< The intact flow, for an outage alone. It is given up unless every step gains.
  stored,  ///< The case's voltages. These are MATPOWER's steps, and end where those do.
  last,    ///< The intact flow with no such guard, or else a flat start.
};

/// How far a slot has got.
struct Progress {
  enum class Phase : std::uint8_t { empty, starting, iterating, converged, diverged };

  int64_t scenario = 0;
  Phase phase = Phase::empty;
  Start start = Start::nearby;
  int32_t iterations = 0;
  int32_t steps_left = 0;
  double mismatch = 0;            ///< Before the last step.
  int32_t sole_reference = none;  ///< The bus that began as that, or none if there are several.
  Phasor reference_direction = {};
};

/// One scenario's state, or else all the slots' one after another.
struct Slot {
  Progress* progress;
  Phasor* voltage;      ///< [buses]
  Phasor* scheduled;    ///< [buses] Generation less demand.
  Phasor* injected;     ///< [buses] What the voltages send into the network.
  Role* role;           ///< [buses]
  bool* lacks_branch;   ///< [buses]
  bool* branch_out;     ///< [branches]
  bool* generator_out;  ///< [generators]

  // The linear system for the next step, and its answer.
  bool* wants_step;
  double* derivatives;
  double* mismatch;
  double* step;

  HOTLOOP_INLINE Slot operator()(const Model& model, int64_t number) const {
    const int64_t buses = number * model.network.bus_count;
    const int64_t unknowns = number * model.jacobian.size;
    return {progress + number,
            voltage + buses,
            scheduled + buses,
            injected + buses,
            role + buses,
            lacks_branch + buses,
            branch_out + number * model.network.branch_count,
            generator_out + number * model.network.generator_count,
            wants_step + number,
            derivatives + number * model.jacobian.entries,
            mismatch + unknowns,
            step + unknowns};
  }
};

/// How the teams share out the work, and tell the host of it. They only ever rise.
struct Counters {
  uint64_t begun;
  uint64_t finished;
  uint64_t steps_wanted;
  uint64_t violations_claimed;
  uint64_t violations_written;
};

}  // namespace hotloop::grid

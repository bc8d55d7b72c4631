// All that a slot does between two linear solves, as a job for teams.hpp.
//
// Scenarios need different numbers of steps, and one that diverges needs dozens. So a slot does not
// wait for its neighbours: when its scenario ends, it reports that and takes the next, and every
// linear solve has a full batch until the last scenarios have begun.
//
//   empty --> starting --> iterating --+--> converged --> screen --+--> report --> empty
//                ^           |  ^      |                           |
//                |           solve     +--> diverged --------------+
//                +------ next try -----+
#pragma once

#include "grid/newton/equations.hpp"
#include "grid/newton/scenario.hpp"
#include "grid/newton/screening.hpp"

namespace hotloop::grid {

struct Round {
  Model model;
  Batch batch;
  Screen screen;
  Slot slots;
  int64_t slot_count;
  Counters* counters;
  Counters before = {};  ///< As the last round left them.
  bool is_first = true;

  HOTLOOP_INLINE int64_t items() const { return slot_count; }
  HOTLOOP_INLINE int64_t widest() const { return model.network.bus_count; }

  template <class Team>
  HOTLOOP_INLINE void work(int64_t number) const;
};

template <class Team>
class SlotWorker {
 public:
  HOTLOOP_INLINE SlotWorker(const Round& round, int64_t number)
      : round_(round),
        slot_(round.slots(round.model, number)),
        progress_(round.is_first ? Progress{} : *slot_.progress) {}

  HOTLOOP_INLINE void run() {
    // A step that the solver could not find is NaN, and so is the mismatch that follows it.
    if (progress_.phase == Phase::iterating) equations().take_step();
    while (advance()) {
    }
    const bool wants_step = progress_.phase == Phase::iterating;
    if (wants_step) equations().linearise();
    Team::sync();  // Every member has read the old progress.
    if (Team::rank() != 0) return;
    *slot_.progress = progress_;
    *slot_.wants_step = wants_step;
    if (wants_step) atomic_add(&round_.counters->steps_wanted, 1);
  }

 private:
  using Phase = Progress::Phase;
  using Limits = typename Scenario<Team>::Limits;

  // Newton's method does not come back from here, and its systems would only trouble the solver.
  static constexpr double hopeless_mismatch = 1e12;

  HOTLOOP_INLINE const Options& options() const { return round_.model.options; }
  HOTLOOP_INLINE Equations<Team> equations() const { return {round_.model, slot_}; }
  HOTLOOP_INLINE Scenario<Team> scenario() {
    return {round_.model, round_.batch, slot_, progress_};
  }

  /// Returns false once the slot must wait for the host, or has nothing left to do.
  HOTLOOP_INLINE bool advance() {
    switch (progress_.phase) {
      case Phase::empty: return takes_next_scenario();
      case Phase::starting:
        scenario().begin();
        iterate_afresh();
        return true;
      case Phase::iterating: return !needs_step();
      default: return reports();
    }
  }

  HOTLOOP_INLINE bool takes_next_scenario() {
    const auto next = static_cast<int64_t>(
        team_sum<Team>(Team::rank() == 0 ? atomic_add(&round_.counters->begun, 1) : 0));
    if (next >= round_.batch.count) return false;
    progress_ = {next, Phase::starting};
    return true;
  }

  HOTLOOP_INLINE void iterate_afresh() {
    progress_.phase = Phase::iterating;
    progress_.steps_left = options().max_iter;
    progress_.mismatch = infinity<double>;
  }

  HOTLOOP_INLINE void give_up_try() {
    progress_.phase = progress_.start == Start::last ? Phase::diverged : Phase::starting;
    progress_.start = progress_.start == Start::nearby ? Start::stored : Start::last;
  }

  HOTLOOP_INLINE bool needs_step() {
    const double mismatch = equations().greatest_mismatch();
    if (mismatch <= options().tolerance) {
      const Limits limits =
          options().reactive_limits ? scenario().enforce_reactive_limits() : Limits::hold;
      if (limits == Limits::moved) {
        iterate_afresh();
      } else if (limits == Limits::hold) {
        scenario().restore_angles();
        progress_.phase = Phase::converged;
      } else {
        progress_.phase = Phase::diverged;
      }
      return false;
    }
    const bool wanders = progress_.start == Start::nearby && mismatch >= progress_.mismatch;
    if (wanders || progress_.steps_left == 0 || mismatch > hopeless_mismatch) {
      give_up_try();
      return false;
    }
    progress_.mismatch = mismatch;
    --progress_.steps_left;
    ++progress_.iterations;
    return true;
  }

  HOTLOOP_INLINE bool reports() {
    const bool converged = progress_.phase == Phase::converged;
    if (converged && round_.screen.bands != nullptr) {
      const Screening<Team> screening(round_.model, round_.screen, slot_, round_.batch.intact,
                                      progress_.scenario);
      if (!screening.run(round_.counters, round_.before.violations_claimed)) return false;
    }

    const Answers& answers = round_.batch.answers;
    const Network& network = round_.model.network;
    double lost_load = 0;
    int32_t dead_buses = 0;
    each<Team>(network.bus_count, [&](int32_t bus) {
      if (slot_.role[bus] == Role::dead) {
        lost_load += scenario().demand_in_mva(bus).re;
        ++dead_buses;
      }
      if (answers.voltage.data == nullptr) return;
      constexpr double unknown = not_a_number<double>;
      answers.voltage.at<Complex128>(progress_.scenario)[bus] =
          converged ? Complex128::of(slot_.voltage[bus]) : Complex128{unknown, unknown};
    });
    answer(answers.lost_load, team_sum<Team>(lost_load));
    answer(answers.dead_buses, team_sum<Team>(dead_buses));
    answer(answers.iterations, progress_.iterations);
    answer(answers.status, converged ? Status::converged : Status::diverged);
    if (Team::rank() == 0) atomic_add(&round_.counters->finished, 1);
    progress_.phase = Phase::empty;
    return true;
  }

  template <class T>
  HOTLOOP_INLINE void answer(SpacedSink array, T value) const {
    if (Team::rank() == 0 && array.data != nullptr) *array.at<T>(progress_.scenario) = value;
  }

  const Round& round_;
  const Slot slot_;
  Progress progress_;
};

template <class Team>
HOTLOOP_INLINE void Round::work(int64_t number) const {
  SlotWorker<Team>(*this, number).run();
}

}  // namespace hotloop::grid

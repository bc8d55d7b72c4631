// What a team does to one problem in History.step and Solver.tell, written once for every team. A
// back end chooses the team and its Pairs (see problems.hpp), and calls job(team, pairs, problem).
// To set those up, it asks the job for:
//
//   problems                the batch
//   is_due<T>(problem)      whether there is anything to do
//   size(problem)           how many variables are in use
//   slots<T>(problem)       how many pairs to fetch ahead
//
// Every member copies the problem's scalars at the start, and the leader writes them back later. A
// reduction always comes between, and is the barrier that keeps the write from overtaking a read.
#pragma once

#include "core/atomic.hpp"
#include "hotloop/detail/lbfgs/state_machine.hpp"
#include "lbfgs/problems.hpp"

namespace hotloop::lbfgs {

/// History.step. Its vectors are the previous point and gradient.
struct Step {
  enum : std::uint8_t { previous_x, previous_g, vectors };

  Problems problems;
  detail::Table x;
  detail::Table g;
  detail::Table d;
  double min_curvature;

  template <class T>
  HOTLOOP_INLINE static bool is_due(int64_t) {
    return true;
  }
  HOTLOOP_INLINE int64_t size(int64_t) const { return problems.n; }

  /// Fetches every pair, since the copies would otherwise have to wait for the count to be loaded.
  template <class T>
  HOTLOOP_INLINE int slots(int64_t) const {
    return problems.history;
  }

  template <class Team, class Pairs, class T = typename Team::Scalar>
  HOTLOOP_INLINE void operator()(const Team& team, Pairs& pairs, int64_t problem) const {
    detail::HistoryState<T> state = problems.state<T>(problem);
    const auto point = team.open(x.row<T>(problem));
    const auto gradient = team.open(g.row<T>(problem));
    auto old_x = team.open(problems.vector<T>(problem, previous_x));
    auto old_g = team.open(problems.vector<T>(problem, previous_g));
    detail::PairHistory pair_history(team, pairs, state);
    pair_history.offer(
        [&](auto at) {
          return detail::Difference<typename Team::Pack>{
              at.load(point.values) - at.load(old_x.values),
              at.load(gradient.values) - at.load(old_g.values)};
        },
        static_cast<T>(min_curvature));
    each_apart(team, [&](auto at) {
      const auto new_x = at.load(point.values);
      const auto new_g = at.load(gradient.values);
      at.store(old_x.values, new_x);
      at.store(old_g.values, new_g);
    });
    team.close(old_x, problems.vector<T>(problem, previous_x));
    team.close(old_g, problems.vector<T>(problem, previous_g));
    if (team.leads()) problems.state<T>(problem) = state;

    auto direction = team.blank(d.row<T>(problem));
    const auto uphill = [&](auto at) { return at.load(gradient.values); };
    if (!pair_history.direction(direction.values, uphill, [](auto, auto value) { return value; }))
      team.each([&](auto at) { at.store(direction.values, -uphill(at)); });
    team.close(direction, d.row<T>(problem));
  }
};

/// What a Solver keeps between evaluations.
struct Search {
  /// The numbers of a problem's vectors. `always` counts those that every solve has.
  enum : std::uint8_t { x, g, d, best, always };

  detail::Settings settings;
  int lower;  ///< The numbers of the optional vectors, or negative if they are not kept.
  int upper;
  int scale;
  int curvature;
  int unit;
  Problems problems;
  void* progress;
  void* trials;          ///< [candidates, count, n], dense: what the objective is given.
  int64_t* sizes;        ///< [count], if ragged.
  uint64_t* unfinished;  ///< Counts the running problems. The last to finish sets `done`.
  bool* done;

  Search(Arena& arena, const View& x0, const detail::Settings& settings);

  template <class T>
  HOTLOOP_INLINE detail::Progress<T>& progress_of(int64_t problem) const {
    return static_cast<detail::Progress<T>*>(progress)[problem];
  }

  template <class T>
  HOTLOOP_INLINE T* trial(int candidate, int64_t problem) const {
    return static_cast<T*>(trials) + (candidate * problems.count + problem) * problems.n;
  }

  HOTLOOP_INLINE int64_t size(int64_t problem) const {
    return settings.features.ragged ? sizes[problem] : problems.n;
  }
};

/// Solver.tell: loads a problem's state, gives the state machine one evaluation, writes the next
/// trial points, and stores the state again.
struct Tell : Search {
  detail::Table values;
  detail::Table gradients;
  int64_t value_step;  ///< The strides from one candidate to the next.
  int64_t gradient_step;

  template <class T>
  HOTLOOP_INLINE bool is_due(int64_t problem) const {
    return !progress_of<T>(problem).finished();
  }

  template <class T>
  HOTLOOP_INLINE int slots(int64_t problem) const {
    return problems.state<T>(problem).count;
  }

  template <class Team, class Pairs, class T = typename Team::Scalar>
  HOTLOOP_INLINE void operator()(const Team& team, Pairs& pairs, int64_t problem) const {
    detail::Progress<T> now = progress_of<T>(problem);
    detail::HistoryState<T> state = problems.state<T>(problem);
    // The units change only as a probation starts or ends.
    const bool was_on_probation = now.verification.on_probation();
    const auto kept = [&](int which) { return problems.vector<T>(problem, which); };
    auto own_x = team.open(kept(x));
    auto own_g = team.open(kept(g));
    auto own_d = team.open(kept(d));
    auto own_best = team.open(kept(best));
    const auto own_lower = team.open(kept(lower));
    const auto own_upper = team.open(kept(upper));
    const auto own_scale = team.open(kept(scale));
    auto own_curvature = team.open(kept(curvature));
    auto own_unit = team.open(kept(unit));
    detail::StateMachine<Team, Pairs> machine(
        team, {team, pairs, state},
        {own_x.values, own_g.values, own_d.values, own_best.values, own_lower.values,
         own_upper.values, own_scale.values, own_curvature.values, own_unit.values},
        settings.features, settings, now);

    const auto with_evaluation = [&](int k, auto use) {
      const auto point = team.open(trial<T>(k, problem));
      const auto gradient = team.open(gradients.row<T>(problem) + k * gradient_step);
      use(point.values, values.row<T>(problem)[k * value_step], gradient.values);
    };
    detail::Choice<T> choice;
    HOTLOOP_ROLLED
    for (int k = 0; machine.must_choose() && k < settings.candidates; ++k)
      with_evaluation(k, [&](auto... evaluation) { machine.compare(choice, k, evaluation...); });
    const int chosen = max_of(choice.candidate, 0);
    with_evaluation(chosen, [&](auto... evaluation) { machine.tell(chosen, evaluation...); });
    now.evaluations += settings.candidates;
    HOTLOOP_ROLLED
    for (int k = 0; k < settings.candidates; ++k) {
      auto point = team.blank(trial<T>(k, problem));
      machine.place(k, point.values);
      team.close(point, trial<T>(k, problem));
    }

    team.close(own_x, kept(x));
    team.close(own_g, kept(g));
    team.close(own_d, kept(d));
    team.close(own_best, kept(best));
    if (curvature >= 0) team.close(own_curvature, kept(curvature));
    if (was_on_probation || now.verification.on_probation()) team.close(own_unit, kept(unit));
    if (!team.leads()) return;
    progress_of<T>(problem) = now;
    problems.state<T>(problem) = state;
    if (now.finished() && atomic_add(unfinished, -1) == 1) *done = true;
  }
};

template <class Job>
concept TeamJob = std::is_same_v<Job, Step> || std::is_same_v<Job, Tell>;

template <Isa isa, TeamJob Job>
void run(Cpu<isa> cpu, const Job& job, Arena& arena);
template <TeamJob Job>
void run(const Cuda& gpu, const Job& job, Arena& arena);

}  // namespace hotloop::lbfgs

// Whole solves: a team takes a problem from its start to its answer without leaving the kernel. Not
// part of the public interface.
//
// A small problem's evaluation costs far less than a launch. So the objective is inlined into a
// loop around state_machine.hpp, with the vectors in registers and, on a GPU, the pairs in shared
// memory if they fit. Memory then sees only the inputs and the results, and the solver is bound by
// the latency of the two-loop recursion.
//
// On the CPU a team is one thread. On a GPU it is some lanes of a warp, which hold the variables by
// turns:
//
//   variables     lanes in a team    variables in a lane
//   1 to 16       1                  all
//   17 to 128     8, 16 or 32        3 or 4
//   up to 2048    32                 up to 64
#pragma once

#include "hotloop/detail/lbfgs/state_machine.hpp"
#include "hotloop/detail/lbfgs/warp_pairs.hpp"
#include "hotloop/lbfgs/dual.hpp"
#include "hotloop/lbfgs/problem.hpp"

namespace hotloop::lbfgs::detail {

inline constexpr int most_dual_variables = 32;
inline constexpr int most_whole_variables = 2048;
/// With more threads to a block, they could not have 255 registers each.
inline constexpr int most_whole_threads = 256;

/// The job: a batch of whole solves.
struct Whole {
  Settings settings;
  Inputs inputs;
  Outputs outputs;
  Table data;
  int data_size;
  void* pairs;                ///< Room for each warp's pairs, if they are not on chip.
  unsigned long long* taken;  ///< How many problems have been handed out.
  void (*poll)();             ///< On the CPU: throws if the call is to stop.
};

/// How a GPU shares out n variables. One lane for each problem needs no shuffles, but past 16
/// variables it runs out of registers.
struct LaneLayout {
  int lanes = 1;
  int count;  ///< Variables for each lane.

  HOTLOOP_INLINE constexpr explicit LaneLayout(int n) : count(n) {
    while (n > 16 && lanes < warp_lanes && 4 * lanes < n) lanes *= 2;
    count = (n + lanes - 1) / lanes;
  }

  /// The objective indexes whole vectors, so a team of several lanes passes it the point and the
  /// gradient through shared memory. This is the room that a warp needs for that.
  HOTLOOP_INLINE constexpr int exchange_values() const {
    return lanes == 1 ? 0 : 2 * count * warp_lanes;
  }

  /// Every GPU gives a block 48 KiB of shared memory without the kernel having to opt in.
  HOTLOOP_INLINE constexpr bool fits_on_chip(int history, int value_bytes) const {
    return (exchange_values() + warp_values(count, history)) * value_bytes <= 48 * 1024;
  }
};

/// One team's work on one problem at a time.
template <int N, class Team, class Pairs, class Functor>
class WholeSolve {
 public:
  using T = typename Team::Scalar;

  /// `exchange` has room for two vectors, if the team has several lanes.
  HOTLOOP_INLINE WholeSolve(const Whole& job, Features features, const Functor& functor, Team& team,
                            Pairs& pairs, T* exchange)
      : job_(job),
        is_(features),
        functor_(functor),
        team_(team),
        pairs_(pairs),
        exchange_(exchange) {}

  HOTLOOP_INLINE void start(long long problem) {
    const Inputs& in = job_.inputs;
    problem_ = problem;
    Maximum<Team> invalid;
    if (is_.bounded || is_.scaled || is_.ragged) {
      team_.each_element([&](int, int i) {
        if (in.input_error<T>(problem, i) != InputError::none)
          invalid.add(typename Team::Pack{} + 1);
      });
      team_.reduce(invalid);
    }
    invalid_ = invalid.total > 0;
    team_.n = is_.ragged && !invalid_ ? static_cast<int>(in.size(problem)) : N;
    team_.each_element([&](int k, int i) {
      const bool used = i < team_.n;
      x_.values[k] = used ? in.x0.at<T>(problem, i) : 0;
      g_.values[k] = d_.values[k] = curvature_.values[k] = 0;
      unit_.values[k] = 1;
      scale_.values[k] = used && is_.scaled ? in.scales.at<T>(problem, i) : 0;
      lower_.values[k] = used && is_.bounded ? in.lower<T>(problem, i) : 0;
      upper_.values[k] = used && is_.bounded ? in.upper<T>(problem, i) : 0;
      if (is_.bounded)
        x_.values[k] = min_of(max_of(x_.values[k], lower_.values[k]), upper_.values[k]);
    });
    progress_ = {};
    history_ = {};
    choice_ = {};
    compared_ = 0;
    if (invalid_) progress_.status = Status::not_finite;
  }

  HOTLOOP_INLINE bool finished() const { return progress_.finished(); }

  /// Makes one evaluation. A parallel search takes its candidates in turn, and then evaluates the
  /// chosen one again, since there are no registers to spare for their gradients.
  HOTLOOP_INLINE void advance() {
    StateMachine<Team, Pairs> machine(
        team_, {team_, pairs_, history_},
        {x_.values, g_.values, d_.values, best_.values, lower_.values, upper_.values, scale_.values,
         curvature_.values, unit_.values},
        is_, job_.settings, progress_);
    const bool comparing = machine.must_choose() && compared_ < job_.settings.candidates;
    const int candidate = comparing ? compared_++ : max_of(choice_.candidate, 0);
    Vector trial;
    Vector gradient;
    machine.place(candidate, trial.values);
    const T f = evaluate(trial, gradient);
    if (comparing) {
      machine.compare(choice_, candidate, trial.values, f, gradient.values);
    } else {
      machine.tell(candidate, trial.values, f, gradient.values);
      choice_ = {};
      compared_ = 0;
    }
    ++progress_.evaluations;
  }

  HOTLOOP_INLINE void report() const {
    team_.each_element([&](int k, int i) {
      if (i < N)
        job_.outputs.x.at<T>(problem_, i) = invalid_ ? progress_.best_f : padded(best_, k, i);
    });
    if (team_.leads()) job_.outputs.report(problem_, progress_);
  }

 private:
  using Vector = typename Team::Vector;
  static constexpr bool shared = Team::count < N;

  // Variables that are not in use keep their starting values.
  HOTLOOP_INLINE T padded(const Vector& vector, int k, int i) const {
    return is_.ragged && i >= team_.n ? job_.inputs.x0.at<T>(problem_, i) : vector.values[k];
  }

  // The objective gets copies of the vectors. Indexing an array by a variable forces it out of
  // registers, and this way that cannot happen to the solver's own.
  HOTLOOP_INLINE T evaluate(const Vector& trial, Vector& gradient) const {
    T own_x[shared ? 1 : N];
    T own_g[shared ? 1 : N];
    T* const x = shared ? exchange_ : own_x;
    T* const g = shared ? exchange_ + N : own_g;
    team_.each_element([&](int k, int i) {
      if (i >= N) return;
      x[shared ? i : k] = padded(trial, k, i);
      g[shared ? i : k] = 0;
    });
    team_.sync();
    const T f = call(x, g);
    team_.sync();
    team_.each_element(
        [&](int k, int i) { gradient.values[k] = i < N && i < team_.n ? g[shared ? i : k] : 0; });
    return f;
  }

  // Calls whichever of the three forms in lbfgs/functor.hpp the objective has.
  HOTLOOP_INLINE T call(const T* x, T* g) const {
    const T* const row = job_.data_size > 0 ? job_.data.row<T>(problem_) : nullptr;
    const Problem<T> problem{row, job_.data_size, team_.n, problem_};
    const Lanes lanes(team_.lanes, team_.lane);
    if constexpr (requires { functor_(x, g, problem, lanes); }) {
      // The sum hands the leader's value to every lane, so that lanes which disagree cannot take
      // different branches.
      const T f = functor_(x, g, problem, lanes);
      return lanes.sum(team_.leads() ? f : 0);
    } else if constexpr (requires { functor_(x, g, problem); }) {
      return lanes.sum<T>(team_.leads() ? functor_(x, g, problem) : 0);
    } else {
      // The gradient comes from dual numbers. Every lane evaluates the whole objective, but carries
      // the derivatives by its own variables only.
      using Number = Dual<T, min_of(Team::count, N)>;
      static_assert(
          requires(const Number* point) { functor_(point, problem); },
          "the objective must take (const T* x, T* g, Problem), the same and Lanes, or "
          "(const Number* x, Problem) for any Number; T is the type of x0");
      static_assert(N <= most_dual_variables,
                    "past 32 variables, the objective must give its own gradient");
      Number point[N];
      unrolled<N, 1, most_dual_variables>([&](int i) {
        point[i].value = x[i];
        unrolled<min_of(Team::count, N)>(
            [&](int k) { point[i].slopes[k] = i == k * team_.lanes + team_.rank() ? 1 : 0; });
      });
      const auto f = functor_(static_cast<const Number*>(point), problem);
      static_assert(sizeof f == sizeof(Number),
                    "an objective that gives only its value must return a Number, which carries "
                    "the gradient");
      unrolled<min_of(Team::count, N)>([&](int k) {
        const int i = shared ? k * team_.lanes + team_.rank() : k;
        if (i < N) g[i] = f.slopes[k];
      });
      return f.value;
    }
  }

  const Whole& job_;
  const Features is_;
  const Functor& functor_;
  Team& team_;
  Pairs& pairs_;
  T* const exchange_;

  long long problem_ = 0;
  bool invalid_ = false;
  Vector x_;
  Vector g_;
  Vector d_;
  Vector best_ = {};
  Vector lower_;
  Vector upper_;
  Vector scale_;
  Vector curvature_;
  Vector unit_;
  Progress<T> progress_;
  HistoryState<T> history_;
  Choice<T> choice_;
  int compared_ = 0;
};

/// The memory that solve_on_cpu needs, aligned as a vector of 8 elements is.
HOTLOOP_INLINE constexpr int cpu_values(int n, int history) {
  return (2 * ((n + 7) / 8 * 8) + 8) * history;
}

#ifndef __CUDACC_RTC__
/// Solves the problems [begin, end) on this thread.
template <class T, int N, class Functor>
[[gnu::flatten]] inline void solve_on_cpu(const Whole& job, Features features,
                                          const Functor& functor, long long begin, long long end,
                                          void* memory) {
#if defined(__CUDACC__)
  constexpr int native = 1;  // nvcc takes no vector types in code that a GPU could call.
#elif defined(__AVX__)
  constexpr int native = 32 / sizeof(T);
#else
  constexpr int native = 16 / sizeof(T);
#endif
  constexpr int width = min_of(native, N > 4 ? 8 : N > 2 ? 4 : N);
  constexpr int count = (N + width - 1) / width * width;
  using Team = LaneTeam<T, count, width>;
  Team team{N};
  T* const rows = static_cast<T*>(memory);
  const int history = job.settings.history;
  PlainPairs<Team> pairs(
      team,
      {{rows, 2 * count}, {rows + count, 2 * count}, {rows + 2 * count * history, 1}, history});
  WholeSolve<N, Team, PlainPairs<Team>, Functor> solve(job, features, functor, team, pairs,
                                                       nullptr);
  // A poll costs about a quarter of the cheapest evaluation.
  constexpr unsigned between_polls = 16;
  unsigned evaluations = 0;
  for (long long problem = begin; problem < end; ++problem) {
    solve.start(problem);
    while (!solve.finished()) {
      if (++evaluations % between_polls == 0) job.poll();
      solve.advance();
    }
    solve.report();
  }
}
#endif

#ifdef __CUDACC__
/// The kernel's body. Problems take different numbers of evaluations, so a team that finishes takes
/// the next from a counter. Each trip of the loop is one evaluation for every team, whatever its
/// problem's stage, so the lanes stay together and stay busy.
///
/// If a block has several warps, they start each trip together. They share no data, but what one
/// has fetched into the instruction cache then serves the others.
template <class T, int N, bool OnChip, class Functor>
__device__ __forceinline__ void solve_on_gpu(const Whole& job, Features features,
                                             const Functor& functor) {
  constexpr LaneLayout layout(N);
  using Team = LaneTeam<T, layout.count>;
  extern __shared__ __align__(16) unsigned char whole_solve_memory[];
  const int history = job.settings.history;
  const int pair_values = warp_values(layout.count, history);
  const unsigned warp = threadIdx.x / warp_lanes;
  const long long warp_of_grid = blockIdx.x * (blockDim.x / warp_lanes) + warp;
  T* const exchange = reinterpret_cast<T*>(whole_solve_memory) +
                      warp * (layout.exchange_values() + (OnChip ? pair_values : 0));
  Team team{N, layout.lanes, static_cast<int>(threadIdx.x % warp_lanes)};
  WarpPairs<Team> pairs(team,
                        OnChip ? exchange + layout.exchange_values()
                               : static_cast<T*>(job.pairs) + warp_of_grid * pair_values,
                        history);
  WholeSolve<N, Team, WarpPairs<Team>, Functor> solve(job, features, functor, team, pairs,
                                                      exchange + team.lane / layout.lanes * 2 * N);
  bool busy = false;
  bool spent = false;  // No problem is left for this team to take.
  while (!(blockDim.x == warp_lanes ? __all_sync(~0U, spent) : __syncthreads_and(spent))) {
    if (!busy && !spent) {
      unsigned long long problem = team.leads() ? atomicAdd(job.taken, 1ULL) : 0;
      if (layout.lanes > 1) problem = __shfl_sync(team.members(), problem, 0, layout.lanes);
      busy = static_cast<long long>(problem) < job.inputs.count;
      spent = !busy;
      if (busy) solve.start(static_cast<long long>(problem));
    }
    __syncwarp();
    if (!busy) continue;
    if (!solve.finished()) solve.advance();
    busy = !solve.finished();
    if (!busy) solve.report();
  }
}
#endif

}  // namespace hotloop::lbfgs::detail

// What is done to each problem. A job is a function of (team, problem); a back end only decides
// what a team is, and runs it on every problem. Beyond what ring.hpp lists, a team here supplies:
//
//   each_index(body)        body(i) for single variables, for arrays that may be strided
//   raise(shared, value)    an atomic maximum, to tell the host something
#pragma once

#include "core/arena.hpp"
#include "core/backend.hpp"
#include "core/strided.hpp"
#include "hotloop/lbfgs/machine.hpp"

namespace hotloop::lbfgs {

/// The rings of a batch, and a few more vectors for each problem.
struct Problems {
  DType dtype;
  int64_t count;
  int64_t n;
  int history;
  int vectors;
  int64_t pitch;  ///< n, rounded up so that every vector starts on 16 bytes.
  void* states;
  void* rho;
  void* rows;  ///< [count, 2 * history + vectors, pitch]

  Problems(Arena& arena, DType dtype, const Dims& shape, int history, int vectors);

  template <class T>
  HOTLOOP_INLINE detail::RingMemory<T> ring(int64_t problem) const {
    return {static_cast<detail::RingState<T>*>(states) + problem,
            static_cast<T*>(rho) + problem * history,
            static_cast<T*>(rows) + problem * (2 * history + vectors) * pitch, pitch, history};
  }

  template <class T>
  HOTLOOP_INLINE T* vector(int64_t problem, int which) const {
    return ring<T>(problem).pairs + (2 * history + which) * pitch;
  }
};

template <Isa isa, class Job>
void run(Cpu<isa> cpu, const Job& job, Arena& arena);
template <class Job>
void run(const Cuda& gpu, const Job& job, Arena& arena);

/// History keeps the previous point and gradient.
struct Previous {
  enum : std::uint8_t { x, g, vectors };

  template <class Team, class T>
  HOTLOOP_INLINE static void set(const Team& team, const Problems& problems, int64_t problem,
                                 const T* new_x, const T* new_g) {
    team.each([&](auto at) {
      const auto point = at.load(new_x);
      const auto gradient = at.load(new_g);
      at.store(problems.vector<T>(problem, x), point);
      at.store(problems.vector<T>(problem, g), gradient);
    });
  }
};

struct Reset {
  static constexpr bool reads_pairs = false;
  Problems problems;
  Source x;
  Source g;
  Source mask;  ///< Null for every problem.

  template <class Team, class T = typename Team::Scalar>
  HOTLOOP_INLINE void operator()(const Team& team, int64_t problem) const {
    if (mask.data != nullptr && *mask.at<std::uint8_t>(problem) == 0) return;
    Previous::set(team, problems, problem, x.at<T>(problem), g.at<T>(problem));
    team.publish([&] { *problems.ring<T>(problem).state = {}; });
  }
};

struct Step {
  static constexpr bool reads_pairs = true;
  Problems problems;
  Source x;
  Source g;
  Sink d;
  double min_curvature;

  template <class Team, class T = typename Team::Scalar>
  HOTLOOP_INLINE void operator()(const Team& team, int64_t problem) const {
    const T* const point = x.at<T>(problem);
    const T* const gradient = g.at<T>(problem);
    T* const direction = d.at<T>(problem);
    detail::Ring<Team> ring(team, problems.ring<T>(problem));
    ring.offer(
        [&](auto at) {
          return detail::Difference<typename Team::Pack>{
              at.load(point) - at.load(problems.vector<T>(problem, Previous::x)),
              at.load(gradient) - at.load(problems.vector<T>(problem, Previous::g))};
        },
        static_cast<T>(min_curvature));
    Previous::set(team, problems, problem, point, gradient);
    const T slope = ring.direction(
        direction, [&](auto at) { return at.load(gradient); },
        [](auto, auto value) { return value; });
    if (slope == 0) team.each([&](auto at) { at.store(direction, -at.load(gradient)); });
  }
};

/// What minimize keeps between evaluations.
struct Solver {
  enum : std::uint8_t { x, g, d, lower, upper, vectors };

  void* progress;
  void* trials;      ///< [count, n], dense: what the objective is given.
  uint64_t* signal;  ///< Jobs raise this, and the host reads it.

  template <class T>
  HOTLOOP_INLINE detail::Progress<T>& progress_of(int64_t problem) const {
    return static_cast<detail::Progress<T>*>(progress)[problem];
  }
};

/// Takes in the starts and the bounds. Signals count - problem for the first with bad bounds.
struct Start {
  static constexpr bool reads_pairs = false;
  Problems problems;
  Solver solver;
  Source x0;  ///< These three are by element. Null bounds are infinite.
  Source lower;
  Source upper;

  template <class Team, class T = typename Team::Scalar>
  HOTLOOP_INLINE void operator()(const Team& team, int64_t problem) const {
    team.each_index([&](int64_t i) {
      const int64_t item = problem * problems.n + i;
      const T low = lower.data != nullptr ? *lower.at<T>(item) : -infinity<T>;
      const T high = upper.data != nullptr ? *upper.at<T>(item) : infinity<T>;
      if (!(low <= high && low < infinity<T> && high > -infinity<T>)) {
        team.raise(solver.signal, problems.count - problem);
      }
      const T start = lesser(greater(*x0.at<T>(item), low), high);
      static_cast<T*>(solver.trials)[item] = start;
      problems.vector<T>(problem, Solver::x)[i] = start;
      problems.vector<T>(problem, Solver::g)[i] = 0;
      problems.vector<T>(problem, Solver::d)[i] = 0;
      problems.vector<T>(problem, Solver::lower)[i] = low;
      problems.vector<T>(problem, Solver::upper)[i] = high;
    });
    team.publish([&] {
      *problems.ring<T>(problem).state = {};
      solver.progress_of<T>(problem) = {};
    });
  }
};

/// Takes one evaluation. Signals `round` if any problem wants another.
struct Tell {
  static constexpr bool reads_pairs = true;
  Problems problems;
  Solver solver;
  detail::Limits<double> limits;
  uint64_t round;
  Source f;
  Source g;
  Sink x;
  Sink fun;
  Sink grad_norm;
  Sink status;
  Sink iterations;
  Sink evaluations;

  template <class Team, class T = typename Team::Scalar>
  HOTLOOP_INLINE void operator()(const Team& team, int64_t problem) const {
    detail::Progress<T> progress = solver.progress_of<T>(problem);
    if (progress.finished) return;
    const auto vector = [&](int which) { return problems.vector<T>(problem, which); };
    const detail::Vectors<T> vectors{.trial = static_cast<T*>(solver.trials) + problem * problems.n,
                                     .best = x.at<T>(problem),
                                     .x = vector(Solver::x),
                                     .g = vector(Solver::g),
                                     .d = vector(Solver::d),
                                     .lower = vector(Solver::lower),
                                     .upper = vector(Solver::upper)};
    const detail::Limits<T> own{T(limits.gtol), T(limits.ftol), T(limits.xtol), limits.max_iter};
    detail::Machine<Team>(team, problems.ring<T>(problem), vectors, own, progress)
        .tell(*f.at<T>(problem), g.at<T>(problem));

    team.publish([&] {
      solver.progress_of<T>(problem) = progress;
      if (!progress.finished) return team.raise(solver.signal, round);
      *fun.at<T>(problem) = progress.best_f;
      *grad_norm.at<T>(problem) = progress.best_grad_norm;
      *status.at<Status>(problem) = progress.status;
      *iterations.at<int32_t>(problem) = progress.iterations;
      *evaluations.at<int32_t>(problem) = progress.evaluations;
    });
  }
};

}  // namespace hotloop::lbfgs

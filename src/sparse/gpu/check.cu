// Runs checking/checked_solve.hpp on factors that are in memory, for either engine.
//
//   solve_sides    Each crew takes a few right-hand sides of one matrix, and leaves their verdicts.
//                  Whether a matrix is of its kind is one more job for a crew.
//   report         A block takes each system's worst verdict, and writes its status.
#include "sparse/checking/checked_solve.hpp"
#include "sparse/gpu/launching.cuh"
#include "sparse/gpu/stages.hpp"

namespace hotloop::sparse {
namespace {

template <class R>
struct Jobs {
  int width;
  int64_t columns;  ///< The right-hand sides of one matrix: the whole batch's, if it is broadcast.
  int64_t groups;   ///< Of `width` columns, for each matrix.
  int64_t kind_checks;
  Verdict<R>* verdicts;  ///< [systems, sides]
  R* flaws;              ///< [kind_checks]
};

template <class T, class Factors>
__global__ void __launch_bounds__(Factors::most_threads, Factors::least_blocks)
    solve_sides(const __grid_constant__ Solve job, const Jobs<RealOf<T>> jobs,
                const __grid_constant__ Crews<T, Factors> crews) {
  using Team = CrewTeam<T, Factors>;
  const int64_t solves = job.matrices * jobs.groups;
  for (int64_t number = crews.number(); number < solves + jobs.kind_checks;
       number += crews.count()) {
    if (const int64_t matrix = number - solves; matrix >= 0) {
      if (job.systems == job.matrices && !job.is_active(matrix)) continue;
      const Crew crew = crews.crew(1);
      const Team team(job, crew, crews.memory(1), {matrix});
      const RealOf<T> flaw = Equations<Team>(team, job).flaw();
      if (crew.member() == 0) jobs.flaws[matrix] = flaw;
      continue;
    }
    const Crew crew = crews.crew(jobs.width);
    const int64_t own = number % jobs.groups * jobs.width + crew.column();
    const int64_t column = number / jobs.groups * jobs.columns + min_of(own, jobs.columns - 1);
    const Team team(job, crew, crews.memory(jobs.width),
                    {column / job.sides, column % job.sides, own >= jobs.columns});
    const auto verdict = CheckedSolve<Team>(team, job).solve_side(0, team.is_active());
    if (crew.member() == 0 && team.is_active()) jobs.verdicts[column] = verdict;
  }
}

// It never substitutes, so the engine makes no difference.
template <class T>
__global__ void report(const __grid_constant__ Solve job, const Jobs<RealOf<T>> jobs) {
  using Team = CrewTeam<T, KeptSlots<T>>;
  using R = RealOf<T>;
  const int64_t system = blockIdx.x;
  const Crew crew(1, 1, nullptr, nullptr);
  const Team team(job, crew, {}, {system});
  Verdict<R> worst;
  if (team.is_active()) {
    for (int64_t side = crew.member(); side < job.sides; side += crew.members())
      worst = worse_of(worst, jobs.verdicts[system * job.sides + side]);
    worst = crew.reduce(worst, [](Verdict<R> a, Verdict<R> b) { return worse_of(a, b); });
    const R flaw = jobs.kind_checks == 0 ? 0 : jobs.flaws[job.matrices == 1 ? 0 : system];
    if (flaw != 0) worst.status = flaw;
  }
  CheckedSolve<Team>(team, job).report(team.is_active(), worst);
}

template <class T, class Factors>
void solve_all(const Cuda& gpu, const Solve& job, Arena& arena) {
  using R = RealOf<T>;
  const auto kernel = solve_sides<T, Factors>;
  Jobs<R> jobs{};
  jobs.columns = job.systems / job.matrices * job.sides;
  const bool is_wide =
      2 * jobs.columns >= wide_crew && Factors::repays_width(gpu, job.systems * job.sides);
  jobs.width = is_wide ? wide_crew : 1;
  jobs.groups = ceil_div(jobs.columns, jobs.width);
  jobs.kind_checks = job.plan.matrix.kind == Kind::general || job.sides == 0 ? 0 : job.matrices;
  jobs.verdicts = arena.take<Verdict<R>>(job.systems * job.sides);
  jobs.flaws = arena.take<R>(jobs.kind_checks);

  // Blocks are halved until every solve has a crew. Any that are then left over join those crews.
  const int64_t solves = max_of<int64_t>(job.matrices * jobs.groups, 1);
  BlockShape shape = block_shape<Factors>(gpu, kernel, job.plan, jobs.width);
  while (shape.resident < solves && shape.threads > Factors::least_threads)
    shape = block_shape<Factors>(gpu, kernel, job.plan, jobs.width,
                                 shape.threads / (2 * gpu::warp_size));
  const auto blocks =
      static_cast<int>(std::clamp<int64_t>(shape.resident / solves, 1, shape.useful));
  const Crews<T, Factors> crews(job.plan, shape, blocks, jobs.width,
                                job.matrices * jobs.groups + jobs.kind_checks, 0, arena);
  if (arena.sizing()) return;

  crews.launch(gpu, kernel, job, jobs);
  constexpr int threads = gpu::usual_block;
  gpu::launch(gpu, report<T>, {job.systems, threads, threads / gpu::warp_size * sizeof(Partial)},
              job, jobs);
}

}  // namespace

void solve_with_crews(const Cuda& gpu, const Solve& job, Arena& arena) {
  with_factors(job, [&]<class T, class Factors>(T, std::type_identity<Factors>) {
    solve_all<T, Factors>(gpu, job, arena);
  });
}

int64_t factors_bytes(const Solve& job) {
  int64_t size = 0;
  with_factors(job, [&]<class T, class Factors>(T, std::type_identity<Factors>) {
    size = Factors::size(job.plan);
  });
  return size * size_of(job.dtype);
}

}  // namespace hotloop::sparse

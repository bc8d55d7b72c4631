// Runs checking/inspection.hpp on kept factors, a vector of systems or one system to a thread.
#include "sparse/checking/inspection.hpp"
#include "sparse/cpu/team.hpp"

namespace hotloop::sparse {
namespace {

// `size` is that of one team's factors.
template <class T, class Value, class Factors>
void inspect(int threads, const Inspect& job, int64_t size, Arena& arena) {
  using Team = CpuTeam<T, Value, Factors>;
  const Solve& plain = job.plain;
  const int64_t teams = ceil_div(plain.systems, Team::width);
  const int64_t grain = grain_for(size * int64_t{sizeof(Value)});
  // A worker has the teams' memory, then the guess, then any copy of the values.
  const int64_t guess_at = team_size(plain.plan);
  const int64_t values_at = 2 * guess_at;
  const int64_t own = values_at + (Team::width > 1 ? plain.plan.matrix.nnz : 0);
  auto* const scratch = arena.take<Value>(own * workers_for(threads, teams, grain));
  if (arena.sizing()) return;

  share_out(threads, teams, grain, [&](int64_t number, int worker) {
    const Columns systems{number * Team::width, plain.systems};
    Value* const mine = scratch + own * worker;
    const Factors factors(plain, {plain, systems.first, mine + values_at},
                          static_cast<Value*>(plain.kept) + number * size);
    const Team team(plain, factors, systems, mine);
    const Team transposed(job.transposed, factors, systems, mine);
    Inspection<Team>(team, transposed, job, mine + guess_at).run();
  });
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Inspect& job, Arena& arena) {
  const Uploaded& plan = job.plain.plan;
  with_number(job.plain.dtype, [&]<class T>(T) {
    with_layout<T>(
        plan, job.plain.matrices,
        [&]<class Value>(Value) {
          using Factors = LockstepFactors<T, Value>;
          inspect<T, Value, Factors>(cpu.threads, job, Factors::size(plan.structure), arena);
        },
        [&] {
          inspect<T, T, FactorsOfOne<T>>(cpu.threads, job, FactorsOfOne<T>::size(plan), arena);
        });
  });
}

}  // namespace hotloop::sparse

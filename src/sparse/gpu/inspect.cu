// Runs checking/inspection.hpp on kept factors, with a crew for each system.
#include "sparse/checking/inspection.hpp"
#include "sparse/gpu/launching.cuh"

namespace hotloop::sparse {
namespace {

// An inspection has many loops, and solves in three places. Unrolled and inlined, it would take
// minutes to compile.
template <class T, class Factors>
struct Compact : Factors {
  static constexpr int in_flight = 1;

  using Factors::Factors;

  __device__ __noinline__ void substitute(const Crew& crew, const CrewMemory<T>& memory) const {
    Factors::substitute(crew, memory);
  }
};

template <class T, class Factors>
__global__ void __launch_bounds__(Factors::most_threads, Factors::least_blocks)
    inspect(const __grid_constant__ Inspect job, const __grid_constant__ Crews<T, Factors> crews) {
  using Team = CrewTeam<T, Compact<T, Factors>>;
  for (int64_t system = crews.number(); system < job.plain.systems; system += crews.count()) {
    const Team team(job.plain, crews.crew(1), crews.memory(1), {system});
    const Team transposed(job.transposed, crews.crew(1), crews.memory(1), {system});
    Inspection<Team>(team, transposed, job, crews.spare()).run();
  }
}

}  // namespace

// A crew's shape sets the order of the sums, so it must not depend on the batch.
void run(const Cuda& gpu, const Inspect& job, Arena& arena) {
  constexpr int most_warps = 8;
  const Uploaded& plan = job.plain.plan;
  with_factors(job.plain, [&]<class T, class Factors>(T, std::type_identity<Factors>) {
    const BlockShape shape = block_shape<Factors>(gpu, inspect<T, Factors>, plan, 1, most_warps);
    const int blocks = plan.engine == Engine::frontal ? shape.useful : 1;
    const Crews<T, Factors> crews(plan, shape, blocks, 1, job.plain.systems, plan.matrix.n, arena);
    if (!arena.sizing()) crews.launch(gpu, inspect<T, Factors>, job);
  });
}

}  // namespace hotloop::sparse

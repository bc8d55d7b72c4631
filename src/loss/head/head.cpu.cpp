// The head's jobs on a CPU: a thread walks whole rows of a tile, bound by their exponentials.
#include "loss/cross_entropy/row_worker.hpp"
#include "loss/head/divergence.hpp"
#include "loss/head/tokens.hpp"
#include "loss/walk/cpu_team.hpp"

namespace hotloop::loss {
namespace {

template <class Job>
void walk_tile(int threads, const Job& job, const Arena& arena) {
  if (!arena.sizing())
    walk_rows(threads, job.whole.dtype, job.whole.rows(), job.columns.count, job);
}

template <class Job>
void walk_both(int threads, const Job& job, const Arena& arena) {
  if (!arena.sizing()) walk_rows(threads, job.student.dtype, job.tokens, job.count, job);
}

template <class Job, class Write>
void for_each_token(int threads, const Job& job, Write write) {
  walk_rows(threads, job.whole.dtype, job.whole.rows(), 0,
            [&]<class Team>(Team, int64_t token) { write(typename Team::Real{}, token); });
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const SummarizeTile& job, Arena& arena) {
  walk_tile(cpu.threads, job, arena);
}

template <>
void run(Cpu<simd::isa> cpu, const Conclude& job, Arena& arena) {
  if (arena.sizing()) return;
  check_targets(cpu.threads, job.whole);
  with_dtype<float, double>(job.whole.dtype, [&]<class Real>(Real) {
    const int64_t unsealed = find_first(cpu.threads, 0, job.whole.rows(), [&](int64_t token) {
      return !job.is_sealed(token, job.total<Real>(token));
    });
    if (unsealed < job.whole.rows()) throw_fault(unsealed_site, unsealed, 0, 0);
  });
  for_each_token(cpu.threads, job, [&]<class Real>(Real, int64_t token) {
    job.write(token, job.total<Real>(token));
  });
}

template <>
void run(Cpu<simd::isa> cpu, const FindSlopes& job, Arena& arena) {
  if (arena.sizing()) return;
  for_each_token(cpu.threads, job,
                 [&]<class Real>(Real, int64_t token) { job.write<Real>(token); });
}

template <>
void run(Cpu<simd::isa> cpu, const TileGradient& job, Arena& arena) {
  walk_tile(cpu.threads, job, arena);
}

template <>
void run(Cpu<simd::isa> cpu, const SummarizeDivergence& job, Arena& arena) {
  walk_both(cpu.threads, job, arena);
}

template <>
void run(Cpu<simd::isa> cpu, const SummarizeMixture& job, Arena& arena) {
  walk_both(cpu.threads, job, arena);
}

template <>
void run(Cpu<simd::isa> cpu, const DivergenceGradient& job, Arena& arena) {
  walk_both(cpu.threads, job, arena);
}

}  // namespace hotloop::loss

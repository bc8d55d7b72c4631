// Shares a batch among the CPU's threads, with a team of cpu_teams.hpp for each problem. A
// problem's pairs are contiguous, so the two-loop recursion's second loop finds them in the cache.
// When there are fewer large problems than threads, they go one at a time, and all the threads
// share most of the passes.
#include "core/simd/cache.hpp"
#include "lbfgs/shifted/shifted.hpp"
#include "lbfgs/teams/cpu_teams.hpp"
#include "lbfgs/teams/jobs.hpp"

namespace hotloop::lbfgs {
namespace {

// A padded copy of the caller's short rows, with the oldest pair already dropped for a shift.
template <class Team>
class CopiedBuffers : public detail::PlainPairs<Team> {
 public:
  using T = typename Team::Scalar;
  using Vector = typename Team::Vector;

  CopiedBuffers(const Team& team, const detail::PairRows<T>& given, int shift)
      : detail::PlainPairs<Team>(
            team,
            {{s_[0].values, Team::count}, {y_[0].values, Team::count}, given.rho, given.history}),
        given_(given) {
    for (int slot = shift; slot < given.history; ++slot) {
      s_[slot - shift] = team.open(given.s[slot]);
      y_[slot - shift] = team.open(given.y[slot]);
    }
  }

  template <class MakeDifference>
  void append(MakeDifference difference, T rho) {
    Shift::push(given_.rho, given_.history, rho);
    this->put(given_.history - 1, difference, rho);
    for (int slot = 0; slot < given_.history; ++slot) {
      this->team_.close(s_[slot], given_.s[slot]);
      this->team_.close(y_[slot], given_.y[slot]);
    }
  }

 private:
  const detail::PairRows<T> given_;
  Vector s_[detail::longest_history];
  Vector y_[detail::longest_history];
};

// The caller's buffers have a stream for each row, which are too many for the processor to follow
// unless the rows are long.
template <class T>
HOTLOOP_INLINE void prefetch_buffers(const Shift& job, int64_t problem) {
  constexpr int64_t most_row_bytes = 2048;
  if (job.n * int64_t{sizeof(T)} > most_row_bytes) return;
  const auto prefetch_both = [&](const T* first, const T* second) {
    for (int64_t i = 0; i < job.n; i += simd::cache_line / sizeof(T))
      simd::prefetch(first + i), simd::prefetch(second + i);
  };
  if (job.shifts()) {
    prefetch_both(job.x.row<T>(problem), job.g.row<T>(problem));
    prefetch_both(job.x_prev.row<T>(problem), job.g_prev.row<T>(problem));
  }
  const detail::PairRows<T> rows = job.rows<T>(problem);
  for (int slot = 0; slot < job.history; ++slot) prefetch_both(rows.s[slot], rows.y[slot]);
}

template <class T, int Count>
[[gnu::flatten]] void shift_short_problems(const Shift& job, Piece piece) {
  const ShortTeam<T, Count> team{{static_cast<int>(job.n)}};
  for (int64_t problem = piece.begin; problem < piece.end; ++problem) {
    if (Count * sizeof(T) >= 32) prefetch_buffers<T>(job, min_of(problem + 2, piece.end - 1));
    CopiedBuffers buffers(team, job.rows<T>(problem), job.shifts() ? 1 : 0);
    job(team, buffers, problem);
  }
}

// The recursion reads a problem's rows out of order, which the processor does not foresee. Long
// rows it follows by itself.
template <class T, class Job>
void prefetch(const Job& job, int64_t problem) {
  constexpr int64_t most_bytes = 32 << 10;
  const Problems& problems = job.problems;
  const int64_t bytes = problems.problem_stride * int64_t{sizeof(T)};
  if (bytes > most_bytes || !job.template is_due<T>(problem)) return;
  const char* const rows = reinterpret_cast<const char*>(problems.pairs<T>(problem).s[0]);
  const int64_t row_bytes = problems.row_stride * int64_t{sizeof(T)};
  const int64_t filled = 2 * job.template slots<T>(problem) * row_bytes;
  for (int64_t at = 0; at < filled; at += simd::cache_line) simd::prefetch(rows + at);
  for (int64_t at = 2 * problems.history * row_bytes; at < bytes; at += simd::cache_line)
    simd::prefetch(rows + at);
}

template <class Team, class Job, class T = typename Team::Scalar>
[[gnu::flatten]] void take_padded_problems(const Job& job, Piece piece) {
  for (int64_t problem = piece.begin; problem < piece.end; ++problem) {
    if (!job.template is_due<T>(problem)) continue;
    if (problem + 1 < piece.end) prefetch<T>(job, problem + 1);
    const Team team{{static_cast<int>(job.size(problem))}};
    detail::PlainPairs<Team> pairs(team, job.problems.template pairs<T>(problem));
    job(team, pairs, problem);
  }
}

// Calls body(helpers, problem, is_last) for each problem. Unless it is the last, the same thread
// takes the next.
template <class T, class Body>
void for_each_problem(int threads, int64_t count, int64_t n, int history, Body body) {
  const int helpers = count < threads && n > 2 * shortest_piece ? threads : 1;
  const int64_t row_bytes = round_up(n * int64_t{sizeof(T)}, simd::cache_line);
  parallel_by_shares(threads / helpers, count, grain_for((2 * history + 4) * row_bytes),
                     [&](Piece piece) {
                       for (int64_t problem = piece.begin; problem < piece.end; ++problem)
                         body(helpers, problem, problem + 1 == piece.end);
                     });
}

}  // namespace

template <Isa isa, TeamJob Job>
void run(Cpu<isa> cpu, const Job& job, Arena& arena) {
  if (arena.sizing()) return;
  const Problems& problems = job.problems;
  with_dtype<float, double>(problems.dtype, [&]<class T>(T) {
    if (const int64_t pitch = problems.row_stride; problems.n <= most_padded_variables) {
      const auto take = pitch == 4    ? take_padded_problems<ShortTeam<T, 4>, Job>
                        : pitch == 8  ? take_padded_problems<ShortTeam<T, 8>, Job>
                        : pitch == 16 ? take_padded_problems<ShortTeam<T, 16>, Job>
                        : pitch == 32 ? take_padded_problems<ShortTeam<T, 32>, Job>
                                      : take_padded_problems<PaddedTeam<T>, Job>;
      return parallel_by_shares(cpu.threads, problems.count,
                                grain_for((2 * problems.history + 4) * pitch * sizeof(T)),
                                [&](Piece piece) { take(job, piece); });
    }
    for_each_problem<T>(cpu.threads, problems.count, problems.n, problems.history,
                        [&](int helpers, int64_t problem, bool is_last) {
                          if (!job.template is_due<T>(problem)) return;
                          if (!is_last) prefetch<T>(job, problem + 1);
                          const VectorTeam<T> team{job.size(problem), helpers};
                          detail::PlainPairs<VectorTeam<T>> pairs(team, problems.pairs<T>(problem));
                          job(team, pairs, problem);
                        });
  });
}

template void run(Cpu<simd::isa>, const Step&, Arena&);
template void run(Cpu<simd::isa>, const Tell&, Arena&);

template <>
void run(Cpu<simd::isa> cpu, const Shift& job, Arena& arena) {
  if (arena.sizing()) return;
  with_dtype<float, double>(job.dtype, [&]<class T>(T) {
    if (job.n <= most_short_variables && job.task != Shift::Task::push_rho) {
      const auto take = job.n <= 4    ? shift_short_problems<T, 4>
                        : job.n <= 8  ? shift_short_problems<T, 8>
                        : job.n <= 16 ? shift_short_problems<T, 16>
                                      : shift_short_problems<T, 32>;
      return parallel_by_shares(cpu.threads, job.count,
                                grain_for((2 * job.history + 4) * simd::cache_line),
                                [&](Piece piece) { take(job, piece); });
    }
    for_each_problem<T>(cpu.threads, job.count, job.n, job.history,
                        [&](int helpers, int64_t problem, bool) {
                          if (job.task != Shift::Task::push_rho && problem + 1 < job.count)
                            prefetch_buffers<T>(job, problem + 1);
                          shift_in_place(job, VectorTeam<T>{job.n, helpers}, problem);
                        });
  });
}

}  // namespace hotloop::lbfgs

// Spreads a batch over the CPU's lanes and threads, in whichever way has enough work for them:
//
//   many light systems       a system in each lane, and vectors of them shared among the threads
//   many heavy systems       a thread for each, and its right-hand sides in the lanes
//   a few systems            one after another, with the threads sharing its fronts and then its
//                            right-hand sides
#include "sparse/checking/checked_solve.hpp"
#include "sparse/cpu/team.hpp"

namespace hotloop::sparse {
namespace {

using Task = Solve::Task;

int affordable(int threads, const Solve& job, int64_t bytes_each) {
  if (!job.is_fresh()) return threads;
  return static_cast<int>(
      min_of<int64_t>(threads, ceil_div(most_workspace_bytes, max_of<int64_t>(bytes_each, 1))));
}

template <class T, class Value>
void solve_in_lanes(int threads, const Solve& job, Arena& arena) {
  using Factors = LockstepFactors<T, Value>;
  using Team = CpuTeam<T, Value, Factors>;
  const int64_t size = Factors::size(job.plan.structure);
  const int64_t teams = ceil_div(job.systems, Team::width);
  const int64_t grain = grain_for((size + job.plan.matrix.n) * int64_t{sizeof(Value)});
  threads = affordable(threads, job, size * int64_t{sizeof(Value)});

  // A worker has the team's memory, which factoring borrows, then the values, then any factors.
  const int64_t values_at = team_size(job.plan);
  const int64_t factors_at = values_at + job.plan.matrix.nnz;
  const int64_t own = factors_at + (job.is_fresh() ? size : 0);
  auto* const scratch = arena.take<Value>(workers_for(threads, teams, grain) * own);
  if (arena.sizing()) return;

  interruptible_for(threads, teams, grain, [&](Piece piece) {
    Value* const mine = scratch + piece.worker * own;
    for (int64_t number = piece.begin; number < piece.end; ++number) {
      const int64_t first = number * Team::width;
      const Factors factors(
          job, {job, first, mine + values_at},
          job.is_fresh() ? mine + factors_at : static_cast<Value*>(job.kept) + number * size);
      const Team team(job, factors, {first, job.systems}, mine);
      if (job.task != Task::solve && team.any(team.is_active())) factors.factor(mine);
      if (job.task != Task::factor) CheckedSolve<Team>(team, job).run();
    }
  });
}

// Takes one matrix at a time through its factorisation and all its right-hand sides. Those are the
// whole batch's if the matrix is broadcast.
template <class T>
class MatrixWorker {
 public:
  MatrixWorker(const Solve& job, int threads, Arena& arena)
      : job_(job),
        threads_(threads),
        systems_(job.matrices == 1 ? job.systems : 1),
        columns_(systems_ * job.sides),
        grain_(grain_for(job.plan.fill * int64_t{sizeof(Lanes<T>)})),
        factors_(arena.take<T>(job.is_fresh() ? FactorsOfOne<T>::size(job.plan) : 0)),
        verdicts_(arena.take<Verdict<R>>(columns_)) {
    // Factoring is over before solving begins, so the two share their scratch.
    const int64_t factoring =
        job.task == Task::solve ? 0 : FactorsOfOne<T>::factoring_size(job.plan, threads);
    const int64_t vectors =
        uses_lanes() ? width * workers_for(threads, ceil_div(columns_, width), grain_) : 1;
    scratch_ = arena.take<T>(max_of(factoring, vectors * team_size(job.plan)));
  }

  void run(int64_t matrix) const {
    const FactorsOfOne<T> factors(
        job_, {job_, matrix},
        job_.is_fresh() ? factors_
                        : static_cast<T*>(job_.kept) + matrix * FactorsOfOne<T>::size(job_.plan));
    bool is_wanted = false;
    for (int64_t i = 0; i < systems_ && !is_wanted; ++i) is_wanted = job_.is_active(matrix + i);
    if (is_wanted && job_.task != Task::solve) {
      factors.factor(threads_, scratch_);
      const Alone first(job_, factors, {matrix, matrix + 1}, scratch_);
      factors.flaw = CheckedSolve<Alone>(first, job_).flaw();
    }
    if (job_.task == Task::factor) return;

    const R flaw = is_wanted && job_.sides > 0 ? factors.flaw : 0;
    const bool solves = is_wanted && flaw == 0;
    if (solves) uses_lanes() ? solve<Lanes<T>>(factors, matrix) : solve<T>(factors, matrix);
    for (int64_t i = 0; i < systems_; ++i) {
      Verdict<R> worst{.status = flaw};
      for (int64_t side = 0; solves && side < job_.sides; ++side)
        worst = worse_of(worst, verdicts_[i * job_.sides + side]);
      const Alone team(job_, factors, {matrix + i, matrix + i + 1}, scratch_);
      CheckedSolve<Alone>(team, job_).report(team.is_active(), worst);
    }
  }

 private:
  using R = RealOf<T>;
  using Alone = CpuTeam<T, T, FactorsOfOne<T>>;
  static constexpr int width = width_of<Lanes<T>>;

  // A vector of right-hand sides takes about as long as this many do one by one.
  static constexpr int least_lanes = width > 4 ? 3 : 2;

  bool uses_lanes() const { return columns_ >= least_lanes; }

  template <class Value>
  [[gnu::noinline]] void solve(const FactorsOfOne<T>& factors, int64_t matrix) const {
    using Team = CpuTeam<T, Value, FactorsOfOne<T>>;
    const int64_t first = matrix * job_.sides;
    share_out(Team::width > 1 ? threads_ : 1, ceil_div(columns_, Team::width), grain_,
              [&](int64_t number, int worker) {
                const int64_t column = number * Team::width;
                const Team team(job_, factors, {first + column, first + columns_, job_.sides},
                                reinterpret_cast<Value*>(scratch_) + worker * team_size(job_.plan));
                const auto [error, status] =
                    CheckedSolve<Team>(team, job_).solve_side(0, team.is_active());
                for (int lane = 0; lane < team.lanes(); ++lane)
                  verdicts_[column + lane] = {lane_of(error, lane), lane_of(status, lane)};
              });
  }

  const Solve& job_;
  const int threads_;
  const int64_t systems_;
  const int64_t columns_;
  const int64_t grain_;
  T* const factors_;
  Verdict<R>* const verdicts_;
  T* scratch_;
};

template <class T>
void solve_by_matrices(int threads, const Solve& job, Arena& arena) {
  const int64_t bytes = FactorsOfOne<T>::size(job.plan) * int64_t{sizeof(T)};
  const int64_t grain = grain_for(bytes * max_of<int64_t>(job.sides, 1));
  const bool is_divisible = job.plan.fronts.most_tasks > 1 || job.sides >= 2 * width_of<Lanes<T>>;
  const int workers = workers_for(affordable(threads, job, bytes), job.matrices, grain);
  // Threads that share one matrix wait for each other at times, so they do so only if a matrix
  // each would leave many idle.
  const bool together = is_divisible && (job.matrices == 1 || 2 * workers <= threads);
  const int inner = together ? threads : 1;
  const int outer = together ? 1 : workers;

  Arena sizer;
  const MatrixWorker<T> sized(job, inner, sizer);
  const auto each = static_cast<int64_t>(sizer.bytes());
  char* const memory = arena.take<char>(outer * each);
  if (arena.sizing()) return;
  share_out(outer, job.matrices, grain, [&](int64_t matrix, int worker) {
    Arena own(memory + worker * each);
    MatrixWorker<T>(job, inner, own).run(matrix);
  });
}

// Without kept factors, there is a choice. Lanes of systems could leave threads idle that large
// systems, or many right-hand sides, would keep busy.
template <class T>
bool prefers_lanes(int threads, const Solve& job, int64_t width) {
  constexpr int64_t full_width = width_of<Lanes<T>>;
  if (!job.is_fresh() || job.matrices >= full_width * threads) return true;
  const bool is_small = grain_for(job.plan.fill * int64_t{sizeof(T)}) > 1;
  // A full vector takes about as long as two systems, and a narrow one as one.
  const int64_t turns = width == full_width ? 2 : 1;
  return job.sides < full_width && (is_small || job.matrices > turns * threads);
}

// Full vectors of large systems take more memory than a cache holds or an allocator keeps. Touching
// it costs more than narrow ones do, unless it then serves many more systems.
template <class T>
bool prefers_narrow_lanes(const Solve& job) {
  constexpr int64_t most_bytes = int64_t{32} << 20;
  const Uploaded& plan = job.plan;
  if (!job.is_fresh() || plan.engine != Engine::lockstep) return false;
  const int64_t values =
      team_size(plan) + plan.matrix.nnz + LockstepFactors<T, T>::size(plan.structure);
  return job.matrices >= 2 && job.matrices <= 2 * width_of<Lanes<T>> &&
         values * int64_t{sizeof(Lanes<T>)} > most_bytes;
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Solve& job, Arena& arena) {
  if (job.systems == 0) return;
  with_number(job.dtype, [&]<class T>(T) {
    const auto one_by_one = [&] { solve_by_matrices<T>(cpu.threads, job, arena); };
    const auto in_lanes = [&]<class Value>(Value) {
      prefers_lanes<T>(cpu.threads, job, width_of<Value>)
          ? solve_in_lanes<T, Value>(cpu.threads, job, arena)
          : one_by_one();
    };
    if (prefers_narrow_lanes<T>(job)) return in_lanes(NarrowLanes<T>{});
    with_layout<T>(job.plan, job.matrices, in_lanes, one_by_one);
  });
}

template <>
void run(Cpu<simd::isa>, const KeptSize& size, Arena& arena) {
  const Solve& job = size.job;
  with_number(job.dtype, [&]<class T>(T) {
    with_layout<T>(
        job.plan, job.matrices,
        [&]<class Value>(Value) {
          arena.take<Value>(ceil_div(job.matrices, width_of<Value>) *
                            LockstepFactors<T, Value>::size(job.plan.structure));
        },
        [&] { arena.take<T>(job.matrices * FactorsOfOne<T>::size(job.plan)); });
  });
}

}  // namespace hotloop::sparse

// One team's whole job: assemble, factor, solve, check, refine and report.
//
// The systems of a team take the same steps, but a system that is finished keeps what it has, so
// its bits never depend on its neighbours. Beyond what lu.hpp lists, a Team supplies:
//
//   read(array, side, i), write(array, side, i, value)    the caller's arrays, for its systems
//   once(body)      body() on one member for each system
//   max(value)      over the members, system by system
//   any(condition)  over the members and the systems
#pragma once

#include "sparse/lu.hpp"
#include "sparse/solve.hpp"

namespace hotloop::sparse {

template <class Team>
class CheckedSolve {
 public:
  using Value = typename Team::Value;
  using Condition = decltype(Value{} < Value{});

  HOTLOOP_INLINE CheckedSolve(const Team& team, const Solve& job)
      : team_(team), job_(job), schedule_(job.schedule) {}

  HOTLOOP_INLINE void run() const {
    Value input_size = assemble();
    Lu<Team>(team_, schedule_).factor();

    Value error{};
    Value status = code(Status::solved);
    for (int64_t side = 0; side < job_.sides; ++side) {
      const Value rhs_size = load(side);
      const Verdict verdict = solve(side, rhs_size);
      team_.each(0, schedule_.n, [&](int32_t i) {
        team_.write(job_.x, side, schedule_.column_of[i], at(Schedule::best, i));
        input_size = greater(input_size, size(team_.read(job_.rhs, side, i)));
      });
      error = greater(error, verdict.error);
      status = verdict.solved ? status : code(Status::inaccurate);
    }
    status = error < infinity<double> ? status : code(Status::singular);
    status = team_.max(input_size) < infinity<double> ? status : code(Status::not_finite);

    const Condition failed = status > code(Status::inaccurate);
    if (team_.any(failed)) erase(failed);
    team_.once([&] {
      team_.write(job_.status, 0, 0, status);
      team_.write(job_.backward_error, 0, 0, failed ? every(not_a_number<double>) : error);
    });
  }

 private:
  // A small backward error is not enough: a singular system can get one from a huge x.
  static constexpr double most_relative_residual = 1e-3;

  struct Verdict {
    Value error;  // Infinite if x is not finite.
    Condition solved;
  };

  HOTLOOP_INLINE static Value every(double value) { return Value{} + value; }
  HOTLOOP_INLINE static Value code(Status status) { return every(static_cast<int>(status)); }

  // The absolute value, with NaN counted as infinite so that a maximum cannot lose it.
  HOTLOOP_INLINE static Value size(Value value) {
    return lesser(every(infinity<double>), magnitude(value));
  }

  HOTLOOP_INLINE Value& at(Schedule::Vector vector, int32_t i) const {
    return team_[schedule_.slot(vector, i)];
  }

  // Calls visit(entry, value) along a row of A, with repeated entries summed.
  template <class Visit>
  HOTLOOP_INLINE void for_row(int32_t i, Visit visit) const {
    Value value{};
    for (int32_t e = schedule_.entry_start[i]; e < schedule_.entry_start[i + 1]; ++e) {
      const Entry entry = schedule_.entries[e];
      value += team_.read(job_.values, 0, entry.source);
      if (entry.slot < 0) continue;
      visit(entry, value);
      value = Value{};
    }
  }

  // Puts A into the factors' storage. Returns the largest row norm that this member saw.
  HOTLOOP_INLINE Value assemble() const {
    team_.each(0, 2 * schedule_.pairs, [&](int32_t slot) { team_[slot] = Value{}; });
    Value largest_norm{};
    team_.each(0, schedule_.n, [&](int32_t i) {
      Value norm{};
      for_row(i, [&](Entry entry, Value value) {
        team_[entry.slot] = value;
        norm += magnitude(value);
      });
      at(Schedule::row_norms, i) = norm;
      largest_norm = greater(largest_norm, size(norm));
    });
    return largest_norm;
  }

  // Starts from x = 0, whose residual is r. Returns the scaled norm of r.
  HOTLOOP_INLINE Value load(int64_t side) const {
    Value rhs_size{};
    team_.each(0, schedule_.n, [&](int32_t i) {
      const Value r = team_.read(job_.rhs, side, schedule_.row_of[i]);
      at(Schedule::work, i) = r;
      at(Schedule::best, i) = Value{};
      rhs_size = greater(rhs_size, size(r / at(Schedule::row_norms, i)));
    });
    return team_.max(rhs_size);
  }

  // Tries best + work as x, and leaves its residual in work.
  HOTLOOP_INLINE Verdict try_correction(int64_t side, Value rhs_size) const {
    Value x_size{};
    team_.each(0, schedule_.n, [&](int32_t i) {
      at(Schedule::trial, i) = at(Schedule::best, i) + at(Schedule::work, i);
      x_size = greater(x_size, size(at(Schedule::trial, i)));
    });
    Value residual_size{};
    team_.each(0, schedule_.n, [&](int32_t i) {
      Value residual = team_.read(job_.rhs, side, schedule_.row_of[i]);
      for_row(i, [&](Entry entry, Value value) {
        residual -= value * at(Schedule::trial, entry.column);
      });
      at(Schedule::work, i) = residual;
      residual_size = greater(residual_size, size(residual / at(Schedule::row_norms, i)));
    });
    x_size = team_.max(x_size);
    residual_size = team_.max(residual_size);

    // Halved, so that the sum of two finite sizes cannot overflow and make the error look like 0.
    const Value scale = x_size / 2 + rhs_size / 2;
    Value error = residual_size == 0 ? Value{} : size(residual_size / scale / 2);
    error = scale < infinity<double> ? error : every(infinity<double>);
    return {error, error < infinity<double> && error <= job_.options.tolerance &&
                       residual_size <= most_relative_residual * rhs_size};
  }

  // The first solve is the first refinement of x = 0. A system goes on only while it improves.
  HOTLOOP_INLINE Verdict solve(int64_t side, Value rhs_size) const {
    Verdict best{every(infinity<double>), {}};
    Condition wanted = Value{} == 0;
    for (int refinements = 0;; ++refinements) {
      Lu<Team>(team_, schedule_).substitute();
      const Verdict trial = try_correction(side, rhs_size);
      const Condition better = wanted && (trial.solved || trial.error < best.error);
      team_.each(0, schedule_.n, [&](int32_t i) {
        at(Schedule::best, i) = better ? at(Schedule::trial, i) : at(Schedule::best, i);
      });
      best = {better ? trial.error : best.error, better ? trial.solved : best.solved};
      wanted = better && !trial.solved;
      if (refinements == job_.options.max_refinements || !team_.any(wanted)) return best;
    }
  }

  HOTLOOP_INLINE void erase(Condition failed) const {
    for (int64_t side = 0; side < job_.sides; ++side) {
      team_.each(0, schedule_.n, [&](int32_t i) {
        team_.write(job_.x, side, i,
                    failed ? every(not_a_number<double>) : team_.read(job_.x, side, i));
      });
    }
  }

  const Team& team_;
  const Solve& job_;
  const Schedule& schedule_;
};

}  // namespace hotloop::sparse

// The four calls of hotloop/lbfgs/shifted.hpp, as one job for a team. A back end supplies the Pairs
// of pair_history.hpp, with one more member: append(difference, rho) shifts the caller's buffers
// down one place, and stores the new pair in the last.
#pragma once

#include "core/arena.hpp"
#include "core/backend.hpp"
#include "hotloop/detail/lbfgs/batch.hpp"
#include "hotloop/detail/lbfgs/two_loop.hpp"

namespace hotloop::lbfgs {

using detail::each_apart;

/// One of the caller's S, Y and rho: a row, or a single value, for each pair of each problem.
struct Buffers {
  detail::Table table;
  int64_t slot_stride;

  template <class T>
  HOTLOOP_INLINE detail::Spaced<T> of(int64_t problem) const {
    return {table.row<T>(problem), slot_stride};
  }
};

struct Shift {
  enum class Task : std::uint8_t { update, direction, step, push_rho };

  Task task;
  DType dtype = {};
  int64_t count = 0;
  int64_t n = 0;
  int history = 0;
  Buffers s = {};
  Buffers y = {};
  Buffers rho = {};
  detail::Table x = {};  ///< In push_rho, this is b.
  detail::Table g = {};  ///< In push_rho, this is a.
  detail::Table d = {};  ///< In push_rho, this is `out`.
  detail::Table x_prev = {};
  detail::Table g_prev = {};
  double epsilon = 0;
  bool stable = false;
  bool may_take_memory = true;

  HOTLOOP_INLINE bool shifts() const { return task != Task::direction; }

  template <class T>
  HOTLOOP_INLINE detail::PairRows<T> rows(int64_t problem) const {
    return {s.of<T>(problem), y.of<T>(problem), rho.of<T>(problem), history};
  }

  /// Shifts the values down one place, and appends `newest`. Only one member of a team may call it.
  template <class T>
  HOTLOOP_INLINE static void push(detail::Spaced<T> values, int history, T newest) {
    for (int slot = 1; slot < history; ++slot) *values[slot - 1] = *values[slot];
    *values[history - 1] = newest;
  }

  template <class Team, class T = typename Team::Scalar>
  HOTLOOP_INLINE void push_rho(const Team& team, int64_t problem) const {
    const T dot = team.sum_over(
        [&](auto at) { return at.load(x.row<T>(problem)) * at.load(g.row<T>(problem)); });
    if (team.leads()) push(rho.of<T>(problem), history, d.at<T>(problem) = 1 / dot);
  }

  /// Does an update, a direction, or both for a step.
  template <class Team, class Pairs, class T = typename Team::Scalar>
  HOTLOOP_INLINE void operator()(const Team& team, Pairs& pairs, int64_t problem) const {
    // gamma needs the newest pair. A shift computes it from the points and gradients. Otherwise it
    // is already in the buffers, and `first` and `second` are its s and y.
    const auto gradient = team.open(g.row<T>(problem));
    const auto first = team.open(shifts() ? x.row<T>(problem) : s.of<T>(problem)[history - 1]);
    const auto second =
        team.open(shifts() ? g_prev.row<T>(problem) : y.of<T>(problem)[history - 1]);
    const auto old_x = team.open(shifts() ? x_prev.row<T>(problem) : nullptr);
    const auto newest = [&](auto at) -> detail::Difference<typename Team::Pack> {
      if (!shifts()) return {at.load(first.values), at.load(second.values)};
      return {at.load(first.values) - at.load(old_x.values),
              at.load(gradient.values) - at.load(second.values)};
    };
    detail::Sum<Team> sy;
    detail::Sum<Team> yy;
    const auto measure = [&](auto at, detail::Sum<Team>& of_both, detail::Sum<Team>& of_y) {
      const auto pair = newest(at);
      of_both.add(pair.s * pair.y);
      of_y.add(pair.y * pair.y);
    };
    each_apart(team, measure, sy, yy);

    if (shifts()) {
      pairs.append(newest, stable && sy.total == 0 ? 0 : 1 / sy.total);
      copy(team, first, x_prev.row<T>(problem));
      copy(team, gradient, g_prev.row<T>(problem));
    }
    if (task == Task::update) return;
    T gamma = max_of<T>(0, sy.total / yy.total);
    if (!shifts()) gamma += static_cast<T>(epsilon);
    if (stable && yy.total == 0) gamma = static_cast<T>(epsilon);
    auto direction = team.blank(d.row<T>(problem));
    pairs.multiply(
        {history, 0, gamma}, direction.values, [&](auto at) { return at.load(gradient.values); },
        [&](auto at, auto uphill) { at.store(direction.values, -uphill); });
    team.close(direction, d.row<T>(problem));
  }

 private:
  template <class Team, class Vector, class T>
  HOTLOOP_INLINE static void copy(const Team& team, const Vector& from, T* row) {
    auto to = team.blank(row);
    each_apart(team, [&](auto at) { at.store(to.values, at.load(from.values)); });
    team.close(to, row);
  }
};

/// Buffers that are shifted and used where they lie.
template <class Team>
class PlainBuffers : public detail::PlainPairs<Team> {
 public:
  using T = typename Team::Scalar;

  using detail::PlainPairs<Team>::PlainPairs;

  template <class MakeDifference>
  HOTLOOP_INLINE void append(MakeDifference difference, T rho) {
    const detail::PairRows<T>& rows = this->rows_;
    int slot = 1;
    for (; slot + moved_together <= rows.history; slot += moved_together)
      move_down<moved_together>(slot);
    for (; slot < rows.history; ++slot) move_down<1>(slot);
    if (this->team_.leads()) Shift::push(rows.rho, rows.history, rho);
    this->put(rows.history - 1, difference, rho);
  }

 private:
  /// With more pairs in a pass, a GPU has more loads in flight, and a CPU writes to lines that it
  /// has just read. Each pair takes registers, and two of the streams that a CPU can prefetch.
  static constexpr int moved_together = 3;

  template <int Count>
  HOTLOOP_INLINE void move_down(int first) const {
    const detail::PairRows<T>& rows = this->rows_;
    each_apart(this->team_, [&](auto at) {
      detail::Difference<typename Team::Pack> pairs[Count];
      for (int k = 0; k < Count; ++k)
        pairs[k] = {at.load(rows.s[first + k]), at.load(rows.y[first + k])};
      for (int k = 0; k < Count; ++k) {
        at.store(rows.s[first + k - 1], pairs[k].s);
        at.store(rows.y[first + k - 1], pairs[k].y);
      }
    });
  }
};

/// The whole job, for a team that works in place.
template <class Team>
HOTLOOP_INLINE void shift_in_place(const Shift& job, const Team& team, int64_t problem) {
  if (job.task == Shift::Task::push_rho) return job.push_rho(team, problem);
  PlainBuffers<Team> buffers(team, job.rows<typename Team::Scalar>(problem));
  job(team, buffers, problem);
}

template <Isa isa>
void run(Cpu<isa> cpu, const Shift& job, Arena& arena);
void run(const Cuda& gpu, const Shift& job, Arena& arena);

}  // namespace hotloop::lbfgs

// One thread's part in a pass on the CPU.
//
// A short fit gets one lane of the vector unit, so the solver and the model are both vectorised,
// however few the points or parameters. A lane that ends takes the next fit from a counter. A long
// fit gets all the lanes, which take its points in turn, and then all hold the same solver.
//
//   short   pack k = [ fit a, point k | fit b, point k | ... ]
//   long    pack k = [ point k W | point k W + 1 | ... ]
//
// Either way the streams are first staged as such packs, which also converts their types. The
// choice rests on the number of points alone, so a fit's bits do not depend on its batch.
#pragma once

#include "hotloop/detail/fit/answer.hpp"
#include "hotloop/detail/fit/rows.hpp"
#include "hotloop/detail/fit/staging.hpp"

namespace hotloop::fit::detail {

// More points would leave the staged packs outside the cache, and a lone fit slow in its one lane.
inline constexpr long long most_short_points = 512;
// A long fit is summed in parts of this many points. Threads can share those out, and float32 sums
// over them stay accurate.
inline constexpr long long part_points = 4096;

/// What the library gives a thread.
struct Worker {
  char* staging;   ///< Room for staging_bytes, aligned as the widest pack is.
  char* partials;  ///< Room for the Equations of each part.
  int tickets;     ///< How many fits to take at a time.
  int helpers;     ///< The threads that `spread` may use.
  void (*poll)();  ///< Throws if the call is to stop.
  /// Calls `run(body, part)` for each part.
  void (*spread)(int helpers, long long parts, void (*run)(const void*, long long),
                 const void* body);
};

HOTLOOP_INLINE long long staging_bytes(long long points, int predictors, int value_bytes) {
  constexpr int pack = compiled::widest_pack_bytes;
  return (2 + predictors) *
         (points <= most_short_points ? points * pack : round_up(points * value_bytes, pack));
}

#ifndef __CUDACC_RTC__
template <class Real, bool Precise, class Model>
class CpuPass {
 public:
  CpuPass(const Job& job, const Model& model, const Worker& worker)
      : job_(job),
        model_(model),
        worker_(worker),
        solver_(job, {}, workings_),
        is_long_(job.points > most_short_points),
        depth_(is_long_ ? ceil_div<long long>(job.points, width) : job.points),
        packs_(reinterpret_cast<Real*>(worker.staging)) {
    for (long long& fit : fits_) fit = -1;
  }

  [[gnu::flatten]] void run() {
    // A poll costs about as much as a point does.
    constexpr long long between_polls = 4096;
    int waste = 0;
    for (long long work = 0;; work += depth_ + N * N) {
      int running = 0;
      for (int lane = 0; lane < width; ++lane) running += get_lane(solver_.running, lane) != 0;
      // Idle lanes wait for each other until they have wasted what a turnover costs.
      if (!is_spent_) waste += width - running;
      if (running == 0 || 2 * waste >= width) {
        waste = 0;
        if (!turn_over()) return;
      }
      if (work >= between_polls) worker_.poll(), work = 0;
      is_long_ ? sum_parts() : sum(0, depth_, workings_.next);
      solver_.advance();
    }
  }

 private:
  using T = ScalarOf<Real>;
  using Mask = MaskOf<Real>;
  static constexpr int N = Model::parameters, width = compiled::width_of<Real>;
  using Solver = Marquardt<Real, Model, Precise, OwnRows>;
  using Sums = typename Solver::Sums;

  long long next_fit() {
    if (ticket_ == last_ticket_) {
      ticket_ = count_up(&job_.counters->taken[Precise], worker_.tickets);
      last_ticket_ = ticket_ + worker_.tickets;
    }
    const long long fit = fit_for<Precise>(job_, ticket_++);
    is_spent_ = fit < 0;
    return fit;
  }

  // Writes the fits that have ended, and starts others in their lanes. Returns whether any runs.
  bool turn_over() {
    const int lanes = is_long_ ? 1 : width;
    const Mask was_running = solver_.running;
    if (has_started_) {
      Spread<Real, N> spread;
      const Answer answer(solver_, spread);
      for (int lane = 0; lane < lanes; ++lane) {
        if (!get_lane(was_running, lane) && fits_[lane] >= 0) answer.write(fits_[lane], lane, true);
      }
    }
    Real chosen{};
    for (int lane = 0; lane < width; ++lane) {
      if (get_lane(was_running, lane)) continue;
      fits_[lane] = lane >= lanes ? fits_[0] : is_spent_ ? -1 : next_fit();
      if (fits_[lane] < 0) continue;
      if (!is_long_) stage({job_, fits_[lane], 0, 1, job_.points, width}, lane);
      read_start(solver_, fits_[lane], lane);
      set_lane(chosen, lane, 1);
    }
    if (is_long_ && fits_[0] >= 0) {
      for_each_part([&](long long first, long long count) {
        stage({job_, fits_[0], first, 1, count, 1}, first);
      });
    }
    has_started_ = true;
    solver_.start(chosen > 0);
    return any(solver_.running);
  }

  // A stream that all the fits share is staged once, since every lane starts in the first turn.
  [[gnu::noinline]] void stage(const Stager<T>& stager, long long offset) const {
    const auto to = [&](int slot) { return reinterpret_cast<T*>(packs_ + slot * depth_) + offset; };
    stager.copy(job_.y, to(0));
    if (solver_.is.weighted && !(has_started_ && job_.sigma.is_shared() && job_.mask.is_shared()))
      stager.weigh(to(1));
    for (int k = 0; k < Model::predictors; ++k) {
      if (!(has_started_ && job_.x[k].is_shared())) stager.copy(job_.x[k], to(2 + k));
    }
  }

  template <class Body>
  void for_each_part(const Body& body) const {
    const auto part = [&](long long k) {
      body(k * part_points, min_of(part_points, job_.points - k * part_points));
    };
    worker_.spread(
        worker_.helpers, ceil_div(job_.points, part_points),
        [](const void* erased, long long k) { (*static_cast<decltype(&part)>(erased))(k); }, &part);
  }

  void sum_parts() {
    auto* const partials = reinterpret_cast<Sums*>(worker_.partials);
    for_each_part([&](long long first, long long count) {
      sum(first / width, ceil_div<long long>(first + count, width), partials[first / part_points]);
    });
    const auto add = [](const auto& a, const auto& b) { return a + b; };
    Sums& total = workings_.next = partials[0];
    for (long long part = 1; part * part_points < job_.points; ++part)
      total.update(OwnRows{}, add, partials[part]);
    if constexpr (width > 1)
      total.update(OwnRows{}, [](const auto& sum) { return over_lanes<width / 2>(sum); });
  }

  template <int Distance, class Sum>
  static Sum over_lanes(const Sum& sum) {
    if constexpr (Distance == 0) {
      return sum;
    } else {
      return over_lanes<Distance / 2>(
          sum + by_part([](Real part) { return compiled::swap_lanes<Distance>(part); }, sum));
    }
  }

  // The equations at the trial point, over these packs.
  [[gnu::noinline, gnu::flatten]] void sum(long long begin, long long end, Sums& out) const {
    const auto is = solver_.is;
    const Real* const packs = packs_;
    const long long depth = depth_, ragged = is_long_ ? job_.points / width : -1;
    Sums sums{};
    Real lane_numbers{};
    for (int lane = 0; lane < width; ++lane) set_lane(lane_numbers, lane, lane);
    model_.at(workings_.trial, solver_.running, [&](const auto& evaluate) {
      for (long long k = begin; k < end; ++k) {
        Real x[Model::predictors + 1];
        compiled::unrolled<Model::predictors, 1, most_predictors>(
            [&](int i) { x[i] = packs[(2 + i) * depth + k]; });
        const Real weight = is.weighted ? packs[depth + k] : splat<Real>(1);
        Row<Real, N, Precise> row(solver_, evaluate, x, packs[k], weight);
        if (is.masked) row.keep(!(weight < 0));
        if (k == ragged) [[unlikely]]
          row.keep(lane_numbers < static_cast<T>(job_.points % width));
        row.add_to(is, sums);
      }
    });
    out = sums;
  }

  const Job& job_;
  const Model& model_;
  const Worker& worker_;
  Workings<Real, N, Precise> workings_{};
  Solver solver_;
  const bool is_long_;
  const long long depth_;  // Packs in a stream.
  Real* const packs_;
  long long fits_[width];
  long long ticket_ = 0, last_ticket_ = 0;
  bool is_spent_ = false, has_started_ = false;
};

// With nvcc a pack is one number, so the linker must not mix its passes with a host compiler's.
#ifdef __CUDACC__
inline namespace with_cuda {
#else
inline namespace without_cuda {
#endif
template <class T, bool Precise, class Model>
void pass_on_cpu(const Job& job, const void* model, const Worker& worker) {
#ifndef __CUDA_ARCH__
  CpuPass<compiled::NativePack<T>, Precise, Model>(job, *static_cast<const Model*>(model), worker)
      .run();
#endif
}
}  // inline namespace
#endif

}  // namespace hotloop::fit::detail

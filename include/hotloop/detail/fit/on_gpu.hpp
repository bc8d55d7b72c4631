// A pass on a GPU, for a block of one warp: whole fits, from their starts to their covariances.
//
// A fit belongs to a team of 1 to 32 lanes (teams.hpp), or if the fits are few and long, to a crew
// of several warps. Its data are read once and staged, in shared memory if they fit. Main memory
// then sees only the inputs and the results, and the kernel is bound by the instructions for the
// model and for J^T J.
//
// Fits take different numbers of steps, so a team that ends takes the next from a counter. Each
// trip of the loop is one evaluation for every team, whatever its stage, so the lanes stay
// together.
#pragma once

#include "hotloop/detail/fit/staging.hpp"
#include "hotloop/detail/fit/teams.hpp"

namespace hotloop::fit::detail {

#ifdef __CUDACC__
/// One lane's points of one fit.
template <class T, class Model>
class Points {
 public:
  __device__ explicit Points(const Job& job) : job_(job) {
    extern __shared__ __align__(16) unsigned char staged_points[];
    const Plan& plan = job.plan;
    staging_ = threadIdx.x + (plan.staging == nullptr
                                  ? reinterpret_cast<T*>(staged_points)
                                  : reinterpret_cast<T*>(plan.staging) +
                                        blockIdx.x * plan.slots * plan.depth * warp_lanes);
  }

  __device__ __forceinline__ long long count() const {
    return job_.plan.depth - (member() + (job_.plan.depth - 1) * members() >= job_.points ? 1 : 0);
  }

  /// Asks for the start of a fit's data, to arrive while the last fit's results are worked out.
  __device__ __forceinline__ void prefetch(long long fit) const {
    constexpr int lines = 4, line_bytes = 64;
    const char* const row = job_.y.row(job_.batch, fit);
    const long long last = (job_.points - 1) * job_.y.stride;
    for (int k = 0; k < lines; ++k)
      compiled::prefetch(row +
                         min_of<long long>((member() * lines + k) * line_bytes, max_of(last, 0)));
    compiled::prefetch(job_.p0.row(job_.batch, fit));
  }

  /// Each lane stages only what it will read itself, so no barrier is needed.
  __device__ __forceinline__ void stage(long long fit) const {
    const Stager<T> stager{job_, fit, member(), members(), count(), warp_lanes};
    if (typename Model::Features(job_.features).weighted) stager.weigh(slot(job_.sigma));
    HOTLOOP_ROLLED
    for (int k = -1; k < Model::predictors; ++k) {
      const Operand& stream = k < 0 ? job_.y : job_.x[k];
      if (stream.slot >= 0) stager.copy(stream, slot(stream));
    }
  }

  /// Calls `use(row)`, where `row(k)` gives the row of this lane's k-th point.
  template <bool Precise, class Solver, class Use>
  __device__ __forceinline__ void with_rows(const Model& model, const Solver& solver, long long fit,
                                            const Use& use) const {
    const Stream ys = open(job_.y, fit), weights = {slot(job_.sigma), warp_lanes};
    Stream xs[Model::predictors + 1];
    each_predictor([&](int i) { xs[i] = open(job_.x[i], fit); });
    model.at(solver.w.trial, solver.running, [&](const auto& evaluate) {
      use([&](int k) {
        T x[Model::predictors + 1];
        each_predictor([&](int i) { x[i] = xs[i][k]; });
        const T weight = solver.is.weighted ? weights[k] : 1;
        Row<T, Model::parameters, Precise> row(solver, evaluate, x, ys[k], weight);
        if (solver.is.masked) row.keep(!(weight < 0));
        return row;
      });
    });
  }

 private:
  struct Stream {
    const T* first;
    unsigned step;

    // In this form an address takes one instruction.
    HOTLOOP_INLINE T operator[](unsigned k) const {
      const unsigned bytes = step * sizeof(T);
      return *reinterpret_cast<const T*>(reinterpret_cast<const char*>(first) + 1ULL * k * bytes);
    }
  };

  template <class Body>
  HOTLOOP_INLINE static void each_predictor(const Body& body) {
    compiled::unrolled<Model::predictors, 1, most_predictors>(body);
  }

  __device__ __forceinline__ int members() const { return job_.plan.lanes * job_.plan.crew; }
  __device__ __forceinline__ int member() const {
    const Plan& plan = job_.plan;
    return (plan.crew > 1 ? blockIdx.x % plan.crew * warp_lanes : 0) +
           (threadIdx.x & (plan.lanes - 1));
  }

  __device__ __forceinline__ T* slot(const Operand& stream) const {
    return staging_ + stream.slot * job_.plan.depth * warp_lanes;
  }

  // A stream that is read in place is contiguous.
  __device__ __forceinline__ Stream open(const Operand& stream, long long fit) const {
    if (stream.slot >= 0) return {slot(stream), warp_lanes};
    return {reinterpret_cast<const T*>(stream.row(job_.batch, max_of(fit, 0))) + member(),
            static_cast<unsigned>(members())};
  }

  const Job& job_;
  T* staging_;
};

template <class T, bool Precise, class Model>
__device__ __forceinline__ void pass_on_gpu(const Job& job, const Model& model) {
  // Idle lanes wait for each other until they have missed this many evaluations, which is about
  // what it costs to write their answers and start new fits. That suits any spread of the steps.
  constexpr int most_waste = 48;
  constexpr bool shares_rows = row_lanes(Model::parameters, sizeof(T), Precise) > 0;
  compiled::Either<shares_rows, SharingTeam<T, Model, Precise>, OwnTeam<T, Model, Precise>> team(
      job);
  auto solver = team.make_solver();
  const Points<T, Model> points(job);
  const int lanes = job.plan.lanes, crew = job.plan.crew;
  const bool leads = (threadIdx.x & (lanes - 1)) == 0;
  long long fit = -1;
  bool is_spent = false;
  for (int waste = 0;;) {
    const unsigned idle = __ballot_sync(~0U, !solver.running);
    if (!is_spent) waste += __popc(idle);
    if (idle == ~0U || waste >= most_waste) {
      waste = 0;
      // A crew has one fit. Otherwise one lane takes a ticket for each idle team.
      long long ticket = blockIdx.x / crew;
      if (crew == 1 && !is_spent) {
        const int shift = __ffs(lanes) - 1;
        if (threadIdx.x == 0)
          ticket = count_up(&job.counters->taken[Precise], __popc(idle) >> shift);
        ticket = __shfl_sync(~0U, ticket, 0) + (__popc(idle & ((1U << threadIdx.x) - 1)) >> shift);
      }
      const long long next = solver.running || is_spent ? -1 : fit_for<Precise>(job, ticket);
      if (next >= 0) points.prefetch(next);

      if (any(fit >= 0)) {
        const bool writes =
            !solver.running && team.writes_rows() && (crew == 1 || blockIdx.x % crew == 0);
        Answer(solver, team.spread()).write(writes ? fit : -1, 0, leads);
      }
      if (!solver.running) fit = next;
      if (!any(fit >= 0)) return;
      is_spent = crew > 1 || any(fit < 0);
      read_start(solver, next, 0);
      if (next >= 0) points.stage(next);
      solver.start(next >= 0);
    }
    points.template with_rows<Precise>(model, solver, fit, [&](const auto& row) {
      team.sum(solver, solver.running ? points.count() : 0, row);
    });
    solver.advance();
  }
}
#endif

}  // namespace hotloop::fit::detail

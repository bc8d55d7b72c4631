// The team of checking/team.hpp for factors that are in global memory: a crew (see crew.cuh), whose
// columns are right-hand sides of one matrix. It serves both engines. Their Factors class supplies:
//
//   Factors(job, matrix)             a view of one matrix's factors
//   inverse_pivot(pivot)
//   in_flight                        how many loads its kernels have the registers for
//   substitute(crew, memory)         multiplies the vector by A^-1, and ends with a barrier
//
// and what launching.cuh needs to know of it.
#pragma once

#include "sparse/checking/team.hpp"
#include "sparse/gpu/column.cuh"
#include "sparse/gpu/crew.cuh"

namespace hotloop::sparse {

template <class T>
struct CrewMemory {
  T* vector;   ///< [n, width], with room for another row before it.
  T* scratch;  ///< [scratch_size, width]
  int32_t* counters;
};

/// A right-hand side. Lanes past a matrix's last one repeat it, and write nothing.
struct Side {
  int64_t system;
  int64_t side = 0;
  bool is_repeat = false;
};

template <class T, class Factors>
class CrewTeam : public Column<T, Factors::in_flight> {
  using Base = Column<T, Factors::in_flight>;

 public:
  static constexpr bool writes_anywhere = true;

  __device__ CrewTeam(const Solve& job, const Crew& crew, const CrewMemory<T>& memory, Side side)
      : Base(job, side.system),
        crew_(crew),
        memory_(memory),
        rhs_(job.rhs.row<T>(side.system, side.side)),
        x_(job.x.row<T>(side.system, side.side)),
        is_active_(!side.is_repeat && job.is_active(side.system)) {}

  __device__ bool is_active() const { return is_active_; }

  __device__ T rhs(int64_t side, int32_t i) const {
    return rhs_[side * job_.rhs.side_stride + i * job_.rhs.stride];
  }

  __device__ T x(int64_t side, int32_t i) const { return is_active_ ? output(side, i) : T{}; }

  template <class Fetch>
  __device__ void set_x(int64_t side, bool where, Fetch value) const {
    each(job_.plan.matrix.n, value, [&](int32_t i, T fetched) {
      if (where) output(side, i) = fetched;
    });
  }

  __device__ T& vector(int32_t pivot) const {
    return memory_.vector[int64_t{pivot} * crew_.width() + crew_.column()];
  }

  __device__ T inverse_pivot(int32_t pivot) const { return factors().inverse_pivot(pivot); }

  // The barrier keeps it from the shared memory that a reduction may still be reading.
  __device__ void solve(bool) const {
    __syncthreads();
    factors().substitute(crew_, memory_);
  }

  template <class Body>
  __device__ void each(int32_t count, Body body) const {
    for (int32_t i = crew_.member(); i < count; i += crew_.members()) body(i);
    crew_.sync();
  }

  template <class Fetch, class Use>
  __device__ void each(int32_t count, Fetch fetch, Use use) const {
    Base::walk(crew_.member(), count, fetch, use, crew_.members());
    crew_.sync();
  }

  // A wide warp has few members, so it takes its group of slices in several turns, from the end.
  template <class Body>
  __device__ void each_slice(Body body) const {
    const Slices& lines = job_.equation_slices();
    for (int32_t first = crew_.warp() * slices_per_warp; first < lines.size;
         first += crew_.warps() * slices_per_warp) {
#pragma unroll 1
      for (int32_t i = slices_per_warp - crew_.members_in_warp() + crew_.member_in_warp(); i >= 0;
           i -= crew_.members_in_warp())
        body(lines.slices[first + i]);
    }
    crew_.sync();
  }

  // The last member's line may go on in the turn before, whose first member left its sums.
  __device__ void total(Slice slice, T& product, RealOf<T>& norm) const {
    const int later_members = crew_.members_in_warp() - 1 - crew_.member_in_warp();
    if (later_members == 0 && slice.following > 0) {
      product += carried_product_;
      norm += carried_norm_;
    }
    this->add_following(min_of(slice.following, later_members), crew_.width(), product, norm);
    if (crew_.width() == 1) return;
    carried_product_ = gpu::shuffle(product, crew_.column());
    carried_norm_ = gpu::shuffle(norm, crew_.column());
  }

  // Every warp has every column, so its vote is the crew's.
  __device__ static bool any(bool condition) { return __any_sync(~0U, condition); }

  __device__ Sizes<RealOf<T>> max(Sizes<RealOf<T>> sizes) const {
    return crew_.reduce(sizes, [](Sizes<RealOf<T>> a, Sizes<RealOf<T>> b) {
      return Sizes<RealOf<T>>{max_of(a.input, b.input), max_of(a.x, b.x), max_of(a.rhs, b.rhs),
                              max_of(a.residual, b.residual)};
    });
  }

  template <class Number>
  __device__ Number sum(Number number) const {
    return crew_.reduce(number, gpu::Sum{});
  }

 private:
  using Base::job_, Base::system_;

  __device__ Factors factors() const { return {job_, job_.matrices == 1 ? 0 : system_}; }

  __device__ T& output(int64_t side, int32_t i) const {
    return x_[side * job_.x.side_stride + i * job_.x.stride];
  }

  const Crew crew_;
  const CrewMemory<T> memory_;
  const T* const rhs_;
  T* const x_;
  const bool is_active_;
  mutable T carried_product_ = {};
  mutable RealOf<T> carried_norm_ = {};
};

}  // namespace hotloop::sparse

// The team of checking/team.hpp for the lockstep engine's fused kernels: one block with one system.
// It factors and substitutes with interpreter.cuh, and for a residual each thread sums a slice of
// an equation.
#pragma once

#include "sparse/checking/team.hpp"
#include "sparse/gpu/column.cuh"
#include "sparse/lockstep/interpreter.cuh"

namespace hotloop::sparse {

template <class T, class Index>
class BlockTeam : public Column<T, 2> {
  using Base = Column<T, 2>;

 public:
  using Base::value, Base::walk;

  /// A 16-bit Index means that the slots are in shared memory, and a 32-bit one that they are in
  /// global memory.
  static constexpr bool writes_anywhere = sizeof(Index) < sizeof(int32_t);

  __device__ BlockTeam(const Solve& job, const BasicPrograms<Pointer, Index>& programs,
                       int64_t system, Slot<T>* slots)
      : Base(job, system), programs_(programs), slots_(slots) {}

  __device__ bool is_active() const { return job_.is_active(system_); }
  __device__ T rhs(int64_t side, int32_t i) const {
    return job_.rhs.template at<T>(system_, side, i);
  }
  __device__ T x(int64_t side, int32_t i) const { return job_.x.template at<T>(system_, side, i); }

  template <class Fetch>
  __device__ void set_x(int64_t side, bool where, Fetch value) const {
    each(job_.plan.matrix.n, value, [&](int32_t i, T fetched) {
      if (where) job_.x.template at<T>(system_, side, i) = fetched;
    });
  }

  __device__ T& vector(int32_t pivot) const { return slots_[pivot].upper; }
  __device__ T inverse_pivot(int32_t pivot) const { return slots_[pivot].lower; }

  __device__ void factor() const { factor_slots(job_, programs_.factor, slots_); }

  // Factoring carries the first forward substitution along, for no more barriers.
  __device__ void solve(bool is_first) const {
    is_first&& job_.task != Solve::Task::solve ? factor() : forward();
    backward();
  }

  // Copies A into the slots. The two are in different orders, so either the reads or the writes
  // must be scattered. Shared memory takes scattered writes cheaply, so slots that lie there are
  // filled in the order of the values, if each value has just one place. Others go in their own
  // order.
  __device__ void assemble() const {
    const Matrix& matrix = job_.plan.matrix;
    const Structure& structure = job_.plan.structure;
    const auto read = [&](int32_t position) { return value(position); };
    if (writes_anywhere && !matrix.is_half) {
      struct Fetched {
        int32_t half;
        T value;
      };
      each(structure.slots(), [&](int32_t slot) { slots_[slot] = {}; });
      each(
          matrix.nnz,
          [&](int32_t source) {
            return Fetched{job_.plan.schedule.destinations[source], value(source)};
          },
          [&](int32_t source, const Fetched& each) {
            if (each.half != none)
              reinterpret_cast<T*>(slots_)[each.half] = matrix.completed(source, each.value, read);
          });
      return;
    }
    const auto first = [&](int32_t source) {
      return source == none ? T{} : value(position_of(source));
    };
    each(
        structure.slots(),
        [&](int32_t slot) {
          const Origin origin = structure.origins[slot];
          return Slot<T>{first(origin.lower), first(origin.upper)};
        },
        [&](int32_t slot, Slot<T> values) {
          if (matrix.has_repeats || (is_complex<T> && matrix.is_half)) {
            const Origin origin = structure.origins[slot];
            values = {matrix.completed(origin.lower, values.lower, read),
                      matrix.completed(origin.upper, values.upper, read)};
          }
          slots_[slot] = values;
        });
  }

  template <class Body>
  __device__ static void each(int32_t count, Body body) {
    for (int32_t i = gpu::Block::rank(); i < count; i += gpu::Block::size()) body(i);
    __syncthreads();
  }

  template <class Fetch, class Use>
  __device__ static void each(int32_t count, Fetch fetch, Use use) {
    walk(gpu::Block::rank(), count, fetch, use, gpu::Block::size());
    __syncthreads();
  }

  template <class Body>
  __device__ void each_slice(Body body) const {
    const Slices& lines = job_.equation_slices();
    each(lines.size, [&](int32_t i) { body(lines.slices[i]); });
  }

  __device__ static void total(Slice slice, T& product, RealOf<T>& norm) {
    Base::add_following(slice.following, 1, product, norm);
  }

  __device__ static bool any(bool condition) { return condition; }

  __device__ static Sizes<RealOf<T>> max(Sizes<RealOf<T>> sizes) {
    const auto over_warp = [](Sizes<RealOf<T>> each) {
      return Sizes<RealOf<T>>{
          gpu::warp_max_nonnegative(each.input), gpu::warp_max_nonnegative(each.x),
          gpu::warp_max_nonnegative(each.rhs), gpu::warp_max_nonnegative(each.residual)};
    };
    sizes = over_warp(sizes);
    const int warps = gpu::Block::warps();
    if (warps == 1) return sizes;
    // No barrier is needed before this write: an each(), which ends in one, has run since the last
    // call read the array.
    __shared__ Sizes<RealOf<T>> of_warp[gpu::warp_size];
    if (gpu::Warp::rank() == 0) of_warp[gpu::Block::warp()] = sizes;
    __syncthreads();
    return over_warp(of_warp[min_of(gpu::Warp::rank(), warps - 1)]);
  }

 private:
  using Base::job_, Base::system_;

  // A transposed solve swaps L and U.
  __device__ void forward() const {
    execute(programs_.forward, WholeBlock{}, [&](const auto& instruction, int32_t target) {
      vector(target) = less_terms(vector(target), instruction, [&](int number) {
        const Term<int32_t> term = instruction.term(number);
        const auto [inverse, element] = slots_[term.diagonal];
        return Product<T>{half_of(slots_, term.in_row, job_.transposed()) * inverse, element};
      });
    });
  }

  __device__ void backward() const {
    execute(programs_.backward, WholeBlock{}, [&](const auto& instruction, int32_t target) {
      const auto [inverse, element] = slots_[target];
      const T sum = less_terms(element, instruction, [&](int number) {
        const Term<int32_t> term = instruction.term(number);
        return Product<T>{half_of(slots_, term.in_row, !job_.transposed()), vector(term.diagonal)};
      });
      vector(target) = instruction.has(is_last) ? sum * inverse : sum;
    });
  }

  const BasicPrograms<Pointer, Index>& programs_;
  Slot<T>* const slots_;
};

}  // namespace hotloop::sparse

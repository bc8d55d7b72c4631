// Teams whose threads each keep a run of neighbouring variables in registers. With runs of 4:
//
//   variable    0 1 2 3   4 5 6 7   8 9 . .
//   thread      0         1         2
//
// The batch's own rows, which come as InPlace, are aligned and padded, so a thread moves its run in
// vector loads and stores. The caller's rows, which come as pointers, may be neither, so they move
// an element at a time.
#pragma once

#include "core/cuda/ptx.cuh"
#include "hotloop/detail/lbfgs/warp_pairs.hpp"
#include "lbfgs/teams/blocks.cuh"

namespace hotloop::lbfgs {

/// A team of some lanes of a warp.
template <class T, int Count>
struct RunTeam : detail::LaneTeam<T, Count> {
  using Vector = typename detail::LaneTeam<T, Count>::Vector;
  using Chunk = typename detail::Chunked<T, Count>::Chunk;
  static constexpr int width = detail::Chunked<T, Count>::width;

  int first;    ///< This thread's first variable.
  bool in_row;  ///< Whether its run lies within the batch's padded rows.

  template <class... Totals>
  __device__ void reduce(Totals&... totals) const {
    detail::LaneTeam<T, Count>::reduce(totals...);
    this->sync();
  }

  __device__ Vector open(const T* row) const {
    Vector vector;
    detail::unrolled<Count>(
        [&](int k) { vector.values[k] = first + k < this->n ? row[first + k] : 0; });
    return vector;
  }

  __device__ void close(const Vector& vector, T* row) const {
    detail::unrolled<Count>([&](int k) {
      if (first + k < this->n) row[first + k] = vector.values[k];
    });
  }

  __device__ Vector open(detail::InPlace<T> row) const {
    Vector vector;
    detail::unrolled<Count, width>([&](int k) {
      const Chunk chunk = in_row && row.values != nullptr
                              ? *reinterpret_cast<const Chunk*>(row.values + first + k)
                              : Chunk{};
      detail::unrolled<width>([&](int e) { vector.values[k + e] = chunk.values[e]; });
    });
    return vector;
  }

  __device__ void close(const Vector& vector, detail::InPlace<T> row) const {
    detail::unrolled<Count, width>([&](int k) {
      Chunk chunk;
      detail::unrolled<width>([&](int e) { chunk.values[e] = vector.values[k + e]; });
      if (in_row) *reinterpret_cast<Chunk*>(row.values + first + k) = chunk;
    });
  }
};

/// A team of a whole block.
template <class T>
class BlockRunTeam : public RunTeam<T, resident_run> {
 public:
  __device__ BlockRunTeam(int n, int pitch)
      : RunTeam<T, resident_run>{
            {n}, gpu::Block::rank() * resident_run, gpu::Block::rank() * resident_run < pitch} {}

  template <class... Totals>
  __device__ void reduce(Totals&... totals) const {
    ((totals.total = totals.part), ...);
    across_block_(totals...);
  }

  template <class Body>
  __device__ T sum_over(Body body) const {
    return detail::plain_sum(*this, body);
  }

  __device__ static bool leads() { return gpu::Block::rank() == 0; }

 private:
  const BlockReducer<T> across_block_{};
};

/// A copy in shared memory of pairs that live in global memory. The copy is asynchronous, so it
/// overlaps the work that comes before the recursion. A new pair is written to both.
template <class Team>
class FetchedPairs : public detail::WarpPairs<Team> {
 public:
  using T = typename Team::Scalar;

  __device__ FetchedPairs(const Team& team, T* memory, const detail::PairRows<T>& rows, int fetched)
      : detail::WarpPairs<Team>(team, memory, rows.history), rows_(rows) {
#pragma unroll 2
    for (int slot = 0; slot < fetched; ++slot) {
      for_each_chunk(slot,
                     [](Chunk& here, Chunk& there) { gpu::copy_async_cached(&here, &there); });
      gpu::copy_async_cached(&this->rho(slot), rows.rho[slot]);
    }
    gpu::commit_copies();
  }

  __device__ ~FetchedPairs() { gpu::await_copies<0>(); }

  template <class MakeDifference>
  __device__ void put(int slot, MakeDifference difference, T rho) const {
    gpu::await_copies<0>();  // The old pair may still be on its way to the same place.
    detail::WarpPairs<Team>::put(slot, difference, rho);
    for_each_chunk(slot, [](Chunk& here, Chunk& there) { there = here; });
    if (this->team_.leads()) *rows_.rho[slot] = rho;
  }

  template <class Gradient, class Finish>
  __device__ void multiply(const detail::HistoryState<T>& state, T* v, Gradient gradient,
                           Finish finish) const {
    gpu::await_copies<0>();
    detail::WarpPairs<Team>::multiply(state, v, gradient, finish);
  }

 private:
  using Chunk = typename Team::Chunk;

  template <class Body>
  __device__ void for_each_chunk(int slot, Body body) const {
    detail::unrolled<Team::count / Team::width>([&](int i) {
      body(this->s(slot).chunk(i), reinterpret_cast<Chunk*>(rows_.s[slot] + this->team_.first)[i]);
      body(this->y(slot).chunk(i), reinterpret_cast<Chunk*>(rows_.y[slot] + this->team_.first)[i]);
    });
  }

  const detail::PairRows<T> rows_;
};

/// Pairs that stay in global memory, for a history too long to copy. Each use loads a run.
template <class Team>
class ReadPairs : public detail::PlainPairs<Team> {
 public:
  using T = typename Team::Scalar;
  using detail::PlainPairs<Team>::PlainPairs;

  struct Run : Team::Vector {
    __device__ operator const T*() const { return this->values; }
  };

  __device__ Run s(int slot) const { return {this->team_.open(row(this->rows_.s, slot))}; }
  __device__ Run y(int slot) const { return {this->team_.open(row(this->rows_.y, slot))}; }

  template <class MakeDifference>
  __device__ void put(int slot, MakeDifference difference, T rho) const {
    const Team& team = this->team_;
    typename Team::Vector new_s, new_y;
    team.each([&](auto at) {
      const auto pair = difference(at);
      at.store(new_s.values, pair.s);
      at.store(new_y.values, pair.y);
    });
    team.close(new_s, row(this->rows_.s, slot));
    team.close(new_y, row(this->rows_.y, slot));
    if (team.leads()) *this->rows_.rho[slot] = rho;
    team.sync();  // The other lanes will read rho.
  }

  template <class Gradient, class Finish>
  __device__ void multiply(const detail::HistoryState<T>& state, T* v, Gradient gradient,
                           Finish finish) {
    detail::two_loop(this->team_, *this, state, v, gradient, finish);
  }

 private:
  __device__ static detail::InPlace<T> row(detail::Spaced<T> rows, int slot) {
    return {rows[slot]};
  }
};

}  // namespace hotloop::lbfgs

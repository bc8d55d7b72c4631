// H g in compact form, for a team of blocks: two reductions in place of the 2m that the two-loop
// recursion (two_loop.hpp) takes for m pairs.
//
// The recursion waits for each dot product because the vector changes between them. But it changes
// only by multiples of the pairs. So if R(i, j) = s_i.y_j is kept for each i older than j, a loop
// can take all its dot products at once, and correct them afterwards by a small triangular solve:
//
//   first loop     a_i = rho_i (s_i.g - sum of a_j R(i, j) over newer j)
//                  q   = gamma (g - sum of a_j y_j)
//   second loop    c_i = a_i - rho_i (y_i.q + sum of c_j R(j, i) over older j)
//                  H g = q + sum of c_i s_i
//
// R is the triangular matrix of Byrd, Nocedal and Schnabel, "Representations of quasi-Newton
// matrices and their use in limited memory methods" (1994). Their form also keeps every y_i.y_j,
// which would square the conditioning; forming q avoids that. A new pair adds one column to R,
// which is computed in the same pass as the s_i.g.
//
// All work is on tiles in shared memory, and the threads regroup for each phase:
//
//   dot products        8, 16 or 32 lanes for each pair
//   triangular solve    the first warp alone, with a lane for each pair
//   sums of rows        a thread for every few neighbouring variables
//
// ResidentPairs fit in one tile, so they are read once. StreamedPairs pass through it as S, then Y,
// then S again, which is 3m rows against the recursion's 4m. A large batch or problem is bound by
// those reads, and a small one by the barriers between the phases.
#pragma once

#include "lbfgs/teams/runs.cuh"

namespace hotloop::lbfgs {

/// What ResidentPairs and StreamedPairs both keep in shared memory, and the steps that they share.
template <class T>
class Compact {
 public:
  const detail::Slots slots;

  __device__ ~Compact() { gpu::await_copies<0>(); }

 protected:
  static constexpr int width = sizeof(uint4) / sizeof(T);

  struct alignas(uint4) Chunk {
    T values[width];
  };

  template <int Count>
  struct Vectors {
    const T* at[Count];
  };

  __device__ explicit Compact(const detail::PairRows<T>& rows)
      : slots{rows.history},
        rows_(rows),
        sums_(gpu::dynamic_shared<T>()),
        products_(sums_ + partials_per_block),
        vector_(products_ + compact_products(rows.history)) {
    fetch_flat(products_, rows.rho.first, compact_products(rows.history));
  }

  __device__ static void fetch_flat(T* to, const T* from, int values) {
#pragma unroll 4
    for (int i = gpu::Block::rank() * width; i < values; i += gpu::Block::size() * width)
      gpu::copy_async(to + i, from + i);
  }

  // Waits until the copies of every thread of the block have landed in shared memory.
  __device__ static void arrive() {
    gpu::commit_copies();
    gpu::await_copies<0>();
    __syncthreads();
  }

  // R is indexed by the pairs' places in the ring, so nothing moves when the oldest is replaced.
  // Its diagonal holds rho.
  __device__ int place_of(int s_slot, int y_slot) const {
    return y_slot * (slots.size | 1) + s_slot;
  }
  __device__ T& product(int s_slot, int y_slot) const {
    return products_[place_of(s_slot, y_slot)];
  }

  // What each pair's row is to be multiplied by. These reuse the second half of the sums.
  __device__ T* coefficients(int count) const { return sums_ + count; }

  // Takes the dot product of each of `count` rows with each vector k, and calls use(sums_[k * count
  // + slot], dot). A row gets at least 8 lanes, which read 128 bytes together and so have no bank
  // conflicts.
  template <int Count, class Use>
  __device__ void take_dots(const T* rows, int stride, int count, int length,
                            Vectors<Count> vectors, Use use) const {
    const int threads = gpu::Block::size();
    // A row's lanes decide the order of its sum, which must not depend on the batch. So they follow
    // the `full` size of a block: at least 8 threads for each pair, rounded up to a power of two.
    // A large batch has smaller blocks, which take the rows in turns.
    const int full = max_of(threads, 16 << (31 - __clz(max_of(slots.size - 1, 1))));
    const int shift = full >= 32 * count ? 5 : full >= 16 * count ? 4 : 3;
#pragma unroll 1
    for (int rank = gpu::Block::rank(); rank - gpu::Warp::rank() < count << shift; rank += threads)
      take_dot(rows, stride, count, length, vectors, use, rank, shift);
  }

  // The share of thread number `rank`, if there were 2^shift of them for each row.
  template <int Count, class Use>
  __device__ void take_dot(const T* rows, int stride, int count, int length, Vectors<Count> vectors,
                           Use use, int rank, int shift) const {
    const int lanes = 1 << shift;
    const int lane = rank & (lanes - 1);
    const int slot = min_of(rank >> shift, count - 1);
    const T* const row = rows + slot * stride;
    T dots[Count] = {};
#pragma unroll 1
    for (int i = lane * width; i < length; i += lanes * width) {
      const Chunk chunk = *reinterpret_cast<const Chunk*>(row + i);
#pragma unroll
      for (int k = 0; k < Count; ++k) {
        const Chunk other = *reinterpret_cast<const Chunk*>(vectors.at[k] + i);
#pragma unroll
        for (int e = 0; e < width; ++e) dots[k] += chunk.values[e] * other.values[e];
      }
    }
#pragma unroll
    for (int distance = 1; distance < gpu::warp_size; distance *= 2) {
      if (distance >= 8 && distance >= lanes) break;
#pragma unroll
      for (T& dot : dots) dot += __shfl_xor_sync(~0U, dot, distance);
    }
    if (rank != slot << shift) return;
#pragma unroll
    for (int k = 0; k < Count; ++k) use(sums_[k * count + slot], dots[k]);
  }

  // Solves for the a_i, and leaves -a_i as the coefficients. The sums come in as the s_i.g, and
  // then the s_i.y of the newest pair. The latter are R's new column, which also goes to global
  // memory if `saving`. Lane i holds a_i; from the newest on, each is broadcast once it is final,
  // and the older lanes subtract their share. The first half of the sums is left at zero, ready for
  // the y_i.q.
  __device__ void solve_first_loop(const detail::HistoryState<T>& state, bool saving) const {
    if (gpu::Block::warp() != 0) return;
    const int count = state.count;
    const int newest = slots.older(state.next);
    const bool owning = gpu::Warp::rank() < count;
    const int own = owning ? gpu::Warp::rank() : newest;
    const T rho = product(own, own);
    const T fresh = own == newest ? rho : sums_[count + own];
    T a = rho * sums_[own];
    if (own != newest) product(own, newest) = fresh;
    if (owning && saving) rows_.rho.first[place_of(own, newest)] = fresh;
    // The number of pairs that are newer than this lane's.
    const int newer = newest - own + (own > newest ? slots.size : 0);
#pragma unroll 4
    for (int k = 0, slot = newest; k < count - 1; ++k, slot = slots.older(slot)) {
      const T any = rho * product(own, slot);  // Loaded with no condition, and so ahead of time.
      const T coupling = k < newer ? any : 0;
      a -= __shfl_sync(~0U, a, slot) * coupling;
    }
    __syncwarp();
    if (!owning) return;
    coefficients(count)[own] = -a;
    sums_[own] = 0;
  }

  // Solves in the same way, from the oldest pair on, to turn the y_i.q into the coefficients c_i.
  __device__ void solve_second_loop(const detail::HistoryState<T>& state) const {
    if (gpu::Block::warp() != 0) return;
    const int count = state.count;
    const int oldest = count < slots.size ? 0 : state.next;
    const bool owning = gpu::Warp::rank() < count;
    const int own = owning ? gpu::Warp::rank() : oldest;
    const T rho = product(own, own);
    T c = -coefficients(count)[own] - rho * sums_[own];
    const int older = own - oldest + (own < oldest ? slots.size : 0);
#pragma unroll 4
    for (int k = 0, slot = oldest; k < count - 1; ++k, slot = slots.newer(slot)) {
      const T any = rho * product(slot, own);
      const T coupling = k < older ? any : 0;
      c -= __shfl_sync(~0U, c, slot) * coupling;
    }
    __syncwarp();
    if (owning) coefficients(count)[own] = c;
  }

  // Adds each pair's row, times its coefficient, to `sum`, for the few variables that `rows` points
  // at.
  template <class Few>
  __device__ Few combined(Few sum, const T* rows, int stride, int count) const {
#pragma unroll 4
    for (int slot = 0; slot < count; ++slot) {
      const Few row = *reinterpret_cast<const Few*>(rows + slot * stride);
      detail::unrolled<sizeof(Few) / sizeof(T)>(
          [&](int e) { sum.values[e] += coefficients(count)[slot] * row.values[e]; });
    }
    return sum;
  }

  const detail::PairRows<T> rows_;
  T* const sums_;  // [2, count]
  T* const products_;
  T* const vector_;  // The tiles of the pairs follow.
};

/// Pairs that fit whole in one block's shared memory. Each row takes `pitch` values.
template <class T>
class ResidentPairs : public Compact<T> {
 public:
  using Team = BlockRunTeam<T>;

  /// Starts copying the first `fetched` pairs. Their rows are contiguous, so one flat copy does it.
  __device__ ResidentPairs(const Team& team, const detail::PairRows<T>& rows, int pitch,
                           int fetched)
      : Compact<T>(rows), team_(team), pitch_(pitch) {
    this->fetch_flat(s(0), rows.s.first, 2 * fetched * pitch);
    gpu::commit_copies();
  }

  template <class MakeDifference>
  __device__ void put(int slot, MakeDifference difference, T rho) const {
    Run new_s;
    Run new_y;
    team_.each([&](auto at) {
      const auto pair = difference(at);
      at.store(new_s.values, pair.s);
      at.store(new_y.values, pair.y);
    });
    T* const kept = this->rows_.s.first + 2 * slot * pitch_;
    this->arrive();  // The old pair may still be on its way to the same place.
    if (!team_.in_row) return;
    own(kept) = own(s(slot)) = new_s;
    own(kept + pitch_) = own(y(slot)) = new_y;
    if (team_.leads()) this->product(slot, slot) = rho;
  }

  template <class Gradient, class Finish>
  __device__ void multiply(const detail::HistoryState<T>& state, T*, Gradient gradient,
                           Finish finish) const {
    const int count = state.count;
    const auto assign = [](T& sum, T dot) { sum = dot; };
    T* const vector = this->vector_;
    Run v;
    team_.each([&](auto at) { at.store(v.values, gradient(at)); });
    if (team_.in_row) own(vector) = v;
    this->arrive();
    this->template take_dots<2>(s(0), 2 * pitch_, count, pitch_,
                                {vector, y(this->slots.older(state.next))}, assign);
    __syncthreads();
    this->solve_first_loop(state, true);
    __syncthreads();

    if (team_.in_row) {
      v = this->combined(v, y(0) + team_.first, 2 * pitch_, count);
      for (T& value : v.values) value *= state.gamma;
      own(vector) = v;
    }
    __syncthreads();
    this->template take_dots<1>(y(0), 2 * pitch_, count, pitch_, {vector}, assign);
    __syncthreads();
    this->solve_second_loop(state);
    __syncthreads();

    if (team_.in_row) v = this->combined(v, s(0) + team_.first, 2 * pitch_, count);
    team_.each([&](auto at) { finish(at, at.load(v.values)); });
  }

 private:
  using Run = typename Team::Chunk;
  static_assert(Team::width == Team::count);

  __device__ T* s(int slot) const { return this->vector_ + (1 + 2 * slot) * pitch_; }
  __device__ T* y(int slot) const { return s(slot) + pitch_; }
  __device__ Run& own(T* row) const { return *reinterpret_cast<Run*>(row + team_.first); }

  const Team& team_;
  const int pitch_;
};

/// Pairs that stay in global memory. Each block takes its segment of them a tile at a time, and
/// every block solves the small triangular systems for itself, from the team's totals.
template <class T>
class StreamedPairs : public Compact<T> {
 public:
  __device__ StreamedPairs(const BlockTeam<T>& team, const detail::PairRows<T>& rows, int tile)
      : Compact<T>(rows), team_(team), tile_(tile) {
    gpu::commit_copies();
  }

  template <class MakeDifference>
  __device__ void put(int slot, MakeDifference difference, T rho) const {
    team_.each([&](Element at) {
      const auto pair = difference(at);
      at.store(this->rows_.s[slot], pair.s);
      at.store(this->rows_.y[slot], pair.y);
    });
    this->arrive();
    if (gpu::Block::rank() == 0) this->product(slot, slot) = rho;
  }

  template <class Gradient, class Finish>
  __device__ void multiply(const detail::HistoryState<T>& state, T* v, Gradient gradient,
                           Finish finish) const {
    const int count = state.count;
    const auto add = [](T& sum, T dot) { sum += dot; };
    T* const vector = this->vector_;
    if (gpu::Block::rank() < 2 * count) this->sums_[gpu::Block::rank()] = 0;
    this->arrive();

    for_each_tile([&](int64_t start, int length) {
      fetch(vector + tile_, {this->rows_.y[this->slots.older(state.next)], 0}, 1, start, length);
      bring(this->rows_.s, count, start, length, gradient);
      this->template take_dots<2>(staged(), tile_, count, length, {vector, vector + tile_}, add);
    });
    team_.total(this->sums_, 2 * count);
    this->solve_first_loop(state, team_.in_first_block());

    for_each_tile([&](int64_t start, int length) {
      bring(this->rows_.y, count, start, length, gradient);
      combine(count, length, state.gamma);
      drain(start, length, [&](Element at, T q) { at.store(v, q); });
      this->template take_dots<1>(staged(), tile_, count, length, {vector}, add);
    });
    team_.total(this->sums_, count);
    this->solve_second_loop(state);

    for_each_tile([&](int64_t start, int length) {
      bring(this->rows_.s, count, start, length, [&](Element at) { return at.load(v); });
      combine(count, length, 1);
      drain(start, length, finish);
    });
  }

 private:
  using Chunk = typename Compact<T>::Chunk;
  using Compact<T>::width;

  __device__ T* staged() const { return this->vector_ + 2 * tile_; }

  template <class Body>
  __device__ void for_each_tile(Body body) const {
#pragma unroll 1
    for (int64_t start = team_.begin; start < team_.end; start += tile_) {
      __syncthreads();  // The last tile may still be in use.
      body(start, static_cast<int>(min_of<int64_t>(team_.end - start, tile_)));
    }
  }

  // Copies whole chunks, even past the last variable. That padding is never written, so it is zero.
  __device__ void fetch(T* to, detail::Spaced<T> from, int rows, int64_t start, int length) const {
#pragma unroll 1
    for (int i = gpu::Block::rank() * width; i < length; i += gpu::Block::size() * width) {
#pragma unroll 4
      for (int row = 0; row < rows; ++row)
        gpu::copy_async(to + row * tile_ + i, from[row] + start + i);
    }
  }

  // Loads one tile of every s or of every y, and the same tile of the vector that `value` gives.
  template <class Value>
  __device__ void bring(detail::Spaced<T> half, int count, int64_t start, int length,
                        Value value) const {
    fetch(staged(), half, count, start, length);
#pragma unroll 2
    for (int i = gpu::Block::rank(); i < round_up(length, width); i += gpu::Block::size())
      this->vector_[i] = i < length ? value(Element{start + i}) : 0;
    this->arrive();
  }

  __device__ void combine(int count, int length, T scale) const {
#pragma unroll 1
    for (int i = gpu::Block::rank() * width; i < length; i += gpu::Block::size() * width) {
      Chunk& place = *reinterpret_cast<Chunk*>(this->vector_ + i);
      Chunk sum = this->combined(place, staged() + i, tile_, count);
      for (T& value : sum.values) value *= scale;
      place = sum;
    }
    __syncthreads();
  }

  template <class Use>
  __device__ void drain(int64_t start, int length, Use use) const {
#pragma unroll 1
    for (int i = gpu::Block::rank(); i < length; i += gpu::Block::size())
      use(Element{start + i}, this->vector_[i]);
  }

  const BlockTeam<T>& team_;
  const int tile_;
};

}  // namespace hotloop::lbfgs

// A crew's substitution with the frontal engine's factors (see gpu/crew_team.cuh and tiles.hpp).
//
// A task is the 32 elements of the vector that go with one row of tiles, for all the crew's
// columns. A warp holds them in registers, one to a lane, while the tiles pass through its shared
// memory.
//
//   forward     Add up the right-hand side and what the children pass up, subtract the tiles to the
//               left, and solve with the diagonal one. What is left of the border is passed up.
//   backward    Divide by D, subtract the transposes of the tiles below, and solve with the
//               diagonal one.
//
// The crew meets at a barrier after each level of the tree. Within a front, a task waits only for
// the elements that it needs next, on a counter of the front's finished tasks. A large batch is
// bound by reading the factors, and one system by that chain of waits.
#pragma once

#include "sparse/frontal/gpu/tile.cuh"
#include "sparse/gpu/crew_team.cuh"

namespace hotloop::sparse {

template <class T, int Width>
class TileSubstitution : Panels<T> {
  using Base = Panels<T>;
  using Base::job_, Base::matrix_, Base::panel, Base::schedule, Base::tiles;

 public:
  /// A lane's element of each column.
  struct alignas(min_of<std::size_t>(Width * sizeof(T), 16)) Row {
    T at[Width];
  };

  static constexpr std::size_t shared_bytes =
      SharedTile<T>::size * sizeof(T) + tile_side * sizeof(Row);

  __device__ TileSubstitution(const Base& panels, const Crew& crew, const CrewMemory<T>& memory)
      : Base(panels),
        crew_(crew),
        vector_(reinterpret_cast<Row*>(memory.vector)),
        updates_(reinterpret_cast<Row*>(memory.scratch)),
        finished_(memory.counters),
        tile_{
            reinterpret_cast<T*>(gpu::dynamic_shared<char>() + gpu::Block::warp() * shared_bytes)},
        known_(reinterpret_cast<Row*>(tile_.data + SharedTile<T>::size)) {}

  __device__ void run() const {
    for (int32_t front = crew_.member(); front < tiles().count; front += crew_.members()) {
      if (crew_.column() == 0) finished_[front] = 0;
    }
    const int32_t blocks = job_.plan.matrix.blocks;
    for (int32_t taken = 0; taken < blocks; ++taken) {
      const int32_t block = job_.transposed() ? blocks - 1 - taken : taken;
      if (taken > 0) subtract_couplings(block);
      crew_.sync();
      const Level* const begin = schedule().levels + schedule().block_start[block];
      const Level* const end = schedule().levels + schedule().block_start[block + 1];
      for (const Level* level = begin; level < end; ++level)
        share(level->forward, [&](int32_t task) { forward(schedule().forward[task]); });
      for (const Level* level = end; level > begin;)
        share((--level)->backward, [&](int32_t task) { backward(schedule().backward[task]); });
    }
  }

 private:
  __device__ static int lane() { return gpu::Warp::rank(); }

  // Every warp takes its tasks in the order of the list, so none waits for one that cannot start.
  template <class Body>
  __device__ void share(Items tasks, Body body) const {
    for (int32_t task = tasks.begin + crew_.warp(); task < tasks.end; task += crew_.warps())
      body(task);
    crew_.sync();
  }

  __device__ void subtract_couplings(int32_t block) const {
    const Lines& lines = job_.equations();
    const int32_t* const start = job_.plan.matrix.block_start + block;
    for (int32_t i = start[0] + crew_.member(); i < start[1]; i += crew_.members()) {
      T sum = vector_[i].at[crew_.column()];
      for (int32_t e = lines.coupling_start[i]; e < lines.coupling_start[i + 1]; ++e) {
        const auto [source, j] = lines.couplings[e];
        subtract_product(sum, entry_of<T>(job_, matrix_, source), vector_[j].at[crew_.column()]);
      }
      vector_[i].at[crew_.column()] = sum;
    }
  }

  // A transposed solve swaps the two halves. If there is only one, and U = L^H, it swaps which
  // direction takes the conjugates.
  __device__ int lower_half() const { return job_.transposed() ? tiles().halves - 1 : 0; }
  __device__ int upper_half() const { return tiles().halves - 1 - lower_half(); }
  __device__ T in_lower(T entry) const {
    return conjugate_if(this->is_hermitian() && job_.transposed(), entry);
  }
  __device__ T in_upper(T entry) const {
    return conjugate_if(this->is_hermitian() && !job_.transposed(), entry);
  }

  __device__ void start_loading(PanelTile<T> tile) const {
    __syncwarp();
    tile.template copy_columns<4>(0, tile.columns, [&](int k) { return &tile_(lane(), k); });
    gpu::commit_copies();
  }

  __device__ static void finish_loading() {
    gpu::await_copies<0>();
    __syncwarp();
  }

  __device__ static void subtract(Row& row, T entry, const Row& known) {
#pragma unroll
    for (int c = 0; c < Width; ++c) subtract_product(row.at[c], entry, known.at[c]);
  }

  __device__ void forward(RowTask task) const {
    const TiledFront front = tiles().fronts[task.front];
    const int32_t own = task.i * tile_side + lane();
    const bool has_pivots = task.i < front.pivot_tiles();
    const int32_t to_the_left = min_of(task.i, front.pivot_tiles());
    start_loading(panel(front, lower_half(), task.i, 0));

    Row row = own < front.pivots ? vector_[front.first + own] : Row{};
    for (int32_t child = task.contributions.begin; child < task.contributions.end; ++child) {
      const auto [first, mask] = schedule().row_contributions[child];
      const Row update = this->has_lane(mask) ? updates_[first + this->lanes_before(mask)] : Row{};
#pragma unroll
      for (int c = 0; c < Width; ++c) row.at[c] += update.at[c];
    }

    gpu::Progress finished(finished_ + task.front, crew_.reach());
    for (int32_t j = 0; j < to_the_left; ++j) {
      const int pivots = front.pivots_in(j);
      finished.await(j + 1);
      if (lane() < pivots) known_[lane()] = vector_[front.first + j * tile_side + lane()];
      finish_loading();
#pragma unroll 4
      for (int k = 0; k < pivots; ++k) subtract(row, in_lower(tile_(lane(), k)), known_[k]);
      if (j + 1 < to_the_left || has_pivots)
        start_loading(panel(front, lower_half(), task.i, j + 1));
    }

    if (has_pivots) {
      finish_loading();
#pragma unroll 4
      for (int k = 0; k < front.pivots_in(task.i); ++k) {
        const Row known = gpu::shuffle(row, k);
        if (lane() > k) subtract(row, in_lower(tile_(lane(), k)), known);
      }
      if (own < front.pivots) vector_[front.first + own] = row;
      if (front.tile_rows() > 1) gpu::send_signal(finished_ + task.front, crew_.reach());
    }
    if (own >= front.pivots && own < front.rows())
      updates_[front.vector_update + own - front.pivots] = row;
  }

  // The solution in one of a front's rows, or zeros past the last.
  __device__ Row solution(const TiledFront& front, int32_t row) const {
    if (row >= front.rows()) return {};
    return vector_[row < front.pivots
                       ? front.first + row
                       : tiles().border_pivots[front.first_border + row - front.pivots]];
  }

  __device__ Row divided(int32_t number) const {
    Row row{};
    const auto add = [&](T inverse, const Row& value) { subtract(row, -in_lower(inverse), value); };
    add(this->pivot(number).inverse_own, vector_[number]);
    if (const int distance = tiles().partner[number]; distance != 0)
      add(this->pivot(number + distance).inverse_cross, vector_[number + distance]);
    return row;
  }

  // Here a lane has a column of the tiles. The last diagonal tile may end with rows of the border,
  // and their lanes hold the solution that is known there.
  __device__ void backward(RowTask task) const {
    const TiledFront front = tiles().fronts[task.front];
    const int32_t own = task.i * tile_side + lane();
    const bool is_pivot = own < front.pivots;
    start_loading(panel(front, upper_half(), front.tile_rows() - 1, task.i));
    Row row = is_pivot ? divided(front.first + own) : solution(front, own);

    gpu::Progress finished(finished_ + task.front, crew_.reach());
    for (int32_t i = front.tile_rows() - 1; i > task.i; --i) {
      // The counter goes on from where the forward tasks left it.
      if (i < front.pivot_tiles()) finished.await(2 * front.pivot_tiles() - i);
      known_[lane()] = solution(front, i * tile_side + lane());
      finish_loading();
#pragma unroll 4
      for (int k = 0; is_pivot && k < front.rows_in(i); ++k)
        subtract(row, in_upper(tile_(k, lane())), known_[k]);
      start_loading(panel(front, upper_half(), i - 1, task.i));
    }

    finish_loading();
#pragma unroll 4
    for (int k = front.rows_in(task.i) - 1; k > 0; --k) {
      const Row known = gpu::shuffle(row, k);
      if (is_pivot && lane() < k) subtract(row, in_upper(tile_(k, lane())), known);
    }
    if (is_pivot) vector_[front.first + own] = row;
    if (task.i > 0) gpu::send_signal(finished_ + task.front, crew_.reach());
  }

  const Crew& crew_;
  Row* const vector_;
  Row* const updates_;
  int32_t* const finished_;
  const SharedTile<T> tile_;
  Row* const known_;  // The elements that the tile is multiplied by.
};

template <class T>
class TiledFactors : public Panels<T> {
 public:
  static constexpr int most_threads = gpu::usual_block;
  static constexpr int least_threads = 2 * gpu::warp_size;
  static constexpr int least_blocks = sizeof(T) < 16 ? 2 : 1;
  static constexpr int in_flight = 6;

  static bool repays_width(const Cuda&, int64_t) { return true; }

  static int64_t useful_warps(const Uploaded& plan, int) {
    constexpr int64_t tasks_per_warp = 4;
    return ceil_div<int64_t>(plan.tiles.tile_rows, tasks_per_warp);
  }

  static std::size_t shared_bytes(int width) {
    return width == 1 ? TileSubstitution<T, 1>::shared_bytes
                      : TileSubstitution<T, wide_crew>::shared_bytes;
  }

  static int64_t scratch_size(const Uploaded& plan) { return plan.tiles.vector_updates_size; }
  static int64_t counters(const Uploaded& plan) { return plan.tiles.count; }

  using Panels<T>::Panels;

  __device__ T inverse_pivot(int32_t number) const { return this->pivot(number).equivalent; }

  __device__ void substitute(const Crew& crew, const CrewMemory<T>& memory) const {
    if (crew.width() == 1) return TileSubstitution<T, 1>(*this, crew, memory).run();
    TileSubstitution<T, wide_crew>(*this, crew, memory).run();
  }
};

}  // namespace hotloop::sparse

// Factors a batch with the frontal engine, in one launch. tiles.hpp should be read first.
//
// Each warp takes the next task from one list, for the next system, and makes that tile from start
// to finish in its shared memory:
//
//   assemble     place A's entries, and add the children's updates in a fixed order
//   subtract     the products of the panel's tiles to its left and above it (product.cuh)
//   eliminate    the pivots in its own columns or rows, if it has any (elimination.cuh)
//   pass up      write any part of it that belongs to the update
//
// So every number is written once, and nothing is cleared or added atomically. There are no
// barriers either. A task waits for just the tiles that it needs next, as in the left-looking tile
// algorithm of Kurzak, Ltaief, Dongarra and Badia, "Scheduling dense linear algebra operations on
// multicore processors" (2010). Those come earlier in the list, so they have been started.
//
// A batch of small fronts is bound by the latency of its tasks' loads, and a large front by reading
// its operands from L2. One system of moderate size is bound by the chain of its diagonal tiles.
#include "sparse/frontal/gpu/elimination.cuh"
#include "sparse/frontal/gpu/product.cuh"
#include "sparse/gpu/column.cuh"
#include "sparse/gpu/stages.hpp"

namespace hotloop::sparse {
namespace {

constexpr int block_warps = 4;

// More warps would hide more latency, but leave no registers beside a tile's to overlap its loads.
template <class T>
constexpr int least_blocks = sizeof(T) == 4   ? 4
                             : sizeof(T) == 8 ? 3
                                              : 2;

constexpr gpu::Reach reach = gpu::Reach::device;

// A warp that waits for a level sleeps this many nanoseconds for each unfinished task before its
// own, up to a limit. Otherwise thousands of warps would keep the counter from those that must
// raise it.
constexpr int32_t sleep_per_task = 2;
constexpr int32_t longest_sleep = 4000;

// A system has a counter of its finished tasks, and then one for each row of tiles in each half of
// a panel, of the tiles that are finished there. The diagonal one counts in the first half.
HOTLOOP_INLINE int64_t counters_size(const Tiles& tiles) {
  constexpr int64_t sector = 8;
  return round_up(sector + int64_t{tiles.halves} * tiles.tile_rows, sector);
}

// A warp keeps this in shared memory, which leaves its registers to the tile.
struct alignas(16) Assignment {
  TileTask task;
  TiledFront front;
};

template <class T>
class TileMaker : Panels<T> {
  using Base = Panels<T>;
  using Base::job_, Base::matrix_, Base::is_hermitian, Base::panel, Base::schedule, Base::tiles;

 public:
  __device__ TileMaker(const Solve& job, int64_t system, int32_t number,
                       const Assignment& assignment, T* updates, int32_t* counters)
      : Base(job, system),
        number_(number),
        task_(assignment.task),
        front_(assignment.front),
        updates_(updates + system * tiles().updates_size),
        counters_(counters + system * counters_size(tiles())),
        tile_{gpu::dynamic_shared<T>() + gpu::Block::warp() * SharedTile<T>::size} {}

  __device__ void run() const {
    place_entries();
    add_updates();
    __syncwarp();

    const int32_t step = min_of(task_.i, task_.j);
    if (step > 0) subtract_products(min_of(step * tile_side, front_.pivots));
    if (step < front_.pivot_tiles()) eliminate(step);
    pass_up();
    gpu::send_signal(counters_, reach);
  }

 private:
  // More loads in flight hide more latency, but take registers.
  static constexpr int in_flight = sizeof(T) < 16 ? 16 : 8;

  __device__ static int lane() { return gpu::Warp::rank(); }
  __device__ int last_half() const { return tiles().halves - 1; }

  __device__ int32_t* finished_in_row(int half, int32_t i) const {
    return counters_ + counters_size(tiles()) - 1 -
           (tiles().halves * (front_.first_tile_row + i) + half);
  }

  __device__ void place_entries() const {
#pragma unroll
    for (int first = 0; first < SharedTile<T>::size; first += Run<T>::size * gpu::warp_size) {
      const int own = first + Run<T>::size * lane();
      if (own < SharedTile<T>::size) run_at(tile_.data + own) = {};
    }
    __syncwarp();
    Column<T, 2>::walk(
        task_.entries.begin + lane(), task_.entries.end,
        [&](int32_t e) {
          const TileEntry entry = schedule().entries[e];
          return Placed{entry, read_value<T>(job_, matrix_, position_of(entry.source))};
        },
        [&](int32_t, const Placed& each) {
          tile_(each.entry.row, each.entry.column) = job_.plan.matrix.completed(
              each.entry.source, each.value,
              [&](int32_t at) { return read_value<T>(job_, matrix_, at); });
        },
        gpu::warp_size);
  }

  // Until then the children's updates are not ready, and the memory for this front's is in use.
  __device__ void await_level() const {
    for (int32_t finished = 0; task_.earlier_tasks > 0;) {
      finished = gpu::read_signal(counters_, reach);
      if (finished >= task_.earlier_tasks) break;
      __nanosleep(min_of(number_ - finished, longest_sleep / sleep_per_task) * sleep_per_task);
    }
    __syncwarp();
  }

  // A lane loads each child's description, and need not wait for the level to do so.
  __device__ void add_updates() const {
    const auto [begin, end] = task_.contributions;
    const auto load = [&](int32_t first) {
      return first + lane() < end ? schedule().contributions[first + lane()] : Contribution{};
    };
    Contribution own = load(begin);
    await_level();
    for (int32_t child = 0; begin + child < end; ++child) {
      if (child > 0 && child % gpu::warp_size == 0) own = load(begin + child);
      add(gpu::shuffle(own, child % gpu::warp_size));
    }
  }

  // A lane takes a row, so the warp reads each of the child's columns in one piece.
  __device__ void add(const Contribution child) const {
    if (!this->has_lane(child.rows.mask)) return;
    const int32_t row = child.rows.first + this->lanes_before(child.rows.mask);
    const bool is_symmetric = tiles().halves == 1;
    int32_t column = child.columns.first;
    int left = min_of(__popc(child.columns.mask), is_symmetric ? row - column + 1 : tile_side);
    const T* source =
        updates_ + child.update + update_column(tiles().halves, child.border, column) + row;
    for (uint32_t targets = child.columns.mask; left > 0; left -= in_flight) {
      T values[in_flight];
#pragma unroll
      for (int k = 0; k < in_flight; ++k) {
        if (k < left) values[k] = *source;
        ++column;
        source += child.border - (is_symmetric ? column : 0);
      }
#pragma unroll
      for (int k = 0; k < in_flight; ++k) {
        if (k >= left) break;
        tile_(lane(), __ffs(static_cast<int>(targets)) - 1) += values[k];
        targets &= targets - 1;
      }
    }
  }

  // For the front's first `pivots`, as their tiles are finished.
  __device__ void subtract_products(int32_t pivots) const {
    constexpr int tile_slabs = tile_side / slab_pivots;
    gpu::Progress left(finished_in_row(0, task_.i), reach);
    gpu::Progress right(finished_in_row(last_half(), task_.j), reach);
    TileProduct<T> product(tile_);
    struct {
      T own;
      T cross;
      int partner;
    } next{};

    const int32_t slabs = ceil_div(pivots, slab_pivots);
#pragma unroll 1
    for (int32_t slab = 0; slab <= slabs; ++slab) {
      const auto current = next;
      if (slab < slabs) {
        const int32_t k = slab / tile_slabs;
        left.await(k + 1);
        right.await(k + 1);
        product.start_loading(slab, panel(front_, 0, task_.i, k),
                              panel(front_, last_half(), task_.j, k),
                              slab % tile_slabs * slab_pivots);
        const int32_t own = slab * slab_pivots + lane() % slab_pivots;
        next = {};
        if (own < pivots) {
          const Pivot<T>& pivot = this->pivot(front_.first + own);
          next = {pivot.own, pivot.cross, tiles().partner[front_.first + own]};
        }
      }
      gpu::commit_copies();
      if (slab == 0) continue;
      gpu::await_copies<1>();
      product.scale(slab - 1, current.own, current.cross, current.partner, is_hermitian());
      product.subtract(slab - 1);
    }
    product.put_back();
  }

  __device__ void eliminate(int32_t step) const {
    const int half = task_.i < task_.j ? 1 : 0;
    const int32_t row = max_of(task_.i, task_.j);
    const int32_t first = front_.first + step * tile_side;
    const PanelTile<T> target = panel(front_, half, row, step);
    const bool leads = lane() < target.columns && tiles().partner[first + lane()] > 0;
    TileElimination<T> elimination(tile_, half == 1, front_.rows_in(step),
                                   {__ballot_sync(~0U, leads)}, is_hermitian());
    if (row > step) {
      gpu::Progress(finished_in_row(0, step), reach).await(step + 1);
      elimination.solve(target, panel(front_, last_half() - half, step, step), &this->pivot(first));
    } else if (tiles().halves == 1) {
      elimination.factor_symmetric(target, &this->pivot(first));
    } else {
      elimination.factor_general(target, panel(front_, 1, step, step), &this->pivot(first));
    }
    if (front_.tile_rows() > 1) gpu::send_signal(finished_in_row(half, row), reach);
    elimination.put_back(target.columns);
    __syncwarp();
  }

  __device__ void pass_up() const {
    const int32_t row = task_.i * tile_side + lane() - front_.pivots;
    if (row < 0 || row >= front_.border) return;
    const bool is_symmetric = tiles().halves == 1;
    const int32_t shift = task_.j * tile_side - front_.pivots;
    const int32_t end = min_of(shift + tile_side, is_symmetric ? row + 1 : front_.border);
    int32_t column = max_of(shift, 0);
    T* target =
        updates_ + front_.update + update_column(tiles().halves, front_.border, column) + row;
#pragma unroll 4
    while (column < end) {
      *target = tile_(lane(), column - shift);
      ++column;
      target += front_.border - (is_symmetric ? column : 0);
    }
  }

  struct Placed {
    TileEntry entry;
    T value;
  };

  const int32_t number_;
  const TileTask& task_;
  const TiledFront& front_;
  T* const updates_;
  int32_t* const counters_;
  const SharedTile<T> tile_;
};

// The systems take each task in turn, so that by the time one comes to the next, it need not wait.
template <class T>
__global__ void __launch_bounds__(block_warps* gpu::warp_size, least_blocks<T>)
    factor(const __grid_constant__ Solve job, T* updates, int32_t* counters, uint32_t* tickets) {
  __shared__ alignas(Assignment) char room[block_warps * sizeof(Assignment)];
  auto* const assignments = reinterpret_cast<Assignment*>(room);
  const auto systems = static_cast<uint32_t>(job.systems);
  while (true) {
    const uint32_t ticket = gpu::shuffle(gpu::Warp::rank() == 0 ? atomicAdd(tickets, 1) : 0, 0);
    const auto number = static_cast<int32_t>(ticket / systems);
    if (number >= job.plan.tile_schedule.size) return;
    const uint32_t system = ticket % systems;
    if (!job.is_active(system)) continue;
    Assignment& assignment = assignments[gpu::Block::warp()];
    if (gpu::Warp::rank() == 0) {
      const TileTask task = job.plan.tile_schedule.tasks[number];
      assignment = {task, job.plan.tiles.fronts[task.front]};
    }
    __syncwarp();
    TileMaker<T>(job, system, number, assignment, updates, counters).run();
  }
}

template <class T>
void factor_batch(const Cuda& gpu, const Solve& job, Arena& arena) {
  constexpr int64_t ticket_line = 32;  // The counter of tickets has a cache line to itself.
  const int64_t counters_in_all = ticket_line + job.systems * counters_size(job.plan.tiles);
  T* const updates = arena.take<T>(job.systems * job.plan.tiles.updates_size);
  auto* const counters = arena.take<int32_t>(counters_in_all);
  if (arena.sizing()) return;

  constexpr int threads = block_warps * gpu::warp_size;
  constexpr std::size_t bytes = sizeof(T) * block_warps * SharedTile<T>::size;
  const int64_t blocks =
      min_of<int64_t>(ceil_div(job.systems * job.plan.tile_schedule.size, block_warps),
                      gpu::resident_blocks(gpu, factor<T>, threads, bytes));
  gpu::clear(gpu, counters, counters_in_all * sizeof(int32_t));
  gpu::launch(gpu, factor<T>, {blocks, threads, bytes}, job, updates, counters + ticket_line,
              reinterpret_cast<uint32_t*>(counters));
}

}  // namespace

void factor_tiles(const Cuda& gpu, const Solve& job, Arena& arena) {
  with_number(job.dtype, [&]<class T>(T) { factor_batch<T>(gpu, job, arena); });
}

}  // namespace hotloop::sparse

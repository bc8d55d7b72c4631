// A GPU's short cuts (see planless.hpp): uploads the pattern, solves by band.cuh or triangle.cuh,
// and waits for the check of every equation.
#include <vector>

#include "core/atomic.hpp"
#include "sparse/planless/band.cuh"
#include "sparse/planless/triangle.cuh"

namespace hotloop::sparse {
namespace {

// The right-hand sides that go through a band's reduction together. Each takes shared memory.
constexpr int64_t band_sides = 4;

// `totals` starts as zeros, and has each side's norms. None is negative, so they order as their
// bits do.
template <class T>
__global__ void __launch_bounds__(gpu::usual_block)
    check_equations(const __grid_constant__ Planless job, Norms<double>* totals) {
  const int64_t side = gpu::Block::number() % job.sides;
  const int64_t row = gpu::Block::number() / job.sides * gpu::usual_block + gpu::Block::rank();
  Norms<RealOf<T>> own;
  if (row < job.n()) own = job.norms_of<T>(side, row);
  if (own.flaw != 0) own = {.flaw = 1};
  const auto raise = [](double& total, double mine) {
    const double most = gpu::Block::reduce(mine, gpu::Max{});
    if (gpu::Block::rank() == 0 && most > 0)
      atomic_raise(reinterpret_cast<uint64_t*>(&total), bits_as<uint64_t>(most));
  };
  raise(totals[side].x, own.x);
  raise(totals[side].rhs, own.rhs);
  raise(totals[side].residual, own.residual);
  raise(totals[side].flaw, own.flaw);
}

Indices uploaded(const Cuda& gpu, Indices array, Arena& arena) {
  const int64_t bytes = array.count * (array.wide ? 8 : 4);
  char* const memory = arena.take<char>(bytes);
  if (!arena.sizing()) gpu::copy(gpu, memory, array.source.data, bytes);
  array.source.data = memory;
  return array;
}

template <class T>
void launch_band(const Cuda& gpu, const Planless& job, Arena& arena) {
  const int width = max_of(job.below, job.above);
  BlockRows<T> rows{nullptr, width, ceil_div(job.n(), width),
                    static_cast<int>(min_of(job.sides, band_sides))};
  rows.data = arena.take<T>(rows.count * rows.columns() * width);
  if (arena.sizing()) return;
  for (int64_t first = 0; first < job.sides; first += band_sides) {
    Planless part = job;
    part.rhs.data = job.rhs.row<T>(0, first);
    part.answers.data = job.answers.row<T>(0, first);
    rows.sides = static_cast<int>(min_of(job.sides - first, band_sides));
    solve_band(gpu, part, rows);
  }
}

template <class T>
void launch_triangle(const Cuda& gpu, const Planless& job, Arena& arena) {
  const int64_t chunks = ceil_div(job.n(), chunk_rows) * job.sides;
  auto* const signals = arena.take<int32_t>(1 + chunks);
  if (arena.sizing()) return;
  gpu::clear(gpu, signals, (1 + chunks) * sizeof *signals);
  gpu::launch(gpu, substitute_chunks<T>, {chunks, chunk_rows}, job, signals);
}

template <class T, class R = RealOf<T>>
void check(const Cuda& gpu, const Planless& job, Arena& arena) {
  auto* const totals = arena.take<Norms<double>>(job.sides);
  if (arena.sizing()) return;
  std::vector<Norms<double>> found(job.sides);
  gpu::clear(gpu, totals, job.sides * sizeof *totals);
  gpu::launch(gpu, check_equations<T>,
              {ceil_div(job.n(), gpu::usual_block) * job.sides, gpu::usual_block}, job, totals);
  gpu::copy(gpu, found.data(), totals, job.sides * sizeof *totals);
  gpu::wait(gpu);
  for (const auto& [x, rhs, residual, flaw] : found) {
    const Norms<R> norms{R(x), R(rhs), R(residual), R(flaw)};
    *job.error = max_of<double>(*job.error, norms.error());
  }
}

}  // namespace

void run(const Cuda& gpu, const Planless& given, Arena& arena) {
  Planless job = given;
  job.starts = uploaded(gpu, given.starts, arena);
  job.columns = uploaded(gpu, given.columns, arena);
  with_number(job.dtype, [&]<class T>(T) {
    (job.shape == Planless::Shape::band ? launch_band<T> : launch_triangle<T>)(gpu, job, arena);
    check<T>(gpu, job, arena);
  });
}

}  // namespace hotloop::sparse

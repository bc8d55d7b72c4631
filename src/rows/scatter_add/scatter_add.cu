// scatter_add's passes on a GPU, and its shortcut: if any order is allowed, a thread for each
// element of the source adds it by an atomic. A table whose type is narrower than the sums' would
// be rounded at each term, so those go to a table of sums, which is added to it at the end.
#include <algorithm>

#include "core/cuda/each.cuh"
#include "rows/scatter_add/scatter_add.hpp"

namespace hotloop {

template void each(const Cuda&, int64_t, const rows::ListScattering&);
template void each(const Cuda&, int64_t, const rows::ClearRows<2>&);
template void each(const Cuda&, int64_t, const rows::ClearRows<4>&);
template void each(const Cuda&, int64_t, const rows::ClearRows<16>&);

namespace rows {
namespace {

// Costs are in atomic additions. A sort's launches take as long as this many.
constexpr int64_t cost_of_launches = 12'000'000;
// A table of sums is cleared and read whole, which pays for up to this many of its rows to an id.
constexpr int64_t most_rows_to_an_id = 4;

// Of sorting an id and pooling its row, which takes longer where that is not whole words.
int64_t cost_of_id(int64_t dim) {
  return dim % 4 == 0 ? 10 : std::clamp<int64_t>(2 * dim / 3, 10, 40);
}

// A warp's additions to one row reach L2 as one request. Vector atomics would make several.
template <class Real>
__global__ void add_atomically(const __grid_constant__ ListScattering lister, SpacedSink sums,
                               int64_t dim, double alpha) {
  const int64_t i = gpu::thread_number() / dim;
  const int64_t column = gpu::thread_number() - i * dim;
  if (i >= lister.input.count) return;
  Term term;
  const int64_t key = lister.read(i, term);
  if (key == lister.input.lookup.table_rows) return;
  const Format& format = lister.input.source;
  const Real value = number_at<Real>(term.row + column * format.bytes, format.dtype);
  atomicAdd(sums.at<Real>(key) + column, static_cast<Real>(alpha * term.weight) * value);
}

// A thread for each element of the table.
__global__ void add_sums(TypedSink table, TypedSink sums, int64_t rows, int64_t dim) {
  const int64_t row = gpu::thread_number() / dim, column = gpu::thread_number() - row * dim;
  if (row >= rows) return;
  const auto sum = number_at<double>(sums.even_row(row, column), sums.dtype);
  char* const to = table.even_row(row, column);
  if (sum != 0) store_number(to, table.dtype, number_at<double>(to, table.dtype) + sum);
}

}  // namespace

bool has_shortcut(const Cuda&, const ScatterAdd& job) {
  const Reduction& to = job.result;
  const int64_t count = job.input.count;
  const int64_t rows_of_sums = to.table.dtype == to.sums_type() ? 0 : job.input.lookup.table_rows;
  return job.may_use_atomics && to.dim > 0 && rows_of_sums <= most_rows_to_an_id * count &&
         (count + rows_of_sums / 2) * to.dim <= cost_of_launches + count * cost_of_id(to.dim);
}

void take_shortcut(const Cuda& gpu, const ScatterAdd& job, Arena& arena) {
  const Reduction& to = job.result;
  const int64_t rows = job.input.lookup.table_rows;
  const bool is_direct = to.table.dtype == to.sums_type();
  const int64_t row_bytes = to.dim * size_of(to.sums_type());
  char* const memory = arena.take<char>(is_direct ? 0 : rows * row_bytes);
  if (arena.sizing()) return;
  TypedSink sums = to.table;
  if (!is_direct) {
    sums = TypedSink(MutableView(memory, to.sums_type(), {rows, to.dim}, {to.dim, 1}));
    clear(gpu, memory, rows * row_bytes);
  }
  gpu::launch(gpu, sums.bytes == 8 ? add_atomically<double> : add_atomically<float>,
              gpu::grid_for(job.input.count * to.dim), job.lister(gpu), sums.spaced(), to.dim,
              to.alpha);
  if (!is_direct)
    gpu::launch(gpu, add_sums, gpu::grid_for(rows * to.dim), to.table, sums, rows, to.dim);
}

}  // namespace rows
}  // namespace hotloop

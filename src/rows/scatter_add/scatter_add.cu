// scatter_add's passes on a GPU, and its shortcut: if any order is allowed, a thread for each
// word of the source adds it by an atomic. A table whose type is narrower than the sums' would be
// rounded at each term, so those go to a table of sums, which is added to it at the end.
#include "core/cuda/each.cuh"
#include "rows/floats.cuh"
#include "rows/scatter_add/scatter_add.hpp"

namespace hotloop {

template void each(const Cuda&, int64_t, const rows::ListScattering&);
template void each(const Cuda&, int64_t, const rows::ClearRows<2>&);
template void each(const Cuda&, int64_t, const rows::ClearRows<4>&);
template void each(const Cuda&, int64_t, const rows::ClearRows<16>&);

namespace rows {
namespace {

// Atomics take less time than a sort's launches for so few elements, and than its passes for rows
// that are so narrow.
constexpr int64_t most_atomic_elements = 1 << 23;
constexpr int64_t most_atomic_dim = 8;
// A table of sums is cleared and read whole, which pays for up to this many of its rows to an id.
constexpr int64_t most_rows_to_an_id = 4;

template <class Floats>
__global__ void add_atomically(const __grid_constant__ ListScattering lister, SpacedSink sums,
                               int64_t words, double alpha) {
  using Real = typename Floats::Value;
  const int64_t i = gpu::thread_number() / words;
  const int64_t column = (gpu::thread_number() - i * words) * Floats::width;
  if (i >= lister.input.count) return;
  Term term;
  const int64_t key = lister.read(i, term);
  if (key == lister.input.lookup.table_rows) return;
  const Format& format = lister.input.source;
  Floats word = Floats::at(term.row + column * format.bytes, format);
  word.scale(static_cast<Real>(alpha * term.weight));
  Real* const to = sums.at<Real>(key) + column;
#if __CUDA_ARCH__ >= 900
  if constexpr (Floats::width == 4) {
    atomicAdd(reinterpret_cast<float4*>(to), bits_as<float4>(word));
    return;
  }
#endif
#pragma unroll
  for (int j = 0; j < Floats::width; ++j) atomicAdd(to + j, word.values[j]);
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
  return job.may_use_atomics && to.dim > 0 &&
         (to.dim <= most_atomic_dim || count * to.dim <= most_atomic_elements) &&
         (to.table.dtype == to.sums_type() ||
          job.input.lookup.table_rows <= most_rows_to_an_id * count);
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
  with_floats(job.input.source, sums, to.dim, [&]<class Floats>(Floats) {
    const int64_t words = to.dim / Floats::width;
    gpu::launch(gpu, add_atomically<Floats>, gpu::grid_for(job.input.count * words),
                job.lister(gpu), sums.spaced(), words, to.alpha);
  });
  if (!is_direct)
    gpu::launch(gpu, add_sums, gpu::grid_for(rows * to.dim), to.table, sums, rows, to.dim);
}

}  // namespace rows
}  // namespace hotloop

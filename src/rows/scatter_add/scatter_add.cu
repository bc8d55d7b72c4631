// scatter_add's passes on a GPU, and its shortcut: if any order is allowed, a thread for each
// element of the source adds it by an atomic.
#include "core/cuda/each.cuh"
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
constexpr int64_t most_atomic_elements = 1 << 22;
constexpr int64_t most_atomic_dim = 8;

template <class Real>
__global__ void add_atomically(const __grid_constant__ ListScattering lister, SpacedSink table,
                               int64_t dim, double alpha) {
  const int64_t i = gpu::thread_number() / dim;
  const int64_t column = gpu::thread_number() - i * dim;
  if (i >= lister.input.count) return;
  Term term;
  const int64_t key = lister.read(i, term);
  if (key == lister.input.lookup.table_rows) return;
  const Format& format = lister.input.source;
  const Real value = number_at<Real>(term.row + column * format.bytes, format.dtype);
  atomicAdd(table.at<Real>(key) + column, static_cast<Real>(alpha * term.weight) * value);
}

}  // namespace

bool has_shortcut(const Cuda&, const ScatterAdd& job) {
  const int64_t dim = job.result.dim;
  return job.may_use_atomics && dim > 0 &&
         (dim <= most_atomic_dim || job.input.count * dim <= most_atomic_elements);
}

void take_shortcut(const Cuda& gpu, const ScatterAdd& job, Arena& arena) {
  if (arena.sizing()) return;
  const Reduction& to = job.result;
  gpu::launch(gpu, to.table.bytes == 8 ? add_atomically<double> : add_atomically<float>,
              gpu::grid_for(job.input.count * to.dim), job.lister(gpu), to.table.spaced(), to.dim,
              to.alpha);
}

}  // namespace rows
}  // namespace hotloop

// A thread for each variable. These run once a solve, and are bound by memory or by their launch.
#include "core/cuda/fault.hpp"
#include "core/cuda/launch.cuh"
#include "lbfgs/elementwise.hpp"

namespace hotloop::lbfgs {
namespace {

template <class T, class Job>
__global__ void for_each_variable(const __grid_constant__ Job job, int64_t n) {
  const int64_t item = gpu::thread_number();
  if (item < job.extent.count * n) job(T{}, item / n, item % n);
}

struct RecordInputErrors {
  Extent extent;
  detail::Inputs inputs;
  gpu::FaultReporter reporter;

  template <class T>
  __device__ void operator()(T, int64_t problem, int64_t i) const {
    const detail::InputError input_error = inputs.input_error<T>(problem, i);
    if (input_error != detail::InputError::none)
      reporter.report(problem, static_cast<int64_t>(input_error), 0);
  }
};

}  // namespace

template <ElementJob Job>
void run(const Cuda& gpu, const Job& job, Arena& arena) {
  if (arena.sizing()) return;
  const int64_t n = max_of<int64_t>(job.extent.n, 1);
  with_dtype<float, double>(job.extent.dtype, [&]<class T>(T) {
    gpu::launch(gpu, for_each_variable<T, Job>, gpu::grid_for(job.extent.count * n), job, n);
  });
}

template void run(const Cuda&, const Reset&, Arena&);
template void run(const Cuda&, const Check&, Arena&);
template void run(const Cuda&, const Start&, Arena&);
template void run(const Cuda&, const Report&, Arena&);

void record_input_errors(const Cuda& gpu, const Extent& extent, const detail::Inputs& inputs,
                         const FaultSite& site) {
  Arena arena(nullptr);
  run(gpu, RecordInputErrors{extent, inputs, gpu::fault_reporter(gpu, site)}, arena);
}

}  // namespace hotloop::lbfgs

// Launches warps which take problems from a counter until none is left. See
// hotloop/detail/lbfgs/whole.hpp for the kernel.
#include <numeric>

#include "core/cuda/runtime.hpp"
#include "lbfgs/elementwise.hpp"
#include "lbfgs/request.hpp"
#include "lbfgs/whole/whole.hpp"

namespace hotloop::lbfgs {
namespace {

// The warps to launch for each multiprocessor. From 8 on it is a multiple of four, which loads the
// four schedulers evenly, since the busiest decides when the last problem ends. There are fewer
// when the pairs are off chip, because each warp then needs a workspace.
int warps_for(const Cuda& gpu, bool on_chip, int64_t shared_bytes) {
  constexpr int64_t reserved = 1024;
  const auto fitting = static_cast<int>((gpu.shared_bytes + reserved) / (shared_bytes + reserved));
  return min_of(fitting < 8 ? fitting : fitting / 4 * 4, on_chip ? 32 : 8);
}

// How many of a full multiprocessor's `warps` keep in step, as one block. The code for bounds is
// repeated for each of a lane's variables, and past a few it overflows the instruction cache. Other
// solves would only lose by waiting for each other.
int warps_in_step(const WholeSolves& job, detail::LaneLayout layout, int warps) {
  constexpr int most = detail::most_whole_threads / detail::warp_lanes;
  if (!job.whole.settings.features.bounded || layout.lanes > 1 || layout.count <= 4) return 1;
  return warps <= most ? warps : std::gcd(warps, most);
}

constexpr FaultSite input_error_site{
    .operation = "lbfgs.minimize",
    .argument = nullptr,
    .limit = nullptr,
    .raise = [](const FaultSite& site, int64_t problem, int64_t input_error) {
      throw_input_error(site.operation, problem, static_cast<detail::InputError>(input_error));
    }};

}  // namespace

void run(const Cuda& gpu, const WholeSolves& job, Arena& arena) {
  detail::Whole whole = job.whole;
  const detail::LaneLayout layout(job.objective.n);
  const int value_bytes = size_of(job.objective.dtype);
  const int64_t pair_values = detail::warp_values(layout.count, whole.settings.history);
  const bool on_chip = layout.fits_on_chip(whole.settings.history, value_bytes);
  const int64_t shared_bytes =
      (layout.exchange_values() + (on_chip ? pair_values : 0)) * value_bytes;
  const int resident = warps_for(gpu, on_chip, shared_bytes),
            filling = gpu.multiprocessors * resident;
  const int64_t warps =
      min_of<int64_t>(ceil_div(whole.inputs.count * layout.lanes, detail::warp_lanes), filling);
  const int block_warps = warps == filling ? warps_in_step(job, layout, resident) : 1;
  whole.taken = arena.take<unsigned long long>(1);
  whole.pairs = arena.take<char>(on_chip ? 0 : warps * pair_values * value_bytes);
  if (arena.sizing() || warps == 0) return;

  if (may_be_invalid(whole.settings.features)) {
    record_input_errors(gpu, {job.objective.dtype, whole.inputs.count, whole.inputs.n},
                        whole.inputs, input_error_site);
  }
  gpu::clear(gpu, whole.taken, sizeof *whole.taken);
  void* arguments[] = {&whole, const_cast<void*>(job.objective.functor)};
  const void* const kernel = on_chip ? job.objective.on_chip : job.objective.off_chip;
  if (block_warps > 1) gpu::allow_shared(gpu, kernel, block_warps * shared_bytes);
  gpu::check(cudaLaunchKernel(kernel, static_cast<unsigned>(warps / block_warps),
                              block_warps * detail::warp_lanes, arguments,
                              block_warps * shared_bytes, gpu.stream),
             "launching a compiled objective");
}

}  // namespace hotloop::lbfgs

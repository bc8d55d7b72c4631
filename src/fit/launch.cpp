// Plans and launches the two passes on a GPU. See hotloop/detail/fit/on_gpu.hpp for the kernel.
#include <cmath>

#include "core/cuda/runtime.hpp"
#include "fit/fits.hpp"

namespace hotloop::fit {
namespace {

using compiled::warp_lanes;

// What a warp may stage. More lets fewer lanes share a fit, each of which repeats the solver's
// work, and less lets more warps share a multiprocessor.
constexpr int64_t staged_bytes = 8 * 1024;
// Every GPU gives a block this much shared memory without the kernel having to opt in.
constexpr int64_t block_bytes = 48 * 1024;
// Fits of up to this many points never get a crew.
constexpr int64_t least_crew_points = 2048;
// Warps for each multiprocessor: at most, when each needs a workspace, and when they must all be
// resident together, which any number of registers allows.
constexpr int64_t most_warps = 32, most_staging_warps = 16, most_crew_warps = 8;

struct Pass {
  detail::Job job;
  int64_t warps = 0;
  int64_t shared_bytes = 0;
  int64_t staging_bytes = 0;
};

// A stream is read in place if it needs no converting, and either the cache will hold it or it is
// too long for shared memory.
void assign_slots(detail::Job& job, const Fits& fits, bool is_long) {
  const detail::Element own =
      fits.model.value_bytes == 4 ? detail::Element::f32 : detail::Element::f64;
  int& slots = job.plan.slots = 0;
  const auto assign = [&](detail::Operand& stream) {
    const bool is_plain = stream.type == own && stream.stride == fits.model.value_bytes;
    stream.slot = is_plain && (is_long || stream.is_shared()) ? -1 : slots++;
  };
  assign(job.y);
  if (job.features.weighted) job.sigma.slot = slots++;
  for (int k = 0; k < fits.predictors; ++k) assign(job.x[k]);
}

Pass plan_pass(const Cuda& gpu, const Fits& fits, bool precise) {
  Pass pass{fits.job};
  detail::Plan& plan = pass.job.plan;
  const int64_t points = fits.job.points, count = fits.job.batch.count;
  const int n = fits.model.n, value_bytes = fits.model.value_bytes;
  const int64_t declared = detail::declared_bytes(n, value_bytes, precise);
  const auto bytes_to_stage = [&] {
    plan.depth = ceil_div<int64_t>(points, plan.lanes * plan.crew);
    return plan.slots * plan.depth * warp_lanes * value_bytes;
  };

  // The lanes follow from the shape of one fit, so that its bits do not depend on the batch.
  assign_slots(pass.job, fits, false);
  const int row_lanes = detail::row_lanes(n, value_bytes, precise);
  plan.crew = 1;
  plan.lanes = max_of(row_lanes, 1);
  while (row_lanes == 0 && plan.lanes < warp_lanes &&
         ceil_div<int64_t>(points, plan.lanes) * warp_lanes * value_bytes > staged_bytes)
    plan.lanes *= 2;

  // Every warp of a crew reads all the others' sums, so the best size goes as the root of the work.
  const int64_t room = 2 * staged_bytes;
  const int64_t resident =
      min_of<int64_t>(most_crew_warps, gpu.shared_bytes / (declared + room + 1024));
  if (points > least_crew_points && plan.lanes == warp_lanes && count > 0) {
    const auto best = static_cast<int64_t>(std::sqrt(points) / 4);
    plan.crew =
        static_cast<int>(max_of<int64_t>(min_of(best, gpu.multiprocessors * resident / count), 1));
  }

  const auto fits_on_chip = [&] {
    return bytes_to_stage() <= min_of(room, block_bytes - declared);
  };
  if (!fits_on_chip() && plan.lanes >= 8) assign_slots(pass.job, fits, true);
  const bool on_chip = fits_on_chip();
  pass.warps = plan.crew > 1
                   ? count * plan.crew
                   : min_of(ceil_div<int64_t>(count * plan.lanes, warp_lanes),
                            gpu.multiprocessors * (on_chip ? most_warps : most_staging_warps));
  (on_chip ? pass.shared_bytes : pass.staging_bytes) =
      bytes_to_stage() * (on_chip ? 1 : pass.warps);
  return pass;
}

}  // namespace

void run(const Cuda& gpu, const Fits& fits, Arena& arena) {
  Pass passes[] = {plan_pass(gpu, fits, false), plan_pass(gpu, fits, true)};
  const auto crewed = [](const Pass& pass) { return pass.job.plan.crew > 1 ? pass.warps : 0; };
  const int64_t crew_warps = max_of(crewed(passes[0]), crewed(passes[1]));
  const int64_t crews = crew_warps > 0 ? fits.job.batch.count : 0;
  const int64_t cleared = sizeof(detail::Counters) + 2 * crews * sizeof(unsigned);
  auto* const counters = reinterpret_cast<detail::Counters*>(arena.take<char>(cleared));
  auto* const handed_over = arena.take<long long>(fits.job.batch.count);
  char* const partials = arena.take<char>(2 * crew_warps * fits.equations_bytes(true));
  char* const staging = arena.take<char>(max_of(passes[0].staging_bytes, passes[1].staging_bytes));
  if (arena.sizing() || fits.job.batch.count == 0) return;

  gpu::clear(gpu, counters, cleared);
  for (const int precise : {0, 1}) {
    Pass& pass = passes[precise];
    detail::Plan& plan = pass.job.plan;
    pass.job.counters = counters;
    pass.job.handed_over = handed_over;
    plan.arrivals = reinterpret_cast<unsigned*>(counters + 1) + precise * crews;
    plan.partials = partials;
    plan.staging = pass.staging_bytes > 0 ? staging : nullptr;

    cudaLaunchAttribute together{
        .id = cudaLaunchAttributeCooperative, .pad = {}, .val = {.cooperative = 1}};
    const cudaLaunchConfig_t config{static_cast<unsigned>(pass.warps),
                                    warp_lanes,
                                    static_cast<std::size_t>(pass.shared_bytes),
                                    gpu.stream,
                                    &together,
                                    plan.crew > 1 ? 1U : 0U};
    void* arguments[] = {&pass.job, const_cast<void*>(fits.model.model)};
    gpu::check(cudaLaunchKernelExC(&config, fits.model.gpu[precise], arguments),
               "launching a compiled model");
  }
}

}  // namespace hotloop::fit

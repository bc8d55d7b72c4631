#include "sparse/plan.hpp"

#include <cstring>
#include <utility>

#include "sparse/frontal/planning.hpp"
#include "sparse/lockstep/planning.hpp"
#include "sparse/placed.hpp"

namespace hotloop::sparse {
namespace {

// A plan is dozens of arrays. Up to this size, it is quicker to gather them for one copy.
constexpr std::size_t most_staged_bytes = std::size_t{1} << 19;

// What a GPU needs beyond the analysis. It is dropped once it has been uploaded.
struct Schedules {
  explicit Schedules(const Analysis& host)
      : rows(sliced(host.matrix.rows)), columns(sliced(host.matrix.columns)) {
    if (host.stats.engine == Engine::lockstep) {
      lockstep = schedule(host.matrix, host.structure);
    } else {
      tiles = schedule(host.matrix, host.tiles);
    }
  }

  HostSlices rows;
  HostSlices columns;
  HostSchedule lockstep;
  HostTileSchedule tiles;
};

// A schedule grows with the factors, so none is made for those that no type could fit on the
// device.
void refuse_huge(const Call& call, const Stats& stats, Device device) {
  if (stats.bytes_per_system < most_workspace_bytes) return;
  for (const GpuInfo& gpu : info().gpus) {
    if (gpu.index == device.index &&
        std::cmp_greater(stats.bytes_per_system / 2, gpu.memory_bytes)) {
      call.fail<MemoryError>("one system's factors need ", stats.bytes_per_system,
                             " bytes in float64, and ", device, " has ", gpu.memory_bytes);
    }
  }
}

Candidate first_analysis(const Problem& problem, const Method& method) {
  if (!method.once_on) return analyze_for_cpu(problem, method.engine);
  return {{},
          analyze_for_one_solve(problem, method.once_on->is_cuda() ? Target::gpu : Target::cpu)};
}

}  // namespace

Plan::State::State(Problem given, const Method& method)
    : problem(std::move(given)), method(method), first(first_analysis(problem, method)) {}

const Analysis& Plan::State::analysis_for(Device device) {
  if (method.once_on && *method.once_on != device)
    Call("sparse.Plan").fail("this plan is only for ", *method.once_on, ", got ", device);
  if (method.once_on || !device.is_cuda()) return *first.analysis;
  const std::scoped_lock lock(mutex_);
  if (for_gpu_ == nullptr)
    for_gpu_ =
        Call("sparse.Plan").on_heap([&] { return analyze_for_gpu(problem, first, method.engine); });
  return *for_gpu_;
}

const Uploaded& Plan::State::on_device(Device device, Stream stream) {
  if (!device.is_cuda()) return analysis_for(device).on_host;

  const std::scoped_lock lock(mutex_);
  if (const auto found = uploads_.find(device.index); found != uploads_.end())
    return found->second.plan;
  const gpu::Scope scope(device.index);
  const Cuda gpu = scope.backend(stream);
  if (gpu::capture_of(device.index, stream) != 0) {
    throw DeviceError(text("sparse.Plan: a CUDA graph cannot capture the upload to ", device,
                           "; call plan.to(device) first"));
  }
  const Analysis& host = analysis_for(device);
  const Call call("sparse.Plan");
  refuse_huge(call, host.stats, device);
  const Schedules scheduled = call.on_heap([&] { return Schedules(host); });
  const auto upload = [&](Arena& arena, auto copy) {
    const auto place = [&]<class T>(const std::vector<T>& array) {
      T* memory = arena.take<T>(std::ssize(array));
      if (!arena.sizing() && !array.empty()) copy(memory, array.data(), array.size() * sizeof(T));
      return memory;
    };
    return Uploaded{.engine = host.stats.engine,
                    .fill = host.stats.fill,
                    .matrix = placed(host.matrix, place),
                    .structure = placed(host.structure, place),
                    .schedule = placed(scheduled.lockstep, place),
                    .tiles = placed(host.tiles, place),
                    .tile_schedule = placed(scheduled.tiles, place),
                    .row_slices = placed(scheduled.rows, place),
                    .column_slices = placed(scheduled.columns, place)};
  };
  Arena sizer;
  upload(sizer, [](void*, const void*, std::size_t) {});
  // A plan for one solve ends on the stream that it began on, which spares it the driver's waits.
  Buffer memory(device, sizer.bytes(), method.once_on ? std::optional(stream) : std::nullopt);
  std::vector<char> staged(sizer.bytes() <= most_staged_bytes ? sizer.bytes() : 0);
  Arena arena(memory.data());
  const Uploaded plan = upload(arena, [&](void* to, const void* from, std::size_t bytes) {
    if (staged.empty()) return gpu::copy(gpu, to, from, bytes);
    std::memcpy(&staged[static_cast<char*>(to) - static_cast<char*>(memory.data())], from, bytes);
  });
  if (!staged.empty()) gpu::copy(gpu, memory.data(), staged.data(), staged.size());
  gpu::wait(gpu);  // Other streams may use it from now on.
  return uploads_.emplace(device.index, Upload{std::move(memory), plan}).first->second.plan;
}

const Stats& Plan::stats() const { return state_->first.analysis->stats; }

const Stats& Plan::stats(Device device) const { return state_->analysis_for(device).stats; }

const Plan& Plan::to(Device device) const {
  state_->on_device(device, nullptr);
  return *this;
}

Plan Internals::make(const View& indptr, const View& indices, const View& values,
                     const AnalyzeOptions& options, const Method& method) {
  return Call("sparse.analyze").on_heap([&] {
    return Plan(
        std::make_shared<Plan::State>(read_problem(indptr, indices, values, options), method));
  });
}

Plan analyze(const View& indptr, const View& indices, const View& values,
             const AnalyzeOptions& options) {
  return Internals::make(indptr, indices, values, options, {});
}

}  // namespace hotloop::sparse

#include "sparse/plan.hpp"

namespace hotloop::sparse {
namespace {

Stats measure(const HostSchedule& schedule) {
  int64_t operations = 0;
  for (int32_t pivot = 0; pivot < schedule.n; ++pivot) {
    const int64_t below = schedule.column_start[pivot + 1] - schedule.column_start[pivot];
    operations += below * below;
  }
  return {.n = schedule.n,
          .nnz = std::ssize(schedule.entries),
          .fill = 2 * int64_t{schedule.pairs} + schedule.n,
          .operations = operations,
          .levels = schedule.levels,
          .bytes_per_system = schedule.slots() * int64_t{sizeof(double)}};
}

// The schedule with each array wherever `place(vector)` puts it.
template <class Place>
Schedule placed(const HostSchedule& host, Place place) {
  return {.n = host.n,
          .pairs = host.pairs,
          .levels = host.levels,
          .listed_pairs = host.listed_pairs,
          .row_of = place(host.row_of),
          .column_of = place(host.column_of),
          .level_start = place(host.level_start),
          .entry_start = place(host.entry_start),
          .entries = place(host.entries),
          .column_start = place(host.column_start),
          .positions = place(host.positions),
          .row_start = place(host.row_start),
          .links = place(host.links),
          .term_start = place(host.term_start),
          .terms = place(host.terms)};
}

}  // namespace

Plan::State::State(HostSchedule schedule) : host(std::move(schedule)), stats(measure(host)) {}

Schedule Plan::State::on_device(Device device, Stream stream) {
  if (!device.is_cuda()) return placed(host, [](const auto& array) { return array.data(); });

  const std::scoped_lock lock(mutex_);
  if (const auto found = uploads_.find(device.index); found != uploads_.end()) {
    return found->second.schedule;
  }
  const gpu::Scope scope(device.index);
  const Cuda gpu = scope.backend(stream);
  if (gpu::is_capturing(gpu)) {
    throw DeviceError(text("sparse.Plan: a CUDA graph cannot capture the upload to ", device,
                           "; call plan.to(device) first"));
  }
  Arena arena;
  const auto upload = [&]<class T>(const std::vector<T>& array) {
    T* place = arena.take<T>(std::ssize(array));
    if (!arena.sizing()) gpu::copy(gpu, place, array.data(), array.size() * sizeof(T));
    return place;
  };
  placed(host, upload);
  Buffer memory(device, arena.bytes());
  arena = Arena(memory.data());
  const Schedule schedule = placed(host, upload);
  gpu::wait(gpu);  // Other streams may use it from now on.
  uploads_.emplace(device.index, Upload{std::move(memory), schedule});
  return schedule;
}

const Stats& Plan::stats() const { return state_->stats; }

const Plan& Plan::to(Device device) const {
  state_->on_device(device, nullptr);
  return *this;
}

}  // namespace hotloop::sparse

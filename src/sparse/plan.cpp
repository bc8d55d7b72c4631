#include "sparse/plan.hpp"

#include "sparse/elimination.hpp"

namespace hotloop::sparse {
namespace {

Stats measure(const HostStructure& structure) {
  int64_t operations = 0;
  std::vector<int32_t> parents(structure.n, none);
  for (int32_t pivot = 0; pivot < structure.n; ++pivot) {
    const int64_t below = structure.column_start[pivot + 1] - structure.column_start[pivot];
    operations += below * below;
    if (below > 0) parents[pivot] = structure.row_of_pair[structure.column_start[pivot]];
  }
  return {.n = structure.n,
          .nnz = structure.nnz,
          .fill = 2 * int64_t{structure.pairs} + structure.n,
          .operations = operations,
          .levels = height_of(parents),
          .bytes_per_system = structure.cells() * int64_t{sizeof(Cell<double>)}};
}

// These give the same thing with each array wherever `place(vector)` puts it.
template <class Place>
Structure placed(const HostStructure& host, Place place) {
  const auto lines = [&](const BasicLines<Owned>& each) {
    return Lines{place(each.pivot_of), place(each.line_of), place(each.start), place(each.entries)};
  };
  return {.n = host.n,
          .nnz = host.nnz,
          .pairs = host.pairs,
          .has_repeats = host.has_repeats,
          .rows = lines(host.rows),
          .columns = lines(host.columns),
          .origins = place(host.origins),
          .next_repeat = place(host.next_repeat),
          .column_start = place(host.column_start),
          .row_of_pair = place(host.row_of_pair),
          .row_start = place(host.row_start),
          .links = place(host.links)};
}

template <class Index, class Place>
BasicPrograms<Pointer, Index> placed(const HostPrograms<Index>& host, Place place) {
  const auto program = [&](const BasicProgram<Owned, Index>& each) {
    return Program<Index>{each.steps, each.size, place(each.bundles)};
  };
  return {program(host.factor), program(host.forward), program(host.backward)};
}

}  // namespace

Plan::State::State(HostStructure structure) : host(std::move(structure)), stats(measure(host)) {}

Uploaded Plan::State::on_device(Device device, Stream stream) {
  if (!device.is_cuda())
    return {placed(host, [](const auto& array) { return array.data(); }), {}, {}};

  const std::scoped_lock lock(mutex_);
  if (const auto found = uploads_.find(device.index); found != uploads_.end())
    return found->second.plan;
  const gpu::Scope scope(device.index);
  const Cuda gpu = scope.backend(stream);
  if (gpu::is_capturing(gpu)) {
    throw DeviceError(text("sparse.Plan: a CUDA graph cannot capture the upload to ", device,
                           "; call plan.to(device) first"));
  }
  const HostPrograms<int32_t> wide = schedule(host);
  const auto narrow = is_narrow(host.cells()) ? narrowed(wide) : HostPrograms<std::uint16_t>{};
  const auto upload = [&](Arena& arena) {
    const auto place = [&]<class T>(const std::vector<T>& array) {
      T* memory = arena.take<T>(std::ssize(array));
      if (!arena.sizing()) gpu::copy(gpu, memory, array.data(), array.size() * sizeof(T));
      return memory;
    };
    return Uploaded{placed(host, place), placed(wide, place), placed(narrow, place)};
  };
  Arena sizer;
  upload(sizer);
  Buffer memory(device, sizer.bytes());
  Arena arena(memory.data());
  const Uploaded plan = upload(arena);
  gpu::wait(gpu);  // Other streams may use it from now on.
  uploads_.emplace(device.index, Upload{std::move(memory), plan});
  return plan;
}

const Stats& Plan::stats() const { return state_->stats; }

const Plan& Plan::to(Device device) const {
  state_->on_device(device, nullptr);
  return *this;
}

}  // namespace hotloop::sparse

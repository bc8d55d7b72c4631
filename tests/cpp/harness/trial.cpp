#include "harness/trial.hpp"

#include <cstring>

#include "core/overlap.hpp"
#include "core/text.hpp"
#include "harness/allocations.hpp"
#include "harness/stream.hpp"

namespace hotloop::test {
namespace {

constexpr int64_t guard_bytes = 256;

Dims strides_for(const Dims& shape, int element, Placement placement, Strides allowed) {
  const bool awkward = placement == Placement::awkward;
  const int64_t gap = placement == Placement::dense ? 0 : awkward ? 3 : 16 / element;
  Dims strides = shape;
  int64_t stride = awkward && allowed == Strides::any ? 2 : 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride = stride * shape[axis] + gap;
  }
  if (awkward && shape.size() > (allowed == Strides::any ? 0 : 1)) strides[0] = -strides[0];
  return strides;
}

// Calls visit(offset in the dense array, offset from the view's start, length), all in bytes.
template <class Visit>
void for_each_run(const View& view, Visit visit) {
  const int element = size_of(view.dtype);
  const int64_t size = view.size();
  if (size > 0 && is_dense(view)) return visit(0, 0, size * element);
  for (int64_t i = 0; i < size; ++i) {
    int64_t offset = 0;
    int64_t rest = i;
    for (int axis = view.rank() - 1; axis >= 0; rest /= view.shape[axis--]) {
      offset += rest % view.shape[axis] * view.strides[axis];
    }
    visit(i * element, offset * element, element);
  }
}

MutableView bytes_of(std::vector<std::byte>& image) {
  return {reinterpret_cast<std::uint8_t*>(image.data()), {std::ssize(image)}};
}

}  // namespace

Trial::Trial(const Conditions& conditions) : conditions_(conditions) {
  set_threads(conditions.threads);
}

Trial::~Trial() { set_threads(0); }

Stream Trial::stream() const { return test_stream(device()); }

std::vector<std::byte> Trial::Region::download(Stream stream) const {
  std::vector<std::byte> image(before.size());
  copy(memory.view(DType::uint8, {std::ssize(image)}), bytes_of(image), stream);
  return image;
}

Trial::Region Trial::place(DType dtype, const Dims& shape, const Array* values, Strides allowed,
                           bool written) const {
  const int element = size_of(dtype);
  const Dims strides = strides_for(shape, element, conditions_.placement, allowed);
  const int64_t guard = conditions_.mode == Mode::own_workspace ? 0 : guard_bytes;
  // Each argument is misaligned differently.
  int64_t start =
      guard +
      (conditions_.placement == Placement::awkward ? (std::ssize(regions_) + 1) * element : 0);
  int64_t after = element + guard;
  for (int axis = 0; axis < shape.size(); ++axis) {
    (strides[axis] < 0 ? start : after) +=
        std::abs(strides[axis]) * max_of<int64_t>(shape[axis] - 1, 0) * element;
  }

  Buffer memory(device(), start + after);
  const MutableView view(static_cast<std::byte*>(memory.data()) + start, dtype, shape, strides,
                         device());
  std::vector image(start + after, std::byte{conditions_.fill});
  if (values != nullptr) {
    for_each_run(view, [&](int64_t dense, int64_t offset, int64_t length) {
      std::memcpy(&image[start + offset], &values->bytes[dense], length);
    });
  }
  copy(bytes_of(image), memory.view(DType::uint8, {start + after}), stream());
  return {std::move(memory), std::move(image), view, written};
}

MutableView Trial::add(Region region) {
  MutableView view = region.view;
  if (regions_.size() == conditions_.mistaken_argument) {
    made_mistake_ = true;
    switch (conditions_.mistake) {
      case Mistake::device:
        view.device = device().is_cuda() ? Device::cpu() : Device::cuda();
        break;
      case Mistake::dtype:
        view.dtype = view.dtype == DType::float8_e8m0fnu ? DType::uint8 : DType::float8_e8m0fnu;
        break;
      case Mistake::shape:
        for (int axis = 0; axis < 2; ++axis) {  // One more might make the first axis a batch.
          view.shape.push_back(1);
          view.strides.push_back(1);
        }
        break;
      case Mistake::overlap:
        made_mistake_ = !regions_.empty() && (region.written || regions_[0].written);
        if (made_mistake_) view.data = static_cast<std::byte*>(regions_[0].view.data) + 8;
        break;
      default: made_mistake_ = false;
    }
  }
  regions_.push_back(std::move(region));
  return view;
}

View Trial::input(const Array& values, Strides strides) {
  return add(place(values.dtype, values.shape, &values, strides, false));
}

MutableView Trial::in_place(const Array& values, Strides strides) {
  return add(place(values.dtype, values.shape, &values, strides, true));
}

MutableView Trial::output(DType dtype, const Dims& shape, Strides strides) {
  return add(place(dtype, shape, nullptr, strides, true));
}

void Trial::invoke(std::size_t workspace_bytes, const Call& call) {
  Context context{.stream = stream()};
  if (conditions_.mode == Mode::starved) {
    fail_each_allocation(device(), [&] { call(context); });
    return;
  }
  if (conditions_.mode != Mode::own_workspace) {
    const Dims shape{static_cast<int64_t>(workspace_bytes)};
    workspaces_.push_back(place(DType::uint8, shape, nullptr, Strides::contiguous_rows, true));
    context.workspace = {workspaces_.back().view.data, workspace_bytes, device()};
    if (conditions_.mistake == Mistake::short_workspace && workspace_bytes > 0) {
      made_mistake_ = true;
      --context.workspace.bytes;
    }
  }
  if (conditions_.mode != Mode::captured) return call(context);
  const auto nothing_has_run = [&] { require_untouched(); };
  if (capture_and_launch(stream(), [&] { call(context); }, nothing_has_run)) {
    throw BrokenPromise("the captured call allocates");
  }
}

void Trial::run(std::size_t workspace_bytes, const Call& call) {
  invoke(workspace_bytes, [&](const Context& context) {
    const int64_t before = allocations();
    call(context);
    // CUDA's runtime allocates as it pleases; on a GPU, the captured graph is the witness.
    if (!device().is_cuda() && conditions_.mode == Mode::given_workspace &&
        allocations() != before) {
      throw BrokenPromise("the call allocates");
    }
  });
}

void Trial::run_waiting(std::size_t workspace_bytes, const Call& call) {
  waits_ = true;
  invoke(workspace_bytes, call);
}

Outputs Trial::outputs() const {
  Outputs outputs;
  for (const auto* regions : {&regions_, &workspaces_}) {
    for (const Region& region : *regions) {
      std::vector<std::byte> image = region.download(stream());
      if (region.written) {
        Array values(region.view.dtype, region.view.shape);
        const int64_t start = static_cast<std::byte*>(region.view.data) -
                              static_cast<std::byte*>(region.memory.data());
        for_each_run(region.view, [&](int64_t dense, int64_t offset, int64_t length) {
          std::memcpy(&values.bytes[dense], &image[start + offset], length);
          std::memcpy(&image[start + offset], &region.before[start + offset], length);
        });
        if (regions == &regions_) outputs.push_back(std::move(values));
      }
      if (image != region.before) {
        throw BrokenPromise(text(region.written ? "memory around an output" : "an input",
                                 " of shape ", region.view.shape, " was written"));
      }
    }
  }
  return outputs;
}

void Trial::require_untouched() const {
  for (const Region& region : regions_) {
    if (region.download(stream()) != region.before) {
      throw BrokenPromise(text("the array of shape ", region.view.shape, " was written too soon"));
    }
  }
}

}  // namespace hotloop::test

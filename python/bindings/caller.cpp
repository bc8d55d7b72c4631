#include "bindings.hpp"
#include "core/gpu.hpp"

namespace hotloop::python {

Caller::Caller(nb::handle call)
    : call_(call),
      gpu_(nb::cast<int>(call.attr("gpu"))),
      waits_(gpu_ >= 0 && nb::cast<bool>(call.attr("framework").attr("immutable"))),
      context_{.allocate = [this](std::size_t bytes) { return allocate(bytes); }} {
  if (gpu_ < 0) return;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): frameworks hand out streams as integers.
  context_.stream = reinterpret_cast<Stream>(nb::cast<std::uintptr_t>(call.attr("stream")));
}

void* Caller::allocate(std::size_t bytes) {
  if (gpu_ < 0 && bytes <= small_.size()) return small_.data();
  const nb::gil_scoped_acquire acquire;
  return nb::cast<const Array&>(call_.attr("scratch")(bytes)).view.data;
}

void Caller::finish() const {
  if (waits_) wait_for_default_stream(gpu_);
}

void wait_for_default_stream(int device) {
  const gpu::Scope scope(device);
  gpu::wait(scope.backend(nullptr));
}

}  // namespace hotloop::python

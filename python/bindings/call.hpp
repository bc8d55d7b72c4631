// The arrays of one call from Python. The first decides the framework, the device and the stream of
// the outputs and the workspace. hotloop._call.Call adds the checks of the other arguments.
#pragma once

#include <array>
#include <type_traits>

#include "array.hpp"

namespace hotloop::python {

struct Framework;

void wait_for_default_stream(int device);

class Call {
 public:
  /// With no array, a call only names its operation.
  explicit Call(nb::str operation) : operation_(std::move(operation)) {}
  Call(nb::str operation, nb::handle name, nb::handle array, bool written);

  /// Runs `work(context)` without the GIL.
  template <class Work>
  auto run(Work work) {
    // A small workspace on the CPU, since asking a framework would take longer than the work.
    std::array<std::byte, 16384> small;
    const Context context{.stream = stream_, .allocate = [this, &small](std::size_t bytes) {
                            return gpu_ < 0 && bytes <= small.size() ? small.data()
                                                                     : scratch(bytes);
                          }};
    const nb::gil_scoped_release release;
    if constexpr (std::is_void_v<decltype(work(context))>) {
      work(context);
      if (waits_) wait_for_default_stream(gpu_);
    } else {
      auto result = work(context);
      if (waits_) wait_for_default_stream(gpu_);
      return result;
    }
  }

  static void bind(nb::module_& module);

 private:
  const Framework& framework() const;
  nb::object view(nb::handle name, nb::handle array, bool written, const Framework*& its) const;
  nb::object read(nb::handle name, nb::handle array, bool written) const;
  nb::tuple empty(const nb::tuple& shape, nb::handle dtype) const;
  void* scratch(std::size_t bytes);

  nb::str operation_;
  const Framework* framework_ = nullptr;
  nb::object first_;
  nb::object scratch_;  // Lives as long as the call.
  int gpu_ = -1;
  Stream stream_ = nullptr;
  bool waits_ = false;
};

}  // namespace hotloop::python

// The arrays of one call from Python. The first decides the framework, the device and the stream of
// the outputs and the workspace. hotloop._arrays.Call adds the checks of the other arguments.
#pragma once

#include <array>
#include <functional>
#include <type_traits>

#include "array.hpp"
#include "host_scratch.hpp"
#include "program.hpp"

namespace hotloop::python {

struct Framework;

void wait_for_default_stream(int device);

inline Stream stream_at(std::uintptr_t address) {
  return reinterpret_cast<Stream>(address);  // NOLINT(performance-no-int-to-ptr)
}

// These name in the stub what the objects are.
using Viewed = nb::typed<nb::object, Array>;
using Output = nb::typed<nb::tuple, nb::any, Array>;  ///< A framework's array, and its view.

class Call {
 public:
  /// With no array, a call only names its operation.
  explicit Call(nb::str operation) : operation_(std::move(operation)) {}
  Call(nb::str operation, nb::handle name, nb::handle array, bool written);

  /// Runs `work(context)` without the GIL.
  template <class Work>
  auto run(Work work) {
    if (program_ != nullptr) refuse_placeholders();
    // A small workspace on the CPU, since asking a framework would take longer than the work.
    std::array<std::byte, 16384> small;
    const Context context{.stream = stream_, .allocate = [this, &small](std::size_t bytes) {
                            return gpu_ < 0 && bytes <= small.size() ? small.data()
                                                                     : scratch(bytes);
                          }};
    const WithoutGil unlocked;
    if constexpr (std::is_void_v<decltype(work(context))>) {
      work(context);
      if (waits_) wait_for_default_stream(gpu_);
    } else {
      auto result = work(context);
      if (waits_) wait_for_default_stream(gpu_);
      return result;
    }
  }

  /// Runs `operation(arguments..., context)` in the same way.
  template <class Operation, class... Arguments>
  auto perform(Operation operation, Arguments&&... arguments) {
    return run(
        [&](const Context& context) { return std::invoke(operation, arguments..., context); });
  }

  /// `perform`; or if the arrays are placeholders, makes it a step of their program.
  template <class Operation, class... Arguments>
  void submit(const Operation& operation, const Arguments&... arguments) {
    program_ != nullptr ? program_->record(operation, arguments...)
                        : perform(operation, arguments...);
  }

  /// The same for a copy between any two devices.
  void copy(const Array& from, const Array& to);

  /// Calls a method that hotloop._arrays.Call adds.
  template <class... Arguments>
  nb::object ask(const char* method, const Arguments&... arguments) const {
    return invoke(nb::find(this).attr(method), nb::cast(arguments)...);
  }

  /// The view of an array, converted to a type, or for "index" to int32 or int64.
  Viewed read_as(nb::handle name, nb::handle array, std::string_view kind);

  /// The view of an Array, which then lives as long as the call.
  View hold(nb::object array) {
    return nb::cast<const Array&>(held_.emplace_back(std::move(array))).view;
  }

  /// The quick way to an upstream gradient. Null for all but such a tensor, on the call's device.
  Maybe usual_scalar(nb::handle value) const;

  /// For after `run`. No framework knows that a GPU's work is using this host memory, so the caller
  /// could free it too soon.
  void keep_if_pinned(const Array& array) const;

  static void bind(nb::module_& module);

 private:
  [[noreturn]] void refuse_placeholders() const;
  const Framework& framework() const;
  nb::object view(nb::handle name, nb::handle array, bool written, const Framework*& its) const;
  void warn_if_tracked(nb::handle name, nb::handle array, const Framework& its, const Array& view);
  Viewed read(nb::handle name, nb::handle array, bool written);
  Output empty(const Shape& shape, nb::handle dtype) const;
  void* scratch(std::size_t bytes);

  nb::str operation_;
  const Framework* framework_ = nullptr;
  Viewed first_;
  Program* program_ = nullptr;
  nb::object scratch_;  // Lives as long as the call.
  HostScratch host_scratch_;
  std::vector<nb::object> held_;
  int gpu_ = -1;
  Stream stream_ = nullptr;
  bool waits_ = false;
  bool warned_ = false;
};

}  // namespace hotloop::python

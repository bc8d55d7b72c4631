// What the binding files share. The typed Python package turns the caller's arrays into Array
// objects and allocates the outputs; a binding only releases the GIL and calls the library.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "hotloop/core.hpp"

namespace hotloop::python {

namespace nb = nanobind;

/// A view that keeps its memory alive. Whether it may be written is checked before it is made.
struct Array {
  MutableView view;
  nb::ndarray<nb::ro> owner;
  nb::object source = {};  ///< In place of an owner. Copying it needs the GIL.
};

using Arrays = std::vector<Array>;
using Maybe = std::optional<Array>;

inline std::optional<View> view_of(const Maybe& array) {
  return array ? std::optional<View>(array->view) : std::nullopt;
}

/// What hotloop._call.Call says: its stream, where its workspace comes from, and whether to wait.
/// Making one needs the GIL, and using it does not.
class Caller {
 public:
  explicit Caller(nb::handle call);
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;

  const Context& context() const { return context_; }

  /// Waits for the GPU, if the call's framework needs that.
  void finish() const;

 private:
  void* allocate(std::size_t bytes);

  nb::handle call_;
  int gpu_;
  bool waits_;
  Context context_;
  /// A small workspace on the CPU, since asking a framework would take longer than the work.
  std::array<std::byte, 16384> small_;
};

void wait_for_default_stream(int device);

/// Runs `work(context)` without the GIL.
template <class Work>
auto run(nb::handle call, Work work) {
  Caller caller(call);  // NOLINT(misc-const-correctness): its context writes to it.
  const Context& context = caller.context();
  const nb::gil_scoped_release release;
  if constexpr (std::is_void_v<decltype(work(context))>) {
    work(context);
    caller.finish();
  } else {
    auto result = work(context);
    caller.finish();
    return result;
  }
}

void bind_array(nb::module_& module);
void bind_rows(nb::module_& module);
void bind_loss(nb::module_& module);
void bind_sparse(nb::module_& module);
void bind_lbfgs(nb::module_& module);
void bind_match(nb::module_& module);

}  // namespace hotloop::python

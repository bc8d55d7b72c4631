// What the binding files share. The typed Python package turns the caller's arrays into Array
// objects and allocates the outputs; a binding only releases the GIL and calls the library.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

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
};

using Arrays = std::vector<Array>;
using Maybe = std::optional<Array>;

inline std::optional<View> view_of(const Maybe& array) {
  return array ? std::optional<View>(array->view) : std::nullopt;
}

/// From hotloop._call.Call: its stream, and its framework's allocator. Needs the GIL; the context
/// does not.
Context context_of(nb::handle call);

/// Does nothing for a negative device.
void wait_for_default_stream(int device);

/// Runs `work(context)` without the GIL, and waits for the GPU that the call names, if any.
template <class Work>
auto run(nb::handle call, Work work) {
  const Context context = context_of(call);
  const int awaited = nb::cast<int>(call.attr("awaited"));
  const nb::gil_scoped_release release;
  if constexpr (std::is_void_v<decltype(work(context))>) {
    work(context);
    wait_for_default_stream(awaited);
  } else {
    auto result = work(context);
    wait_for_default_stream(awaited);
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

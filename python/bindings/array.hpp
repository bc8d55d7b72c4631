// Arrays, as they cross DLPack.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <string_view>
#include <vector>

#include "gil.hpp"
#include "hotloop/core.hpp"

namespace hotloop::python {

struct Allocation;

/// A view that keeps its memory alive. Whether it may be written is checked before it is made.
struct Array {
  MutableView view;
  nb::ndarray<nb::ro> owner;
  nb::object source = {};            ///< In place of an owner. Copying it needs the GIL.
  Allocation* allocation = nullptr;  ///< If the memory is our own. The owner holds it.

  // So that it can be passed to the library as it is.
  operator View() const { return view; }
  operator const MutableView&() const { return view; }

  /// -1 on the CPU.
  int gpu() const { return view.device.is_cuda() ? view.device.index : -1; }
};

using Shape = nb::typed<nb::tuple, int, nb::ellipsis>;
using Arrays = std::vector<Array>;
using Maybe = std::optional<Array>;

inline std::optional<View> view_of(const Maybe& array) {
  return array ? std::optional<View>(array->view) : std::nullopt;
}

/// The reverse of Array::gpu.
inline Device device_of(int gpu) { return gpu < 0 ? Device::cpu() : Device::cuda(gpu); }

/// Null for what we do not support.
std::optional<DType> dtype_from(nb::dlpack::dtype given);
std::optional<Device> device_from(nb::dlpack::device given);

/// Throws TypeError for a name that we do not know.
DType dtype_named(std::string_view name);

/// Each name is made once, so that Python compares and hashes it by its address.
nb::str name_in_python(DType dtype);

Shape tuple_of(const Dims& dims);

}  // namespace hotloop::python

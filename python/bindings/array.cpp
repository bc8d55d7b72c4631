#include "array.hpp"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <memory>

#include "bindings.hpp"

namespace hotloop::python {

// Memory of our own, which is freed in the order of the legacy default stream. Another framework
// may queue work on it on any stream, and say nothing; so sharing it adds a buffer of the kind
// whose freeing waits for the device. Unlike cudaDeviceSynchronize, that spoils no capture under
// way.
struct Allocation {
  Buffer memory;
  Buffer fence = {};  // Destroyed first.

  void share() {
    if (memory.device().is_cuda() && fence.data() == nullptr) fence = Buffer(memory.device(), 1);
  }

  static void destroy(void* erased) noexcept {
    auto* const allocation = static_cast<Allocation*>(erased);
    std::optional<WithoutGil> unlocked;
    if (allocation->fence.data() != nullptr) unlocked.emplace();
    delete allocation;
  }
};

namespace {

using Code = nb::dlpack::dtype_code;
constexpr int dtype_count = static_cast<int>(DType::complex128) + 1;

nb::dlpack::dtype to_dlpack(DType dtype) {
  if (dtype >= DType::float8_e4m3fn && dtype <= DType::float8_e8m0fnu) {
    constexpr int first_code = 10;  // DLPack numbers these five in the same order.
    const int place = static_cast<int>(dtype) - static_cast<int>(DType::float8_e4m3fn);
    return {static_cast<std::uint8_t>(first_code + place), 8, 1};
  }
  const Code code = dtype == DType::boolean    ? Code::Bool
                    : dtype <= DType::int64    ? Code::Int
                    : dtype <= DType::uint64   ? Code::UInt
                    : dtype == DType::bfloat16 ? Code::Bfloat
                    : dtype <= DType::float64  ? Code::Float
                                               : Code::Complex;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

[[noreturn]] void refuse_dtype() { throw TypeError("its element type is not supported"); }

// The types that ml_dtypes adds to NumPy cannot cross DLPack, so they come as integers with a name.
Array import_array(nb::handle source, std::string_view true_dtype) {
  nb::ndarray<nb::ro> array;
  if (!nb::try_cast(source, array, false)) {
    throw TypeError(
        "its element type, byte order or strides cannot be shared through DLPack; convert it with "
        "astype, as a big-endian array from a FITS file needs");
  }
  Dims shape;
  Dims strides;
  for (std::size_t axis = 0; axis < array.ndim(); ++axis) {
    shape.push_back(static_cast<std::int64_t>(array.shape(axis)));
    strides.push_back(array.stride(axis));
  }
  const std::optional<DType> dtype =
      true_dtype.empty() ? dtype_from(array.dtype()) : dtype_named(true_dtype);
  const std::optional<Device> device = device_from({array.device_type(), array.device_id()});
  if (!dtype) refuse_dtype();
  if (!device) throw TypeError("it is on neither the CPU nor a CUDA device");
  return {{const_cast<void*>(array.data()), *dtype, shape, strides, *device}, array};
}

// Dense memory on the CPU if `device` is negative, or else in the legacy default stream's order.
Array allocate(int device, const std::vector<std::size_t>& extents, std::string_view dtype_name) {
  const DType dtype = dtype_named(dtype_name);
  Dims shape;
  for (const std::size_t extent : extents) shape.push_back(static_cast<std::int64_t>(extent));
  // Never empty, so that a device that cannot be used is always noticed.
  const std::int64_t bytes =
      Dims{std::max<std::int64_t>(shape.product(), 1), size_of(dtype)}.product();
  auto allocation = std::make_unique<Allocation>(
      Allocation{Buffer(device < 0 ? Device::cpu() : Device::cuda(device), bytes, Stream{})});
  const MutableView view = allocation->memory.view(dtype, shape);
  const nb::capsule owner(allocation.get(), Allocation::destroy);
  Array array{view, {}, {}, allocation.release()};
  array.owner = {view.data,
                 extents.size(),
                 extents.data(),
                 owner,
                 nullptr,
                 to_dlpack(dtype),
                 device < 0 ? nb::device::cpu::value : nb::device::cuda::value,
                 std::max(device, 0)};
  return array;
}

// The same elements as a batch of one.
Array batched(const Array& array) {
  Array result = array;
  result.view.shape = {1};
  result.view.strides = {0};
  for (int axis = 0; axis < array.view.rank(); ++axis) {
    result.view.shape.push_back(array.view.shape[axis]);
    result.view.strides.push_back(array.view.strides[axis]);
  }
  return result;
}

// The same elements with their axes in another order, in which -1 is a new axis of extent 1.
Array arranged(const Array& array, const std::vector<int>& axes) {
  Array result = array;
  result.view.shape = result.view.strides = {};
  for (const int axis : axes) {
    result.view.shape.push_back(axis < 0 ? 1 : array.view.shape[axis]);
    result.view.strides.push_back(axis < 0 ? 0 : array.view.strides[axis]);
  }
  return result;
}

// The same elements, where the axes after these have an extent of 1.
Array leading(const Array& array, int axes) {
  Array result = array;
  result.view.shape = array.view.shape.first(axes);
  result.view.strides = array.view.strides.first(axes);
  return result;
}

auto export_array(const Array& array) {
  if (array.allocation != nullptr) array.allocation->share();
  const nb::ndarray<nb::ro>& owner = array.owner;
  return nb::ndarray<nb::array_api>(
      array.view.data, owner.ndim(), reinterpret_cast<const std::size_t*>(owner.shape_ptr()),
      nb::find(&array), owner.stride_ptr(), owner.dtype(), owner.device_type(), owner.device_id());
}

}  // namespace

DType dtype_named(std::string_view name) {
  for (int i = 0; i < dtype_count; ++i) {
    if (name == name_of(static_cast<DType>(i))) return static_cast<DType>(i);
  }
  refuse_dtype();
}

std::optional<DType> dtype_from(nb::dlpack::dtype given) {
  static const auto known = [] {
    std::array<nb::dlpack::dtype, dtype_count> all;
    for (int i = 0; i < dtype_count; ++i) all.at(i) = to_dlpack(static_cast<DType>(i));
    return all;
  }();
  const auto* const found = std::ranges::find(known, given);
  if (found == known.end()) return std::nullopt;
  return static_cast<DType>(found - known.begin());
}

std::optional<Device> device_from(nb::dlpack::device given) {
  switch (given.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value: return Device::cpu();
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: return Device::cuda(given.device_id);
    default: return std::nullopt;
  }
}

nb::str name_in_python(DType dtype) {
  static std::array<PyObject*, dtype_count> names;
  PyObject*& name = names.at(static_cast<int>(dtype));
  if (name == nullptr) name = PyUnicode_InternFromString(name_of(dtype));
  if (name == nullptr) throw nb::python_error();
  return nb::borrow<nb::str>(name);
}

Shape tuple_of(const Dims& dims) {
  auto result = nb::steal<nb::tuple>(PyTuple_New(dims.size()));
  if (!result.is_valid()) throw nb::python_error();
  for (int axis = 0; axis < dims.size(); ++axis)
    PyTuple_SetItem(result.ptr(), axis, nb::int_(dims[axis]).release().ptr());
  return result;
}

void bind_array(nb::module_& module) {
  // A call makes and drops several, so their Python objects are reused.
  nb::class_<Array>(module, "Array", nb::pooled())
      .def_prop_ro("shape", [](const Array& array) { return tuple_of(array.view.shape); })
      .def_prop_ro("dtype", [](const Array& array) { return name_in_python(array.view.dtype); })
      .def_prop_ro("gpu", &Array::gpu)
      .def("arranged", arranged)
      .def("batched", batched)
      .def("leading", leading)
      .def("export", export_array, nb::sig("def export(self) -> typing.Any"));
  nb::class_<Buffer>(module, "Buffer")
      .def("__init__", [](Buffer* self, int gpu,
                          std::size_t bytes) { new (self) Buffer(Device::cuda(gpu), bytes); })
      .def_prop_ro("address", [](const Buffer& buffer) {
        return reinterpret_cast<std::uintptr_t>(buffer.data());
      });
  module.def("capture_of", [](int device, std::uintptr_t stream) {
    return gpu::capture_of(device, stream_at(stream));
  });
  module.def("keep_for_graph", [](int device, std::uintptr_t stream, nb::handle object) {
    gpu::keep_for_graph(device, stream_at(stream), owner_of(object));
  });
  module.def("import_array", import_array);
  module.def("dtype_names", [] {
    nb::list names;
    for (int i = 0; i < dtype_count; ++i) names.append(name_of(static_cast<DType>(i)));
    return names;
  });
  module.def("allocate", allocate);
  module.def("placeholder", [](const std::vector<std::int64_t>& extents, std::string_view dtype) {
    Dims shape;
    for (const std::int64_t extent : extents) shape.push_back(extent);
    return Program::placeholder(shape, dtype_named(dtype));
  });
  module.def("copy", [](const Array& from, const Array& to, Call& call) { call.copy(from, to); });
  module.def("wait_for_default_stream", wait_for_default_stream, nb::call_guard<WithoutGil>());
}

}  // namespace hotloop::python

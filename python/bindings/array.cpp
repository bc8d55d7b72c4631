// Arrays in and out, through DLPack.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <memory>

#include "bindings.hpp"

namespace hotloop::python {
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

template <class Matches>
DType find_dtype(Matches matches) {
  for (int i = 0; i < dtype_count; ++i) {
    if (matches(static_cast<DType>(i))) return static_cast<DType>(i);
  }
  throw TypeError("its element type is not supported");
}

DType dtype_from(nb::dlpack::dtype given) {
  return find_dtype([&](DType each) { return to_dlpack(each) == given; });
}

Device device_from(nb::dlpack::device given) {
  switch (given.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value: return Device::cpu();
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: return Device::cuda(given.device_id);
    default: throw TypeError("it is on neither the CPU nor a CUDA device");
  }
}

DType dtype_named(std::string_view name) {
  return find_dtype([&](DType each) { return name == name_of(each); });
}

// The types that ml_dtypes adds to NumPy cannot cross DLPack, so they come as integers with a name.
Array import_array(nb::handle source, std::string_view true_dtype) {
  nb::ndarray<nb::ro> array;
  if (!nb::try_cast(source, array, false)) {
    throw TypeError("its element type, byte order or strides cannot be shared through DLPack");
  }
  Dims shape;
  Dims strides;
  for (std::size_t axis = 0; axis < array.ndim(); ++axis) {
    shape.push_back(static_cast<std::int64_t>(array.shape(axis)));
    strides.push_back(array.stride(axis));
  }
  const DType dtype = true_dtype.empty() ? dtype_from(array.dtype()) : dtype_named(true_dtype);
  const Device device = device_from({array.device_type(), array.device_id()});
  return {{const_cast<void*>(array.data()), dtype, shape, strides, device}, array};
}

// The start of the table of C functions that a framework may offer in `__dlpack_c_exchange_api__`.
struct ExchangeTable {
  std::uint32_t major;
  std::uint32_t minor;
  const void* unused[4];
  int (*describe)(void* array, nb::dlpack::dltensor* out);  // May be null.
};

// Reads arrays through that table, which unlike a capsule allocates nothing.
struct Exchange {
  const ExchangeTable* table;

  static std::optional<Exchange> of(nb::type_object type) {
    constexpr const char* name = "dlpack_exchange_api";
    const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return std::nullopt;
    const auto* table = static_cast<ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), name));
    if (table->major != 1 || table->describe == nullptr) return std::nullopt;
    return Exchange{table};
  }

  Array read(nb::handle source) const {
    nb::dlpack::dltensor tensor;
    if (table->describe(source.ptr(), &tensor) != 0) throw nb::python_error();
    Dims shape;
    Dims strides;
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      shape.push_back(tensor.shape[axis]);
      strides.push_back(tensor.strides[axis]);
    }
    return {{static_cast<char*>(tensor.data) + tensor.byte_offset, dtype_from(tensor.dtype), shape,
             strides, device_from(tensor.device)},
            {},
            nb::borrow(source)};
  }
};

// Dense memory on the CPU if `device` is negative, or else in the legacy default stream's order.
Array allocate(int device, const std::vector<std::size_t>& extents, std::string_view dtype_name) {
  const DType dtype = dtype_named(dtype_name);
  Dims shape;
  for (const std::size_t extent : extents) shape.push_back(static_cast<std::int64_t>(extent));
  // Never empty, so that a device that cannot be used is always noticed.
  const std::int64_t bytes =
      Dims{std::max<std::int64_t>(shape.product(), 1), size_of(dtype)}.product();
  auto buffer =
      std::make_unique<Buffer>(device < 0 ? Device::cpu() : Device::cuda(device), bytes, Stream{});
  const MutableView view = buffer->view(dtype, shape);
  const nb::capsule owner(buffer.release(),
                          [](void* held) noexcept { delete static_cast<Buffer*>(held); });
  return {view, nb::ndarray<nb::ro>(view.data, extents.size(), extents.data(), owner, nullptr,
                                    to_dlpack(dtype),
                                    device < 0 ? nb::device::cpu::value : nb::device::cuda::value,
                                    std::max(device, 0))};
}

nb::tuple tuple_of(const Dims& dims) {
  auto result = nb::steal<nb::tuple>(PyTuple_New(dims.size()));
  if (!result.is_valid()) throw nb::python_error();
  for (int axis = 0; axis < dims.size(); ++axis)
    PyTuple_SET_ITEM(result.ptr(), axis, nb::int_(dims[axis]).release().ptr());
  return result;
}

nb::tuple strides_for(const nb::tuple& extents) {
  Dims shape;
  for (const nb::handle extent : extents) {
    std::int64_t value = -1;
    if (!nb::try_cast(extent, value) || value < 0) throw ValueError("an extent is out of range");
    shape.push_back(value);
  }
  return tuple_of(dense_strides(shape));
}

// Each name is made once, so that Python compares and hashes it by its address.
nb::handle dtype_of(const Array& array) {
  static std::array<PyObject*, dtype_count> names;
  PyObject*& name = names.at(static_cast<int>(array.view.dtype));
  if (name == nullptr) name = PyUnicode_InternFromString(name_of(array.view.dtype));
  return name;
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

auto export_array(const Array& array) {
  const nb::ndarray<nb::ro>& owner = array.owner;
  return nb::ndarray<nb::array_api>(
      array.view.data, owner.ndim(), reinterpret_cast<const std::size_t*>(owner.shape_ptr()),
      nb::find(&array), owner.stride_ptr(), owner.dtype(), owner.device_type(), owner.device_id());
}

}  // namespace

void bind_array(nb::module_& module) {
  nb::class_<Array>(module, "Array")
      .def_prop_ro("shape", [](const Array& array) { return tuple_of(array.view.shape); })
      .def_prop_ro("dtype", dtype_of)
      .def_prop_ro("gpu",
                   [](const Array& array) {
                     return array.view.device.is_cuda() ? array.view.device.index : -1;
                   })
      .def("batched", batched)
      .def("export", export_array);
  nb::class_<Exchange>(module, "Exchange")
      .def_static("of", Exchange::of)
      .def("read", &Exchange::read);
  module.def("import_array", import_array);
  module.def("dense_strides", strides_for);
  module.def("dtype_names", [] {
    nb::list names;
    for (int i = 0; i < dtype_count; ++i) names.append(name_of(static_cast<DType>(i)));
    return names;
  });
  module.def("allocate", allocate);
  module.def("copy", [](const Array& from, const Array& to, nb::handle call) {
    run(call, [&](const Context& context) { copy(from.view, to.view, context.stream); });
  });
  module.def("wait_for_default_stream", wait_for_default_stream,
             nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace hotloop::python

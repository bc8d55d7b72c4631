#include "call.hpp"

#include <unordered_map>

#include "core/gpu.hpp"
#include "tensors.hpp"

namespace hotloop::python {

// What is known of a type of array.
struct Framework {
  nb::object type;    // Held, so that no other type takes its address.
  nb::object python;  // From hotloop._frameworks.
  nb::object name;
  bool immutable;
  std::optional<Tensors> tensors;
};

namespace {

using namespace nb::literals;

const Framework& framework_of(nb::handle array) {
  // Never destroyed, since by then there would be no interpreter.
  static auto& known = *new std::unordered_map<PyObject*, Framework>;
  const nb::handle type = array.type();
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  const nb::object python = nb::module_::import_("hotloop._frameworks").attr("framework_of")(array);
  const nb::object name = python.attr("name");
  const Framework framework{nb::borrow(type), python, name,
                            nb::cast<bool>(python.attr("immutable")),
                            name.equal(nb::str("PyTorch")) ? Tensors::of(type) : std::nullopt};
  return known.emplace(type.ptr(), framework).first->second;
}

template <class... Parts>
[[noreturn]] void refuse(PyObject* kind, const char* pattern, const Parts&... parts) {
  PyErr_SetObject(kind, nb::str(pattern).format(parts...).ptr());
  throw nb::python_error();
}

void mark_changed(const Call&, nb::handle array) {
  if (array.is_none()) return;
  const Framework& its = framework_of(array);
  if (its.tensors) return its.tensors->mark_changed(array);
  its.python.attr("mark_changed")(array);
}

}  // namespace

Call::Call(nb::str operation, nb::handle name, nb::handle array, bool written)
    : operation_(std::move(operation)) {
  first_ = view(name, array, written, framework_);
  gpu_ = nb::cast<const Array&>(first_).gpu();
  if (gpu_ < 0) return;
  waits_ = framework_->immutable;
  if (framework_->tensors) {
    stream_ = framework_->tensors->stream(gpu_);
  } else {
    const auto address = nb::cast<std::uintptr_t>(framework_->python.attr("stream")(gpu_));
    stream_ = reinterpret_cast<Stream>(address);  // NOLINT(performance-no-int-to-ptr)
  }
}

const Framework& Call::framework() const {
  if (framework_ == nullptr) refuse(PyExc_TypeError, "{}: there is no first array", operation_);
  return *framework_;
}

nb::object Call::view(nb::handle name, nb::handle array, bool written,
                      const Framework*& its) const {
  try {
    its = &framework_of(array);
    if (Maybe found = its->tensors ? its->tensors->view(array) : std::nullopt)
      return nb::cast(std::move(*found));
    return written ? its->python.attr("write")(array) : its->python.attr("read")(array);
  } catch (const nb::python_error& error) {
    PyObject* const kind = error.matches(PyExc_TypeError) ? PyExc_TypeError : PyExc_ValueError;
    if (!error.matches(kind)) throw;
    const nb::str dtype =
        nb::hasattr(array, "dtype") ? nb::str(" ({})").format(array.attr("dtype")) : nb::str("");
    refuse(kind, "{}: cannot use {}{}: {}", operation_, name, dtype, error.value());
  }
}

nb::object Call::read(nb::handle name, nb::handle array, bool written) const {
  const Framework* its = nullptr;
  nb::object found = view(name, array, written, its);
  // Each framework has its own current stream, and nothing would order the two.
  if (gpu_ >= 0 && its != framework_ && !its->name.equal(framework_->name) &&
      nb::cast<const Array&>(found).gpu() >= 0) {
    refuse(PyExc_TypeError,
           "{}: {} is a {} array among {} arrays; on a GPU, convert it with from_dlpack",
           operation_, name, its->name, framework_->name);
  }
  return found;
}

nb::tuple Call::empty(const nb::tuple& shape, nb::handle dtype) const {
  const Framework& its = framework();
  constexpr const char* message = "{}: cannot make a result of shape {}: {}";
  try {
    if (Maybe made = its.tensors ? its.tensors->empty(gpu_, shape, dtype) : std::nullopt)
      return nb::make_tuple(made->source, *made);
    const nb::object array = its.python.attr("empty")(gpu_, shape, dtype);
    return nb::make_tuple(array, its.python.attr("read")(array));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_ValueError)) throw;
    refuse(PyExc_ValueError, message, operation_, nb::list(shape), error.value());
  } catch (const ValueError& error) {
    refuse(PyExc_ValueError, message, operation_, nb::list(shape), error.what());
  }
}

void* Call::scratch(std::size_t bytes) {
  const nb::gil_scoped_acquire acquire;
  scratch_ = empty(nb::make_tuple(bytes), name_in_python(DType::uint8))[1];
  return nb::cast<const Array&>(scratch_).view.data;
}

void wait_for_default_stream(int device) {
  const gpu::Scope scope(device);
  gpu::wait(scope.backend(nullptr));
}

void Call::bind(nb::module_& module) {
  const auto output = [](const Call& call, nb::handle out, const nb::tuple& shape,
                         nb::handle dtype) {
    static const nb::handle name = nb::str("out").release();
    return out.is_none() ? call.empty(shape, dtype)
                         : nb::make_tuple(out, call.read(name, out, true));
  };
  nb::class_<Call>(module, "Call")
      .def(nb::init<nb::str, nb::handle, nb::handle, bool>(), "operation"_a, "name"_a,
           "array"_a.none(), "written"_a = false)
      .def(nb::init<nb::str>())
      .def_ro("operation", &Call::operation_)
      .def_ro("first", &Call::first_)
      .def_ro("gpu", &Call::gpu_)
      .def_prop_ro("framework", [](const Call& call) { return call.framework().python; })
      .def("read", &Call::read, "name"_a, "array"_a.none(), "written"_a = false)
      .def("empty", &Call::empty)
      .def("output", output, "out"_a.none(), "shape"_a, "dtype"_a)
      .def("changed", mark_changed, "array"_a.none());
}

}  // namespace hotloop::python

#include "call.hpp"

#include <nanobind/stl/string_view.h>

#include <unordered_map>

#include "autograd.hpp"
#include "core/convert.hpp"
#include "tensors.hpp"

namespace hotloop::python {

// What is known of a type of array.
struct Framework {
  nb::object type;    // Held, so that no other type takes its address.
  nb::object python;  // From hotloop._arrays.frameworks.
  nb::object name;
  bool immutable;
  std::optional<Tensors> tensors = {};
  std::optional<Autograd> autograd = {};
};

namespace {

using namespace nb::literals;

const Framework& framework_of(nb::handle array) {
  // Never destroyed, since by then there would be no interpreter.
  static auto& known = *new std::unordered_map<PyObject*, Framework>;
  const nb::handle type = array.type();
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  const nb::object python =
      invoke(nb::module_::import_("hotloop._arrays").attr("framework_of"), array);
  Framework framework{nb::borrow(type), python, python.attr("name"),
                      nb::cast<bool>(python.attr("immutable"))};
  if (framework.name.equal(nb::str("PyTorch"))) {
    framework.tensors = Tensors::of(type);
    framework.autograd.emplace();
  }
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
  invoke(its.python.attr("mark_changed"), array);
}

}  // namespace

Call::Call(nb::str operation, nb::handle name, nb::handle array, bool written)
    : operation_(std::move(operation)) {
  first_ = view(name, array, written, framework_);
  const auto& first = nb::cast<const Array&>(first_);
  warn_if_tracked(name, array, *framework_, first);
  program_ = Program::of(first);
  gpu_ = first.gpu();
  if (gpu_ < 0) return;
  waits_ = framework_->immutable;
  if (framework_->tensors) {
    stream_ = framework_->tensors->stream(gpu_);
  } else {
    stream_ = stream_at(
        nb::cast<std::uintptr_t>(invoke(framework_->python.attr("stream"), nb::int_(gpu_))));
  }
}

void Call::refuse_placeholders() const {
  refuse(PyExc_TypeError, "{}: an array that is being traced has no values yet; pass a NumPy array",
         operation_);
}

void Call::copy(const Array& from, const Array& to) {
  const auto work = [](const View& source, const MutableView& target, const Context& context) {
    hotloop::copy(source, target, context.stream);
  };
  Program::of(to) != nullptr ? program_->record_unchecked(work, from, to) : perform(work, from, to);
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
    return invoke(its->python.attr(written ? "write" : "read"), array);
  } catch (const nb::python_error& error) {
    PyObject* const kind = error.matches(PyExc_TypeError) ? PyExc_TypeError : PyExc_ValueError;
    if (!error.matches(kind)) throw;
    const nb::str dtype =
        nb::hasattr(array, "dtype") ? nb::str(" ({})").format(array.attr("dtype")) : nb::str("");
    refuse(kind, "{}: cannot use {}{}: {}", operation_, name, dtype, error.value());
  }
}

void Call::warn_if_tracked(nb::handle name, nb::handle array, const Framework& its,
                           const Array& view) {
  if (warned_ || !its.autograd || !is_floating(view.view.dtype) || !its.autograd->may_track(array))
    return;
  const nb::object warn = nb::module_::import_("hotloop._arrays.untracked").attr("warn_if_tracked");
  warned_ = nb::cast<bool>(invoke(warn, operation_, name, array));
}

Viewed Call::read(nb::handle name, nb::handle array, bool written) {
  const Framework* its = nullptr;
  nb::object found = view(name, array, written, its);
  if (its->autograd) warn_if_tracked(name, array, *its, nb::cast<const Array&>(found));
  // Each framework has its own current stream, and nothing would order the two.
  if (gpu_ >= 0 && its != framework_ && !its->name.equal(framework_->name) &&
      nb::cast<const Array&>(found).gpu() >= 0) {
    refuse(PyExc_TypeError,
           "{}: {} is a {} array among {} arrays; on a GPU, convert it with from_dlpack",
           operation_, name, its->name, framework_->name);
  }
  return found;
}

// What cannot be converted is left for the operation to refuse, by name.
Viewed Call::read_as(nb::handle name, nb::handle array, std::string_view kind) {
  nb::object found = read(name, array, false);
  const auto& given = nb::cast<const Array&>(found);
  const DType dtype = given.view.dtype;
  const DType wanted = kind != "index"         ? dtype_named(kind)
                       : dtype == DType::int32 ? dtype
                                               : DType::int64;
  if (dtype == wanted || !can_convert(dtype, wanted) || given.gpu() != gpu_) return found;
  nb::object converted = empty(tuple_of(given.view.shape), name_in_python(wanted))[1];
  const MutableView& target = nb::cast<const Array&>(converted).view;
  submit(convert, given, target);
  return converted;
}

Maybe Call::usual_scalar(nb::handle value) const {
  const Framework& its = framework();
  if (!value.type().is(its.type) || (its.autograd && its.autograd->may_track(value))) return {};
  Maybe found = its.tensors ? its.tensors->view(value) : std::nullopt;
  const bool usual = found && found->view.rank() == 0 && found->view.dtype == DType::float32;
  return usual && found->gpu() == gpu_ ? found : std::nullopt;
}

void Call::keep_if_pinned(const Array& array) const {
  if (gpu_ >= 0 && array.gpu() < 0) gpu::keep_until_done(gpu_, stream_, owner_of(nb::find(array)));
}

Output Call::empty(const Shape& shape, nb::handle dtype) const {
  const Framework& its = framework();
  constexpr const char* message = "{}: cannot make a result of shape {}: {}";
  try {
    if (Maybe made = its.tensors ? its.tensors->empty(gpu_, shape, dtype) : std::nullopt)
      return nb::make_tuple(made->source, *made);
    const nb::object array = invoke(its.python.attr("empty"), nb::int_(gpu_), shape, dtype);
    return nb::make_tuple(array, invoke(its.python.attr("read"), array));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_ValueError)) throw;
    refuse(PyExc_ValueError, message, operation_, nb::list(shape), error.value());
  } catch (const ValueError& error) {
    refuse(PyExc_ValueError, message, operation_, nb::list(shape), error.what());
  }
}

void* Call::scratch(std::size_t bytes) {
  if (gpu_ < 0 && HostScratch::suits(bytes)) {
    if (void* const kept = host_scratch_.take(bytes)) return kept;
  }
  const WithGil lock;
  scratch_ = empty(nb::make_tuple(bytes), name_in_python(DType::uint8))[1];
  return nb::cast<const Array&>(scratch_).view.data;
}

void wait_for_default_stream(int device) {
  const gpu::Scope scope(device);
  gpu::wait(scope.backend(nullptr));
}

void Call::bind(nb::module_& module) {
  static const nb::handle out_name = nb::str("out").release();
  const auto output = [](Call& call, nb::handle out, const nb::tuple& spec) -> Output {
    if (out.is_none()) return call.empty(nb::cast<Shape>(spec[0]), spec[1]);
    return nb::make_tuple(out, call.read(out_name, out, true));
  };
  const auto like_first = [](Call& call, nb::handle out) -> Output {
    const MutableView& first = nb::cast<const Array&>(call.first_).view;
    if (out.is_none()) return call.empty(tuple_of(first.shape), name_in_python(first.dtype));
    return nb::make_tuple(out, call.read(out_name, out, true));
  };
  const auto outputs = [](const Call& call, const nb::list& specs) {
    nb::list arrays;
    nb::list views;
    for (const nb::handle spec : specs) {
      const Output made = call.empty(nb::cast<Shape>(spec[0]), spec[1]);
      arrays.append(made[0]);
      views.append(made[1]);
    }
    using Views = nb::typed<nb::list, Array>;
    return nb::typed<nb::tuple, nb::typed<nb::list, nb::any>, Views>(nb::make_tuple(arrays, views));
  };
  nb::class_<Call>(module, "Call")
      .def(nb::init<nb::str, nb::handle, nb::handle, bool>(), "operation"_a, "name"_a,
           "array"_a.none(), "written"_a = false)
      .def(nb::init<nb::str>())
      .def_ro("operation", &Call::operation_)
      .def_ro("first", &Call::first_)
      .def_ro("gpu", &Call::gpu_)
      .def_prop_ro("framework",
                   [](const Call& call) { return nb::borrow<nb::any>(call.framework().python); })
      .def("read", &Call::read, "name"_a, "array"_a.none(), "written"_a = false)
      .def("read_as", &Call::read_as, "name"_a, "array"_a.none(), "kind"_a,
           "`read`, converted to a type, or for 'index' to int32 or int64.")
      .def("keep_for_graph",
           [](const Call& call, nb::handle object) {
             if (call.stream_ != nullptr)
               gpu::keep_for_graph(call.gpu_, call.stream_, owner_of(object));
           })
      .def("empty", &Call::empty, "A new output, and its view.")
      .def("outputs", outputs, "A new output for each (shape, dtype), and their views.")
      .def("output", output, "out"_a.none(), "spec"_a,
           "`out`, or else a new (shape, dtype); and its view.")
      .def("like_first", like_first, "out"_a.none() = nb::none(), "`output`, like the first array.")
      .def("changed", mark_changed, "array"_a.none(), "Says that the caller's array was written.");
}

}  // namespace hotloop::python

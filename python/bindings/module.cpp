// The module hotloop._core: errors, warnings and process-wide calls.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdio>
#include <exception>
#include <thread>

#include "bindings.hpp"
#include "core/gpu.hpp"

namespace hotloop::python {
namespace {

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ValueError& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const IndexError& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const MemoryError& error) {
    PyErr_SetString(PyExc_MemoryError, error.what());
  }
}

// The `stacklevel` at which a warning names the line that called into the package.
int callers_level() {
  int level = 1;
  auto frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame.is_valid() && !frame.is_none(); frame = frame.attr("f_back"), ++level) {
    const std::string name = nb::str(frame.attr("f_globals").attr("get")("__name__")).c_str();
    if (name != "hotloop" && !name.starts_with("hotloop.")) break;
  }
  return level;
}

void warn(const char* message) {
  if (OutsidePython::holds()) {
    std::fprintf(stderr, "hotloop: %s\n", message);
    return;
  }
  const WithGil lock;
  const int level = callers_level();
  if (or_sleep([&] { return PyErr_WarnEx(PyExc_RuntimeWarning, message, level); }) != 0)
    throw nb::python_error();
}

// Runs the handlers of any signals, so that Ctrl-C raises KeyboardInterrupt.
void check_signals() {
  if (OutsidePython::holds()) return;
  const WithGil lock;
  if (or_sleep(PyErr_CheckSignals) != 0) throw nb::python_error();
}

// PyTorch's own functions, which a call uses, take the lock in a destructor. There the unwinding
// that gil.hpp describes ends in std::terminate before it can be caught, so from the moment of exit
// that puts such a thread to sleep too.
void let_daemons_sleep() {
  static const std::thread::id exiting = std::this_thread::get_id();
  static const std::terminate_handler usual = std::set_terminate([] {
    if (Py_IsInitialized() == 0 && std::this_thread::get_id() != exiting) sleep_for_ever();
    usual();
  });
}

nb::dict describe() {
  const Info found = info();
  nb::list gpus;
  for (const GpuInfo& gpu : found.gpus) {
    gpus.append(nb::make_tuple(gpu.index, gpu.name, gpu.compute_capability, gpu.memory_bytes));
  }
  nb::dict fields;
  fields["version"] = found.version;
  fields["instruction_set"] = found.instruction_set;
  fields["threads"] = found.threads;
  fields["openmp"] = found.openmp;
  fields["cuda_version"] = found.cuda_version;
  fields["gpus"] = gpus;
  fields["why_no_gpu"] = found.why_no_gpu;
  return fields;
}

}  // namespace
}  // namespace hotloop::python

NB_MODULE(_core, module) {
  using namespace hotloop::python;
  // A plan that a compiled graph still holds at exit is no leak, and nothing for a user to see.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  hotloop::set_warning_handler(warn);
  hotloop::set_interrupt_check(check_signals);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(let_daemons_sleep));

  module.def("info", describe);
  module.def("synchronize", [] {
    const WithoutGil unlocked;
    hotloop::synchronize();
    throw_deferred_fault();
  });
  module.def("set_threads", hotloop::set_threads);
  module.def("threads", hotloop::threads);
  module.def("instruction_set", [] { return hotloop::name_of(hotloop::chosen_isa()); });
  module.def("callers_level", callers_level);
  module.def("current_gpu", [] { return hotloop::gpu::current_device().value_or(0); });
  module.def("compute_capability", [](int device) {
    const hotloop::gpu::Scope scope(device);
    return hotloop::gpu::capability(device);
  });
  module.def("solver_headers", [] {
    constexpr const char* headers[][2] = {
#include "headers.inc"
    };
    nb::dict texts;
    for (const auto& [name, text] : headers) texts[name] = text;
    return texts;
  });
  module.def("load_kernel", [](int device, const nb::bytes& image, const char* name) {
    const hotloop::gpu::Scope scope(device);
    return reinterpret_cast<std::uintptr_t>(hotloop::gpu::load_kernel(image.data(), name));
  });
  bind_array(module);
  Call::bind(module);
  bind_rows(module);
  bind_loss(module);
  bind_head(module);
  bind_sparse(module);
  bind_lbfgs(module);
  bind_fit(module);
  bind_match(module);
  bind_grid(module);
  bind_xla(module);
}

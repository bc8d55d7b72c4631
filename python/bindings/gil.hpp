// Python's lock, and how a daemon thread survives the end of the process.
//
// Once the interpreter is shutting down, Python before 3.14 ends any other thread that asks for the
// lock, by unwinding its stack. Through C++ that aborts the process, after dropping references
// without the lock. So every step that may take the lock goes through `or_sleep`, which catches the
// unwinding at its start and keeps the thread asleep until the process is gone.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <utility>

#include "core/gpu.hpp"

namespace hotloop::python {

namespace nb = nanobind;

[[noreturn]] inline void sleep_for_ever() {
  while (true) pause();
}

/// `step` calls Python's C interface, which throws nothing else.
template <class Step>
auto or_sleep(Step step) noexcept {
  try {
    return step();
  } catch (...) {
    sleep_for_ever();
  }
}

/// Calls a Python function, which may let go of the lock and take it again.
template <class... Arguments>
nb::object invoke(nb::handle function, const Arguments&... arguments) {
  PyObject* const slots[] = {nullptr, nb::handle(arguments).ptr()...};
  PyObject* const result = or_sleep([&] {
    return PyObject_Vectorcall(function.ptr(), slots + 1, sizeof...(arguments), nullptr);
  });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

/// Lets go of the lock until the end of the scope.
class WithoutGil {
 public:
  WithoutGil() { release(); }
  ~WithoutGil() { acquire(); }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  friend class WithGil;

  static void release() { state = PyEval_SaveThread(); }
  static void acquire() {
    or_sleep([] { PyEval_RestoreThread(std::exchange(state, nullptr)); });
  }

  static inline thread_local PyThreadState* state = nullptr;  // Null while the lock is held.
};

/// Holds the lock until the end of the scope, on a thread that came from Python.
class WithGil {
 public:
  WithGil() {
    if (taken_) WithoutGil::acquire();
  }
  ~WithGil() {
    if (taken_) WithoutGil::release();
  }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;

 private:
  const bool taken_ = WithoutGil::state != nullptr;
};

/// Marks a scope in which another library has called ours, so that the lock cannot be had.
class OutsidePython {
 public:
  OutsidePython() { is_outside = true; }
  ~OutsidePython() { is_outside = false; }
  OutsidePython(const OutsidePython&) = delete;
  OutsidePython& operator=(const OutsidePython&) = delete;

  static bool holds() { return is_outside; }

 private:
  static inline thread_local bool is_outside = false;
};

/// A reference that the library can hold, and drop during any later call.
inline gpu::Owner owner_of(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* held) {
            if (OutsidePython::holds()) {
              Py_AddPendingCall(
                  [](void* late) { return Py_DecRef(static_cast<PyObject*>(late)), 0; }, held);
              return;
            }
            const WithGil lock;
            or_sleep([&] { Py_DECREF(held); });
          }};
}

}  // namespace hotloop::python

// Exceptions. A message names the operation, the argument, what was expected and what came.
#pragma once

#include <stdexcept>

namespace hotloop {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A wrong shape, stride, device or option, or arrays that overlap.
struct ValueError : Error {
  using Error::Error;
};

/// A wrong element type.
struct TypeError : Error {
  using Error::Error;
};

/// An id or a target out of range.
struct IndexError : Error {
  using Error::Error;
};

/// An allocation failed. The message gives the size, and the library stays usable.
struct MemoryError : Error {
  using Error::Error;
};

/// There is no such GPU, CUDA reported a failure, or a call that must wait was being captured.
struct DeviceError : Error {
  using Error::Error;
};

}  // namespace hotloop

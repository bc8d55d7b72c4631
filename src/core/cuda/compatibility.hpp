// Whether a GPU and its driver can run the kernels that were built. This needs no CUDA.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "core/text.hpp"

namespace hotloop::gpu {

/// CUDA writes 12.9 as 12090.
inline std::string version_text(int version) {
  return text(version / 1000, ".", version % 1000 / 10);
}

/// The reason, or nothing if they can. `targets` are the capabilities that have machine code.
inline std::string why_cannot_run(int capability, std::initializer_list<int> targets, int driver,
                                  int toolkit) {
  const std::string has = text("its compute capability is ", capability / 10, ".", capability % 10);
  if (capability < 80) return text(has, ", and 8.0 is needed");
  // Machine code also runs on later GPUs of its major number. Any other GPU needs the driver to
  // compile the PTX, which it refuses to do for a later toolkit's.
  const auto serves = [&](int target) {
    return target / 10 == capability / 10 && target <= capability;
  };
  if (driver >= toolkit || std::ranges::any_of(targets, serves)) return {};
  return text(has,
              ", for which this build has no machine code, and the NVIDIA driver supports CUDA ",
              version_text(driver), " but must support ", version_text(toolkit), " to make some");
}

}  // namespace hotloop::gpu

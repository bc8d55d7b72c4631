// Helpers for code that calls the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "core/gpu.hpp"

namespace hotloop::gpu {

inline constexpr int most_devices = 64;

/// Throws DeviceError, saying what was being done, unless the status is success.
void check(cudaError_t status, const char* action);

/// A function of the driver's, with its signature in CUDA 12.0. They are found at run time, so that
/// the library loads without a driver.
void* driver_function(const char* name);

/// A kernel must opt in to more than 48 KiB of shared memory. The limit is raised all the way, and
/// never lowered, so that threads launching it with different sizes cannot undercut each other.
void allow_shared(const Cuda& gpu, const void* kernel, std::size_t bytes);

/// The devices that a Scope has been opened on.
std::vector<int> used_devices();

/// Lets this thread allocate or free while a stream is being captured. What is done under it is
/// set-up that belongs to no graph.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace hotloop::gpu

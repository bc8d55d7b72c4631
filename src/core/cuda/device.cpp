// Finding GPUs, making one current, and setting up kernels on it.
#include <cudaTypedefs.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <string_view>

#include "core/config.hpp"
#include "core/cuda/compatibility.hpp"
#include "core/cuda/runtime.hpp"
#include "core/text.hpp"
#include "hotloop/core/error.hpp"

namespace hotloop::gpu {
namespace {

struct Limits {
  int multiprocessors;
  int shared_bytes;
  int resident_threads;
  bool hopper;
};

Limits limits[most_devices];
std::atomic<CUcontext> primary_contexts[most_devices];
std::once_flag asked[most_devices];
std::atomic<bool> used[most_devices];

// The number of devices; if that is 0, `why` says why.
int count_devices(std::string& why) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return count < most_devices ? count : most_devices;
  cudaGetLastError();
  // A missing driver and an old one give the same status. Only the old one has a version.
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0 || status == cudaErrorStubLibrary) {
    why = "no NVIDIA driver is installed";
  } else if (status == cudaErrorInsufficientDriver) {
    why = text("the NVIDIA driver supports CUDA ", version_text(driver), " but this build needs ",
               version_text(CUDART_VERSION));
  } else {
    why = cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status);
  }
  return 0;
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "asking about a device");
  return value;
}

std::string why_unusable(int device) {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "asking about the driver");
  return why_cannot_run(capability(device), config::cuda_targets, driver, CUDART_VERSION);
}

Limits limits_of(int device) {
  const char* const setting = std::getenv("HOTLOOP_GPU_PATH");
  const std::string_view path = setting != nullptr ? setting : "";
  if (!path.empty() && path != "portable" && path != "small") {
    throw ValueError(
        text("HOTLOOP_GPU_PATH must be 'portable', 'small' or empty, got '", path, "'"));
  }
  Limits found{attribute(cudaDevAttrMultiProcessorCount, device),
               attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
               attribute(cudaDevAttrMaxThreadsPerMultiProcessor, device),
               path.empty() && capability(device) == 90};
  if (path == "small") {  // As for compute capabilities 8.6, 8.9 and 12.0.
    found.shared_bytes = std::min(found.shared_bytes, 99 * 1024);
    found.resident_threads = std::min(found.resident_threads, 1536);
  }
  return found;
}

void require_usable(int device) {
  std::string why;
  if (const int count = count_devices(why); count > 0) {
    why = device >= 0 && device < count ? why_unusable(device)
                                        : text("the last GPU is ", Device::cuda(count - 1));
  }
  if (!why.empty()) throw DeviceError(text("cannot use ", Device::cuda(device), ": ", why));
}

// The runtime can only change device by cudaSetDevice, which makes a context there. Changing back
// that way would take hundreds of megabytes on GPU 0 in every process that never uses it. The
// driver's stack of contexts can go back to none. Its functions are looked up, not linked, so that
// the library loads with no driver.
class Driver {
 public:
  static const Driver& get() {
    static const Driver driver;
    return driver;
  }

  bool is_current(int device) const {
    CUdevice current = 0;
    return current_device_(&current) == CUDA_SUCCESS && current == device;
  }

  void push(int device) const {
    CUcontext context = primary_contexts[device];
    if (context == nullptr) {
      check_driver(retain_(&context, device), "starting a device");
      primary_contexts[device] = context;
    }
    check_driver(push_(context), "changing device");
  }

  void pop() const {
    CUcontext context = nullptr;
    pop_(&context);
  }

 private:
  // The driver and the runtime give the same number to the same failure.
  static void check_driver(CUresult status, const char* action) {
    check(static_cast<cudaError_t>(status), action);
  }

  template <class Function>
  static Function find(const char* name) {
    return reinterpret_cast<Function>(driver_function(name));
  }

  PFN_cuCtxGetDevice_v2000 current_device_ = find<decltype(current_device_)>("cuCtxGetDevice");
  PFN_cuDevicePrimaryCtxRetain_v7000 retain_ = find<decltype(retain_)>("cuDevicePrimaryCtxRetain");
  PFN_cuCtxPushCurrent_v4000 push_ = find<decltype(push_)>("cuCtxPushCurrent");
  PFN_cuCtxPopCurrent_v4000 pop_ = find<decltype(pop_)>("cuCtxPopCurrent");
};

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw CudaError(text("CUDA failed while ", action, ": ", cudaGetErrorString(status)), status);
}

int capability(int device) {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
         attribute(cudaDevAttrComputeCapabilityMinor, device);
}

std::optional<int> current_device() {
  std::string why;
  if (count_devices(why) == 0) return std::nullopt;
  int device = 0;
  check(cudaGetDevice(&device), "finding the current device");
  return device;
}

void describe_gpus(Info& info) {
  const int count = count_devices(info.why_no_gpu);
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device), "asking about a device");
    if (const std::string why = why_unusable(device); why.empty()) {
      info.gpus.push_back({device, properties.name, capability(device), properties.totalGlobalMem});
    } else {
      info.why_no_gpu = text(properties.name, " cannot be used: ", why);
    }
  }
  if (!info.gpus.empty()) info.why_no_gpu.clear();
}

std::vector<int> used_devices() {
  std::vector<int> devices;
  for (int device = 0; device < most_devices; ++device) {
    if (used[device]) devices.push_back(device);
  }
  return devices;
}

Scope::Scope(int device) : device_(device) {
  if (device < 0 || device >= most_devices || !used[device]) {
    require_usable(device);
    const Limits found = limits_of(device);
    std::call_once(asked[device], [&] {
      limits[device] = found;
      used[device] = true;
    });
  }
  pushed_ = !Driver::get().is_current(device);
  if (pushed_) Driver::get().push(device);
}

// NOLINTNEXTLINE(bugprone-exception-escape): only the first `get` throws, and that came before.
Scope::~Scope() {
  if (pushed_) Driver::get().pop();
}

Cuda Scope::backend(Stream stream) const {
  const Limits& limit = limits[device_];
  return {device_,
          stream,
          limit.multiprocessors,
          static_cast<std::size_t>(limit.shared_bytes),
          limit.hopper,
          limit.resident_threads};
}

void* driver_function(const char* name) {
  constexpr unsigned version = 12'000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault, nullptr),
        "loading the driver");
  if (function == nullptr) throw DeviceError(text("the NVIDIA driver lacks ", name));
  return function;
}

const void* load_kernel(const void* image, const char* name) {
  const OutsideCapture set_up;
  cudaLibrary_t library = nullptr;
  cudaKernel_t kernel = nullptr;
  check(cudaLibraryLoadData(&library, image, nullptr, nullptr, 0, nullptr, nullptr, 0),
        "loading compiled code");
  check(cudaLibraryGetKernel(&kernel, library, name), "loading compiled code");
  return kernel;
}

void allow_shared(const Cuda& gpu, const void* kernel, std::size_t bytes) {
  // The kernel's static shared memory counts toward the 48 KiB too.
  constexpr std::size_t surely_allowed = std::size_t{32} * 1024;
  if (bytes <= surely_allowed) return;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "asking about a kernel");
  const auto most = static_cast<int>(gpu.shared_bytes - attributes.sharedSizeBytes);
  if (attributes.maxDynamicSharedSizeBytes == most) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
        "raising a kernel's shared memory");
}

}  // namespace hotloop::gpu

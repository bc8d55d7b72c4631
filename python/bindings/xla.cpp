// The one handler through which XLA runs any recorded program (see program.hpp).
//
// Python publishes a program under a name, which the custom call has as its attribute. When XLA
// builds an executable it *instantiates* the call, and from then on owns a reference to the
// program. So a plan or an index lasts as long as anything that might still run with it.
//
// This uses XLA's C interface, whose parts that are needed here are the same from jaxlib 0.10 on.
// Its C++ wrapper would tie the module to the release that it was built with, and later ones.
#include <nanobind/stl/string.h>
#include <xla/ffi/api/c_api.h>

#include <cfenv>
#include <list>
#include <map>
#include <mutex>

#include "bindings.hpp"
#include "core/text.hpp"

namespace hotloop::python {
namespace {

struct Published {
  Program program;
  /// A bad value is left for synchronize(), as on a GPU. Where several CPU devices wait for each
  /// other, XLA ends the process if only some of them fail.
  bool defers_faults;
};

using Reference = std::shared_ptr<const Published>;

// Never destroyed, since XLA's threads may outlive the statics.
struct Registry {
  std::mutex mutex;
  std::map<std::pair<std::string, bool>, std::weak_ptr<const Published>> programs;
  std::exception_ptr fault;
};

Registry& registry() {
  static auto* const only = new Registry;
  return *only;
}

XLA_FFI_TypeId state_type = {};
XLA_FFI_TypeInfo state_info{XLA_FFI_TypeInfo_STRUCT_SIZE, nullptr,
                            [](void* state) { delete static_cast<Reference*>(state); }};

// Carries an error of XLA's own back to it.
struct XlaFailure : std::exception {
  explicit XlaFailure(XLA_FFI_Error* error) : error(error) {}
  XLA_FFI_Error* error;
};

void check(XLA_FFI_Error* error) {
  if (error != nullptr) throw XlaFailure(error);
}

XLA_FFI_Error* error_for(const XLA_FFI_CallFrame& frame, const char* message,
                         XLA_FFI_Error_Code code) {
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message, code};
  return frame.api->XLA_FFI_Error_Create(&args);
}

void describe(const XLA_FFI_CallFrame& frame, XLA_FFI_Metadata& metadata, bool has_state) {
  metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                          std::min(XLA_FFI_API_MINOR, frame.api->api_version.minor_version)};
  metadata.traits = 0;
  metadata.state_type_id = has_state ? state_type : XLA_FFI_TypeId{};
}

void instantiate(const XLA_FFI_CallFrame& frame, bool on_gpu) {
  if (frame.attrs.size != 1 || frame.attrs.types[0] != XLA_FFI_AttrType_STRING)
    throw ValueError("hotloop's custom call takes one attribute, its program's name");
  const auto& attribute = *static_cast<const XLA_FFI_ByteSpan*>(frame.attrs.attrs[0]);
  const std::string name(attribute.ptr, attribute.len);
  auto state = std::make_unique<Reference>();
  {
    const std::scoped_lock lock(registry().mutex);
    const auto found = registry().programs.find({name, on_gpu});
    if (found != registry().programs.end()) *state = found->second.lock();
  }
  if (*state == nullptr)
    throw ValueError(text(name, " was traced by another process, and cannot run in this one"));
  XLA_FFI_State_Set_Args args{XLA_FFI_State_Set_Args_STRUCT_SIZE, nullptr,     frame.ctx,
                              XLA_FFI_ExecutionStage_INSTANTIATE, &state_type, state.release()};
  check(frame.api->XLA_FFI_State_Set(&args));
}

// XLA's allocator is ordered by the stream, so memory may go back once the work is enqueued.
class Scratch {
 public:
  Scratch(const XLA_FFI_CallFrame& frame, bool on_gpu) : frame_(frame), on_gpu_(on_gpu) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  ~Scratch() {
    for (XLA_FFI_DeviceMemory_Free_Args& block : blocks_) {
      XLA_FFI_Error_Destroy_Args failure{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr,
                                         frame_.api->XLA_FFI_DeviceMemory_Free(&block)};
      if (failure.error != nullptr) frame_.api->XLA_FFI_Error_Destroy(&failure);
    }
  }

  void* take(std::size_t bytes) {
    if (!on_gpu_) {
      void* const kept = HostScratch::suits(bytes) ? large_.emplace_back().take(bytes) : nullptr;
      return kept != nullptr ? kept : small_.emplace_back(Device::cpu(), bytes).data();
    }
    constexpr std::size_t alignment = 16;
    XLA_FFI_DeviceMemory_Allocate_Args args{XLA_FFI_DeviceMemory_Allocate_Args_STRUCT_SIZE,
                                            nullptr,
                                            frame_.ctx,
                                            bytes,
                                            alignment,
                                            nullptr};
    check(frame_.api->XLA_FFI_DeviceMemory_Allocate(&args));
    blocks_.push_back(
        {XLA_FFI_DeviceMemory_Free_Args_STRUCT_SIZE, nullptr, frame_.ctx, bytes, args.data});
    return args.data;
  }

 private:
  const XLA_FFI_CallFrame& frame_;
  bool on_gpu_;
  std::vector<XLA_FFI_DeviceMemory_Free_Args> blocks_;
  std::list<HostScratch> large_;
  std::list<Buffer> small_;
};

// XLA's threads flush subnormal numbers to zero, and any threads that they start inherit that.
class UsualArithmetic {
 public:
  UsualArithmetic() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~UsualArithmetic() { std::fesetenv(&before_); }
  UsualArithmetic(const UsualArithmetic&) = delete;
  UsualArithmetic& operator=(const UsualArithmetic&) = delete;

 private:
  std::fenv_t before_{};
};

std::vector<void*> addresses_of(void* const* buffers, std::int64_t count) {
  std::vector<void*> addresses(count);
  for (std::int64_t i = 0; i < count; ++i)
    addresses[i] = static_cast<const XLA_FFI_Buffer*>(buffers[i])->data;
  return addresses;
}

void execute(const XLA_FFI_CallFrame& frame, bool on_gpu) {
  const XLA_FFI_Api& api = *frame.api;
  XLA_FFI_State_Get_Args state{XLA_FFI_State_Get_Args_STRUCT_SIZE, nullptr,     frame.ctx,
                               XLA_FFI_ExecutionStage_INSTANTIATE, &state_type, nullptr};
  check(api.XLA_FFI_State_Get(&state));
  const Published& published = **static_cast<const Reference*>(state.state);

  XLA_FFI_Stream_Get_Args stream{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame.ctx, nullptr};
  XLA_FFI_DeviceOrdinal_Get_Args device{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                        frame.ctx, -1};
  if (on_gpu) {
    check(api.XLA_FFI_Stream_Get(&stream));
    check(api.XLA_FFI_DeviceOrdinal_Get(&device));
  }
  const auto operands = addresses_of(frame.args.args, frame.args.size);
  const auto results = addresses_of(frame.rets.rets, frame.rets.size);
  Scratch scratch(frame, on_gpu);
  const Program::Run run{operands, results, device_of(device.device_ordinal),
                         static_cast<Stream>(stream.stream),
                         [&](std::size_t bytes) { return scratch.take(bytes); }};
  const OutsidePython outside;
  const UsualArithmetic usual;
  try {
    published.program.replay(run);
  } catch (const Error&) {
    if (on_gpu || !published.defers_faults) throw;
    published.program.spoil(run);
    const std::scoped_lock lock(registry().mutex);
    if (!registry().fault) registry().fault = std::current_exception();
  }
}

template <auto Stage, bool OnGpu>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) noexcept {
  auto* const extension = frame->extension_start;
  if (extension != nullptr && extension->type == XLA_FFI_Extension_Metadata) {
    describe(*frame, *reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata,
             Stage == instantiate);
    return nullptr;
  }
  try {
    Stage(*frame, OnGpu);
    return nullptr;
  } catch (const XlaFailure& failure) {
    return failure.error;
  } catch (const MemoryError& error) {
    return error_for(*frame, error.what(), XLA_FFI_Error_Code_RESOURCE_EXHAUSTED);
  } catch (const DeviceError& error) {
    return error_for(*frame, error.what(), XLA_FFI_Error_Code_INTERNAL);
  } catch (const std::exception& error) {
    return error_for(*frame, error.what(), XLA_FFI_Error_Code_INVALID_ARGUMENT);
  }
}

nb::capsule capsule_of(XLA_FFI_Handler* handler) { return {reinterpret_cast<void*>(handler)}; }

template <bool OnGpu>
nb::dict handlers() {
  nb::dict stages;
  stages["instantiate"] = capsule_of(handle<instantiate, OnGpu>);
  stages["execute"] = capsule_of(handle<execute, OnGpu>);
  return stages;
}

}  // namespace

void throw_deferred_fault() {
  const std::scoped_lock lock(registry().mutex);
  if (const std::exception_ptr fault = std::exchange(registry().fault, nullptr))
    std::rethrow_exception(fault);
}

void bind_xla(nb::module_& module) {
  module.def("xla_handlers",
             [](bool on_gpu) { return on_gpu ? handlers<true>() : handlers<false>(); });
  module.def("xla_state_type",
             [] { return nb::make_tuple(nb::capsule(&state_type), nb::capsule(&state_info)); });
  module.def("xla_publish", [](const std::string& name, int gpu, const nb::callable& function,
                               bool defers_faults) {
    auto published = std::make_unique<Reference>(
        std::make_shared<const Published>(Published{Program(gpu, function), defers_faults}));
    const std::scoped_lock lock(registry().mutex);
    std::erase_if(registry().programs, [](const auto& entry) { return entry.second.expired(); });
    registry().programs[{name, gpu >= 0}] = *published;
    return nb::capsule(published.release(), [](void* own) noexcept { state_info.deleter(own); });
  });
}

}  // namespace hotloop::python

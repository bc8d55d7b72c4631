#include "core/call.hpp"

#include <algorithm>
#include <memory>
#include <string_view>

#include "core/operand.hpp"
#include "core/overlap.hpp"
#include "core/rehearsal.hpp"

namespace hotloop {
namespace {

template <class Exception = ValueError, class... Parts>
[[noreturn]] void refuse(const Argument& argument, const Parts&... parts) {
  throw Exception(text(argument.operation, ": ", argument.name, " ", parts...));
}

void check_well_formed(const Argument& argument) {
  const View& view = argument.view;
  if (view.strides.size() != view.rank()) {
    refuse(argument, "has shape ", view.shape, " but strides ", view.strides);
  }
  if (std::ranges::any_of(view.shape, [](int64_t extent) { return extent < 0; })) {
    refuse(argument, "has a negative extent in its shape ", view.shape);
  }
  if (view.size() == 0) return;
  if (view.data == nullptr) refuse(argument, "has shape ", view.shape, " but a null pointer");
  const bool complex = view.dtype == DType::complex64 || view.dtype == DType::complex128;
  const int alignment = size_of(view.dtype) / (complex ? 2 : 1);
  if (reinterpret_cast<std::uintptr_t>(view.data) % alignment != 0) {
    refuse(argument, "must be aligned to its ", view.dtype, " elements, got address ", view.data);
  }
  if (argument.written && may_overlap_itself(view)) {
    refuse(argument, "is written, so its elements must be distinct, got shape ", view.shape,
           " with strides ", view.strides);
  }
}

}  // namespace

const Argument& Argument::dtype(std::initializer_list<DType> allowed) const {
  if (std::ranges::find(allowed, view.dtype) != allowed.end()) return *this;
  std::string names;
  for (const DType dtype : allowed) names += text(names.empty() ? "" : " or ", dtype);
  refuse<TypeError>(*this, "must be ", names, ", got ", view.dtype);
}

const Argument& Argument::rank(int least, int most, const char* axes) const {
  if (view.rank() < least || view.rank() > most) {
    refuse(*this, "must have shape ", axes, ", got ", view.shape);
  }
  return *this;
}

const Argument& Argument::shape(const Dims& expected) const {
  if (view.shape != expected) refuse(*this, "must have shape ", expected, ", got ", view.shape);
  return *this;
}

const Argument& Argument::contiguous_rows() const {
  if (view.size() > 0 && view.shape.back() > 1 && view.strides.back() != 1) {
    refuse(*this, "must be contiguous along its last axis, got strides ", view.strides);
  }
  return *this;
}

const Argument& Argument::dense() const {
  if (!is_dense(view)) refuse(*this, "must be row-major with no gaps, got strides ", view.strides);
  return *this;
}

void Call::check(const Argument& argument, const char* may_replace) const {
  const auto& [operation, name, view, written] = argument;
  check_well_formed(argument);
  for_each_argument([&](const Argument& earlier) {
    if (view.device != device_) {
      refuse(argument, "is on ", view.device, " but ", earlier.name, " is on ", device_);
    }
    if (!(written || earlier.written) || !may_overlap(view, earlier.view)) return;
    const bool replaces = may_replace != nullptr && std::string_view(may_replace) == earlier.name;
    if (!replaces || !same_elements(view, earlier.view)) {
      refuse(argument, "overlaps ", earlier.name, ", and ", written ? name : earlier.name,
             " is written");
    }
  });
}

const Argument& Call::add(const char* name, const View& view, bool written,
                          const char* may_replace) {
  const Argument argument{operation_, name, view, written};
  if (inline_count_ == 0) device_ = view.device;
  check(argument, may_replace);
  if (inline_count_ < inline_arguments) {
    return *std::construct_at(&inline_[inline_count_++].argument, argument);
  }
  on_heap([&] { overflow_.push_back(argument); });
  return overflow_.back();
}

Operand check_number(Call& call, const char* name, const Number& number) {
  if (!number.array) return {number.value};
  call.reads(name, *number.array)
      .dtype({DType::float32, DType::float64, DType::int32, DType::int64})
      .shape({});
  return {0, number.array->data, number.array->dtype};
}

void Call::refuse_capture(Stream stream) const {
  if (device_.is_cuda() && gpu::capture_of(device_.index, stream) != 0) {
    fail<DeviceError>("this call waits for the device, so a CUDA graph cannot capture it");
  }
}

void* Call::find_workspace(const Context& context, std::size_t bytes, Buffer& borrowed) const {
  const Workspace& given = context.workspace;
  if (given.data == &Rehearsed::workspace) throw Rehearsed();
  if (bytes == 0) return nullptr;
  if (given.data == nullptr) {
    if (context.allocate) {
      void* memory = context.allocate(bytes);
      if (memory == nullptr) fail<MemoryError>("allocate gave no memory for ", bytes, " bytes");
      return memory;
    }
    borrowed = Buffer(device_, bytes, context.stream);
    return borrowed.data();
  }
  if (given.device != device_) {
    fail("workspace is on ", given.device, " but the arrays are on ", device_);
  }
  if (given.bytes < bytes) fail("workspace must hold ", bytes, " bytes, got ", given.bytes);
  const View used(static_cast<const std::uint8_t*>(given.data), {static_cast<int64_t>(bytes)},
                  device_);
  for_each_argument([&](const Argument& argument) {
    if (may_overlap(used, argument.view)) fail("workspace overlaps ", argument.name);
  });
  return given.data;
}

}  // namespace hotloop

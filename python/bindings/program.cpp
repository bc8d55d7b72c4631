#include "program.hpp"

#include <nanobind/stl/vector.h>

#include <cstring>

#include "core/overlap.hpp"

namespace hotloop::python {
namespace {

// No process has memory at these addresses, so a placeholder that is used by mistake is a crash and
// never a wrong result.
constexpr std::uintptr_t first_address = std::uintptr_t{1} << 62;
constexpr std::uintptr_t slot_bytes = std::uintptr_t{1} << 48;

thread_local Program* recording = nullptr;

std::uintptr_t offset_of(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) - first_address;
}

bool is_placeholder(const void* address) { return offset_of(address) < first_address; }

void* address_in(std::size_t slot, std::uintptr_t offset = 0) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(first_address + slot * slot_bytes + offset);
}

}  // namespace

Program::Program(int gpu, const nb::callable& function) : device_(device_of(gpu)) {
  const std::unique_ptr<Program, std::function<void(Program*)>> restore(
      this, [outer = std::exchange(recording, this)](Program*) { recording = outer; });
  for (const Array& result : nb::cast<Arrays>(invoke(function)))
    results_.push_back(offset_of(result.view.data) / slot_bytes);
}

Program* Program::of(const Array& array) {
  return is_placeholder(array.view.data) ? recording : nullptr;
}

Array Program::placeholder(const Dims& shape, DType dtype) {
  if (recording == nullptr) throw TypeError("no call is being recorded");
  const auto bytes = static_cast<std::size_t>(Dims{shape.product(), size_of(dtype)}.product());
  if (bytes >= slot_bytes) throw ValueError("it is too large");
  recording->slots_.push_back({bytes, dtype});
  void* const address = address_in(recording->slots_.size() - 1);
  return {{address, dtype, shape, dense_strides(shape), recording->device_}, {}};
}

void* Program::adopt(const View& view) {
  if (is_placeholder(view.data)) return const_cast<void*>(view.data);
  if (view.device.is_cuda())
    throw TypeError("an array on a GPU must be passed to a compiled call as an argument");
  Slot& slot = slots_.emplace_back(Slot{0, view.dtype});
  if (view.size() == 0) return address_in(slots_.size() - 1);
  const Span span = reach(view);
  const std::intptr_t before = reinterpret_cast<std::intptr_t>(view.data) - span.start;
  const auto* const first = static_cast<const std::byte*>(view.data) - before;
  slot.constant.assign(first, first + span.length);
  return address_in(slots_.size() - 1, before);
}

void* Program::Slots::address_for(const void* placeholder) const {
  const std::uintptr_t offset = offset_of(placeholder);
  return static_cast<std::byte*>(memory[offset / slot_bytes]) + offset % slot_bytes;
}

void Program::replay(const Run& run) const {
  Slots slots{{run.operands.begin(), run.operands.end()}, run.device};
  slots.memory.resize(slots_.size());
  for (std::size_t i = 0; i < results_.size(); ++i) slots.memory[results_[i]] = run.results[i];
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    const Slot& slot = slots_[i];
    if (!slot.constant.empty()) slots.memory[i] = const_cast<std::byte*>(slot.constant.data());
    if (slots.memory[i] == nullptr && slot.bytes > 0) slots.memory[i] = run.allocate(slot.bytes);
  }
  for (const auto& step : steps_) step(slots, {.stream = run.stream, .allocate = run.allocate});
}

void Program::spoil(const Run& run) const {
  for (std::size_t i = 0; i < results_.size(); ++i) {
    const Slot& slot = slots_[results_[i]];
    if (results_[i] >= run.operands.size() && slot.bytes > 0)
      std::memset(run.results[i], slot.dtype == DType::boolean ? 0 : 0xFF, slot.bytes);
  }
}

}  // namespace hotloop::python

// Library calls that are recorded once, and replayed later with no Python. This is how a call gets
// inside a program that XLA has compiled.
//
// The package's ordinary function runs on *placeholders*: arrays with a shape, a type and a device,
// whose address only names a slot. So the arguments are read and checked by the same code as in a
// plain call. Each library call that it makes becomes a step, and a replay gives the slots memory:
//
//   an operand or a result    from the caller of the replay
//   a host array              the program's own copy
//   any other                 scratch memory
#pragma once

#include <functional>
#include <span>
#include <tuple>

#include "array.hpp"
#include "core/rehearsal.hpp"

namespace hotloop::python {

/// Says which arrays an argument of a step holds: `of(argument, visit)` calls `visit(part...)` with
/// the parts that are arrays or hold some. Each options struct has one beside its binding.
template <class T>
struct ArraysIn;

template <class T>
  requires std::is_arithmetic_v<T>
struct ArraysIn<T> {
  static void of(T, auto) {}
};

template <class T>
struct ArraysIn<std::optional<T>> {
  static void of(std::optional<T>& given, auto visit) {
    if (given) visit(*given);
  }
};

template <class T>
struct ArraysIn<std::vector<T>> {
  static void of(std::vector<T>& list, auto visit) {
    for (T& each : list) visit(each);
  }
};

template <>
struct ArraysIn<Number> {
  static void of(Number& number, auto visit) { visit(number.array); }
};

template <class Use, class T>
void for_each_view(const Use& use, T& argument) {
  if constexpr (std::is_same_v<T, View> || std::is_same_v<T, MutableView>) {
    use(argument);
  } else {
    ArraysIn<T>::of(argument, [&](auto&... parts) { (for_each_view(use, parts), ...); });
  }
}

class Program {
 public:
  /// One replay's memory. `allocate` serves for scratch on the device, until the replay's end.
  struct Run {
    std::span<void* const> operands;
    std::span<void* const> results;
    Device device;
    Stream stream;
    std::function<void*(std::size_t)> allocate;
  };

  /// Calls `function()`, which makes a placeholder for each operand and then does the work. It
  /// returns the placeholders that hold the results.
  Program(int gpu, const nb::callable& function);

  /// The program that this thread is recording, if the array is one of its placeholders.
  static Program* of(const Array& array);
  static Array placeholder(const Dims& shape, DType dtype);

  /// Adds the step `operation(arguments..., context)`, once it has passed its checks.
  template <class Operation, class... Arguments>
  void record(Operation operation, const Arguments&... arguments) {
    {
      const WithoutGil unlocked;
      rehearse([&](const Context& context) { std::invoke(operation, arguments..., context); });
    }
    record_unchecked(operation, arguments...);
  }

  template <class Operation, class... Arguments>
  void record_unchecked(Operation operation, const Arguments&... arguments) {
    std::tuple kept(stored(arguments)...);
    visit(kept, [&](auto& view) { view.data = adopt(view); });
    steps_.emplace_back([=](const Slots& slots, const Context& context) {
      auto own = kept;
      visit(own, [&](auto& view) {
        view.data = slots.address_for(view.data);
        if (view.device.is_cuda()) view.device = slots.device;
      });
      std::apply([&](const auto&... each) { std::invoke(operation, each..., context); }, own);
    });
  }

  void replay(const Run& run) const;

  /// For after a replay on the CPU has failed. It fills the results with NaN, or for integers -1,
  /// except for those that are operands too.
  void spoil(const Run& run) const;

 private:
  struct Slot {
    std::size_t bytes;
    DType dtype;
    std::vector<std::byte> constant = {};
  };

  struct Slots {
    std::vector<void*> memory;
    Device device;

    void* address_for(const void* placeholder) const;
  };

  static const auto& stored(const auto& argument) { return argument; }
  static MutableView stored(const Array& array) { return array.view; }

  static void visit(auto& arguments, const auto& use) {
    std::apply([&](auto&... each) { (for_each_view(use, each), ...); }, arguments);
  }

  /// The placeholder's address for a view. A host array is copied into a new slot.
  void* adopt(const View& view);

  Device device_;
  std::vector<Slot> slots_;
  std::vector<std::size_t> results_;
  std::vector<std::function<void(const Slots&, const Context&)>> steps_;
};

}  // namespace hotloop::python

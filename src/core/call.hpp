// One call of an operation: it checks the arguments, finds the workspace and picks the back end.
//
//   Call call("rows.gather");
//   call.reads("ids", ids).dtype({DType::int32, DType::int64});
//   call.writes("out", out).shape(expected);
//   call.run(context, Gather{...});  // Calls the overload run(backend, job, arena).
#pragma once

#include <array>
#include <initializer_list>
#include <list>
#include <span>

#include "core/arena.hpp"
#include "core/backend.hpp"
#include "core/config.hpp"
#include "core/fault.hpp"
#include "core/gpu.hpp"
#include "core/text.hpp"
#include "hotloop/core.hpp"

namespace hotloop {

/// An array argument. Each check throws, or returns the argument for the next check.
struct Argument {
  const char* operation = nullptr;
  const char* name = nullptr;
  View view{nullptr, DType::uint8, {}, {}};
  bool written = false;

  const Argument& dtype(std::initializer_list<DType> allowed) const;
  const Argument& indices() const { return dtype({DType::int32, DType::int64}); }
  const Argument& rank(int least, int most, const char* axes) const;
  const Argument& rank(int exactly, const char* axes) const { return rank(exactly, exactly, axes); }
  const Argument& shape(const Dims& expected) const;
  const Argument& contiguous_rows() const;
  const Argument& dense() const;
};

/// Outside Call, whose own `run` would hide the overloads in the job's namespace.
template <class Backend, class Job>
void run_backend(const Backend& backend, const Job& job, Arena& arena) {
  run(backend, job, arena);
}

class Call {
 public:
  explicit Call(const char* operation) : operation_(operation) {}

  /// The first array sets the device. Each one after it must share that device, and may overlap an
  /// earlier one only if neither is written. The exception is `may_replace`, an earlier argument's
  /// name: the new array may be exactly that one.
  const Argument& reads(const char* name, const View& view) { return add(name, view, false, {}); }
  const Argument& writes(const char* name, const MutableView& view,
                         const char* may_replace = nullptr) {
    return add(name, view, true, may_replace);
  }

  /// The same checks, for one of a list of arrays that is too long to keep. It must come last.
  void check(const Argument& argument, const char* may_replace = nullptr) const;

  template <class Exception = ValueError, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw Exception(text(operation_, ": ", parts...));
  }

  /// Runs host work that uses standard containers, whose failure to allocate becomes MemoryError.
  template <class Work>
  auto on_heap(const Work& work) const {
    try {
      return work();
    } catch (const std::bad_alloc&) {
      fail<MemoryError>("out of memory on cpu");
    }
  }

  const char* operation() const { return operation_; }
  Device device() const { return device_; }

  /// For operations that must wait for the device.
  void refuse_capture(Stream stream) const;

  /// For operations on an object's own memory: a graph that captures the call keeps it allocated.
  template <class State>
  void keep_for_graph(const Context& context, const std::shared_ptr<State>& state) const {
    if (device_.is_cuda() && context.stream != nullptr)
      gpu::keep_for_graph(device_.index, context.stream, state);
  }

  /// The size of what the job's back end takes from its arena.
  template <class Job>
  std::size_t workspace_bytes(const Job& job) const {
    Arena sizer;
    with_backend(nullptr, [&](auto backend) { run_backend(backend, job, sizer); });
    return sizer.bytes();
  }

  /// Runs the job's back end to size its workspace, then again with the memory.
  template <class Job>
  void run(const Context& context, const Job& job) const {
    if (device_.is_cuda()) gpu::release_kept();
    with_backend(context.stream, [&](auto backend) { size_and_run(backend, context, job); });
  }

  /// The same for a job that has no other back end. The arrays must be on a GPU.
  template <class Job>
  void run_on_gpu(const Context& context, const Job& job) const {
    gpu::release_kept();
    const gpu::Scope scope(device_.index);
    size_and_run(scope.backend(context.stream), context, job);
  }

  /// The context's workspace, checked; or else memory that lasts as long as `borrowed`.
  void* find_workspace(const Context& context, std::size_t bytes, Buffer& borrowed) const;

 private:
  /// A call with more arrays than this allocates for the rest.
  static constexpr std::size_t inline_arguments = 16;

  /// Room for an argument, which costs nothing until it is used.
  union Slot {
    Slot() {}
    Argument argument;
  };

  template <class Backend, class Job>
  void size_and_run(const Backend& backend, const Context& context, const Job& job) const {
    if (device_.is_cuda()) warn_of_unreported_fault(device_.index);
    Arena sizer;
    run_backend(backend, job, sizer);
    Buffer borrowed;
    Arena arena(find_workspace(context, sizer.bytes(), borrowed));
    run_backend(backend, job, arena);
  }

  template <class Body>
  void with_backend(Stream stream, const Body& body) const {
    if (device_.is_cuda()) {
      const gpu::Scope scope(device_.index);  // Throws in a build without CUDA.
      if constexpr (config::cuda) body(scope.backend(stream));
      return;
    }
    const Isa chosen = chosen_isa();
    const auto offer = [&]<Isa isa>(Cpu<isa> cpu) {
      if constexpr (config::isas[static_cast<int>(isa)]) {
        if (isa == chosen) body(cpu);
      }
    };
    offer(Cpu<Isa::baseline>{threads()});
    offer(Cpu<Isa::avx2>{threads()});
    offer(Cpu<Isa::avx512>{threads()});
  }

  template <class Visit>
  void for_each_argument(const Visit& visit) const {
    for (std::size_t i = 0; i < inline_count_; ++i) visit(inline_[i].argument);
    for (const Argument& argument : overflow_) visit(argument);
  }

  const Argument& add(const char* name, const View& view, bool written, const char* may_replace);

  const char* operation_;
  Device device_;
  std::size_t inline_count_ = 0;
  Slot inline_[inline_arguments];
  std::list<Argument> overflow_;  ///< A list, since callers hold references to its elements.
};

}  // namespace hotloop

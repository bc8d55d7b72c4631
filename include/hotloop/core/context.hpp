// The last argument of every operation: which stream to run on, and where to find scratch memory.
#pragma once

#include <cstddef>
#include <functional>

#include "hotloop/core/view.hpp"

struct CUstream_st;

namespace hotloop {

/// A cudaStream_t, without CUDA's headers. Null is the legacy default stream.
using Stream = CUstream_st*;

/// Scratch memory on the arrays' device, at any alignment. It serves one call at a time, and its
/// contents mean nothing before or after. An operation `f` that needs some has an `f_workspace`
/// that returns the size; on the CPU that size may grow with the thread count.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
  Device device = {};
};

struct Context {
  /// GPU work is enqueued here. CPU calls ignore it and are complete when they return.
  Stream stream = nullptr;

  /// If given, it must be large enough. If not, the call uses `allocate`.
  Workspace workspace = {};

  /// For programs with a caching allocator: called at most once a call, for scratch memory on the
  /// arrays' device that stays valid until the enqueued work is done. If this is empty too, the
  /// call takes memory from the heap or from a stream-ordered pool, and gives it back.
  std::function<void*(std::size_t bytes)> allocate = {};
};

}  // namespace hotloop

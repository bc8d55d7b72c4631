// The light passes between an operation's real kernels, such as listing ids, written once for both
// devices. A pass is a struct whose `operator()(begin, end)` does those items. A CPU thread is
// given thousands at a time, and a GPU thread one.
#pragma once

#include <cstring>

#include "core/backend.hpp"
#include "core/cuda/fault.hpp"
#include "core/gpu.hpp"
#include "core/parallel.hpp"

namespace hotloop {

template <Isa isa, class Pass>
void each(Cpu<isa> cpu, int64_t count, const Pass& pass) {
  run_pieces(
      cpu.threads, count, grain_for(sizeof(int64_t)),
      [](const void* erased, Piece piece) {
        // A copy, so that the compiler knows that the pass's own stores leave its fields alone.
        const Pass own = *static_cast<const Pass*>(erased);
        own(piece.begin, piece.end);
      },
      &pass, nullptr, Order::by_shares);
}

/// A .cu file includes cuda/each.cuh, and instantiates this for the pass.
template <class Pass>
void each(const Cuda& gpu, int64_t count, const Pass& pass);

/// For a pass whose items are the elements of rows: calls `visit(row, column)` for each.
template <class Visit>
HOTLOOP_INLINE void for_each_element(int64_t begin, int64_t end, int64_t width, Visit visit) {
  int64_t row = begin / width, column = begin - row * width;
  for (int64_t i = begin; i < end; ++i) {
    visit(row, column);
    if (++column == width) ++row, column = 0;
  }
}

template <Isa isa>
void clear(Cpu<isa> cpu, void* memory, int64_t bytes) {
  parallel_for(cpu.threads, bytes, 16 * grain_for(16), [=](Piece piece) {
    std::memset(static_cast<char*>(memory) + piece.begin, 0, piece.end - piece.begin);
  });
}

inline void clear(const Cuda& gpu, void* memory, int64_t bytes) {
  if (bytes > 0) gpu::clear(gpu, memory, bytes);
}

/// How a pass reports a bad index. On the CPU, which has checked them all first, it does nothing;
/// nor does one that is left empty.
struct Reporter {
  gpu::FaultReporter on_gpu = {};

  Reporter() = default;
  template <Isa isa>
  Reporter(Cpu<isa>, const FaultSite&) {}
  Reporter(const Cuda& gpu, const FaultSite& site) : on_gpu(gpu::fault_reporter(gpu, site)) {}

  HOTLOOP_INLINE void report([[maybe_unused]] int64_t position, [[maybe_unused]] int64_t value,
                             [[maybe_unused]] int64_t limit) const {
#ifdef __CUDA_ARCH__
    if (on_gpu.record != nullptr) on_gpu.report(position, value, limit);
#endif
  }
};

}  // namespace hotloop

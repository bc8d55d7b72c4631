// Batches of jobs that are alike, for kernels that are written for one.
//
// A GPU runs a whole batch in the launches of one item. Each grid is repeated along y, once for
// each item (see Cuda::batch), and a pointer that differs between items moves by blockIdx.y when it
// is used. A CPU runs the items as separate jobs, so there the item is always 0.
#pragma once

#include "core/arena.hpp"
#include "core/gpu.hpp"

namespace hotloop {

HOTLOOP_INLINE int64_t batch_item() {
#ifdef __CUDA_ARCH__
  return blockIdx.y;
#else
  return 0;
#endif
}

/// An array of which each item has its own. It serves as a pointer, but must reach a kernel whole:
/// on the host it stands for the first item's.
template <class T>
struct PerItem {
  T* first = nullptr;
  int64_t stride = 0;  ///< In elements.

  HOTLOOP_INLINE T* get() const { return first + batch_item() * stride; }
  HOTLOOP_INLINE operator T*() const { return get(); }

  /// What lies `offset` elements into each item's array, as a type that is no larger.
  template <class Part>
  PerItem<Part> part(int64_t offset) const {
    return {first != nullptr ? reinterpret_cast<Part*>(first + offset) : nullptr,
            stride * int64_t{sizeof(T)} / int64_t{sizeof(Part)}};
  }
};

template <class T>
PerItem<T> take_each(Arena& arena, int64_t count) {
  const int64_t stride = arena.batch > 1 ? round_up(count, 64) : count;  // Keeps the alignment.
  return {arena.take<T>(arena.batch * stride), stride};
}

template <class T>
void clear_each(const Cuda& gpu, PerItem<T> arrays) {
  gpu::clear(gpu, arrays.first, gpu.batch * arrays.stride * sizeof(T));
}

}  // namespace hotloop

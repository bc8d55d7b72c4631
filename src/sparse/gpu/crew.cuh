// A crew is some blocks that work together on one right-hand side, or on several side by side. It
// may be one block, or the whole GPU.
//
// With a width of 8, each group of 8 neighbouring lanes is one member, and its lanes have the 8
// columns. Vectors are interleaved to match, so a member's loads fill whole sectors, and its lanes
// share all that they read of the plan and the factors.
//
//     lane      0  1  2  3  4  5  6  7 |  8  9 10 ...
//     member    0                      |  1
//     column    0  1  2  3  4  5  6  7 |  0  1  2 ...
#pragma once

#include "core/cuda/signals.cuh"

namespace hotloop::sparse {

/// A crew's width is `wide_crew` or 1.
inline constexpr int wide_shift = 3;
inline constexpr int wide_crew = 1 << wide_shift;

/// What a reduction may combine.
struct alignas(16) Partial {
  double room[4];
};

class Crew {
 public:
  /// `partials` has room for each column of each block, and `arrivals` starts at 0.
  __device__ Crew(int blocks, int width, unsigned long long* arrivals, Partial* partials)
      : blocks_(blocks),
        block_(static_cast<int>(blockIdx.x % blocks)),
        shift_(width == 1 ? 0 : wide_shift),
        arrivals_(arrivals),
        partials_(partials) {}

  __device__ int width() const { return 1 << shift_; }
  __device__ int column() const { return gpu::Block::rank() & (width() - 1); }

  __device__ int members() const { return blocks_ * gpu::Block::size() >> shift_; }
  __device__ int member() const {
    return (block_ * gpu::Block::size() + gpu::Block::rank()) >> shift_;
  }
  __device__ int members_in_warp() const { return gpu::warp_size >> shift_; }
  __device__ int member_in_warp() const { return gpu::Warp::rank() >> shift_; }

  /// Neighbouring warps are in different blocks, so that a few tasks get a multiprocessor each.
  __device__ int warps() const { return blocks_ * gpu::Block::warps(); }
  __device__ int warp() const { return gpu::Block::warp() * blocks_ + block_; }

  __device__ gpu::Reach reach() const {
    return blocks_ == 1 ? gpu::Reach::block : gpu::Reach::device;
  }
  __device__ void sync() const { blocks_ == 1 ? __syncthreads() : gpu::meet(arrivals_, blocks_); }

  /// Runs body(crew), which ends with a barrier. Unless `needs_all`, that crew is only the first
  /// block.
  template <class Body>
  __device__ void narrowed_unless(bool needs_all, Body body) const {
    if (needs_all && blocks_ > 1) return body(*this);
    if (block_ == 0) body(Crew(1, width(), nullptr, nullptr));
    if (blocks_ > 1) sync();
  }

  /// Combines a value over the members, column by column. T{} must change nothing.
  template <class T, class Combine>
  __device__ T reduce(T value, Combine combine) const {
    static_assert(sizeof(T) <= sizeof(Partial));
    value = over_block(value, combine);
    if (blocks_ == 1) return value;
    T* const partials = reinterpret_cast<T*>(partials_);
    if (gpu::Block::rank() < width()) partials[block_ * width() + column()] = value;
    sync();
    value = {};
    for (int i = gpu::Block::rank(); i < blocks_ * width(); i += gpu::Block::size())
      value = combine(value, partials[i]);
    sync();
    return over_block(value, combine);
  }

 private:
  template <class T, class Combine>
  __device__ T over_warp(T value, Combine combine) const {
#pragma unroll 1
    for (int distance = width(); distance < gpu::warp_size; distance *= 2)
      value = combine(value, gpu::shuffle(value, gpu::Warp::rank() ^ distance));
    return value;
  }

  template <class T, class Combine>
  __device__ T over_block(T value, Combine combine) const {
    T* const of_warp = reinterpret_cast<T*>(shared_partials());
    value = over_warp(value, combine);
    __syncthreads();  // The previous reduction may still be reading.
    if (member_in_warp() == 0) of_warp[gpu::Block::warp() * width() + column()] = value;
    __syncthreads();
    value = {};
    for (int i = gpu::Warp::rank(); i < gpu::Block::warps() * width(); i += gpu::warp_size)
      value = combine(value, of_warp[i]);
    return over_warp(value, combine);
  }

  // Reductions borrow the start of the dynamic shared memory, which substitutions use between them.
  __device__ static Partial* shared_partials() { return gpu::dynamic_shared<Partial>(); }

  int blocks_;
  int block_;
  int shift_;
  unsigned long long* arrivals_;
  Partial* partials_;
};

}  // namespace hotloop::sparse

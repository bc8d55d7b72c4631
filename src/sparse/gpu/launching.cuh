// Divides a GPU into crews, and gives each its memory. An engine's Factors class says what it
// needs:
//
//   most_threads, least_blocks    the launch bounds of its kernels
//   least_threads                 the smallest block that is worth having more of
//   repays_width(gpu, columns)    whether so many right-hand sides are quicker side by side
//   useful_warps(plan, width)     how many one crew can keep busy
//   shared_bytes(width)           for each warp
//   scratch_size(plan)            the numbers that substituting needs, for each column
//   counters(plan)                and the counters
#pragma once

#include "sparse/frontal/gpu/substitution.cuh"
#include "sparse/gpu/crew_team.cuh"
#include "sparse/lockstep/kept_slots.cuh"

namespace hotloop::sparse {

/// Calls body(T{}, type_identity<Factors>{}) for the job's type and engine.
template <class Body>
void with_factors(const Solve& job, Body body) {
  with_number(job.dtype, [&]<class T>(T number) {
    if (job.plan.engine == Engine::frontal)
      return body(number, std::type_identity<TiledFactors<T>>{});
    body(number, std::type_identity<KeptSlots<T>>{});
  });
}

/// The shape of a crew's blocks, and how many of those one crew can use and the GPU can run.
struct BlockShape {
  int threads;
  std::size_t shared_bytes;
  int useful;
  int resident;
};

template <class Factors, class Kernel>
BlockShape block_shape(const Cuda& gpu, Kernel* kernel, const Uploaded& plan, int width,
                       int64_t most_warps = gpu::largest_block / gpu::warp_size) {
  const std::size_t bytes = max_of(Factors::shared_bytes(width), width * sizeof(Partial));
  const int64_t useful = max_of<int64_t>(Factors::useful_warps(plan, width), 1);
  const auto room = static_cast<int64_t>(gpu.shared_bytes / bytes);
  const int64_t warps =
      std::min({useful, room, most_warps, int64_t{Factors::most_threads / gpu::warp_size}});
  const auto threads = static_cast<int>(warps * gpu::warp_size);
  const int resident = gpu::resident_blocks(gpu, kernel, threads, warps * bytes);
  return {threads, warps * bytes, static_cast<int>(min_of<int64_t>(useful / warps, resident)),
          resident};
}

template <class T, class Factors>
class Crews {
 public:
  /// There are as many as there are `jobs`, if they fit on the GPU and in the workspace. Each gets
  /// `spare_size` numbers beyond what the engine needs.
  Crews(const Uploaded& plan, BlockShape shape, int blocks, int width, int64_t jobs,
        int64_t spare_size, Arena& arena)
      : shape_(shape),
        blocks_(blocks),
        vector_size_((int64_t{plan.matrix.n} + 1) * width),
        scratch_size_(Factors::scratch_size(plan) * width),
        stride_(round_up(vector_size_ + scratch_size_ + spare_size, line)),
        counters_size_(round_up<int64_t>(Factors::counters(plan), line)),
        count_(std::min({jobs, int64_t{shape.resident / blocks},
                         ceil_div(most_workspace_bytes, stride_ * int64_t{sizeof(T)})})),
        numbers_(arena.take<T>(count_ * stride_)),
        counters_(arena.take<int32_t>(count_ * counters_size_)),
        arrivals_(arena.take<unsigned long long>(blocks > 1 ? count_ * line : 0)),
        partials_(arena.take<Partial>(blocks > 1 ? count_ * blocks * wide_crew : 0)) {}

  template <class Kernel, class... Arguments>
  void launch(const Cuda& gpu, Kernel* kernel, const Arguments&... arguments) const {
    if (blocks_ > 1) gpu::clear(gpu, arrivals_, count_ * line * sizeof *arrivals_);
    gpu::launch(gpu, kernel, {count_ * blocks_, shape_.threads, shape_.shared_bytes, blocks_ > 1},
                arguments..., *this);
  }

  __device__ int64_t count() const { return count_; }
  __device__ int64_t number() const { return blockIdx.x / blocks_; }

  __device__ Crew crew(int width) const {
    return {blocks_, width, arrivals_ + number() * line,
            partials_ + number() * blocks_ * wide_crew};
  }

  __device__ CrewMemory<T> memory(int width) const {
    T* const own = numbers_ + number() * stride_;
    return {own + width, own + vector_size_, counters_ + number() * counters_size_};
  }

  __device__ T* spare() const {
    return numbers_ + number() * stride_ + vector_size_ + scratch_size_;
  }

 private:
  // This many of anything keep two crews out of each other's cache lines.
  static constexpr int64_t line = 32;

  BlockShape shape_;
  int blocks_;
  int64_t vector_size_;
  int64_t scratch_size_;
  int64_t stride_;
  int64_t counters_size_;
  int64_t count_;
  T* numbers_;
  int32_t* counters_;
  unsigned long long* arrivals_;
  Partial* partials_;
};

}  // namespace hotloop::sparse

// The lockstep engine's factors in global memory, and a crew's substitution with them (see
// gpu/crew_team.cuh). The slots are only read, so any number of crews may share them.
#pragma once

#include "sparse/gpu/crew_team.cuh"
#include "sparse/lockstep/interpreter.cuh"

namespace hotloop::sparse {

template <class T>
class KeptSlots {
 public:
  static constexpr int most_threads = gpu::largest_block;
  static constexpr int least_threads = 2 * gpu::warp_size;
  static constexpr int least_blocks = 1;

  HOTLOOP_INLINE static int64_t size(const Uploaded& plan) {
    return 2 * (zero_slots + int64_t{plan.structure.slots()});
  }

  /// Where a matrix's memory begins, with the slot of zeros.
  __device__ static Slot<T>* storage(const Solve& job, int64_t matrix) {
    return reinterpret_cast<Slot<T>*>(static_cast<T*>(job.kept) + matrix * size(job.plan));
  }

  // A program's steps are mostly one block's work, so until there are more right-hand sides than
  // blocks, each is quicker alone.
  static bool repays_width(const Cuda& gpu, int64_t columns) {
    return columns > gpu.multiprocessors;
  }

  static int64_t useful_warps(const Uploaded& plan, int width) {
    constexpr int64_t entries_per_warp = 256;
    return ceil_div(plan.fill * width, entries_per_warp);
  }

  static std::size_t shared_bytes(int) { return 0; }
  static int64_t scratch_size(const Uploaded&) { return 0; }
  static int64_t counters(const Uploaded&) { return 0; }

  __device__ KeptSlots(const Solve& job, int64_t matrix)
      : job_(job), matrix_(matrix), slots_(storage(job, matrix) + zero_slots) {}

  __device__ T inverse_pivot(int32_t pivot) const { return slots_[pivot].lower; }

  __device__ void substitute(const Crew& crew, const CrewMemory<T>& memory) const {
    const Interleaved vector{slots_, memory.vector + crew.column(), crew.width()};
    if (crew.member() == 0) vector[none] = {};  // Padding reads it.
    crew.sync();
    const Substitution substitution(job_, slots_, vector);
    const Schedule& schedule = job_.plan.schedule;
    if (job_.plan.matrix.blocks == 1) {
      run(crew, schedule.wide.forward, [&](const auto& instruction, int32_t target) {
        substitution.forward(instruction, target);
      });
      run(crew, schedule.wide.backward, [&](const auto& instruction, int32_t target) {
        substitution.backward(instruction, target);
      });
      return;
    }
    run(crew, schedule.by_blocks[job_.transposed() ? 1 : 0],
        [&](const auto& instruction, int32_t target) {
          if (instruction.has(is_forward)) return substitution.forward(instruction, target);
          substitution.subtract(instruction, target, [&](int32_t at) {
            if (!instruction.has(is_coupling)) return substitution.in_upper(at);
            return at == none ? T{} : entry_of<T>(job_, matrix_, at);
          });
        });
  }

 private:
  struct Interleaved {
    const Slot<T>* slots;
    T* column;
    int width;

    __device__ T& operator[](int32_t pivot) const { return column[int64_t{pivot} * width]; }
    __device__ Slot<T> with_inverse(int32_t pivot) const {
      return {slots[pivot].lower, (*this)[pivot]};
    }
  };

  // A barrier of several blocks takes about as long as one block takes to give each of its warps
  // this many bundles. A program whose steps are smaller is left to the first block.
  static constexpr int turns_per_barrier = 3;

  template <class Body>
  __device__ static void run(const Crew& crew, const Program<int32_t>& program, Body body) {
    const bool is_broad = int64_t{program.size} * crew.width() >
                          int64_t{program.steps} * gpu::Block::warps() * turns_per_barrier;
    crew.narrowed_unless(is_broad, [&](const Crew& runners) { execute(program, runners, body); });
  }

  const Solve& job_;
  const int64_t matrix_;
  const Slot<T>* const slots_;
};

}  // namespace hotloop::sparse

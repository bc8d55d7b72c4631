// The lockstep engine's factors in global memory, and a crew's substitution with them (see
// gpu/crew_team.cuh). The slots are only read, so any number of crews may share them.
#pragma once

#include "sparse/gpu/crew_team.cuh"
#include "sparse/lockstep/interpreter.cuh"

namespace hotloop::sparse {

template <class T>
class KeptSlots {
 public:
  // With more threads, what is fetched early would not fit in their registers.
  static constexpr int most_threads = sizeof(T) < 16 ? 1024 : 512;
  static constexpr int least_threads = 2 * gpu::warp_size;
  static constexpr int least_blocks = 1;
  static constexpr int in_flight = 3;

  HOTLOOP_INLINE static int64_t size(const Uploaded& plan) {
    return 2 * (zero_slots + int64_t{plan.structure.slots()});
  }

  /// Where a matrix's memory begins, with the slot of zeros.
  __device__ static Slot<T>* storage(const Solve& job, int64_t matrix) {
    return reinterpret_cast<Slot<T>*>(static_cast<T*>(job.kept) + matrix * size(job.plan));
  }

  // Side by side, they take about three times as long as one does. So until each multiprocessor has
  // several, they are quicker apart.
  static bool repays_width(const Cuda& gpu, int64_t columns) {
    return columns > 2 * gpu.multiprocessors;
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
    const auto vector = [column = memory.vector + crew.column(), width = crew.width()](
                            int32_t pivot) -> T& { return column[int64_t{pivot} * width]; };
    if (crew.member() == 0) vector(none) = {};  // Padding reads it.
    crew.sync();
    const Schedule& schedule = job_.plan.schedule;
    const int passes = job_.plan.matrix.blocks == 1 ? 2 : 1;
#pragma unroll 1
    for (int pass = 0; pass < passes; ++pass) {
      const Program<int32_t>& program = passes == 1 ? schedule.by_blocks[job_.transposed() ? 1 : 0]
                                        : pass == 0 ? schedule.wide.forward
                                                    : schedule.wide.backward;
      const bool is_broad = int64_t{program.size} * crew.width() >
                            int64_t{program.steps} * gpu::Block::warps() * turns_per_barrier;
      crew.narrowed_unless(is_broad, [&](const Crew& runners) {
        execute(
            program, runners,
            [&](const auto& instruction, int32_t target, const Constants& constants) {
              vector(target) = applied(instruction, vector(target), constants, vector);
            },
            [&](const auto& instruction) { return constants_of(instruction); });
      });
    }
  }

 private:
  // A barrier of several blocks takes about as long as one block takes to give each of its warps
  // this many bundles. A program whose steps are smaller is left to the first block.
  static constexpr int turns_per_barrier = 3;

  // What an instruction reads apart from the vector. Going forward, each term has an inverted
  // pivot. Otherwise the first is the target's.
  struct Constants {
    T entries[instruction_terms];
    T inverses[instruction_terms];
  };

  __device__ Constants constants_of(const Instruction<int32_t>& instruction) const {
    const bool goes_forward = instruction.has(is_forward);
    const T* const half = &half_of(slots_, 0, goes_forward == job_.transposed());
    Constants constants{};
#pragma unroll
    for (int number = 0; number < instruction_terms; ++number) {
      const Term<int32_t> term = instruction.term(number);
      if (!instruction.has(is_coupling)) constants.entries[number] = half[2 * int64_t{term.in_row}];
      if (goes_forward || number == 0)
        constants.inverses[number] =
            inverse_pivot(goes_forward ? term.diagonal : instruction.word(target_word));
    }
    if (!instruction.has(is_coupling)) return constants;
#pragma unroll
    for (int number = 0; number < instruction_terms; ++number) {
      if (const int32_t source = instruction.term(number).in_row; source != none)
        constants.entries[number] = entry_of<T>(job_, matrix_, source);
    }
    return constants;
  }

  template <class Vector>
  __device__ T applied(const Instruction<int32_t>& instruction, T element,
                       const Constants& constants, Vector vector) const {
    const T sum = less_terms(element, instruction, [&](int number) {
      const Term<int32_t> term = instruction.term(number);
      T entry = constants.entries[number];
      if (instruction.has(is_forward)) entry = entry * constants.inverses[number];
      return Product<T>{entry, vector(term.diagonal)};
    });
    return instruction.has(is_last) ? sum * constants.inverses[0] : sum;
  }

  const Solve& job_;
  const int64_t matrix_;
  const Slot<T>* const slots_;
};

}  // namespace hotloop::sparse

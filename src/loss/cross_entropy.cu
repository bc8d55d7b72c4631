// A team (a warp for short rows, else a block) takes one row in two passes of 16-byte vectors, with
// the unaligned ends peeled off. The first keeps a running maximum and sum. The second writes the
// gradient, going backwards so that it starts on what L2 still holds. No softmax is ever stored.
// Memory sees one write and between one and two reads, and bandwidth is the bound.
#include "core/cuda/fault.hpp"
#include "core/cuda/ptx.cuh"
#include "core/cuda/team.cuh"
#include "loss/cross_entropy.hpp"

namespace hotloop::loss {
namespace {

constexpr int most_threads = 1024;
// More vectors in flight hide more latency, but a block of 1,024 has only 64 registers a thread.
constexpr int vectors_in_flight = 4;
// Up to here a warp takes the row, and needs no barriers.
constexpr int64_t most_warp_row_bytes = 4096;

// Sixteen bytes of a row, as floats.
template <class T>
struct Vector {
  static constexpr int size = sizeof(uint4) / sizeof(T);
  float values[size];

  __device__ explicit Vector(uint4 bits) {
    T stored[size];
    memcpy(stored, &bits, sizeof bits);
#pragma unroll
    for (int i = 0; i < size; ++i) values[i] = widen(stored[i]);
  }

  // Taken without widening, so that the vectors in flight stay packed in their registers.
  __device__ static float max(uint4 bits) {
    if constexpr (std::is_same_v<T, float>) {
      const auto four = bits_as<float4>(bits);
      return fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w));
    } else {
      const uint32_t pair =
          gpu::max_bfloat16(gpu::max_bfloat16(bits.x, bits.y), gpu::max_bfloat16(bits.z, bits.w));
      return fmaxf(bits_as<float>(pair << 16), bits_as<float>(pair & 0xFFFF0000));
    }
  }

  __device__ uint4 bits() const {
    if constexpr (std::is_same_v<T, float>) {
      return bits_as<uint4>(*this);
    } else {
      return {gpu::pack_bfloat16(values[0], values[1]), gpu::pack_bfloat16(values[2], values[3]),
              gpu::pack_bfloat16(values[4], values[5]), gpu::pack_bfloat16(values[6], values[7])};
    }
  }
};

// A row as aligned vectors, and the few loose elements on either side of them.
template <class T>
struct PeeledRow {
  const T* elements;
  int64_t head;
  int64_t vectors;
  int loose;

  __device__ PeeledRow(const T* row, int64_t length) : elements(row) {
    const auto misalignment = -reinterpret_cast<uintptr_t>(row) % sizeof(uint4);
    head = lesser<int64_t>(misalignment / sizeof(T), length);
    vectors = (length - head) / Vector<T>::size;
    loose = static_cast<int>(length - vectors * Vector<T>::size);
  }

  __device__ const uint4* body() const { return reinterpret_cast<const uint4*>(elements + head); }
  __device__ int64_t loose_column(int i) const {
    return i < head ? i : i + vectors * Vector<T>::size;
  }
};

template <class Team, class T>
__device__ Softmax scan(const PeeledRow<T>& row) {
  Softmax mine;
  if (Team::rank() < row.loose) {
    const float logit = widen(row.elements[row.loose_column(Team::rank())]);
    mine.max = fmaxf(mine.max, logit);
    mine.sum = gpu::fast_exp(logit - mine.max);
  }
  for (int64_t first = Team::rank(); first < row.vectors;
       first += vectors_in_flight * Team::size()) {
    constexpr uint32_t masked = sizeof(T) == 4 ? 0xFF800000 : 0xFF80FF80;  // -inf
    uint4 loaded[vectors_in_flight];
#pragma unroll
    for (int k = 0; k < vectors_in_flight; ++k) {
      const int64_t i = first + k * Team::size();
      loaded[k] = i < row.vectors ? __ldcg(row.body() + i) : uint4{masked, masked, masked, masked};
    }
    float max = mine.max;
#pragma unroll
    for (const uint4 bits : loaded) max = fmaxf(max, Vector<T>::max(bits));
    float sum = 0;  // Apart from the running sum, which would swallow small terms.
#pragma unroll
    for (const uint4 bits : loaded) {
#pragma unroll
      for (const float logit : Vector<T>(bits).values) sum += gpu::fast_exp(logit - max);
    }
    mine = {max, mine.sum * gpu::fast_exp(mine.max - max) + sum};
  }
  const float max = Team::reduce(mine.max, gpu::Max{});
  return {max, Team::reduce(mine.sum * gpu::fast_exp(mine.max - max), gpu::Sum{})};
}

// gradient = factor * exp(logit - max). A thread writes only columns that it has just read, so the
// two rows may be one.
template <class Team, class T>
__device__ void write_softmax(const PeeledRow<T>& row, float max, float factor, T* gradient) {
  T* const body = gradient + row.head;
  const bool aligned = reinterpret_cast<uintptr_t>(body) % sizeof(uint4) == 0;
  for (int64_t last = row.vectors - 1 - Team::rank(); last >= 0;
       last -= vectors_in_flight * Team::size()) {
    uint4 loaded[vectors_in_flight];
#pragma unroll
    for (int k = 0; k < vectors_in_flight; ++k) {
      // Neither the logits nor the gradient are wanted again: both are marked to leave L2 first.
      if (const int64_t i = last - k * Team::size(); i >= 0) loaded[k] = __ldcs(row.body() + i);
    }
#pragma unroll
    for (int k = 0; k < vectors_in_flight; ++k) {
      const int64_t i = last - k * Team::size();
      if (i < 0) break;
      Vector<T> vector(loaded[k]);
#pragma unroll
      for (float& value : vector.values) value = factor * gpu::fast_exp(value - max);
      const uint4 bits = vector.bits();
      if (aligned) {
        __stcs(reinterpret_cast<uint4*>(body) + i, bits);
      } else {
        memcpy(body + i * Vector<T>::size, &bits, sizeof bits);
      }
    }
  }
  if (Team::rank() < row.loose) {
    const int64_t column = row.loose_column(Team::rank());
    gradient[column] = narrow<T>(factor * gpu::fast_exp(widen(row.elements[column]) - max));
  }
}

template <class Team, class T>
__device__ void fill(T* gradient, int64_t length, float value) {
  for (int64_t i = Team::rank(); i < length; i += Team::size()) gradient[i] = narrow<T>(value);
}

template <class Team, class T>
__global__ void __launch_bounds__(most_threads)
    process_rows(const __grid_constant__ CrossEntropy job, const int64_t* counted,
                 float* row_losses, gpu::FaultReporter faults) {
  const int64_t row = Team::number();
  if (row >= job.rows()) return;
  const int64_t target = job.targets[row];
  T* const gradient = job.gradient.at<T>(row);
  const bool leader = Team::rank() == 0;

  if (const bool bad = job.is_bad(target); bad || job.is_ignored(target)) {
    const float value = bad ? not_a_number<float> : 0;
    if (!(bad && job.in_place)) fill<Team>(gradient, job.classes, value);
    if (leader) job.row_loss(row_losses, row) = value;
    if (leader && bad) faults.report(row, target, job.classes);
    return;
  }

  const PeeledRow<T> logits(job.logits.at<T>(row), job.classes);
  const float target_logit = widen(logits.elements[target]);
  const float scale = job.gradient_scale(counted != nullptr ? *counted : 0);
  const Softmax softmax = scan<Team>(logits);
  Team::sync();  // In place, every read of the first pass must come before any write.
  write_softmax<Team>(logits, softmax.max, scale / softmax.sum, gradient);
  Team::sync();  // The target's entry is written twice, and this one must land last.
  if (leader) {
    gradient[target] = narrow<T>(softmax.target_gradient(target_logit, scale));
    job.row_loss(row_losses, row) = softmax.loss(target_logit);
  }
}

__global__ void __launch_bounds__(most_threads)
    count_rows(const __grid_constant__ CrossEntropy job, int64_t* counted) {
  int64_t count = 0;
  for (int64_t row = threadIdx.x; row < job.rows(); row += most_threads) {
    count += job.is_ignored(job.targets[row]) ? 0 : 1;
  }
  count = gpu::Block::reduce(count, gpu::Sum{});
  if (threadIdx.x == 0) *counted = count;
}

__global__ void __launch_bounds__(most_threads)
    reduce_rows(const __grid_constant__ CrossEntropy job, const int64_t* counted,
                const float* row_losses) {
  double total = 0;
  for (int64_t row = threadIdx.x; row < job.rows(); row += most_threads) total += row_losses[row];
  total = gpu::Block::reduce(total, gpu::Sum{}) * job.weight(counted != nullptr ? *counted : 0);
  if (threadIdx.x == 0) *job.loss.at<float>(0) = static_cast<float>(total);
}

}  // namespace

void run(const Cuda& gpu, const CrossEntropy& job, Arena& arena) {
  const Reduction reduction = job.options.reduction;
  int64_t* const counted = reduction == Reduction::mean ? arena.take<int64_t>(1) : nullptr;
  float* const row_losses = job.take_row_losses(arena);
  if (arena.sizing()) return;

  const gpu::FaultReporter faults = gpu::fault_reporter(gpu, cross_entropy_site);
  if (counted != nullptr) gpu::launch(gpu, count_rows, {1, most_threads}, job, counted);
  with_dtype<float, BFloat16>(job.dtype, [&]<class T>(T) {
    const int64_t row_bytes = job.classes * int64_t{sizeof(T)};
    if (row_bytes <= most_warp_row_bytes) {
      gpu::launch(gpu, process_rows<gpu::Warp, T>, gpu::grid_for(job.rows() * gpu::warp_size), job,
                  counted, row_losses, faults);
    } else {
      // Large blocks mean few rows in progress, which is what keeps them in L2 between the passes.
      const int64_t wanted = ceil_div(row_bytes, 2 * vectors_in_flight * sizeof(uint4));
      const auto threads =
          static_cast<int>(lesser<int64_t>(round_up(wanted, gpu::warp_size), most_threads));
      gpu::launch(gpu, process_rows<gpu::Block, T>, {job.rows(), threads}, job, counted, row_losses,
                  faults);
    }
  });
  if (reduction != Reduction::none) {
    gpu::launch(gpu, reduce_rows, {1, most_threads}, job, counted, row_losses);
  }
}

}  // namespace hotloop::loss

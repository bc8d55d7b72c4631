// nll_backward on a dense array. Its gradient needs nothing of a whole row, so the array is taken
// as one run of aligned 16-byte vectors, whatever the rows' length. A vector may span several rows:
//
//   row       0  0  0  0  0  1  1  1 | 1  1  2  2  2  2  2  3
//   thread    0                      | 1
//
// A thread takes a few vectors, a block's width apart, and loads each while it works on the one
// before. Bandwidth is the bound.
#include "loss/cross_entropy/rows.cuh"

namespace hotloop::loss {
namespace {

// With more, the division that finds a thread's first row counts for less, and a small array has
// fewer threads.
constexpr int vectors_per_thread = 4;

// So that columns fit in 32 bits, with room for a step.
constexpr int64_t most_classes = 1 << 30;

/// Where a vector starts.
struct Place {
  int64_t row;
  int column;
};

// Of the vector's elements, only `count` are in the array.
template <class T>
__device__ uint4 gradient_of(const RowsLaunch& launch, uint4 bits, int count, Place at,
                             float scale) {
  const CrossEntropy& job = launch.job;
  // These count from the vector's start: where the current row ends, and where its target is.
  int end = -at.column;
  int hot = 0;
  bool bad = false;
  const auto enter_row = [&] {
    const int64_t target = job.targets.listed(at.row);
    bad = job.is_bad(target);
    if (bad && end >= 0 && job.site != nullptr) launch.faults.report(at.row, target, job.classes);
    hot = bad ? -1 : end + static_cast<int>(target);
    end += static_cast<int>(job.classes);
    ++at.row;
  };
  const auto gradient = [&](float z, int k) {
    return scale * gpu::fast_exp(z) - (k == hot ? scale : 0);
  };

  enter_row();
  Logits<vector_length<T>> some = unpack<T>(bits);
  if (end >= vector_length<T> && !bad) {
#pragma unroll
    for (int k = 0; k < vector_length<T>; ++k) some.values[k] = gradient(some.values[k], k);
    return pack<T>(some);
  }
#pragma unroll
  for (int k = 0; k < vector_length<T>; ++k) {
    if (k > 0 && k == end && k < count) enter_row();
    float& z = some.values[k];
    z = !bad ? gradient(z, k) : job.in_place ? z : not_a_number<float>;
  }
  return pack<T>(some);
}

// `step` is how far a thread's next vector is from its last.
template <class T>
__global__ void __launch_bounds__(gpu::usual_block, 5)
    exponentiate_vectors(const __grid_constant__ RowsLaunch launch, Place step) {
  constexpr int width = vector_length<T>;
  const CrossEntropy& job = launch.job;
  const int64_t first =
      (gpu::Block::number() * vectors_per_thread * gpu::usual_block + gpu::Block::rank()) * width;
  // The elements from this thread's vector to the array's end, as far as that matters.
  auto left = static_cast<int>(min_of(job.rows() * job.classes - first, most_classes));
  const auto* in = reinterpret_cast<const uint4*>(static_cast<const T*>(job.logits.data) + first);
  auto* out = reinterpret_cast<uint4*>(static_cast<T*>(job.out.data) + first);
  const auto load = [&](const uint4* from, int count) {
    if (count >= width) return __ldcs(from);
    T values[width];
#pragma unroll
    for (int k = 0; k < width; ++k)
      values[k] = k < count ? reinterpret_cast<const T*>(from)[k] : T{};
    uint4 bits;
    memcpy(&bits, values, sizeof bits);
    return bits;
  };

  uint4 next = load(in, left);
  const auto scale = static_cast<float>(job.scale.get());
  Place at{first / job.classes, static_cast<int>(first % job.classes)};
#pragma unroll 1
  for (int turn = 1; turn <= vectors_per_thread && left > 0; ++turn) {
    const uint4 bits = next;
    const int later = left - gpu::usual_block * width;
    if (turn < vectors_per_thread) next = load(in += gpu::usual_block, later);
    const uint4 gradient = gradient_of<T>(launch, bits, left, at, scale);
    if (left >= width) {
      *out = gradient;
    } else {
      T values[width];
      memcpy(values, &gradient, sizeof values);
#pragma unroll
      for (int k = 0; k < width; ++k) {
        if (k < left) reinterpret_cast<T*>(out)[k] = values[k];
      }
    }
    out += gpu::usual_block;
    left = later;
    at = {at.row + step.row, at.column + step.column};
    if (at.column >= job.classes) at = {at.row + 1, at.column - static_cast<int>(job.classes)};
  }
}

template <class Void>
bool is_flat(const Strided<Void>& rows, int64_t row_bytes) {
  return rows.layout.is_even() && rows.layout.even_stride() == row_bytes &&
         reinterpret_cast<uintptr_t>(rows.data) % sizeof(uint4) == 0;
}

}  // namespace

bool launch_on_vectors(const Cuda& gpu, const RowsLaunch& launch) {
  const CrossEntropy& job = launch.job;
  const int64_t row_bytes = job.classes * size_of(job.dtype);
  if (job.classes == 0 || job.classes > most_classes || !job.targets.source.layout.is_even() ||
      !is_flat(job.logits, row_bytes) || !is_flat(job.out, row_bytes))
    return false;
  with_gpu_type(job.dtype, [&]<class T>(T) {
    constexpr int stride = gpu::usual_block * vector_length<T>;
    const int64_t blocks = ceil_div(job.rows() * job.classes, stride * vectors_per_thread);
    gpu::launch(gpu, exponentiate_vectors<T>, {blocks, gpu::usual_block}, launch,
                Place{stride / job.classes, static_cast<int>(stride % job.classes)});
  });
  return true;
}

}  // namespace hotloop::loss

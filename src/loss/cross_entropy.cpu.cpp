// A thread takes whole rows, and a row goes by in blocks that stay in L1. The first pass finds a
// block's maximum and keeps exp(z - that) in scratch; the second rescales the scratch into the
// gradient. Memory sees one read and one write, and each element costs one exponential.
#include "loss/cross_entropy.hpp"

#include "core/parallel.hpp"
#include "core/simd/exp.hpp"
#include "core/simd/row.hpp"

namespace hotloop::loss {
namespace {

// Longer blocks spend less on reductions; shorter ones keep each float32 sum accurate.
constexpr int64_t block_length = 512;

struct Scratch {
  float* exponentials;  // [classes]
  float* maxima;        // [blocks]: the row's maximum up to and including each block.
};

template <class T>
Softmax exponentiate(const T* logits, int64_t classes, Scratch scratch) {
  Softmax softmax;
  double sum = 0;
  for (int64_t start = 0; start < classes; start += block_length) {
    const T* block = logits + start;
    const int64_t length = lesser(block_length, classes - start);
    simd::Vec<float> maxima = simd::broadcast(softmax.max);
    simd::for_each_vector<float>(
        length, [&](auto at) { maxima = greater(maxima, at.load(block, -infinity<float>)); });
    const float max = simd::max(maxima);

    simd::Vec<float> sums{};
    simd::for_each_vector<float>(length, [&](auto at) {
      // Memory would otherwise stand idle through the arithmetic.
      __builtin_prefetch(reinterpret_cast<const char*>(block + at.index) + simd::prefetch_bytes);
      const auto exponentials = simd::exp_nonpositive(at.load(block, -infinity<float>) - max);
      at.store(scratch.exponentials + start, exponentials);
      sums += exponentials;
    });
    if (max > softmax.max) sum *= exp(double{softmax.max} - max);
    sum += simd::sum(sums);
    softmax.max = scratch.maxima[start / block_length] = max;
  }
  softmax.sum = static_cast<float>(sum);
  return softmax;
}

template <class T>
float process_row(const CrossEntropy& job, int64_t row, float scale, Scratch scratch) {
  const int64_t target = job.targets[row];
  const T* logits = job.logits.at<T>(row);
  T* gradient = job.gradient.at<T>(row);
  if (job.is_ignored(target)) {
    if (job.classes > 0) __builtin_memset(gradient, 0, job.classes * sizeof(T));
    return 0;
  }

  const float target_logit = widen(logits[target]);
  const Softmax softmax = exponentiate(logits, job.classes, scratch);
  for (int64_t start = 0; start < job.classes; start += block_length) {
    const float shift = scratch.maxima[start / block_length] - softmax.max;
    const float factor = scale / softmax.sum * expf(shift);
    simd::for_each_vector<float>(lesser(block_length, job.classes - start), [=](auto at) {
      at.store(gradient + start, factor * at.load(scratch.exponentials + start));
    });
  }
  gradient[target] = narrow<T>(softmax.target_gradient(target_logit, scale));
  return softmax.loss(target_logit);
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const CrossEntropy& job, Arena& arena) {
  const int64_t grain = grain_for(job.classes * int64_t{sizeof(float)});
  const int64_t padded = round_up(job.classes, simd::cache_line);
  const int64_t stride = padded + round_up(ceil_div(job.classes, block_length), simd::cache_line);
  auto* const scratch = arena.take<float>(workers_for(cpu.threads, job.rows(), grain) * stride);
  float* const row_losses = job.take_row_losses(arena);
  if (arena.sizing()) return;

  check_indices(cpu.threads, cross_entropy_site, job.targets, job.classes,
                [&](int64_t target) { return job.is_bad(target); });
  int64_t counted = 0;
  for (int64_t row = 0; row < job.rows(); ++row)
    counted += job.is_ignored(job.targets[row]) ? 0 : 1;
  const float scale = job.gradient_scale(counted);

  with_dtype<float, BFloat16>(job.dtype, [&]<class T>(T) {
    parallel_for(cpu.threads, job.rows(), grain, [&](Piece piece) {
      float* mine = scratch + piece.worker * stride;
      for (int64_t row = piece.begin; row < piece.end; ++row) {
        job.row_loss(row_losses, row) = process_row<T>(job, row, scale, {mine, mine + padded});
      }
    });
  });

  if (job.options.reduction == Reduction::none) return;
  double total = 0;
  for (int64_t row = 0; row < job.rows(); ++row) total += row_losses[row];
  *job.loss.at<float>(0) = static_cast<float>(total * job.weight(counted));
}

}  // namespace hotloop::loss

// A block tallies one chunk for a tile of experts: threads down the tokens and across the experts
// for the probabilities, and integer atomics in shared memory for the listings. One block then adds
// the chunks in order. The probabilities are read once, and at usual sizes launches are the bound.
#include <bit>

#include "core/cuda/fault.hpp"
#include "core/cuda/team.cuh"
#include "loss/balance.hpp"

namespace hotloop::loss {
namespace {

constexpr int threads = 1024;
// Loads that a thread has in flight, and adds in float32 before they join its float64 sum.
constexpr int run_length = 8;

struct Tallies {
  float* probability;  // [parts, experts]
  uint32_t* listings;
  ChunkTotals* totals;  // [parts]; null if every token counts and there is one part.
  int64_t chunks;
  int shift;  // A tile has 2^shift experts.
};

// The sum over the threads that have the same place in a tile, given to the first of them.
template <class T>
__device__ T column_sum(T value, int shift) {
  __shared__ T parts[threads];
  for (int distance = 1 << shift; distance < gpu::warp_size; distance *= 2)
    value += __shfl_xor_sync(~0U, value, distance);
  __syncthreads();  // The previous sum may still be reading.
  parts[threadIdx.x] = value;
  __syncthreads();
  const int step = greater(1 << shift, gpu::warp_size);
  if (gpu::Block::rank() < 1 << shift) {
#pragma unroll 4
    for (int i = gpu::Block::rank() + step; i < threads; i += step) value += parts[i];
  }
  return value;
}

template <class T>
__global__ void __launch_bounds__(threads)
    tally(const __grid_constant__ LoadBalance job, const Tallies tallies) {
  __shared__ uint32_t listings[threads];
  const Tokens& tokens = job.tokens;
  const int rank = gpu::Block::rank();
  const int width = 1 << tallies.shift;
  const auto tiles =
      static_cast<uint32_t>(greater<int64_t>((tokens.experts + width - 1) >> tallies.shift, 1));
  const int64_t part = blockIdx.x / tiles;
  const int64_t first_expert = int64_t{blockIdx.x % tiles} * width;
  const auto [begin, end] = job.range(part, tallies.chunks);
  listings[rank] = 0;
  __syncthreads();

  const int64_t expert = first_expert + (rank & (width - 1));
  const int depth = threads >> tallies.shift;
  double probability = 0;
  for (int64_t first = begin + (rank >> tallies.shift); first < end && expert < tokens.experts;
       first += run_length * depth) {
    T loaded[run_length];
#pragma unroll
    for (int i = 0; i < run_length; ++i)
      loaded[i] = job.probs.at<T>(lesser(first + i * depth, end - 1))[expert];
    float run = 0;
#pragma unroll
    for (int i = 0; i < run_length; ++i) {
      if (first + i * depth < end && tokens.counts(first + i * depth)) run += widen(loaded[i]);
    }
    probability += run;
  }

  // Neighbouring threads take a token's slots, up to a power of two.
  const int slot_shift =
      32 - __clz(static_cast<int>(lesser<int64_t>(greater<int64_t>(job.k, 1), threads)) - 1);
  ChunkTotals totals{};
  for (int64_t token = begin + (rank >> slot_shift); token < end; token += threads >> slot_shift) {
    if (!tokens.counts(token)) continue;
    const int first_slot = rank & ((1 << slot_shift) - 1);
    for (int64_t slot = first_slot; slot < job.k; slot += 1 << slot_shift) {
      const int64_t place = job.listed(token, slot) - first_expert;
      if (place >= 0 && place < width) atomicAdd(&listings[place], 1);
    }
    if (first_slot > 0) continue;
    totals.counted += 1;
    if (job.z_loss != 0) totals.squares += static_cast<const float*>(job.squares)[token];
  }

  probability = column_sum(probability, tallies.shift);
  if (rank < width && expert < tokens.experts) {
    tallies.probability[part * tokens.experts + expert] = static_cast<float>(probability);
    tallies.listings[part * tokens.experts + expert] = listings[rank];
  }
  if (first_expert > 0 || tallies.totals == nullptr) return;
  totals.counted = tokens.mask.data != nullptr ? column_sum(totals.counted, 0)
                                               : greater<int64_t>(end - begin, 0);
  if (job.z_loss != 0) totals.squares = column_sum(totals.squares, 0);
  if (rank == 0) tallies.totals[part] = totals;
}

// Threads go down the chunks, and across a tile of the entries [sequence, expert].
__global__ void __launch_bounds__(threads)
    add_tallies(const __grid_constant__ LoadBalance job, const Tallies tallies, int shift,
                gpu::FaultReporter faults) {
  const Tokens& tokens = job.tokens;
  const int rank = gpu::Block::rank();
  const int64_t entries = tokens.sequences() * tokens.experts;
  bool bad = false;
  for (int64_t i = rank; i < tokens.offsets.count; i += threads) {
    if (!tokens.is_bad_offset(i)) continue;
    faults.report(i, tokens.offsets[i], 0);
    bad = true;
  }
  const double poison = __syncthreads_or(bad) != 0 ? not_a_number<double> : 0;

  double loss = poison;
  for (int64_t first = 0; first < entries; first += 1 << shift) {
    const int64_t entry = lesser(first + (rank & ((1 << shift) - 1)), entries - 1);
    const int64_t sequence = tokens.sequences() == 1 ? 0 : entry / tokens.experts;
    double probability = poison;
    uint64_t listings = 0;
    double counted = 0;
#pragma unroll 8
    for (int64_t chunk = rank >> shift; chunk < tallies.chunks; chunk += threads >> shift) {
      const int64_t part = sequence * tallies.chunks + chunk;
      const int64_t place = entry + (part - sequence) * tokens.experts;
      probability += tallies.probability[place];
      listings += tallies.listings[place];
      counted += tallies.totals != nullptr ? tallies.totals[part].counted : tokens.count;
    }
    probability = column_sum(probability, shift);
    const double listed = column_sum(static_cast<double>(listings), shift) + poison;
    counted = column_sum(counted, shift);
    if (rank < 1 << shift && first + rank < entries)
      loss += job.finish<float>(entry, listed, probability, counted);
  }

  ChunkTotals all{};
  if (job.counted != nullptr) {
    for (int64_t part = rank; part < tokens.sequences() * tallies.chunks; part += threads)
      all = {all.counted + tallies.totals[part].counted,
             all.squares + tallies.totals[part].squares};
    all = {column_sum(all.counted, 0), column_sum(all.squares, 0)};
  }
  loss = column_sum(loss, 0);
  if (rank == 0) job.finish_loss<float>(loss, all.squares, all.counted);
}

// A few lanes or a warp to a token.
template <class T>
__global__ void spread_slope(const __grid_constant__ BalanceBackward job, int shift) {
  const Tokens& tokens = job.tokens;
  const int64_t token = gpu::thread_number() >> shift;
  if (token >= tokens.count) return;
  const float* const slope =
      static_cast<const float*>(job.slope) + tokens.sequence_of(token) * tokens.experts;
  const bool counts = tokens.counts(token);
  const auto scale = static_cast<float>(job.scale.get());
  T* const out = job.out.at<T>(token);
#pragma unroll 4
  for (int i = gpu::Block::rank() & ((1 << shift) - 1); i < tokens.experts; i += 1 << shift)
    out[i] = narrow<T>(counts ? scale * __ldg(slope + i) : 0);
}

int shift_for(int64_t count, int64_t most) {
  return std::bit_width(static_cast<uint64_t>(lesser(greater<int64_t>(count, 1), most) - 1));
}

}  // namespace

void run(const Cuda& gpu, const LoadBalance& job, Arena& arena) {
  const Tokens& tokens = job.tokens;
  const int64_t parts = tokens.sequences() * job.chunks();
  // With one chunk, only narrow tiles can spread the work.
  Tallies tallies{static_cast<float*>(job.mean_prob), static_cast<uint32_t*>(job.fraction), nullptr,
                  job.chunks(), shift_for(tokens.experts, job.in_outputs ? 8 : threads)};
  if (!job.in_outputs) {
    tallies.probability = arena.take<float>(parts * tokens.experts);
    tallies.listings = arena.take<uint32_t>(parts * tokens.experts);
    tallies.totals = arena.take<ChunkTotals>(parts);
  }
  if (arena.sizing()) return;
  const int64_t tiles = greater<int64_t>(ceil_div(tokens.experts, 1 << tallies.shift), 1);
  with_gpu_type(job.dtype, [&]<class T>(T) {
    gpu::launch(gpu, tally<T>, {parts * tiles, threads}, job, tallies);
  });
  gpu::launch(
      gpu, add_tallies, {1, threads}, job, tallies,
      shift_for(tokens.sequences() * tokens.experts, threads),
      tokens.offsets.count > 0 ? gpu::fault_reporter(gpu, *tokens.site) : gpu::FaultReporter{});
}

void run(const Cuda& gpu, const BalanceBackward& job, Arena& arena) {
  if (arena.sizing()) return;
  const int shift = shift_for(job.tokens.experts, gpu::warp_size);
  with_gpu_type(job.dtype, [&]<class T>(T) {
    gpu::launch(gpu, spread_slope<T>, gpu::grid_for(job.tokens.count << shift), job, shift);
  });
}

}  // namespace hotloop::loss

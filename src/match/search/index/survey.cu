// What a GPU learns of a bank's ties when it makes the bank. A filter cannot rule out a key that
// ties with a winner, so banks that are full of ties would otherwise be swept in float32.
//
// Exact copies are found by sorting the keys by a hash. Clusters are found by measuring a sample of
// the pairs. Neither changes any result, only how much work a search does.
#include <algorithm>
#include <vector>

#include "core/atomic.hpp"
#include "core/sort.hpp"
#include "match/search/exact/rounding.hpp"
#include "match/search/index/filter.cuh"

namespace hotloop::match {
namespace {

using Warp = gpu::Warp;

// The sample must show a share of tight pairs as small as this. With fewer, rescoring them costs
// less than the two further products of a split.
constexpr int sampled_pairs = 8192;
constexpr int one_tight_pair_in = 256;

// The words are in the order of the ids, which a stable sort keeps among copies.
__global__ void hash_keys(const __grid_constant__ Bank bank, uint64_t* words) {
  const int64_t slot = Warp::number();
  if (slot >= bank.size) return;
  const float* const key = bank.key(slot);
  uint64_t hash = 0;
  for (int c = Warp::rank(); c < bank.width; c += Warp::size())
    hash += scramble(static_cast<uint64_t>(c) << 32 | bits_as<uint32_t>(key[c]));
  hash = Warp::reduce(hash, gpu::Sum{});
  if (Warp::rank() == 0) words[bank.ids[slot]] = hash << 32 | slot;
}

// Flags each sorted key that has the bits of the one before.
__global__ void find_copies(const __grid_constant__ Bank bank, const uint64_t* words,
                            bool* copies) {
  const int64_t i = Warp::number();
  if (i >= bank.size) return;
  bool is_copy = i > 0 && words[i] >> 32 == words[i - 1] >> 32;
  if (is_copy) {
    const float* const own = bank.key(static_cast<uint32_t>(words[i]));
    const float* const other = bank.key(static_cast<uint32_t>(words[i - 1]));
    for (int c = Warp::rank(); c < bank.width; c += Warp::size())
      is_copy &= bits_as<uint32_t>(own[c]) == bits_as<uint32_t>(other[c]);
  }
  is_copy = __all_sync(~0U, is_copy) != 0;
  if (Warp::rank() == 0) copies[i] = is_copy;
}

// Another key with the same hash may break a run of copies, which only makes the counts too low.
__global__ void count_runs(const __grid_constant__ Bank bank, const uint64_t* words,
                           const bool* copies, uint32_t* most) {
  const int64_t i = gpu::thread_number();
  if (i >= bank.slots) return;
  uint32_t count = 0;
  while (i < bank.size && count < most_neighbours && copies[i - count]) ++count;
  bank.earlier_copies[i < bank.size ? static_cast<uint32_t>(words[i]) : i] = count;
  if (count > __ldcg(most)) atomic_raise(most, count);
}

__global__ void measure_pairs(const __grid_constant__ Bank bank, double* squared_distances) {
  const uint64_t draw = scramble(Warp::number());
  const float* const a = bank.key(static_cast<uint32_t>(draw) % bank.size);
  const float* const b = bank.key((draw >> 32) % bank.size);
  double sum = 0;
  for (int c = Warp::rank(); c < bank.width; c += Warp::size())
    sum += (double{a[c]} - b[c]) * (double{a[c]} - b[c]);
  sum = Warp::reduce(sum, gpu::Sum{});
  if (Warp::rank() == 0) squared_distances[Warp::number()] = sum;
}

struct Scratch {
  SortBuffers sorted;
  bool* copies;
  uint32_t* most;

  Scratch(const Cuda& gpu, Arena& arena, int32_t size)
      : sorted(take_sort_buffers(gpu, arena, size)),
        copies(arena.take<bool>(size)),
        most(arena.take<uint32_t>(1)) {}
};

}  // namespace

void count_copies(const Cuda& gpu, Bank& bank) {
  Arena sizer;
  Scratch scratch(gpu, sizer, bank.size);
  const Buffer memory(Device::cuda(gpu.device), sizer.bytes(), gpu.stream);
  Arena arena(memory.data());
  scratch = Scratch(gpu, arena, bank.size);

  const gpu::Grid warps = gpu::grid_for(int64_t{bank.size} * gpu::warp_size);
  gpu::clear(gpu, scratch.most, sizeof *scratch.most);
  gpu::launch(gpu, hash_keys, warps, bank, scratch.sorted.words);
  sort(gpu, scratch.sorted, 32);
  gpu::launch(gpu, find_copies, warps, bank, scratch.sorted.words, scratch.copies);
  gpu::launch(gpu, count_runs, gpu::grid_for(bank.slots), bank, scratch.sorted.words,
              scratch.copies, scratch.most);
  gpu::copy(gpu, &bank.most_copies, scratch.most, sizeof bank.most_copies);
  gpu::wait(gpu);
}

bool has_tight_clusters(const Cuda& gpu, const Bank& bank, float split_rounding) {
  if (bank.size <= slot_group) return false;  // One round takes them all.
  std::vector<double> distances(sampled_pairs);
  const Buffer memory(Device::cuda(gpu.device), sampled_pairs * sizeof(double), gpu.stream);
  gpu::launch(gpu, measure_pairs, gpu::grid_for(sampled_pairs * gpu::warp_size), bank,
              static_cast<double*>(memory.data()));
  gpu::copy(gpu, distances.data(), memory.data(), memory.bytes());
  gpu::wait(gpu);
  std::erase_if(distances, [](double distance) { return !is_finite(distance); });
  double mean = 0;
  for (const double distance : distances) mean += distance / static_cast<double>(distances.size());

  // Take a cluster whose squared distances are a share s of the mean. A query's scores in it spread
  // over about s / sqrt(width) of the mean, or for dot over sqrt(s / width). They are told apart if
  // that is more than the relative error.
  const auto blurred_below = [&](double error) {
    const double share = error * square_root(static_cast<double>(bank.width));
    return mean * (bank.metric == Metric::dot ? share * share : share);
  };
  const double least = blurred_below(split_rounding / 2);
  const double most = blurred_below(2 * usual_residue + split_rounding);
  const auto is_tight = [&](double distance) { return distance > least && distance < most; };
  return std::ranges::count_if(distances, is_tight) * one_tight_pair_in > sampled_pairs;
}

}  // namespace hotloop::match

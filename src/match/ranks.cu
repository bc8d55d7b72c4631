// The masked values are listed in the order of their pixels, for all channels at once, and sorted
// as lists whose length only the device knows. Then a thread for each rank writes its pixel. The
// map is copied once, and each masked value moves about a dozen times; the sort is the bound.
#include "core/cuda/fault.hpp"
#include "core/cuda/sort_lists.hpp"
#include "core/cuda/team.cuh"
#include "match/ranks.hpp"

namespace hotloop::match {
namespace {

constexpr int block_threads = 256;
constexpr int group = 8;  // Channels that share a look at the mask.

// Each block adds up the counts of the bands before its own, so there must not be too many.
constexpr int32_t most_bands = 1024;

struct Listing {
  Masked values;
  MutableMap out;  // Gets a copy, unless it is null.
  gpu::Lists lists;
  int32_t band;
  uint32_t bands;
  uint32_t* in_band;

  Listing(const Cuda& gpu, Arena& arena, const Masked& values, const MutableMap& out)
      : values(values),
        out(out),
        lists(gpu, arena, values.map.channels, values.map.pixels()),
        band(round_up(values.map.pixels() / most_bands + 1, block_threads)),
        bands(greater(ceil_div(values.map.pixels(), band), 1)),
        in_band(arena.take<uint32_t>(bands)) {}

  __device__ Ranked ranked(int64_t channel) const {
    return Ranked{lists.words + channel * lists.room, *lists.length}.without_nans();
  }
};

__global__ void count_masked(const __grid_constant__ Listing listing) {
  const Map& map = listing.values.map;
  const auto first = static_cast<int32_t>(blockIdx.x * listing.band);
  uint32_t count = 0;
  for (int32_t pixel = first + gpu::Block::rank();
       pixel < lesser(first + listing.band, map.pixels()); pixel += block_threads)
    count += listing.values.mask(map.point(pixel)) ? 1 : 0;
  count = gpu::Block::reduce(count, gpu::Sum{});
  if (threadIdx.x == 0) listing.in_band[blockIdx.x] = count;
}

template <class T>
__global__ void __launch_bounds__(block_threads)
    list_values(const __grid_constant__ Listing listing) {
  const Map& map = listing.values.map;
  const uint32_t band = blockIdx.x % listing.bands;
  const int64_t first_channel = int64_t{blockIdx.x / listing.bands} * group;
  const auto channels = static_cast<int>(lesser<int64_t>(map.channels - first_channel, group));
  uint32_t listed = 0;
  const bool lists_any = listing.in_band[band] > 0;
  if (lists_any || band + 1 == listing.bands) {
    for (uint32_t i = threadIdx.x; i < band; i += block_threads) listed += listing.in_band[i];
    listed = gpu::Block::reduce(listed, gpu::Sum{});
  }

  const auto begin = static_cast<int32_t>(band * listing.band);
  for (int32_t first = begin; first < lesser(begin + listing.band, map.pixels());
       first += block_threads) {
    const int32_t pixel = first + gpu::Block::rank();
    const Point p = map.point(lesser(pixel, map.pixels() - 1));
    T values[group];
#pragma unroll
    for (int k = 0; k < group; ++k)
      values[k] = k < channels ? map.at<T>(first_channel + k, p) : T{};
    const bool masked = lists_any && pixel < map.pixels() && listing.values.mask(p);
    const auto [before, all] =
        lists_any ? gpu::Block::running_sum(masked ? 1U : 0) : gpu::Block::RunningSum<uint32_t>{};
    uint64_t* const words =
        listing.lists.words + first_channel * listing.lists.room + listed + before;
    listed += all;
#pragma unroll
    for (int k = 0; k < group; ++k) {
      if (k >= channels || pixel >= map.pixels()) continue;
      if (listing.out.data != nullptr) listing.out.at<T>(first_channel + k, p) = values[k];
      if (masked) words[k * listing.lists.room] = word_of(values[k], pixel);
    }
  }
  if (blockIdx.x + 1 == listing.bands && threadIdx.x == 0) *listing.lists.length = listed;
}

void sort_values(const Cuda& gpu, const Listing& listing) {
  gpu::launch(gpu, count_masked, {listing.bands, block_threads}, listing);
  with_ranked_type(listing.values.map.dtype, [&]<class T>(T) {
    gpu::launch(gpu, list_values<T>,
                {ceil_div(listing.values.map.channels, group) * listing.bands, block_threads},
                listing);
  });
  gpu::sort_by_high_half(gpu, listing.lists);
}

// A block for each channel. `changed` gets how many of its ranks have a new value.
__global__ void make_bins(const __grid_constant__ Remap job, const __grid_constant__ Listing source,
                          Bin* bins, int64_t* changed, gpu::FaultReporter faults) {
  const int64_t channel = blockIdx.x;
  uint64_t total = 0;
  bool bad = job.ends.are_bad(channel);
  for (int bin = gpu::Block::rank(); bin < job.bins; bin += block_threads) {
    total += job.count(channel, bin);
    bad |= Remap::is_bad(job.count(channel, bin));
  }
  total = gpu::Block::reduce(total, gpu::Sum{});
  bad = __syncthreads_or(bad) != 0;
  const int64_t values = total > 0 || bad ? source.ranked(channel).count : 0;
  uint64_t earlier = 0;
  for (int first = 0; first < job.bins && values > 0; first += block_threads) {
    const int bin = first + gpu::Block::rank();
    const auto [before, sum] =
        gpu::Block::running_sum<uint64_t>(bin < job.bins ? job.count(channel, bin) : 0);
    if (bin < job.bins)
      bins[channel * job.bins + bin] = bad ? Bin{0, not_a_number<double>, 0}
                                           : job.bin(channel, bin, earlier + before, total, values);
    earlier += sum;
  }
  if (threadIdx.x > 0) return;
  changed[channel] = values;
  if (!bad) return;
  if (job.ends.are_bad(channel)) return faults.report(channel, 0, 0);
  int bin = 0;
  while (!Remap::is_bad(job.count(channel, bin))) ++bin;
  faults.report(channel, job.count(channel, bin), 0);
}

// Each of `parts` blocks takes a run of a channel's ranks.
template <class Value>
__device__ void assign_ranks(const MutableMap& out, const Ranked& ranked, uint32_t parts,
                             Value value) {
  const auto count = static_cast<uint32_t>(ranked.count);
  const uint32_t length = round_up(ceil_div(count, parts), block_threads);
  const uint32_t begin = blockIdx.x % parts * length;
  for (uint32_t rank = begin + threadIdx.x; rank < lesser(begin + length, count);
       rank += block_threads)
    assign(out, blockIdx.x / parts, ranked.words[rank], value(rank));
}

__global__ void assign_bins(const __grid_constant__ Listing source, const Bin* all, int bins,
                            const int64_t* changed, uint32_t parts) {
  const int64_t channel = blockIdx.x / parts;
  assign_ranks(source.out, {source.lists.words + channel * source.lists.room, changed[channel]},
               parts, [&](int64_t rank) { return Bin::value(all + channel * bins, bins, rank); });
}

__global__ void assign_quantiles(const __grid_constant__ Listing source,
                                 const __grid_constant__ Listing reference, uint32_t parts) {
  const Ranked mine = source.ranked(blockIdx.x / parts);
  const Ranked theirs = reference.ranked(blockIdx.x / parts);
  if (theirs.count == 0) return;
  uint32_t key = 0;
  double value = 0;
  assign_ranks(source.out, mine, parts, [&](int64_t rank) {
    if (mine.key(rank) != key) value = MatchHistograms::value(mine, rank, theirs);
    key = mine.key(rank);
    return value;
  });
}

// Many, so that few channels are in progress at once, and their scattered writes meet in L2.
uint32_t parts_for(const Map& map) { return greater(map.pixels() / (8 * block_threads), 1); }

}  // namespace

void run(const Cuda& gpu, const Remap& job, Arena& arena) {
  const int64_t channels = job.out.channels;
  const Listing source(gpu, arena, job.source, job.out);
  Bin* const bins = arena.take<Bin>(channels * job.bins);
  auto* const changed = arena.take<int64_t>(channels);
  if (arena.sizing()) return;
  sort_values(gpu, source);
  gpu::launch(gpu, make_bins, {channels, block_threads}, job, source, bins, changed,
              gpu::fault_reporter(gpu, remap_site));
  const uint32_t parts = parts_for(job.source.map);
  gpu::launch(gpu, assign_bins, {channels * parts, block_threads}, source, bins, job.bins, changed,
              parts);
}

void run(const Cuda& gpu, const MatchHistograms& job, Arena& arena) {
  const Listing source(gpu, arena, job.source, job.out);
  const Listing reference(gpu, arena, job.reference, {});
  if (arena.sizing()) return;
  sort_values(gpu, source);
  sort_values(gpu, reference);
  const uint32_t parts = parts_for(job.source.map);
  gpu::launch(gpu, assign_quantiles, {job.out.channels * parts, block_threads}, source, reference,
              parts);
}

}  // namespace hotloop::match

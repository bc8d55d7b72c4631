// remap and match_histograms on a GPU, for all channels at once; ranks.hpp explains them.
//
// Each channel's values in the mask are first gathered into a list. Ties are ranked by position, so
// the list must keep the pixels' order. The pixels are therefore split into bands, which are
// counted before they are written. A warp takes one band in four channels.
//
//   read_mask          turns the mask into bits
//   count_values       counts each band's values
//   add_up_bands       finds where each band starts in the list, by a running sum
//   list_values        writes the lists, and copies the map to the output
//   sort_by_high_half  sorts them
//   assign_*           gives each rank's pixel its new value, with a thread for each
//
// After a ReLU half of a map is zero. Zeros are in order already, so they go after the other values
// and are not sorted (see Ranked). The sort, which reads or writes each of the rest a dozen times,
// is the bound.
#include "core/cuda/fault.hpp"
#include "core/cuda/sort_lists.hpp"
#include "core/cuda/team.cuh"
#include "match/histograms/ranks.hpp"

namespace hotloop::match {
namespace {

constexpr int block_threads = 256;

// A warp loads this many channels of a run of pixels at once. Longer runs suit DRAM better.
constexpr int group = 4;
constexpr int run_words = 4;
constexpr int32_t run_pixels = run_words * gpu::warp_size;

// More bands make more warps, but longer running sums.
constexpr int32_t most_bands = 2048;

// Counts of the values in the mask. `nonzeros` includes the negatives, and NaN is not counted.
struct ValueCounts {
  uint32_t nonzeros;
  uint32_t zeros;
  uint32_t negatives;

  template <class T>
  __device__ static ValueCounts of(T value, bool masked) {
    const auto number = [&] {
      if constexpr (std::is_integral_v<T>) {
        return static_cast<float>(value);
      } else {
        return widen(value);
      }
    }();
    return {masked && (number < 0 || number > 0), masked && number == 0, masked && number < 0};
  }
};

// One map's lists, and the memory that it takes to build them.
struct Listing {
  Masked values;
  MutableMap out;  // Gets a copy, unless it is null.
  gpu::Lists lists;
  int32_t band;  // How many pixels a band has.
  uint32_t bands;
  PerItem<uint32_t> mask_bits;
  PerItem<ValueCounts>
      of_band;  // [C, bands] The counts in each band; after add_up_bands, before it.
  PerItem<ValueCounts> of_channel;
  bool wide = false;

  Listing(const Cuda& gpu, Arena& arena, const Masked& values, const MutableMap& out)
      : values(values),
        out(out),
        lists(gpu, arena, arena.batch * values.map.channels, values.map.pixels()),
        band(round_up(values.map.pixels() / most_bands + 1, run_pixels)),
        bands(max_of(ceil_div(values.map.pixels(), band), 1)),
        mask_bits(take_each<uint32_t>(arena, int64_t{bands} * band / gpu::warp_size)),
        of_band(take_each<ValueCounts>(arena, values.map.channels * bands)),
        of_channel(take_each<ValueCounts>(arena, values.map.channels)) {
    with_real_type(values.map.dtype, [&]<class T>(T) { wide = is_wide<T>; });
  }

  // The lists of a whole batch are sorted together.
  __device__ int64_t list(int64_t channel) const {
    return batch_item() * values.map.channels + channel;
  }
  __device__ uint64_t* words(int64_t channel) const {
    return lists.words + list(channel) * lists.room;
  }

  __device__ Ranked ranked(int64_t channel) const {
    const auto [nonzeros, zeros, negatives] = of_channel[channel];
    return {words(channel), nonzeros + zeros, zeros, negatives, wide ? &values.map : nullptr,
            channel};
  }
};

__global__ void read_mask(const __grid_constant__ Listing listing) {
  const Map& map = listing.values.map;
  const int64_t pixel = gpu::thread_number();
  const bool masked = pixel < map.pixels() && listing.values.mask(map.point(pixel));
  const uint32_t bits = __ballot_sync(~0U, static_cast<int>(masked));
  if (gpu::Warp::rank() == 0) listing.mask_bits[gpu::Warp::number()] = bits;
}

// A warp's band of pixels, in a group of channels.
struct Band {
  const Listing& listing;
  int64_t first_channel = gpu::Warp::number() / listing.bands * group;
  int32_t number = static_cast<int32_t>(gpu::Warp::number() % listing.bands);
  int channels =
      static_cast<int>(min_of<int64_t>(listing.values.map.channels - first_channel, group));

  __device__ ValueCounts& value_counts(int k) const {
    return listing.of_band[(first_channel + k) * listing.bands + number];
  }

  // Calls `body(k, value, pixel, masked)` for channel k of each 32 pixels that have any in the
  // mask. All lanes call it together, so it may vote. If `copies`, the band is also copied to the
  // output.
  template <class T, class Body>
  __device__ void for_each_word(bool copies, Body body) const {
    const Map& map = listing.values.map;
    const int32_t end = min_of((number + 1) * listing.band, map.pixels());
    const T* const in = &map.at<T>(first_channel, {});
    T* const out = copies ? &listing.out.at<T>(first_channel, {}) : nullptr;
#pragma unroll 1
    for (int32_t first = number * listing.band; first < end; first += run_pixels) {
      struct alignas(16) Bits {
        uint32_t of[run_words];
      };
      const Bits bits = reinterpret_cast<const Bits*>(listing.mask_bits.get())[first / run_pixels];
      const auto pixel = [&](int n) { return first + n * gpu::warp_size + gpu::Warp::rank(); };
      const auto wanted = [&](int n, int k) { return k < channels && pixel(n) < end; };
      T values[run_words][group] = {};
#pragma unroll
      for (int n = 0; n < run_words; ++n) {
        if (!copies && bits.of[n] == 0) continue;
        const T* const from = in + map.offset(map.point(pixel(n)));
#pragma unroll
        for (int k = 0; k < group; ++k) {
          if (wanted(n, k)) values[n][k] = from[k * map.channel_stride];
        }
      }
#pragma unroll
      for (int n = 0; n < run_words; ++n) {
        if (copies) {
          T* const to = out + listing.out.offset(map.point(pixel(n)));
#pragma unroll
          for (int k = 0; k < group; ++k) {
            if (wanted(n, k)) to[k * listing.out.channel_stride] = values[n][k];
          }
        }
        if (bits.of[n] == 0) continue;
        const bool masked = (bits.of[n] >> gpu::Warp::rank() & 1) != 0;
#pragma unroll
        for (int k = 0; k < group; ++k) body(k, values[n][k], pixel(n), masked && k < channels);
      }
    }
  }
};

template <class T>
__global__ void __launch_bounds__(block_threads, 4)
    count_values(const __grid_constant__ Listing listing) {
  const Band band{listing};
  if (band.channels <= 0) return;
  ValueCounts mine[group] = {};
  band.for_each_word<T>(false, [&](int k, T value, int32_t, bool masked) {
    const ValueCounts one = ValueCounts::of(value, masked);
    mine[k] = {mine[k].nonzeros + one.nonzeros, mine[k].zeros + one.zeros,
               mine[k].negatives + one.negatives};
  });
#pragma unroll
  for (int k = 0; k < group; ++k) {
    const ValueCounts all{__reduce_add_sync(~0U, mine[k].nonzeros),
                          __reduce_add_sync(~0U, mine[k].zeros),
                          __reduce_add_sync(~0U, mine[k].negatives)};
    if (gpu::Warp::rank() == k && k < band.channels) band.value_counts(k) = all;
  }
}

// A block for each channel.
__global__ void __launch_bounds__(gpu::largest_block)
    add_up_bands(const __grid_constant__ Listing listing) {
  ValueCounts* const of_band = listing.of_band + gpu::Block::number() * listing.bands;
  const auto split = [](uint64_t both, uint32_t negatives) {
    return ValueCounts{static_cast<uint32_t>(both), static_cast<uint32_t>(both >> 32), negatives};
  };
  uint64_t earlier = 0;
  uint32_t negatives = 0;
  for (uint32_t first = 0; first < listing.bands; first += blockDim.x) {
    const uint32_t band = first + threadIdx.x;
    const ValueCounts mine = band < listing.bands ? of_band[band] : ValueCounts{};
    const auto [before, all] = gpu::Block::running_sum(uint64_t{mine.zeros} << 32 | mine.nonzeros);
    if (band < listing.bands) of_band[band] = split(earlier + before, 0);
    earlier += all;
    negatives += mine.negatives;
  }
  const ValueCounts all = split(earlier, gpu::Block::reduce(negatives, gpu::Sum{}));
  if (threadIdx.x > 0) return;
  listing.of_channel[blockIdx.x] = all;
  listing.lists.lengths[listing.list(blockIdx.x)] = all.nonzeros;
}

// With a fourth block there would be too few registers.
template <class T>
__global__ void __launch_bounds__(block_threads, 3)
    list_values(const __grid_constant__ Listing listing) {
  const Band band{listing};
  if (band.channels <= 0) return;
  ValueCounts next[group];
#pragma unroll
  for (int k = 0; k < group; ++k) {
    next[k] = band.value_counts(min_of(k, band.channels - 1));
    next[k].zeros += listing.of_channel[band.first_channel + min_of(k, band.channels - 1)].nonzeros;
  }
  uint64_t* const words = listing.words(band.first_channel);
  const uint32_t lower_lanes = (1U << gpu::Warp::rank()) - 1;
  band.for_each_word<T>(
      listing.out.data != nullptr, [&](int k, T value, int32_t pixel, bool masked) {
        const uint64_t word = word_of(value, pixel);
        const auto append = [&](uint32_t wanted, uint32_t& place) {
          const uint32_t lanes = __ballot_sync(~0U, static_cast<int>(wanted));
          if (wanted != 0)
            words[k * listing.lists.room + place + __popc(lanes & lower_lanes)] = word;
          place += __popc(lanes);
        };
        const ValueCounts one = ValueCounts::of(value, masked);
        append(one.nonzeros, next[k].nonzeros);
        append(one.zeros, next[k].zeros);
      });
}

// Each of `parts` blocks takes a run of a channel's sorted words.
__global__ void take_high_halves(const __grid_constant__ Listing listing, uint32_t parts) {
  const int64_t channel = blockIdx.x / parts;
  const uint32_t i = blockIdx.x % parts * block_threads + threadIdx.x;
  uint64_t* const words = listing.words(channel);
  if (i < listing.of_channel[channel].nonzeros)
    words[i] = second_word(listing.values.map, channel, words[i]);
}

void sort_values(const Cuda& gpu, const Listing& listing) {
  const Map& map = listing.values.map;
  const gpu::Grid bands =
      gpu::grid_for(ceil_div(map.channels, group) * listing.bands * gpu::warp_size, block_threads);
  gpu::launch(gpu, read_mask, gpu::grid_for(int64_t{listing.bands} * listing.band, run_pixels),
              listing);
  with_real_type(map.dtype, [&]<class T>(T) {
    gpu::launch(gpu, count_values<T>, bands, listing);
    gpu::launch(gpu, add_up_bands,
                {map.channels, listing.bands > block_threads ? gpu::largest_block : block_threads},
                listing);
    gpu::launch(gpu, list_values<T>, bands, listing);
  });
  Cuda once = gpu;
  once.batch = 1;
  gpu::sort_by_high_half(once, listing.lists);
  if (!listing.wide) return;
  const uint32_t parts = ceil_div(map.pixels(), block_threads);
  gpu::launch(gpu, take_high_halves, {map.channels * parts, block_threads}, listing, parts);
  gpu::sort_by_high_half(once, listing.lists);
}

// A block turns one channel's counts into Bins. `changed` says whether the channel gets new values.
// Bad counts or ends are reported as a fault, and make those values NaN.
__global__ void make_bins(const __grid_constant__ Remap job, const __grid_constant__ Listing source,
                          PerItem<Bin> bins, PerItem<bool> changed, gpu::FaultReporter faults) {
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
  changed[channel] = values > 0;
  if (!bad) return;
  const int64_t position = job.out.in_batch(channel, job.out.channels);
  if (job.ends.are_bad(channel)) return faults.report(position, 0, 0);
  int bin = 0;
  while (!Remap::is_bad(job.count(channel, bin))) ++bin;
  faults.report(position, job.count(channel, bin), 0);
}

// Each of `parts` blocks takes a run of a channel's ranks.
template <class Value>
__device__ void assign_ranks(const MutableMap& out, const Ranked& ranked, uint32_t parts,
                             Value value) {
  const auto count = static_cast<uint32_t>(ranked.count);
  const uint32_t length = round_up(ceil_div(count, parts), block_threads);
  const uint32_t begin = blockIdx.x % parts * length;
  for (uint32_t rank = begin + threadIdx.x; rank < min_of(begin + length, count);
       rank += block_threads)
    assign(out, blockIdx.x / parts, ranked.word(rank), value(rank));
}

__global__ void assign_bins(const __grid_constant__ Remap job,
                            const __grid_constant__ Listing source, PerItem<Bin> bins,
                            PerItem<bool> changed, uint32_t parts) {
  const int64_t channel = blockIdx.x / parts;
  Ranked ranked = source.ranked(channel);
  if (!changed[channel]) ranked.count = 0;
  int found = 0;
  assign_ranks(source.out, ranked, parts,
               [&](int64_t rank) { return job.value(bins + channel * job.bins, rank, found); });
}

__global__ void assign_quantiles(const __grid_constant__ Listing source,
                                 const __grid_constant__ Listing reference, uint32_t parts) {
  const Ranked mine = source.ranked(blockIdx.x / parts);
  const Ranked theirs = reference.ranked(blockIdx.x / parts);
  if (theirs.count == 0) return;
  uint64_t key = 0;
  double value = 0;
  assign_ranks(source.out, mine, parts, [&](int64_t rank) {
    if (mine.key(rank) != key)
      value = MatchHistograms::value(rank + mine.run_from(rank, 1), mine.count, theirs);
    key = mine.key(rank);
    return value;
  });
}

// How many blocks share a channel. With many, few channels are in progress at once, so their
// scattered writes merge in L2.
uint32_t parts_for(const Map& map) { return max_of(map.pixels() / (4 * block_threads), 1); }

}  // namespace

void run(const Cuda& gpu, const Remap& job, Arena& arena) {
  const int64_t channels = job.out.channels;
  const Listing source(gpu, arena, job.source, job.out);
  const auto bins = take_each<Bin>(arena, channels * job.bins);
  const auto changed = take_each<bool>(arena, channels);
  if (arena.sizing()) return;
  sort_values(gpu, source);
  gpu::launch(gpu, make_bins, {channels, block_threads}, job, source, bins, changed,
              gpu::fault_reporter(gpu, remap_site));
  const uint32_t parts = parts_for(job.source.map);
  gpu::launch(gpu, assign_bins, {channels * parts, block_threads}, job, source, bins, changed,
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

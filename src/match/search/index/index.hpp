// The search of a bank of vectors: what both devices share. Start reading here.
//
// The bank keeps a float32 copy of its vectors, the keys. A pair's similarity is its dot product,
// or minus its squared distance, summed in float32 in one fixed order. Cosine is the dot product
// of copies that have unit length. A similarity and an id make a ranking (see core/scalar.hpp), so
// the k greatest rankings are the answer, ties included, in whatever order they are met.
//
// The keys are stored shuffled, each in a slot. The first slots are then a fair sample of the bank,
// however it was sorted. So a query's k-th best so far rises early, and few later keys beat it.
//
//   index.cpu.cpp   the search on a CPU, which multiplies every pair, and fills a Reservoir
//   screen.hpp      how it spares most of them the differences of l2
//   filter.cuh      how a GPU scores only a few, by filter and refine
#pragma once

#include "core/each.hpp"
#include "core/strided.hpp"
#include "hotloop/core/buffer.hpp"
#include "hotloop/match/index.hpp"
#include "match/reals.hpp"
#include "match/search/exact/nearest.hpp"

namespace hotloop::match {

/// The slots are padded to a multiple of this, which is the width of a GPU's tile.
inline constexpr int slot_group = 256;

/// A bank's centre is the mean of this many first slots. It need only be roughly in the middle.
inline constexpr int centre_sample = 1024;

/// Calls `use(channel, load(channel))` for a member's share of the channels, in order. A `Team` has
/// rank(), size() and reduce(), as a GPU's warp does.
template <class Team, class Index, class Load, class Use>
HOTLOOP_INLINE void for_own_channels(Index end, Load load, Use use) {
  Index c = Team::rank();
#ifdef __CUDA_ARCH__
  // The compiler would move no load past a store of `use`, so each would wait for memory alone.
  constexpr int together = 8;
#pragma unroll 1
  for (; c + (together - 1) * Team::size() < end; c += together * Team::size()) {
    float values[together];
#pragma unroll
    for (int i = 0; i < together; ++i) values[i] = load(c + i * Team::size());
#pragma unroll
    for (int i = 0; i < together; ++i) use(c + i * Team::size(), values[i]);
  }
#pragma unroll 1
#endif
  for (; c < end; c += Team::size()) use(c, load(c));
}

/// The caller's vectors or queries.
struct Vectors {
  Source rows;
  int64_t count;
  int64_t width;
  int64_t stride;  ///< From one channel to the next, in elements.
  DType dtype;

  /// Calls `use(channel, value)` for a member's share of one vector.
  template <class Team, class Use>
  HOTLOOP_INLINE void read(int64_t row, Use use) const {
    visit_real(dtype, [&](auto type) {
      const auto* const from = rows.at<decltype(type)>(row);
      const auto load = [from, step = stride](int64_t c) {
        return static_cast<float>(number_of(from[c * step]));
      };
      for_own_channels<Team>(width, load, use);
    });
  }

  /// The bits of a vector's largest finite magnitude.
  template <class Team>
  HOTLOOP_INLINE uint32_t peak(int64_t row) const {
    uint32_t most = 0;
    read<Team>(row, [&](int64_t, float value) { most = max_of(most, finite_magnitude(value)); });
    return Team::reduce(most, [](uint32_t a, uint32_t b) { return max_of(a, b); });
  }

  /// What gives a vector unit length. One that has it already keeps its bits.
  template <class Team>
  HOTLOOP_INLINE double to_unit(int64_t row) const {
    double squares = 0;
    read<Team>(row, [&](int64_t, double value) { squares += value * value; });
    squares = Team::reduce(squares, [](double a, double b) { return a + b; });
    return squares == 0 || magnitude(squares - 1) < 0x1p-22 ? 1 : 1 / square_root(squares);
  }

  template <class Team>
  HOTLOOP_INLINE void copy(int64_t row, double factor, float* to, int64_t to_stride) const {
    read<Team>(row, [=](int64_t c, float value) {
      to[c * to_stride] = static_cast<float>(value * factor);
    });
  }
};

struct Bank {
  Metric metric;
  int32_t size;
  int32_t width;
  int32_t slots;
  int64_t shuffle;  ///< Slot s holds the id s * shuffle % size.

  int32_t panel = 1;         ///< How many slots of one channel lie side by side.
  int32_t pitch = 0;         ///< The width, with its padding of zeros.
  float* keys = nullptr;     ///< [slots / panel, pitch, panel]
  int32_t* ids = nullptr;    ///< [slots] -1 in the padding.
  uint32_t* peak = nullptr;  ///< The bits of the vectors' largest finite magnitude.

  // For ruling keys out: see filter.cuh for a GPU, and screen.hpp for a CPU.
  float* centre = nullptr;  ///< [pitch]
  float* terms = nullptr;   ///< [slots]

  // On a GPU only.
  void* halves = nullptr;
  bool is_split = false;  ///< Whether `halves` has two parts of each value; see index.cu.
  std::uint16_t* earlier_copies = nullptr;  ///< [slots] Keys with the same bits and lower ids,
  int32_t most_copies = 0;  ///< and the greatest of those counts. Neither exceeds most_neighbours.

  HOTLOOP_INLINE float* key(int64_t slot) const {
    return keys + slot / panel * panel * pitch + slot % panel;
  }

  /// The relative error of a similarity as it is summed in float32. A filter must allow for it, or
  /// it might drop a key that ties with one that it has kept.
  HOTLOOP_INLINE float float32_error() const {
    return static_cast<float>(block_depth + 4 + ceil_div(width, block_depth)) * 0x1p-24F;
  }

  /// The power of two by which the keys are stored, so that sums neither overflow nor underflow.
  /// For l2 it follows a huge peak only so far, for the reason that Packed gives.
  HOTLOOP_INLINE float scale() const {
    if (metric == Metric::cosine) return 1;
    return metric == Metric::l2 ? scale_for(*peak, 16, -32, 127) : scale_for(*peak, 60, -126, 127);
  }

  /// Fills one slot, once the peak is known. The keys must have been cleared.
  template <class Team>
  HOTLOOP_INLINE void store(const Vectors& vectors, int64_t slot) const {
    const int64_t id = slot < size ? slot * shuffle % size : -1;
    if (Team::rank() == 0) ids[slot] = static_cast<int32_t>(id);
    if (id < 0) return;
    vectors.copy<Team>(id, metric == Metric::cosine ? vectors.to_unit<Team>(id) : scale(),
                       key(slot), panel);
  }

  /// Copies a query to go with the keys, and returns the ratio of its scores to its similarities.
  template <class Team>
  HOTLOOP_INLINE double prepare(const Vectors& queries, int64_t row, float* to) const {
    if (metric == Metric::cosine) {
      queries.copy<Team>(row, queries.to_unit<Team>(row), to, 1);
      return 1;
    }
    const uint32_t own_peak = queries.peak<Team>(row);
    double factor = scale();
    if (metric == Metric::dot) {
      factor = scale_for(own_peak, 30, -126, 127);
    } else if (bits_as<float>(*peak) * factor < 0x1p17) {
      // A query this far out is the same distance from every key, so it may have its own scale.
      factor = min_of(factor, scale_for(own_peak, 50, -126, 127));
    }
    queries.copy<Team>(row, factor, to, 1);
    return metric == Metric::dot ? 1 / (factor * scale()) : -1 / (factor * factor);
  }
};

/// The job that makes a bank. Its workspace is the bank's memory, but for `halves`, whose size
/// depends on the data.
struct Build {
  Vectors vectors;
  Bank* bank;
  Buffer* halves;
};

struct IndexSearch {
  Bank bank;
  Vectors queries;
  int32_t k;
  Sink scores;
  Sink ids;
  SpacedSource allowed = {};

  HOTLOOP_INLINE bool allows(int32_t id) const {
    return id >= 0 && (allowed.data == nullptr || *allowed.at<std::uint8_t>(id) != 0);
  }

  /// The least similarity that might displace a query's k-th ranking, which is 0 for none.
  HOTLOOP_INLINE static float to_beat(uint64_t kth) {
    return kth != 0 ? value_of(kth) : -largest<float>;
  }

  HOTLOOP_INLINE void write(int64_t query, int place, uint64_t found, double ratio) const {
    const float worst = bank.metric == Metric::l2 ? infinity<float> : -infinity<float>;
    *scores.at<float>(query * k + place) =
        found != 0 ? static_cast<float>(value_of(found) * ratio + 0) : worst;
    *ids.at<int64_t>(query * k + place) = found != 0 ? int64_t{index_of(found)} : -1;
  }
};

/// A pass over the bank's values, which puts them back in the order of their ids.
struct Unshuffle {
  Bank bank;
  Sink out;

  HOTLOOP_INLINE void operator()(int64_t begin, int64_t end) const {
    const double factor = 1.0 / bank.scale();
    for_each_element(begin, end, bank.width, [&](int64_t slot, int64_t c) {
      *out.at<float>(int64_t{bank.ids[slot]} * bank.width + c) =
          static_cast<float>(bank.key(slot)[c * bank.panel] * factor);
    });
  }
};

template <Isa isa>
void run(Cpu<isa> cpu, const Build& job, Arena& arena);
void run(const Cuda& gpu, const Build& job, Arena& arena);

template <Isa isa>
void run(Cpu<isa> cpu, const IndexSearch& job, Arena& arena);
void run(const Cuda& gpu, const IndexSearch& job, Arena& arena);

}  // namespace hotloop::match

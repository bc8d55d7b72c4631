// Making the filter's HalfMaps. filter_refine.cuh explains the method.
//
//   round_to_float16   makes the copies, and measures what rounding took from each pixel
//   describe_patches   adds the pixels up into PatchInfos, and hashes the key patches
//   close_copies       closes the key patches that repeat an earlier one
//
// Each takes one pass, bound by memory.
#include "core/cuda/ptx.cuh"
#include "match/search/exact/filter_refine.cuh"
#include "match/search/exact/rounding.hpp"
#include "match/search/scoring_lanes.cuh"

namespace hotloop::match {
namespace {

constexpr uint64_t pixel_mask = (uint64_t{1} << pixel_bits) - 1;

// A position in one of the two maps. One launch covers the query's positions and then the key's.
struct Place {
  const HalfMap& map;
  int64_t number;
  bool is_key;

  __device__ Place(const FilterRefine& filter, int64_t of_both)
      : map(of_both < filter.query.positions ? filter.query : filter.key),
        number(of_both - (of_both < filter.query.positions ? 0 : filter.query.positions)),
        is_key(of_both >= filter.query.positions) {}

  __device__ bool exists() const { return number < map.positions; }
  __device__ Point point(Point origin) const {
    const Point p = Extent{0, map.pitch}.point(number);
    return {p.x - origin.x, p.y - origin.y};
  }
};

// A warp takes a position, and each lane four channels at a time. A value that is not finite is
// stored as 0, so that it cannot spoil other patches' sums; its pixel's energy becomes NaN instead,
// which makes every patch that holds it lose.
__global__ void round_to_float16(const __grid_constant__ FilterRefine filter) {
  const Place place(filter, gpu::Warp::number());
  if (!place.exists()) return;
  const HalfMap& map = place.map;
  const Point p = place.point({filter.radius, filter.radius + 1});
  const bool inside = map.exact.map.holds(p);
  const float* const exact = map.exact.at(0, inside ? map.exact.map.pixel(p) : 0);
  const float scale = map.scale();
  float energy = 0;
  float residue = 0;
  float poison = 0;
  uint64_t hash = 0;
#pragma unroll 2
  for (int c = 4 * gpu::Warp::rank(); c < filter.channel_blocks * channel_block_width;
       c += 4 * gpu::warp_size) {
    const float4 four = inside && c < map.exact.pixel_stride
                            ? __ldg(reinterpret_cast<const float4*>(exact + c))
                            : float4{};
    const auto round_two = [&](float2 two, uint64_t channel) {
      hash +=
          scramble(bits_as<uint64_t>(float2{two.x + 0, two.y + 0}) + channel * 0x9E3779B97F4A7C15U);
      poison += zero_if_finite(two.x) + zero_if_finite(two.y);
      two = {is_finite(two.x) ? two.x * scale : 0, is_finite(two.y) ? two.y * scale : 0};
      const uint32_t pair = gpu::pack_float16(two.x, two.y);
      const float2 lost{two.x - widen(Float16{static_cast<std::uint16_t>(pair)}),
                        two.y - widen(Float16{static_cast<std::uint16_t>(pair >> 16)})};
      energy += two.x * two.x + two.y * two.y;
      residue += lost.x * lost.x + lost.y * lost.y;
      return pair;
    };
    uint4* const channel_block =
        map.values + (int64_t{c / channel_block_width} * map.positions + place.number) * 8;
    reinterpret_cast<uint2*>(channel_block)[c % channel_block_width / 4] = {
        round_two({four.x, four.y}, c), round_two({four.z, four.w}, c + 2)};
  }
  const float error_factor = squared_error_factor(energy, residue, filter.rounding);
  // Where patches are cut, a tap outside the map differs from a pixel of zeros, so its hash must
  // too.
  const HalfMap::Pixel pixel{
      gpu::Warp::reduce(energy + poison, gpu::Sum{}), gpu::Warp::reduce(error_factor, gpu::Sum{}),
      gpu::Warp::reduce(hash, gpu::Sum{}) + (!inside && filter.cuts() ? 1 : 0)};
  if (gpu::Warp::rank() == 0) map.pixels[place.number] = pixel;
}

// A patch's term (see PatchInfo), given the sum of squares over the taps that count.
__device__ float term_of(const FilterRefine& filter, float energy, int taps) {
  if (filter.metric == Metric::cosine) return square_root(energy);
  if (filter.metric == Metric::l2) return energy / 2;
  const float divisor = filter.metric == Metric::mean_dot ? static_cast<float>(taps) : 1;
  return square_root(divisor) + zero_if_finite(energy);
}

// Sets a 3 x 3 patch's side, and its term against each side that the other patch may have. A term
// is NaN where `same_side` forbids the pair.
__device__ void describe_cuts(const FilterRefine& filter, const Place& place, Point p,
                              PatchInfo& patch) {
  const Extent& extent = place.map.exact.map;
  const auto side_of = [](int32_t at, int32_t size) {
    return at == 0 ? 0 : at == size - 1 ? 1 : 2;
  };
  const Point mine{side_of(p.x, extent.width), side_of(p.y, extent.height)};
  patch.side = 3 * mine.y + mine.x;
  const HalfMap::Pixel* const pixels = place.map.pixels + place.map.position(p);
#pragma unroll
  for (int side = 0; side < sides; ++side) {
    const Point theirs{side % 3, side / 3};
    const auto first = [](int a, int b) { return a == 0 || b == 0 ? 1 : 0; };
    const auto last = [](int a, int b) { return a == 1 || b == 1 ? 1 : 2; };
    float energy = 0;
    int taps = 0;
    for (int y = first(mine.y, theirs.y); y <= last(mine.y, theirs.y); ++y) {
      for (int x = first(mine.x, theirs.x); x <= last(mine.x, theirs.x); ++x, ++taps)
        energy += pixels[y * place.map.pitch + x].energy;
    }
    const bool closed =
        place.is_key && filter.border == Border::same_side &&
        ((mine.x != 2 && mine.x != theirs.x) || (mine.y != 2 && mine.y != theirs.y));
    patch.terms[side] = closed ? not_a_number<float> : term_of(filter, energy, taps);
  }
}

__device__ uint64_t hash_of(const FilterRefine& filter, Point k) {
  const HalfMap::Pixel* const pixels = filter.key.pixels + filter.key.position(k);
  uint64_t hash = 0;
  for_each_tap(filter, [&](Point tap) {
    hash = scramble(hash + pixels[tap.y * filter.key.pitch + tap.x].hash);
  });
  return hash;
}

// Enters a key patch in the hash table, and returns the lowest pixel entered so far with its hash.
// The table is probed linearly. A slot holds a hash's high bits above the complement of a pixel, so
// an atomic maximum keeps the lowest pixel, whatever the order of the threads.
__device__ int32_t enter(const FilterRefine& filter, Point k) {
  const uint64_t hash = hash_of(filter, k);
  const int32_t pixel = filter.key.exact.map.pixel(k);
  const uint64_t mine = (hash | pixel_mask) - pixel;
  for (uint64_t slot = hash;; ++slot) {
    auto* const word = reinterpret_cast<unsigned long long*>(filter.first_copies +
                                                             (slot & (filter.table_size - 1)));
    uint64_t seen = __ldcg(word);
    if (seen == 0) seen = atomicCAS(word, 0, mine);
    if (seen == 0) return pixel;
    if ((seen ^ mine) > pixel_mask) continue;
    if (seen < mine) atomicMax(word, mine);
    return static_cast<int32_t>(~max_of(seen, mine) & pixel_mask);
  }
}

__device__ PatchInfo closed_patch() {
  PatchInfo patch{.lower_bound = infinity<float>, .side = uncut};
  for (float& term : patch.terms) term = not_a_number<float>;
  return patch;
}

// A thread takes a position, and writes the PatchInfo that is stored there.
__global__ void describe_patches(const __grid_constant__ FilterRefine filter) {
  const Place place(filter, gpu::thread_number());
  if (!place.exists()) return;
  const HalfMap& map = place.map;
  const Point p = place.point({0, 1 + filter.lead});
  const bool open = map.exact.map.holds(p) && map.mask(p);
  if (Extent{map.exact.map.height, map.columns * strip_width}.holds(p))
    map.is_open(p) = open ? 1 : 0;
  PatchInfo patch = closed_patch();
  if (open) {
    float energy = 0;
    float error_factor = 0;
    for_each_tap(filter, [&](Point tap) {
      const HalfMap::Pixel& pixel = map.pixels[map.position(p) + tap.y * map.pitch + tap.x];
      energy += pixel.energy;
      error_factor += pixel.error_factor;
    });
    patch.terms[uncut] = term_of(filter, energy, filter.taps * filter.taps);
    patch.error_factor = square_root(error_factor) + least_error_factor;
    patch.lower_bound = -largest<float>;
    patch.pixel = map.exact.map.pixel(p);
    if (filter.cuts()) describe_cuts(filter, place, p, patch);
    if (place.is_key) enter(filter, p);
  }
  map.patches[place.number] = patch;
}

// Whether two key patches score the same against every query. The whole warp must call it.
__device__ bool are_copies(const FilterRefine& filter, Point a, Point b) {
  const BlockedMap& key = filter.key.exact;
  bool same = true;
  for_each_tap(filter, [&](Point tap) {
    const auto values = [&](Point centre) -> const float* {
      const Point p{centre.x - filter.radius + tap.x, centre.y - filter.radius + tap.y};
      return key.map.holds(p) ? key.at(0, key.map.pixel(p)) : nullptr;
    };
    same &= !filter.cuts() || (values(a) == nullptr) == (values(b) == nullptr);
    ScoringLanes<gpu::warp_size>::each(values(a), values(b), key.pixel_stride,
                                       [&](float x, float y) { same &= x == y; });
  });
  return __all_sync(~0U, same) != 0;
}

// The first of identical key patches wins any tie, so the later ones can be closed. A thread looks
// its key up in the table, which is complete by now. Hashes can collide, so its warp then compares
// the values of each suspected copy. That is a long wait, so in a small map only the first few
// `lanes` of each warp take a key.
__global__ void close_copies(const __grid_constant__ FilterRefine filter, int lanes) {
  const HalfMap& key = filter.key;
  const Extent& extent = key.exact.map;
  const auto pixel = static_cast<int32_t>(gpu::Warp::rank() < lanes
                                              ? gpu::Warp::number() * lanes + gpu::Warp::rank()
                                              : extent.pixels());
  const Point k = extent.point(pixel);
  const int32_t first = pixel < extent.pixels() && key.is_open(k) != 0 ? enter(filter, k) : pixel;
  for (uint32_t left = __ballot_sync(~0U, first != pixel); left != 0; left &= left - 1) {
    const int lane = __ffs(static_cast<int>(left)) - 1;
    const bool copy = are_copies(filter, extent.point(__shfl_sync(~0U, pixel, lane)),
                                 extent.point(__shfl_sync(~0U, first, lane)));
    if (!copy || lane != gpu::Warp::rank()) continue;
    key.is_open(k) = 0;
    key.patches[key.position(k) + filter.lead * key.pitch] = closed_patch();
  }
}

}  // namespace

void FilterRefine::prepare(const Cuda& gpu) const {
  clear_each(gpu, first_copies);
  take(gpu, query.exact);
  take(gpu, key.exact);
  const int64_t positions = int64_t{query.positions} + key.positions;
  gpu::launch(gpu, round_to_float16, gpu::grid_for(positions * gpu::warp_size), *this);
  gpu::launch(gpu, describe_patches, gpu::grid_for(positions, gpu::small_block), *this);
  if (earlier.count > 0) return;
  const int64_t keys = key.exact.map.pixels(), wave = 16 * int64_t{gpu.multiprocessors};
  const int64_t lanes = min_of<int64_t>(ceil_div(keys * gpu.batch, wave), gpu::warp_size);
  const gpu::Grid grid = gpu::grid_for(ceil_div(keys, lanes) * gpu::warp_size, pixel_block);
  gpu::launch(gpu, close_copies, grid, *this, static_cast<int>(lanes));
}

}  // namespace hotloop::match

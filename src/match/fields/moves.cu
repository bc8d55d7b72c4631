// Fetch and Blend on a GPU. They only move values, so memory is the bound if enough loads are in
// flight. A thread therefore takes several values, and loads them all before it stores any: eight
// channels of one pixel, which share a reading of the field or the mask, or in a map of fewer
// channels those of several pixels.
#include "core/cuda/launch.cuh"
#include "match/fields/fields.hpp"

namespace hotloop::match {
namespace {

constexpr int block_threads = 256;
constexpr int thread_values = 8;

// The grid is some layers, each of `blocks` blocks. A layer is one tap of a group of channels.
struct Layers {
  uint32_t blocks;
  uint32_t groups;
  int channels;  // In a group.
};

// One thread's values. If the rows of every array follow on from each other, the maps are `Flat`:
// they can be taken as one row, which spares a division and most of the work on addresses.
template <int Channels, bool Flat>
struct Share {
  static constexpr int room = Channels;
  static constexpr int pixels = thread_values / Channels;

  int64_t tap;
  int64_t first_channel;
  int channels;
  int32_t first_pixel;
  Point points[pixels];  // Past the map's end they repeat its last, so that loads need no test.

  __device__ Share(const MutableMap& out, const Layers& layers)
      : tap(blockIdx.x / layers.blocks / layers.groups),
        first_channel(int64_t{blockIdx.x / layers.blocks % layers.groups} * layers.channels),
        channels(static_cast<int>(min_of<int64_t>(out.channels - first_channel, layers.channels))),
        first_pixel(static_cast<int32_t>(blockIdx.x % layers.blocks * pixels * block_threads +
                                         threadIdx.x)) {
    for_each_pixel([&](int n) {
      const int32_t inside = min_of(pixel(n), out.pixels() - 1);
      points[n] = Flat ? Point{inside, 0} : out.point(inside);
    });
  }

  __device__ int32_t pixel(int n) const { return first_pixel + n * block_threads; }

  __device__ static void for_each_pixel(auto body) {
#pragma unroll
    for (int n = 0; n < pixels; ++n) body(n);
  }

  // Calls `body(pixel, channel)`, with both counted from the share's first.
  __device__ void for_each_value(auto body) const {
#pragma unroll
    for (int i = 0; i < thread_values; ++i) {
      if (Channels == 1 || i % Channels < channels) body(i / Channels, i % Channels);
    }
  }

  template <class T>
  __device__ void store(const MutableMap& out, int64_t offset, auto value) const {
    for_each_value([&](int n, int k) {
      if (pixel(n) < out.pixels()) (&out.at<T>(first_channel + k, points[n]))[offset] = value(n, k);
    });
  }
};

template <class T, class Mine>
__device__ void move(const Fetch& job, const Mine& share) {
  Point shift{};
  if (job.radius > 0) {
    shift = {static_cast<int32_t>(share.tap % job.side() - job.radius),
             static_cast<int32_t>(share.tap / job.side() - job.radius)};
  }
  Point matches[Mine::pixels];
  if (job.field.dtype == DType::int32) {  // With the test outside the loop, its loads overlap.
    share.for_each_pixel([&](int n) { matches[n] = job.field.entry<int32_t>(share.points[n]); });
  } else {
    share.for_each_pixel([&](int n) { matches[n] = job.field.entry<int64_t>(share.points[n]); });
  }
  T values[Mine::pixels][Mine::room] = {};
  share.for_each_value([&](int n, int k) {
    const Point match = matches[n];
    const Point from =
        job.map.holds(match) ? Point{match.x + shift.x, match.y + shift.y} : Point{-1, -1};
    values[n][k] = job.map.holds(from) ? job.map.at<T>(share.first_channel + k, from)
                                       : T::of(job.field.is_bad(match) ? job.spoilt : 0);
  });
  share.template store<T>(job.out, share.tap * job.tap_stride,
                          [&](int n, int k) { return values[n][k]; });
}

template <class T, class Mine>
__device__ void move(const Blend& job, const Mine& share) {
  T a[Mine::pixels][Mine::room] = {}, b[Mine::pixels][Mine::room] = {};
  share.for_each_value(
      [&](int n, int k) { b[n][k] = job.other.at<T>(share.first_channel + k, share.points[n]); });
  bool mixes[Mine::pixels];
  job.mask.with_test(
      [&](auto holds) { share.for_each_pixel([&](int n) { mixes[n] = holds(share.points[n]); }); });
  share.for_each_value([&](int n, int k) {
    if (mixes[n]) a[n][k] = job.map.at<T>(share.first_channel + k, share.points[n]);
  });
  share.template store<T>(job.out, 0, [&](int n, int k) {
    return mixes[n] ? narrow<T>(job.mix(widen(a[n][k]), widen(b[n][k]))) : T{b[n][k]};
  });
}

template <class T, int Channels, bool Flat, class Job>
__global__ void move_shares(const __grid_constant__ Job job, Layers layers) {
  move<T>(job, Share<Channels, Flat>(job.out, layers));
}

// A group has at most `channels` channels.
template <bool Flat, class Job>
void launch(const Cuda& gpu, const Job& job, int64_t taps, int64_t channels) {
  const auto group = static_cast<int>(max_of(min_of(channels, job.map.channels), 1));
  const int room = group == 1 ? 1 : group <= 4 ? 4 : thread_values;
  const int64_t blocks = ceil_div(job.out.pixels(), block_threads * thread_values / room);
  const int64_t groups = ceil_div(job.map.channels, group);
  with_step_type(job, [&]<class T>(T) {
    gpu::launch(gpu,
                room == 1   ? move_shares<T, 1, Flat, Job>
                : room == 4 ? move_shares<T, 4, Flat, Job>
                            : move_shares<T, thread_values, Flat, Job>,
                {taps * groups * blocks, block_threads}, job,
                Layers{static_cast<uint32_t>(blocks), static_cast<uint32_t>(groups), group});
  });
}

}  // namespace

void move_values(const Cuda& gpu, const Fetch& job) {
  // A field may point anywhere, so large planes go a few at a time, and then stay in the cache.
  constexpr int64_t cached_bytes = int64_t{20} << 20;
  const Map& map = job.map;
  const int64_t fitting = cached_bytes / size_of(map.dtype) / max_of(map.pixels(), 1);
  const bool is_planar = magnitude(map.channel_stride) >= map.pixels();
  launch<false>(gpu, job, job.side() * job.side(),
                is_planar ? min_of<int64_t>(fitting, thread_values) : thread_values);
}

void move_values(const Cuda& gpu, const Blend& job) {
  const auto is_flat = [](const auto& map) {
    return map.row_stride == map.width * map.column_stride;
  };
  const bool flat =
      is_flat(job.map) && is_flat(job.other) && is_flat(job.mask.values) && is_flat(job.out);
  (flat ? launch<true, Blend> : launch<false, Blend>)(gpu, job, 1, thread_values);
}

}  // namespace hotloop::match

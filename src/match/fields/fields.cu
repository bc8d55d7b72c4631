// The operations on fields, on a GPU. Most steps simply have a thread for each item. moves.cu has
// Fetch and Blend.
//
// Making a BlockedMap and voting both move data between two layouts: a planar map is contiguous
// along its pixels, and a BlockedMap along its channels. So a block transposes a tile of pixels by
// channels in shared memory, and both its reads and its writes are coalesced. Voting reads a source
// pixel once for each vote, mostly from L2, and that is its bound.
#include "core/cuda/fault.hpp"
#include "core/cuda/launch.cuh"
#include "match/fields/fields.hpp"

namespace hotloop::match {
namespace {

constexpr int block_threads = 256;

__global__ void find_bad_entries(const __grid_constant__ Field field, gpu::FaultReporter faults) {
  if (gpu::thread_number() >= field.pixels()) return;
  const Point entry = field(field.point(gpu::thread_number()));
  if (field.is_bad(entry))
    faults.report(field.in_batch(gpu::thread_number(), field.pixels()), bits_as<int64_t>(entry), 0);
}

template <class T, class Job>
__global__ void take_items(const __grid_constant__ Job job, int32_t pixels, uint32_t layer_blocks) {
  const auto pixel = static_cast<int32_t>(blockIdx.x % layer_blocks * block_threads + threadIdx.x);
  if (pixel < pixels) job(T{}, blockIdx.x / layer_blocks, pixel);
}

void take_step(const Cuda& gpu, const Fetch& job) { move_values(gpu, job); }
void take_step(const Cuda& gpu, const Blend& job) { move_values(gpu, job); }

void take_step(const Cuda& gpu, const CheckField& job) {
  gpu::launch(gpu, find_bad_entries, gpu::grid_for(job.field.pixels()), job.field,
              gpu::fault_reporter(gpu, *job.site));
}

template <class Job>
void take_step(const Cuda& gpu, const Job& job) {
  const uint32_t layer_blocks = ceil_div(job.pixels(), block_threads);
  with_step_type(job, [&]<class T>(T) {
    gpu::launch(gpu, take_items<T, Job>, {job.layers() * layer_blocks, block_threads}, job,
                job.pixels(), layer_blocks);
  });
}

// A block's pixels by the channels of one channel block. A thread holds four channels of one pixel,
// and has a place in each layout: `in_planes`, where neighbouring threads have neighbouring pixels,
// and `in_blocked`, where they have neighbouring channels. turn() moves values between the two.
struct Tile {
  struct ThreadPlace {
    int32_t pixel;
    int channel;  // In the channel block.
    int index;    // In shared memory, where a pixel's channels are followed by 16 bytes of padding.
  };

  int64_t channel_block;
  ThreadPlace in_planes;
  ThreadPlace in_blocked;

  __device__ Tile(const BlockedMap& channel_blocks, uint32_t pixel_tiles)
      : channel_block(blockIdx.x / pixel_tiles) {
    const uint32_t quads = channel_blocks.width / 4;
    const uint32_t pixels = block_threads / quads;
    const auto share = [&](uint32_t pixel, uint32_t quad) {
      return ThreadPlace{static_cast<int32_t>(blockIdx.x % pixel_tiles * pixels + pixel),
                         static_cast<int>(4 * quad), static_cast<int>(pixel * (quads + 1) + quad)};
    };
    in_planes = share(threadIdx.x % pixels, threadIdx.x / pixels);
    in_blocked = share(threadIdx.x / quads, threadIdx.x % quads);
  }

  __device__ static float4 turn(float4 values, const ThreadPlace& from, const ThreadPlace& to) {
    __shared__ float4 tile[2 * block_threads];
    tile[from.index] = values;
    __syncthreads();
    return tile[to.index];
  }
};

struct Four {
  float at[4];
};

template <class T>
__global__ void make_blocked_map(const __grid_constant__ BlockedMap channel_blocks,
                                 uint32_t pixel_tiles) {
  const Map& map = channel_blocks.map;
  const Tile tile(channel_blocks, pixel_tiles);
  const int64_t first = tile.channel_block * channel_blocks.width + tile.in_planes.channel;
  const Point p = map.point(min_of(tile.in_planes.pixel, map.pixels() - 1));
  Four values;
#pragma unroll
  for (int k = 0; k < 4; ++k)
    values.at[k] = widen(first + k < map.channels ? map.at<T>(first + k, p) : T{});
  const float4 turned = Tile::turn(bits_as<float4>(values), tile.in_planes, tile.in_blocked);
  if (tile.in_blocked.pixel < map.pixels())
    *reinterpret_cast<float4*>(channel_blocks.at(tile.channel_block, tile.in_blocked.pixel) +
                               tile.in_blocked.channel) = turned;
}

// A block votes in this many channel blocks, so that it reads the field once for all of them and
// their loads overlap. With more, the part of the source in use would not stay in L2.
constexpr int channel_blocks_per_vote = 4;

template <class T>
__global__ void __launch_bounds__(block_threads, 4)
    count_votes(const __grid_constant__ Vote job, uint32_t pixel_tiles) {
  const BlockedMap& source = job.source;
  const Tile tile(source, pixel_tiles);
  const int64_t first_channel_block = tile.channel_block * channel_blocks_per_vote;
  const int64_t channel_blocks = source.count() - first_channel_block;
  const float* const mine = source.at(first_channel_block, 0) + tile.in_blocked.channel;
  Four sums[channel_blocks_per_vote] = {};
  const float votes =
      job.count(min_of(tile.in_blocked.pixel, job.out.pixels() - 1), [&](int32_t from) {
        const float* const vote = mine + int64_t{from} * source.width;
        Four values[channel_blocks_per_vote];
#pragma unroll
        for (int n = 0; n < channel_blocks_per_vote; ++n) {
          values[n] = bits_as<Four>(n < channel_blocks ? __ldg(reinterpret_cast<const float4*>(
                                                             vote + n * source.block_stride))
                                                       : float4{});
        }
#pragma unroll
        for (int i = 0; i < 4 * channel_blocks_per_vote; ++i)
          sums[i / 4].at[i % 4] += values[i / 4].at[i % 4];
      });
  const Point p = job.out.point(tile.in_planes.pixel);
#pragma unroll
  for (int n = 0; n < channel_blocks_per_vote; ++n) {
    if (n >= channel_blocks) break;
    if (n > 0) __syncthreads();  // The last turn may still be reading.
    for (float& sum : sums[n].at) sum /= votes;
    const auto means =
        bits_as<Four>(Tile::turn(bits_as<float4>(sums[n]), tile.in_blocked, tile.in_planes));
    const int64_t first = (first_channel_block + n) * source.width + tile.in_planes.channel;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (first + k < job.out.channels && tile.in_planes.pixel < job.out.pixels())
        job.out.at<T>(first + k, p) = narrow<T>(means.at[k]);
    }
  }
}

template <class Job>
void launch_tiles(const Cuda& gpu, void (*kernel)(Job, uint32_t), const Job& job,
                  const BlockedMap& channel_blocks, int32_t pixels, int together = 1) {
  const uint32_t pixel_tiles = ceil_div(pixels, 4 * block_threads / channel_blocks.width);
  gpu::launch(gpu, kernel,
              {ceil_div(channel_blocks.count(), together) * pixel_tiles, block_threads}, job,
              pixel_tiles);
}

}  // namespace

void take(const Cuda& gpu, const Step& step) {
  std::visit([&](const auto& job) { take_step(gpu, job); }, step);
}

void take(const Cuda& gpu, const BlockedMap& channel_blocks) {
  with_map_type(channel_blocks.map.dtype, [&]<class T>(T) {
    launch_tiles(gpu, make_blocked_map<T>, channel_blocks, channel_blocks,
                 channel_blocks.map.pixels());
  });
}

void take(const Cuda& gpu, const Vote& job) {
  with_map_type(job.out.dtype, [&]<class T>(T) {
    launch_tiles(gpu, count_votes<T>, job, job.source, job.out.pixels(), channel_blocks_per_vote);
  });
}

}  // namespace hotloop::match

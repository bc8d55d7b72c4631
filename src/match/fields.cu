// A step has a thread for each item. The slabs' kernel and vote's turn a tile of pixels by one slab
// around in shared memory, so that planes are touched along their rows, and slabs 16 bytes a lane
// along their channels. It reads each voted pixel once for each vote, mostly from L2, which is the
// bound.
#include "core/cuda/fault.hpp"
#include "core/cuda/launch.cuh"
#include "match/fields.hpp"

namespace hotloop::match {
namespace {

constexpr int block_threads = 256;

__global__ void find_bad_entries(const __grid_constant__ Field field, gpu::FaultReporter faults) {
  if (gpu::thread_number() >= field.pixels()) return;
  const Point entry = field(field.point(gpu::thread_number()));
  if (field.is_bad(entry)) faults.report(gpu::thread_number(), bits_as<int64_t>(entry), 0);
}

template <class T, class Job>
__global__ void take_items(const __grid_constant__ Job job, int32_t pixels, uint32_t layer_blocks) {
  const auto pixel = static_cast<int32_t>(blockIdx.x % layer_blocks * block_threads + threadIdx.x);
  if (pixel < pixels) job(T{}, blockIdx.x / layer_blocks, pixel);
}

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

// A block's pixels by one slab's channels, with four channels of a pixel to each thread. On the
// side of the planes neighbouring threads have neighbouring pixels; on that of the slabs, channels.
struct Tile {
  struct Share {
    int32_t pixel;
    int channel;  // In the slab.
    int index;    // In shared memory, where a pixel's channels are followed by 16 bytes of padding.
  };

  int64_t slab;
  Share in_planes;
  Share in_slab;

  __device__ Tile(const Slabs& slabs, uint32_t slab_blocks) : slab(blockIdx.x / slab_blocks) {
    const uint32_t quads = slabs.width / 4;
    const uint32_t pixels = block_threads / quads;
    const auto share = [&](uint32_t pixel, uint32_t quad) {
      return Share{static_cast<int32_t>(blockIdx.x % slab_blocks * pixels + pixel),
                   static_cast<int>(4 * quad), static_cast<int>(pixel * (quads + 1) + quad)};
    };
    in_planes = share(threadIdx.x % pixels, threadIdx.x / pixels);
    in_slab = share(threadIdx.x / quads, threadIdx.x % quads);
  }

  __device__ static float4 turn(float4 values, const Share& from, const Share& to) {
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
__global__ void make_slabs(const __grid_constant__ Slabs slabs, uint32_t slab_blocks) {
  const Map& map = slabs.map;
  const Tile tile(slabs, slab_blocks);
  const int64_t first = tile.slab * slabs.width + tile.in_planes.channel;
  const Point p = map.point(lesser(tile.in_planes.pixel, map.pixels() - 1));
  Four values;
#pragma unroll
  for (int k = 0; k < 4; ++k)
    values.at[k] = widen(first + k < map.channels ? map.at<T>(first + k, p) : T{});
  const float4 turned = Tile::turn(bits_as<float4>(values), tile.in_planes, tile.in_slab);
  if (tile.in_slab.pixel < map.pixels())
    *reinterpret_cast<float4*>(slabs.at(tile.slab, tile.in_slab.pixel) + tile.in_slab.channel) =
        turned;
}

template <class T>
__global__ void count_votes(const __grid_constant__ Vote job, uint32_t slab_blocks) {
  const Tile tile(job.source, slab_blocks);
  const float* const mine = job.source.at(tile.slab, 0) + tile.in_slab.channel;
  Four sums{};
  const float votes =
      job.count(lesser(tile.in_slab.pixel, job.out.pixels() - 1), [&](int32_t from) {
        const auto values = bits_as<Four>(
            __ldg(reinterpret_cast<const float4*>(mine + int64_t{from} * job.source.width)));
#pragma unroll
        for (int k = 0; k < 4; ++k) sums.at[k] += values.at[k];
      });
  for (float& sum : sums.at) sum /= votes;
  const auto means = bits_as<Four>(Tile::turn(bits_as<float4>(sums), tile.in_slab, tile.in_planes));
  if (tile.in_planes.pixel >= job.out.pixels()) return;
  const int64_t first = tile.slab * job.source.width + tile.in_planes.channel;
  const Point p = job.out.point(tile.in_planes.pixel);
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if (first + k < job.out.channels) job.out.at<T>(first + k, p) = narrow<T>(means.at[k]);
  }
}

template <class Job>
void launch_tiles(const Cuda& gpu, void (*kernel)(Job, uint32_t), const Job& job,
                  const Slabs& slabs, int32_t pixels) {
  const uint32_t slab_blocks = ceil_div(pixels, 4 * block_threads / slabs.width);
  gpu::launch(gpu, kernel, {slabs.count() * slab_blocks, block_threads}, job, slab_blocks);
}

}  // namespace

void take(const Cuda& gpu, const Step& step) {
  std::visit([&](const auto& job) { take_step(gpu, job); }, step);
}

void take(const Cuda& gpu, const Slabs& slabs) {
  with_map_type(slabs.map.dtype, [&]<class T>(T) {
    launch_tiles(gpu, make_slabs<T>, slabs, slabs, slabs.map.pixels());
  });
}

void take(const Cuda& gpu, const Vote& job) {
  with_map_type(job.out.dtype, [&]<class T>(T) {
    launch_tiles(gpu, count_votes<T>, job, job.source, job.out.pixels());
  });
}

}  // namespace hotloop::match

// The router on a GPU (see router.hpp). A warp takes one token, forward or backward, and lane i has
// experts i, i + 32, and so on. Up to 512 logits stay in the warp's registers (HoldingWarp); a
// longer row is read again from L1 for each step (RereadingWarp). The best k experts are found by k
// maxima across the warp.
//
// Memory sees the logits once, and the probabilities pass through L2 to the balance loss.
// Instructions are the bound, and most of them go to choosing the best k.
#include "core/cuda/ptx.cuh"
#include "core/cuda/team.cuh"
#include "loss/router/router.hpp"

namespace hotloop::loss {
namespace {

// A lane's expert in one round over a row.
struct Place {
  int round;
  int count;

  __device__ int expert() const { return round * gpu::warp_size + gpu::Warp::rank(); }
  __device__ bool inside() const { return expert() < count; }
  __device__ float or_else(float value, float fill) const { return inside() ? value : fill; }

  template <class T>
  __device__ float load(const T* row) const {
    return widen(inside() ? row[expert()] : T{});
  }

  template <class T>
  __device__ void store(T* row, float value) const {
    if (inside()) row[expert()] = narrow<T>(value);
  }
};

struct TokenWarp : gpu::Warp {
  template <class Real>
  using Pack = Real;

  __device__ static float sum(float value) { return reduce(value, gpu::Sum{}); }
  __device__ static float max(float value) { return reduce(value, gpu::Max{}); }
  __device__ static float exp(float value) { return gpu::fast_exp(value); }
};

template <int Rounds>
struct HoldingWarp : TokenWarp {
  struct Held {
    float values[Rounds];

    __device__ float operator()(Place at) const { return values[at.round]; }
  };

  template <class Body>
  __device__ static void each(int count, Body body) {
#pragma unroll
    for (int round = 0; round < Rounds; ++round) body(Place{round, count});
  }

  template <class Value>
  __device__ static Held hold(int count, Value value) {
    Held held;
    each(count, [&](Place at) { held.values[at.round] = value(at); });
    return held;
  }

  // Each slot takes the best that is left, and strikes it out.
  __device__ static void choose(const void*, const Held& z, int count, int64_t* chosen, int slots) {
    uint32_t orders[Rounds];
    each(count, [&](Place at) { orders[at.round] = at.inside() ? key_of(z(at)) : 0; });
    for (int slot = 0; slot < slots; ++slot) {
      uint64_t mine = 0;
      each(count, [&](Place at) {
        if (orders[at.round] > static_cast<uint32_t>(mine >> 32))
          mine = uint64_t{orders[at.round]} << 32 | ~static_cast<uint32_t>(at.expert());
      });
      const auto best = static_cast<int>(index_of(gpu::warp_max(mine)));
      each(count, [&](Place at) { orders[at.round] = at.expert() == best ? 0 : orders[at.round]; });
      if (rank() == slot % size()) chosen[slot] = best;
    }
  }
};

struct RereadingWarp : TokenWarp {
  template <class Body>
  __device__ static void each(int count, Body body) {
#pragma unroll 2
    for (int round = 0; round * size() < count; ++round) body(Place{round, count});
  }

  __device__ static auto hold(int, auto value) { return value; }

  // Each slot takes the best of those that rank below the one before.
  template <class Logits>
  __device__ static void choose(const void*, Logits z, int count, int64_t* chosen, int slots) {
    uint64_t last = 0;
    for (int slot = 0; slot < slots; ++slot) {
      uint64_t best = 0;
      each(count, [&](Place at) {
        const uint64_t order = ranking(z(at), at.expert());
        if (slot == 0 || order < last) best = max_of(best, order);
      });
      last = gpu::warp_max(best);
      if (rank() == slot % size()) chosen[slot] = index_of(last);
    }
  }
};

template <class T, class Team, class Job, class... Scratch>
__global__ void for_each_token(const __grid_constant__ Job job, Scratch... scratch) {
  if (Team::number() < job.tokens.count) job(T{}, Team{}, Team::number(), scratch...);
}

template <class Job, class... Scratch>
void launch(const Cuda& gpu, const Job& job, Scratch... scratch) {
  const int64_t rounds = ceil_div(job.tokens.experts, gpu::warp_size);
  with_gpu_type(job.dtype, [&]<class T>(T) {
    const auto kernel = rounds <= 2    ? for_each_token<T, HoldingWarp<2>, Job, Scratch...>
                        : rounds <= 8  ? for_each_token<T, HoldingWarp<8>, Job, Scratch...>
                        : rounds <= 16 ? for_each_token<T, HoldingWarp<16>, Job, Scratch...>
                                       : for_each_token<T, RereadingWarp, Job, Scratch...>;
    gpu::launch(gpu, kernel, gpu::grid_for(job.tokens.count * gpu::warp_size, gpu::small_block),
                job, scratch...);
  });
}

}  // namespace

void run(const Cuda& gpu, const Route& job, Arena& arena) {
  RouteScratch<float> scratch{};
  const LoadBalance adding = job.take(arena, scratch);
  if (!arena.sizing()) launch(gpu, job, scratch);
  run(gpu, adding, arena);
}

void run(const Cuda& gpu, const RouteBackward& job, Arena& arena) {
  if (arena.sizing()) return;
  launch(gpu, job);
  check_offsets(gpu, job.tokens, job.dtype, job.out);
}

}  // namespace hotloop::loss

// For few channels, where the sums cost more than the products. A warp takes a walk of 16 queries,
// and each lane one diagonal of the tile, so that both the horizontal sums and the running vertical
// ones stay in its registers. Nothing is ever subtracted from a sum. Bound by L1, from which each
// product takes one key value.
#include "match/nearest/walks.cuh"

namespace hotloop::match {
namespace {

constexpr int block_threads = 128;
constexpr int queries_in_run = 16;
constexpr int keys_in_run = gpu::warp_size + queries_in_run - 1;

// From here up, tiles, which reuse what they load, are as fast.
constexpr int64_t least_tile_channels = 16;

// The sum of `Count` neighbours. Halving lets one diagonal's overlapping sums share their parts.
template <int Count>
__device__ float sum_of(const float* terms) {
  if constexpr (Count == 1) {
    return *terms;
  } else {
    constexpr int half = Count > 8 ? 8 : Count > 4 ? 4 : Count > 2 ? 2 : 1;
    return sum_of<half>(terms) + sum_of<Count - half>(terms + half);
  }
}

template <bool Distance, int Length>
__device__ void multiply(const Nearest& job, int32_t query, int32_t key,
                         float (&products)[Length]) {
  const float* queries = job.query.values + query;
  const float* keys = job.key.values + key;
#pragma unroll 1
  for (int channel = 0; channel < job.query.map.channels; ++channel) {
    alignas(16) float a[round_up(Length, 4)];
#pragma unroll
    for (int i = 0; i < Length; i += 4)
      reinterpret_cast<float4&>(a[i]) = __ldg(reinterpret_cast<const float4*>(queries + i));
#pragma unroll
    for (int i = 0; i < Length; ++i) {
      const float b = __ldg(keys + i);
      products[i] = Distance ? fmaf(a[i] - b, a[i] - b, products[i]) : fmaf(a[i], b, products[i]);
    }
    queries += job.query.stored;
    keys += job.key.stored;
  }
  if (!job.query.cuts) return;
#pragma unroll
  for (int i = 0; i < Length; ++i) {
    if ((job.query.inside[query + i] & job.key.inside[key + i]) == 0) products[i] = 0;
  }
}

// What lane i knows of query i.
struct Contest {
  uint64_t* best;
  float norm;
  float bar;  // A lower merit cannot win. NaN if the query is closed.

  __device__ Contest(const Nearest& job, Point first, int32_t least_key) {
    const Point q{first.x + gpu::Warp::rank() % queries_in_run, first.y};
    best = job.best + job.query.map.pixel(q);
    norm = job.query.norms[job.query.position(q)];
    bar = not_a_number<float>;
    if (!job.query.is_open(q)) return;
    const uint64_t seen = __ldcg(best);
    bar = -infinity<float>;
    if (seen == 0) return;
    // A tie is of no use if all of these keys come later, which spares flat pictures.
    const bool later = job.key.position(job.key.map.point(index_of(seen))) < least_key;
    bar = value_of(seen + (later ? uint64_t{1} << 32 : 0));
  }
};

// A bit for each query that one of the warp's keys may win. It passes closed keys if that is
// quicker, and every cut pair whose merit is not that of a whole one.
__device__ uint32_t screen(const Nearest& job, Nearest::Merit merit, const Contest& contest,
                           int32_t key, const float (&sums)[queries_in_run]) {
  uint32_t passed = 0;
  if (merit.cosine || (job.query.cuts && job.pairs.metric == Metric::mean_dot)) {
#pragma unroll
    for (int i = 0; i < queries_in_run; ++i) {
      const float query_norm = __shfl_sync(~0U, contest.norm, i);
      const float key_norm = __ldg(job.key.norms + key + i);
      const float bar = __shfl_sync(~0U, contest.bar, i);
      if (merit(sums[i], query_norm, key_norm) >= bar || fminf(query_norm, key_norm) == Packed::cut)
        passed |= 1 << i;
    }
  } else {
#pragma unroll
    for (int i = 0; i < queries_in_run; ++i) {
      if (sums[i] * merit.weight >= __shfl_sync(~0U, contest.bar, i)) passed |= 1 << i;
    }
  }
  return __reduce_or_sync(~0U, passed);
}

template <int Patch, bool Distance>
__global__ void __launch_bounds__(block_threads, Patch > 7 ? 2 : 3)
    search(const __grid_constant__ Nearest job) {
  if (gpu::Warp::number() >= job.walks()) return;
  const Nearest::Merit merit = job.merit();
  for_each_part(job, job.walk(gpu::Warp::number()), keys_in_run, [&](const Walk& walk) {
    int32_t query = job.query.below(walk.query_x, walk.first_row);
    int32_t key = job.key.below(walk.key_start, walk.first_row);
    int32_t first_key = key;
    float last_rows[Patch - 1][queries_in_run] = {};  // The sums of the last one, two and so on.
    for (int32_t y = walk.first_row - (Patch - 1); y < walk.end_row; ++y) {
      const bool wraps = first_key + keys_in_run > job.key.length;
      const Contest contest(job, {walk.query_x, greater(y, walk.first_row)}, wraps ? 0 : first_key);
      float products[queries_in_run + Patch - 1] = {};
      multiply<Distance>(job, query, key + gpu::Warp::rank(), products);
      query = job.query.next_row(query);
      key = job.key.next_row(key);

      float sums[queries_in_run];
#pragma unroll
      for (int i = 0; i < queries_in_run; ++i) {
        const float row = sum_of<Patch>(products + i);
        sums[i] = last_rows[Patch - 2][i] + row;
#pragma unroll
        for (int n = Patch - 2; n > 0; --n) last_rows[n][i] = last_rows[n - 1][i] + row;
        last_rows[0][i] = row;
      }
      if (y < walk.first_row) continue;

      const int32_t my_key = first_key + gpu::Warp::rank();
      first_key = job.key.next_row(first_key);
      for (uint32_t left = screen(job, merit, contest, my_key, sums); left != 0; left &= left - 1) {
        const int i = __ffs(static_cast<int>(left)) - 1;
        const Point k = job.key.point(my_key + i);
        const float sum = pick(sums, i);
        const float query_norm = __shfl_sync(~0U, contest.norm, i);
        const float key_norm = job.key.norms[my_key + i];
        const uint64_t winner =
            gpu::warp_max(job.candidate(query_norm == Packed::cut || key_norm == Packed::cut
                                            ? job.cut_merit(merit, sum, {walk.query_x + i, y}, k)
                                            : merit(sum, query_norm, key_norm),
                                        k));
        if (gpu::Warp::rank() == i && winner != 0 && !isnan(contest.bar))
          atomic_raise(contest.best, winner);
      }
    }
  });
}

template <int Patch>
auto kernel_for(const Nearest& job) {
  return job.pairs.metric == Metric::l2 ? search<Patch, true> : search<Patch, false>;
}

}  // namespace

bool walk_diagonals(const Cuda& gpu, Nearest job) {
  const int patch = job.taps();
  if (job.query.map.channels >= least_tile_channels || job.pairs.step > 1 || patch < 3 || patch > 9)
    return false;
  const auto kernel = patch == 3   ? kernel_for<3>(job)
                      : patch == 5 ? kernel_for<5>(job)
                      : patch == 7 ? kernel_for<7>(job)
                                   : kernel_for<9>(job);
  job.query_run = queries_in_run;
  job.key_run = gpu::warp_size;
  const int blocks = gpu::resident_blocks(gpu, kernel, block_threads, 0);
  job.choose_bands(blocks * (block_threads / gpu::warp_size), job.span());
  gpu::launch(gpu, kernel, gpu::grid_for(job.walks() * gpu::warp_size, block_threads), job);
  return true;
}

}  // namespace hotloop::match

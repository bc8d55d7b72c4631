// Up to a warp of neighbouring lanes takes each pair and head, with a few words of both rows in
// flight for each lane. Bandwidth is the bound.
#include <algorithm>
#include <bit>

#include "core/cuda/each.cuh"
#include "rows/dots/dots.hpp"
#include "rows/floats.cuh"

namespace hotloop {

template void each(const Cuda&, int64_t, const rows::ListAll<rows::ListBagPairs>&);

namespace rows {
namespace {

constexpr int in_flight = 4;

template <class Floats>
__global__ void __launch_bounds__(gpu::usual_block)
    multiply_pairs(const __grid_constant__ Dots job, const Pair* pairs, int lane_bits) {
  using Real = typename Floats::Value;
  const int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
  const int64_t item = gpu::thread_number() >> lane_bits;
  const int64_t i = job.heads == 1 ? item : item / job.heads, head = item - i * job.heads;
  const Pair pair = i < job.count ? pairs[i] : Pair{};
  const int64_t end = (head + 1) * pair.width, step = lanes * Floats::width;

  Real sum = 0;
  for (int64_t first = end - pair.width + lane * Floats::width; first < end;
       first += in_flight * step) {
    const auto for_words = [&](auto body) {
#pragma unroll
      for (int k = 0; k < in_flight; ++k) {
        if (first + k * step < end) body(k, first + k * step);
      }
    };
    typename Floats::Bits rows[in_flight], upstream[in_flight];
    Floats::load(job.rows.bytes, [&](auto load) {
      for_words([&](int k, int64_t column) { load(rows[k], pair.row + column * job.rows.bytes); });
    });
    Floats::load(job.upstream.bytes, [&](auto load) {
      for_words([&](int k, int64_t column) {
        load(upstream[k], pair.upstream + column * job.upstream.bytes);
      });
    });
    for_words([&](int k, int64_t column) {
      const Floats row = Floats::from(rows[k], job.rows.dtype);
      Floats pull = Floats::from(upstream[k], job.upstream.dtype);
      if (job.gates.data != nullptr) {
        const Real weight = number_at<Real>(job.gates.even_row(i, head), job.gates.dtype);
        const Real* const best =
            reinterpret_cast<const Real*>(pair.upstream) + job.heads * pair.width;
#pragma unroll
        for (int j = 0; j < Floats::width; ++j)
          pull.values[j] =
              gated(pull.values[j], best[column + j], weight, row.values[j], job.rows.dtype);
      }
#pragma unroll
      for (int j = 0; j < Floats::width; ++j) sum += row.values[j] * pull.values[j];
    });
  }
  for (int distance = 1; distance < lanes; distance *= 2)
    sum += __shfl_xor_sync(~0U, sum, distance);
  if (lane == 0 && i < job.count) store_number(job.out.even_row(i, head), job.out.dtype, sum);
}

}  // namespace

void multiply(const Cuda& gpu, const Dots& job, const Pair* pairs) {
  with_floats(job.rows, job.upstream, job.rows.widest, [&]<class Floats>(Floats) {
    // Fewer lanes than would cover a whole sector of memory would waste some of each load.
    const int64_t words = job.rows.widest / Floats::width;
    const uint64_t lanes =
        max_of(ceil_div(words, in_flight), min_of<int64_t>(words, 16 / Floats::width));
    const int lane_bits = std::bit_width(std::clamp<uint64_t>(lanes, 1, gpu::warp_size) - 1);
    gpu::launch(gpu, multiply_pairs<Floats>, gpu::grid_for(job.count * job.heads << lane_bits), job,
                pairs, lane_bits);
  });
}

}  // namespace rows
}  // namespace hotloop

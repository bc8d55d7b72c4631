// A thread takes one word of a token, of up to 16 bytes, and stores it for each of its slots.
// Bandwidth is the bound, and nearly all of it is for the stores.
#include "core/cuda/each.cuh"
#include "rows/experts/experts.hpp"
#include "rows/floats.cuh"

namespace hotloop {

template void each(const Cuda&, int64_t, const rows::ListSlots&);
template void each(const Cuda&, int64_t, const rows::PlaceSlots&);

namespace rows {
namespace {

template <class Bits>
struct Copier {
  Bits bits;

  __device__ static int bytes(const Spread&) { return sizeof(Bits); }
  __device__ Copier(const Spread&, const char* from) : bits(*reinterpret_cast<const Bits*>(from)) {}

  __device__ void store(const Spread&, char* to, int64_t, int fill) const {
    Bits word = bits;
    if (fill >= 0) memset(&word, fill, sizeof word);
    *reinterpret_cast<Bits*>(to) = word;
  }
};

template <class Floats>
struct Scaler {
  using Real = typename Floats::Value;

  Floats row;

  __device__ static int bytes(const Spread& job) { return Floats::width * job.rows.bytes; }
  __device__ Scaler(const Spread& job, const char* from) : row(Floats::at(from, job.tokens)) {}

  __device__ void store(const Spread& job, char* to, int64_t slot, int fill) const {
    Floats word = fill == 0 ? Floats{} : row;
    word.scale(fill < 0 ? job.gate<Real>(slot) : fill == 0 ? 0 : not_a_number<Real>);
    word.store(to, job.rows.dtype);
  }
};

template <class Carrier>
__global__ void spread_words(const __grid_constant__ Spread job, int64_t words) {
  const int64_t token = gpu::thread_number() / words;
  if (token >= job.count) return;
  const int64_t offset = (gpu::thread_number() - token * words) * Carrier::bytes(job);
  const Carrier carrier(job, job.tokens.even_row(token) + offset);
#pragma unroll 4
  for (int64_t slot = token * job.slots; slot < (token + 1) * job.slots; ++slot) {
    const auto [to, fill] = job.destination(slot);
    if (to != nullptr) carrier.store(job, to + offset, slot, fill);
  }
}

template <class Carrier>
void spread_with(const Cuda& gpu, const Spread& job, int64_t words) {
  gpu::launch(gpu, spread_words<Carrier>, gpu::grid_for(job.count * words), job, words);
}

}  // namespace

void run(const Cuda& gpu, const Spread& job, Arena& arena) {
  if (arena.sizing()) return;
  if (job.gates.data != nullptr) {
    return with_floats(job.tokens, job.rows, job.dim, [&]<class Floats>(Floats) {
      spread_with<Scaler<Floats>>(gpu, job, job.dim / Floats::width);
    });
  }
  const int64_t bytes = job.dim * job.rows.bytes;
  const uint64_t bits = job.tokens.address_bits() | job.rows.address_bits() | bytes;
  if (bits % 16 == 0) return spread_with<Copier<Word<16>>>(gpu, job, bytes / 16);
  if (bits % 4 == 0) return spread_with<Copier<Word<4>>>(gpu, job, bytes / 4);
  if (bits % 2 == 0) return spread_with<Copier<Word<2>>>(gpu, job, bytes / 2);
  spread_with<Copier<Word<1>>>(gpu, job, bytes);
}

}  // namespace rows
}  // namespace hotloop

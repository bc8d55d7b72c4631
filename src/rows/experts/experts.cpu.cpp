// Each thread takes whole tokens. A large result is written past the cache, which saves reading it.
#include "rows/experts/experts.hpp"

#include "core/simd/cache.hpp"
#include "core/simd/row.hpp"

namespace hotloop::rows {
namespace {

void scale_row(const Spread& job, char* to, const char* from, int64_t slot) {
  with_real_type(job.tokens.dtype, [&]<class T>(T) {
    using Real = decltype(widen(T{}));
    simd::for_each_vector<Real>(job.dim, [=, gate = job.gate<Real>(slot)](auto at) {
      at.store(reinterpret_cast<T*>(to), gate * at.load(reinterpret_cast<const T*>(from)));
    });
  });
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Spread& job, Arena& arena) {
  const int64_t bytes = job.dim * job.rows.bytes;
  if (arena.sizing() || bytes == 0) return;
  const bool streams = simd::is_worth_streaming(job.count * job.slots, bytes);
  parallel_by_shares(cpu.threads, job.count, grain_for(job.slots * bytes), [&](Piece piece) {
    for (int64_t token = piece.begin; token < piece.end; ++token) {
      const char* const from = job.tokens.even_row(token);
      for (int64_t slot = token * job.slots; slot < (token + 1) * job.slots; ++slot) {
        const auto [to, fill] = job.destination(slot);
        if (to == nullptr) continue;
        if (fill >= 0) {
          __builtin_memset(to, fill, bytes);
        } else if (job.gates.data != nullptr) {
          scale_row(job, to, from, slot);
        } else if (streams) {
          simd::stream_copy(to, from, bytes, from);
        } else {
          __builtin_memcpy(to, from, bytes);
        }
      }
    }
    if (streams) simd::finish_streaming();
  });
}

}  // namespace hotloop::rows

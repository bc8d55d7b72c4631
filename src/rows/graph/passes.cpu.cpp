#include "rows/graph/passes.hpp"

#include "core/simd/exp.hpp"
#include "core/simd/row.hpp"

namespace hotloop::rows {
namespace {

// A loop over an edge's heads runs in vectors, but takes too long to start for fewer than this.
constexpr int64_t least_run = 4;

// The exponents are left for a pass in vectors.
template <class T, class Real>
[[gnu::flatten]] void take_piece(const SoftmaxStep<Real> step, Piece piece) {
  const auto later = [](Real exponent) { return exponent; };
  const int64_t heads = step.heads;
  if (heads < least_run) {
    return for_each_element(piece.begin, piece.end, heads, [&](int64_t edge, int64_t head) {
      step.template take<T>(edge, head, head + 1, later);
    });
  }
  for (int64_t edge = piece.begin / heads; edge * heads < piece.end; ++edge) {
    step.template take<T>(edge, max_of<int64_t>(piece.begin - edge * heads, 0),
                          min_of(piece.end - edge * heads, heads), later);
  }
}

}  // namespace

template <Isa isa, class Real>
void take_step(Cpu<isa> cpu, const SoftmaxStep<Real>& step) {
  const int64_t scores = step.lookup.count() * step.heads;
  parallel_by_shares(cpu.threads, scores, grain_for(sizeof(Real)), [&](Piece piece) {
    const SoftmaxStep<Real> own = step;
    if constexpr (std::is_same_v<Real, double>) {
      take_piece<double>(own, piece);
    } else {
      with_dtype<float, Float16, BFloat16>(own.given.dtype,
                                           [&]<class T>(T) { take_piece<T>(own, piece); });
    }
    if (own.stage != SoftmaxStep<Real>::Stage::exponentiate) return;
    simd::for_each_vector<Real>(
        piece.end - piece.begin,
        [run = own.per_edge + piece.begin](auto at) { at.store(run, simd::exp(at.load(run))); });
  });
}

template void take_step(Cpu<simd::isa>, const SoftmaxStep<float>&);
template void take_step(Cpu<simd::isa>, const SoftmaxStep<double>&);

}  // namespace hotloop::rows

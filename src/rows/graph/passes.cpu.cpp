#include "rows/graph/passes.hpp"

#include "core/simd/exp.hpp"
#include "core/simd/row.hpp"

namespace hotloop::rows {

template <Isa isa, class Real>
void take_step(Cpu<isa> cpu, const SoftmaxStep<Real>& step) {
  const int64_t scores = step.lookup.count() * step.heads;
  parallel_by_shares(cpu.threads, scores, grain_for(sizeof(Real)), [&](Piece piece) {
    const SoftmaxStep<Real> own = step;
    own(piece.begin, piece.end, [](Real exponent) { return exponent; });
    if (own.stage != SoftmaxStep<Real>::Stage::exponentiate) return;
    simd::for_each_vector<Real>(
        piece.end - piece.begin,
        [run = own.per_edge + piece.begin](auto at) { at.store(run, simd::exp(at.load(run))); });
  });
}

template void take_step(Cpu<simd::isa>, const SoftmaxStep<float>&);
template void take_step(Cpu<simd::isa>, const SoftmaxStep<double>&);

}  // namespace hotloop::rows

#include "core/cuda/each.cuh"
#include "rows/graph/passes.hpp"

namespace hotloop {

template void each(const Cuda&, int64_t, const rows::ShareOut<float>&);
template void each(const Cuda&, int64_t, const rows::ShareOut<double>&);
template void each(const Cuda&, int64_t, const rows::ListAll<rows::ListEdgePairs>&);

namespace rows {
namespace {

template <class Real>
struct WithExp {
  SoftmaxStep<Real> step;

  __device__ void operator()(int64_t begin, int64_t end) const {
    for_each_element(begin, end, step.heads, [&](int64_t edge, int64_t head) {
      step.template take<void>(edge, head, head + 1, [](Real exponent) { return exp(exponent); });
    });
  }
};

}  // namespace

template <class Real>
void take_step(const Cuda& gpu, const SoftmaxStep<Real>& step) {
  each(gpu, step.lookup.count() * step.heads, WithExp<Real>{step});
}

template void take_step(const Cuda&, const SoftmaxStep<float>&);
template void take_step(const Cuda&, const SoftmaxStep<double>&);

}  // namespace rows
}  // namespace hotloop

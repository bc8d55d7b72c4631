#include "core/cuda/each.cuh"
#include "rows/bag/backward.hpp"

namespace hotloop {

template void each(const Cuda&, int64_t, const rows::CountPadding&);
template void each(const Cuda&, int64_t, const rows::ListBags&);
template void each(const Cuda&, int64_t, const rows::ListKeys&);

}  // namespace hotloop

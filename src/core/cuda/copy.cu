// A thread for each element. Dense copies that keep their type do not come here.
#include "core/copy.hpp"

#include "core/convert.hpp"
#include "core/cuda/each.cuh"

namespace hotloop {

template void each(const Cuda&, int64_t, const StridedCopy&);
template void each(const Cuda&, int64_t, const Conversion&);

}  // namespace hotloop

// What all the losses check, and how kernels see it.
#pragma once

#include "core/operand.hpp"
#include "core/strided.hpp"
#include "hotloop/loss.hpp"

namespace hotloop {
class Call;
struct Argument;
}  // namespace hotloop

namespace hotloop::loss {

/// The type that sums over T are kept in.
template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

inline DType real_of(DType dtype) { return dtype == DType::float64 ? dtype : DType::float32; }

/// The type in which to work on such an array. Only the CPU has float64.
inline DType real_on(Device device, DType dtype) {
  return device.is_cuda() ? DType::float32 : real_of(dtype);
}

/// Calls `body(T{})` for the type of some logits.
template <class Body>
void with_gpu_type(DType dtype, Body body) {
  with_dtype<float, BFloat16, Float16>(dtype, body);
}

template <class Body>
void with_cpu_type(DType dtype, Body body) {
  with_dtype<float, BFloat16, Float16, double>(dtype, body);
}

inline bool is_within(double value, double low, double high) {
  return value >= low && value <= high;
}

/// Refuses a scale or a cap that is out of range.
void check_shaping(const Call& call, double logit_scale, std::optional<double> softcap);

/// Refuses a type that the array's device does not take.
void check_logit_type(const Call& call, const char* name, const View& array);

}  // namespace hotloop::loss

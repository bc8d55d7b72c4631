#include "loss/operands.hpp"

#include "core/call.hpp"

namespace hotloop::loss {

void check_shaping(const Call& call, double logit_scale, std::optional<double> softcap) {
  if (softcap && !is_within(*softcap, 1e-30, 1e30))
    call.fail("softcap must be from 1e-30 to 1e30, got ", *softcap);
  if (!is_within(logit_scale, 1e-30, 1e30))
    call.fail("logit_scale must be from 1e-30 to 1e30, got ", logit_scale);
  if (softcap && !is_within(logit_scale / *softcap, 1e-36, 1e36))
    call.fail("logit_scale / softcap must be from 1e-36 to 1e36, got ", logit_scale / *softcap);
}

void check_logit_type(const Call& call, const char* name, const View& array) {
  const Argument argument{call.operation(), name, array};
  if (array.device.is_cuda()) {
    argument.dtype({DType::float32, DType::bfloat16, DType::float16});
  } else {
    argument.dtype({DType::float32, DType::bfloat16, DType::float16, DType::float64});
  }
}

}  // namespace hotloop::loss

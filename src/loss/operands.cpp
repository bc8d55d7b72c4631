#include "loss/operands.hpp"

#include "core/call.hpp"

namespace hotloop::loss {

Operand check_number(Call& call, const char* name, const Number& number) {
  if (!number.array) return {number.value};
  call.reads(name, *number.array)
      .dtype({DType::float32, DType::float64, DType::int32, DType::int64})
      .shape({});
  return {0, number.array->data, number.array->dtype};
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

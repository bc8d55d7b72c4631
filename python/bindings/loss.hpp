// The options that both files of the losses' bindings read.
#pragma once

#include "bindings.hpp"
#include "hotloop/loss/shards.hpp"

namespace hotloop::python {

/// The type of the logits decides that of the weights.
loss::CrossEntropyOptions loss_options(Call& call, const Named& given, DType logits);

loss::Shard shard_of(Call& call, const Named& given);

}  // namespace hotloop::python

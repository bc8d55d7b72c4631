"""A linear layer and cross entropy, with the layer's classes spread over ranks."""

from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from hotloop import _core
from hotloop._arrays import Call
from hotloop.loss._cross_entropy import CommonOptions
from hotloop.torch._common import Maybe, eager, real_of
from hotloop.torch._head.arguments import as_budget, is_wide, spread_out
from hotloop.torch._head.autograd import run_eagerly
from hotloop.torch._head.losses import DEFAULT_BUDGET, tokens_of
from hotloop.torch._head.products import Layer
from hotloop.torch._head.targets import Targets
from hotloop.torch._sharded.ranks import Group, Ranks


@eager
def linear_cross_entropy(
    hidden: Tensor,
    local_weight: Tensor,
    targets: Tensor,
    local_bias: Maybe = None,
    memory_budget: int = DEFAULT_BUDGET,
    *,
    first_class: int,
    classes: int,
    group: Group = None,
    class_weight: Maybe = None,
    logits_dtype: torch.dtype | None = None,
    skip_ignored: bool = False,
    **options: Unpack[CommonOptions],
) -> Tensor:
    """`hotloop.torch.linear_cross_entropy`, where this rank has the classes from `first_class` on.

    Every rank has the same hidden states, targets and options, with the whole of `class_weight`,
    and gets the same loss. The forward pass all-gathers six numbers a token. The backward pass
    gives the gradient of this rank's classes, and all-reduces that of `hidden`.
    """
    ranks = Ranks("distributed.linear_cross_entropy", group)
    exchange = _Exchange(ranks, int(np.prod(np.shape(targets))))
    try:
        operation, integer = ranks.operation, Call(ranks.operation).integer
        shard = integer("first_class", first_class, 64), integer("classes", classes, 64)
        if "weight" in options:
            raise TypeError(f"{operation}: the class weights are called class_weight here")
        named: Any = {**options, "weight": class_weight}
        layer, counted, operands, exchange.places, _ = tokens_of(
            operation,
            Layer(hidden, local_weight, local_bias),
            targets,
            named,
            skip_ignored,
            classes,
        )
        ranks.require_reachable("hidden", hidden.device)
        layer = layer._replace(hidden=_Replicated.apply(layer.hidden, ranks))
        flags = is_wide(operation, logits_dtype, layer), False, False

        def make(*arguments: Any) -> Targets:
            return _ShardedTargets(exchange, *shard, *arguments)

        value = run_eagerly(
            make, layer, as_budget(operation, memory_budget), counted, *flags, *operands
        )[0]
    except Exception:
        exchange.give_up(hidden, targets)
        raise
    is_reduced = options.get("reduction") != "none"
    return value if is_reduced else spread_out(value, exchange.places, targets.shape)


class _Exchange:
    """The forward pass's one collective. It has a row for every token, skipped or not, so that its
    size is known even to a rank that fails."""

    def __init__(self, ranks: Ranks, tokens: int) -> None:
        self.ranks, self.shape = ranks, (tokens, _core.sums_width)
        self.places: Maybe = None
        self._is_done = False

    def gather(self, sums: Tensor) -> Tensor:
        self._is_done = True
        if self.places is None:
            return self.ranks.stack(sums)
        spread = sums.new_zeros(self.shape).index_copy_(0, self.places, sums)
        return self.ranks.stack(spread).index_select(1, self.places)

    def give_up(self, hidden: Any, targets: Any) -> None:
        """The others may be waiting for this rank's sums. Zeros tell them that it has failed."""
        if not self._is_done:
            dtype = real_of(getattr(hidden, "dtype", torch.float32))
            device = self.ranks.device_near(hidden, targets)
            self.ranks.stack(torch.zeros(self.shape, dtype=dtype, device=device))


class _ShardedTargets(Targets):
    def __init__(
        self, exchange: _Exchange, first_class: int, classes: int, *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self.operation, self._exchange = exchange.ranks.operation, exchange
        self.first_class, self.classes = first_class, classes
        # Ranks may cut their tiles differently, so they meet only after the last.
        self.may_be_early = False

    def _all_parts(self, own: Tensor) -> Tensor:
        return self._exchange.gather(own)


class _Replicated(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """A tensor that every rank uses, and whose gradient is therefore the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.ranks.add_up(gradient)  # It is the engine's own tensor.
        return gradient, None

"""The objective of a target for each token: its cross entropy, and if asked the entropy too."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hotloop import _core, loss
from hotloop._arrays import Call, Described, Output, real_of
from hotloop.torch._common import Maybe
from hotloop.torch._common import real_of as real_type
from hotloop.torch._head.engine import Objective, cut
from hotloop.torch._head.products import ALL, Layer
from hotloop.torch._loss_options import DEFAULTS, SCHEMA, as_options, inverse_or_zero

# Where the tensor cores' blocks of 256 tokens would be mostly padding, or too few to fill the GPU,
# PyTorch's product and a pass over its logits are quicker. That pass takes about as long as the
# product does for hidden states of this width.
PASS_AS_WIDTH, _LEAST_FUSED_LOGITS = 500, 1 << 24
# The classes from which each token's greatest logit is guessed.
_PILOT_CLASSES = 256


class Targets(Objective):
    SCHEMA = f"Tensor targets, bool wide, bool stats, bool entropy, {SCHEMA}".replace(
        "? weight", "? class_weight"
    )
    LAYERS = 1
    CONSTANTS = slice(4, 7)
    """The arguments that must not need a gradient."""

    def __init__(
        self, layer: Layer, targets: Tensor, wide: bool, stats: bool, entropy: bool, *operands: Any
    ) -> None:
        self.operation = "torch.linear_log_probs" if stats else "torch.linear_cross_entropy"
        self.layers, self.targets, self.is_wide = [layer], targets, wide
        self.has_stats, self.has_entropy = stats, entropy
        self.first_class, self.classes = 0, layer.weight.shape[0]
        self.options: dict[str, Any] = DEFAULTS | as_options(*operands)
        self.token_weight = self.options.pop("token_weight")
        self.denominator = self.options.pop("denominator")
        self.is_reduced = self.may_be_early = self.options["reduction"] != "none"
        self.is_fused = suits_fused_product(self.operation, layer, self.options)
        self.keeps_exponentials = self.is_fused and not entropy
        self._real = real_type(layer.hidden.dtype)
        self._factor: Maybe = None

    @staticmethod
    def outputs(
        hidden: Described, _: Any, __: bool, stats: bool, entropy: bool, *operands: Any
    ) -> list[Output]:
        """The results, and then the sums."""
        tokens, real = hidden.shape[:1], real_of(hidden.dtype)
        is_reduced = as_options(*operands).get("reduction") != "none"
        return [
            (() if is_reduced else tokens, real),
            (tokens if entropy else (0,), real),
            (tokens if stats else (0,), "bool"),
            ((*tokens, _core.sums_width), real),
        ]

    def begin(self) -> None:
        hidden, tokens = self.layers[0].hidden, self.targets.shape[0]
        self._own = hidden.new_zeros((tokens, _core.sums_width), dtype=self._real)
        self.sums = torch.empty_like(self._own)
        self._losses = self.sums.new_empty(tokens)
        self._entropy = self.sums.new_empty(tokens if self.has_entropy else 0)
        self._is_top = self.sums.new_empty(tokens if self.has_stats else 0, dtype=torch.bool)
        if self.is_reduced:  # Tokens may be concluded in blocks. This names a bad one among all.
            self._reducer()

    def summarize(self, rows: slice, classes: range, logits: list[Tensor], turn: int) -> None:
        call = Call(self.operation, "logits", logits[0])
        sums = call.read("sums", cut(self._own, rows))
        targets, shard = self._tile(call, rows, classes)
        _core.summarize_tile(call.first, targets, shard, sums, *self._ending(call))

    def summarize_product(self, rows: slice, classes: range, keep: Maybe) -> None:
        kept = [] if keep is None else [self._guess(rows), keep]
        self._summarize_product(rows, classes, cut(self._own, rows), kept)

    def conclude(self, rows: slice) -> None:
        call = Call(self.operation, "sums", self._all_parts(cut(self._own, rows)))
        _core.conclude_tokens(
            call.first,
            call.read_as("targets", cut(self.targets, rows), "index"),
            self.classes,
            call.read("loss", cut(self._losses, rows)),
            call.read("entropy", cut(self._entropy, rows)) if self.has_entropy else None,
            call.read("is_top", cut(self._is_top, rows)) if self.has_stats else None,
            call.read("sums", cut(self.sums, rows)),
            *self._ending(call),
        )

    def results(self) -> tuple[Tensor, Tensor, Tensor]:
        # The results are handed over, so that autograd's node for them may hold this object.
        value, entropy, is_top = self._losses, self._entropy, self._is_top
        del self._losses, self._entropy, self._is_top
        if self.token_weight is not None:
            value = (value * self.token_weight).masked_fill_(self.uncounted(ALL), 0)
        if self.is_reduced:
            value = (value.sum(dtype=torch.float64) * self._reducer()).to(self._real)
        return value, entropy, is_top

    def prepare(self, rows: slice, upstream: tuple[Maybe, Maybe]) -> Maybe:
        for_loss, for_entropy = upstream
        sums = cut(self.sums, rows)
        if for_loss is None:
            for_loss = sums.new_zeros(())
        elif self.is_reduced:
            for_loss = (for_loss * self._reducer()).to(self._real)
        else:
            for_loss = cut(for_loss, rows)
        if self.token_weight is not None:
            for_loss = for_loss * cut(self.token_weight, rows)
        if not self.has_entropy:
            for_entropy = None
        self._slopes = sums.new_empty((sums.shape[0], _core.slopes_width))
        call = Call(self.operation, "sums", sums)
        _core.token_slopes(
            call.first,
            call.read_as("targets", cut(self.targets, rows), "index"),
            self.classes,
            call.read("upstream", for_loss if for_loss.dim() else for_loss.expand(len(sums))),
            None if for_entropy is None else call.read("upstream", cut(for_entropy, rows)),
            call.read_optional("reference", self.reference),
            call.read("slopes", self._slopes),
            *self._ending(call),
        )
        factors = None if self.reference is None else self._slopes[:, 0]
        self.reference = None  # It was these tokens' alone.
        return factors

    def differentiate(
        self, rows: slice, classes: range, logits: list[Tensor], dtype: torch.dtype
    ) -> None:
        call = Call(self.operation, "logits", logits[0])
        slopes, name = call.read("slopes", self._slopes), call.dtype(dtype)
        targets, shard = self._tile(call, rows, classes)
        _core.tile_gradient(call.first, targets, shard, slopes, name, *self._ending(call))

    def differentiate_product(self, rows: slice, classes: range, out: Tensor, kept: bool) -> None:
        call = Call(self.operation, "out", out)
        operands = *self._layer(call, rows, classes), *self._tile(call, rows, classes)
        slopes = call.read("slopes", self._slopes)
        _core.product_gradient(*operands, slopes, call.first, kept, *self._ending(call))

    def uncounted(self, rows: slice) -> Tensor:
        return is_ignored(cut(self.targets, rows), self.options["ignore_index"])

    def _all_parts(self, own: Tensor) -> Tensor:
        """The sums of every rank that has classes."""
        return own.unsqueeze(0)

    def _reducer(self) -> Tensor:
        """What the sum of the losses is multiplied by, in float64."""
        if self._factor is None:
            counting = {name: self.options[name] for name in ("ignore_index", "weight")}
            divisor = loss.mean_divisor(self.targets, self.classes, **counting)
            if self.options["reduction"] != "mean":
                self._factor = divisor.fill_(1)
            else:
                self._factor = inverse_or_zero(
                    divisor if self.denominator is None else self.denominator
                )
        return self._factor

    def _guess(self, rows: slice) -> Tensor:
        """Each token's greatest logit among a few classes."""
        if self.reference is None:
            sums = torch.zeros_like(cut(self.sums, rows))
            self._summarize_product(
                rows, range(len(self.layers[0].weight))[:_PILOT_CLASSES], sums, []
            )
            self.reference = sums[:, 0]
        return self.reference

    def _summarize_product(
        self, rows: slice, classes: range, sums: Tensor, kept: list[Tensor]
    ) -> None:
        call = Call(self.operation, "sums", sums)
        operands = *self._layer(call, rows, classes), *self._tile(call, rows, classes)
        views = [call.read("what is kept", each) for each in kept]
        _core.summarize_product(*operands, call.first, views, *self._ending(call))

    def _layer(
        self, call: Call, rows: slice, classes: range
    ) -> tuple[_core.Array, _core.Array, _core.Array | None, bool]:
        hidden, weight, bias = self.layers[0].part(rows, classes)
        views = call.read("hidden", hidden), call.read("weight", weight)
        return *views, call.read_optional("bias", bias), not self.is_wide

    def _tile(self, call: Call, rows: slice, classes: range) -> tuple[_core.Array, dict[str, int]]:
        shard = {"first_class": self.first_class + classes.start, "classes": self.classes}
        return call.read_as("targets", cut(self.targets, rows), "index"), shard

    def _ending(self, call: Call) -> tuple[dict[str, Any], bool, Call]:
        return self.options, self.has_entropy, call


def suits_fused_product(operation: str, layer: Layer, options: Mapping[str, Any]) -> bool:
    hidden, weight, bias = layer
    tokens, width = hidden.shape
    if (
        not hidden.is_cuda
        or tokens * weight.shape[0] < _LEAST_FUSED_LOGITS
        or -tokens % 256 * width > tokens * PASS_AS_WIDTH
        or options.get("label_smoothing", 0) != 0
        or (bias is not None and not bias.is_contiguous())
    ):
        return False
    call = Call(operation, "hidden", hidden.detach())
    return _core.has_fused_product(call.first, call.read("weight", weight.detach()))


def is_ignored(targets: Tensor, ignore_index: int) -> Tensor:
    """The comparison is in int64, since in uint8 an ignore_index of -100 would be 156."""
    return targets.long() == ignore_index

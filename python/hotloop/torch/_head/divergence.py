"""The objective of distillation: a student's divergence from a teacher, over the counted tokens."""

from typing import Any

import torch
from torch import Tensor

from hotloop import _core
from hotloop._arrays import Call, Described, Output, real_of
from hotloop.torch._common import Maybe
from hotloop.torch._common import real_of as real_type
from hotloop.torch._head.engine import Objective, cut
from hotloop.torch._head.products import Layer
from hotloop.torch._loss_options import inverse_or_zero

_OPTIONS = {
    "beta": "float",
    "temperature": "float",
    "student_logit_scale": "float",
    "student_softcap": "float?",
    "teacher_logit_scale": "float",
    "teacher_softcap": "float?",
}


class Divergence(Objective):
    SCHEMA = (
        "Tensor teacher_hidden, Tensor teacher_weight, Tensor? teacher_bias, Tensor? mask, "
        "Tensor? denominator, bool wide, "
    ) + ", ".join(f"{kind} {name}" for name, kind in _OPTIONS.items())
    LAYERS = 2
    CONSTANTS = slice(2, 5)

    operation = "torch.linear_divergence"

    def __init__(self, student: Layer, *arguments: Any) -> None:
        self.layers = [student, Layer(*arguments[:3])]
        self.mask, self.denominator, self.is_wide = arguments[3:6]
        self.options = dict(zip(_OPTIONS, arguments[6:], strict=True))
        self.rounds = _core.divergence_rounds(self.options["beta"])
        self._factor: Maybe = None

    @staticmethod
    def outputs(hidden: Described, *_: Any) -> list[Output]:
        real = real_of(hidden.dtype)
        sums = hidden.shape[0], _core.divergence_width
        return [((), real), ((0,), real), ((0,), "bool"), (sums, real)]

    def begin(self) -> None:
        hidden = self.layers[0].hidden
        self.sums = hidden.new_zeros(
            (hidden.shape[0], _core.divergence_width), dtype=real_type(hidden.dtype)
        )

    def summarize(self, rows: slice, classes: range, logits: list[Tensor], turn: int) -> None:
        call = Call(self.operation, "student", logits[0])
        teacher, sums = call.read("teacher", logits[1]), call.read("sums", cut(self.sums, rows))
        _core.summarize_divergence(call.first, teacher, turn, sums, self._options(rows), call)

    def conclude(self, rows: slice) -> None:
        """Each tile has left the divergence so far."""

    def results(self) -> tuple[Tensor, Tensor, Tensor]:
        value = self.sums[:, 0].sum(dtype=torch.float64) * self._reducer()
        return (
            value.to(self.sums.dtype),
            self.sums.new_empty(0),
            self.sums.new_empty(0, dtype=torch.bool),
        )

    def prepare(self, rows: slice, upstream: tuple[Maybe, Maybe]) -> None:
        for_loss = self.sums.new_zeros(()) if upstream[0] is None else upstream[0]
        self._scale = for_loss * self._reducer()

    def differentiate(
        self, rows: slice, classes: range, logits: list[Tensor], dtype: torch.dtype
    ) -> None:
        call = Call(self.operation, "student", logits[0])
        _core.divergence_gradient(
            call.first,
            call.read("teacher", logits[1]),
            call.read("sums", cut(self.sums, rows)),
            call.read("upstream", self._scale),
            call.dtype(dtype),
            self._options(rows),
            call,
        )

    def uncounted(self, rows: slice) -> Maybe:
        return None if self.mask is None else ~cut(self.mask, rows)

    def _options(self, rows: slice) -> dict[str, Any]:
        return self.options | {"mask": None if self.mask is None else cut(self.mask, rows)}

    def _reducer(self) -> Tensor | float:
        """What the sum of the divergences is multiplied by."""
        if self.denominator is None and self.mask is None:
            return 1 / max(self.sums.shape[0], 1)
        if self._factor is None:
            divisor = self.mask.sum() if self.denominator is None else self.denominator
            self._factor = inverse_or_zero(divisor)
        return self._factor

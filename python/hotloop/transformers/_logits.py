"""What a patched model's own code gets in place of its logits.

Models differ in what they do between the head and the loss, and a list of them would soon be out of
date. So the model's code runs as it is, on a stand-in. That records the steps which the fused loss
can take too, scaling and a soft cap, and refuses every other. A model is then either right or
refused.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor


class RefusalError(NotImplementedError):
    """Tells a refusal from a model's own NotImplementedError."""


def refuse(model: str, reason: str) -> NoReturn:
    raise RefusalError(f"hotloop.transformers.patch cannot vouch for {model}: {reason}")


class PendingLogits:
    """`outer * tanh(inner * head(hidden))`, or with no `outer` only the bracket."""

    def __init__(
        self,
        model: str,
        hidden: Tensor,
        classes: int,
        inner: float = 1.0,
        outer: float | None = None,
    ) -> None:
        self.model, self.hidden, self.classes = model, hidden, classes
        self.inner, self.outer = inner, outer
        self.shape = torch.Size((*hidden.shape[:-1], classes))
        self.dtype, self.device = hidden.dtype, hidden.device

    def options(self) -> dict[str, Any]:
        """The same, as `linear_cross_entropy` takes it."""
        if self.outer is None:
            return {"logit_scale": self.inner}
        return {"logit_scale": self.inner * self.outer, "softcap": self.outer}

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def tanh(self) -> "PendingLogits":
        if self.outer is not None:
            self._refuse("a second tanh")
        return PendingLogits(self.model, self.hidden, self.classes, self.inner, 1.0)

    def __mul__(self, factor: Any) -> "PendingLogits":
        factor = self._checked(factor)
        if self.outer is None:
            return PendingLogits(self.model, self.hidden, self.classes, self.inner * factor)
        return PendingLogits(self.model, self.hidden, self.classes, self.inner, self.outer * factor)

    def __rmul__(self, factor: Any) -> "PendingLogits":
        return self.__mul__(factor)

    def __truediv__(self, divisor: Any) -> "PendingLogits":
        return self.__mul__(1 / self._checked(divisor))

    def contiguous(self) -> "PendingLogits":
        return self

    def to(self, place: Any) -> "PendingLogits":
        """The loss is computed in float32, on the head's device, wherever the logits are sent."""
        if isinstance(place, torch.dtype) and place not in (self.dtype, torch.float32):
            self._refuse(f"a conversion to {place}")
        return self

    def float(self) -> "PendingLogits":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        given = [*args, *(kwargs or {}).values()]
        given += [each for group in given if isinstance(group, list | tuple) for each in group]
        logits = next(each for each in given if isinstance(each, cls))
        logits._refuse(getattr(function, "__name__", "a function"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self._refuse(f".{name}")

    def __getitem__(self, _: Any) -> NoReturn:
        self._refuse("indexing")

    def __setitem__(self, *_: Any) -> NoReturn:
        self._refuse("indexing")

    def _other_arithmetic(self, *_: Any) -> NoReturn:
        self._refuse("arithmetic other than scaling")

    __add__ = __radd__ = __sub__ = __rsub__ = __neg__ = __pow__ = _other_arithmetic
    __rtruediv__ = __matmul__ = __lt__ = __gt__ = __le__ = __ge__ = _other_arithmetic

    def _checked(self, factor: Any) -> Any:
        if not isinstance(factor, int | float) or not factor > 0:
            self._refuse("a factor that is not a positive number")
        return factor

    def _refuse(self, step: str) -> NoReturn:
        refuse(self.model, f"with labels, it applies {step} to its logits")

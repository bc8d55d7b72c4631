"""Training losses, fused with their gradients."""

from typing import Literal

from hotloop import _core
from hotloop._call import Call
from hotloop._frameworks import Array

__all__ = ["cross_entropy_with_grad"]


def cross_entropy_with_grad(
    logits: Array,
    targets: Array,
    *,
    out: Array | None = None,
    scale: float = 1.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int = -100,
) -> tuple[Array, Array]:
    """Returns the float32 loss, and scale * dloss/dlogits in the type of the logits.

    `logits` is [..., classes], float32 or bfloat16; `targets` is [...], int32 or int64.
    `out=logits` overwrites the logits with the gradient. Autograd does not see this call.

    Ignored rows have loss 0 and gradient 0; if all are ignored the mean is 0, where PyTorch gives
    NaN. A logit of -inf is a masked class. Any other target out of range raises IndexError: at once
    on the CPU, with nothing written, and from `hotloop.synchronize()` on a GPU.
    """
    call = Call("loss.cross_entropy_with_grad", "logits", logits)
    mode = call.choice("reduction", reduction, _core.Reduction)
    shape = call.first.shape
    loss, loss_view = call.empty(shape[:-1] if mode is _core.Reduction.none else (), "float32")
    gradient, gradient_view = call.output(out, shape, call.first.dtype)
    _core.cross_entropy_with_grad(
        call.first,
        call.read("targets", targets),
        loss_view,
        gradient_view,
        mode,
        call.integer("ignore_index", ignore_index, bits=64),
        call.number("scale", scale),
        call,
    )
    call.changed(out)
    return loss, gradient

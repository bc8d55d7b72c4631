"""The losses of a linear layer beside eager PyTorch, each checked against float64.

Every loss is a sum: under a mean, float16 would need a loss scaler.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hotloop.torch
from bench.harness import require
from bench.sweep.contest import Contest, Recipe, SweepBench
from bench.sweep.draws import Draw, Draws
from bench.sweep.loss import Logits, choose_options, draw_type, plain_loss, with_gradients

# A divergence has no large entry for a target, so in float16 it needs a loss scaler even then.
_LOSS_SCALE = 64

Loss = Callable[[Tensor, Tensor], Tensor]


def make_layer(logits: Logits, hidden: int) -> tuple[Tensor, Tensor]:
    return (
        torch.randn(logits.tokens, hidden, dtype=logits.dtype),
        torch.randn(logits.classes, hidden, dtype=logits.dtype) / hidden**0.5,
    )


def contest(logits: Logits, inputs: tuple[Tensor, Tensor], ours: Loss, plain: Loss) -> Contest:
    def check(got: tuple[Tensor, ...]) -> None:
        # The logits, their gradient and each result are rounded to the type, by half an epsilon.
        # The error of a product's long sum grows as the root of its length.
        allowed = 1.5 * torch.finfo(logits.dtype).eps
        allowed += logits.accuracy * max(logits.tokens, logits.classes, 10_000) ** 0.5 / 100
        exact = with_gradients(plain, *(each.double() for each in inputs))
        for what, one, wanted in zip(("loss", "for hidden", "for weight"), got, exact, strict=True):
            require((one - wanted).norm() <= allowed * wanted.norm(), what)

    peers = {"PyTorch": lambda: with_gradients(plain, *inputs)}
    return Contest(lambda: with_gradients(ours, *inputs), check, peers)


def linear_cross_entropy(_: SweepBench, logits: Logits, hidden: int, option: str) -> Contest:
    inputs, targets = make_layer(logits, hidden), torch.randint(logits.classes, (logits.tokens,))
    options: Any = choose_options(option, logits, targets) | {"reduction": "sum"}
    fused = partial(hotloop.torch.linear_cross_entropy, targets=targets, **options)
    return contest(logits, inputs, fused, lambda h, w: plain_loss(h @ w.T, targets, **options))


def log_softmax(hidden: Tensor, weight: Tensor) -> Tensor:
    """In float32 at least, as a trainer takes it."""
    return (hidden @ weight.T).log_softmax(1, torch.promote_types(hidden.dtype, torch.float32))


def linear_log_probs(_: SweepBench, logits: Logits, hidden: int) -> Contest:
    """Like the peer, it rounds its logits to the layer's type."""
    inputs, targets = make_layer(logits, hidden), torch.randint(logits.classes, (logits.tokens,))

    def ours(states: Tensor, weight: Tensor) -> Tensor:
        out = hotloop.torch.linear_log_probs(
            states, weight, targets, entropy=True, logits_dtype=None
        )
        return out.log_prob - out.entropy

    def plain(*layer: Tensor) -> Tensor:
        logs = log_softmax(*layer)
        return logs.gather(1, targets[:, None])[:, 0] + (logs.exp() * logs).sum(1)

    return contest(logits, inputs, ours, plain)


def linear_divergence(_: SweepBench, logits: Logits, hidden: int) -> Contest:
    inputs, teacher = make_layer(logits, hidden), make_layer(logits, hidden)

    def ours(states: Tensor, weight: Tensor) -> Tensor:
        return hotloop.torch.linear_divergence(
            states, weight, *teacher, denominator=1 / _LOSS_SCALE
        )

    def plain(*layer: Tensor) -> Tensor:
        taught = log_softmax(*(each.to(layer[0].dtype) for each in teacher))
        return (taught.exp() * (taught - log_softmax(*layer))).sum() * _LOSS_SCALE

    return contest(logits, inputs, ours, plain)


def draw_layer(draw: Draw) -> dict[str, Any]:
    dtype, hidden, classes = draw_type(draw), draw.size(32, 4096), draw.size(200, 262_144)
    # Most CPUs have no arithmetic in 16 bits, and PyTorch's products crawl on them.
    products = draw.by_device(cpu=1 << (32 if dtype.itemsize > 2 else 27), gpu=1 << 40)
    classes = min(classes, draw.by_device(cpu=1 << 24, gpu=1 << 28) // hidden)
    tokens = draw.amount(1, min(products // (hidden * classes), (1 << 28) // classes, 32_768))
    return {"logits": Logits(tokens, classes, dtype), "hidden": hidden}


def recipes(draws: Draws) -> Iterator[Recipe]:
    for draw in draws("linear_cross_entropy", 10):
        option = draw.one_of("none", "ignored", "softcap")
        yield partial(linear_cross_entropy, **draw_layer(draw), option=option)
    for operation in (linear_log_probs, linear_divergence):
        for draw in draws(operation.__name__, 5):
            yield partial(operation, **draw_layer(draw))

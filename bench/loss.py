"""Mean cross entropy and its gradient."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn.functional import cross_entropy

from bench.harness import Bench, Case, Timings, require
from hotloop import loss

_GPU_SHAPES = (
    (8192, 32_000, "bfloat16"),
    (8192, 50_257, "bfloat16"),
    (8192, 128_256, "bfloat16"),
    (4096, 262_144, "bfloat16"),
    (8192, 50_257, "float32"),
)
_CPU_SHAPES = ((512, 50_257, "float32"),)


def check(
    logits: torch.Tensor, targets: torch.Tensor, value: torch.Tensor, gradient: torch.Tensor
) -> None:
    total = 0.0
    for part, classes, got in zip(
        logits.split(256), targets.split(256), gradient.split(256), strict=True
    ):
        exact = part.double().requires_grad_()
        share = cross_entropy(exact, classes, reduction="sum") / len(logits)
        (expected,) = torch.autograd.grad(share, exact)
        rounding = torch.finfo(logits.dtype).eps / 2 + 1e-5
        require(((got - expected).abs() <= rounding * expected.abs()).all(), "gradient")
        total += share.item()
    require(abs(value.item() - total) <= 1e-5 * total, "loss")


def with_grad(bench: Bench, tokens: int, classes: int, dtype: str) -> Timings:
    logits = torch.randn(tokens, classes, dtype=getattr(torch, dtype))
    targets = torch.randint(classes, (tokens,))
    value, gradient = loss.cross_entropy_with_grad(logits, targets)
    check(logits, targets, value, gradient)

    def through_autograd(function: Callable[..., torch.Tensor]) -> float:
        leaf = logits.detach().requires_grad_()
        return bench.time(lambda: torch.autograd.grad(function(leaf, targets), leaf), flush=True)

    peers = {"copy": bench.time_copy(logits), "PyTorch": through_autograd(cross_entropy)}
    if bench.on_gpu:
        peers["torch.compile"] = through_autograd(torch.compile(cross_entropy, dynamic=False))
    ours = bench.time(
        lambda: loss.cross_entropy_with_grad(logits, targets, out=gradient), flush=True
    )
    return Timings(ours, peers)


def cases(bench: Bench) -> Iterator[Case]:
    for tokens, classes, dtype in _GPU_SHAPES if bench.on_gpu else _CPU_SHAPES:
        name = f"loss.cross_entropy {tokens} x {classes} {dtype}"
        yield Case(name, partial(with_grad, bench, tokens, classes, dtype))

"""Losses beside eager PyTorch. Each is checked against the same formula in float64."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import hotloop.torch
from bench.harness import require
from bench.loss import plain_balance
from bench.sweep.contest import Contest, Recipe, SweepBench, require_close, rounding
from bench.sweep.draws import Draw, Draws
from hotloop import loss

_OPTIONS = ("none", "ignored", "smoothing", "weight", "softcap", "z_loss", "per_token")
_IGNORED = -100


class Logits(NamedTuple):
    tokens: int
    classes: int
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.tokens}x{self.classes} {self.dtype}"

    def make(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits and their targets."""
        logits = torch.randn(self.tokens, self.classes, dtype=self.dtype)
        return logits, torch.randint(self.classes, (self.tokens,))

    @property
    def accuracy(self) -> float:
        """The relative error allowed in the arithmetic, which is in float32 or float64."""
        return 1e-12 if self.dtype == torch.float64 else 1e-5


def draw_type(draw: Draw) -> torch.dtype:
    on_cpu_only = draw.by_device(cpu=(torch.float64,), gpu=())
    return draw.one_of(torch.float32, torch.bfloat16, torch.float16, *on_cpu_only)


def draw_logits(draw: Draw, most_classes: int = 262_144, most_tokens: int = 1 << 20) -> Logits:
    classes = draw.size(2, most_classes)
    most = min(draw.by_device(cpu=1 << 24, gpu=1 << 28) // classes, most_tokens)
    return Logits(draw.amount(1, most), classes, draw_type(draw))


def choose_options(name: str, shape: Logits, targets: torch.Tensor) -> dict[str, Any]:
    """hotloop's keywords for one of `_OPTIONS`. "ignored" marks 70% of the targets instead."""
    if name == "ignored":
        targets[1:][torch.rand(shape.tokens - 1) < 0.7] = _IGNORED
    real = torch.promote_types(shape.dtype, torch.float32)
    # Class weights that every type holds exactly, since PyTorch wants them in that of the logits.
    weight = torch.randint(1, 5, (shape.classes,)).to(real)
    options: dict[str, dict[str, Any]] = {
        "smoothing": {"label_smoothing": 0.1},
        "weight": {"weight": weight},
        "softcap": {"softcap": 30.0},
        "z_loss": {"z_loss": 1e-4},
        "per_token": {"reduction": "none"},
    }
    return options.get(name, {})


def plain_loss(
    logits: torch.Tensor,
    targets: torch.Tensor,
    softcap: float = 0,
    z_loss: float = 0,
    **options: Any,
) -> torch.Tensor:
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if "weight" in options:
        options["weight"] = options["weight"].to(logits.dtype)
    value = functional.cross_entropy(logits, targets, **options)
    return value + z_loss * logits.logsumexp(1).square().mean() if z_loss else value


def with_gradients(
    function: Callable[..., torch.Tensor], *inputs: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """The function's value, and then the gradient of its sum for each input."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    value = function(*leaves)
    return value.detach(), *torch.autograd.grad(value.sum() if value.dim() else value, leaves)


def require_value(shape: Logits, got: torch.Tensor, exact: torch.Tensor, what: str) -> None:
    """For numbers that come of subtracting others of about 1."""
    require_close(got, exact, shape.accuracy * (1 + exact.abs()), what)


def require_gradient(shape: Logits, got: torch.Tensor, exact: torch.Tensor) -> None:
    """Each entry is rounded once. One that cancels may be off by a share of a typical one."""
    size = exact.abs()
    size += size.mean()
    require_close(
        got, exact, rounding(exact, shape.dtype).add_(size, alpha=shape.accuracy), "gradient"
    )


def cross_entropy(_: SweepBench, logits: Logits, option: str) -> Contest:
    z, targets = logits.make()
    options = choose_options(option, logits, targets)
    return Contest(
        lambda: loss.cross_entropy(z, targets, **options),
        lambda got: require_value(logits, got, plain_loss(z.double(), targets, **options), "loss"),
        {"PyTorch": lambda: plain_loss(z, targets, **options)},
    )


def loss_and_gradient(_: SweepBench, logits: Logits, option: str, way: str) -> Contest:
    """By one fused call, by `hotloop.torch`, or by the three halves of a sharded loss."""
    z, targets = logits.make()
    options = choose_options(option, logits, targets)
    plain = partial(plain_loss, targets=targets, **options)

    def in_halves() -> tuple[torch.Tensor, torch.Tensor]:
        whole: dict[str, Any] = {"classes": logits.classes, **options}
        summary = loss.summarize_shard(z, targets, first_class=0, **whole)
        value, merged = loss.merge_summaries(summary[None], targets, dtype=z.dtype, **whole)
        return value, loss.shard_gradient(z, targets, merged, first_class=0, **whole)

    def check(got: tuple[torch.Tensor, torch.Tensor]) -> None:
        value, gradient = with_gradients(plain, z.double())
        require_value(logits, got[0], value, "loss")
        require_gradient(logits, got[1], gradient)

    differentiable = partial(hotloop.torch.cross_entropy, targets=targets, **options)
    ways = {
        "fused": lambda: loss.cross_entropy_with_grad(z, targets, **options),
        "autograd": lambda: with_gradients(differentiable, z),
        "shard": in_halves,
    }
    return Contest(ways[way], check, {"PyTorch": lambda: with_gradients(plain, z)})


def probabilities(_: SweepBench, logits: Logits) -> Contest:
    z, targets = logits.make()[0], logits.make()[0].softmax(1)

    def check(got: tuple[torch.Tensor, torch.Tensor]) -> None:
        value, gradient = with_gradients(partial(plain_loss, targets=targets.double()), z.double())
        require_value(logits, got[0], value, "loss")
        require_gradient(logits, got[1], gradient)

    peers = {"PyTorch": lambda: with_gradients(partial(plain_loss, targets=targets), z)}
    return Contest(lambda: loss.cross_entropy_with_grad(z, targets), check, peers)


def token_stats(_: SweepBench, logits: Logits) -> Contest:
    z, targets = logits.make()

    def plain(z: torch.Tensor) -> tuple[torch.Tensor, ...]:
        log_probs = z.log_softmax(1)
        entropy = -(log_probs.exp() * log_probs).sum(1)
        chosen = log_probs.gather(1, targets[:, None])[:, 0]
        return chosen, z[:, 0] - log_probs[:, 0], entropy, z.argmax(1)

    def check(got: loss.TokenStats) -> None:
        *numbers, argmax = plain(z.double())
        for name, exact in zip(got._fields[:3], numbers, strict=True):
            require_value(logits, getattr(got, name), exact, name)
        require(torch.equal(got.argmax, argmax), "argmax")

    return Contest(lambda: loss.token_stats(z, targets), check, {"PyTorch": lambda: plain(z)})


def log_softmax_nll(_: SweepBench, logits: Logits) -> Contest:
    z, targets = logits.make()

    def plain(z: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        log_probs = z.log_softmax(1)
        return functional.nll_loss(log_probs, targets), log_probs

    def check(got: tuple[torch.Tensor, torch.Tensor]) -> None:
        value, log_probs = plain(z.double())
        require_value(logits, got[0], value, "loss")
        allowed = rounding(log_probs, logits.dtype) + logits.accuracy * (1 - log_probs)
        require_close(got[1], log_probs, allowed, "log-probabilities")

    return Contest(lambda: loss.log_softmax_nll(z, targets), check, {"PyTorch": lambda: plain(z)})


def nll_backward(_: SweepBench, logits: Logits) -> Contest:
    z, targets = logits.make()
    log_probs, minus_ones = z.log_softmax(1), -torch.ones(logits.tokens, 1, dtype=logits.dtype)

    def plain(log_probs: torch.Tensor) -> torch.Tensor:
        return log_probs.exp().scatter_add_(1, targets[:, None], minus_ones.to(log_probs.dtype))

    return Contest(
        lambda: loss.nll_backward(log_probs, targets, 1.0),
        lambda got: require_gradient(logits, got, plain(log_probs.double())),
        {"PyTorch": lambda: plain(log_probs)},
    )


def load_balance_loss(_: SweepBench, probs: Logits, k: int) -> Contest:
    z = probs.make()[0]
    p, experts = z.softmax(1), z.topk(k).indices
    plain = partial(plain_balance, experts=experts)

    def check(got: tuple[torch.Tensor, torch.Tensor]) -> None:
        value, gradient = with_gradients(plain, p.double())
        require_value(probs, got[0], value, "loss")
        require_gradient(probs, got[1], gradient)

    fused = partial(hotloop.torch.load_balance_loss, experts=experts)
    return Contest(
        lambda: with_gradients(fused, p), check, {"PyTorch": lambda: with_gradients(plain, p)}
    )


def router_loss(_: SweepBench, logits: Logits, k: int) -> Contest:
    z, upstream = logits.make()[0], torch.randn(logits.tokens, k, dtype=logits.dtype)

    def plain(z: torch.Tensor, experts: torch.Tensor | None = None) -> tuple[torch.Tensor, ...]:
        probs = z.softmax(1)
        gates, experts = probs.topk(k) if experts is None else (probs.gather(1, experts), experts)
        value = plain_balance(probs, experts) + 1e-3 * z.logsumexp(1).square().mean()
        return value, experts, gates / gates.sum(1, keepdim=True)

    def passes(route: Callable[..., Any], z: torch.Tensor) -> tuple[torch.Tensor, ...]:
        leaf = z.detach().requires_grad_()
        value, experts, gates = route(leaf)
        (gradient,) = torch.autograd.grad((value, gates), leaf, (None, upstream.to(gates.dtype)))
        return value.detach(), experts, gates.detach(), gradient

    def check(got: tuple[torch.Tensor, ...]) -> None:
        # Logits can tie, so the reference follows hotloop's experts once they prove to be the best.
        experts = got[1].long()
        require(torch.equal(z.gather(1, experts), z.topk(k).values), "experts")
        value, _, gates, gradient = passes(partial(plain, experts=experts), z.double())
        require_value(logits, got[0], value, "loss")
        require_close(got[2], gates, rounding(gates, logits.dtype) + logits.accuracy, "gates")
        # The gradient is a difference of terms as large as the gates' own, which is about 1.
        allowed = rounding(gradient, logits.dtype) + logits.accuracy
        require_close(got[3], gradient, allowed, "gradient")

    fused = partial(hotloop.torch.router_loss, k=k, z_loss=1e-3)
    return Contest(lambda: passes(fused, z), check, {"PyTorch": lambda: passes(plain, z)})


def recipes(draws: Draws) -> Iterator[Recipe]:
    for draw in draws("cross_entropy", 9):
        yield partial(cross_entropy, logits=draw_logits(draw), option=draw.one_of(*_OPTIONS))
    for way, count in (("fused", 16), ("autograd", 9), ("shard", 3)):
        for draw in draws(way, count):
            option = draw.one_of(*_OPTIONS)
            yield partial(loss_and_gradient, logits=draw_logits(draw), option=option, way=way)
    for operation in (token_stats, log_softmax_nll, nll_backward):
        for draw in draws(operation.__name__, 4):
            yield partial(operation, logits=draw_logits(draw))
    for draw in draws("probabilities", 4):
        yield partial(probabilities, logits=draw_logits(draw))
    for draw in draws("load_balance_loss", 4):
        probs = draw_logits(draw, 512, 1 << 18)
        yield partial(load_balance_loss, probs=probs, k=draw.size(1, min(probs.classes, 8)))
    for draw in draws("router_loss", 6):
        logits = draw_logits(draw, 512, 1 << 18)
        yield partial(router_loss, logits=logits, k=draw.size(1, min(logits.classes, 8)))

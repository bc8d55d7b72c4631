"""Each loss with its gradient."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn.functional import cross_entropy

import hotloop.torch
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


def time_liger(bench: Bench, logits: torch.Tensor, targets: torch.Tensor) -> float:
    """Its forward pass, which writes the gradient over the logits and waits for the device."""
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    leaf = logits.clone().requires_grad_()
    return bench.time(lambda: LigerCrossEntropyFunction.apply(leaf, targets, None), flush=True)


def with_grad(bench: Bench, tokens: int, classes: int, dtype: str) -> Timings:
    logits = torch.randn(tokens, classes, dtype=getattr(torch, dtype))
    targets = torch.randint(classes, (tokens,))
    value, gradient = loss.cross_entropy_with_grad(logits, targets)
    check(logits, targets, value, gradient)

    def through_autograd(function: Callable[..., torch.Tensor]) -> float:
        leaf = logits.detach().requires_grad_()
        return bench.time(lambda: torch.autograd.grad(function(leaf, targets), leaf), flush=True)

    peers = bench.time_copy(logits)
    if bench.with_peers:
        peers["PyTorch"] = through_autograd(cross_entropy)
    if bench.with_peers and bench.on_gpu:
        peers["torch.compile"] = through_autograd(torch.compile(cross_entropy, dynamic=False))
        if importlib.util.find_spec("liger_kernel"):
            peers["Liger"] = time_liger(bench, logits, targets)
    ours = bench.time(
        lambda: loss.cross_entropy_with_grad(logits, targets, out=gradient), flush=True
    )
    return Timings(ours, peers)


def in_halves(bench: Bench, tokens: int, classes: int, dtype: str) -> Timings:
    """What one rank does around its collective, here with all the classes."""
    logits = torch.randn(tokens, classes, dtype=getattr(torch, dtype))
    targets, gradient = torch.randint(classes, (tokens,)), torch.empty_like(logits)

    def work() -> torch.Tensor:
        summary = loss.summarize_shard(logits, targets, first_class=0, classes=classes)
        value, merged = loss.merge_summaries(summary[None], targets, classes=classes)
        loss.shard_gradient(logits, targets, merged, first_class=0, classes=classes, out=gradient)
        return value

    check(logits, targets, work(), gradient)
    return Timings(bench.time(work, flush=True), bench.time_copy(logits))


def with_autograd(bench: Bench, tokens: int, classes: int, dtype: str) -> Timings:
    logits = torch.randn(tokens, classes, dtype=getattr(torch, dtype), requires_grad=True)
    targets = torch.randint(classes, (tokens,))

    def work() -> torch.Tensor:
        logits.grad = None
        value = hotloop.torch.cross_entropy(logits, targets)
        value.backward()
        return value

    value = work()
    check(logits.detach(), targets, value, logits.grad)
    return Timings(bench.time(work, flush=True), bench.time_copy(logits.detach()))


def plain_balance(probs: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    shares = torch.zeros_like(probs).scatter_(1, experts, 1).mean(0)
    return probs.shape[1] * (shares * probs.mean(0)).sum()


def routing(bench: Bench, tokens: int, count: int, k: int, fused: bool) -> Timings:
    """The balance loss of given probabilities, or if `fused` all of routing, from the logits."""
    logits = torch.randn(tokens, count)
    probs, chosen, upstream = logits.softmax(-1), logits.topk(k).indices, torch.randn(tokens, k)

    def gradient(ours: bool) -> torch.Tensor:
        leaf = (logits if fused else probs).detach().requires_grad_()
        if not fused:
            balance = hotloop.torch.load_balance_loss if ours else plain_balance
            return torch.autograd.grad(balance(leaf, chosen), leaf)[0]
        if ours:
            value, _, gates = hotloop.torch.router_loss(leaf, k, z_loss=1e-3)
        else:
            gates, experts = (scores := leaf.softmax(-1)).topk(k)
            gates = gates / gates.sum(-1, keepdim=True)
            value = plain_balance(scores, experts) + 1e-3 * leaf.logsumexp(-1).square().mean()
        return torch.autograd.grad((value, gates), leaf, (None, upstream))[0]

    wanted = gradient(False)
    # Rounded probabilities can tie where logits do not, so a few rows may differ.
    wrong = (gradient(True) - wanted).norm(dim=1) > 1e-4 * wanted.norm(dim=1)
    require(wrong.sum() <= 2, "gradient")
    peers = {"PyTorch": bench.time_in_graph(partial(gradient, False))} if bench.with_peers else {}
    return Timings(bench.time_in_graph(partial(gradient, True)), peers)


def cases(bench: Bench) -> Iterator[Case]:
    shapes = _GPU_SHAPES if bench.on_gpu else _CPU_SHAPES
    for name, measure in (("cross_entropy", with_grad), ("autograd", with_autograd)):
        for shape in shapes:
            yield Case("loss.{} {} x {} {}".format(name, *shape), partial(measure, bench, *shape))
    # The shards of 128,256 classes on 1, 8 and 64 ranks.
    for shape in [(8192, 128_256 // n, "bfloat16") for n in (1, 8, 64)] if bench.on_gpu else shapes:
        yield Case("loss.shard {} x {} {}".format(*shape), partial(in_halves, bench, *shape))
    for count, k, fused in ((8, 2, False), (256, 8, False), (256, 8, True)):
        name = f"loss.{'router_loss' if fused else 'load_balance'} 16384 x {count}, top {k}"
        yield Case(name, partial(routing, bench, 16_384, count, k, fused))

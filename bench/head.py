"""A language model's head in bfloat16, with both gradients, beside its three bare products."""

import importlib.util
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import hotloop.torch
from bench.harness import Bench, Case, Timings, Work, require

_SHAPES = (8192, 4096, 128_256), (8192, 2304, 256_000), (16_384, 1024, 151_936), (8192, 768, 50_257)
_LARGE_BUDGET = 4 << 30
_TURNS = 3

Loss = Callable[[Tensor, Tensor], Tensor]


def peak_bytes(work: Work) -> int:
    """Beyond what was allocated before, and beyond the tensors that `work` returns."""
    torch.cuda.reset_peak_memory_stats()
    results = work()
    peak = int(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
    del results
    return peak


def by_turns(bench: Bench, works: dict[str, Work]) -> Timings:
    """The first is hotloop's. A GPU's clock falls as it warms, so the others take turns with it."""
    works = works if bench.with_peers else dict([next(iter(works.items()))])
    turns = [[bench.time(work) for work in works.values()] for _ in range(_TURNS)]
    ours, *peers = map(statistics.median, zip(*turns, strict=True))
    peaks = {name: peak_bytes(work) for name, work in works.items()}
    return Timings(ours, dict(zip(list(works)[1:], peers, strict=True)), peaks)


def layer(tokens: int, width: int, classes: int) -> tuple[Tensor, Tensor]:
    hidden = torch.randn(tokens, width, dtype=torch.bfloat16)
    weight = torch.randn(classes, width, dtype=torch.bfloat16) / width**0.5
    return hidden.requires_grad_(), weight.requires_grad_()


def contest(
    bench: Bench, leaves: tuple[Tensor, Tensor], ours: Loss, plain: Loss, peers: dict[str, Loss]
) -> Timings:
    def step(loss: Loss) -> tuple[Tensor, ...]:
        value = loss(*leaves)
        return value.detach(), *(torch.autograd.grad(value, leaves) if value.requires_grad else ())

    for got, wanted in zip(step(ours), step(plain), strict=True):
        require((got - wanted).float().norm() <= 0.01 * wanted.float().norm(), "loss and gradients")

    def products() -> tuple[Tensor, ...]:
        hidden, weight = (each.detach() for each in leaves)
        logits = hidden @ weight.T
        return logits @ weight, logits.T @ hidden

    others = {name: partial(step, loss) for name, loss in peers.items()}
    return by_turns(bench, {"hotloop": partial(step, ours), "three products": products, **others})


def compiled(plain: Loss) -> dict[str, Loss]:
    torch.compiler.reset()
    return {"torch.compile": torch.compile(plain, dynamic=False)}


def cross_entropy(
    bench: Bench, shape: tuple[int, int, int], ignored: float = 0, **options: Any
) -> Timings:
    """Only the default options are timed beside the other fused losses."""
    targets = torch.randint(shape[2], shape[:1]).masked_fill(torch.rand(shape[0]) < ignored, -100)

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        return functional.cross_entropy((hidden @ weight.T).float(), targets)

    peers: dict[str, Loss] = {}
    if bench.with_peers and not options:
        peers = compiled(plain)
        if importlib.util.find_spec("liger_kernel"):
            from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss as Liger

            peers["Liger"] = lambda hidden, weight: Liger()(weight, hidden, targets)
        if hasattr(functional, "linear_cross_entropy"):
            in_chunks = torch.nn.LinearCrossEntropyOptions()
            peers["PyTorch's own"] = partial(
                functional.linear_cross_entropy, target=targets, options=in_chunks
            )
    ours = partial(hotloop.torch.linear_cross_entropy, targets=targets, **options)
    return contest(bench, layer(*shape), ours, plain, peers)


def log_probs(
    bench: Bench, shape: tuple[int, int, int], trains: bool = True, **options: Any
) -> Timings:
    targets, upstream = torch.randint(shape[2], shape[:1]), torch.rand(2, shape[0])

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        out = hotloop.torch.linear_log_probs(hidden, weight, targets, entropy=True, **options)
        return (torch.stack(out[:2]) * upstream).sum()

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        logs = (hidden @ weight.T).float().log_softmax(1)
        both = logs.gather(1, targets[:, None])[:, 0], -(logs.exp() * logs).sum(1)
        return (torch.stack(both) * upstream).sum()

    with torch.set_grad_enabled(trains):
        return contest(bench, layer(*shape), ours, plain, {} if options else compiled(plain))


def divergence(bench: Bench, shape: tuple[int, int, int], **options: Any) -> Timings:
    teacher = [each.detach() for each in layer(*shape)]

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        return hotloop.torch.linear_divergence(hidden, weight, *teacher, **options)

    def plain(*student: Tensor) -> Tensor:
        s, t = ((hidden @ weight.T).float().log_softmax(1) for hidden, weight in (student, teacher))
        return (t.exp() * (t - s)).sum(1).mean()

    return contest(bench, layer(*shape), ours, plain, {} if options else compiled(plain))


def llama(bench: Bench) -> Timings:
    """A forward and a backward pass. Its memory is all but the weights."""
    import transformers

    from hotloop.transformers import patch, unpatch

    config = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config).bfloat16().train()
    ids = torch.randint(config.vocab_size, (4, 2048))

    def step() -> Tensor:
        value = model(input_ids=ids, labels=ids, use_cache=False).loss
        value.backward()
        model.zero_grad()
        return value.detach()

    seconds, peaks, values = dict[str, list[float]](), {}, {}
    for name, change in [("stock", unpatch), ("hotloop", patch)] * _TURNS:
        change(model)
        with torch._C.DisableTorchFunction():  # See Bench.time_host.
            seconds.setdefault(name, []).append(bench.time(step))
        peaks[name] = peak_bytes(step)
        values[name] = step()
    require(abs(values["hotloop"] / values["stock"] - 1) < 1e-4, "loss")
    ours, stock = (statistics.median(seconds[name]) for name in ("hotloop", "stock"))
    return Timings(ours, {"stock": stock}, peaks)


def cases(bench: Bench) -> Iterator[Case]:
    if not bench.on_gpu:
        return
    first = _SHAPES[0]
    large: dict[str, Any] = {"memory_budget": _LARGE_BUDGET}
    for shape in _SHAPES:
        name = "loss.linear {} x {} x {}".format(*shape)
        yield Case(name, partial(cross_entropy, bench, shape))
        yield Case(f"{name}, 4 GiB", partial(cross_entropy, bench, shape, **large))
    if not hasattr(hotloop.torch, "linear_log_probs"):  # An earlier build, under --compare.
        return
    yield Case(
        "loss.linear 70% ignored", partial(cross_entropy, bench, first, 0.7, skip_ignored=True)
    )
    for name, measure in (("log_probs", log_probs), ("divergence", divergence)):
        yield Case(f"loss.linear {name}", partial(measure, bench, first))
        yield Case(f"loss.linear {name}, 4 GiB", partial(measure, bench, first, **large))
    yield Case("loss.linear log_probs, no gradient", partial(log_probs, bench, first, False))
    if importlib.util.find_spec("transformers"):
        yield Case("loss.patch Llama of 16 layers, 4 x 2048", partial(llama, bench))

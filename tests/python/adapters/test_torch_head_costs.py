"""What the losses of a linear layer cost: their memory, when they hold it, and their products."""

import gc
import itertools
import weakref
from functools import partial

import pytest
from head_layers import layer, some_ignored, three_losses

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("error:.*autograd tracks")]


@pytest.fixture
def ht(torch):
    import hotloop.torch

    return hotloop.torch


def peak_bytes(torch, device, work):
    if device == "cuda":
        # The first product allocates its library's workspace. The results are held, since
        # autograd's thread could otherwise be the last to drop them, at a time of its own.
        _held = work()
        gc.collect()  # Or else earlier tests' tensors might be freed during the work.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = profile.profiler.kineto_results.events()
    changes = sorted(
        (each.start_ns(), each.nbytes()) for each in events if each.name() == "[memory]"
    )
    return max(itertools.accumulate(change for _, change in changes))


@pytest.mark.parametrize("budget", [4000, 1 << 20])
def test_a_loss_lets_go_of_its_layers_after_the_backward_pass(torch, ht, budget):
    """Under autocast they are copies, which a list of losses would otherwise pile up."""
    leaves = [each.requires_grad_() for each in layer(torch, "cpu", "float32", 20, 8, 300)[:2]]
    copies = [each * 1 for each in leaves] + layer(torch, "cpu", "float32", 20, 8, 300)[:2]
    value = three_losses(ht, *copies[:2], copies[2:], torch.arange(20), budget)
    memory = [weakref.ref(each.untyped_storage()) for each in copies]
    del copies
    assert all(each() is not None for each in memory[:2])
    value.backward()
    assert [each() for each in memory] == [None] * 4


@pytest.mark.parametrize("slack", [0, 1 << 24])
def test_padding_counts_against_the_budget(torch, ht, gpu, slack):
    """The logits fit exactly, and with their padding only in the larger budget."""
    tokens, classes = 1 << 17, 513
    hidden, weight, _ = layer(torch, "cuda", "float16", tokens, 8, classes)
    targets, budget = some_ignored(torch, "cuda", tokens, classes), tokens * classes * 2 + slack
    work = partial(ht.linear_cross_entropy, hidden, weight, targets, None, budget)
    assert budget / 4 < peak_bytes(torch, "cuda", work) <= budget + tokens * 90


@pytest.mark.parametrize("name", ["mean", "none", "entropy", "divergence"])
def test_memory_stays_within_the_budget(torch, ht, device, name):
    """The CPU's 16-bit products have copies of their own, so there the layer is float32."""
    tokens, width, classes = (4096, 1024, 50_000) if device == "cuda" else (512, 64, 16_000)
    dtype, budget = ("bfloat16", 64 << 20) if device == "cuda" else ("float32", 3 << 20)
    h, w = (
        each.requires_grad_() for each in layer(torch, device, dtype, tokens, width, classes)[:2]
    )
    targets = some_ignored(torch, device, tokens, classes)

    def value():
        if name == "divergence":
            return ht.linear_divergence(h, w, h, w, memory_budget=budget)
        if name == "entropy":
            return sum(ht.linear_log_probs(h, w, targets, entropy=True, memory_budget=budget)[:2])
        return ht.linear_cross_entropy(h, w, targets, None, budget, reduction=name)

    peak = peak_bytes(torch, device, lambda: torch.autograd.grad(value().sum(), (h, w)))
    beyond = peak - h.nbytes - w.nbytes
    assert budget / 2 < beyond <= budget + h.nbytes + tokens * (200 + classes / 16 * h.is_cuda)


@pytest.mark.parametrize(("trains", "ignored", "products"), [(1, 0, 3), (0, 0, 2), (1, 0.75, 0.75)])
def test_no_product_is_wasted(torch, ht, monkeypatch, trains, ignored, products):
    from hotloop.torch._head import products as module

    hidden, weight, _ = layer(torch, "cpu", "float32", 4096, 8, 1000)
    targets = torch.randint(1000, (4096,)).masked_fill(torch.arange(4096) < 4096 * ignored, -100)
    done, multiply = [], module.multiply

    def counted(out, left, right, **options):
        done.append(left.numel() * right.shape[1])
        return multiply(out, left, right, **options)

    monkeypatch.setattr(module, "multiply", counted)
    leaves = hidden.requires_grad_(), weight.requires_grad_(bool(trains))
    ht.linear_cross_entropy(*leaves, targets, memory_budget=2 << 20).backward()
    assert sum(done) == products * 4096 * weight.numel()


@pytest.mark.parametrize("defers", [False, True])
def test_a_deferred_weight_gets_its_gradient_last(torch, ht, defers):
    hidden, weight = (
        each.requires_grad_() for each in layer(torch, "cpu", "float32", 90, 4, 50)[:2]
    )
    order, targets = [], torch.arange(90) % 50
    # The deferred node is given autograd's number 0, and would tie with a thread's very first node.
    hidden.cos()
    hidden.register_hook(lambda _: order.append("trunk"))
    weight.register_hook(lambda _: order.append("head"))
    ht.linear_cross_entropy(
        hidden.sin(), weight, targets, None, 900, defer_weight=defers
    ).backward()
    assert order == (["trunk", "head"] if defers else ["head", "trunk"])


def test_no_kept_tile_is_written_over_before_it_is_used(torch, random):
    from hotloop.torch._head.plan import Sizes, Wanted, plan

    kept = 0
    for _ in range(2000):
        tokens, width, classes = (int(2 ** random.uniform(0, most)) for most in (16, 13, 18))
        item, logit = [(2, 2), (2, 4), (2, 8), (4, 4)][random.integers(4)]
        sizes = Sizes(tokens, width, classes, item, logit, False, 64, 4224)
        budget = max(int(2 ** random.uniform(22, 32)), classes * logit)
        for sweep in plan(
            sizes, budget, Wanted(True, True), may_keep=True, may_be_early=False
        ).sweeps:
            ends = [0, *(tile.classes.stop for tile in sweep.tiles)]
            assert [*(tile.classes.start for tile in sweep.tiles), classes] == ends
            free = 0
            for tile in (each for each in sweep.tiles if each.offset is not None):
                assert tile.offset >= max(free, tile.classes.stop * width * item)
                free = tile.offset + tokens * sizes.pitch(len(tile.classes)) * logit
                kept += 1
            assert free <= classes * width * item
    assert kept > 100

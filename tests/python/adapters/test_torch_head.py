"""The losses of a linear layer, against PyTorch's own operations in float64."""

import itertools
import math
import os
import warnings
from unittest import mock

import pytest
from head_layers import layer, some_ignored, three_losses

import hotloop

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("error:.*autograd tracks")]

DTYPES = ["float32", "bfloat16", "float16"]
# Tokens, width and classes, with budgets that between them take every kind of plan.
SMALL = (600, 24, 3001), [12_100, 40_000, 300_000, 700_000, 1_500_000, 1 << 29]
FEW_TOKENS = (37, 256, 2900), [12_000, 60_000, 150_000, 1 << 20]
# Large enough for Hopper's fused product, and ragged in every size.
LARGE = (1530, 328, 11_001), [1 << 20, 5 << 20, 20 << 20, 30 << 20, 1 << 26, 1 << 27]


@pytest.fixture
def ht(torch):
    import hotloop.torch

    return hotloop.torch


def cases(device):
    shapes = [SMALL, FEW_TOKENS, LARGE] if device == "cuda" else [SMALL, FEW_TOKENS]
    return [(shape, budget) for shape, budgets in shapes for budget in budgets]


def shaped(torch, leaves, logit_scale=1.0, softcap=None, temperature=1.0):
    z = torch.nn.functional.linear(*leaves) * logit_scale
    if softcap is not None:
        z = torch.where(z.isneginf(), z.detach(), softcap * torch.tanh(z / softcap))
    return z / temperature


def assert_same(torch, ours, exact, leaves, wanted=(0, 1, 2), why=None):
    """Both take the leaves, and give tensors. A random sum of those is differentiated."""
    results, upstream = [], None
    for function, dtype in ((ours, leaves[0].dtype), (exact, torch.float64)):
        own = [each.detach().to(dtype).requires_grad_(i in wanted) for i, each in enumerate(leaves)]
        values = function(*own)
        # As large as a loss scaler would make it, so that float16 does not underflow.
        upstream = upstream or [
            (torch.rand_like(v) + 1) * (16 if v.dim() else 2048) for v in values
        ]
        cast = [u.to(value.dtype) for u, value in zip(upstream, values, strict=True)]
        results.append((*values, *torch.autograd.grad(values, [own[i] for i in wanted], cast)))
    tolerance = 1e-5 + 2 * torch.finfo(leaves[0].dtype).eps
    for number, (got, expected) in enumerate(zip(*results, strict=True)):
        assert (got - expected).norm() <= tolerance * expected.norm(), (number, why)


def some_of(random, **choices):
    return {name: value for name, value in choices.items() if random.random() < 0.4}


def some_wanted(random):
    return [(0, 1, 2), (0, 1, 2), (0, 1), (0,), (1,), (2,)][random.integers(6)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_cross_entropy_under_every_plan(torch, ht, device, random, dtype):
    for (shape, budget), reduction in itertools.product(cases(device), ["mean", "none"]):
        tokens, _, classes = shape
        targets = some_ignored(torch, device, tokens, classes)
        shaping = some_of(random, logit_scale=0.7, softcap=5.0)
        options = some_of(
            random,
            label_smoothing=0.1,
            z_loss=0.01,
            class_weight=torch.rand(classes, device=device),
            token_weight=torch.rand(tokens, device=device),
        )
        ways = some_of(random, logits_dtype=torch.float32, skip_ignored=True, defer_weight=True)
        given = {"reduction": reduction, **shaping, **options, **ways}

        def ours(h, w, b, targets=targets, budget=budget, given=given):
            return [ht.linear_cross_entropy(h, w, targets, b, budget, **given)]

        def exact(*leaves, targets=targets, shaping=shaping, given=given):
            z, counted = shaped(torch, leaves, **shaping), targets >= 0
            weight = given.get("class_weight", z.new_ones(z.shape[1])).double()
            each = torch.nn.functional.cross_entropy(
                z,
                targets,
                weight,
                reduction="none",
                label_smoothing=given.get("label_smoothing", 0),
            )
            each = each + given.get("z_loss", 0) * z.logsumexp(1) ** 2 * counted
            each = each * given.get("token_weight", 1)
            is_mean = given["reduction"] == "mean"
            return [each.sum() / weight[targets[counted]].sum() if is_mean else each]

        why = shape, budget, list(given)
        assert_same(
            torch, ours, exact, layer(torch, device, dtype, *shape), some_wanted(random), why
        )


def exact_log_probs(torch, z, targets):
    log_probs, counted = z.log_softmax(1), targets >= 0
    chosen = log_probs.gather(1, targets.clamp(min=0)[:, None])[:, 0]
    entropy = -(log_probs.exp() * log_probs.clamp(min=-1e4)).sum(1)
    return chosen * counted, entropy * counted


@pytest.mark.parametrize("dtype", DTYPES)
def test_log_probs_under_every_plan(torch, ht, device, random, dtype):
    for (shape, budget), entropy in itertools.product(cases(device), [False, True]):
        targets = some_ignored(torch, device, shape[0], shape[2])
        shaping = some_of(random, logit_scale=0.7, softcap=5.0, temperature=0.8)
        given = {"memory_budget": budget, **shaping, **some_of(random, skip_ignored=True)}

        def ours(h, w, b, targets=targets, entropy=entropy, given=given):
            return ht.linear_log_probs(h, w, targets, b, entropy=entropy, **given)[: 1 + entropy]

        def exact(*leaves, targets=targets, entropy=entropy, shaping=shaping):
            return exact_log_probs(torch, shaped(torch, leaves, **shaping), targets)[: 1 + entropy]

        leaves = layer(torch, device, dtype, *shape)
        assert_same(torch, ours, exact, leaves, some_wanted(random), (shape, given))
        # The logits are not rounded, so the values have float32's accuracy in every type.
        with torch.no_grad():
            wide = [each.double() for each in leaves]
            for got, expected in zip(ours(*leaves), exact(*wide), strict=True):
                torch.testing.assert_close(got.double(), expected, rtol=0, atol=5e-5)


def exact_divergence(torch, student, teacher, beta):
    s, t = student.log_softmax(1), teacher.log_softmax(1)

    def kl(p, q):
        return torch.where(p.isneginf(), 0, p.exp() * (p - q).nan_to_num(posinf=math.inf)).sum(1)

    if beta in (0, 1):
        return kl(s, t) if beta else kl(t, s)
    m = torch.logaddexp(s + math.log(1 - beta), t + math.log(beta))
    return beta * kl(t, m) + (1 - beta) * kl(s, m)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_divergence_under_every_plan(torch, ht, device, random, dtype, beta):
    for (tokens, width, classes), budget in cases(device):
        teacher = layer(torch, device, dtype, tokens, width + 8, classes)
        mask = torch.arange(tokens, device=device) % 4 != 2
        sides = [some_of(random, logit_scale=size, softcap=7 * size) for size in (0.7, 1.2)]
        common = some_of(random, temperature=1.5)
        given = some_of(random, mask=mask, logits_dtype=torch.float32, skip_ignored=True) | common
        given |= {"beta": beta, "memory_budget": 2 * budget, "teacher_bias": teacher[2]}
        for side, options in zip(("student", "teacher"), sides, strict=True):
            given |= {f"{side}_{name}": value for name, value in options.items()}

        def ours(h, w, b, teacher=teacher, given=given):
            return [ht.linear_divergence(h, w, *teacher[:2], student_bias=b, **given)]

        def exact(*leaves, teacher=teacher, given=given, sides=sides, common=common):
            s = shaped(torch, leaves, **sides[0], **common)
            t = shaped(torch, [each.double() for each in teacher], **sides[1], **common)
            return [exact_divergence(torch, s, t, beta)[given.get("mask", slice(None))].mean()]

        leaves = layer(torch, device, dtype, tokens, width, classes)
        assert_same(torch, ours, exact, leaves, some_wanted(random), (tokens, budget, list(given)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("wide", [False, True])
def test_the_last_few_classes_are_multiplied_apart(torch, ht, gpu, monkeypatch, dtype, wide):
    """Half of the targets are among them, as GPT-2's end of text is."""
    from hotloop.torch._head import products

    monkeypatch.setattr(products, "_LEAST_SPLIT_WORK", 0)
    monkeypatch.setattr(products, "multiply", multiply := mock.Mock(wraps=products.multiply))
    for shape, budget in cases("cuda"):
        targets = some_ignored(torch, "cuda", shape[0], shape[2])
        targets[::2] = shape[2] - 1
        given = {"memory_budget": budget, "logits_dtype": torch.float32 if wide else None}
        assert_same(
            torch,
            lambda h, w, b, t=targets, given=given: [ht.linear_cross_entropy(h, w, t, b, **given)],
            lambda *own, t=targets: [torch.nn.functional.cross_entropy(shaped(torch, own), t)],
            layer(torch, "cuda", dtype, *shape),
            why=(shape, budget),
        )
    tokens, width, classes = LARGE[0]
    lefts, rights = ({call.args[i].shape for call in multiply.call_args_list} for i in (1, 2))
    assert {(tokens, classes % 8), (classes % 8, tokens)} <= lefts
    assert ((width, classes % 8) in rights) == wide  # Otherwise the bias is added by the product.


def test_gradcheck(torch, ht):
    leaves = [each.requires_grad_() for each in layer(torch, "cpu", "float64", 5, 3, 11)]
    teacher, targets = layer(torch, "cpu", "float64", 5, 4, 11), torch.tensor([1, -100, 10, 0, 3])
    shaping = {"temperature": 0.7, "memory_budget": 200}

    def log_probs(h, w, b):
        return ht.linear_log_probs(h, w, targets, b, softcap=2.0, entropy=True, **shaping)[:2]

    def divergences(h, w, b):
        given = {"student_bias": b, "student_softcap": 2.0, **shaping}
        return [ht.linear_divergence(h, w, *teacher[:2], beta=x, **given) for x in (0, 0.4, 1)]

    assert torch.autograd.gradcheck(log_probs, leaves)
    assert torch.autograd.gradcheck(divergences, leaves)


def test_a_worked_example(torch, ht, device):
    """The logits are [0, log 3], so the probabilities are 1/4 and 3/4."""
    with torch.device(device):
        hidden, weight = torch.ones(1, 3, 1), torch.tensor([[0.0], [math.log(3)]])
        out = ht.linear_log_probs(hidden, weight, torch.tensor([[0, 1, -100]]), entropy=True)
        from_uniform = ht.linear_divergence(hidden, weight, hidden, torch.zeros(2, 1))
    assert out.log_prob[0].tolist() == pytest.approx([math.log(0.25), math.log(0.75), 0])
    assert out.entropy[0].tolist() == pytest.approx([0.562335, 0.562335, 0], rel=1e-5)
    assert out.is_top.tolist() == [[False, True, False]]
    assert from_uniform.item() == pytest.approx(math.log(4 / 3) / 2, rel=1e-5)


def big_or_small(device):
    """A shape, and a budget at which some of its tiles are kept and some made again."""
    return (LARGE[0], 5 << 20) if device == "cuda" else (SMALL[0], 300_000)


def test_the_large_shape_takes_the_fused_product(torch, ht, gpu, monkeypatch):
    """The other tests rely on it to cover that kernel."""
    if torch.cuda.get_device_capability() != (9, 0) or os.environ.get("HOTLOOP_GPU_PATH"):
        pytest.skip("only Hopper has the fused product")
    shape, budget = big_or_small("cuda")
    hidden, weight, bias = layer(torch, "cuda", "bfloat16", *shape)
    product = mock.Mock(wraps=hotloop._core.summarize_product)
    monkeypatch.setattr(hotloop._core, "summarize_product", product)
    targets = some_ignored(torch, "cuda", shape[0], shape[2])
    ht.linear_cross_entropy(hidden, weight, targets, bias, budget)
    assert product.called


@pytest.mark.parametrize("offset", [-300, 45, 300])
def test_logits_far_from_the_first_classes(torch, ht, device, offset):
    """Kept exponentials are shifted by a guess from the first classes, which this defeats."""
    shape, budget = big_or_small(device)
    leaves = layer(torch, device, "bfloat16", *shape)
    leaves[0][:, 0] = torch.arange(shape[0]) % 700 == 3  # Most blocks of tokens are not affected.
    leaves[1][:, 0] = (torch.arange(shape[2]) >= 300) * offset
    targets = some_ignored(torch, device, shape[0], shape[2])
    assert_same(
        torch,
        lambda h, w, b: ht.linear_log_probs(h, w, targets, b, memory_budget=budget)[:1],
        lambda *leaves: exact_log_probs(torch, shaped(torch, leaves), targets)[:1],
        leaves,
        wanted=(1, 2),
    )


@pytest.mark.parametrize("entropy", [False, True])
def test_masked_classes_and_nan_in_padding(torch, ht, device, entropy):
    shape, budget = big_or_small(device)
    hidden, weight, bias = layer(torch, device, "bfloat16", *shape)
    targets = some_ignored(torch, device, shape[0], shape[2] - 600)
    targets, bias[:600] = torch.where(targets < 0, targets, targets + 600), -math.inf
    padding = (targets < 0)[:, None]

    def ours(h, w, b):
        h = h + torch.where(padding, math.nan, 0).to(h.dtype)
        given = {"entropy": entropy, "memory_budget": budget, "softcap": 9.0}
        return ht.linear_log_probs(h, w, targets, b, **given)[: 1 + entropy]

    def exact(h, w, b):
        z = shaped(torch, (h, w[600:], b[600:]), softcap=9.0)
        return exact_log_probs(torch, z, targets - 600)[: 1 + entropy]

    assert_same(torch, ours, exact, [hidden, weight, bias])


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_divergence_passes_over_masked_classes_and_tokens(torch, ht, device, beta):
    (h, w, b), teacher = (layer(torch, device, "float32", 9, 8, 700) for _ in range(2))
    b[:300] = teacher[2][:300] = -math.inf
    mask = torch.arange(9, device=device) != 4
    h[4] = teacher[0][4] = math.nan
    given = {"beta": beta, "mask": mask, "teacher_bias": teacher[2], "memory_budget": 6000}
    open_teacher = [teacher[0][mask].double(), *(each[300:].double() for each in teacher[1:])]

    def exact(h, w, b):
        student = shaped(torch, (h[mask], w[300:], b[300:]))
        return [exact_divergence(torch, student, shaped(torch, open_teacher), beta).mean()]

    def ours(h, w, b):
        return [ht.linear_divergence(h, w, *teacher[:2], student_bias=b, **given)]

    assert_same(torch, ours, exact, [h, w, b])


def test_is_top_and_rounded_logits(torch, ht, device):
    shape, budget = big_or_small(device)
    hidden, weight, _ = layer(torch, device, "bfloat16", *shape)
    z = hidden.double() @ weight.double().T
    is_best = torch.arange(shape[0], device=device) % 2 == 0
    targets = torch.where(is_best, z.argmax(1), z.argmin(1))
    out = ht.linear_log_probs(hidden, weight, targets, memory_budget=budget, logits_dtype=None)
    assert torch.equal(out.is_top, is_best)
    assert out.entropy is None
    # Another order of summing rounds a few logits the other way.
    rounded = exact_log_probs(torch, z.bfloat16().double(), targets)[0]
    assert (out.log_prob - rounded).abs().median() < 1e-5


@pytest.fixture
def step(torch, ht, device):
    """A function of the layer, the layer, and a check of other results against its eager ones."""
    shape, budget = big_or_small(device)
    leaves = [each.requires_grad_() for each in layer(torch, device, "bfloat16", *shape)[:2]]
    teacher = layer(torch, device, "bfloat16", *shape)[:2]
    targets = some_ignored(torch, device, shape[0], shape[2])

    def function(hidden, weight):
        return three_losses(ht, hidden, weight, teacher, targets, budget)

    def check(value, gradients=None):
        expected = function(*leaves)
        got = value, *(gradients or torch.autograd.grad(3 * value, leaves))
        for ours, eager in zip(
            got, (expected, *torch.autograd.grad(3 * expected, leaves)), strict=True
        ):
            assert (ours - eager).float().norm() <= 1e-2 * eager.float().norm()

    return function, leaves, check


def test_a_retained_graph_and_checkpointing(torch, step):
    from torch.utils.checkpoint import checkpoint

    function, leaves, check = step
    value = function(*leaves)
    first = torch.autograd.grad(3 * value, leaves, retain_graph=True)
    check(value)
    check(value, first)  # The second pass has not written over the first one's results.
    check(checkpoint(function, *leaves, use_reentrant=False))


def test_they_compile_whole_and_export(torch, step):
    function, leaves, check = step

    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    backend = "inductor" if leaves[0].is_cuda else "aot_eager"
    check(torch.compile(function, fullgraph=True, backend=backend)(*leaves))
    frozen = tuple(each.detach() for each in leaves)
    check(torch.export.export(Module(), frozen, strict=False).module()(*leaves))


def test_they_are_captured_with_their_backward_passes(torch, device, step):
    if device != "cuda":
        pytest.skip("only a GPU has graphs")
    function, leaves, check = step

    def work():
        fresh = [each.detach().requires_grad_() for each in leaves]
        value = function(*fresh)
        return value.detach(), torch.autograd.grad(3 * value, fresh)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = work()
    leaves[0].detach().normal_()
    graph.replay()
    check(*captured)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_budget_of_one_row_works_and_less_is_refused(torch, ht, device, dtype):
    leaves = layer(torch, device, dtype, 130, 6, 101)
    targets, row = some_ignored(torch, device, 130, 101), 101 * leaves[0].element_size()
    assert_same(
        torch,
        lambda h, w, b: [ht.linear_cross_entropy(h, w, targets, b, row)],
        lambda *leaves: [torch.nn.functional.cross_entropy(shaped(torch, leaves), targets)],
        leaves,
    )
    with pytest.raises(ValueError, match=f"must hold a row of {row} bytes"):
        ht.linear_cross_entropy(*leaves[:2], targets, None, row - 1)


@pytest.mark.parametrize("shape", [(0, 8, 50), (4, 8, 50), (0, 1, 70), (4, 1, 70)])
def test_no_counted_token_gives_zeros(torch, ht, device, shape):
    h, w = (each.requires_grad_() for each in layer(torch, device, "bfloat16", *shape)[:2])
    targets = torch.full(shape[:1], -100, device=device)
    for skip in (False, True):
        for value in (
            ht.linear_cross_entropy(h, w, targets, None, 200, skip_ignored=skip),
            ht.linear_log_probs(h, w, targets, skip_ignored=skip).log_prob.sum(),
            ht.linear_divergence(h, w, h, w + 1, mask=targets > 0, skip_ignored=skip),
        ):
            assert value == 0
            assert not any(each.any() for each in torch.autograd.grad(value, (h, w)))


@pytest.mark.parametrize("skip", [False, True])
def test_a_bad_target_is_named_by_its_place_among_all(torch, ht, device, skip):
    shape, budget = big_or_small(device)
    hidden, weight, _ = layer(torch, device, "bfloat16", *shape)
    targets = some_ignored(torch, device, shape[0], shape[2])
    targets[277] = shape[2]

    def work():
        with warnings.catch_warnings(action="ignore"):  # A later call may notice the error first.
            ht.linear_cross_entropy(
                hidden.requires_grad_(), weight, targets, None, budget, skip_ignored=skip
            ).backward()
        assert hidden.grad.isnan().any(1).nonzero().tolist() == [[277]]
        hotloop.synchronize()

    with pytest.raises(IndexError, match=rf"targets\[277\] is {shape[2]}"):
        work()


def test_bad_arguments_are_named(torch, ht):
    (h, w, b), t = layer(torch, "cpu", "float32", 4, 3, 5), torch.arange(4)
    for error, words, call in (
        (
            ValueError,
            r"weight \[V, H\], got \[4, 3\] and \[3, 5\]",
            lambda: ht.linear_log_probs(h, w.T, t),
        ),
        (ValueError, r"targets must have shape \[4\]", lambda: ht.linear_log_probs(h, w, t[:3])),
        (TypeError, "targets must be integers", lambda: ht.linear_log_probs(h, w, t.float())),
        (TypeError, "bias must be torch.float32", lambda: ht.linear_log_probs(h, w, t, b.half())),
        (ValueError, "temperature must be", lambda: ht.linear_log_probs(h, w, t, temperature=0)),
        (TypeError, "logits_dtype", lambda: ht.linear_log_probs(h, w, t, logits_dtype=torch.half)),
        (
            ValueError,
            r"teacher_weight must have shape \[5, 3\]",
            lambda: ht.linear_divergence(h, w, h, w[1:]),
        ),
        (
            ValueError,
            r"teacher_hidden must have shape \[4, 3\]",
            lambda: ht.linear_divergence(h, w, h[1:], w),
        ),
        (ValueError, "beta must be from 0 to 1", lambda: ht.linear_divergence(h, w, h, w, beta=2)),
        (TypeError, "mask must be boolean", lambda: ht.linear_divergence(h, w, h, w, mask=h[:, 0])),
        (
            ValueError,
            "needs the reduction",
            lambda: ht.linear_cross_entropy(h, w, t, reduction="sum", denominator=2),
        ),
        (
            ValueError,
            "reduction must be one of",
            lambda: ht.linear_cross_entropy(h, w, t, None, 20, reduction="all"),
        ),
    ):
        with pytest.raises(error, match=words):
            call()


def test_a_program_exported_by_the_first_release_runs(torch, ht):
    (h, w, _), targets = layer(torch, "cpu", "float32", 4, 3, 5), torch.arange(4)
    options = None, None, None, "sum", -100, 0.1, None, 0.0
    former = torch.ops.hotloop.linear_cross_entropy
    assert_same(
        torch,
        lambda h, w: former(h, w, None, targets, None, [True, False, False], 40, *options)[:1],
        lambda h, w: [
            torch.nn.functional.cross_entropy(
                h @ w.T, targets, reduction="sum", label_smoothing=0.1
            )
        ],
        [h, w],
        wanted=(0, 1),
    )


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_very_long_sum_is_rounded_once(torch, ht, device, is_compiled):
    """An eager call holds these logits whole, and a compiled one as a plan's only tile."""
    if device == "cpu":
        pytest.skip("only cuBLAS splits a sum")
    hidden, weight, _ = layer(torch, device, "bfloat16", 928, 622, 254_532)
    targets = some_ignored(torch, device, 928, len(weight))
    head = torch.compile(ht.linear_cross_entropy, backend="aot_eager", disable=not is_compiled)
    exact = hidden.double().requires_grad_()
    torch.nn.functional.cross_entropy(exact @ weight.double().T / 2, targets).backward()
    head(hidden.requires_grad_(), weight / 2, targets).backward()
    assert (hidden.grad - exact.grad).norm() < 2**-8 * exact.grad.norm()

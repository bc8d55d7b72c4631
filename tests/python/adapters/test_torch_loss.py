"""The losses through autograd, against PyTorch's own operations in float64."""

import warnings

import pytest

import hotloop

pytestmark = pytest.mark.torch


@pytest.fixture
def ht(torch):
    import hotloop.torch

    return hotloop.torch


def reference(
    torch,
    z,
    targets,
    reduction="mean",
    weight=None,
    logit_scale=1.0,
    softcap=None,
    z_loss=0.0,
    token_weight=None,
    denominator=None,
    **rest,
):
    counted = targets != rest.get("ignore_index", -100)
    weight = None if weight is None else weight.double()
    z = logit_scale * z
    if softcap:
        z = torch.where(z.isneginf(), z.detach(), softcap * torch.tanh(z / softcap))
    each = torch.nn.functional.cross_entropy(
        z.flatten(0, -2), targets.flatten(), weight, reduction="none", **rest
    )
    each = each.view(targets.shape) + z_loss * z.logsumexp(-1) ** 2 * counted
    each = each if token_weight is None else each * token_weight
    if reduction == "mean" and denominator is None:
        denominator = counted.sum() if weight is None else weight[targets[counted]].sum()
    return each if reduction == "none" else each.sum() / (1 if denominator is None else denominator)


def random_options(torch, random, shape, classes):
    choices = {
        "reduction": str(random.choice(["mean", "sum", "none"])),
        "ignore_index": 0,
        "label_smoothing": float(random.choice([0.1, 1.0])),
        "weight": torch.rand(classes) + 0.1,
        "logit_scale": float(random.choice([0.3, 0.75])),
        "softcap": float(random.choice([2.0, 30.0, 1e4])),
        "z_loss": 1e-2,
        "token_weight": torch.rand(shape) * 2,
    }
    options = {name: value for name, value in choices.items() if random.random() < 0.5}
    if options.get("reduction", "mean") == "mean" and random.random() < 0.3:
        options["denominator"] = torch.tensor(7) if random.random() < 0.5 else 7
    return options


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_random_mixes_of_the_options(torch, ht, device, random, dtype):
    dtype = getattr(torch, dtype)
    for _ in range(40):
        classes = int(random.choice([2, 9, 500, 4099, 50_257, 140_001]))
        with torch.device(device):
            options = random_options(torch, random, (2, 3), classes)
            logits = (torch.randn(2, 3, classes) * 4 + 1).to(dtype)
            targets = torch.randint(1, classes, (2, 3))
            targets[0, 1] = options.get("ignore_index", -100)
            if "label_smoothing" not in options:
                logits[..., 0] = -torch.inf
            upstream = (
                torch.rand(2, 3)
                if options.get("reduction") == "none"
                else torch.tensor(random.choice([1.0, 300.0]), dtype=torch.float32)
            )
        exact = logits.double().requires_grad_()
        expected = reference(torch, exact, targets, **options)
        expected.backward(upstream.double())
        value = ht.cross_entropy(logits.requires_grad_(), targets, **options)
        value.backward(upstream)

        assert ((value - expected).abs() <= 1e-5 * expected.abs().clamp(min=1)).all(), options
        scale = exact.grad.abs().amax(-1, keepdim=True).clamp(min=0.05 * upstream.max())
        rounding = torch.finfo(dtype).eps / 2 * exact.grad.abs().clamp(min=torch.finfo(dtype).tiny)
        assert ((logits.grad - exact.grad).abs() <= rounding + 1e-5 * scale).all(), options


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gradcheck(torch, ht, reduction):
    def leaves(*shapes):
        return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    targets, weight = torch.tensor([1, -100, 4, 0]), torch.rand(5)
    options = {
        "reduction": reduction,
        "label_smoothing": 0.1,
        "logit_scale": 1.7,
        "softcap": 2.0,
        "z_loss": 0.1,
        "token_weight": torch.rand(4),
    }
    assert torch.autograd.gradcheck(
        lambda z: ht.cross_entropy(z, targets, weight=weight, **options), leaves((4, 5))
    )
    assert torch.autograd.gradcheck(
        lambda h, w, b: ht.linear_cross_entropy(
            h, w, targets, b, 128, class_weight=weight, **options
        ),
        leaves((4, 3), (5, 3), (5,)),
    )


def test_opcheck(torch, ht, device):
    with torch.device(device):
        z, w, t = (
            torch.randn(4, 5, requires_grad=True),
            torch.randn(6, 5, requires_grad=True),
            torch.tensor([1, -100, 4, 0]),
        )
        mask, offsets = t != 4, torch.tensor([0, 1, 4])
    options = None, None, None, "mean", -100, 0.1, None, 0.0
    operators, early, late = torch.ops.hotloop, [True, True, False], [False] * 3
    teacher, shaping = (z.detach() + 1, w.detach(), None), (0.5, 2.0, 1.0, None, 1.0, 3.0)
    for operator, arguments in (
        (operators.cross_entropy, (z, t, "late", *options)),
        (operators.linear_loss, (z, w, None, 100, early, t, False, False, False, *options)),
        (
            operators.linear_loss,
            (z, w, None, 100, late, t, False, True, True, None, None, None, "none"),
        ),
        (
            operators.linear_divergence,
            (z, w, None, 100, early, *teacher, mask, None, False, *shaping),
        ),
        (operators.load_balance, (z, t[:, None], mask, offsets, 1.0, "switch")),
        (operators.router_loss, (z, 2, mask, offsets, 1.0, "switch", "softmax", True, 0.1)),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_logits_that_another_node_saved_stay_intact_unless_it_is_asked(torch, ht, device):
    x, targets = (
        torch.randn(4, 9, device=device, requires_grad=True),
        torch.arange(4, device=device),
    )
    (expected,) = torch.autograd.grad(torch.nn.functional.cross_entropy(x.exp(), targets), x)
    value = ht.cross_entropy(x.exp(), targets)
    for factor in (1, 3, 1):
        (gradient,) = torch.autograd.grad(factor * value, x, retain_graph=True)
        torch.testing.assert_close(gradient, factor * expected)
    if torch.__version__ < "2.8":
        pytest.skip("overwrite needs PyTorch 2.8")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ht.cross_entropy(x.exp(), targets, overwrite=True).backward()
    logits = x.exp() * 1
    ht.cross_entropy(logits, targets, overwrite=True).backward()
    torch.testing.assert_close(x.grad, expected)
    torch.testing.assert_close(logits * x.exp(), expected)


def test_the_loss_may_be_changed_and_be_its_own_upstream_gradient(torch, ht, device):
    x, ids = torch.randn(4, 9, device=device, requires_grad=True), torch.arange(4, device=device)
    results = []
    for function in (ht.cross_entropy, torch.nn.functional.cross_entropy):
        halved, plain = function(x, ids).div_(2), function(x, ids)
        results.append([halved, *(torch.autograd.grad(each, x, each) for each in (halved, plain))])
    torch.testing.assert_close(*results)


def test_nothing_is_overwritten_where_that_would_go_unnoticed(torch, ht):
    from torch.utils.checkpoint import checkpoint

    x, targets = torch.randn(4, 9, requires_grad=True), torch.arange(4)
    before = x.detach().clone()
    (expected,) = torch.autograd.grad(torch.nn.functional.cross_entropy(x.tanh(), targets), x)
    value = checkpoint(
        lambda x: ht.cross_entropy(x.tanh(), targets, overwrite=True), x, use_reentrant=False
    )
    torch.testing.assert_close(torch.autograd.grad(value, x)[0], expected)
    for logits in (x, x[:, 1:], (x * 1)[:1].expand(4, 9)):
        ht.cross_entropy(logits, targets, overwrite=True).backward()
    assert torch.equal(x, before)


def test_an_empty_batch_and_a_nan_in_padding_give_finite_gradients(torch, ht):
    hidden, head = torch.randn(3, 4), torch.randn(5, 4, requires_grad=True)
    hidden[1], targets = torch.nan, torch.tensor([0, -100, 2])
    ht.linear_cross_entropy(hidden, head, targets).backward()
    ht.cross_entropy(hidden[:0] @ head.T, targets[:0]).backward()
    assert head.grad.isfinite().all()


def test_a_uint8_target_is_not_taken_for_the_ignored_one(torch, ht, device):
    with torch.device(device):
        hidden, head = torch.randn(2, 4), torch.randn(200, 4, requires_grad=True)
        targets = torch.tensor([156, 3])  # In uint8, -100 is 156.
    got, expected = (
        torch.autograd.grad(ht.linear_cross_entropy(hidden, head, each), head)
        for each in (targets.to(torch.uint8), targets)
    )
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.usefixtures("gpu")
def test_a_bad_target_on_a_gpu_spoils_the_gradient_visibly(torch, ht):
    hidden, head = (
        torch.randn(3, 4, device="cuda", requires_grad=True),
        torch.randn(5, 4, device="cuda"),
    )
    targets = torch.tensor([0, 5, 2], device="cuda")
    with warnings.catch_warnings(action="ignore"):  # A later call may notice the error first.
        ht.linear_cross_entropy(hidden, head, targets).backward()
    with pytest.raises(IndexError, match=r"targets\[1\] is 5"):
        hotloop.synchronize()
    assert hidden.grad.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.usefixtures("gpu")
def test_every_row_is_right_past_four_billion_logits(torch):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB on the GPU")
    with torch.device("cuda"):
        some, classes = torch.randn(257, 50_257).bfloat16(), torch.randint(50_257, (257,))
    exact = some.double().requires_grad_()
    wanted = torch.nn.functional.cross_entropy(exact, classes, reduction="none")
    wanted.sum().backward()
    logits, targets = some.repeat(340, 1), classes.repeat(340)
    assert logits.numel() > 2**32
    losses, _ = hotloop.loss.cross_entropy_with_grad(logits, targets, out=logits, reduction="none")
    torch.testing.assert_close(losses.double(), wanted.detach().repeat(340), rtol=1e-5, atol=0)
    for part in logits.split(257):
        assert ((part - exact.grad).abs() <= (2**-8 + 1e-5) * exact.grad.abs()).all()


def test_a_loss_scaler_is_applied_before_float16_rounds(torch, ht, device):
    logits = torch.randn(8, 128_256, device=device).half().requires_grad_()
    targets = torch.zeros(8, dtype=torch.int64, device=device)
    (ht.cross_entropy(logits, targets, denominator=8192) * 65_536).backward()
    expected = 8 * logits.detach().double().softmax(-1)[:, 1:]
    torch.testing.assert_close(logits.grad[:, 1:].double(), expected, rtol=2**-10, atol=2**-24)


def test_what_would_get_no_gradient_is_refused(torch, ht):
    z, t = torch.randn(2, 3, requires_grad=True), torch.tensor([0, 1])
    with pytest.raises(ValueError, match="token_weight would get no gradient"):
        ht.cross_entropy(z, t, token_weight=z.sum(1))
    (gradient,) = torch.autograd.grad(ht.cross_entropy(z, t), z, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gradient.square().sum().backward()
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(ht.linear_cross_entropy(z, z, t), z, create_graph=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_linear_cross_entropy_in_chunks(torch, ht, device, random, dtype):
    dtype = getattr(torch, dtype)
    for budget in (2000, 9000, 9000, 1 << 29):
        with torch.device(device):
            options = random_options(torch, random, (3, 11), 101)
            leaves = [
                (torch.randn(shape) / 2).to(dtype).requires_grad_()
                for shape in ((3, 11, 16), (101, 16), (101,))
            ]
            targets = torch.randint(1, 101, (3, 11))
            upstream = (
                torch.rand(3, 11) if options.get("reduction") == "none" else torch.tensor(3.0)
            )
        exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
        expected = reference(torch, torch.nn.functional.linear(*exact), targets, **options)
        options["class_weight"] = options.pop("weight", None)
        value = ht.linear_cross_entropy(*leaves[:2], targets, leaves[2], budget, **options)
        tolerance = 1e-5 + 3 * torch.finfo(dtype).eps
        for got, wanted in zip(
            (value, *torch.autograd.grad(value, leaves, upstream)),
            (expected, *torch.autograd.grad(expected, exact, upstream.double())),
            strict=True,
        ):
            assert (got - wanted).norm() <= tolerance * wanted.norm(), options


def routing_reference(torch, z, k, mask, sequences, scores, normalize, convention, z_loss):
    probs = (
        z.softmax(-1) if scores == "softmax" else z.sigmoid() / z.sigmoid().sum(-1, keepdim=True)
    )
    experts = z.argsort(dim=-1, descending=True, stable=True)[:, :k]
    gates = probs.gather(1, experts)
    listed = torch.zeros_like(probs).scatter(1, experts, 1)
    total = z_loss * (z[mask].logsumexp(-1) ** 2).mean()
    for part in map(slice, sequences, sequences[1:]):
        if mask[part].any():
            balance = (listed[part][mask[part]].mean(0) * probs[part][mask[part]].mean(0)).sum()
            total = total + z.shape[1] * balance / (k if convention == "megatron" else 1) / (
                len(sequences) - 1
            )
    return total, experts, gates / gates.sum(-1, keepdim=True) if normalize else gates, probs


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    ("tokens", "count", "k"),
    [(9, 1, 1), (3000, 8, 2), (70, 64, 6), (90, 256, 8), (200, 257, 40), (20, 1100, 3)],
)
def test_routing_and_balance(torch, ht, device, scores, normalize, tokens, count, k):
    with torch.device(device):
        logits = (torch.randn(tokens, count) * 8).round().div(4).requires_grad_()  # With ties.
        mask, upstream = torch.arange(tokens) % 5 != 1, torch.randn(tokens, k) / tokens
    shared = {
        "mask": mask,
        "sequences": [0, 4, 4, tokens] if normalize else [0, tokens],
        "convention": "megatron" if normalize else "switch",
    }
    options = {**shared, "scores": scores, "normalize": normalize, "z_loss": 0.01}
    exact = logits.detach().double().requires_grad_()
    total, experts, gates, probs = routing_reference(torch, exact, k, **options)
    routing = ht.router_loss(logits, k, **options)
    assert torch.equal(routing.experts, experts)
    (3 * total + (gates * upstream).sum()).backward()
    (3 * routing.loss + (routing.gates * upstream).sum()).backward()
    for got, wanted in ((routing.loss, total), (routing.gates, gates), (logits.grad, exact.grad)):
        torch.testing.assert_close(
            got.double(), wanted, rtol=1e-5, atol=1e-5 * wanted.abs().max().item() + 1e-8
        )

    leaf = probs.detach().float().requires_grad_()
    balance = ht.load_balance_loss(leaf, experts, **shared)
    total, *_, probs = routing_reference(torch, exact, k, **{**options, "z_loss": 0})
    torch.testing.assert_close(balance.double(), total, rtol=1e-5, atol=0)
    torch.testing.assert_close(
        torch.autograd.grad(balance, leaf)[0],
        torch.autograd.grad(total, probs)[0].float(),
        rtol=1e-5,
        atol=0,
    )


def test_padding_may_hold_nan(torch, ht, device):
    logits, mask = torch.randn(6, 4, device=device).bfloat16(), torch.arange(6, device=device) < 4
    logits[4:] = torch.nan
    routing = ht.router_loss(logits.requires_grad_(), 2, mask=mask, z_loss=0.1)
    (routing.loss + routing.gates[:4, 0].sum()).backward()
    torch.testing.assert_close(routing.loss, ht.router_loss(logits[:4], 2, z_loss=0.1).loss)
    assert logits.grad[:4].isfinite().all()
    assert (logits.grad[4:] == 0).all()
    assert routing.experts[4:].tolist() == [[0, 1], [0, 1]]


def all_four(ht, hidden, head, router, targets):
    routing = ht.router_loss(hidden @ router, 2, z_loss=0.01)
    mixed = hidden * routing.gates[:, :1]
    return (
        ht.cross_entropy(mixed @ head.T, targets, denominator=9, logit_scale=0.5)
        + ht.linear_cross_entropy(mixed, head, targets, memory_budget=4000, logit_scale=2)
        + ht.linear_cross_entropy(mixed, head, targets, reduction="none").square().mean()
        + ht.load_balance_loss((hidden @ router).softmax(-1), routing.experts)
        + routing.loss
    )


def model(torch, device):
    leaves = [
        torch.randn(shape, device=device, requires_grad=True)
        for shape in ((24, 16), (50, 16), (16, 4))
    ]
    return leaves, torch.randint(50, (24,), device=device)


@pytest.mark.parametrize("autocast", [False, True])
def test_they_compile_whole_and_follow_autocast(torch, ht, device, autocast):
    leaves, targets = model(torch, device)
    # Inductor takes long to start for each device, so it gets only the best one.
    whole_way = not autocast and (device == "cuda" or not hotloop.info().gpus)
    compiled = torch.compile(
        all_four, fullgraph=True, backend="inductor" if whole_way else "aot_eager"
    )
    results = []
    for function in (all_four, compiled):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            value = function(ht, *leaves, targets)
        assert value.dtype == torch.float32
        results.append((value, *torch.autograd.grad(value, leaves)))
    for eager, traced in zip(*results, strict=True):
        assert (eager - traced).norm() <= (2e-2 if autocast else 1e-5) * eager.norm()


@pytest.mark.usefixtures("gpu")
def test_they_are_captured_with_their_backward_passes(torch, ht):
    leaves, targets = model(torch, "cuda")
    factor = torch.ones((), device="cuda")

    def work():
        fresh = [leaf.detach().requires_grad_() for leaf in leaves]
        return torch.autograd.grad(factor * all_four(ht, *fresh, targets), fresh)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        captured = work()
    for value in (1, 128):
        factor.fill_(value)
        leaves[0].detach().normal_()
        graph.replay()
        torch.testing.assert_close(captured, work())
    hotloop.synchronize()


@pytest.mark.parametrize("scores", ["softmax", "sigmoid", "raw_sigmoid"])
def test_a_bias_steers_the_choice_and_leaves_the_gates(torch, ht, scores):
    logits = torch.tensor([[2.0, 1, 0, -1]], dtype=torch.float64, requires_grad=True)
    given = {"expert_bias": torch.tensor([0.0, 0, 0, 2]), "scores": scores, "normalize": False}
    routing = ht.router_loss(logits, 2, **given)
    plain = logits.softmax(1) if scores == "softmax" else logits.sigmoid()
    assert routing.experts.tolist() == [[3, 0]]
    shares = plain / plain.sum() if scores == "sigmoid" else plain
    torch.testing.assert_close(routing.gates, shares[:, [3, 0]])
    assert ht.router_loss(logits, 2, groups=2, top_groups=1, **given).experts.tolist() == [[3, 2]]
    assert torch.autograd.gradcheck(
        lambda z: ht.router_loss(z, 2, scaling_factor=3, z_loss=0.1, **given)[::2], logits
    )
    for words, wrong in (
        ("groups must divide the 4 experts", {"groups": 3}),
        ("top_groups must be from 1 to the 2 groups", {"groups": 2, "top_groups": 3}),
        ("k must be at most the 1 experts", {"groups": 4, "top_groups": 1}),
        (r"expert_bias must have shape \[4\]", {"expert_bias": torch.ones(3)}),
    ):
        with pytest.raises(ValueError, match=words):
            ht.router_loss(logits, 2, **wrong)

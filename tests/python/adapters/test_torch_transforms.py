"""Every function of hotloop.torch under torch.func, on meta tensors, and with its flops counted."""

import numpy as np
import pytest

from hotloop import sparse

pytestmark = pytest.mark.torch


def line(x, a, b):
    return a * x + b


def forms(ht, torch, device):
    """Functions of a parameter w [6, 6], and of one sample: x [4, 6], and ids [4] below 6."""
    plan = sparse.analyze(np.arange(7) * 6, np.tile(np.arange(6), 6), np.eye(6).ravel() + 0.01)
    shift, spread = (
        torch.eye(6, device=device).view(1, 36) * 9,
        torch.linspace(1, 2, 6, device=device),
    )
    bag = ht.functional.embedding_bag

    def routed(w, x, _):
        loss, experts, gates = ht.router_loss(x @ w, 2)
        sent = ht.dispatch(x, experts, 6)
        return ht.combine(sent.rows @ w, sent, gates) + loss

    def field(ids):
        return torch.stack([ids, ids.flip(0)], -1).view(2, 2, 2)

    return {
        "cross_entropy": lambda w, x, ids: ht.cross_entropy(x @ w, ids),
        "weighted": lambda w, x, ids: ht.cross_entropy(
            x @ w, ids, weight=spread, ignore_index=1, token_weight=x[:, 0]
        ),
        "by token": lambda w, x, ids: ht.cross_entropy(x @ w, ids, reduction="none", softcap=2.0),
        "own weights": lambda w, x, ids: ht.cross_entropy(
            x @ w, ids, weight=x[0].abs(), denominator=3
        ),
        "probabilities": lambda w, x, _: ht.functional.cross_entropy(x @ w, w[:4].softmax(1)),
        "linear": lambda w, x, ids: ht.linear_cross_entropy(x @ w, w, ids, w[0]),
        "log_probs": lambda w, x, ids: sum(ht.linear_log_probs(x, w, ids, entropy=True)[:2]),
        "divergence": lambda w, x, _: ht.linear_divergence(x, w, x, shift.view(6, 6) / 9),
        "balance": lambda w, x, ids: ht.load_balance_loss((x @ w).softmax(1), ids[:, None]),
        "experts": routed,
        "embedding": lambda w, x, ids: ht.functional.embedding(ids, w, padding_idx=2) * x,
        "own table": lambda w, x, ids: ht.functional.embedding(ids % 4, x @ w),
        "bag": lambda w, _, ids: bag(ids.view(2, 2), w, mode="sum", per_sample_weights=w[:2, :2]),
        "maxima": lambda w, _, ids: bag(ids.view(2, 2), w, mode="max"),
        "aggregate": lambda w, x, ids: ht.aggregate(x @ w, ids, 6, reduce="mean", weights=w[0, :4]),
        "softmax": lambda w, x, ids: ht.segment_softmax(x @ w, ids % 2, 2),
        "shared matrix": lambda w, x, _: ht.sparse_solve(plan, w.view(1, 36) + shift, x),
        "own matrix": lambda w, x, _: ht.sparse_solve(plan, (w * x[0]).view(1, 36) + shift, w[:2]),
        "warp": lambda w, _, ids: ht.warp(w[None], field(ids)),
        "vote": lambda w, x, ids: ht.vote(w[None] * x[0], field(ids), patch=3),
        "curve_fit": lambda w, x, _: (
            ht.curve_fit(line, spread, x @ w, [1, 1], sigma=w[0].exp()).params
        ),
        "minimize": lambda w, x, _: ht.minimize(lambda z, c: (z - c).square().sum(1), x, [x @ w]).x,
    }


NAMES = [
    *(
        "cross_entropy",
        "weighted",
        "by token",
        "own weights",
        "probabilities",
        "linear",
        "log_probs",
    ),
    *("divergence", "balance", "experts", "embedding", "own table", "bag", "maxima", "aggregate"),
    *("softmax", "shared matrix", "own matrix", "warp", "vote", "curve_fit", "minimize"),
]


@pytest.fixture
def ht(torch):
    import hotloop.torch

    if torch.__version__ < "2.5":
        pytest.skip("PyTorch 2.4 refuses every custom operator under torch.func")
    return hotloop.torch


@pytest.fixture
def samples(torch, device):
    given = torch.randn(6, 6) / 2, torch.randn(3, 4, 6), torch.randint(6, (3, 4))
    return [each.to(device) for each in given]


def by_autograd(torch, function, w, *rest):
    leaf = w.clone().requires_grad_()
    return torch.autograd.grad(function(leaf, *rest), leaf)[0]


@pytest.mark.filterwarnings("error:There is a performance drop.*hotloop")
@pytest.mark.parametrize("name", NAMES)
def test_per_sample_gradients_equal_a_loop_of_plain_calls(torch, ht, device, samples, name):
    form, (w, x, ids), func = forms(ht, torch, device)[name], samples, torch.func

    def loss(*given):
        return form(*given).sin().sum()

    def close(got, wanted):
        torch.testing.assert_close(got.float(), wanted.float(), rtol=2e-4, atol=2e-4)

    wanted = torch.stack([by_autograd(torch, loss, w, *each) for each in zip(x, ids, strict=True)])
    assert wanted.abs().max() > 1e-3
    close(func.grad(loss)(w, x[0], ids[0]), wanted[0])
    close(func.vmap(func.grad(loss), (None, 0, 0))(w, x, ids), wanted)
    close(
        func.vmap(func.grad(loss), (0, 1, 1))(w.expand(3, 6, 6), x.transpose(0, 1), ids.T), wanted
    )
    close(func.grad(lambda w: func.vmap(loss, (None, 0, 0))(w, x, ids).sum())(w), wanted.sum(0))
    rows = func.jacrev(form)(w, x[0], ids[0])
    close((rows * form(w, x[0], ids[0]).cos()[..., None, None]).sum_to_size(6, 6), wanted[0])


@pytest.mark.parametrize("name", ["cross_entropy", "linear", "embedding", "experts", "curve_fit"])
def test_a_second_derivative_is_refused(torch, ht, device, samples, name):
    form, (w, x, ids), grad = forms(ht, torch, device)[name], samples, torch.func.grad
    slope = grad(lambda w: form(w, x[0], ids[0]).sin().sum())
    with pytest.raises(NotImplementedError, match="second derivatives are not supported"):
        grad(lambda w: slope(w).square().sum())(w)


@pytest.mark.parametrize("name", ["shared matrix", "aggregate"])
def test_a_second_derivative_equals_autograds(torch, ht, device, samples, name):
    form, (w, x, ids) = forms(ht, torch, device)[name], samples

    def loss(w):
        return form(w, x[0], ids[0]).sin().sum()

    got = torch.func.jacrev(torch.func.grad(loss))(w)
    torch.testing.assert_close(
        got, torch.autograd.functional.hessian(loss, w), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("name", ["cross_entropy", "linear", "embedding"])
def test_per_sample_gradients_compile(torch, ht, device, samples, name):
    form = forms(ht, torch, device)[name]
    each = torch.func.vmap(torch.func.grad(lambda *given: form(*given).sum()), (None, 0, 0))
    torch.compiler.reset()
    compiled = torch.compile(each, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*samples), each(*samples))


@pytest.mark.parametrize("name", ["cross_entropy", "embedding", "own matrix"])
def test_the_commonest_calls_do_not_loop_over_the_samples(torch, ht, device, samples, name):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Calls(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, _, arguments=(), options=None):
            self.count += function.namespace == "hotloop"
            return function(*arguments, **options or {})

    form = forms(ht, torch, device)[name]
    with Calls() as calls:
        torch.func.vmap(torch.func.grad(lambda *given: form(*given).sum()), (None, 0, 0))(*samples)
    assert calls.count == 2 + (name == "own matrix")


@pytest.mark.parametrize("name", NAMES)
def test_meta_tensors_give_the_shapes_and_types(torch, ht, name):
    given = torch.randn(6, 6, requires_grad=True), torch.randn(4, 6), torch.arange(4)
    real = forms(ht, torch, "cpu")[name](*given)
    w, *rest = (each.detach().to("meta") for each in given)
    shown = forms(ht, torch, "meta")[name](w.requires_grad_(), *rest)
    assert (shown.is_meta, shown.shape, shown.dtype) == (True, real.shape, real.dtype)
    assert torch.autograd.grad(shown.sum(), w)[0].shape == w.shape


def test_fused_tables_run_on_meta_and_refuse_transforms(torch, ht):
    ids, offsets = torch.arange(4), torch.arange(5)
    out = ht.EmbeddingTables([(9, 2), (9, 3)], device="meta")(ids.to("meta"), offsets.to("meta"))
    out.sum().backward()
    assert out.shape == (2, 5)
    with pytest.raises(NotImplementedError, match="changes the tables"):
        torch.func.vmap(ht.EmbeddingTables([(9, 2)]), (0, None))(ids[None], offsets)


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, False)])
@pytest.mark.parametrize("name", ["mean", "log_probs", "divergence"])
def test_flops_are_those_of_the_plain_layers(torch, ht, where, wanted, name):
    from torch.utils.flop_counter import FlopCounterMode

    hidden, weight = (
        torch.randn(rows, 8, device=where, requires_grad=is_wanted)
        for rows, is_wanted in zip((5, 30), wanted, strict=True)
    )
    ids, teacher = torch.arange(5, device=where), [torch.randn(n, 3, device=where) for n in (5, 30)]
    ours = {
        "mean": lambda: ht.linear_cross_entropy(hidden, weight, ids),
        "log_probs": lambda: ht.linear_log_probs(hidden, weight, ids).log_prob,
        "divergence": lambda: ht.linear_divergence(hidden, weight, *teacher),
    }[name]

    def plain():
        return hidden @ weight.T + (teacher[0] @ teacher[1].T if name == "divergence" else 0)

    def flops(function):
        with FlopCounterMode(display=False) as counter:
            if (value := function().sum()).requires_grad:
                value.backward()
        return counter.get_total_flops()

    assert flops(ours) == flops(plain) > 0


@pytest.mark.parametrize("name", NAMES)
def test_counting_flops_changes_no_result(torch, ht, device, samples, name):
    from torch.utils.flop_counter import FlopCounterMode

    form, (w, x, ids) = forms(ht, torch, device)[name], samples

    def gradient():
        return by_autograd(torch, lambda w: form(w, x[0], ids[0]).sin().sum(), w)

    with FlopCounterMode(display=False):
        counted = gradient()
    torch.testing.assert_close(counted, gradient())

"""The drop-in forms, on the samples that PyTorch tests its own with; and probability targets."""

import inspect

import pytest

pytestmark = pytest.mark.torch

NAMES = ["cross_entropy", "embedding", "embedding_bag", "linear_cross_entropy"]


def both(torch, name):
    from hotloop.torch import functional

    if not hasattr(torch.nn.functional, name):
        pytest.skip(f"this PyTorch has no {name}")
    return getattr(functional, name), getattr(torch.nn.functional, name)


@pytest.mark.parametrize("name", NAMES)
def test_the_signatures_are_pytorchs(torch, name):
    ours, theirs = (
        [(each.name, each.kind, each.default) for each in inspect.signature(f).parameters.values()]
        for f in both(torch, name)
    )
    assert ours == theirs


@pytest.mark.filterwarnings("ignore:linear_cross_entropy")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", NAMES)
def test_opinfo_samples(torch, device, name, dtype):
    ours, theirs = both(torch, name)
    pytest.importorskip("expecttest")
    if (device, name, dtype) == ("cuda", "embedding_bag", "bfloat16"):
        pytest.skip("PyTorch has no gradient for bfloat16 per_sample_weights on a GPU")
    with torch.backends.__allow_nonbracketed_mutation():  # The import would freeze the flags.
        from torch.testing._internal.common_methods_invocations import op_db

    dtype, count = getattr(torch, dtype), 0
    infos = [each for each in op_db if each.name == f"nn.functional.{name}"]
    for sample in (
        s for each in infos for s in each.sample_inputs(device, dtype, requires_grad=True)
    ):
        if "embedding" in name:  # Its samples have the table first.
            sample.input, sample.args = sample.args[0], (sample.input,)
        given = [sample.input, *sample.args, *sample.kwargs.values()]
        leaves = [each for each in given if getattr(each, "requires_grad", False)]
        # PyTorch's plain form is the reference for its chunked one too.
        plain = {key: value for key, value in sample.kwargs.items() if key != "options"}
        got = ours(sample.input, *sample.args, **sample.kwargs)
        expected = theirs(sample.input, *sample.args, **plain)
        upstream, count = torch.rand_like(expected), count + 1
        tolerance = 1e-4 if dtype == torch.float32 else 0.1
        for one, other in zip(
            (got, *torch.autograd.grad(got, leaves, upstream)),
            (expected, *torch.autograd.grad(expected, leaves, upstream)),
            strict=True,
        ):
            floor = tolerance * max(other.to_dense().abs().max().item() if other.numel() else 0, 1)
            torch.testing.assert_close(one.to_dense(), other.to_dense(), rtol=tolerance, atol=floor)
    assert count >= (3 if name == "embedding" else 10)


def test_older_arguments_one_row_and_autocast(torch):
    ours, theirs = both(torch, "cross_entropy")
    z, t = torch.randn(4, 5), torch.tensor([1, 0, 4, 2])
    with pytest.warns(UserWarning, match="size_average"):
        torch.testing.assert_close(*(f(z, t, None, False) for f in (ours, theirs)))
    for target in (t[0], z[1].softmax(0)):
        torch.testing.assert_close(*(f(z[0], target, label_smoothing=0.1) for f in (ours, theirs)))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(*(f(z.bfloat16(), t) for f in (ours, theirs)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("classes", [3, 200, 2050, 50_257])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_probabilities_with_every_option(torch, device, dtype, classes, reduction):
    from hotloop.torch import cross_entropy

    with torch.device(device):
        logits = (4 * torch.randn(2, 3, classes)).to(getattr(torch, dtype)).requires_grad_()
        targets = torch.randn(classes, 3, 2).softmax(0).permute(2, 1, 0).requires_grad_()
        weight, token_weight = torch.rand(classes), torch.rand(2, 3)
    shared = {"label_smoothing": 0.2, "reduction": reduction}
    more = {"logit_scale": 0.5, "softcap": 3.0, "z_loss": 0.1, "token_weight": token_weight}
    value = cross_entropy(logits, targets, weight=weight, **shared, **more)

    leaves = [each.detach().double().requires_grad_() for each in (logits, targets)]
    z, shared["reduction"] = 3 * torch.tanh(leaves[0] / 6), "none"
    each = torch.nn.functional.cross_entropy(z.mT, leaves[1].mT, weight.double(), **shared)
    each = (each + 0.1 * z.logsumexp(-1) ** 2) * token_weight
    exact = each.mean() if reduction == "mean" else each
    torch.testing.assert_close(value.double(), exact, rtol=1e-5, atol=0)
    got = torch.autograd.grad(3 * value.sum(), (logits, targets))
    for one, other in zip(got, torch.autograd.grad(3 * exact.sum(), leaves), strict=True):
        assert (one - other).norm() <= (1e-5 + torch.finfo(one.dtype).eps) * other.norm()

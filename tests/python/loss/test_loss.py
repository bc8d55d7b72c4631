import ml_dtypes
import numpy as np
import pytest
from scipy.special import log_softmax

import hotloop
from hotloop import loss, to_host


def reference(logits, targets):
    """Each row's loss and gradient, in float64."""
    log_probs = log_softmax(logits.astype("f8"), axis=-1)
    onehot = np.arange(logits.shape[-1]) == targets[..., None]
    counted = (targets >= 0)[..., None]
    return -(log_probs * onehot).sum(-1), (np.exp(log_probs) - onehot) * counted


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_loss_and_gradient(kind, random, reduction):
    logits, targets = random.normal(size=(2, 3, 50)).astype("f4"), random.integers(50, size=(2, 3))
    targets[0, 1] = -7
    value, gradient = loss.cross_entropy_with_grad(
        kind(logits), kind(targets), reduction=reduction, ignore_index=-7, scale=3
    )
    assert kind.owns(value)
    assert kind.owns(gradient)
    losses, gradients = reference(logits, targets)
    divisor = 5 if reduction == "mean" else 1
    expected = losses if reduction == "none" else losses.sum() / divisor
    assert to_host(value).shape == np.shape(expected)
    np.testing.assert_allclose(to_host(value), expected, rtol=1e-6)
    np.testing.assert_allclose(to_host(gradient), 3 * gradients / divisor, rtol=1e-5)


@pytest.mark.parametrize("cap", [None, 3.0])
def test_the_logits_are_scaled_and_then_capped(kind, random, cap):
    logits, targets = random.normal(size=(4, 50)).astype("f4"), np.arange(4)
    options = {"logit_scale": 1.3, "softcap": cap, "reduction": "none"}
    z = 1.3 * logits.astype("f8")
    z, slope = (cap * np.tanh(z / cap), 1.3 / np.cosh(z / cap) ** 2) if cap else (z, 1.3)
    losses, gradients = reference(z, targets)
    value, gradient = loss.cross_entropy_with_grad(kind(logits), kind(targets), **options)
    for each in (value, loss.cross_entropy(kind(logits), kind(targets), **options)):
        np.testing.assert_allclose(to_host(each), losses, rtol=1e-5)
    np.testing.assert_allclose(to_host(gradient), slope * gradients, rtol=1e-4)


def test_the_logits_are_overwritten_only_when_asked(kind, random):
    values, targets = random.normal(size=(4, 9)).astype("f4"), kind([0, 1, 2, 3])
    logits = kind(values)
    _, separate = loss.cross_entropy_with_grad(logits, targets)
    np.testing.assert_array_equal(to_host(logits), values)
    assert loss.cross_entropy_with_grad(logits, targets, out=logits)[1] is logits
    np.testing.assert_array_equal(to_host(logits), to_host(separate))


def test_numpys_bfloat16(device, random):
    logits, targets = random.normal(size=(4, 99)).astype(ml_dtypes.bfloat16), np.arange(4)
    _, gradient = loss.cross_entropy_with_grad(
        hotloop.to_device(logits, device), hotloop.to_device(targets, device), reduction="sum"
    )
    assert to_host(gradient).dtype == ml_dtypes.bfloat16
    np.testing.assert_allclose(
        to_host(gradient).astype("f8"), reference(logits, targets)[1], rtol=2**-8 + 1e-5
    )


def test_the_usual_shift_by_one_token_needs_no_copy(random):
    logits, tokens = random.normal(size=(3, 5, 20)).astype("f4"), random.integers(20, size=(3, 5))
    value, _ = loss.cross_entropy_with_grad(logits[:, :-1], tokens[:, 1:])
    assert value == pytest.approx(reference(logits[:, :-1], tokens[:, 1:])[0].mean(), rel=1e-6)


def test_the_other_calls_agree_with_it(kind, random):
    values, classes = random.normal(size=(5, 11)).astype("f4"), random.integers(11, size=5)
    logits, targets = kind(values), kind(classes)
    losses, gradients = reference(values, classes)
    mean, log_probs = loss.log_softmax_nll(logits, targets)
    stats = loss.token_stats(logits, targets)
    for got, wanted in (
        (
            loss.cross_entropy(logits, targets, token_weight=[2] * 5, denominator=kind(10)),
            losses.mean(),
        ),
        (mean, losses.mean()),
        (loss.nll_backward(log_probs, targets, kind(0.5)), gradients / 2),
        (stats.log_prob, -losses),
        (stats.argmax, values.argmax(1)),
        (loss.mean_divisor(targets, 11, weight=range(11)), classes.sum()),
        (loss.cross_entropy(logits, targets, denominator=0), 0),
    ):
        assert kind.owns(got)
        np.testing.assert_allclose(to_host(got), wanted, rtol=1e-5)


def test_load_balance(kind):
    probs = kind([[0.5, 0.5], [0.25, 0.75], [np.nan, 0]], "f4")
    experts = kind([[0, 0], [1, 0], [1, 1]])
    result = loss.load_balance(probs, experts, mask=[True, True, False], alpha=2)
    assert [to_host(each).tolist() for each in result] == [2.75, [1, 0.5], [0.375, 0.625], [2, 1]]


@pytest.mark.parametrize("given", [np.float16, np.float32, np.float64])
def test_targets_may_be_probabilities(kind, given):
    """The softmax is [1/4, 3/4, 0], and the masked class has no probability to spoil the loss."""
    logits = kind([[0, np.log(3), -np.inf]] * 2, np.float32)
    targets = kind([[0.5, 0.5, 0], [0, 1, 0]], given)
    value, gradient = loss.cross_entropy_with_grad(logits, targets)
    assert float(hotloop.to_host(value)) == pytest.approx(np.log(4 / 3**0.5 * 4 / 3) / 2)
    expected = [[-0.125, 0.125, 0], [0.125, -0.125, 0]]
    np.testing.assert_allclose(hotloop.to_host(gradient), expected, atol=1e-7)
    with pytest.raises(ValueError, match="ignore_index is for targets that are classes"):
        loss.cross_entropy(logits, targets, ignore_index=1)
    with pytest.raises(ValueError, match=r"targets must have shape \[2, 3\]"):
        loss.cross_entropy(logits, kind([[0, 1, 0]], given))

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hotloop.jax as hot


def dense(
    logits,
    targets,
    *,
    reduction="mean",
    weight=None,
    token_weight=1.0,
    denominator=None,
    label_smoothing=0.0,
    softcap=None,
    z_loss=0.0,
    ignore_index=-100,
):
    z, classes = logits.astype(jnp.float32), logits.shape[-1]
    z = z if softcap is None else softcap * jnp.tanh(z / softcap)
    weight = jnp.ones(classes) if weight is None else weight
    is_soft = targets.ndim == z.ndim
    q = targets if is_soft else jax.nn.one_hot(targets, classes)
    counts = jnp.ones(z.shape[:-1]) if is_soft else targets != ignore_index
    losses = -(optax.smooth_labels(q, label_smoothing) * weight * jax.nn.log_softmax(z)).sum(-1)
    losses = (losses + z_loss * jax.nn.logsumexp(z, -1) ** 2) * counts * token_weight
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    if denominator is None:
        denominator = counts.sum() if is_soft else (q @ weight * counts).sum()
    return jnp.where(denominator > 0, losses.sum() / jnp.where(denominator > 0, denominator, 1), 0)


CASES = [
    ({}, ()),
    ({"reduction": "sum", "label_smoothing": 0.1}, ("token_weight",)),
    ({"reduction": "none", "softcap": 3.0}, ("token_weight",)),
    ({"z_loss": 0.01, "ignore_index": 2}, ("weight",)),
    ({}, ("denominator", "token_weight")),
    ({"soft": True}, ("weight",)),
]


def case(random, static, names):
    """Both forms, and three sets of arguments. The last set has no target that counts."""
    static, targets = dict(static), random.integers(0, 11, (3, 2, 5), "i4")
    targets[0, 0, :2] = targets[2] = static.get("ignore_index", -100)
    if static.pop("soft", False):
        targets = random.dirichlet(np.ones(11), (3, 2, 5)).astype("f4")
    shapes = {"weight": (3, 11), "token_weight": (3, 2, 5), "denominator": (3,)}
    arrays = {name: random.uniform(0.5, 2, shapes[name]).astype("f4") for name in names}
    forms = [lambda z, t, more, f=f: f(z, t, **more, **static) for f in (hot.cross_entropy, dense)]
    return forms, (random.normal(size=(3, 2, 5, 11)).astype("f4"), targets, arrays)


def with_gradient(form, outer=jnp.sin):
    return jax.value_and_grad(lambda *given: outer(form(*given)).sum())


@pytest.mark.parametrize(("static", "names"), CASES)
def test_the_loss_and_its_gradient_for_any_upstream(agree, random, static, names):
    forms, given = case(random, static, names)
    first = jax.tree.map(lambda each: each[0], given)
    agree(*forms, *first)
    for outer in (jnp.positive, jnp.sin):
        agree(*(with_gradient(form, outer) for form in forms), *first)


@pytest.mark.parametrize("axes", [(0, 0, 0), (0, 0, None), (None, 0, None)])
@pytest.mark.parametrize(("static", "names"), CASES)
def test_vmap_inside_or_outside_grad(agree, random, static, names, axes):
    forms, given = case(random, static, names)
    given = [
        a if axis == 0 else jax.tree.map(lambda b: b[0], a)
        for a, axis in zip(given, axes, strict=True)
    ]
    agree(*(jax.vmap(with_gradient(form), axes) for form in forms), *given)
    agree(*(with_gradient(jax.vmap(form, axes)) for form in forms), *given)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_with_each_token_its_own_item(agree, random, dtype):
    logits, targets = random.normal(size=(4, 3, 300)).astype(dtype), random.integers(0, 300, (4, 3))
    forms = [with_gradient(form) for form in (hot.cross_entropy, dense)]
    agree(*forms, logits, targets, tolerance=1e-2)
    agree(*(jax.vmap(jax.vmap(form)) for form in forms), logits, targets, tolerance=1e-2)


def test_a_backward_pass_can_be_repeated_and_mapped(agree, put, random):
    logits, targets = put(random.normal(size=(6, 9)), "f4"), put(range(6), "i4")
    _, backward = jax.vjp(lambda z: hot.cross_entropy(z, targets), logits)
    for scale in (3.0, 1.0):
        wanted = scale * jax.grad(dense)(logits, targets)
        np.testing.assert_allclose(backward(scale)[0], wanted, atol=1e-6)
    agree(*(jax.jacrev(form) for form in (hot.cross_entropy, dense)), logits, targets)


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (jax.grad(lambda z: hot.cross_entropy(z, z)), NotImplementedError, "targets would get no"),
        (
            jax.grad(lambda z: hot.cross_entropy(z, [0, 1], weight=z[0])),
            NotImplementedError,
            "weight would",
        ),
        (
            jax.hessian(lambda z: hot.cross_entropy(z, [0, 1])),
            NotImplementedError,
            "derivative is not",
        ),
        (jax.jacfwd(lambda z: hot.cross_entropy(z, [0, 1])), TypeError, "forward-mode"),
        (lambda z: hot.cross_entropy(z, [0]), ValueError, r"targets must have shape \[2\]"),
        (lambda z: hot.cross_entropy(z, [0, 1], smoothing=0.1), TypeError, "no option 'smoothing'"),
    ],
)
def test_what_is_not_offered_raises(put, function, kind, words):
    with pytest.raises(kind, match=words):
        function(put(np.ones((2, 3)), "f4"))

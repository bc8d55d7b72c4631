from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hotloop.jax as hot


def dense_gather(table, ids):
    return jnp.where(ids[..., None] >= 0, table[ids], 0)


def dense_scatter_add(table, ids, source, alpha=1.0):
    return table.at[ids].add(jnp.where(ids[..., None] >= 0, alpha * source, 0))


def dense_bag(table, ids, offsets, weights=None, mode="sum"):
    places = jnp.arange(len(ids))
    member = (places >= offsets[:-1, None]) & (places < offsets[1:, None]) & (ids >= 0)
    if mode == "max":
        greatest = jnp.where(member[..., None], table[ids], -jnp.inf).max(1)
        return jnp.where(member.any(1, keepdims=True), greatest, 0)
    sums = (member * (1.0 if weights is None else weights)) @ table[ids]
    return sums / jnp.maximum(member.sum(1, keepdims=True), 1) if mode == "mean" else sums


def our_bag(table, ids, offsets, weights=None, mode="sum"):
    return hot.bag(table, ids, offsets, weights=weights, mode=mode)


OFFSETS = np.array([[0, 2, 2, 7, 12], [1, 1, 5, 6, 9], [0, 0, 0, 0, 12]], "i4")
FORMS = {
    "gather": (hot.gather, dense_gather, "ti"),
    "scatter_add": (
        partial(hot.scatter_add, alpha=-0.5),
        partial(dense_scatter_add, alpha=-0.5),
        "tis",
    ),
    "weighted": (our_bag, dense_bag, "tiow"),
    **{
        mode: (partial(our_bag, mode=mode), partial(dense_bag, mode=mode), "tio")
        for mode in ("sum", "mean", "max")
    },
}


def three_of_each(random, letters):
    shapes = {"t": (3, 7, 5), "s": (3, 12, 5), "w": (3, 12)}
    arrays = {name: random.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    arrays |= {"i": random.integers(-1, 7, (3, 12), "i4"), "o": OFFSETS}
    return [arrays[letter] for letter in letters]


def with_gradients(function, letters):
    floats = tuple(place for place, letter in enumerate(letters) if letter in "tsw")
    return jax.value_and_grad(lambda *given: jnp.sin(function(*given)).sum(), floats)


@pytest.mark.parametrize("name", FORMS)
def test_values_and_gradients_under_jit(agree, random, name):
    *forms, letters = FORMS[name]
    given = [each[0] for each in three_of_each(random, letters)]
    agree(*forms, *given)
    agree(*(with_gradients(form, letters) for form in forms), *given)


@pytest.mark.parametrize("mapped", ["t", "i", "osw", "tiosw"])
@pytest.mark.parametrize("name", FORMS)
def test_vmap_is_one_call_inside_or_outside_grad(agree, random, name, mapped):
    *forms, letters = FORMS[name]
    axes = [0 if letter in mapped else None for letter in letters]
    axes[1] = axes[1] if 0 in axes else 0
    arrays = zip(three_of_each(random, letters), axes, strict=True)
    given = [each if axis == 0 else each[0] for each, axis in arrays]
    text = agree(*(jax.vmap(form, axes) for form in forms), *given)
    assert (text.count('custom_call_target="hotloop"'), " while(" in text) == (1, False)
    agree(*(jax.vmap(with_gradients(form, letters), axes) for form in forms), *given)
    agree(*(with_gradients(jax.vmap(form, axes), letters) for form in forms), *given)


@pytest.mark.parametrize("name", FORMS)
def test_vmaps_nest(agree, random, name):
    *forms, letters = FORMS[name]
    outer = [0] + [None] * (len(letters) - 1)
    inner = [None] + [0] * (len(letters) - 1)
    nested = (jax.vmap(jax.vmap(with_gradients(form, letters), inner), outer) for form in forms)
    agree(*nested, *three_of_each(random, letters))


def test_gather_has_second_derivatives(agree, random):
    def twice(gather):
        slope = jax.grad(lambda table, ids: jnp.sin(gather(table, ids)).sum())
        return jax.grad(lambda *given: (slope(*given) ** 2).sum())

    agree(twice(hot.gather), twice(dense_gather), *(a[0] for a in three_of_each(random, "ti")))


@pytest.mark.parametrize("ids_type", ["i1", "u2", "u4"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8, jnp.float32])
def test_any_types_outside_jit(put, dtype, ids_type):
    table = put(np.arange(12).reshape(4, 3), dtype)
    assert_array_equal(hot.gather(table, put([[3], [0]], ids_type)), table[jnp.array([[3], [0]])])
    assert hot.gather(table, put([], ids_type)).shape == (0, 3)


def test_a_table_is_changed_in_place_only_if_it_is_donated(put):
    table, added = put(np.zeros((4, 2)), "f4"), (put([1, 1], "i4"), put(np.ones((2, 2)), "f4"))
    copy = hot.scatter_add(table, *added)
    assert (table.sum(), copy.sum()) == (0, 4)
    address = copy.unsafe_buffer_pointer()
    same = jax.jit(hot.scatter_add, donate_argnums=0)(copy, *added)
    assert (same.unsafe_buffer_pointer(), same.sum()) == (address, 8)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda t: hot.gather(t[0], [0]), ValueError, r"table must have shape \[rows, dim\]"),
        (lambda t: hot.gather(t, [0.5]), TypeError, "ids must be integers"),
        (lambda t: hot.gather(t, "ids"), TypeError, "ids must be an array, got str"),
        (lambda t: hot.scatter_add(t, [0], t), ValueError, r"source must have shape \[1, 2\]"),
        (
            lambda t: hot.scatter_add(t, [0], t[:1], alpha=t[0, 0]),
            TypeError,
            "alpha must be a number",
        ),
        (lambda t: hot.bag(t, [0], [0, 1], mode="min"), ValueError, "mode must be one of"),
        (lambda t: hot.bag(t, [0], [0, 1], weights=t[0]), ValueError, "weights must have shape"),
        (lambda t: jax.jvp(lambda u: hot.gather(u, [0]), [t], [t]), TypeError, "forward-mode"),
    ],
)
def test_bad_arguments_are_named_before_anything_runs(put, call, kind, words):
    with pytest.raises(kind, match=words):
        jax.jit(call).lower(put(np.ones((3, 2)), "f4"))

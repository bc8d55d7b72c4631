from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hotloop.jax as hot
from hotloop import match


@pytest.mark.parametrize("is_wide", [False, True])
def test_search_under_jit_and_vmap(agree, put, random, is_wide):
    bank, queries = (
        random.normal(size=(300, 8)).astype("f4"),
        random.normal(size=(3, 4, 8)).astype("f4"),
    )
    index, allowed = match.Index(put(bank), metric="dot"), random.random((3, 300)) < 0.5

    def ours(queries, allowed):
        return hot.search(index, queries, 5, allowed=allowed)

    def dense(queries, allowed):
        scores, ids = jax.lax.top_k(jnp.where(allowed, queries @ bank.T, -jnp.inf), 5)
        return scores, ids.astype(int)

    with jax.enable_x64(is_wide):
        agree(ours, dense, queries, allowed[0])
        agree(jax.vmap(ours), jax.vmap(dense), queries, allowed)
        text = agree(*(jax.vmap(form, (1, None)) for form in (ours, dense)), queries, allowed[0])
        assert " while(" not in text
        assert hot.search(index, queries[0, 0], 2, allowed=np.zeros(300, bool))[1].tolist() == [
            -1,
            -1,
        ]


def dense_nearest(query, key, key_mask, query_mask, k):
    patches = (
        jax.lax.conv_general_dilated_patches(x[None], (3, 3), (1, 1), "SAME")[0]
        for x in (query, key)
    )
    scores = jnp.where(key_mask, jnp.einsum("cij,ckl->ijkl", *patches), -jnp.inf)
    best, places = (jnp.moveaxis(a, -1, 0) for a in jax.lax.top_k(jax.lax.collapse(scores, 2), k))
    field = jnp.stack([places % key.shape[2], places // key.shape[2]], -1)
    return jnp.where(query_mask[..., None], field, -1), jnp.where(query_mask, best, jnp.nan)


@pytest.mark.parametrize("k", [1, 6])
def test_nearest_under_jit_and_vmap(agree, random, k):
    def ours(query, key, key_mask, query_mask):
        return hot.nearest(query, key, k=k, metric="dot", key_mask=key_mask, query_mask=query_mask)

    dense = partial(dense_nearest, k=k)
    query, key = random.normal(size=(2, 3, 20, 6, 7)).astype("f4")
    masks = random.random((2, 3, 6, 7)) < 0.8
    agree(ours, dense, query[0], key[0], *masks[:, 0])
    assert " while(" not in agree(jax.vmap(ours), jax.vmap(dense), query, key, *masks)
    outer, inner = (None, 0, 0, None), (0, None, None, 0)
    agree(jax.vmap(ours, outer), jax.vmap(jax.vmap(dense, inner), outer), query, key, *masks)


def test_a_search_has_no_derivative(put):
    index, queries = match.Index(put(np.eye(3), "f4")), put(np.eye(3), "f4")
    with pytest.raises(NotImplementedError, match=r"jax\.search: .*stop_gradient"):
        jax.grad(lambda x: hot.search(index, x)[0].sum())(queries)
    with pytest.raises(NotImplementedError, match=r"jax\.nearest: this derivative"):
        jax.jacfwd(lambda x: hot.nearest(x, x).score)(queries[None])
    picked = jax.grad(lambda x: x[hot.search(index, jax.lax.stop_gradient(x))[1]].sum())(queries)
    assert (picked == 1).all()
    with pytest.raises(ValueError, match="the index's width, 3"):
        hot.search(index, queries[:, :2])

"""An Index's results, against a search in float64."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hotloop
from hotloop import match, to_device, to_host

METRICS = ["l2", "dot", "cosine"]


@pytest.fixture
def search(device):
    def run(vectors, queries, k, metric="l2", allowed=None):
        index = match.Index(to_device(vectors, device), metric=metric)
        allowed = None if allowed is None else to_device(allowed, device)
        return tuple(map(to_host, index.search(to_device(queries, device), k, allowed=allowed)))

    return run


def assert_exact(found, vectors, queries, metric, allowed=None):
    """Each place is within 5e-6 of the true one, and has its own vector's score."""
    vectors = vectors.astype("f4").astype("f8")
    norms = np.linalg.norm(vectors, axis=1)
    for query, scores, ids in zip(queries.astype("f4").astype("f8"), *found, strict=True):
        size = norms * np.linalg.norm(query)
        if metric == "l2":
            size = true = np.square(vectors - query).sum(1)
        elif metric == "dot":
            true = vectors @ query
        else:
            true, size = vectors @ query / np.where(size == 0, 1, size), np.ones_like(size)
        losses = true if metric == "l2" else -true
        is_open = np.isfinite(true) & (True if allowed is None else allowed)
        best = np.flatnonzero(is_open)[np.argsort(losses[is_open])[: len(ids)]]
        assert (ids[len(best) :] == -1).all()
        assert (scores[len(best) :] == (np.inf if metric == "l2" else -np.inf)).all()
        scores, ids = scores[: len(best)], ids[: len(best)]
        assert len(set(ids) - {-1}) == len(ids)
        assert is_open[ids].all()
        assert (losses[ids] - losses[best] <= 5e-6 * np.maximum(size[ids], size[best])).all()
        assert (abs(scores - true[ids]) <= 5e-6 * size[ids]).all()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("count", "width", "queries", "k"),
    [
        (1, 1, 1, 1),
        (5, 3, 7, 9),
        (70_000, 2, 33, 10),
        (9000, 21, 300, 3),
        (9000, 22, 5, 256),
        (20_000, 64, 260, 65),
        (3000, 130, 129, 1),
        (700, 2100, 13, 17),
        (300, 5, 2500, 2),
        (9000, 500, 40, 6),
        (1500, 515, 40, 2),
        (900, 600, 700, 40),
    ],
)
def test_the_k_best_are_those_of_float64(search, random, metric, count, width, queries, k):
    vectors, queries = (random.normal(size=(n, width)).astype("f4") for n in (count, queries))
    assert_exact(search(vectors, queries, k, metric), vectors, queries, metric)


def clustered(random, spread, count=9000, width=40):
    centres = random.normal(size=(3, width))
    return np.repeat(centres, count // 3, 0) + spread * random.normal(size=(count, width))


HARD_BANKS = {
    "sorted clusters": lambda random: clustered(random, 0.02),
    "near ties": lambda random: clustered(random, 1e-4),
    "offset": lambda random: 1000 + random.normal(size=(9000, 40)),
    "wide offset": lambda random: 100 + random.normal(size=(2600, 700)),
    "unlike norms": lambda random: clustered(random, 1) * random.lognormal(0, 4, (9000, 1)),
    "a no-data row": lambda random: np.r_[clustered(random, 1), np.full((1, 40), -1e15)],
    "sparse": lambda random: random.random((9000, 40)) * (random.random((9000, 40)) < 0.01),
    # All round down to one float16, so its errors have one sign and hide every difference.
    "under one ulp": lambda random: (
        random.choice([-1, 1], (9000, 1)) * (1 + random.random((9000, 40)) * 2**-11.1)
    ),
}


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", HARD_BANKS)
def test_data_that_defeat_float16(search, random, name, metric):
    vectors = HARD_BANKS[name](random).astype("f4")
    some = vectors[:: len(vectors) // 69]
    queries = some * random.normal(1, 1e-4, some.shape)
    assert_exact(search(vectors, queries, 12, metric), vectors, queries, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("count", "k"), [(201, 1), (702, 3)])
def test_many_wide_queries_among_near_ties_in_a_small_bank(search, random, metric, count, k):
    """A GPU sweeps for these queries, which must give the bits that a few alone get."""
    vectors = np.r_[clustered(random, 1e-3, count, 520), random.normal(size=(20, 520))].astype("f4")
    vectors[7::9] = vectors[0]
    queries = (random.choice(vectors, 2200) + random.normal(0, 1e-3, (2200, 520))).astype("f4")
    some = [each[::20] for each in search(vectors, queries, k, metric)]
    assert_exact(some, vectors, queries[::20], metric)
    assert_array_equal(some, search(vectors, queries[::20], k, metric))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("width", "spread"), [(22, 0.03), (130, 0.04), (520, 0.05), (520, 0.004)])
def test_clusters_that_need_twice_the_precision(search, random, metric, width, spread):
    """Their spread is about float16's error, at which a GPU splits each value in two."""
    vectors = clustered(random, spread, 6000, width).astype("f4")
    queries = (vectors[::100] + random.normal(0, spread, (60, width))).astype("f4")
    assert_exact(search(vectors, queries, 3, metric), vectors, queries, metric)


@pytest.mark.parametrize("k", [1, 5, 256])
def test_later_copies_win_once_the_earlier_are_not_allowed(search, random, k):
    kinds = random.normal(size=(5, 33)).astype("f4")
    kind_of = random.integers(5, size=6000)
    for allowed in (None, np.arange(6000) > 3000):
        is_open = np.ones(6000, bool) if allowed is None else allowed
        _, ids = search(kinds[kind_of], np.repeat(kinds, 8, 0), k, allowed=allowed)
        expected = [np.flatnonzero((kind_of == kind) & is_open)[:k] for kind in range(5)]
        assert_array_equal(ids, np.repeat(expected, 8, 0))


def with_rows(vectors, value):
    vectors[::997] = value
    return vectors


CANCELLING_BANKS = HARD_BANKS | {
    "far apart": lambda random: clustered(random, 1e-3) * 1e3 + 1e5,
    "huge rows": lambda random: with_rows(clustered(random, 1), 3e38),
    "large rows": lambda random: with_rows(clustered(random, 1), -1e27),
    "NaN rows": lambda random: with_rows(clustered(random, 1), np.nan),
    "faint beside one row": lambda random: np.r_[clustered(random, 1) * 1e-26, np.ones((1, 40))],
}


@pytest.mark.parametrize("name", CANCELLING_BANKS)
def test_distances_have_the_same_bits_together_as_alone(search, random, name):
    """Only for several queries does a CPU rule keys out by their dot products."""
    vectors = CANCELLING_BANKS[name](random).astype("f4")
    queries = (vectors[::180] * random.normal(1, 1e-4, vectors[::180].shape)).astype("f4")
    alone = zip(*(search(vectors, each, 2) for each in np.array_split(queries, 11)), strict=True)
    for got, parts in zip(search(vectors, queries, 2), alone, strict=True):
        assert_array_equal(got, np.concatenate(parts))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("copies", [3, 500, 20_000])
def test_copies_come_in_the_order_of_their_ids(search, random, metric, copies):
    originals = random.normal(size=(60_000 // copies, 70)).astype("f4")
    which = random.permutation(np.arange(60_000) % len(originals))
    k = min(copies, 40)
    scores, ids = search(originals[which], originals[:3], k, metric)
    assert_array_equal(ids, [np.flatnonzero(which == i)[:k] for i in range(3)])
    assert (scores == scores[:, :1]).all()


@pytest.mark.parametrize("queries", [1, 40])
def test_a_bank_that_is_arranged_against_the_shuffle(search, queries):
    count, step = 65_536, 40_503
    vectors = np.zeros((count, 30), "f4")
    vectors[np.arange(count) * step % count, 0] = np.arange(count)
    queries = np.eye(1, 30, dtype="f4").repeat(queries, 0)
    assert_exact(search(vectors, queries, 5, "dot"), vectors, queries, "dot")


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("power", [-100, -40, 60, 90])
def test_scale_changes_no_match(search, random, metric, power):
    vectors, queries = (random.normal(size=(n, 24)).astype("f4") for n in (3000, 20))
    scaled = (np.ldexp(each, power) for each in (vectors, queries))
    assert_array_equal(search(*scaled, 5, metric)[1], search(vectors, queries, 5, metric)[1])


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("size", [0, 1e-25])
def test_queries_may_be_far_larger_than_the_bank(search, random, metric, size):
    vectors, queries = size * random.normal(size=(3000, 24)), random.normal(size=(9, 24))
    assert_exact(search(vectors, queries, 4, metric), vectors, queries, metric)


def test_cosine_ignores_each_vectors_length_and_gives_zeros_0(search):
    vectors = np.array([[0, 0], [-1e-40, 0], [3e37, 4e37], [1e-30, 0]], "f4")
    scores, ids = search(vectors, np.array([[1e-20, 0], [0, 0]]), 4, "cosine")
    assert ids.tolist() == [[3, 2, 0, 1], [0, 1, 2, 3]]
    assert_allclose(scores, [[1, 0.6, 0, -1], [0, 0, 0, 0]], rtol=1e-6)


@pytest.mark.parametrize("metric", METRICS)
def test_rows_that_are_not_finite_never_win_and_spoil_nothing(search, random, metric):
    vectors, queries = (random.normal(size=(n, 33)).astype("f4") for n in (4000, 10))
    allowed = random.random(4000) < 0.7
    clean = search(vectors, queries, 6, metric, allowed)
    vectors[~allowed, 5] = random.choice([np.nan, np.inf, -np.inf], (~allowed).sum())
    queries[0, 1], queries[1, 32] = np.nan, np.inf
    scores, ids = search(vectors, queries, 6, metric)
    assert (ids[:2] == -1).all()
    assert_array_equal(ids[2:], clean[1][2:])
    assert_array_equal(scores[2:], clean[0][2:])


@pytest.mark.parametrize("share", [0, 1e-4, 0.3])
@pytest.mark.parametrize("spread", [1e-4, 1])
def test_only_allowed_vectors_are_returned(search, random, share, spread):
    vectors, allowed = clustered(random, spread, 60_000), random.random(60_000) < share
    found = search(vectors, vectors[::9000], 20, allowed=allowed)
    assert_exact(found, vectors, vectors[::9000], "l2", allowed)


@pytest.mark.parametrize("dtype", ["u1", "i1", "i4", "f2", "f8", ml_dtypes.bfloat16])
def test_any_real_type(search, random, dtype):
    vectors, queries = (random.integers(0, 128, (n, 128)).astype(dtype) for n in (2000, 9))
    scores, ids = search(vectors, queries, 7)
    distances = np.square(vectors.astype(int) - queries.astype(int)[:, None]).sum(2)
    assert_array_equal(ids, distances.argsort(1, kind="stable")[:, :7])
    assert_array_equal(scores, np.sort(distances)[:, :7])


def test_a_result_does_not_depend_on_k_the_batch_or_the_threads(search, random):
    vectors = clustered(random, 1e-3, 30_000, 100)
    queries = vectors[::100] + 1e-4
    whole = search(vectors, queries, 100, "cosine")
    hotloop.set_threads(5)
    try:
        for wanted, alone in zip(whole, search(vectors, queries[7], 3, "cosine"), strict=True):
            assert_array_equal(alone, wanted[7, :3])
    finally:
        hotloop.set_threads(0)


def test_more_queries_than_one_group(search, random):
    vectors = random.normal(size=(2100, 8)).astype("f4")
    which = random.integers(2100, size=40_000)
    scores, ids = search(vectors, vectors[which], 2)
    assert_array_equal(ids[:, 0], which)
    assert (scores[:, 0] == 0).all()


def test_queries_keep_their_leading_axes_strides_and_kind(kind, random):
    vectors = random.normal(size=(50, 6)).astype("f4")
    given = kind(vectors)
    index = match.Index(given)
    del given
    scores, ids = index.search(kind(vectors[:12].reshape(3, 4, 6)), 2)
    assert kind.owns(scores)
    assert_array_equal(to_host(ids)[..., 0], np.arange(12).reshape(3, 4))
    assert (len(index), index.width, index.metric) == (50, 6, "l2")
    turned = match.Index(np.asfortranarray(vectors)[::-1])
    assert turned.search(vectors.T.copy().T[::7])[1][:, 0].tolist() == list(range(49, -1, -7))


def test_an_empty_bank_and_no_queries(search):
    scores, ids = search(np.zeros((0, 3)), np.ones((2, 3)), 2, "dot")
    assert (ids.tolist(), scores.tolist()) == ([[-1, -1]] * 2, [[-np.inf, -np.inf]] * 2)
    assert search(np.ones((4, 3)), np.ones((0, 3)), 2)[1].shape == (0, 2)


@pytest.mark.parametrize("metric", METRICS)
def test_a_pickle_gives_the_same_bits(device, random, metric):
    vectors = random.normal(size=(999, 7)) * random.lognormal(0, 3, (999, 1))
    vectors[5, 2] = np.nan
    index = match.Index(to_device(vectors, device), metric=metric)
    queries = to_device(random.normal(size=(20, 7)), device)
    for other in (pickle.loads(pickle.dumps(index)), copy.copy(index), index.to("cpu").to(device)):
        assert other.device == index.device
        for theirs, own in zip(other.search(queries, 9), index.search(queries, 9), strict=True):
            assert_array_equal(to_host(theirs), to_host(own))


def test_a_pickle_of_format_1_opens_without_its_gpu_and_a_later_one_is_refused():
    state = {"format": 1, "vectors": np.eye(3, dtype="f4"), "metric": "dot", "device": "cuda:63"}
    index = match.Index.__new__(match.Index)
    index.__setstate__(state)
    assert index.search([0, 2, 1], 2)[1].tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"has format 2.*upgrade"):
        index.__setstate__(state | {"format": 2})


@pytest.mark.parametrize(
    ("work", "error", "words"),
    [
        (lambda index: index.search(np.ones((2, 4))), ValueError, r"width, 3, got shape \[2, 4\]"),
        (lambda index: index.search(np.ones(3), 257), ValueError, "k must be from 1 to 256"),
        (lambda index: index.search(np.ones(3), 0), ValueError, "k must be from 1 to 256"),
        (lambda index: index.search(np.ones(3), 2.0), TypeError, "k must be an integer"),
        (lambda index: index.search(np.ones(3), allowed=[True]), ValueError, "allowed"),
        (lambda index: index.search(np.ones(3, complex)), TypeError, "queries"),
        (lambda _: match.Index(np.ones(3)), ValueError, r"\[vectors, width\]"),
        (lambda _: match.Index(np.ones((3, 0))), ValueError, "width from 1"),
        (lambda _: match.Index(np.eye(3), metric="mean_dot"), ValueError, "'l2', 'dot', 'cosine'"),
    ],
)
def test_bad_arguments_are_named(work, error, words):
    with pytest.raises(error, match=words):
        work(match.Index(np.eye(3)))


def test_queries_on_another_device_are_refused(gpu):
    with pytest.raises(ValueError, match="queries is on cpu, but the index is on cuda:0"):
        match.Index(to_device(np.eye(3))).search(np.ones(3))


@pytest.mark.torch
def test_a_graph_searches_new_queries_after_the_index_is_dropped(gpu, torch):
    vectors = torch.randn(50_000, 48, device="cuda")
    index, queries, graph = match.Index(vectors), vectors[:9].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _, ids = index.search(queries, 3)
    del index
    match.Index(-vectors)
    queries.copy_(vectors[100:109])
    graph.replay()
    assert ids[:, 0].tolist() == list(range(100, 109))


@pytest.mark.torch
@pytest.mark.parametrize("metric", METRICS)
def test_the_embeddings_of_distilgpt2(search, distilgpt2, metric):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(distilgpt2)
    vectors = model.get_input_embeddings().weight.detach().numpy().copy()
    queries = vectors[np.r_[:50_257:5000, 188:194]]  # The last are near copies, never trained.
    assert_exact(search(vectors, queries, 30, metric), vectors, queries, metric)


@pytest.mark.parametrize("ids", [np.arange(4), [3, 2, 1, 0]])
def test_a_list_of_ids_is_not_taken_for_a_mask(ids):
    with pytest.raises(TypeError, match="allowed must be bool"):
        match.Index(np.eye(4)).search(np.ones(4), allowed=ids)

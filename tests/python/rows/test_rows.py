import itertools

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import hotloop
from hotloop import rows, to_host


def test_gather_returns_the_callers_kind(kind, random):
    table, ids = random.normal(size=(9, 5)).astype("f4"), random.integers(9, size=(3, 4))
    out = rows.gather(kind(table), kind(ids))
    assert kind.owns(out)
    np.testing.assert_array_equal(to_host(out), table[ids], strict=True)


def test_gather_zeroes_or_keeps_padding(kind):
    table, ids, out = kind([[1.0, 2.0]]), kind([-1, 0]), kind(np.full((2, 2), 7.0))
    assert rows.gather(table, ids, out=out, padding="keep") is out
    assert to_host(out).tolist() == [[7, 7], [1, 2]]
    assert to_host(rows.gather(table, ids)).tolist() == [[0, 0], [1, 2]]


FLOATS = ["f2", ml_dtypes.bfloat16, "f4", "f8"]
INTEGERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
COPIED = ["?", "c8", "c16", ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, *FLOATS, *INTEGERS]


def random_bits(random, shape, dtype):
    dtype = np.dtype(dtype)
    top = 2 if dtype.kind == "b" else 256
    return random.integers(top, size=(*shape[:-1], shape[-1] * dtype.itemsize), dtype="u1").view(
        dtype
    )


@pytest.mark.torch
@pytest.mark.parametrize("path", ["vector", "bulk"])
def test_copies_equal_numpys_at_any_stride_and_start(torch, device, random, path):
    def laid_out(dtype, count, dim, unit):
        """A view with gaps, here and on the device, and the bytes that each lies in."""
        size = np.dtype(dtype).itemsize
        start, gap = (int(each) * unit for each in random.integers(3, size=2))
        memory = random_bits(random, (count * (dim + gap) + start + 1,), dtype)
        there = torch.tensor(memory.view("u1"), device=device)
        typed = there.view(getattr(torch, np.dtype(dtype).name))
        here = np.lib.stride_tricks.as_strided(
            memory.view(f"V{size}")[start:], (count, dim), ((dim + gap) * size, size)
        )
        return here, typed.as_strided((count, dim), (dim + gap, 1), start), memory, there

    for _ in range(150):
        dtype = COPIED[random.integers(len(COPIED))]
        unit = int(random.choice([1, 16 // np.dtype(dtype).itemsize]))
        dim, count = (
            unit * int(random.integers(1, random.choice([9, 70, 700]))),
            random.integers(300),
        )
        ids = random.integers(-2, 40, size=count).astype(random.choice(["i4", "i8"]))
        table, dense, named = (
            laid_out(dtype, 40, dim, unit),
            laid_out(dtype, count, dim, unit),
            ids >= 0,
        )
        given = torch.tensor(ids, device=device)
        if random.integers(2):
            rows.gather(table[1], given, out=dense[1], padding="keep", path=path)
            dense[0][named] = table[0][ids[named]]
        else:
            rows.scatter(table[1], given, dense[1], path=path)
            for i in np.flatnonzero(named):
                table[0][ids[i]] = dense[0][i]
        for _, _, memory, there in (table, dense):
            np.testing.assert_array_equal(to_host(there), memory.view("u1"))


@pytest.mark.parametrize("dim", [36, 127])
@pytest.mark.parametrize("types", [FLOATS, INTEGERS], ids=["floats", "integers"])
def test_every_pair_of_types_converts_as_numpy_does(device, random, types, dim):
    ids = random.permutation(60)
    for own, other in itertools.permutations(types, 2):
        values = random_bits(random, (60, dim), own)
        with np.errstate(all="ignore"):
            if own == "f8":  # Most doubles are out of any other type's range.
                values[1:] = random_bits(random, (59, dim), "f4")
            expected = values.astype(other)
            there, given = hotloop.to_device(values, device), hotloop.to_device(ids, device)
            gathered = to_host(rows.gather(there, given, dtype=other))
            table = hotloop.to_device(np.zeros_like(expected), device)
            rows.scatter(table, given, there)
            assert gathered.dtype == other
            exact = "f8" if types is FLOATS else other
            np.testing.assert_array_equal(gathered.astype(exact), expected[ids].astype(exact))
            np.testing.assert_array_equal(to_host(table)[ids].astype(exact), expected.astype(exact))


@pytest.mark.parametrize(("dtype", "step"), [("f2", 2.0**-10), (ml_dtypes.bfloat16, 2.0**-7)])
def test_float64_is_rounded_once(device, dtype, step):
    # Through float32, each of these would land on a tie.
    values = np.array([[1 + step / 2 + 2.0**-40, -1 - 1.5 * step + 2.0**-40, 1 + step / 2]])
    out = rows.gather(
        hotloop.to_device(values, device), hotloop.to_device([0], device), dtype=dtype
    )
    assert to_host(out).astype("f8").tolist() == [[1 + step, -1 - step, 1]]


def test_dtype_is_checked():
    table = np.zeros((2, 2), "f4")
    for options, words in (
        ({"dtype": "int32"}, "out must be float32 or"),
        ({"dtype": "fp16"}, "dtype must be an element type, got 'fp16'"),
        ({"dtype": float, "out": table[:1].copy()}, "dtype is float64, but out is float32"),
    ):
        with pytest.raises(TypeError, match=words):
            rows.gather(table, [0], **options)


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_float8_is_copied_and_has_its_own_nan(device, name):
    table = hotloop.to_device(np.array([[1, 2]], getattr(ml_dtypes, f"float8_{name}")), device)
    assert to_host(rows.gather(table, hotloop.to_device([0], device))).tolist() == [[1, 2]]
    if device == "cuda":
        assert np.isnan(to_host(rows.gather(table, hotloop.to_device([1]))).astype("f4")).all()
        with pytest.raises(IndexError):
            hotloop.synchronize()


def test_neighbour_sums_equal_scipys(kind, random):
    to, origin = (random.random((2, 5000)) ** 3 * 400).astype("i8")
    features, weights = random.normal(size=(400, 7)), random.normal(size=5000)
    graph = scipy.sparse.csr_array((weights, (to, origin)), (400, 400))
    sums = kind(np.zeros((400, 7)))
    rows.scatter_add(sums, kind(to), kind(features), weights=kind(weights), source_ids=kind(origin))
    pooled = rows.bag(
        kind(features), kind(graph.indices), kind(graph.indptr), weights=kind(graph.data)
    )
    for got in (sums, pooled):
        np.testing.assert_allclose(to_host(got), graph @ features, atol=1e-12)


def test_a_long_bag_keeps_its_small_terms(kind):
    ids, offsets = kind(np.zeros(10**6, "i4")), kind([0] * 10**5 + [10**6])
    mean = to_host(rows.bag(kind([[0.1]], "f4"), ids, offsets, mode="mean"))[-1, 0]
    assert mean == pytest.approx(0.1, rel=3e-5)


def test_bag_has_three_modes(kind):
    arguments = kind([[1.0, 8.0], [3.0, 2.0]]), kind([0, -1, 1, -1]), kind([0, 3, 3, 4])
    for mode, first in (("sum", [4, 10]), ("mean", [2, 5]), ("max", [3, 8])):
        out = to_host(rows.bag(*arguments, mode=mode, dtype="float16"))
        np.testing.assert_array_equal(out, np.array([first, [0, 0], [0, 0]], "f2"), strict=True)


@pytest.mark.torch
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("path", ["vector", "bulk"])
def test_a_pinned_table_serves_the_gpu(torch, path):
    values = torch.randn(1000, 72)
    table, ids = values.pin_memory()[3:, 4:68], torch.tensor([996, 0, 5], device="cuda")
    got = rows.gather(table.numpy(), ids, path=path)
    assert torch.equal(got, values.cuda()[3:, 4:68][ids])
    pooled = rows.bag(table, ids, torch.tensor([0, 2], device="cuda"))
    assert torch.equal(pooled[0], got[0] + got[1])
    rows.scatter(table, ids, got * 2, path=path)
    rows.scatter_add(table, ids, got * 2, ordered=False)
    hotloop.synchronize()
    values[3:, 4:68][ids.cpu()] *= 4
    assert torch.equal(table, values[3:, 4:68])
    many = torch.randint(-1, 997, (40_000,), device="cuda")  # Enough to be put in order.
    got, there = rows.gather(table, many, path=path), table.cuda()
    assert torch.equal(got, rows.gather(there, many))
    for each in (table, there):
        rows.scatter(each, many, got.flip(0), path=path)
    assert torch.equal(there.cpu(), table)
    with pytest.raises(ValueError, match="table is on cpu, and not pinned"):
        rows.gather(values, ids)


@pytest.mark.torch
def test_int32_ids_reach_past_two_billion_elements(torch, device):
    # On the CPU, only the pages that are touched take memory.
    table = torch.empty(2**24 + 9, 128, dtype=torch.float16, device=device)
    ids = torch.tensor([2**24 + 8, 8], dtype=torch.int32, device=device)
    source = torch.randn(2, 128, device=device).half()
    rows.scatter(table, ids, source)
    rows.scatter_add(table, ids, source)
    assert torch.equal(torch.stack([table[-1], table[8]]), 2 * source)
    assert torch.equal(rows.gather(table, ids), 2 * source)
    assert torch.equal(rows.bag(table, ids, torch.arange(3, device=device)), 2 * source)


def test_scatter_add_sums_repeats(kind, random):
    table, source = random.normal(size=(5, 3)), random.normal(size=(200, 3))
    ids = random.integers(-1, 5, size=200)
    target = kind(table, "f4")
    rows.scatter_add(target, kind(ids), kind(source, "f4"), alpha=-2)
    np.add.at(table, ids[ids >= 0], -2 * source[ids >= 0])
    np.testing.assert_allclose(to_host(target), table, atol=1e-5)


def test_an_id_past_the_table_is_raised_once(kind):
    table, out = kind(np.ones((4, 2), "f4")), kind(np.zeros((3, 2), "f4"))

    def gather_and_wait():
        rows.gather(table, kind([0, 4, 1]), out=out)
        hotloop.synchronize()

    with pytest.raises(IndexError, match=r"rows.gather: ids\[1\] is 4, out of range for 4 rows"):
        gather_and_wait()
    hotloop.synchronize()
    expected = [[1, 1], [np.nan, np.nan], [1, 1]] if kind.on_gpu else np.zeros((3, 2))
    np.testing.assert_array_equal(to_host(out), expected)


@pytest.mark.usefixtures("gpu")
def test_a_later_call_only_warns():
    table = hotloop.to_device(np.ones((4, 2), "f4"))
    to_host(rows.gather(table, hotloop.to_device([9])))
    with pytest.warns(RuntimeWarning, match="an earlier rows.gather") as caught:
        out = rows.gather(table, hotloop.to_device([1]))
    assert caught[0].filename == __file__
    assert to_host(out).tolist() == [[1, 1]]
    with pytest.raises(IndexError):
        hotloop.synchronize()


def test_very_many_short_bags_in_narrow_tables_of_unlike_widths(kind, random):
    samples = 11_003
    tables = [random.integers(-9, 9, (40, dim)).astype("f4") for dim in (1, 3, 2)]
    sizes = random.integers(4, size=3 * samples)
    sizes[samples] = 500
    offsets = np.r_[0, sizes.cumsum()]
    ids, weights = random.integers(40, size=offsets[-1]), random.integers(5, size=offsets[-1])
    counts = scipy.sparse.csr_array((weights, ids, offsets), (3 * samples, 40)).toarray()
    expected = np.hstack(
        [each @ table for each, table in zip(np.split(counts, 3), tables, strict=True)]
    )
    got = rows.bag_tables(
        [kind(table) for table in tables], kind(ids), kind(offsets), weights=kind(weights, "f4")
    )
    np.testing.assert_array_equal(to_host(got), expected)

"""One solve of a band or a triangle, which needs no analysis."""

import numpy as np
import pytest
import scipy.sparse

from hotloop import sparse, to_device, to_host


def band_of(random, n, below, above, dtype=float):
    offsets = range(-below, above + 1)
    diagonals = [random.normal(size=(n - abs(k), 2)) @ [1, 1j] for k in offsets]
    matrix = scipy.sparse.diags_array(diagonals, offsets=offsets, shape=(n, n))
    matrix += 3 * len(offsets) * scipy.sparse.eye_array(n)
    return (matrix if np.dtype(dtype).kind == "c" else matrix.real).astype(dtype).tocsr()


@pytest.fixture
def no_plans(monkeypatch):
    monkeypatch.setattr("hotloop.sparse._matrices.core_plan", None)


@pytest.mark.usefixtures("no_plans")
@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128", "complex64"])
@pytest.mark.parametrize(
    ("below", "above"), [(0, 0), (1, 1), (0, 3), (2, 0), (5, 17), (48, 48), (100, 0), (0, 100)]
)
def test_a_band_or_a_triangle_is_solved_once_with_no_plan(random, device, dtype, below, above):
    if device == "cuda" and below == above == 48:
        below = above = 32
    matrix = band_of(random, 101, below, above, dtype)
    b = random.normal(size=(101, 3)).astype(dtype)
    result = sparse.solve(matrix, to_device(b.T[None], device))
    x, dense = to_host(result.x)[0].T, matrix.toarray().astype(complex)
    epsilon = np.finfo(dtype).eps
    np.testing.assert_allclose(x, np.linalg.solve(dense, b), atol=20 * epsilon)
    assert to_host(result.ok).all()
    assert 0 < to_host(result.backward_error)[0] < 10 * epsilon


@pytest.mark.usefixtures("no_plans")
@pytest.mark.parametrize("offsets", [[-1, 0, 1], [-5000, -40, -1, 0], [0, 1, 40, 5000]])
@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_a_long_chain_is_solved_with_no_plan(random, kind, offsets, index):
    n = 300_001
    values = [len(offsets) - 0.99 if offset == 0 else -1.0 for offset in offsets]
    matrix = scipy.sparse.diags_array(values, offsets=offsets, shape=(n, n), format="csr")
    matrix.indptr, matrix.indices = matrix.indptr.astype(index), matrix.indices.astype(index)
    x = random.normal(size=n)
    np.testing.assert_allclose(to_host(sparse.solve(matrix, kind(matrix @ x)).x), x, atol=1e-11)


def test_a_band_that_needs_more_gets_a_plan(random, device):
    def solve(matrix, b, **options):
        result = sparse.solve(matrix, to_device(b, device), **options)
        return to_host(result.x), to_host(result.status)

    matrix, b = band_of(random, 50, 1, 1), random.normal(size=50)
    np.testing.assert_allclose(matrix.T @ solve(matrix, b, transpose=True)[0], b)
    for pivot in (0, 1e-14):
        matrix[0, 0] = pivot
        np.testing.assert_allclose(matrix @ solve(matrix, b)[0], b)
    assert solve(matrix, np.where(np.arange(50) == 9, np.nan, b))[1] == sparse.Status.not_finite
    neumann = scipy.sparse.csr_array([[0.1, -0.1, 0], [-0.1, 0.3, -0.2], [0, -0.2, 0.2]])
    assert solve(neumann, np.ones(3))[1] != sparse.Status.solved
    matrix = band_of(random, 50, 2, 2)
    for column in (7, 10, 30):  # Row 9's are then repeated, or unsorted, or outside the band.
        matrix.indices[matrix.indptr[9] + 1] = column
        np.testing.assert_allclose(matrix @ solve(matrix, b)[0], b)
    matrix.indices[-1] = 50
    with pytest.raises(ValueError, match="row 49 has column 50"):
        solve(matrix, b)


@pytest.mark.parametrize(
    "rows", [[[1, 0, 0], [1, 0, 0], [0, 1, 1]], [[1, 0, 1], [1, 0, 1], [1, 0, 1]]]
)
def test_a_refused_pattern_leaves_out_as_it_was(kind, rows):
    out = kind(np.full((1, 3), 7.0))
    with pytest.raises(ValueError, match="structurally singular"):
        sparse.solve(scipy.sparse.csr_array(np.array(rows, float)), kind(np.ones((1, 3))), out=out)
    assert (to_host(out) == 7).all()


@pytest.mark.usefixtures("no_plans")
def test_a_band_may_have_empty_diagonals(random, device):
    matrix = scipy.sparse.diags_array([1.0, 1, 9, 2], offsets=[-3, -2, 0, 2], shape=(90, 90))
    b = random.normal(size=90)
    np.testing.assert_allclose(matrix @ to_host(sparse.spsolve(matrix, to_device(b, device))), b)

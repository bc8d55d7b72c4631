import numpy as np
import pytest
import scipy.sparse

from hotloop import sparse, to_host


@pytest.fixture
def matrix(random):
    """Its large entries are on the anti-diagonal."""
    noise = scipy.sparse.random_array((30, 30), density=0.1, rng=random)
    return scipy.sparse.csr_array(noise + 6 * np.eye(30)[::-1])


def dense(matrix, values):
    return np.stack(
        [scipy.sparse.csr_array((v, matrix.indices, matrix.indptr)).toarray() for v in values]
    )


def test_a_batch_with_one_singular_system(kind, matrix, random):
    plan = sparse.analyze(kind(matrix.indptr), kind(matrix.indices), kind(matrix.data))
    values = matrix.data * random.uniform(0.9, 1.1, (6, matrix.nnz))
    rhs = random.normal(size=(6, 2, 30))
    expected = np.linalg.solve(dense(matrix, values), rhs.mT).mT
    values[3], expected[3] = 0, np.nan

    result = plan.solve(kind(values), kind(rhs))
    assert all(map(kind.owns, (result.x, result.status, result.ok, result.backward_error)))
    np.testing.assert_allclose(to_host(result.x), expected, atol=1e-13)
    assert to_host(result.ok).tolist() == [True, True, True, False, True, True]
    assert to_host(result.status)[3] == sparse.Status.singular
    assert np.nanmax(to_host(result.backward_error)) <= 1e-12


def test_the_founding_case(kind):
    matrix = scipy.sparse.diags_array([1.0, 5.0, 1.0], offsets=[-1, 0, 1], shape=(100, 100)).tocsr()
    x = np.linspace(1, 2, 100)
    plan = sparse.analyze(matrix.indptr, matrix.indices, matrix.data)
    result = plan.solve(kind(np.tile(matrix.data, (512, 1))), kind(np.tile(matrix @ x, (512, 1))))
    assert abs(to_host(result.x) - x).max() <= 1e-14
    assert (plan.stats.n, plan.stats.nnz, plan.stats.fill) == (100, 298, 298)


def test_broadcasting_transposed_input_and_out(matrix, random):
    plan = sparse.analyze(matrix.indptr, matrix.indices, matrix.data)
    x, out = random.normal(size=(30, 4)), np.empty((4, 30))
    assert plan.to("cpu").solve(matrix.data[None], (matrix @ x).T, out=out).x is out
    np.testing.assert_allclose(out, x.T, atol=1e-13)


def test_every_status_has_its_name():
    plan = sparse.analyze([0, 2, 4], [0, 1, 0, 1], [1.0, 1.0, 1.0, 2.0])
    values = [[1, 1, 1, 2], [1e-16, 1, 1, 2], [1, 1, 1, 1], [np.nan, 1, 1, 2]]
    status = plan.solve(values, [[1.0, 3.0]], max_refinements=0).status
    assert [sparse.Status(s).name for s in status] == [
        "solved",
        "inaccurate",
        "singular",
        "not_finite",
    ]


def test_pivots_suit_all_the_samples():
    # The diagonal is the larger in the first sample, and zero in the second.
    samples = [[9.0, 1.0, 1.0, 9.0], [0.0, 1.0, 1.0, 0.0], [np.nan] * 4]
    plan = sparse.analyze([0, 2, 4], [0, 1, 0, 1], samples)
    assert plan.solve(samples[:2], [[1.0, 2.0]]).ok.all()

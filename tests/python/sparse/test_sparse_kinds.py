"""Kinds of matrix, what kept factors tell of them, spsolve, and stored plans."""

import copy
import functools
import importlib.metadata
import pickle

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

from hotloop import sparse, to_device, to_host

KINDS = ["general", "definite", "symmetric", "hermitian"]


def laplacian(side, dimensions):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.csr_array(functools.reduce(scipy.sparse.kronsum, [line] * dimensions))


def of_kind(symmetry, side, random):
    """Complex. Unless it is definite, it is a mesh under constraints, with a block of zeros."""
    matrix = laplacian(side, 3)
    if symmetry != "definite":
        n = matrix.shape[0]
        constraints = scipy.sparse.eye_array(n // 4, n) + scipy.sparse.eye_array(
            n // 4, n, k=n // 2
        )
        matrix = scipy.sparse.block_array([[None, constraints], [constraints.T, matrix]])
    left, other = (np.exp(0.3 * random.normal(size=(matrix.shape[0], 2)) @ [1, 9j]) for _ in "lr")
    right = {"general": other, "symmetric": left}.get(symmetry, left.conj())
    return scipy.sparse.csr_array(matrix * left[:, None] * right)


def analyze(matrix, **options):
    return sparse.analyze(matrix.indptr, matrix.indices, matrix.data, **options)


@pytest.mark.parametrize("side", [3, 9])
@pytest.mark.parametrize("symmetry", KINDS)
def test_factors_agree_with_numpy(device, call, random, symmetry, side):
    matrix = of_kind(symmetry, side, random)
    dense, rhs = matrix.toarray(), random.normal(size=(1, 5, matrix.shape[0])) + 0j
    plan = analyze(matrix, kind=symmetry)
    heavy = side == 9 or symmetry in ("symmetric", "hermitian")
    assert plan.stats_on(device).engine == ("frontal" if heavy else "lockstep")

    def ask(question):
        return call(lambda values, rhs: question(plan.factor(values), rhs), matrix.data[None], rhs)[
            0
        ]

    x = ask(lambda factors, rhs: factors.solve(rhs).x)
    np.testing.assert_allclose(x, np.linalg.solve(dense, rhs[0].T).T, atol=1e-9)
    sign, log_abs = np.linalg.slogdet(dense)
    assert ask(lambda factors, _: factors.slogdet()[0]) == pytest.approx(sign, abs=1e-9)
    assert ask(lambda factors, _: factors.slogdet()[1]) == pytest.approx(log_abs, abs=1e-9)
    assert 1 / 3 < ask(lambda factors, _: factors.condition()) / np.linalg.cond(dense, 1) < 1 + 1e-9
    if symmetry in ("definite", "hermitian"):
        eigenvalues = np.linalg.eigvalsh(dense)
        counts = [(eigenvalues > 0).sum(), (eigenvalues < 0).sum(), 0]
        assert ask(lambda factors, _: factors.inertia()).tolist() == counts


def test_answers_come_in_the_framework_of_the_values(kind):
    plan = sparse.analyze([0, 1, 3], [0, 0, 1], [2.0, 1.0, 2.0], kind="definite", triangle="lower")
    factors = plan.factor(kind([[2, 1, 2], [1, 2, 1]], "f4"))
    answers = *factors.slogdet(), factors.inertia(), factors.condition()
    assert all(map(kind.owns, answers))
    expected = [1, np.nan], [np.log(3), np.nan], [[2, 0, 0], [-1, -1, -1]], [3, np.nan]
    for answer, values in zip(answers, expected, strict=True):
        np.testing.assert_allclose(to_host(answer), values, rtol=1e-6)
    status = factors.solve(kind([[3, 3]], "f4")).status
    assert to_host(status).tolist() == [sparse.Status.solved, sparse.Status.not_definite]


@pytest.mark.parametrize("batch", [1, 2, 40])
def test_no_right_hand_side_has_one_status_at_any_batch(device, batch):
    plan = sparse.analyze([0, 1], [0], [1.0], kind="definite")
    values, rhs = (to_device(x, device) for x in (-np.ones((batch, 1)), np.ones((batch, 0, 1))))
    assert to_host(plan.solve(values, rhs).ok).all()


def test_an_inertia_is_true_or_withheld(call, random):
    """The plan has seen none of these, and some are within rounding of singular."""
    noise = random.normal(size=(400, 6, 6)) * 10.0 ** random.integers(-9, 1, (400, 6, 6))
    signs = random.choice([-1, 1], (400, 6))
    signs[:100, 0] = 0
    dense = noise.mT @ (signs[:, :, None] * noise)
    dense = dense + dense.mT
    plan = analyze(scipy.sparse.csr_array(np.eye(6) + 0.1), kind="symmetric")
    counts = call(lambda values: plan.factor(values).inertia(), dense.reshape(400, 36))

    eigenvalues = np.linalg.eigvalsh(dense)
    clear = abs(eigenvalues).min(1) > 1e-14 * abs(eigenvalues).max(1)
    given = counts[:, 0] >= 0
    assert (given & clear).sum() > 100
    assert (counts[~given] == -1).all()
    np.testing.assert_array_equal(counts[given & clear, 1], (eigenvalues < 0).sum(1)[given & clear])


def test_a_determinant_is_accurate_or_withheld(call, random):
    """The plan's pivots are tiny in these, so that single precision loses most of its digits."""
    dense = random.normal(size=(20_000, 3, 3)).astype("f4")
    dense[:, range(3), range(3)] *= 10.0 ** random.integers(-5, 1, (20_000, 3))
    dense = dense[np.linalg.cond(dense) < 100]
    plan = analyze(scipy.sparse.csr_array(3 * np.eye(3) + 1))
    found = call(lambda values: plan.factor(values).slogdet()[1], dense.reshape(-1, 9))

    given = ~np.isnan(found)
    assert 0.5 < given.mean() < 1
    expected = np.linalg.slogdet(dense[given].astype(float))[1]
    np.testing.assert_allclose(found[given], expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize("triangle", ["lower", "upper"])
@pytest.mark.parametrize("symmetry", KINDS[1:])
def test_one_triangle_stands_for_the_matrix(call, random, symmetry, triangle):
    matrix = of_kind(symmetry, 4, random)
    half = (scipy.sparse.tril if triangle == "lower" else scipy.sparse.triu)(matrix)
    x = random.normal(size=matrix.shape[0])
    found = call(sparse.spsolve, half, matrix @ x, kind=symmetry, triangle=triangle)
    np.testing.assert_allclose(found, x, atol=1e-10)


@pytest.mark.parametrize("shape", [(9,), (9, 1), (9, 9), (9, 4), (9, 0)])
def test_spsolve_has_scipys_conventions(random, shape):
    matrix = scipy.sparse.csc_array(laplacian(3, 2) + scipy.sparse.eye_array(9, k=2))
    b = random.integers(9, size=shape)
    expected = scipy.sparse.linalg.spsolve(matrix, b)
    np.testing.assert_allclose(sparse.spsolve(matrix, b), expected, atol=1e-13, strict=True)


@pytest.mark.parametrize("shape", ["band", "chain", "ring", "layers", "constraints"])
def test_one_solve_needs_no_second_analysis(call, random, monkeypatch, shape):
    """These are too tall for a GPU as they are, or have blocks, or pairs of pivots."""
    n, diagonals = 3000, scipy.sparse.diags_array
    if shape == "constraints":
        chain, links = (
            laplacian(n, 1) + diagonals(np.ones(n)),
            scipy.sparse.eye_array(n).tocsr()[::2],
        )
        matrix = scipy.sparse.block_array([[chain, links.T], [links, None]])
    elif shape == "layers":
        feeds = scipy.sparse.random_array((n, n), density=0.01, rng=random)
        matrix = scipy.sparse.block_array([[diagonals(np.ones(n)), None], [feeds, laplacian(n, 1)]])
        matrix = matrix + scipy.sparse.eye_array(2 * n)
    else:
        offsets = {"band": range(-9, 10), "chain": [-7, -1, 0], "ring": [-7, -1, 0, n - 1]}[shape]
        matrix = diagonals([1.0 + 30 * (k == 0) for k in offsets], offsets=offsets, shape=(n, n))
    analyses, core_plan = [], sparse._matrices.core_plan
    monkeypatch.setattr(
        sparse._matrices, "core_plan", lambda *given: analyses.append(1) or core_plan(*given)
    )
    x = random.normal(size=matrix.shape[0])
    kind = "symmetric" if shape == "constraints" else "general"
    np.testing.assert_allclose(call(sparse.spsolve, matrix, matrix @ x, kind=kind), x, atol=1e-9)
    assert len(analyses) <= 1


def test_one_solve_finds_other_pivots_where_the_first_cancel(call):
    matrix = scipy.sparse.csr_array([[1.0, 1, 0], [1, 1, 1], [0, 1, 1]])
    x = call(lambda b: sparse.solve(matrix, b, recover=False).x, np.array([3.0, 6, 5]))
    np.testing.assert_allclose(x, [1, 2, 3])


def test_one_solve_refuses_a_recover_that_it_would_not_need():
    with pytest.raises(TypeError, match="recover must be True or False"):
        sparse.solve(laplacian(2, 1), np.ones(2), recover="yes")


def test_spsolve_gives_a_sparse_x_for_a_sparse_b():
    x = sparse.spsolve(laplacian(2, 1), scipy.sparse.eye_array(2, format="csc"))
    assert isinstance(x, scipy.sparse.csc_array)
    np.testing.assert_allclose(x.toarray() * 3, [[2, 1], [1, 2]])


@pytest.mark.parametrize(
    ("rows", "symmetry", "words"),
    [
        ([[1, 2], [2, 4]], "general", "singular"),
        ([[1, 2], [0, 0]], "general", "structurally singular"),
        ([[1, 2], [2, np.inf]], "general", "NaN or infinity"),
        ([[1, 2], [2, 1]], "definite", "not positive definite"),
        ([[0, 2], [2, 1]], "definite", "cannot be definite"),
        ([[4, 2], [0, 4]], "symmetric", "not symmetric"),
    ],
)
def test_spsolve_raises_unless_it_solves(call, rows, symmetry, words):
    with pytest.raises(np.linalg.LinAlgError, match=words):
        call(sparse.spsolve, scipy.sparse.csr_array(rows), np.ones(2), kind=symmetry)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda plan: pickle.loads(pickle.dumps(plan))]
)
def test_a_stored_plan_gives_the_same_bits(random, duplicate):
    half = scipy.sparse.tril(of_kind("hermitian", 4, random), format="csr")
    values, rhs = half.data[None].copy(), random.normal(size=(1, half.shape[0])) + 0j
    plan = analyze(half, kind="hermitian", triangle="lower")
    half.indices[:], half.data[:] = 0, 0  # The plan has its own.
    other = duplicate(plan)
    assert other.stats == plan.stats
    assert other.solve(values, rhs).ok.all()
    np.testing.assert_array_equal(other.solve(values, rhs).x, plan.solve(values, rhs).x)


def test_format_1_of_a_plan_loads_and_a_later_one_is_refused():
    arrays = {"indptr": [0, 1], "indices": [0], "values": [2.0]}
    given = {name: np.array(values) for name, values in arrays.items()}
    given |= {"kind": "definite", "triangle": None, "permutation": None}
    plan = sparse.Plan.__new__(sparse.Plan)
    plan.__setstate__({"format": 1, "given": given})
    assert plan.solve([[4.0]], [[2.0]]).x.tolist() == [[0.5]]
    assert b"hotloop.sparse\nPlan" in pickle.dumps(plan, protocol=0)
    with pytest.raises(ValueError, match="format 2"):
        plan.__setstate__({"format": 2})


def test_factors_that_cannot_fit_are_refused_with_their_size():
    matrix = laplacian(16, 3)
    values = np.broadcast_to(matrix.data, (10**8, matrix.nnz))
    with pytest.raises(MemoryError, match=r"\d{15} bytes"):
        analyze(matrix).factor(values)


def test_a_triangular_matrix_has_no_fill(random):
    lower = scipy.sparse.tril(scipy.sparse.random_array((300, 300), density=0.05, rng=random))
    shuffled = (lower + scipy.sparse.eye_array(300)).tocsr()[random.permutation(300)]
    assert analyze(shuffled).stats.fill == shuffled.nnz


def test_a_solid_is_dissected():
    if not any(importlib.metadata.distributions(name="cmeel-metis")):
        pytest.skip("METIS is not installed")
    # Minimum degree takes 300 million.
    assert analyze(laplacian(20, 3)).stats.operations < 220e6


@pytest.mark.parametrize("option", ["kind", "triangle"])
def test_an_unknown_choice_is_refused_by_name(option):
    with pytest.raises(ValueError, match=f"{option} must be .*, got 'spd'"):
        analyze(laplacian(2, 1), **{option: "spd"})


def test_a_batch_whose_factors_pass_the_workspace_takes_turns(device, call):
    if device == "cpu":
        pytest.skip("the CPU holds factors only for the systems that its threads are at")
    matrix, systems = laplacian(16, 3), 1000
    plan = analyze(matrix)
    assert plan.stats_on(device).bytes_per_system * systems > 4 << 30
    scales, active = np.arange(1.0, systems + 1)[:, None], np.arange(systems) % 7 > 0

    def solve(values, rhs, active):
        return plan.solve(values, rhs, active=active).x

    x = call(solve, matrix.data * scales, matrix.sum(axis=1)[None], active)
    np.testing.assert_allclose(x, np.broadcast_to(active[:, None] / scales, x.shape), rtol=1e-10)


def test_a_gpu_refuses_one_system_that_cannot_fit(device):
    if device == "cpu":
        pytest.skip("the host's memory may be overcommitted")
    n = 400_000
    hub = scipy.sparse.coo_array((np.ones(n), (np.zeros(n, int), np.arange(n))), shape=(n, n))
    matrix = scipy.sparse.csr_array(hub + hub.T + n * scipy.sparse.eye_array(n))
    # With the hub first, the factors are dense.
    with pytest.raises(MemoryError, match=r"need \d{13} bytes"):
        analyze(matrix, permutation=np.arange(n)).to(device)

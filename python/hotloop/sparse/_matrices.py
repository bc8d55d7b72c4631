"""One call from a SciPy matrix to an answer."""

from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from hotloop import _core
from hotloop._arrays import NUMPY, Array, Call, to_host, upload
from hotloop.sparse._plan import Given, Kind, Triangle, core_plan
from hotloop.sparse._results import Result, SolveOptions, Status, run_solve

_SAMPLES = 4
_RETRIED = frozenset((Status.inaccurate, Status.singular))

_FAILURES = {
    Status.inaccurate: "the matrix is singular, or too nearly so for an accurate answer",
    Status.singular: "the matrix is singular",
    Status.not_finite: "the matrix or b holds NaN or infinity",
    Status.not_definite: "the matrix is not positive definite",
    Status.not_symmetric: "the matrix is not symmetric, or not Hermitian, as its kind says",
}


def spsolve(matrix: Any, b: Array, *, kind: Kind = "general", triangle: Triangle = None) -> Array:
    """The x for which `matrix @ x` is `b`, as from SciPy's function of this name.

    `b` is [n], or [n, k] with a right-hand side in each column. As in SciPy, [n, 1] gives x [n],
    and any other sparse `b` a sparse x. Unless every column is solved, this raises LinAlgError.
    """
    _require_square("sparse.spsolve", matrix)
    if hasattr(b, "toarray"):
        x = spsolve(matrix, b.toarray(), kind=kind, triangle=triangle)
        return x if x.ndim == 1 else type(b)(x).tocsc()
    b = np.asarray(b) if isinstance(b, list | tuple | np.matrix) else b
    shape, n = Call("sparse.spsolve", "b", b).first.shape, matrix.shape[0]
    if len(shape) not in (1, 2) or shape[0] != n:
        raise ValueError(f"sparse.spsolve: b must have shape [{n}] or [{n}, k], got {list(shape)}")
    is_vector = shape[1:] in ((), (1,))
    sides = b if len(shape) == 1 else b[:, 0] if is_vector else b.T
    try:
        result = solve(matrix, sides, kind=kind, triangle=triangle)
    except ValueError as error:
        # Analysis refuses the patterns that no values could make solvable.
        if any(words in str(error) for words in ("structurally singular", "cannot be definite")):
            raise np.linalg.LinAlgError(f"sparse.spsolve: {str(error).split(': ', 1)[1]}") from None
        raise
    if worst := Status(to_host(result.status).max(initial=0)):
        raise np.linalg.LinAlgError(f"sparse.spsolve: {_FAILURES[worst]}")
    return result.x if is_vector else result.x.T


def solve(
    matrix: Any,
    rhs: Array,
    *,
    values: Array | None = None,
    kind: Kind = "general",
    triangle: Triangle = None,
    **options: Unpack[SolveOptions],
) -> Result:
    """Analyses a SciPy sparse matrix and solves with it, on the device of `rhs`, with `recover` on.

    `rhs` may also be one vector, [n] or [n, 1]; without `values`, x then has that shape, and the
    result no batch axis. `values` [B, nnz] replaces `matrix.data`, in its order, so the matrix must
    then be CSR. Without it, the matrix is converted to the type of `rhs`, or with NumPy both are
    promoted to their common type. `kind` and `triangle` are as for `analyze`.
    """
    _require_square("sparse.solve", matrix)
    if values is not None and matrix.format != "csr":
        raise ValueError(
            "sparse.solve: values follow the order of a CSR matrix's data, got a "
            f"{matrix.format.upper()} matrix; convert it with tocsr() first"
        )
    # Integers become floats before repeats are summed, so that the sums cannot wrap.
    if values is None and matrix.dtype.kind in "biu":
        matrix = matrix.tocoo(copy=True)
        matrix.data = matrix.data.astype(float)
    matrix = matrix.tocsr()
    call, n = Call("sparse.solve", "rhs", rhs), matrix.shape[0]
    shape = call.first.shape
    # Taking these as columns would change their meaning, unnoticed, once there were n of them.
    if len(shape) == 2 and shape[0] == n and shape[1] not in (1, n):
        raise ValueError(
            f"sparse.solve: rhs must have shape [k, {n}], with a right-hand side in each row, got "
            f"{list(shape)}; pass rhs.T, and transpose x"
        )
    if values is None and call.framework is NUMPY:
        dtype = np.result_type(matrix.dtype, call.first.dtype)
        call = Call("sparse.solve", "rhs", np.asarray(rhs, dtype if dtype.kind in "fc" else float))

    if values is None:
        dtype = np.dtype(call.first.dtype)
        if not np.can_cast(matrix.dtype, dtype, "same_kind") or dtype.kind not in "fc":
            raise TypeError(
                f"sparse.solve: rhs is {dtype}, which a {matrix.dtype} matrix cannot take"
            )
        samples = matrix.data.astype(dtype, copy=False)[None]
        batch = upload(call, samples) if call.gpu >= 0 else NUMPY.read(samples)
    else:
        batch = call.read("values", values)
        if len(batch.shape) != 2 or batch.shape[1] != matrix.nnz:
            raise ValueError(
                f"sparse.solve: values must have shape [batch, {matrix.nnz}], "
                f"got {list(batch.shape)}"
            )
        samples = typical_samples(values if hasattr(values, "__getitem__") else to_host(values))

    given: Given = {
        "indptr": matrix.indptr,
        "indices": matrix.indices[: matrix.nnz],
        "values": samples,
        "kind": kind,
        "triangle": triangle,
        "permutation": None,
    }
    column = shape == (n, 1) and n != 1
    vector = column or len(shape) == 1
    sides = call.first.leading(1).batched() if vector else call.first
    alone = vector and values is None
    needed_a_plan = False

    def attempt(once_on: int | None, chosen: SolveOptions) -> Result:
        def work(*arguments: Any) -> None:
            nonlocal needed_a_plan
            is_plain = once_on is not None and kind == "general" and triangle is None
            pattern = NUMPY.read(given["indptr"]), NUMPY.read(given["indices"])
            if not (is_plain and _core.solve_without_plan(*pattern, batch, *arguments)):
                needed_a_plan = True
                core_plan(given, once_on).solve(batch, *arguments)

        return run_solve(call, work, batch.shape[:1], sides, chosen, alone=alone, column=column)

    # Trying the pivots on a single matrix would take as long as solving with them. A `recover` that
    # is not a bool is left for the full attempt to judge.
    if isinstance(options.setdefault("recover", True), bool) and values is None:
        result = attempt(call.gpu, options | {"recover": False})
        if not needed_a_plan or _RETRIED.isdisjoint(to_host(result.status).ravel().tolist()):
            return result
    return attempt(None, options)


def typical_samples(values: Array) -> NDArray[Any]:
    """A few systems from across a batch, leaving out any that are all zero or not finite."""
    spread = to_host(values[:: max(len(values) // _SAMPLES, 1)])
    usable = spread[np.isfinite(spread).all(axis=1) & spread.any(axis=1)]
    return usable if len(usable) else np.ones((1, spread.shape[1]), spread.dtype)


def _require_square(operation: str, matrix: Any) -> None:
    if not hasattr(matrix, "tocsr"):
        raise TypeError(f"{operation}: matrix must be SciPy sparse, got {type(matrix).__name__}")
    if len(matrix.shape) != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{operation}: matrix must be square, got shape {list(matrix.shape)}")

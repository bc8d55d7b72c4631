"""A recommender's embedding step: bags in many tables, and the update of the rows that they named.

There are F features and B samples. `offsets` has F * B + 1 entries: feature 0's bags, then feature
1's, and so on. `features[f]` is the table in which feature f's ids are looked up, and by default
each has its own. The output is [B, sum of the features' widths].
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from hotloop import _core
from hotloop._arrays import Array, Call, Described, Output, Shape, real_of
from hotloop.rows._table import read_weights

Mode: TypeAlias = Literal["sum", "mean"]
Optimizer: TypeAlias = Literal["sgd", "adagrad", "rowwise_adagrad", "adam"]


def state_shape(optimizer: str, rows: int, dim: int) -> Shape:
    return {"adagrad": (rows, dim), "adam": (rows, 2 * dim)}.get(optimizer, (rows,))


def checked_features(call: Call, features: Sequence[int] | None, tables: int) -> list[int]:
    if tables == 0:
        raise ValueError(f"{call.operation}: there must be at least one table")
    if features is None:
        return list(range(tables))
    listed = [call.integer("each of the features", each, 64) for each in features]
    if not listed or min(listed) < 0 or max(listed) >= tables:
        raise ValueError(
            f"{call.operation}: features must name one or more of the {tables} tables, got {listed}"
        )
    return listed


def tables_output(tables: Sequence[Described], features: list[int], offsets: Described) -> Output:
    samples = max(sum(offsets.shape[:1]) - 1, 0) // len(features)
    return (samples, sum(sum(tables[each].shape[1:2]) for each in features)), tables[0].dtype


def _require_list(operation: str, name: str, arrays: object) -> None:
    if not isinstance(arrays, Sequence):
        raise TypeError(f"{operation}: {name} must be a list, got {type(arrays).__name__}")


def _read_all(call: Call, name: str, arrays: Sequence[Array], written: bool) -> list[_core.Array]:
    _require_list(call.operation, name, arrays)
    return [call.read(f"{name}[{i}]", each, written) for i, each in enumerate(arrays)]


def _begin(
    operation: str,
    tables: Sequence[Array],
    features: Sequence[int] | None,
    ids: Array,
    offsets: Array,
    written: bool = False,
) -> tuple[Call, list[_core.Array], list[int], tuple[_core.Array, _core.Array]]:
    """The first table decides where the call runs, unless it is on the host and the ids are not."""
    _require_list(operation, "tables", tables)
    listed = checked_features(Call(operation), features, len(tables))
    call = Call(operation, "tables[0]", tables[0])
    if call.gpu < 0 <= call.read_as("ids", ids, "index").gpu:
        call = Call(operation, "ids", ids)
    views = _read_all(call, "tables", tables, written)
    bags = call.read_as("ids", ids, "index"), call.read_as("offsets", offsets, "index")
    return call, views, listed, bags


def bag_tables(
    tables: Sequence[Array],
    ids: Array,
    offsets: Array,
    *,
    features: Sequence[int] | None = None,
    mode: Mode = "sum",
    weights: Array | None = None,
    out: Array | None = None,
    dtype: object = None,
) -> Array:
    """`bag` for every feature at once. The tables have one type, and may differ in width."""
    call, views, listed, bags = _begin("rows.bag_tables", tables, features, ids, offsets)
    result, view = call.typed_output(out, tables_output(views, listed, bags[1]), dtype)
    options = {"mode": mode, "weights": read_weights(call, weights, views[0])}
    _core.bag_tables(views, listed, *bags, view, options, call)
    call.changed(out)
    return result


def weights_gradient(
    tables: Sequence[Array],
    ids: Array,
    offsets: Array,
    upstream: Array,
    *,
    features: Sequence[int] | None = None,
) -> Array:
    """The gradient for each id's weight, given `upstream`, that for the output of `bag_tables`.

    It is float32, or float64 for such tables. Take it before they are updated.
    """
    call, views, listed, bags = _begin("rows.weights_gradient", tables, features, ids, offsets)
    result, view = call.empty(bags[0].shape, real_of(views[0].dtype))
    _core.weights_gradient(views, listed, *bags, call.read("upstream", upstream), view, {}, call)
    return result


def update_tables(
    tables: Sequence[Array],
    states: Sequence[Array],
    step: Array,
    ids: Array,
    offsets: Array,
    upstream: Array,
    *,
    features: Sequence[int] | None = None,
    mode: Mode = "sum",
    weights: Array | None = None,
    optimizer: Optimizer = "rowwise_adagrad",
    lr: float | Array = 0.01,
    eps: float = 1e-8,
    betas: tuple[float, float] = (0.9, 0.999),
    grad_scale: float | Array = 1.0,
    seed: int = 0,
) -> None:
    """Updates each row that was named, once, given `upstream`, the gradient for `bag_tables`.

    `step` is an int64 scalar array that counts the calls. `states` has an array for each table, or
    none for "sgd". Both start as zeros. A state is float32, or float64 for such a table, and is
    [rows] for "rowwise_adagrad", [rows, dim] for "adagrad" and [rows, 2 * dim] for "adam".

    `grad_scale` divides the gradients first, and a row whose gradient is not finite is left alone.
    16-bit tables round stochastically, from `seed` and the step.
    """
    call, views, listed, bags = _begin("rows.update_tables", tables, features, ids, offsets, True)
    options = {
        "mode": mode,
        "weights": read_weights(call, weights, views[0]),
        "optimizer": optimizer,
        "lr": lr,
        "eps": eps,
        **named_betas(call, betas),
        "grad_scale": grad_scale,
        "seed": seed,
    }
    kept = _read_all(call, "states", states, True), call.read("step", step, True)
    _core.update_tables(views, *kept, listed, *bags, call.read("upstream", upstream), options, call)
    for each in (*tables, *states, step):
        call.changed(each)


def named_betas(call: Call, betas: tuple[float, float]) -> dict[str, float]:
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise TypeError(f"{call.operation}: betas must be two numbers, got {betas!r}")
    return {"beta1": betas[0], "beta2": betas[1]}

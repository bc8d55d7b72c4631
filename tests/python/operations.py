"""One call of every operation, for the tests that hold all of them to one promise.

A scenario takes an `Inputs`, makes its arguments with it, and returns the call. Its arrays are
large enough to need scratch memory, and some have a type or a layout that must first be converted.
"""

import dataclasses
from functools import partial

import numpy as np
import scipy.sparse

from hotloop import DeviceArray, fit, lbfgs, loss, match, rows, sparse, to_host
from hotloop.lbfgs import shifted

BOWL = lbfgs.Objective("""
T objective(const T* x, T* g, Problem problem) {
  T f = 0;
  for (int i = 0; i < n; ++i) g[i] = 2 * (x[i] - problem.data[i]), f += g[i] * g[i] / 4;
  return f;
}""")
LINE = scipy.sparse.diags_array([-1.0, 2.1, -1.0], offsets=[-1, 0, 1], shape=(48, 48))
MESH = scipy.sparse.kronsum(LINE, LINE).tocsr()  # Too large for a GPU's shared memory.


class Inputs:
    """Makes the same arrays each time, in one framework, and keeps them."""

    def __init__(self, convert):
        self.arrays, self._convert, self._random = [], convert, np.random.default_rng(0)

    def __call__(self, values, dtype=None):
        self.arrays.append(self._convert(np.array(values, dtype)))
        return self.arrays[-1]

    def normal(self, *shape, dtype="f4"):
        return self(self._random.normal(size=shape), dtype)

    def below(self, limit, *shape, dtype="i8"):
        return self(self._random.integers(limit, size=shape), dtype)

    def by_columns(self, *shape):
        array = self.normal(*shape[::-1])
        return self.normal(*shape) if isinstance(array, DeviceArray) else array.T


def bits_of(*results):
    """The bytes of every array, through any nesting."""
    found = []
    for result in results:
        if dataclasses.is_dataclass(result):
            found += bits_of(*vars(result).values())
        elif isinstance(result, tuple | list):
            found += bits_of(*result)
        elif hasattr(result, "shape"):
            found.append(to_host(result).tobytes())
    return found


def on_rows(function, *more):
    return lambda a: partial(
        function, a.normal(100, 32), a.below(100, 5000, dtype="u1"), *(each(a) for each in more)
    )


def on_tables(function, *more):
    def scenario(a):
        bags = a.below(100, 5000, dtype="u1"), a([0, 9, 9, 2000, 5000], "i2")
        tables = [a.normal(100, 32), a.normal(100, 8)]
        kept = (
            ([a(np.ones(100), "f4") for _ in tables], a(0, "i8"))
            if function is rows.update_tables
            else ()
        )
        return partial(function, tables, *kept, *bags, *(each(a) for each in more))

    return scenario


def logits_and_targets(a):
    return a.normal(3000, 50), a.below(50, 3000, dtype="u1")


def on_logits(function, **options):
    return lambda a: partial(function, *logits_and_targets(a), **options)


def with_weights(function):
    return lambda a: partial(
        function,
        *logits_and_targets(a),
        token_weight=a.below(2, 3000, dtype="?"),
        denominator=a([[7]], "i2"),
    )


def summaries(a):
    logits, targets = logits_and_targets(a)
    summary = loss.summarize_shard(logits, targets, first_class=0, classes=50)
    return logits, targets, a(to_host(summary)[None])


def shard_gradient(a):
    logits, targets, stacked = summaries(a)
    merged = a(to_host(loss.merge_summaries(stacked, targets, classes=50)[1]))
    return partial(loss.shard_gradient, logits, targets, merged, first_class=0, classes=50)


def merge_summaries(a):
    _, targets, stacked = summaries(a)
    return partial(loss.merge_summaries, stacked, targets, classes=50)


def on_experts(function):
    return lambda a: partial(
        function, a.normal(3000, 8), a.below(8, 3000, 2), mask=a.below(2, 3000)
    )


def systems(a, **options):
    """A plan, its values and right-hand sides."""
    values = a([MESH.data, 2 * MESH.data])
    device = "cpu" if str(values.device) == "cpu" else "cuda"
    plan = sparse.analyze(MESH.indptr, MESH.indices, MESH.data, **options).to(device)
    return plan, values, a.normal(2, MESH.shape[0], dtype="f8")


def plan_solve(a):
    plan, values, rhs = systems(a)
    return partial(plan.solve, values, rhs, out=a(to_host(rhs)), active=a([1, 1]))


def plan_factor(a):
    plan, values, rhs = systems(a)
    return lambda: plan.factor(values).solve(rhs)


def factors_refactor(a):
    plan, values, rhs = systems(a)
    factors = plan.factor(a(3 * to_host(values)))
    return lambda: factors.refactor(values).solve(rhs)


def factors_solve(a):
    plan, values, rhs = systems(a)
    return partial(plan.factor(values).solve, rhs)


def factors_tell(method):
    def prepare(a):
        plan, values, _ = systems(a, kind="symmetric")
        return getattr(plan.factor(values), method)

    return prepare


def points(a, count):
    return [a.normal(300, 4) for _ in range(count)]


def history_reset(a):
    history, new, mask = lbfgs.History(*points(a, 2)), points(a, 4), a.below(2, 300)
    return lambda: (history.reset(*new[:2], mask), history.step(*new[2:]))


def solver_tell(a):
    solver, f, g = lbfgs.Solver(*points(a, 1)), a.normal(300), a.by_columns(300, 4)
    (out,) = points(a, 1)

    def call():
        solver.ask(out=out)
        solver.tell(f, g)
        return solver.ask(out=out)

    return call


def solver_reset(a):
    solver, x0, mask = lbfgs.Solver(*points(a, 1)), *points(a, 1), a.below(2, 300)
    return lambda: (solver.reset(x0, mask), solver.ask())


def buffers(a):
    """rho, Y and S."""
    return a.normal(3, 300), a.normal(3, 300, 4), a.normal(3, 300, 4)


def some_map(a):
    return a.normal(16, 30, 30)


def some_field(a):
    return a.below(30, 30, 30, 2)


def some_mask(a):
    return a.below(2, 30, 30, dtype="u1")


def on_maps(function, *more, **options):
    return lambda a: partial(
        function, some_map(a), some_map(a), *(each(a) for each in more), **options
    )


def on_field(function, **options):
    return lambda a: partial(function, some_map(a), some_field(a), **options)


CAPTURABLE = {
    "rows.gather": on_rows(rows.gather),
    "rows.scatter": on_rows(rows.scatter, lambda a: a.normal(5000, 32)),
    "rows.scatter_add": on_rows(rows.scatter_add, lambda a: a.normal(5000, 32)),
    "rows.bag_tables": on_tables(rows.bag_tables),
    "rows.update_tables": on_tables(rows.update_tables, lambda a: a.normal(2, 40)),
    "rows.weights_gradient": on_tables(rows.weights_gradient, lambda a: a.normal(2, 40)),
    "rows.bag": on_rows(rows.bag, lambda a: a([0, 3, 5000], "i2")),
    "rows.route": lambda a: partial(rows.route, a.below(100, 5000), a([0, 50]), 100),
    "loss.cross_entropy": with_weights(loss.cross_entropy),
    "loss.cross_entropy_with_grad": with_weights(loss.cross_entropy_with_grad),
    "loss.token_stats": on_logits(loss.token_stats),
    "loss.log_softmax_nll": on_logits(loss.log_softmax_nll),
    "loss.nll_backward": on_logits(loss.nll_backward, scale=2),
    "loss.mean_divisor": lambda a: partial(loss.mean_divisor, logits_and_targets(a)[1], 50),
    "loss.summarize_shard": on_logits(loss.summarize_shard, first_class=0, classes=50),
    "loss.merge_summaries": merge_summaries,
    "loss.shard_gradient": shard_gradient,
    "loss.load_balance": on_experts(loss.load_balance),
    "loss.tally_experts": on_experts(loss.tally_experts),
    "loss.balance_of_tallies": lambda a: partial(loss.balance_of_tallies, a(np.ones((3, 8))), 2),
    "sparse.Plan.solve": plan_solve,
    "sparse.Plan.factor": plan_factor,
    "sparse.Factors.refactor": factors_refactor,
    "sparse.Factors.solve": factors_solve,
    "sparse.Factors.slogdet": factors_tell("slogdet"),
    "sparse.Factors.inertia": factors_tell("inertia"),
    "sparse.Factors.condition": factors_tell("condition"),
    "lbfgs.minimize": lambda a: partial(
        lbfgs.minimize, BOWL, *points(a, 1), data=a.by_columns(300, 4)
    ),
    "fit.curve_fit": lambda a: partial(
        fit.curve_fit, lambda x, b, c: b * x + c, a.below(50, 9), a.by_columns(3000, 9), a.normal(2)
    ),
    "lbfgs.History.step": lambda a: partial(lbfgs.History(*points(a, 2)).step, *points(a, 2)),
    "lbfgs.History.reset": history_reset,
    "lbfgs.Solver.ask": lambda a: lbfgs.Solver(*points(a, 1)).ask,
    "lbfgs.Solver.tell": solver_tell,
    "lbfgs.Solver.reset": solver_reset,
    "lbfgs.Solver.result": lambda a: lbfgs.Solver(*points(a, 1)).result,
    "lbfgs.shifted.update": lambda a: partial(shifted.update, *buffers(a), *points(a, 4)),
    "lbfgs.shifted.direction": lambda a: partial(
        shifted.direction, *points(a, 1), *buffers(a), *points(a, 1), 0.1
    ),
    "lbfgs.shifted.step": lambda a: partial(
        shifted.step, *points(a, 1), *buffers(a), *points(a, 4), 0.1, True
    ),
    "lbfgs.shifted.push_rho": lambda a: partial(
        shifted.push_rho, a.normal(300), a.normal(3, 300), *points(a, 2)
    ),
    "match.Index.search": lambda a: partial(
        match.Index(a.normal(3000, 20)).search,
        a.by_columns(90, 20),
        30,
        allowed=a.below(2, 3000, dtype="?"),
    ),
    "match.nearest": on_maps(match.nearest),
    "match.search_window": on_maps(match.search_window, some_field, radius=1),
    "match.search_random": lambda a: partial(
        match.search_random, some_map(a), some_map(a), iterations=1, key_mask=some_mask(a)
    ),
    "match.scores": on_maps(match.scores, patch=1),
    "match.blend": on_maps(match.blend, some_mask, alpha=0.3),
    "match.match_histograms": on_maps(match.match_histograms),
    "match.warp": on_field(match.warp),
    "match.vote": on_field(match.vote, patch=3),
    "match.neighbours": on_field(match.neighbours, radius=1),
    "match.coverage": lambda a: partial(match.coverage, some_field(a), (30, 30), radius=0),
    "match.upsample": lambda a: partial(match.upsample, some_field(a), (50, 50)),
    "match.smooth": lambda a: partial(
        match.smooth, some_field(a), some_map(a), patch=3, iterations=2
    ),
    "match.histogram": lambda a: partial(match.histogram, some_map(a), 9, mask=some_mask(a)),
    "match.remap": lambda a: partial(match.remap, some_map(a), a.below(9, 16, 5, dtype="i4"), 0, 1),
}


def minimize_by_callback(a):
    f, g = a.normal(300), a(np.zeros((300, 4)), "f4")
    return partial(lbfgs.minimize, lambda x: (f, g), *points(a, 1), bounds=(-1, 1))


# These wait for the device.
WAITING = {
    "sparse.solve": lambda a: partial(sparse.solve, MESH, a.normal(MESH.shape[0], dtype="f8")),
    "sparse.spsolve": lambda a: partial(sparse.spsolve, MESH, a.normal(MESH.shape[0], dtype="f8")),
    "lbfgs.minimize, by callback": minimize_by_callback,
}

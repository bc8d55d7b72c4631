"""Whole minimisations: by ask and tell, by a callback, or with a compiled objective."""

from collections.abc import Callable
from typing import Unpack

from hotloop import _core
from hotloop._arrays import Array, Call, framework_of
from hotloop.lbfgs._objective import Objective
from hotloop.lbfgs._options import Options, read_request
from hotloop.lbfgs._result import Result, empty_result


class Solver:
    """A solve whose evaluations the caller makes. Each problem has its own line search and status.

    The loop is::

        while not solver.done:
            solver.tell(*objective(solver.ask()))

    Only making one waits for the device; all the rest can be captured in a CUDA graph. It serves
    one call at a time. If `x0` is [n], it is a batch of one, and the result has no batch axis.
    """

    def __init__(self, x0: Array, **options: Unpack[Options]) -> None:
        call = Call("lbfgs.Solver", "x0", x0)
        request = read_request(call, options)
        self._shape, self._dtype = call.first.shape, call.first.dtype
        self._done, view = call.empty((), "bool")
        self._solver = _core.Solver(request.x0, request.options, view, call)
        self._asked = False

    @property
    def done(self) -> Array:
        """A boolean scalar on the device, true when every problem has finished.

        It is always the same array, which `tell` and `reset` rewrite; except with JAX, a copy.
        """
        if not framework_of(self._done).immutable:
            return self._done
        call = self._call("done")
        done, view = call.empty((), "bool")
        _core.copy(call.first, view, call)
        return done

    def ask(self, *, out: Array | None = None) -> Array:
        """A copy of the points to evaluate: [B, n], or [K, B, n] with the parallel search.

        A finished problem's rows hold its answer.
        """
        call = self._call("ask")
        trials = self._solver.ask()
        x, view = call.output(out, (trials.shape, self._dtype))
        if view.gpu != call.gpu or (view.shape, view.dtype) != (trials.shape, self._dtype):
            raise (ValueError if view.dtype == self._dtype else TypeError)(
                f"{call.operation}: out must be {self._dtype} of shape {list(trials.shape)} on the "
                f"solver's device, got {view.dtype} of shape {list(view.shape)}"
            )
        _core.copy(trials, view, call)
        call.changed(out)
        self._asked = True
        return x

    def tell(self, f: Array, g: Array) -> None:
        """Takes the values and gradients at the points of the last `ask`."""
        call = self._call("tell")
        if not self._asked:
            raise RuntimeError(f"{call.operation}: the points have changed since the last ask()")
        self._solver.tell(*_read_evaluation(call, f, g), call)
        self._asked = False

    def reset(self, x0: Array, mask: Array | None = None) -> None:
        """Starts again from x0: every problem, or those where `mask` is true."""
        call = self._call("reset")
        start = call.read("x0", x0)
        chosen = call.read_option("mask", mask, "bool")
        if len(start.shape) == 1:
            start, chosen = (
                start.batched(),
                chosen.batched() if chosen and not chosen.shape else chosen,
            )
        self._solver.reset(start, chosen, call)
        self._asked = False

    def result(self) -> Result:
        """How things stand. A problem that has not finished has the status `running`."""
        call = self._call("result")
        result, views = empty_result(call, self._shape, self._dtype)
        self._solver.result(views, call)
        return result

    def _call(self, name: str) -> Call:
        call = Call(f"lbfgs.Solver.{name}", "done", self._done)
        call.keep_for_graph(self)
        return call


def minimize(
    fun: Callable[[Array], tuple[Array, Array]] | Objective,
    x0: Array,
    *,
    data: Array | None = None,
    **options: Unpack[Options],
) -> Result:
    """Minimises B problems, each with its own line search and status. See `Options`.

    A function `fun(x)` gets a fresh [B, n] array of all the rows, in order, and returns
    (f [B], g [B, n]) of the same kind, type and device; the parallel search adds a first axis K to
    all three. This waits for the device after each evaluation, so it cannot be captured.

    An `Objective` runs inside the solver, which on a GPU is one kernel that does not wait. It gets
    its problem's row of `data`: [B, k], or [k] for all.

    If `x0` is [n], it is a batch of one, and the result has no batch axis.
    """
    call = Call("lbfgs.minimize", "x0", x0)
    if not (callable(fun) or isinstance(fun, Objective)):
        raise TypeError(
            f"{call.operation}: fun must be callable or an Objective, got {type(fun).__name__}"
        )
    request = read_request(call, options)
    result, views = empty_result(call, call.first.shape, call.first.dtype)
    if isinstance(fun, Objective):
        fun._solve(call, request, data, views)
        return result
    if data is not None:
        raise TypeError(f"{call.operation}: data is for an Objective; a function holds its own")

    def evaluate(trials: _core.Array) -> tuple[_core.Array, _core.Array]:
        x, view = call.empty(trials.shape, trials.dtype)
        _core.copy(trials, view, call)
        returned = fun(x)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(
                f"{call.operation}: fun must return a pair (f, g), got {type(returned).__name__}"
            )
        return _read_evaluation(call, *returned)

    _core.minimize(evaluate, request.x0, views, request.options, call)
    return result


def _read_evaluation(call: Call, f: Array, g: Array) -> tuple[_core.Array, _core.Array]:
    call.read("the objective's g", g)  # Refuses what is not an array, by name.
    dense = framework_of(g).dense(g)
    return call.read("the objective's f", f), call.read("the objective's g", dense)

"""An objective in C++ or traced Python, compiled into the solver when it is first used."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hotloop import _core
from hotloop._arrays import Array, Call, framework_of, upload
from hotloop._compile import CompileError, Program, entry_point, tracing
from hotloop.lbfgs._options import Request

_ENTRY = "hotloop_solve"

_BEFORE = """\
#include "objective_prelude.hpp"
using T = {scalar};
constexpr int n = {n};
using Problem = hotloop::lbfgs::Problem<T>;
using hotloop::lbfgs::Lanes;
#line 1 "objective"
"""

_AFTER = """
#line 1 "solver"
namespace hotloop::lbfgs::detail {{
struct Objective {{
  template <class... Arguments>
  HOTLOOP_INLINE auto operator()(const Arguments&... arguments) const
      -> decltype(::objective(arguments...)) {{
    return ::objective(arguments...);
  }}
}};
{entry}
}}
"""

_TRACED = """\
T objective(const T* x, T* g, Problem problem) {{
  using namespace hotloop;
  using Real = T;
{statements}{stores}  return {value};
}}
"""

_ON_CPU = """\
extern "C" void {name}(const Whole& job, const void*, long long begin, long long end, void* rows) {{
  solve_on_cpu<::T, ::n>(job, {features}, Objective{{}}, begin, end, rows);
}}"""

_ON_GPU = """\
extern "C" __global__ void __launch_bounds__(most_whole_threads)
{name}(const __grid_constant__ Whole job, Objective functor) {{
  solve_on_gpu<::T, ::n, {on_chip}>(job, {features}, functor);
}}"""


class Objective:
    """C++ source that defines a function `objective`, in one of three forms:

        template <class Number> Number objective(const Number* x, Problem problem)
        T objective(const T* x, T* g, Problem problem)
        T objective(const T* x, T* g, Problem problem, Lanes lanes)

    The first gives only the value, for up to 32 variables, and is differentiated by dual numbers.
    The others also write the gradient to `g`, which starts as zeros; the last shares that work
    among the lanes that a GPU gives a problem of more than 16 variables.

    `T` is x0's element type and `n` its number of variables, up to 2,048. `problem` has `data`,
    `data_size`, `size` and `index`. The common parts of <cmath> are there, and min and max.

    It is compiled, and cached on disk, for each type, size, device and kind of options that it
    meets. The source runs as native code with the process's rights: use only what you trust.
    """

    def __init__(self, source: str) -> None:
        if not isinstance(source, str):
            raise TypeError(f"lbfgs.Objective: source must be text, got {type(source).__name__}")
        if "\0" in source:
            raise ValueError("lbfgs.Objective: source must not hold a NUL character")
        self._source = source.removeprefix("\ufeff")

    @staticmethod
    def trace(function: Callable[[Any, Any], Any]) -> "Objective":
        """An objective from a NumPy `function(x, data)` that gives one problem's value.

        `x` and `data` are vectors of symbols, which take arithmetic, indexing, matrix products, and
        the functions that `fit.curve_fit` does. The gradient is worked out from the trace. The
        function is called once for each type and pair of lengths, and whatever else it reads then
        is compiled in.
        """
        if not callable(function):
            raise TypeError(
                f"lbfgs.Objective.trace: function must be callable, got {type(function).__name__}"
            )
        return _Traced(function)

    @property
    def source(self) -> str:
        """For a traced objective, that of its latest use."""
        return self._source

    def _source_for(self, call: Call, x0: _core.Array, rows: _core.Array | None) -> str:
        if (
            rows is None
            and re.search(r"(\.|->)\s*data\b", self._source)
            and "data_size" not in self._source
        ):
            raise ValueError(
                f"{call.operation}: the objective reads problem.data, but no data was given; "
                "if it needs none, pass data=[]"
            )
        return self._source

    def _solve(
        self, call: Call, request: Request, data: Array | None, outputs: list[_core.Array]
    ) -> None:
        rows = _read_data(call, data)
        x0 = request.x0
        on_chip = _core.plan_whole_solves(x0, outputs, request.options)
        source = self._source_for(call, x0, rows)
        flags = (request.bounded, request.scaled, request.ragged, request.verified)
        kind = (x0.dtype, x0.shape[1], flags, request.line_search, on_chip if x0.gpu >= 0 else None)
        try:
            entry = entry_point((source, kind), x0.gpu, lambda: program(source, *kind))
        except CompileError as error:
            error.args = (f"lbfgs.Objective: {error}",)
            raise
        _core.minimize_whole(entry, x0, rows, outputs, request.options, call)


class _Traced(Objective):
    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        super().__init__("")
        self._function = function
        self._sources: dict[tuple[str, int, int], str] = {}

    def _source_for(self, call: Call, x0: _core.Array, rows: _core.Array | None) -> str:
        key = x0.dtype, x0.shape[1], rows.shape[-1] if rows and rows.shape else 0
        if key not in self._sources:
            self._sources[key] = self._write(call.operation, *key)
        self._source = source = self._sources[key]
        return source

    def _write(self, operation: str, dtype: str, n: int, k: int) -> str:
        recording = tracing.Recording(dtype)
        x = recording.inputs("x", n, active=True, varies=True)
        data = tracing.run(operation, partial(recording.inputs, varies=True), "problem.data", k)
        returned = tracing.run(operation, self._function, *map(recording.symbols, (x, data)))
        value = tracing.run(operation, recording.result, returned)
        slopes = tracing.gradient(value, x)
        return _TRACED.format(
            statements=tracing.statements(tracing.ancestors([value, *slopes])),
            stores=tracing.stores("g", slopes),
            value=tracing.name_of(value),
        )


def program(
    source: str, dtype: str, n: int, flags: tuple[bool, ...], line_search: str, on_chip: bool | None
) -> Program:
    """The solver with the objective built in. `on_chip` is None for the CPU."""
    features = ", ".join([*(str(flag).lower() for flag in flags), f"LineSearch::{line_search}"])
    entry = (_ON_CPU if on_chip is None else _ON_GPU).format(
        name=_ENTRY, features=f"{{{features}}}", on_chip=str(on_chip).lower()
    )
    before = _BEFORE.format(scalar="float" if dtype == "float32" else "double", n=n)
    text = f"{before}{source}\n{_AFTER.format(entry=entry)}"
    return Program(text, _core.solver_headers(), _ENTRY, user_file="objective")


def _read_data(call: Call, data: Array | None) -> _core.Array | None:
    if data is None:
        return None
    rows = call.read("data", data)
    if isinstance(data, list | tuple) and call.first.dtype in ("float32", "float64"):
        rows = upload(call, np.asarray(data, call.first.dtype))
    else:
        rows = call.read("data", framework_of(data).dense(data))
    return rows.batched() if len(rows.shape) == 1 else rows

"""A Python model, from its trace to the two passes of the solver that is compiled around it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotloop import _core
from hotloop._arrays import Array, Call, to_host
from hotloop._arrays.placeholder import Placeholder
from hotloop._compile import CompileError, Program, TraceError, entry_point, tracing

# A kernel's arguments hold the constants.
_MOST_CONSTANTS = 256
_MOST_PREDICTORS = 40
_ENTRY = "hotloop_fit"

_SOURCE = """\
#include "hotloop/detail/core/compiled/special.hpp"
#include "hotloop/detail/fit/on_{device}.hpp"

namespace hotloop::fit::detail {{
namespace {{
using T = {scalar};

struct Traced {{
  static constexpr int parameters = {parameters}, predictors = {predictors};
  using Features = KnownFeatures<{features}>;
  T constants[{constants}];

  template <class Real, class Use>
  HOTLOOP_INLINE void at(const Real* p, MaskOf<Real>, const Use& use) const {{
{for_each_fit}
    use([&](const Real* x, Real* slopes) {{
{for_each_point}
      return {value};
    }});
  }}
}};
}}
{entry}
}}
"""

_ENTRIES = {
    "cpu": """\
extern "C" void {name}(const Job& job, const void* model, const Worker& worker) {{
  pass_on_cpu<T, {precise}, Traced>(job, model, worker);
}}""",
    "gpu": """\
extern "C" __global__ void __launch_bounds__(warp_lanes)
{name}(const __grid_constant__ Job job, const __grid_constant__ Traced model) {{
  pass_on_gpu<T, {precise}>(job, model);
}}""",
}


@dataclass(frozen=True)
class Model:
    value: tracing.Node
    parameters: list[tracing.Node]
    columns: list[Array]  # The predictors, and the arrays that the function has brought in.
    constants: list[float]

    def packed_constants(self) -> bytes:
        with np.errstate(over="ignore"):
            return np.array([*self.constants, 0], self.value.graph.dtype).tobytes()

    def passes(self, operation: str, gpu: int, features: str) -> list[int]:
        """The addresses of the quick pass and the precise one."""
        graph, device = self.value.graph, "cpu" if gpu < 0 else "gpu"
        name = tuple(graph.nodes), self.value.index, graph.dtype, features
        try:
            return [
                entry_point((name, precise), gpu, lambda: self.program(device, features, precise))  # noqa: B023
                for precise in (False, True)
            ]
        except CompileError as error:
            error.args = (f"{operation}: {error}",)
            raise

    def program(self, device: str, features: str, precise: bool) -> Program:
        slopes = tracing.gradient(self.value, self.parameters)
        nodes = tracing.ancestors([self.value, *slopes])
        text = _SOURCE.format(
            device=device,
            scalar="float" if self.value.graph.dtype == "float32" else "double",
            parameters=len(self.parameters),
            predictors=len(self.columns),
            features=features,
            constants=len(self.constants) + 1,
            for_each_fit=tracing.statements(each for each in nodes if not each.varies),
            for_each_point=tracing.statements(each for each in nodes if each.varies)
            + tracing.stores("slopes", slopes),
            value=tracing.name_of(self.value),
            entry=_ENTRIES[device].format(name=_ENTRY, precise=str(precise).lower()),
        )
        return Program(text, _core.solver_headers(), _ENTRY, user_file="model")


def trace(call: Call, function: Callable[..., Any], x: Array, n: int, dtype: str) -> Model:
    """It is traced for each call, so that it sees today's values of whatever it closes over."""
    points, is_several = call.first.shape[-1], are_several(x)
    predictors = list(x) if is_several else [x]

    def attempt(argument: Callable[[tracing.Recording], Any]) -> Model:
        recording = tracing.Recording(dtype, points=points, most_constants=_MOST_CONSTANTS)
        parameters = recording.inputs("p", n, active=True)
        symbols = recording.symbols(parameters)
        value = tracing.run(call.operation, function, argument(recording), *symbols)
        node = tracing.run(call.operation, recording.result, value)
        return Model(node, parameters, recording.columns, list(recording.constants))

    def symbolic(recording: tracing.Recording) -> Any:
        columns = [recording.column(each) for each in predictors]
        return tuple(columns) if is_several else columns[0]

    def concrete(_: tracing.Recording) -> Any:
        arrays = [to_host(each).astype(float) for each in predictors]
        arrays = [each.ravel() if each.size == points else each for each in arrays]
        if not is_several:
            return arrays[0]
        return np.array(arrays) if len({each.shape for each in arrays}) == 1 else tuple(arrays)

    try:
        return attempt(symbolic)
    except TraceError as error:
        # Predictors that all the fits share can be given as they are, as SciPy gives them. NumPy
        # then works out whatever depends on them alone, and each result becomes a column.
        shapes = [call.read("x", each).shape for each in predictors]
        is_shared = all(math.prod(shape) <= _MOST_PREDICTORS * points for shape in shapes)
        if not (error.about_points and is_shared):
            raise
        if any(isinstance(each, Placeholder) for each in predictors):
            error.add_note("If that depends on x alone, pass x as a NumPy array.")
            raise
        try:
            return attempt(concrete)
        except TraceError as second:
            raise (error if second.about_points else second) from None


def are_several(x: Array) -> bool:
    """A tuple or list of arrays is several predictors, and one of numbers is one."""
    return isinstance(x, tuple | list) and any(
        getattr(each, "shape", ()) or isinstance(each, list | tuple | range) for each in x
    )

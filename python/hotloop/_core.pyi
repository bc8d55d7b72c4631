import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from hotloop._call import Call

class Array:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def gpu(self) -> int: ...  # -1 on the CPU.
    def batched(self) -> Array: ...
    def export(self) -> Any: ...

def import_array(source: object, bfloat16: bool, /) -> Array: ...
def allocate(gpu: int, shape: Sequence[int], dtype: str, /) -> Array: ...
def copy(source: Array, target: Array, call: Call, /) -> None: ...
def wait_for_default_stream(gpu: int, /) -> None: ...
def info() -> dict[str, Any]: ...
def synchronize() -> None: ...
def threads() -> int: ...
def set_threads(count: int, /) -> None: ...

class Padding(enum.Enum):
    zero = 0
    keep = 1

def gather(table: Array, ids: Array, out: Array, padding: Padding, call: Call, /) -> None: ...
def scatter_add(table: Array, ids: Array, source: Array, alpha: float, call: Call, /) -> None: ...

class Reduction(enum.Enum):
    mean = 0
    sum = 1
    none = 2

def cross_entropy_with_grad(
    logits: Array,
    targets: Array,
    loss: Array,
    out: Array,
    reduction: Reduction,
    ignore_index: int,
    scale: float,
    call: Call,
    /,
) -> None: ...

_Outputs: TypeAlias = tuple[Array, Array, Array]
_Options: TypeAlias = tuple[int, float | None, int, Array | None, bool, bool]

class Factors:
    def refactor(self, values: Array, call: Call, /) -> None: ...
    def solve(self, rhs: Array, outputs: _Outputs, options: _Options, call: Call, /) -> None: ...

class Plan:
    def stats(self) -> tuple[int, int, int, int, int, int]: ...
    def upload(self, gpu: int, /) -> None: ...
    def factor(self, values: Array, call: Call, /) -> Factors: ...
    def solve(
        self, values: Array, rhs: Array, outputs: _Outputs, options: _Options, call: Call, /
    ) -> None: ...

def analyze(indptr: Array, indices: Array, values: Array, permutation: Array | None, /) -> Plan: ...

class History:
    def __init__(
        self, x0: Array, g0: Array, history: int, min_curvature: float, call: Call, /
    ) -> None: ...
    def step(self, x: Array, g: Array, d: Array, call: Call, /) -> None: ...
    def reset(self, x: Array, g: Array, mask: Array | None, call: Call, /) -> None: ...

def minimize(
    evaluate: Callable[[Array], tuple[Array, Array]],
    x0: Array,
    outputs: Sequence[Array],
    history: int,
    gtol: float,
    ftol: float | None,
    xtol: float,
    max_iter: int,
    lower: Array | None,
    upper: Array | None,
    call: Call,
    /,
) -> None: ...

class Metric(enum.Enum):
    cosine = 0
    dot = 1
    mean_dot = 2
    l2 = 3

def nearest(
    query: Array, key: Array, field: Array, score: Array, patch: int, metric: Metric, call: Call, /
) -> None: ...

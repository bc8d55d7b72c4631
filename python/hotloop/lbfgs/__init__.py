"""Limited-memory BFGS on many independent problems at once, in float32 or float64.

There are four ways in, over one algorithm: `History` gives only the direction; `Solver` asks for
evaluations and can be captured in a CUDA graph; `minimize` takes a Python function, or an
`Objective`, which it compiles into the solver. `shifted` works on the caller's own buffers.
"""

from hotloop._compile import CompileError, TraceError
from hotloop.lbfgs import shifted
from hotloop.lbfgs._history import History
from hotloop.lbfgs._objective import Objective
from hotloop.lbfgs._options import Options
from hotloop.lbfgs._result import Result, Status
from hotloop.lbfgs._solver import Solver, minimize

__all__ = [
    "CompileError",
    "History",
    "Objective",
    "Options",
    "Result",
    "Solver",
    "Status",
    "TraceError",
    "minimize",
    "shifted",
]

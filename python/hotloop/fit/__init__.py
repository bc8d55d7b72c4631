"""Fits one model to each of many series, by Levenberg-Marquardt, on the CPU or a GPU.

The model is a NumPy function, as SciPy's `curve_fit` takes. It is traced and compiled into the
solver, so that each fit runs from its start to its covariance without leaving one kernel.
"""

from hotloop._compile import CompileError, TraceError
from hotloop.fit._curve_fit import Options, curve_fit
from hotloop.fit._result import Result, Status

__all__ = ["CompileError", "Options", "Result", "Status", "TraceError", "curve_fit"]

"""How the fits ended."""

from dataclasses import dataclass
from enum import IntEnum

from hotloop._arrays import Array, Output, Shape, is_zero


class Status(IntEnum):
    converged = 0
    """A Gauss-Newton step would move the answer by only a tiny part of its standard error."""
    max_iter = 1
    """The iterations ran out."""
    stalled = 2
    """No lower point was found, though the model's derivatives promise one."""
    singular = 3
    """With its columns scaled alike, the Jacobian has lost rank to rounding. The data do not decide
    some parameter, and `stderr` is infinite."""
    not_finite = 4
    """The data, or the model or its derivatives at the start, are NaN or infinite, and the results
    are NaN. A Poisson fit also ends so on a negative count, or a model that cannot give its counts.
    """


@dataclass(frozen=True, eq=False)
class Result:
    """One of each for every fit, in front of which stand y's leading axes."""

    params: Array  # [n]
    stderr: Array  # [n]
    at_bound: Array  # [n] booleans.
    covariance: Array  # [n, n]
    cost: Array  # Chi-squared, the deviance, or the robust loss.
    status: Array  # int32, holding Status values.
    iterations: Array

    @property
    def ok(self) -> Array:
        return is_zero(self.status)


def result_outputs(batch: Shape, n: int, dtype: str) -> list[Output]:
    """Those of a Result, for fits of this shape."""
    each = (*batch, n)
    reals = [(each, dtype), (each, dtype), (each, "bool"), ((*each, n), dtype), (batch, dtype)]
    return [*reals, (batch, "int32"), (batch, "int32")]

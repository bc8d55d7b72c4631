"""Reads the nonlinear regression problems of NIST's Statistical Reference Datasets."""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

_FUNCTIONS = {name: getattr(np, name) for name in ("exp", "log", "sin", "cos", "arctan")}
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}
# So small beside any parameter that a complex step's error is far below rounding.
_IMAGINARY_STEP = 1e-40


class UnreadableError(Exception):
    pass


@dataclass(frozen=True)
class Problem:
    name: str
    model: ast.expr
    columns: dict[str, Floats]
    response: Floats
    starts: Floats  # [2, n]
    certified: Floats  # [n]
    deviations: Floats  # [n], also certified.
    certified_squares: float

    @property
    def predictors(self) -> tuple[Floats, ...]:
        return tuple(column for name, column in self.columns.items() if name != "y")

    def curve(self, x: tuple[Any, ...], *b: Any) -> Any:
        """The model as `curve_fit` takes it."""
        names = [name for name in self.columns if name != "y"] + [
            f"b{i + 1}" for i in range(len(b))
        ]
        return _evaluate(self.model, dict(zip(names, (*x, *b), strict=True)))

    def residuals(self, b: NDArray[Any]) -> Any:
        """[..., observations], for parameters [..., n]."""
        return self.curve(self.predictors, *np.moveaxis(b[..., None], -2, 0)) - self.response

    def squares(self, b: Floats) -> tuple[Floats, Floats]:
        """The sum of squared residuals, and its gradient by complex steps, exact to rounding."""
        with np.errstate(all="ignore"):  # Searches do try points that overflow.
            residuals = self.residuals(b)
            stepped = self.residuals(b[..., None, :] + 1j * _IMAGINARY_STEP * np.eye(b.shape[-1]))
            gradient = 2 * (stepped.imag / _IMAGINARY_STEP * residuals[..., None, :]).sum(-1)
            return np.square(residuals).sum(-1), gradient


def read(path: Path) -> Problem:
    """The model is the file's own formula, which must give the certified sum of squares."""
    try:
        problem = _parse(path.stem, path.read_text("ascii", "replace"))
        squares = problem.squares(problem.certified)[0]
    except (OSError, ValueError, RecursionError) as error:
        raise UnreadableError(f"cannot read {path}: {error}") from None
    # The certified parameters have 11 digits, which leaves residuals even where the fit is exact.
    allowed = 1e-6 * problem.certified_squares + 1e-19 * np.square(problem.response).sum()
    if not abs(squares - problem.certified_squares) <= allowed:
        raise UnreadableError(
            f"cannot read {path}: its certified parameters give a sum of squares of "
            f"{squares:.10g}, where it states {problem.certified_squares:.10g}"
        )
    return problem


def _parse(name: str, text: str) -> Problem:
    def find(what: str, pattern: str) -> tuple[str, ...]:
        if found := re.search(pattern, text, re.MULTILINE):
            return found.groups()
        raise ValueError(f"it has no {what}, as a nonlinear regression file of NIST's StRD has")

    left, right = find("model", r"^\s*(y|log\[y\])\s*=([^=]+?)\+\s*e\s*$")
    (count,) = find("number of parameters", r"(\d+) Parameters")
    (observations,) = find("number of observations", r"Number of Observations:\s*(\d+)")
    (squares,) = find("residual sum of squares", r"Residual Sum of Squares:\s*(\S+)")
    heading, body = find("table of data", r"^Data:\s+(y(?:[ \t]+x\d*)+)\s*$([\s\S]*)")
    rows = [
        find(f"row for b{i + 1}", rf"^\s*b{i + 1}\s*=" + r"[ \t]+(\S+)" * 4)
        for i in range(int(count))
    ]

    names, data = heading.split(), np.array(body.split(), float)
    if len(data) != int(observations) * len(names):
        raise ValueError(f"it has {len(data)} numbers for {observations} rows of {len(names)}")
    columns = dict(zip(names, data.reshape(-1, len(names)).T, strict=True))
    values = np.array(rows, float).reshape(-1, 4).T
    response = _evaluate(_formula(left), columns)
    starts, certified, deviations = values[:2], values[2], values[3]
    return Problem(
        name, _formula(right), columns, response, starts, certified, deviations, float(squares)
    )


def _formula(text: str) -> ast.expr:
    """NIST's notation is Python's, but for its square brackets."""
    line = " ".join(text.split())
    try:
        return ast.parse(line.replace("[", "(").replace("]", ")"), mode="eval").body
    except SyntaxError:
        raise ValueError(f"its model is not a formula: {line}") from None


def _evaluate(node: ast.expr, names: dict[str, Any]) -> Any:
    """Only arithmetic is done: nothing in a file is ever run."""
    match node:
        case ast.Constant(int() | float() as value):
            return np.float64(value)
        case ast.Name("pi"):
            return np.float64(np.pi)
        case ast.Name(name) if name in names:
            return names[name]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_evaluate(operand, names))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_evaluate(left, names), _evaluate(right, names))
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_evaluate(argument, names))
    raise ValueError(f"its model has a term that is not understood: {ast.unparse(node)}")

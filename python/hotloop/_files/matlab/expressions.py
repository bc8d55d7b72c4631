"""Evaluates an expression as it parses it, by precedence climbing."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._files.limits import MOST_CELLS
from hotloop._files.matlab.tables import Matrix, check_size, read_table

_TOKEN = re.compile(
    r"(?:\d+(?:\.(?![*/^])\d*)?|\.\d+)(?:[eEdD][-+]?\d+)?|[A-Za-z]\w*(?:\.[A-Za-z]\w*)*"
    r"|\[[^\[\]]*+\]|\.[*/^']|[=~!<>]=|&&|\|\||\S",
    re.ASCII,
)

# Each operator's precedence, and its work element by element.
_RANGE, _SIGN, _POWER = 6, 9, 10
_OPERATORS: dict[str, tuple[int, Any]] = {
    "||": (1, np.logical_or),
    "&&": (2, np.logical_and),
    "|": (3, np.logical_or),
    "&": (4, np.logical_and),
    **{"==": (5, np.equal), "~=": (5, np.not_equal), "!=": (5, np.not_equal)},
    **{"<": (5, np.less), "<=": (5, np.less_equal)},
    **{">": (5, np.greater), ">=": (5, np.greater_equal)},
    **{"+": (7, np.add), "-": (7, np.subtract)},
    **{"*": (8, np.multiply), ".*": (8, np.multiply), "/": (8, np.divide), "./": (8, np.divide)},
    **{"^": (_POWER, np.power), ".^": (_POWER, np.power)},
}
_SIGNS: dict[str, Any] = {
    "-": np.negative,
    "+": np.positive,
    "~": np.logical_not,
    "!": np.logical_not,
}


def _find(values: Matrix) -> Matrix:
    found = np.flatnonzero(values.T)[None] + 1.0
    return found if len(values) == 1 else found.T


_FUNCTIONS: dict[str, Callable[[Matrix], Matrix]] = {
    **{name: getattr(np, name) for name in ("abs", "sqrt", "exp", "log", "isinf", "isnan")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    "find": _find,
}
_CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan, "true": True, "false": False}


class Expression:
    def __init__(self, source: str, look_up: Callable[[str], Matrix | None]) -> None:
        self._tokens = ["", *reversed(_TOKEN.findall(source))]
        self._look_up = look_up
        self._end: int | None = None  # What `end` stands for, within an index.

    def value(self) -> Matrix:
        value = self._operation(0)
        self._expect("")
        return value

    def positions_in(self, array: Matrix) -> tuple[NDArray[np.intp], ...]:
        """Takes the source for an index to assign to, whose rows may be past the array's last."""
        positions = self._index(array, most_rows=MOST_CELLS // max(array.shape[1], 1))
        self._expect("")
        return positions

    def _accept(self, token: str) -> bool:
        if found := self._tokens[-1] == token:
            self._tokens.pop()
        return found

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            raise self._unexpected()

    def _unexpected(self) -> ValueError:
        token = self._tokens[-1]
        return ValueError(f"{token[:20]!r} is not understood here" if token else "it ends too soon")

    def _operation(self, above: int) -> Matrix:
        if (sign := self._tokens[-1]) in _SIGNS:
            self._tokens.pop()
            value: Matrix = _SIGNS[sign](self._operation(max(_SIGN, above)).astype(float))
        else:
            value = self._operand()
        while True:
            token = self._tokens[-1]
            if token in ("'", ".'") and above < _POWER:
                self._tokens.pop()
                value = value.T
            elif above < _RANGE and self._accept(":"):
                second = self._operation(_RANGE)
                third = [self._operation(_RANGE)] if self._accept(":") else []
                value = _range(value, second, *third)
            elif token in _OPERATORS and _OPERATORS[token][0] > above:
                self._tokens.pop()
                value = _combine(token, value, self._operation(_OPERATORS[token][0]))
            else:
                return value

    def _operand(self) -> Matrix:
        token = self._tokens[-1]
        if token == "(":
            return self._in_parentheses()
        if re.match(r"\.?[0-9]", token):
            return np.array([[float(self._tokens.pop().lower().replace("d", "e"))]])
        if token.startswith("[") and token.endswith("]"):
            return read_table(self._tokens.pop()[1:-1], self._cell)
        if token.lower() == "end" and self._end is not None:
            self._tokens.pop()
            return np.array([[float(self._end)]])
        if (array := self._look_up(token)) is not None:
            self._tokens.pop()
            return array[self._index(array)] if self._tokens[-1] == "(" else array
        if token.lower() in _CONSTANTS:
            return np.array([[_CONSTANTS[self._tokens.pop().lower()]]])
        if token.lower() in _FUNCTIONS:
            return _FUNCTIONS[self._tokens.pop().lower()](self._in_parentheses().astype(float))
        raise self._unexpected()

    def _cell(self, source: str) -> Matrix:
        return Expression(source, self._look_up).value()

    def _in_parentheses(self) -> Matrix:
        self._expect("(")
        value = self._operation(0)
        self._expect(")")
        return value

    def _index(self, array: Matrix, most_rows: int = 0) -> tuple[NDArray[np.intp], ...]:
        self._expect("(")
        rows = self._positions(array.shape[0], most_rows)
        if not self._accept(","):
            raise ValueError("an index must give both rows and columns")
        columns = self._positions(array.shape[1])
        self._expect(")")
        check_size(len(rows) * len(columns))
        return np.ix_(rows, columns)

    def _positions(self, length: int, most: int = 0) -> NDArray[np.intp]:
        if self._accept(":"):
            return np.arange(length)
        outer, self._end = self._end, length
        given = self._operation(0)
        self._end = outer
        numbers = (_find(given) if given.dtype == bool else given).T.ravel()
        most = max(length, most)
        if len(bad := numbers[(numbers < 1) | (numbers > most) | (numbers != numbers.round())]):
            raise ValueError(f"the index {bad[0]:g} is not one of 1 to {most}")
        return numbers.astype(np.intp) - 1


def _combine(operator: str, left: Matrix, right: Matrix) -> Matrix:
    scalars = left.size == 1, right.size == 1
    is_elementwise = {"*": any(scalars), "/": scalars[1], "^": all(scalars)}.get(operator, True)
    if not is_elementwise or not (any(scalars) or left.shape == right.shape):
        raise ValueError(f"{operator} is not understood between {left.shape} and {right.shape}")
    result: Matrix = _OPERATORS[operator][1](left.astype(float), right.astype(float))
    return result


def _range(*bounds: Matrix) -> Matrix:
    if any(each.size != 1 or each.item() % 1 != 0 for each in bounds):
        raise ValueError("a range must be of whole numbers")
    first, *steps, last = (int(each.item()) for each in bounds)
    step = steps[0] if steps else 1
    check_size(count := (last - first) // step + 1 if step else 0)
    return first + step * np.arange(max(count, 0), dtype=float)[None]

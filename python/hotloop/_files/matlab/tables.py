"""Values, which are all matrices, and the tables between square brackets that spell them out."""

import contextlib
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hotloop._files.limits import MOST_CELLS

Matrix: TypeAlias = NDArray[Any]
"""Two axes, of float64 or bool."""


@dataclass(frozen=True)
class Literal:
    """Text, a cell array, or a table that nothing has needed yet."""

    source: str

    @property
    def is_empty(self) -> bool:
        return not self.source.strip("[]{}; \t\n")


def check_size(cells: float) -> None:
    if not cells <= MOST_CELLS:
        raise ValueError(f"it makes more than the limit of {MOST_CELLS} numbers")


def read_table(
    body: str,
    evaluate: Callable[[str], Matrix],
    name: str = "a table",
    usual_widths: Collection[int] = (),
) -> Matrix:
    """A cell that is not a number may be an expression with no spaces, as 12/sqrt(3) is.

    Where the table has `usual_widths`, commas that may be decimal ones are refused.
    """
    rows: list[Matrix] = []
    cells = 0
    for number, line in enumerate(re.finditer(r"[^;\s][^;\n]*", body), 1):
        try:
            rows.append(_row(_words(line[0], usual_widths), evaluate))
        except ValueError as error:
            raise ValueError(f"row {number} of {name}: {error}") from None
        check_size(cells := cells + rows[-1].size)
        if (width := rows[-1].shape[1]) != rows[0].shape[1]:
            raise ValueError(f"row {number} of {name} has {width} columns, not {rows[0].shape[1]}")
    if len(rows) > 1 and usual_widths and rows[0].shape[1] == 1:
        raise ValueError(f"{name} has one column; a semicolon ends a row")
    return np.concatenate(rows) if rows else np.empty((0, 0))


def _words(row: str, usual_widths: Collection[int]) -> list[str]:
    """A decimal comma or an empty cell would shift the columns after it, maybe in every row."""
    if "," not in row:
        return row.split()
    if re.search(r"(?:^|,)\s*,", row):
        raise ValueError("it has an empty cell")
    words = row.replace(",", " ").split()
    is_odd = re.search(r"[^,\s]\s+[^,\s]", row) or len(words) not in usual_widths
    if usual_widths and is_odd and re.search(r"\d,\d", row):
        remedy = "write decimals with a point, and separate columns with spaces"
        raise ValueError(f"it may use a decimal comma; {remedy}")
    return words


def _row(words: list[str], evaluate: Callable[[str], Matrix]) -> Matrix:
    with contextlib.suppress(ValueError):
        return np.array(words, float, ndmin=2)
    parts = []
    cells = 0
    for word in words:
        parts.append(evaluate(word))
        check_size(cells := cells + parts[-1].size)
    if len({len(part) for part in parts}) > 1:
        raise ValueError("its parts have different numbers of rows")
    return np.concatenate(parts, axis=1)

"""Turns each operation on symbols into nodes, and each number or array that joins them too."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop._compile.tracing.complexes import ON_COMPLEX, Complex, as_complex
from hotloop._compile.tracing.errors import TraceError, refusal
from hotloop._compile.tracing.functions import ON_MASKS, ON_NUMBERS
from hotloop._compile.tracing.graph import Graph, Node
from hotloop._compile.tracing.symbols import (
    ACROSS_POINTS,
    Column,
    Symbol,
    Symbols,
    objects,
    plain,
    wrapped,
)

# The compiler's time grows faster than the graph does.
MOST_NODES = 20_000
# NumPy gives a boolean for these, if their operands are all booleans.
_AS_LOGIC = {
    **dict.fromkeys(("multiply", "minimum", "fmin", "absolute"), "logical_and"),
    **dict.fromkeys(("maximum", "fmax"), "logical_or"),
}


class Recording:
    """A graph in the making, with the constants and arrays that the function has brought in.

    Up to `most_constants` numbers are left for run time, so that a change in one of them needs no
    new code. `points` is the length of a Column.
    """

    def __init__(self, dtype: str, *, points: int | None = None, most_constants: int = 0) -> None:
        self.graph, self.points = Graph(dtype), points
        self.constants: dict[float, int] = {}
        self.columns: list[Any] = []
        self._most_constants = most_constants
        # NumPy's own routines see a Column as an array of three, between two of these.
        self.other_point = Symbol(self, self.graph.lift(np.nan))

    def inputs(self, array: str, count: int, **kind: bool) -> list[Node]:
        if count > MOST_NODES:
            raise self._too_long()
        return [self.graph.input(array, i, **kind) for i in range(count)]

    def symbols(self, nodes: Sequence[Node]) -> "Symbols":
        return objects([Symbol(self, node) for node in nodes]).view(Symbols)

    def column(self, array: Any) -> "Column":
        """The symbol for an array of the caller's, which is then listed in `columns`."""
        place = next((i for i, each in enumerate(self.columns) if each is array), len(self.columns))
        self.columns[place : place + 1] = [array]
        return Column(self, self.graph.input("x", place, varies=True))

    def result(self, value: Any) -> Node:
        """The node for what the function returned."""
        value = self._taken(value)
        if isinstance(value, np.ndarray):
            entries = value.ravel()
            is_column = len(entries) == 3 and entries[0] is entries[2] is self.other_point
            if not is_column and len(entries) != 1:
                wanted = "one number" if self.points is None else "one formula for all the points"
                raise refusal(
                    f"It must return {wanted}, but gave an array of shape {list(value.shape)}",
                    about_points=True,
                )
            value = entries[len(entries) // 2]
        if value is self.other_point:
            raise refusal(ACROSS_POINTS, about_points=True)
        node = self._node(value)
        if isinstance(node, Complex):
            raise refusal("Its result is complex; return its real part, or its absolute value")
        return node.as_number()

    def apply(self, name: str, *operands: Any, method: str = "__call__", **options: Any) -> Any:
        """Records a ufunc, or one of its methods."""
        operands = tuple(map(self._taken, operands))
        if method == "__call__" and not any(isinstance(each, np.ndarray) for each in operands):
            return self._apply_to_scalars(name, *operands)
        if name == "add" and method in ("reduce", "accumulate"):  # These count conditions.
            operands = (self.apply("positive", operands[0]), *operands[1:])
        arity = len(operands) if method == "__call__" else 2
        ufunc = np.frompyfunc(
            lambda *each: self._apply_to_scalars(name, *each), arity, 1, identity=None
        )
        return wrapped(getattr(ufunc, method)(*map(plain, operands), **options))

    def _taken(self, value: Any) -> Any:
        """A Symbol, a number, or an array of them that has axes."""
        if isinstance(value, Symbol | numbers.Number):
            return value
        array = np.asarray(value)
        if array.dtype.kind not in "biufcO" or value is None:
            raise refusal(f"A {type(value).__name__} is not a number")
        if array.dtype.kind != "O" and array.shape == (self.points,):
            if array.dtype.kind == "c":
                return self.column(array.real) + 1j * self.column(array.imag)
            return self.column(array) != 0 if array.dtype.kind == "b" else self.column(array)
        if array.size > MOST_NODES:
            raise self._too_long()
        return array if array.ndim else array.item()

    def _apply_to_scalars(self, name: str, *operands: Any) -> "Symbol":
        is_column = any(isinstance(each, Column) for each in operands)
        if any(each is self.other_point for each in operands):
            if is_column:
                raise refusal(ACROSS_POINTS, about_points=True)
            return self.other_point
        node = _record(name, [self._node(each) for each in operands])
        if len(self.graph.nodes) > MOST_NODES:
            raise self._too_long()
        return (Column if is_column else Symbol)(self, node)

    def _node(self, value: Any) -> Node | Complex:
        if isinstance(value, Symbol):
            if value.recording is not self:
                raise refusal("It uses a symbol that was kept from an earlier call")
            return value.node
        if isinstance(value, complex | np.complexfloating):
            return Complex(self._constant(float(value.real)), self._constant(float(value.imag)))
        node = self._constant(float(value))
        return node.as_mask() if isinstance(value, bool | np.bool_) else node

    def _constant(self, value: float) -> Node:
        is_plain = not np.isfinite(value) or (abs(value) <= 64 and 2 * value % 1 == 0)
        if is_plain or (
            value not in self.constants and len(self.constants) >= self._most_constants
        ):
            return self.graph.lift(value)
        return self.graph.input("constants", self.constants.setdefault(value, len(self.constants)))

    def _too_long(self) -> TraceError:
        advice = "" if self.points else "; for a sum over many points, use fit.curve_fit"
        return refusal(f"It takes more than {MOST_NODES:,} operations{advice}")


def _record(name: str, nodes: list[Node | Complex]) -> Node | Complex:
    reals = [each for each in nodes if isinstance(each, Node)]
    is_real = len(reals) == len(nodes)
    if name == "where" and isinstance(nodes[0], Node):
        mask = nodes[0].as_mask()
        if is_real and reals[1].is_mask and reals[2].is_mask:
            return (mask & reals[1]) | (~mask & reals[2])
        if is_real:
            return mask.select(reals[1].as_number(), reals[2].as_number())
        return as_complex(nodes[1]).where(mask, as_complex(nodes[2]))
    if is_real and all(each.is_mask for each in reals):
        # For NumPy, `a + b` is `a | b` but `np.sum([a, b])` counts, and the two arrive alike.
        if name in ("add", "subtract"):
            raise refusal(
                "Two conditions cannot be added or subtracted. Write a | b for either, a ^ b for "
                "a change, or 1.0 * a + b to count them",
                about_points=True,
            )
        if name in _AS_LOGIC:
            return ON_MASKS[_AS_LOGIC[name]](reals[0], reals[-1])
    if is_real and name in ON_MASKS:
        return ON_MASKS[name](*(each.as_mask() for each in reals))
    if is_real and name in ON_NUMBERS:
        return ON_NUMBERS[name](*(each.as_number() for each in reals))
    if name in ON_COMPLEX:
        return ON_COMPLEX[name](*map(as_complex, nodes))
    raise refusal(
        f"{name} cannot be compiled{'' if is_real else ' for complex numbers'}; the manual's page "
        "on curve fitting lists the functions that can",
        about_points=is_real and not any(each.active for each in reals),
    )

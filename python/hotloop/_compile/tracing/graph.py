"""Expressions as a graph, in which equal ones are the same node."""

import math
from collections.abc import Hashable, Iterable
from typing import TypeAlias

_MASKS = frozenset(("less", "less_equal", "equal", "and", "or", "not"))
_COMMUTING = frozenset(("add", "multiply", "guarded", "equal", "and", "or"))
# Those that can give an infinity from ordinary numbers, and those that never give one.
_EXPLODING = frozenset(
    ("divide", "reciprocal", "exp", "expm1", "log", "log1p", "pow", "erfcx", "lgamma", "tgamma")
)
_BOUNDED = frozenset(("sin", "cos", "tanh", "atan", "atan2", "erf", "erfc", *_MASKS))

Operand: TypeAlias = "Node | float"


class Node:
    """An input, a literal, or a primitive of earlier nodes. Arithmetic on nodes makes more."""

    __slots__ = ("active", "args", "graph", "index", "op", "unbounded", "value", "varies")

    def __init__(self, graph: "Graph", op: str, args: tuple["Node", ...], value: float) -> None:
        self.graph, self.op, self.args, self.value = graph, op, args, value
        self.index = len(graph.nodes)
        self.active = self.varies = self.unbounded = False
        for arg in args:
            self.active |= arg.active  # It depends on a variable that is being solved for.
            self.varies |= arg.varies  # It differs from point to point.
            self.unbounded |= arg.unbounded  # It may be infinite at some points.
        if op in _BOUNDED:
            self.unbounded = False
        elif op in _EXPLODING:
            self.unbounded |= self.varies

    @property
    def is_mask(self) -> bool:
        return self.op in _MASKS

    @property
    def literal(self) -> float | None:
        return self.value if self.op == "literal" else None

    def __add__(self, other: Operand) -> "Node":
        other = self.graph.lift(other)
        if self.literal == 0 or other.literal == 0:
            return other if self.literal == 0 else self
        return self.graph.apply("add", self, other)

    def __sub__(self, other: Operand) -> "Node":
        other = self.graph.lift(other)
        if self.literal == 0 or other.literal == 0:
            return self + -other
        return self.graph.apply("subtract", self, other)

    def __mul__(self, other: Operand) -> "Node":
        other = self.graph.lift(other)
        for factor, rest in ((self, other), (other, self)):
            if factor.literal == 0:
                return factor
            if factor.literal in (1, -1):
                return rest if factor.literal == 1 else -rest
        return self.graph.apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> "Node":
        """Where there are derivatives, they need the reciprocal anyway. Elsewhere the quotient is
        kept exact, since it may be about to be rounded down or compared."""
        other = self.graph.lift(other)
        if other.literal and (self.active or abs(math.frexp(other.literal)[0]) == 0.5):
            return self * (1 / other.literal)
        if self.active or other.active:
            return self.graph.apply("ratio", self, other, self.graph.apply("reciprocal", other))
        return self.graph.apply("divide", self, other)

    def __neg__(self) -> "Node":
        if self.literal is not None:
            return self.graph.lift(-self.literal)
        return self.args[0] if self.op == "negative" else self.graph.apply("negative", self)

    def __rsub__(self, other: float) -> "Node":
        return self.graph.lift(other) - self

    def __rtruediv__(self, other: float) -> "Node":
        return self.graph.lift(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def __lt__(self, other: Operand) -> "Node":
        return self.graph.apply("less", self, other)

    def __le__(self, other: Operand) -> "Node":
        return self.graph.apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> "Node":
        return self.graph.apply("less", other, self)

    def __ge__(self, other: Operand) -> "Node":
        return self.graph.apply("less_equal", other, self)

    def equals(self, other: Operand) -> "Node":
        return self.graph.apply("equal", self, other)

    def __and__(self, other: "Node") -> "Node":
        return self.graph.apply("and", self, other)

    def __or__(self, other: "Node") -> "Node":
        return self.graph.apply("or", self, other)

    def __invert__(self) -> "Node":
        return self.args[0] if self.op == "not" else self.graph.apply("not", self)

    def select(self, yes: Operand, no: Operand) -> "Node":
        return self.graph.apply("select", self, yes, no)

    def guarded(self, other: Operand) -> "Node":
        """The product, but 0 if either is, even beside an infinity or a NaN."""
        other = self.graph.lift(other)
        if self.literal is not None or other.literal is not None:
            return self * other
        return self.graph.apply("guarded", self, other)

    def call(self, op: str, *others: Operand) -> "Node":
        return self.graph.apply(op, self, *others)

    def as_mask(self) -> "Node":
        return self if self.is_mask else ~self.equals(0)

    def as_number(self) -> "Node":
        return self.select(1, 0) if self.is_mask else self


class Graph:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.nodes: dict[Hashable, Node] = {}

    def input(self, array: str, index: int, *, active: bool = False, varies: bool = False) -> Node:
        """The node for `array[index]`. Its op is the array's name, in brackets."""
        node = self._find((array, index), f"[{array}]", (), index)
        node.active, node.varies = active, varies
        return node

    def lift(self, value: Operand) -> Node:
        if isinstance(value, Node):
            return value
        return self._find(float(value).hex(), "literal", (), float(value))

    def apply(self, op: str, *operands: Operand) -> Node:
        args = tuple(map(self.lift, operands))
        if op in _COMMUTING and args[0].index > args[1].index:
            args = args[::-1]
        return self._find((op, *[arg.index for arg in args]), op, args, 0)

    def _find(self, key: Hashable, op: str, args: tuple[Node, ...], value: float) -> Node:
        node = self.nodes.get(key)
        if node is None:
            node = self.nodes[key] = Node(self, op, args, value)
        return node


def ancestors(outputs: Iterable[Node]) -> list[Node]:
    """The outputs and all that they need, each after its own arguments."""
    found, waiting = set(), list(outputs)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.args
    return sorted(found, key=lambda node: node.index)

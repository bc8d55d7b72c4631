"""Reverse-mode differentiation, from nodes to more nodes.

Ordinary models have a true derivative at points where the chain rule meets 0 times infinity: a
logistic curve far out, a power law at 0, or the branch that `np.where` does not take. So each
adjoint remembers what it has passed through, and only those products that could be such a case are
guarded.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hotloop._compile.tracing.graph import Node, Operand, ancestors


def _gaussian(x: Node) -> Node:
    return 2 / math.sqrt(math.pi) * (-(x * x)).call("exp")


def _over_root(x: Node) -> Node:
    return 1 / x.call("sqrt")


def _sign(x: Node) -> Node:
    return x.graph.lift(1).call("copysign", x)


def _half_at_zero(y: Node, x: Node) -> Node:
    """y / x, for a Bessel function of the first order."""
    return x.equals(0).select(0.5, y / x)


# From a primitive's result and arguments, to its derivative by each argument.
_PARTIALS: dict[str, Callable[..., Sequence[Operand]]] = {
    "add": lambda y, a, b: (1, 1),
    "subtract": lambda y, a, b: (1, -1),
    "negative": lambda y, x: (-1,),
    "multiply": lambda y, a, b: (b, a),
    "guarded": lambda y, a, b: (b, a),
    "divide": lambda y, a, b: (1 / b, -y / b),
    # Going by way of the reciprocal would square it, and so halve the range of the divisor.
    "ratio": lambda y, a, b, reciprocal: (reciprocal, -(y * reciprocal), 0),
    "reciprocal": lambda y, x: (-(y * y),),
    "abs": lambda y, x: (_sign(x),),
    "copysign": lambda y, a, b: (_sign(a) * _sign(b), 0),
    "fmod": lambda y, a, b: (1, ((y - a) / b).call("rint")),
    "sqrt": lambda y, x: (0.5 / y,),
    "cbrt": lambda y, x: (1 / (3 * y * y),),
    "pow": lambda y, a, b: (b.guarded(a.call("pow", b - 1)), y.guarded(a.call("log"))),
    "exp": lambda y, x: (y,),
    "expm1": lambda y, x: (x.call("exp"),),
    "log": lambda y, x: (1 / x,),
    "log1p": lambda y, x: (1 / (1 + x),),
    "sin": lambda y, x: (x.call("cos"),),
    "cos": lambda y, x: (-x.call("sin"),),
    "tanh": lambda y, x: ((1 - y) * (1 + y),),
    "asin": lambda y, x: (_over_root((1 - x) * (1 + x)),),
    "acos": lambda y, x: (-_over_root((1 - x) * (1 + x)),),
    "atan": lambda y, x: (1 / (1 + x * x),),
    "atan2": lambda y, a, b: (b.guarded(1 / (a * a + b * b)), -a.guarded(1 / (a * a + b * b))),
    "asinh": lambda y, x: (_over_root(x * x + 1),),
    "acosh": lambda y, x: (_over_root((x - 1) * (x + 1)),),
    "atanh": lambda y, x: (1 / ((1 - x) * (1 + x)),),
    "erf": lambda y, x: (_gaussian(x),),
    "erfc": lambda y, x: (-_gaussian(x),),
    "erfcx": lambda y, x: (2 * x * y - 2 / math.sqrt(math.pi),),
    "lgamma": lambda y, x: (x.call("digamma"),),
    "tgamma": lambda y, x: (y * x.call("digamma"),),
    "digamma": lambda y, x: (x.call("trigamma"),),
    "j0": lambda y, x: (-x.call("j1"),),
    "j1": lambda y, x: (x.call("j0") - _half_at_zero(y, x),),
    "i0e": lambda y, x: (x.call("i1e") - _sign(x) * y,),
    "i1e": lambda y, x: (x.call("i0e") - _sign(x) * y - _half_at_zero(y, x),),
}
_FLAT = frozenset(("floor", "ceil", "rint", "trunc"))
_LINEAR = frozenset(("add", "subtract", "negative", "multiply"))
# Their derivatives can be infinite where their values are not.
_STEEP = frozenset(("sqrt", "cbrt", "pow", "asin", "acos", "acosh", "guarded"))


class _Adjoint(NamedTuple):
    """The output's derivative by a node."""

    value: Node
    only_if: Node | None = None  # Elsewhere it is 0, whatever `value` is.
    steep: bool = False  # It may be infinite.
    faded: bool = False  # It may have vanished because the node is infinite.

    def settled(self) -> Node:
        return self.value if self.only_if is None else self.only_if.select(self.value, 0)

    def where(self, mask: Node) -> "_Adjoint":
        return self._replace(only_if=mask if self.only_if is None else self.only_if & mask)

    def times(self, partial: Node, op: str) -> "_Adjoint":
        steep = self.steep or op in _STEEP
        is_risky = steep or (self.faded and partial.unbounded)
        value = self.value.guarded(partial) if is_risky else self.value * partial
        return _Adjoint(value, self.only_if, steep, self.faded or op not in _LINEAR)


def gradient(output: Node, inputs: Sequence[Node]) -> list[Node]:
    """The output's derivative by each of these inputs."""
    found = _derivatives(output, frozenset(inputs))
    return [found.get(each, output.graph.lift(0)) for each in inputs]


def _derivatives(output: Node, inputs: frozenset[Node]) -> dict[Node, Node]:
    order, moving = ancestors([output]), set(inputs)
    for node in order:
        if not (node.is_mask or node.op in _FLAT or moving.isdisjoint(node.args)):
            moving.add(node)
    parts = {output: [_Adjoint(output.graph.lift(1))]}
    for node in reversed(order):
        if node in parts and node in moving and node not in inputs:
            adjoint = _sum(parts.pop(node))
            if output.varies and not node.varies:
                # All of the chain from here is the same at every point, so it is one factor.
                below = _derivatives(node, inputs).items()
                shares = [(each, adjoint.times(slope, "multiply")) for each, slope in below]
            else:
                shares = list(_shares(node, adjoint, moving))
            for arg, share in shares:
                parts.setdefault(arg, []).append(share)
    return {node: _sum(shares).settled() for node, shares in parts.items() if node in inputs}


def _shares(node: Node, adjoint: _Adjoint, moving: set[Node]) -> Iterator[tuple[Node, _Adjoint]]:
    if node.op == "select":
        mask, yes, no = node.args
        yield from ((yes, adjoint.where(mask)), (no, adjoint.where(~mask)))
        return
    for arg, partial in zip(node.args, _PARTIALS[node.op](node, *node.args), strict=True):
        slope = node.graph.lift(partial)
        if arg in moving and slope.literal != 0:
            yield arg, adjoint.times(slope, node.op)


def _sum(parts: list[_Adjoint]) -> _Adjoint:
    masks = list(dict.fromkeys(part.only_if for part in parts))
    values = [part.value if len(masks) == 1 else part.settled() for part in parts]
    return _Adjoint(
        functools.reduce(operator.add, values),
        None if None in masks else functools.reduce(operator.or_, masks),
        any(part.steep for part in parts),
        any(part.faded for part in parts),
    )

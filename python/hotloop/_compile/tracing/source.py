"""Nodes as C++ statements, over the types T and Real of hotloop/detail/core/compiled/pack.hpp."""

import math
from collections.abc import Iterable

from hotloop._compile.tracing.graph import Node

_OURS = "abs copysign reciprocal sqrt exp expm1 log log1p pow sin cos tanh atan erf erfc erfcx"
_C_LIBRARY = "floor ceil rint trunc fmod cbrt asin acos asinh acosh atanh atan2 lgamma tgamma"
_BY_LANE = {
    **{name: f"::{name}" for name in _C_LIBRARY.split()},
    **{f"j{order}": f"::j{order}" for order in (0, 1)},
    **{f"i{order}e": f"compiled::scaled_bessel_i<{order}>" for order in (0, 1)},
    "digamma": "compiled::digamma",
}
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_OPERATORS |= {"less": "<", "less_equal": "<=", "equal": "==", "and": "&&", "or": "||"}
_OTHERS = {
    "negative": "-{0}",
    "ratio": "{0} * {2}",
    "not": "!{0}",
    "select": "{0} ? {1} : {2}",
    "guarded": "{0} == 0 || {1} == 0 ? Real{{}} : {0} * {1}",
}


def name_of(node: Node) -> str:
    return f"v{node.index}"


def statements(nodes: Iterable[Node]) -> str:
    return "".join(f"const auto {name_of(node)} = {_expression(node)};\n" for node in nodes)


def stores(array: str, nodes: Iterable[Node]) -> str:
    return "".join(f"{array}[{i}] = {name_of(node)};\n" for i, node in enumerate(nodes))


def _expression(node: Node) -> str:
    op, names = node.op, [name_of(arg) for arg in node.args]
    if op == "literal":
        return f"compiled::splat<Real>({_number(node.value)})"
    if op.startswith("["):
        return f"{op[1:-1]}[{node.value}] - Real{{}}"
    if op in _OPERATORS:
        return f" {_OPERATORS[op]} ".join(names)
    if op in _OTHERS:
        return _OTHERS[op].format(*names)
    if op in _BY_LANE:
        function = f"[](auto... each) {{ return T({_BY_LANE[op]}(each...)); }}"
        return f"compiled::by_lane({function}, {', '.join(names)})"
    assert op in _OURS.split(), op
    return f"compiled::{op}({', '.join(names)})"


def _number(value: float) -> str:
    if math.isfinite(value):
        return value.hex()
    return {"inf": "", "-inf": "-", "nan": "0 * "}[str(value)] + "positive_infinity()"

"""The ufuncs of NumPy and scipy.special on real numbers, in terms of the graph's primitives."""

import math
import operator
from collections.abc import Callable

from hotloop._compile.tracing.complexes import Complex, faddeeva
from hotloop._compile.tracing.graph import Node, Operand

_LARGEST_UNROLLED_POWER = 64


def _power(base: Node, exponent: Node) -> Node:
    """A whole power is multiplied out, which is quicker, and takes a negative base."""
    power = exponent.literal
    if power is None or not abs(power) <= _LARGEST_UNROLLED_POWER or 2 * power % 1:
        return base.call("pow", exponent)
    if power < 0:
        return 1 / _power(base, -exponent)
    if power % 1:
        return base.call("sqrt") if power == 0.5 else base.call("pow", exponent)
    if power == 0:
        return base.graph.lift(1)
    half = _power(base, base.graph.lift(power // 2))
    return half * half * base if power % 2 else half * half


def _is_nan(x: Node) -> Node:
    return ~x.equals(x)


def _maximum(a: Node, b: Node) -> Node:
    return ((a >= b) | _is_nan(a)).select(a, b)


def _minimum(a: Node, b: Node) -> Node:
    return ((a <= b) | _is_nan(a)).select(a, b)


def _step(x: Node, below: Operand, at: Operand, above: Operand) -> Node:
    return (x < 0).select(below, (x > 0).select(above, x.equals(0).select(at, x)))


def _remainder(a: Node, b: Node) -> Node:
    rest = a.call("fmod", b)
    return (((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))).select(rest + b, rest)


def _softplus(x: Node) -> Node:
    return (x > 0).select(x + (-x).call("exp").call("log1p"), x.call("exp").call("log1p"))


def _over_itself(x: Node, numerator: Node, series: Node) -> Node:
    """A quotient by x that tends to 1. Near 0 its derivative would be all cancellation."""
    return (x.call("abs") < (0.1 if x.graph.dtype == "float32" else 1e-3)).select(
        series, numerator / x
    )


def _sinc(x: Node) -> Node:
    angle = math.pi * x
    square = angle * angle
    return _over_itself(angle, angle.call("sin"), 1 - square * (1 / 6 - square / 120))


def _exprel(x: Node) -> Node:
    series = 1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x / 120)))
    return _over_itself(x, x.call("expm1"), series)


def _log_beta(a: Node, b: Node) -> Node:
    return a.call("lgamma") + b.call("lgamma") - (a + b).call("lgamma")


def _voigt(x: Node, sigma: Node, gamma: Node) -> Node:
    width = sigma * math.sqrt(2)
    mixed = faddeeva(Complex(x / width, gamma / width)).real / (width * math.sqrt(math.pi))
    return sigma.equals(0).select(gamma / math.pi / (x * x + gamma * gamma), mixed)


def _primitive(op: str) -> Callable[..., Node]:
    return lambda first, *others: first.call(op, *others)


_SAME_NAME = (
    "exp expm1 log log1p sqrt cbrt sin cos tanh floor ceil rint trunc fmod copysign "
    "erf erfc erfcx j0 j1 i0e i1e"
)
_OTHER_NAME = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{"absolute": "abs", "fabs": "abs", "gammaln": "lgamma", "gamma": "tgamma"},
}

ON_NUMBERS: dict[str, Callable[..., Node]] = {
    **{name: _primitive(name) for name in _SAME_NAME.split()},
    **{name: _primitive(op) for name, op in _OTHER_NAME.items()},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": Node.equals,
    "not_equal": lambda a, b: ~a.equals(b),
    **dict.fromkeys(("positive", "conjugate", "real"), lambda x: x),
    "imag": lambda x: x.graph.lift(0),
    **dict.fromkeys(("power", "float_power"), _power),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "remainder": _remainder,
    "floor_divide": lambda a, b: ((a - _remainder(a, b)) / b).call("rint"),
    "maximum": _maximum,
    "minimum": _minimum,
    "fmax": lambda a, b: ((a >= b) | _is_nan(b)).select(a, b),
    "fmin": lambda a, b: ((a <= b) | _is_nan(b)).select(a, b),
    "sign": lambda x: _step(x, -1, 0, 1),
    "heaviside": lambda x, at: _step(x, 0, at, 1),
    "isnan": _is_nan,
    "isinf": lambda x: x.call("abs").equals(math.inf),
    "isfinite": lambda x: x.call("abs") < math.inf,
    "hypot": lambda a, b: (a * a + b * b).call("sqrt"),
    "tan": lambda x: x.call("sin") / x.call("cos"),
    "sinh": lambda x: (x.call("expm1") - (-x).call("expm1")) / 2,
    "cosh": lambda x: (x.call("exp") + (-x).call("exp")) / 2,
    "sinc": _sinc,
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "exp2": lambda x: (x * math.log(2)).call("exp"),
    "exp10": lambda x: (x * math.log(10)).call("exp"),
    "log2": lambda x: x.call("log") / math.log(2),
    "log10": lambda x: x.call("log") / math.log(10),
    "logaddexp": lambda a, b: (a > b).select(a + _softplus(b - a), b + _softplus(a - b)),
    "exprel": _exprel,
    "expit": lambda x: 1 / (1 + (-x).call("exp")),
    "log_expit": lambda x: -_softplus(-x),
    "logit": lambda x: (x / (1 - x)).call("log"),
    "xlogy": lambda x, y: x.guarded(y.call("log")),
    "xlog1py": lambda x, y: x.guarded(y.call("log1p")),
    "ndtr": lambda x: (x * -math.sqrt(0.5)).call("erfc") / 2,
    "i0": lambda x: x.call("i0e") * x.call("abs").call("exp"),
    "i1": lambda x: x.call("i1e") * x.call("abs").call("exp"),
    "betaln": _log_beta,
    "beta": lambda a, b: a.call("tgamma") * b.call("tgamma") / (a + b).call("tgamma"),
    "voigt_profile": _voigt,
}

ON_MASKS: dict[str, Callable[..., Node]] = {
    **dict.fromkeys(("logical_and", "bitwise_and"), operator.and_),
    **dict.fromkeys(("logical_or", "bitwise_or"), operator.or_),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), lambda a, b: (a | b) & ~(a & b)),
    **dict.fromkeys(("logical_not", "invert"), operator.invert),
}

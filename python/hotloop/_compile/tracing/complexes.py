"""Complex numbers as pairs of nodes, for models such as an impedance or a Voigt line."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hotloop._compile.tracing.graph import Node


@dataclass(frozen=True, eq=False)
class Complex:
    real: Node
    imag: Node

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __mul__(self, other: "Complex") -> "Complex":
        return Complex(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )

    def norm(self) -> Node:
        return self.real * self.real + self.imag * self.imag

    def reciprocal(self) -> "Complex":
        if self.imag.literal == 0:
            return Complex(1 / self.real, self.imag)
        return Complex(self.real / self.norm(), -self.imag / self.norm())

    def angle(self) -> Node:
        return self.imag.call("atan2", self.real)

    def exp(self) -> "Complex":
        size = self.real.call("exp")
        return Complex(size * self.imag.call("cos"), size * self.imag.call("sin"))

    def log(self) -> "Complex":
        return Complex(self.norm().call("log") / 2, self.angle())

    def power(self, exponent: "Complex") -> "Complex":
        if exponent.imag.literal == 0 and exponent.real.literal == 2:
            return self * self
        return (self.log() * exponent).exp()

    def where(self, mask: Node, otherwise: "Complex") -> "Complex":
        return Complex(
            mask.select(self.real, otherwise.real), mask.select(self.imag, otherwise.imag)
        )


def as_complex(value: Node | Complex) -> Complex:
    return value if isinstance(value, Complex) else Complex(value.as_number(), value.graph.lift(0))


@functools.cache
def _weideman(terms: int) -> tuple[float, list[float]]:
    """The length L, and the Fourier coefficients of exp(-t^2) (L^2 + t^2), highest first."""
    length, samples = math.sqrt(terms / math.sqrt(2)), 4 * terms
    t = length * np.tan(np.pi * np.arange(samples) / samples)
    series = np.fft.fft(np.exp(-t * t) * (length**2 + t * t)).real / samples
    return length, series[terms:0:-1].tolist()


def faddeeva(z: Complex) -> Complex:
    """exp(-z^2) erfc(-iz) for z on or above the real axis, to within rounding of its size.

    It follows Weideman, "Computation of the complex error function" (1994).
    """
    length, coefficients = _weideman(18 if z.real.graph.dtype == "float32" else 38)
    inverse = Complex(length + z.imag, -z.real).reciprocal()
    ratio = Complex(length - z.imag, z.real) * inverse
    zero = z.real.graph.lift(0)
    series = as_complex(zero + 2 * coefficients[0])
    for coefficient in coefficients[1:]:
        series = series * ratio + as_complex(zero + 2 * coefficient)
    return (series * inverse + as_complex(zero + 1 / math.sqrt(math.pi))) * inverse


def _wofz(z: Complex) -> Complex:
    is_below = z.imag < 0
    upper, gaussian = faddeeva((-z).where(is_below, z)), (-(z * z)).exp()
    return (gaussian + gaussian + -upper).where(is_below, upper)


ON_COMPLEX: dict[str, Callable[..., Node | Complex]] = {
    "add": operator.add,
    "subtract": lambda a, b: a + -b,
    "multiply": operator.mul,
    "divide": lambda a, b: a * b.reciprocal(),
    "negative": operator.neg,
    "positive": lambda z: z,
    "reciprocal": Complex.reciprocal,
    "square": lambda z: z * z,
    "power": Complex.power,
    "sqrt": lambda z: z.power(as_complex(z.real.graph.lift(0.5))),
    "exp": Complex.exp,
    "log": Complex.log,
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "conjugate": lambda z: Complex(z.real, -z.imag),
    "absolute": lambda z: z.norm().call("sqrt"),
    "angle": Complex.angle,
    "wofz": _wofz,
}

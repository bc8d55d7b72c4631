"""Arrays with no memory, on which a call is recorded (see python/bindings/program.hpp)."""

from dataclasses import dataclass

from hotloop import _core
from hotloop._arrays.frameworks import Framework, Shape


@dataclass(frozen=True, eq=False)
class Placeholder:
    view: _core.Array
    shape: Shape
    dtype: str

    def __repr__(self) -> str:
        return f"a traced {self.dtype}{list(self.shape)}"


def placeholder(shape: Shape, dtype: str) -> Placeholder:
    """A new one, in the program that this thread is recording, and on its device."""
    return Placeholder(_core.placeholder(shape, dtype), shape, dtype)


class Recorded(Framework):
    name = "traced"

    def read(self, array: Placeholder) -> _core.Array:
        return array.view

    def empty(self, gpu: int, shape: Shape, dtype: str) -> Placeholder:
        return placeholder(shape, dtype)

"""What JAX's transforms need of an operation. Its arguments go by name. Those that are JAX arrays
are traced, and all the others are static."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from hotloop._arrays import Output
from hotloop._arrays.call import Description
from hotloop.jax._custom_call import custom_call, varying_alike

Arguments: TypeAlias = dict[str, Any]
_Result = TypeVar("_Result")


def split(arguments: Mapping[str, Any]) -> tuple[Arguments, Arguments]:
    arrays = {name: each for name, each in arguments.items() if isinstance(each, jax.Array)}
    return arrays, {name: each for name, each in arguments.items() if name not in arrays}


def as_array(operation: str, name: str, value: Any) -> jax.Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(
            f"{operation}: {name} must be an array, got {type(value).__name__}"
        ) from None


def with_arrays(operation: str, given: Mapping[str, Any], *names: str) -> Arguments:
    """The arguments, with any of these names converted, unless they are None."""
    present = [name for name in names if given.get(name) is not None]
    return {**given, **{name: as_array(operation, name, given[name]) for name in present}}


class _Static:
    """Arguments as `jit` compares them: lists and NumPy's arrays by value."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments, self._key = arguments, self._frozen(sorted(arguments.items()))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key

    @classmethod
    def _frozen(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value), *map(cls._frozen, value)
        if isinstance(value, np.ndarray):
            return value.dtype, value.shape, value.tobytes()
        return type(value), value if isinstance(value, Hashable) else id(value)


def _whole(array: jax.Array) -> jax.Array:
    """XLA cannot split a custom call. Over a mesh's explicit axes, the types must say so."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return _resharded(array, sharding)


def _split_like(result: jax.Array, mapped: jax.Array) -> jax.Array:
    sharding = jax.typeof(mapped).sharding
    if not any(sharding.spec[:1]):
        return result
    return _resharded(result, sharding, sharding.spec[0])


def _resharded(array: jax.Array, like: jax.NamedSharding, *axes: Any) -> jax.Array:
    moved: jax.Array = jax.sharding.reshard(array, like.update(spec=jax.P(*axes)))
    return moved


def _hotloop(function: Callable[..., Any], static: _Static, arrays: Arguments) -> Any:
    return function(**varying_alike(jax.tree.map(_whole, arrays)), **static.arguments)


_remembered = jax.jit(_hotloop, static_argnums=(0, 1))


def staged(function: Callable[..., _Result], arguments: Arguments) -> _Result:
    """`function(**arguments)` under `jit`, so that a repeated call is not traced again.

    A call that has a Python function always is, since what that closes over may have changed.
    """
    arrays, static = split(arguments)
    result: _Result
    if any(callable(each) and not isinstance(each, type) for each in static.values()):
        result = jax.jit(functools.partial(_hotloop, function, _Static(static)))(arrays)
    else:
        result = _remembered(function, _Static(static), arrays)
    return result


@dataclass(frozen=True)
class Operation:
    """A custom call with a rule for `vmap`. It refuses to be differentiated."""

    name: str
    run: Callable[..., Sequence[Any]]
    """Takes the arguments as a plain call does, and returns the outputs."""
    outputs: Callable[..., Sequence[Output]]
    """Takes the same, with each array described."""
    vectorised: Callable[["Batch"], Sequence[jax.Array]]
    updates: str | None = None
    """The argument that `run` writes, and returns as the first output."""

    def __call__(self, *, _gpu: Any = -1, **arguments: Any) -> list[jax.Array]:
        arrays, static = split(arguments)

        @jax.custom_batching.custom_vmap
        def call(arrays: Arguments) -> list[jax.Array]:
            seen = {name: Description(a.shape, a.dtype.name) for name, a in arrays.items()}
            run, outputs = functools.partial(self.run, **static), self.outputs(**seen, **static)
            return custom_call(self.name, run, outputs, arrays, self.updates, _gpu)

        @call.def_vmap
        def _(size: int, axes: list[Arguments], arrays: Arguments) -> tuple[Any, Any]:
            mapped = frozenset(name for name, has_axis in axes[0].items() if has_axis)
            again = functools.partial(self, _gpu=_gpu)
            batch = Batch(again, size, mapped, {**jax.tree.map(_whole, arrays), **static})
            results = [_split_like(each, arrays[min(mapped)]) for each in self.vectorised(batch)]
            return results, [True] * len(results)

        def refuse(*_: Any) -> NoReturn:
            raise NotImplementedError(
                f"{self.name}: this derivative is not supported; see the manual's page on JAX. If "
                "none is wanted, apply jax.lax.stop_gradient to the arguments"
            )

        guarded = jax.custom_jvp(lambda arrays: call(arrays))
        guarded.defjvp(refuse)
        outputs: list[jax.Array] = guarded(arrays)
        return outputs


@dataclass(frozen=True)
class Batch:
    """A call under `vmap`. The `mapped` arguments have a new first axis of this size."""

    operation: Callable[..., list[jax.Array]]
    size: int
    mapped: frozenset[str]
    arguments: Arguments

    def full(self, name: str) -> jax.Array:
        """An argument with that axis, whether or not it is mapped."""
        array = jnp.asarray(self.arguments[name])
        return array if name in self.mapped else jnp.broadcast_to(array, (self.size, *array.shape))

    def call(self, **changed: Any) -> list[jax.Array]:
        return self.operation(**{**self.arguments, **changed})

    def in_turn(self) -> list[jax.Array]:
        """The results by a loop, for what the library cannot take as one batch."""
        mapped = {name: self.arguments[name] for name in self.mapped}
        results: list[jax.Array] = jax.lax.map(lambda each: self.call(**each), mapped)
        return results

    def folded(self, ranks: Mapping[str, int], leader: str) -> list[jax.Array]:
        """The results by one call, for an operation that has a batch axis of its own.

        `ranks` are those of the arguments' items. One that has no more axes is shared by all the
        items, except for the `leader`.
        """
        shapes = {
            name: np.shape(self.arguments[name])[name in self.mapped :]
            for name in ranks
            if self.arguments.get(name) is not None
        }
        own = {name: shape[: max(len(shape) - ranks[name], 0)] for name, shape in shapes.items()}
        both = (self.size, *np.broadcast_shapes(*own.values()))

        def fold(name: str) -> jax.Array:
            item = shapes[name][len(own[name]) :]
            item = (1,) * (ranks[name] - len(item)) + item
            array = self.full(name).reshape(self.size, *(own[name] or (1,) * len(both[1:])), *item)
            return jnp.broadcast_to(array, both + item).reshape(math.prod(both), *item)

        names = [name for name in shapes if name in self.mapped or own[name] or name == leader]
        results = self.call(**{name: fold(name) for name in names})
        return [result.reshape(both + result.shape[1:]) for result in results]

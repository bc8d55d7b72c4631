"""Turns one of the package's ordinary functions into a custom call of XLA's.

When JAX lowers the call for a platform, the function runs once on placeholders, and the library
records what it is asked to do (see python/bindings/program.hpp). XLA then replays that on its own
stream, with its own scratch memory, and with no Python.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.extend.core
import numpy as np
from jax.interpreters import mlir

from hotloop import _core
from hotloop._arrays import Output, placeholder

if jax.__version_info__ < (0, 10):
    raise ImportError(f"hotloop.jax needs JAX 0.10 or later, but found {jax.__version__}")
if not hasattr(_core, "xla_handlers"):
    raise ImportError("this hotloop was built without jaxlib's headers; install it again")

_TARGET = "hotloop"


def _register() -> None:
    type_id, type_info = _core.xla_state_type()
    for platform in ("cpu", "CUDA"):
        jax.ffi.register_ffi_type(_TARGET, {"type_id": type_id, "type_info": type_info}, platform)
        jax.ffi.register_ffi_target(_TARGET, _core.xla_handlers(platform != "cpu"), platform)


_register()


def first_gpu() -> int:
    """The number of JAX's first GPU, or -1 if it has none."""
    try:
        return int(jax.local_devices(backend="cuda")[0].local_hardware_id)
    except RuntimeError:
        return -1


def varying_alike(arrays: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Inside `shard_map`, marks each as varying over every mesh axis that any of them does."""
    axes = frozenset().union(*map(_axes_of, arrays.values()))
    return {name: _varying(array, axes) for name, array in arrays.items()}


def _axes_of(array: jax.Array) -> frozenset[str]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def _varying(array: jax.Array, axes: frozenset[str]) -> jax.Array:
    missing = tuple(sorted(axes - _axes_of(array), key=str))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


class _Recipe:
    """A call with its shapes, and the programs that have been recorded for it."""

    # Unlike addresses, these repeat in the next process, so JAX's cache on disk can be of use.
    _numbers = itertools.count()

    def __init__(
        self, name: str, run: Callable[..., Sequence[Any]], arrays: Mapping[str, Any], gpu: int
    ) -> None:
        self.name = f"{name} #{next(self._numbers)}"
        self._run, self._gpu = run, gpu
        self._operands = {key: (each.shape, each.dtype.name) for key, each in arrays.items()}
        self._is_sharded = bool(jax.sharding.get_abstract_mesh().manual_axes)
        self._programs: dict[str, object] = {}

    def __repr__(self) -> str:
        return self.name

    def publish(self, platform: str) -> None:
        if platform not in ("cpu", "cuda"):
            raise NotImplementedError(f"{self.name}: hotloop does not run on {platform}")
        if platform not in self._programs:
            gpu = -1 if platform == "cpu" else max(self._gpu, first_gpu(), 0)
            self._programs[platform] = _core.xla_publish(
                self.name, gpu, self._record, self._is_sharded
            )

    def _record(self) -> list[_core.Array]:
        operands = {key: placeholder(*spec) for key, spec in self._operands.items()}
        return [result.view for result in self._run(**operands)]


def _publish(context: mlir.LoweringRuleContext, operand: Any, *, recipe: _Recipe) -> list[Any]:
    for platform in context.platforms or context.module_context.platforms:
        recipe.publish(platform)
    context.module_context.add_keepalive(recipe)
    return [operand]


def _publish_now(operand: jax.Array, *, recipe: _Recipe) -> jax.Array:
    """With `jit` disabled, JAX compiles the custom call alone."""
    platform = next(iter(jax.numpy.asarray(operand).devices())).platform
    recipe.publish("cuda" if platform == "gpu" else platform)
    return operand


# It does nothing to its operand. It is there because only a lowering rule learns the platform.
_publishing = jax.extend.core.Primitive("hotloop_publish")
_publishing.def_abstract_eval(lambda operand, recipe: operand)
_publishing.def_impl(_publish_now)
mlir.register_lowering(_publishing, _publish)


def custom_call(
    name: str,
    run: Callable[..., Sequence[Any]],
    outputs: Sequence[Output],
    arrays: Mapping[str, jax.Array],
    updates: str | None = None,
    gpu: int = -1,
) -> list[jax.Array]:
    """Traces `run(**arrays)`, which returns arrays as `outputs` describes them.

    The first of those may be the argument that it `updates` in place. `gpu` is the one that it
    must run on, if it does run on one.
    """
    recipe = _Recipe(name, run, arrays, gpu)
    first, *others = varying_alike(arrays).values()
    call = jax.ffi.ffi_call(
        _TARGET,
        [_as_declared(*output) for output in outputs],
        input_output_aliases={list(arrays).index(updates): 0} if updates else None,
    )
    results = call(_publishing.bind(first, recipe=recipe), *others, program=recipe.name)
    return [
        _varying(result[..., 0] if _is_in_halves(dtype) else result, _axes_of(first))
        for result, (_, dtype) in zip(results, outputs, strict=True)
    ]


def _is_in_halves(dtype: str) -> bool:
    """Outside its 64-bit mode JAX has no int64, so it gets the low half of each."""
    return dtype == "int64" and jax.dtypes.canonicalize_dtype(np.int64) != np.int64


def _as_declared(shape: tuple[int, ...], dtype: str) -> jax.ShapeDtypeStruct:
    if _is_in_halves(dtype):
        return jax.ShapeDtypeStruct((*shape, 2), np.int32)
    return jax.ShapeDtypeStruct(shape, jax.numpy.dtype(dtype))

"""Cross entropy, with its gradient.

The forward pass writes the gradient for an upstream gradient of 1, and the backward pass redoes it
only if the device finds that it was something else. Where that guess is poor, the forward pass only
reads the logits, and the backward pass does the rest.
"""

import functools
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from hotloop import loss
from hotloop._arrays import Call, Output, real_of
from hotloop.jax._operation import Arguments, Batch, Operation, as_array, split, staged, with_arrays
from hotloop.loss._cross_entropy import loss_output, with_grad

_OPERATION = "jax.cross_entropy"
_ARRAYS = "weight", "token_weight", "denominator"


def cross_entropy(logits: Array, targets: Array, **options: Unpack[loss.Options]) -> Array:
    """`loss.cross_entropy`, with a gradient for the logits. Their class axis is the last."""
    Call(_OPERATION).keywords(options, loss.Options.__annotations__)
    given = with_arrays(_OPERATION, options, *_ARRAYS)
    given["logits"] = as_array(_OPERATION, "logits", logits)
    given["targets"] = as_array(_OPERATION, "targets", targets)
    return staged(_differentiable, given)


def _differentiable(logits: Array, **given: Any) -> Array:
    arrays, static = split(given)
    return _cross_entropy(static, logits, arrays)


def _by_token(batch: Batch) -> Arguments:
    """The arguments of one call with no reduction, whose token weights do each item's own."""
    given, logits, targets = batch.arguments, batch.full("logits"), batch.full("targets")
    tokens, real = logits.shape[:-1], real_of(logits.dtype.name)
    factors = jnp.ones(batch.size, real)
    if given.get("scale") is not None:
        factors *= batch.full("scale")
    if given.get("reduction", "mean") == "mean":
        divisors = _divisors(batch, targets, tokens).astype(real)
        factors *= jnp.where(divisors == 0, 0, 1 / divisors)
    weights = jnp.broadcast_to(factors.reshape(-1, *[1] * (len(tokens) - 1)), tokens)
    if given.get("token_weight") is not None:
        weights *= batch.full("token_weight").reshape(tokens)
    kept = {name: each for name, each in given.items() if name not in ("scale", "gradient")}
    changed = {"logits": logits, "targets": targets, "token_weight": weights.astype(real)}
    return kept | changed | {"reduction": "none", "denominator": None}


def _divisors(batch: Batch, targets: Array, tokens: tuple[int, ...]) -> Array:
    given = batch.arguments
    if given.get("denominator") is not None:
        return batch.full("denominator").reshape(batch.size)
    counts = jnp.ones(tokens, int)
    if targets.shape == tokens:
        counts = counts if given.get("weight") is None else given["weight"].astype(float)[targets]
        counts = jnp.where(targets.astype(int) == given.get("ignore_index", -100), 0, counts)
    return counts.sum(tuple(range(1, len(tokens))))


def _losses(batch: Batch) -> list[Array]:
    if "weight" in batch.mapped:
        return batch.in_turn()
    (losses,) = _loss(**_by_token(batch))
    is_reduced = batch.arguments.get("reduction") != "none"
    return [losses.sum(tuple(range(1, losses.ndim))) if is_reduced else losses]


def _early_many(batch: Batch) -> list[Array]:
    """Under `vmap` the backward pass starts afresh, so XLA drops this gradient."""
    if "weight" in batch.mapped:
        return batch.in_turn()
    return [*_losses(batch), jnp.zeros_like(batch.full("logits"))]


def _gradients(batch: Batch) -> list[Array]:
    return batch.in_turn() if "weight" in batch.mapped else _gradient(**_by_token(batch))


def _loss_outputs(logits: Any, **options: Any) -> list[Output]:
    return [loss_output(logits.shape[:-1], logits.dtype, options)]


def _like_logits(logits: Any, **_: Any) -> list[Output]:
    return [(logits.shape, logits.dtype)]


def _find_gradient(
    logits: Any, targets: Any, scale: Any = 1.0, gradient: Any = None, **options: Any
) -> list[Any]:
    """`gradient`, if there is one, holds that for a scale of 1."""
    unused = Call(_OPERATION, "logits", logits).empty(*_loss_outputs(logits, **options)[0])[0]
    written = None if gradient is None else unused
    return [with_grad(logits, targets, gradient, scale, options, written=written)[1]]  # type: ignore[arg-type]


_loss = Operation(_OPERATION, lambda **given: [loss.cross_entropy(**given)], _loss_outputs, _losses)
_loss_and_gradient = Operation(
    _OPERATION,
    loss.cross_entropy_with_grad,
    lambda **given: _loss_outputs(**given) + _like_logits(**given),
    _early_many,
)
_gradient = Operation(_OPERATION, _find_gradient, _like_logits, _gradients)
_rescaled = Operation(_OPERATION, _find_gradient, _like_logits, _gradients, updates="gradient")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cross_entropy(static: Arguments, logits: Array, arrays: Arguments) -> Array:
    return _loss(logits=logits, **arrays, **static)[0]


def _forward(
    static: Arguments, logits: CustomVJPPrimal, arrays: dict[str, CustomVJPPrimal]
) -> tuple[Array, Arguments]:
    for name, array in arrays.items():
        if array.perturbed and jnp.issubdtype(array.value.dtype, jnp.inexact):
            raise NotImplementedError(
                f"{_OPERATION}: {name} would get no gradient; apply jax.lax.stop_gradient to it"
            )
    saved = {"logits": logits.value, **{name: array.value for name, array in arrays.items()}}
    # float16 comes with a loss scaler, so its upstream gradient is seldom 1.
    if static.get("reduction") == "none" or logits.value.dtype == jnp.float16:
        return _loss(**saved, **static)[0], saved
    value, saved["gradient"] = _loss_and_gradient(**saved, **static)
    return value, saved


def _backward(static: Arguments, saved: Arguments, upstream: Any) -> tuple[Array | None, None]:
    if isinstance(upstream, SymbolicZero):
        return None, None
    given = saved | static
    if static.get("reduction") != "none":
        given["scale"] = upstream
    else:
        weights = given.get("token_weight")
        given["token_weight"] = upstream if weights is None else upstream * weights
    return (_rescaled if "gradient" in given else _gradient)(**given)[0], None


_cross_entropy.defvjp(_forward, _backward, symbolic_zeros=True)

"""The losses as they are exported, which take DTensors too.

A rank works out the loss of its own tokens, over the divisor of the whole batch, and the ranks add
those up. Where the classes are split, it does that with the others that have the same tokens.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

from hotloop import loss
from hotloop.torch import _cross_entropy, _head, _router
from hotloop.torch._common import eager, require_tensors
from hotloop.torch._sharded import cross_entropy as by_classes
from hotloop.torch._sharded import linear_loss
from hotloop.torch._sharded.mesh import Mesh, is_spread

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PER_TOKEN = {"hidden", "student_hidden", "teacher_hidden", "targets", "token_weight", "mask"}


def _with_dtensors(function: _Function, on_mesh: Callable[..., Any]) -> _Function:
    """`on_mesh` takes the function, the mesh, and all the arguments by name."""

    @eager
    def spread_call(*arguments: Any, **options: Any) -> Any:
        given = inspect.signature(function).bind(*arguments, **options).arguments
        given |= given.pop("options", {})
        return on_mesh(function, Mesh(f"torch.{function.__name__}", *given.values()), given)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        for each in (*arguments, *options.values()):
            if is_spread(each):
                return spread_call(*arguments, **options)
        return function(*arguments, **options)

    return cast(_Function, call)


def _divisor(mesh: Mesh, given: dict[str, Any], classes: int, weight: Any) -> Tensor:
    """Every rank reads all the targets for this, so all of them report a bad one."""
    targets, weight = mesh.local(given["targets"], {}), mesh.local(weight, {})
    rule = given.get("ignore_index", -100)
    found: Tensor = loss.mean_divisor(targets, classes, ignore_index=rule, weight=weight)
    return found


def _with_divisor(own: dict[str, Any], divisor: Any) -> dict[str, Any]:
    is_needed = own.get("reduction", "mean") == "mean" and own.get("denominator") is None
    return own | {"denominator": divisor} if is_needed else own


def _joined(mesh: Mesh, value: Tensor, tokens: dict[int, int], shape: Any, own: Any) -> Tensor:
    is_reduced = own.get("reduction") != "none"
    joined: Tensor = (
        mesh.spread(mesh.summed(value, list(tokens)), {})
        if is_reduced
        else mesh.spread(value, tokens, shape)
    )
    return joined


def _of_logits(function: Callable[..., Tensor], mesh: Mesh, given: dict[str, Any]) -> Tensor:
    logits, targets = given.pop("logits"), given["targets"]
    require_tensors("torch.cross_entropy", logits=logits, targets=targets)
    *shape, count = logits.shape
    is_soft, tokens = targets.is_floating_point(), mesh.splits(logits, range(len(shape)))
    classes = {} if is_soft else mesh.last_split(logits, len(shape))
    divisor = (
        logits.shape[:-1].numel() if is_soft else _divisor(mesh, given, count, given.get("weight"))
    )
    own = {
        name: mesh.local(each, tokens if name in _PER_TOKEN else {}) for name, each in given.items()
    }
    if classes:
        first, group = mesh.own_range(classes, count)
        function = functools.partial(
            by_classes.cross_entropy, first_class=first, classes=count, group=group
        )
    value = function(mesh.local(logits, tokens | classes), **_with_divisor(own, divisor))
    return _joined(mesh, value, tokens, shape, own)


def _own_parts(
    mesh: Mesh, given: dict[str, Any], hidden: Tensor, classes: dict[int, int]
) -> tuple[dict[str, Any], dict[int, int]]:
    """The arguments of a linear layer's loss, and how its tokens are split."""
    tokens = {
        i: a for i, a in mesh.splits(hidden, range(hidden.dim() - 1)).items() if i not in classes
    }

    def part(name: str, value: Any) -> Any:
        if name in _PER_TOKEN:
            return mesh.local(value, tokens)
        return mesh.local(value, classes if name in ("weight", "bias") else {}, list(tokens))

    return {name: part(name, value) for name, value in given.items()}, tokens


def _of_layer(function: Callable[..., Tensor], mesh: Mesh, given: dict[str, Any]) -> Tensor:
    hidden, weight = given["hidden"], given["weight"]
    require_tensors("torch.linear_cross_entropy", hidden=hidden, weight=weight)
    divisor = _divisor(mesh, given, len(weight), given.get("class_weight"))
    classes = mesh.last_split(weight, 0)
    own, tokens = _own_parts(mesh, given, hidden, classes)
    if classes:
        first, group = mesh.own_range(classes, len(weight))
        own |= {"first_class": first, "classes": len(weight), "group": group}
        own["local_weight"], own["local_bias"] = own.pop("weight"), own.pop("bias", None)
        own.pop("defer_weight", None)
        function = linear_loss.linear_cross_entropy
    return _joined(mesh, function(**_with_divisor(own, divisor)), tokens, hidden.shape[:-1], own)


def _of_log_probs(function: Callable[..., Any], mesh: Mesh, given: dict[str, Any]) -> Any:
    own, tokens = _own_parts(mesh, given, given["hidden"], {})
    shape = given["hidden"].shape[:-1]
    return _head.LogProbs(*(mesh.spread(each, tokens, shape) for each in function(**own)))


def _of_divergence(function: Callable[..., Tensor], mesh: Mesh, given: dict[str, Any]) -> Tensor:
    hidden, mask = given["student_hidden"], mesh.local(given.get("mask"), {})
    own, tokens = _own_parts(mesh, given, hidden, {})
    divisor = hidden.shape[:-1].numel() if mask is None else mask.count_nonzero()
    return _joined(mesh, function(**_with_divisor(own, divisor)), tokens, (), own)


def _of_router(function: Callable[..., Any], mesh: Mesh, given: dict[str, Any]) -> Any:
    """The balance is not a sum over tokens, but its inputs are small, so each rank takes all."""
    found = function(**{name: mesh.local(each, {}) for name, each in given.items()})
    if isinstance(found, Tensor):
        return mesh.spread(found, {})
    tokens = mesh.splits(given["router_logits"], range(1))
    chosen = (mesh.respread(mesh.spread(each, {}), tokens) for each in found[1:])
    return _router.Routing(mesh.spread(found.loss, {}), *chosen)


cross_entropy = _with_dtensors(_cross_entropy.cross_entropy, _of_logits)
linear_cross_entropy = _with_dtensors(_head.linear_cross_entropy, _of_layer)
linear_log_probs = _with_dtensors(_head.linear_log_probs, _of_log_probs)
linear_divergence = _with_dtensors(_head.linear_divergence, _of_divergence)
load_balance_loss = _with_dtensors(_router.load_balance_loss, _of_router)
router_loss = _with_dtensors(_router.router_loss, _of_router)

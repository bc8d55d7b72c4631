"""What `torch.func`'s transforms need: a call under `vmap`, and a way to run beneath them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from hotloop.torch._common import save_arguments, saved_arguments


@dataclass(frozen=True)
class Batch:
    """A call under `vmap`. The arguments that are mapped have a new first axis of this size."""

    function: Callable[..., Any]
    size: int
    arguments: list[Any]
    is_mapped: list[Any]

    @classmethod
    def of(cls, function: Callable[..., Any], size: int, arguments: Any, axes: Any) -> "Batch":
        def moved(value: Any, axis: Any) -> Any:
            if isinstance(value, list | tuple) and axis is not None:
                return list(map(moved, value, axis))
            return value if axis is None else value.movedim(axis, 0)

        flags = tree_map(lambda axis: axis is not None, list(axes))
        return cls(function, size, list(map(moved, arguments, axes)), flags)

    def maps(self, place: int) -> bool:
        """The dispatcher leaves out any last arguments that have their defaults."""
        return place < len(self.is_mapped) and bool(self.is_mapped[place])

    def full(self, place: int) -> Any:
        """An argument with that axis, whether or not it is mapped; or None."""
        value = self.arguments[place] if place < len(self.arguments) else None
        return value if value is None or self.maps(place) else value.expand(self.size, *value.shape)

    def in_turn(self) -> Any:
        """The results by a loop."""

        def item(value: Any, is_mapped: Any, number: int) -> Any:
            if isinstance(is_mapped, list | tuple):
                return [item(*pair, number) for pair in zip(value, is_mapped, strict=True)]
            return value[number] if is_mapped else value

        if self.size == 0:
            raise ValueError("hotloop: this operation cannot be mapped over an axis of length 0")
        found = [self.function(*item(self.arguments, self.is_mapped, i)) for i in range(self.size)]
        return tree_map(lambda *each: torch.stack(each), *found)

    def answer(self, rule: Callable[["Batch"], Any]) -> tuple[Any, Any]:
        results = rule(self)
        return results, tree_map(lambda _: 0, results)


def beneath_transforms(
    operation: str, function: Callable[..., Sequence[Tensor]], arguments: Any, *, broadcasts: bool
) -> Sequence[Tensor]:
    """`function(*arguments)`, for one that needs plain tensors, and that autograd can go through.

    The backward pass calls it again. `vmap` calls it for each item; or only once if it `broadcasts`
    every tensor against the leading axes of the first.
    """
    leaves, tree = tree_flatten(arguments)

    def on_leaves(*given: Any) -> tuple[Tensor, ...]:
        return tuple(function(*tree_unflatten(list(given), tree)))

    results: Sequence[Tensor] = _Forward.apply(_Job(operation, on_leaves, broadcasts), *leaves)
    return results


@dataclass(frozen=True)
class _Job:
    operation: str
    function: Callable[..., tuple[Tensor, ...]]
    broadcasts: bool


def _aligned(batch: Batch, places: Sequence[int]) -> list[Any]:
    """The arguments, where those at these places have the new axis, and the first one's rank."""
    aligned, rank = list(batch.arguments), batch.full(0).dim()
    for place in {0, *places}:
        value = batch.full(place)
        aligned[place] = value.unflatten(0, (batch.size, *[1] * (rank - value.dim())))
    return aligned


class _Forward(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(job: _Job, *leaves: Any) -> tuple[Tensor, ...]:
        return job.function(*leaves)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], _: Any) -> None:
        ctx.job, *leaves = inputs
        save_arguments(ctx, leaves)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        leaves, _ = saved_arguments(ctx)
        needed = ctx.needs_input_grad[1:]
        wanted = frozenset(place for place, is_needed in enumerate(needed) if is_needed)
        found = iter(_Backward.apply(ctx.job, wanted, len(leaves), *leaves, *upstream))
        return None, *(next(found) if is_needed else None for is_needed in needed)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> None:
        raise NotImplementedError(
            f"{ctx.job.operation}: forward-mode derivatives are not supported"
        )

    @staticmethod
    def vmap(info: Any, axes: Any, job: _Job, *leaves: Any) -> tuple[Any, Any]:
        def at_once(batch: Batch) -> Any:
            return batch.function(
                *_aligned(batch, [i for i in range(len(leaves)) if batch.maps(i)])
            )

        batch = Batch.of(
            lambda *given: _Forward.apply(job, *given), info.batch_size, leaves, axes[1:]
        )
        return batch.answer(at_once if job.broadcasts else Batch.in_turn)


class _Backward(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Takes `count` leaves and the upstream gradients, and gives those of the wanted leaves."""

    @staticmethod
    def forward(job: _Job, wanted: frozenset[int], count: int, *given: Any) -> tuple[Tensor, ...]:
        leaves = [
            each.detach().requires_grad_(place in wanted) if isinstance(each, Tensor) else each
            for place, each in enumerate(given[:count])
        ]
        inputs = [leaves[place] for place in sorted(wanted)]
        with torch.enable_grad():
            pairs = zip(job.function(*leaves), given[count:], strict=True)
            used = [(out, above) for out, above in pairs if above is not None]
        if not all(out.requires_grad for out, _ in used):
            raise NotImplementedError(
                f"{job.operation}: that result has no gradient for these inputs"
            )
        outputs, upstream = zip(*used, strict=True)
        return tuple(torch.autograd.grad(outputs, inputs, upstream, materialize_grads=True))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], _: Any) -> None:
        ctx.job = inputs[0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        raise NotImplementedError(f"{ctx.job.operation}: second derivatives are not supported")

    jvp = backward

    @staticmethod
    def vmap(
        info: Any, axes: Any, job: _Job, wanted: frozenset[int], count: int, *given: Any
    ) -> tuple[Any, Any]:
        def at_once(batch: Batch) -> Any:
            leaves = _aligned(batch, [i for i in range(count) if batch.maps(i) or i in wanted])
            found = batch.function(*leaves[:count], *map(batch.full, range(count, len(given))))
            return tuple(
                each.reshape(batch.full(i).shape)
                for each, i in zip(found, sorted(wanted), strict=True)
            )

        def again(*arguments: Any) -> Any:
            return _Backward.apply(job, wanted, count, *arguments)

        batch = Batch.of(again, info.batch_size, given, axes[3:])
        return batch.answer(at_once if job.broadcasts else Batch.in_turn)

"""The module.

Its tables are neither parameters nor buffers, or else an optimiser, a gradient's clipping and
DistributedDataParallel would each try to look after them. Its one parameter is an empty `anchor`,
which gives autograd a reason to run the backward pass, and lets the tables be frozen as usual.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self, get_args

import torch
from torch import Tensor

from hotloop import _core
from hotloop._arrays import Call
from hotloop.rows._many_tables import (
    Mode,
    Optimizer,
    checked_features,
    state_shape,
    update_tables,
)
from hotloop.torch._common import (
    Maybe,
    eager,
    is_transformed,
    real_of,
    require_tensors,
)
from hotloop.torch._tables.saving import SavedModule
from hotloop.torch._tables.step import Step
from hotloop.torch._tables.store import Store, zeros

_FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64


class EmbeddingTables(SavedModule):
    """Looks up bags in many tables at once. The backward pass updates the rows that they named.

    `shapes` has the rows and the width of each table, and `features[f]` is feature f's table.
    Weights start uniform within 1 / sqrt(rows) of 0, from `seed`. With `pinned`, the tables and
    their states stay in host memory, and `device` is the GPU that works on them. `output_dtype` is
    by default the tables' `dtype`.
    """

    _operation = "torch.EmbeddingTables"

    def __init__(
        self,
        shapes: Sequence[tuple[int, int]],
        *,
        features: Sequence[int] | None = None,
        mode: Mode = "sum",
        optimizer: Optimizer = "rowwise_adagrad",
        lr: float = 0.01,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        dtype: torch.dtype = torch.float32,
        seed: int = 0,
        device: Any = None,
        pinned: bool = False,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks = Call(self._operation)
        self.shapes = checked_shapes(checks, shapes)
        self.features = checked_features(checks, features, len(self.shapes))
        checks.choice("mode", mode, get_args(Mode))
        checks.choice("optimizer", optimizer, get_args(Optimizer))
        checks.choice("dtype", dtype, _FLOATS)
        checks.choice("output_dtype", output_dtype, (None, *_FLOATS))
        self.mode, self._optimizer, self.output_dtype = mode, optimizer, output_dtype
        self.eps, self.betas, self.seed = eps, betas, checks.integer("seed", seed, 64)
        self._pinned = checks.flag("pinned", pinned)
        self.anchor = torch.nn.Parameter(torch.empty(0, device=device))
        self._check_pinning(self.anchor.device)

        own = [(rows if self._owns(i) else 0, dim) for i, (rows, dim) in enumerate(self.shapes)]
        kept = [state_shape(optimizer, *each) for each in own if optimizer != "sgd"]
        where = self.anchor.device, pinned
        self._tables = Store([zeros(each, dtype, *where) for each in own])
        self._states = Store([zeros(each, real_of(dtype), *where) for each in kept])
        self.step = torch.zeros((), dtype=torch.int64, device=device)
        self._lr = torch.zeros((), dtype=torch.float64, device=device)
        self._own_scale = torch.ones((), dtype=torch.float32, device=device)
        self.lr, self.grad_scale = lr, None
        self._check_options()
        self._initialize()

    @property
    def weights(self) -> tuple[Tensor, ...]:
        """Each table, [rows, dim]."""
        return self._tables.arrays

    @property
    def states(self) -> tuple[Tensor, ...]:
        """Each table's state, as `rows.update_tables` describes them."""
        return self._states.arrays

    @property
    def optimizer(self) -> str:
        return self._optimizer

    @property
    def lr(self) -> float:
        """It is kept on the device too, so a captured graph follows it."""
        return self._known_lr

    @lr.setter
    def lr(self, value: float | Tensor) -> None:
        rate = Call(self._operation).number(
            "lr", value.item() if isinstance(value, Tensor) else value
        )
        if not 0 <= rate < math.inf:
            raise ValueError(f"{self._operation}: lr must be finite, and 0 or more, got {rate}")
        self._known_lr = rate
        self._lr.fill_(rate)

    @property
    def grad_scale(self) -> Tensor:
        """A scalar on the device that divides the gradients. A tensor that is assigned is kept, and
        read at each step. A number, or None for 1, is written to the module's own."""
        return self._grad_scale

    @grad_scale.setter
    def grad_scale(self, value: float | Tensor | None) -> None:
        if isinstance(value, Tensor):
            self._grad_scale = value
            return
        scale = Call(self._operation).number("grad_scale", 1.0 if value is None else value)
        if not scale > 0:
            raise ValueError(f"{self._operation}: grad_scale must be above 0, got {scale}")
        self._grad_scale = self._own_scale.fill_(scale)

    def reset_parameters(self) -> None:
        """Starts again: the weights from the seed, and the state and the step from 0."""
        for each in (*self.states, self.step):
            each.zero_()
        self.lr, self.grad_scale = self.lr, None
        self._initialize()

    @eager
    def forward(self, ids: Tensor, offsets: Tensor, weights: Maybe = None) -> Tensor:
        """`offsets` has F * B + 1 entries, feature by feature. Returns [B, sum of their widths]."""
        return self._look_up(self.features, ids, offsets, weights)

    def extra_repr(self) -> str:
        rows = sum(rows for rows, _ in self.shapes)
        return f"{len(self.shapes)} tables of {rows} rows in all, optimizer={self.optimizer!r}"

    def _owns(self, table: int) -> bool:
        """A table that is kept elsewhere has no rows here."""
        return True

    def _initialize(self) -> None:
        for number, table in enumerate(self.weights):
            if not table.is_meta:
                call = Call(self._operation, "table", table, True)
                _core.initialize_table(call.first, self.seed, number, call)

    def _check_pinning(self, device: torch.device) -> None:
        if self._pinned and device.type != "cuda":
            raise ValueError(
                f"{self._operation}: pinned tables need a GPU for a device, got {device}"
            )

    def _check_options(self) -> None:
        """An update of nothing, so that a bad option is not first met in a backward pass."""
        nothing = torch.zeros(1, dtype=torch.int64, device="cpu")
        empty = torch.zeros(0, 0, device="cpu")
        update_tables(
            [empty],
            [],
            nothing[0].clone(),
            nothing[:0],
            nothing,
            empty,
            optimizer="sgd",
            eps=self.eps,
            betas=self.betas,
        )

    def _look_up(self, features: list[int], ids: Tensor, offsets: Tensor, weights: Maybe) -> Tensor:
        require_tensors(self._operation, ids=ids, offsets=offsets)
        if is_transformed():
            raise NotImplementedError(
                f"{self._operation}: its backward pass changes the tables, which torch.func does "
                "not allow; use EmbeddingBag"
            )
        if weights is not None:
            require_tensors(self._operation, weights=weights)
            weights = weights if weights.is_floating_point() else weights.float()
        if ids.device != self.step.device:
            raise ValueError(
                f"{self._operation}: ids is on {ids.device}, and the module on {self.step.device}"
            )
        if self._tables.has_changed and torch._C._current_graph_task_id() >= 0:
            raise RuntimeError(
                f"{self._operation}: activation checkpointing is repeating a lookup, but another "
                "call's backward pass has updated the rows since. Look them up outside the "
                "checkpointed code."
            )
        self._tables.has_changed = False
        return Step.apply(self.anchor, weights, self, features, ids, offsets)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows `to`, `half` and the like. Only the tables change their type."""
        like = convert(self.weights[0].new_empty(0, device=self.step.device))
        self._check_pinning(like.device)
        super()._apply(convert, recurse)

        def moved(tensor: Tensor, dtype: torch.dtype, is_pinned: bool = False) -> Tensor:
            if is_pinned:
                return tensor.to(dtype).pin_memory()
            if tensor.is_meta:
                return torch.empty_like(tensor, dtype=dtype, device=like.device)
            tensor = tensor.to(like.device, dtype)
            return (
                tensor.share_memory_() if like.device.type == "cpu" and like.is_shared() else tensor
            )

        self._tables, self._states = (
            Store([moved(each, dtype, self._pinned) for each in store.arrays])
            for store, dtype in ((self._tables, like.dtype), (self._states, real_of(like.dtype)))
        )
        was_meta = self.step.is_meta
        for name in ("step", "_lr", "_own_scale"):
            setattr(self, name, moved(getattr(self, name), getattr(self, name).dtype))
        self.lr = self.lr
        if was_meta or self._grad_scale.device != like.device:
            self.grad_scale = None if was_meta else self._grad_scale.item()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._pinned:  # A copy is not.
            self._apply(lambda tensor: tensor)

    def _stored(self) -> dict[str, Tensor | None]:
        arrays = {
            f"{name}_{number}": array if self._owns(number) else None
            for name, each in (("weight", self.weights), ("state", self.states))
            for number, array in enumerate(each)
        }
        return arrays | {
            "step": self.step,
            "lr": torch.tensor(self.lr, dtype=torch.float64, device="cpu"),
            "seed": torch.tensor(self.seed, device="cpu"),
        }

    def _restore(self, stored: dict[str, Tensor]) -> None:
        self.lr, self.seed = stored["lr"].item(), int(stored["seed"])

    def _wait_for_writes(self) -> None:
        if self._pinned:
            torch.cuda.synchronize(self.step.device)


def checked_shapes(checks: Call, shapes: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    listed = list(shapes)
    for each in listed:
        if not hasattr(each, "__len__") or len(each) != 2:
            raise TypeError(f"{checks.operation}: each shape must be (rows, dim), got {each!r}")
        if min(checks.integer("rows and dim", size, 64) for size in each) < 0:
            raise ValueError(f"{checks.operation}: rows and dim must be 0 or more, got {each!r}")
    return [(int(rows), int(dim)) for rows, dim in listed]

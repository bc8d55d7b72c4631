"""Carries out a plan: makes each tile's logits, has an objective turn them into sums or into their
gradient, and multiplies that out into the layer's gradients."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from hotloop.torch._common import Maybe, real_of
from hotloop.torch._head.plan import Sizes, Sweep, Tile
from hotloop.torch._head.products import (
    ALL,
    ROW_ALIGNMENT,
    Layer,
    as_gradient,
    hidden_gradient,
    logits_of,
    multiply,
    runs,
    weight_gradient,
)


def cut(tensor: Tensor, rows: slice) -> Tensor:
    """Indexing takes as long as a small kernel does."""
    return tensor if rows is ALL else tensor[rows]


class Objective(ABC):
    """A loss for each token, from the logits of some layers. Only the first layer has gradients."""

    operation: str
    layers: list[Layer]
    is_wide: bool
    """Whether 16-bit layers have float32 logits."""
    sums: Tensor
    """What the forward pass leaves of each token for the backward one."""
    may_be_early: bool = True
    """Whether the forward pass can take the gradients, up to one factor."""
    rounds: int = 1
    """How many times the forward pass goes through the tiles."""
    is_fused: bool = False
    """Whether it can make a tile's logits itself, with no need to write them."""
    keeps_exponentials: bool = False
    """Whether it then does so for the tiles that are kept too, and keeps something else in them."""
    reference: Maybe = None
    """For each token, the shift of those."""

    @abstractmethod
    def begin(self) -> None:
        """Starts the forward pass."""

    @abstractmethod
    def summarize(self, rows: slice, classes: range, logits: list[Tensor], turn: int) -> None: ...

    @abstractmethod
    def conclude(self, rows: slice) -> None:
        """Comes after these tokens' last tile."""

    @abstractmethod
    def results(self) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the entropies, and whether each target is the top class; or empty tensors."""

    @abstractmethod
    def prepare(self, rows: slice, upstream: tuple[Maybe, Maybe]) -> Maybe:
        """Takes the gradients of the first two results. Returns any factor that each row of these
        tokens' tiles will lack."""

    @abstractmethod
    def differentiate(
        self, rows: slice, classes: range, logits: list[Tensor], dtype: torch.dtype
    ) -> None:
        """Overwrites the first logits with their gradient, in `dtype`."""

    @abstractmethod
    def uncounted(self, rows: slice) -> Maybe:
        """A mask of the tokens that may hold anything."""

    def summarize_product(self, rows: slice, classes: range, keep: Maybe) -> None:
        raise NotImplementedError(f"{self.operation} has no fused product")

    def differentiate_product(self, rows: slice, classes: range, out: Tensor, kept: bool) -> None:
        raise NotImplementedError(f"{self.operation} has no fused product")

    def logit_types(self) -> list[torch.dtype]:
        types = [layer.hidden.dtype for layer in self.layers]
        return list(map(real_of, types)) if self.is_wide else types

    def tile_types(self) -> list[torch.dtype]:
        return [self.layers[0].hidden.dtype] if self.keeps_exponentials else self.logit_types()

    def sizes(self) -> Sizes:
        hidden, weight, _ = self.layers[0]
        tokens, width = hidden.shape
        wave = 1
        if hidden.is_cuda:  # The usual block of a product is 128 x 256.
            blocks = torch.cuda.get_device_properties(hidden.device).multi_processor_count
            wave = max(blocks * 128 * 256 // max(width, 256), 1)
        logit = sum(dtype.itemsize for dtype in self.tile_types())
        layout = self.keeps_exponentials, ROW_ALIGNMENT if hidden.is_cuda else 1, wave
        return Sizes(tokens, width, len(weight), hidden.element_size(), logit, *layout)


class Engine:
    """One sweep. To go on with it in another pass, give a new engine this one's `memory`."""

    def __init__(self, objective: Objective, sweep: Sweep, memory: tuple[Maybe, ...] = ()) -> None:
        self.objective, self.sweep = objective, sweep
        self.layer, self.sizes = objective.layers[0], objective.sizes()
        self.blocks = runs(self.sizes.tokens, sweep.rows)
        self._buffer, self._for_weight = memory or (None, None)
        # The tile that is in each place, by its offset.
        self._held = {tile.offset: tile for tile in sweep.tiles if tile.is_kept and memory}
        self._for_hidden: Maybe = None
        self._for_bias: Maybe = None

    @property
    def memory(self) -> tuple[Maybe, Maybe]:
        keeps = any(tile.is_kept for tile in self.sweep.tiles)
        return (self._buffer, self._for_weight) if keeps else (None, None)

    def summarize(self, rows: slice) -> None:
        """Goes backwards, so that the tile which the buffer keeps is the last to use it."""
        objective, tiles = self.objective, self.sweep.tiles
        self._held.clear()
        if objective.is_fused:
            tiles = [tile for tile in tiles if tile.is_kept]
            if rest := range(tiles[-1].classes.stop if tiles else 0, self.sizes.classes):
                objective.summarize_product(rows, rest, None)
        for turn, tile in itertools.product(range(objective.rounds), reversed(tiles)):
            if objective.keeps_exponentials:
                objective.summarize_product(rows, tile.classes, self._place(rows, tile)[0])
                self._held[tile.offset] = tile
            else:
                objective.summarize(rows, tile.classes, self._logits(rows, tile), turn)

    def differentiate(self, rows: slice, upstream: tuple[Maybe, Maybe]) -> None:
        factors = self.objective.prepare(rows, upstream)
        total = self._hidden_total(rows, factors) if self.sweep.wanted.hidden else None
        self._multiply_tiles(rows, factors, total)
        self._held.clear()
        if total is not None and total.dtype != self.layer.hidden.dtype:
            out = self._hidden_gradient(rows)
            out.copy_(total if factors is None else total.mul_(factors[:, None]))

    def gradients(self) -> list[Maybe]:
        """Once every block has been differentiated."""
        self._buffer = None
        found = self._for_hidden, self._for_weight, self._for_bias
        return [None if each is None else each.to(self.layer.hidden.dtype) for each in found]

    def _multiply_tiles(self, rows: slice, factors: Maybe, total: Maybe) -> None:
        wanted, weight, is_later = self.sweep.wanted, self.layer.weight, rows.start > 0
        if wanted.weight:
            counted = self._counted(rows, factors)
        if wanted.bias:
            ones = weight.new_ones(rows.stop - rows.start) if factors is None else factors
            shares = ones.to(weight.dtype)[None]
            if self._for_bias is None:
                self._for_bias = weight.new_empty(len(weight), dtype=real_of(weight.dtype))
        for number, (tile, gradient) in enumerate(self._tile_gradients(rows)):
            columns = slice(tile.classes.start, tile.classes.stop)
            if total is not None:
                hidden_gradient(total, gradient, weight[columns], add=number > 0)
            if wanted.weight:
                weight_gradient(self._weight_total()[columns], gradient, counted, add=is_later)
            if self._for_bias is not None:
                multiply(self._for_bias[None, columns], shares, gradient, add=is_later)

    def _tile_gradients(self, rows: slice) -> Iterator[tuple[Tile, Tensor]]:
        objective, dtype = self.objective, self.layer.hidden.dtype
        for tile in self.sweep.tiles:
            is_held, place = self._held.get(tile.offset) == tile, self._place(rows, tile)[0]
            out = as_gradient(place, dtype)
            if objective.keeps_exponentials or (objective.is_fused and not is_held):
                objective.differentiate_product(rows, tile.classes, out, is_held)
            else:
                objective.differentiate(rows, tile.classes, self._logits(rows, tile), dtype)
            yield tile, out

    def _logits(self, rows: slice, tile: Tile) -> list[Tensor]:
        places = self._place(rows, tile)
        if self._held.get(tile.offset) == tile:
            return places
        self._held[tile.offset] = tile
        for layer, out in zip(self.objective.layers, places, strict=True):
            logits_of(layer.part(rows, tile.classes), out.dtype, out)
        return places

    def _place(self, rows: slice, tile: Tile) -> list[Tensor]:
        """A tile's memory, for each layer."""
        if tile.offset is not None:
            memory = self._weight_total().view(-1).view(torch.uint8)[tile.offset :]
        else:
            if self._buffer is None:
                widest = max(len(each.classes) for each in self.sweep.tiles if each.offset is None)
                size = self.sweep.rows * self.sizes.pitch(widest) * self.sizes.logit
                self._buffer = self.layer.hidden.new_empty(size, dtype=torch.uint8)
            memory = self._buffer
        shape = rows.stop - rows.start, self.sizes.pitch(len(tile.classes))
        types, places, start = self.objective.tile_types(), {}, 0
        # The widest type goes first, so that each is aligned.
        for side, dtype in sorted(enumerate(types), key=lambda pair: -pair[1].itemsize):
            stop = start + shape[0] * shape[1] * dtype.itemsize
            places[side] = memory[start:stop].view(dtype).view(shape)[:, : len(tile.classes)]
            start = stop
        return [places[side] for side in range(len(types))]

    def _counted(self, rows: slice, factors: Maybe) -> Tensor:
        """The hidden states, as the weight's gradient takes them. One that does not count may hold
        NaN, which its tile's zeros would not remove."""
        hidden, uncounted = self.layer.hidden[rows], self.objective.uncounted(rows)
        if factors is None:
            return hidden if uncounted is None else hidden.masked_fill(uncounted[:, None], 0)
        scaled = torch.mul(hidden, factors[:, None], out=hidden.new_empty(hidden.shape))
        return scaled if uncounted is None else scaled.masked_fill_(uncounted[:, None], 0)

    def _weight_total(self) -> Tensor:
        if self._for_weight is None:
            weight = self.layer.weight
            dtype = weight.dtype if len(self.blocks) == 1 else real_of(weight.dtype)
            self._for_weight = weight.new_empty(weight.shape, dtype=dtype)
        return self._for_weight

    def _hidden_gradient(self, rows: slice) -> Tensor:
        if self._for_hidden is None:
            self._for_hidden = self.layer.hidden.new_empty(self.layer.hidden.shape)
        return self._for_hidden[rows]

    def _hidden_total(self, rows: slice, factors: Maybe) -> Tensor:
        """Where these tokens' gradient is summed: in its own place, unless that would round it."""
        hidden = self.layer.hidden[rows]
        is_one_sum = len(self.sweep.tiles) == 1 and not self.layer.has_long_sums()
        if hidden.element_size() >= 4 or (is_one_sum and factors is None):
            return self._hidden_gradient(rows)
        return hidden.new_empty(hidden.shape, dtype=torch.float32)

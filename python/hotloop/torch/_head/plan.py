"""Cuts the logits into tiles that fit the memory budget, with as few products as it can.

Both gradients are sums, which in a 16-bit type need a float32 accumulator unless one product makes
them. That gives two ways to cut:

By tokens. A tile has whole rows, so the forward pass can take its gradients at once, and no logit
is made twice. But the weight's gradient is summed over tiles, and a loss with no reduction does
not know its upstream gradient yet.

By classes. A tile has all the tokens, so it gives its rows of the weight's gradient in one product,
and only the hidden states' gradient is summed. No gradient is known until every tile has been seen,
so the backward pass makes again those that were not kept. The weight's gradient is unwritten until
then, so its memory keeps some:

    backward pass -->
    | written: tile 0's rows | tile 1's rows | gap | kept: tile 2 | kept: tile 3 |
"""

from typing import NamedTuple

# Tiles of a multiple of this many classes or tokens leave no part of the tensor cores' blocks idle.
_BLOCK = 256
_LEAST_CLASSES = 8
# Each tile of tokens reads the whole weight and adds to its gradient. That takes about as long as
# making this many tokens' logits: more in 16 bits, where products are quick.
_COST_IN_TOKENS, _COST_WITH_ACCUMULATOR = 100, 650
# The share of the weight's gradient that keeps nothing. A smaller one would need more tiles.
_GAP = 1 / 16


class Wanted(NamedTuple):
    hidden: bool = False
    weight: bool = False
    bias: bool = False


class Sizes(NamedTuple):
    tokens: int
    width: int
    classes: int
    item: int
    """The bytes of an element of the layer."""
    logit: int
    """The bytes of a tile, for one token and one class."""
    is_scaled: bool
    """Whether a tile lacks a factor for each token, so that even one needs the accumulator."""
    alignment: int
    """A tile's rows are padded to a multiple of this many classes."""
    wave: int
    """The classes whose part of the weight's gradient occupies the whole device once."""

    def pitch(self, classes: int) -> int:
        return -(-classes // self.alignment) * self.alignment


class Tile(NamedTuple):
    classes: range
    is_kept: bool = False
    offset: int | None = None
    """Its place in the weight's gradient, in bytes. By default it is in the one buffer."""


class Sweep(NamedTuple):
    """Takes `rows` tokens at a time through all the tiles, in the backward pass's order."""

    rows: int
    tiles: list[Tile]
    wanted: Wanted


class Plan(NamedTuple):
    sweeps: list[Sweep]
    """The forward pass uses the first."""
    is_early: bool = False
    """Whether the forward pass should take the gradients too."""


def plan(sizes: Sizes, budget: int, wanted: Wanted, *, may_keep: bool, may_be_early: bool) -> Plan:
    tokens, width, classes = sizes[:3]
    is_narrow = sizes.item < 4
    for_token = 4 * width if is_narrow and wanted.hidden else 0
    for_weight = 4 * width * classes if is_narrow and wanted.weight else 0
    row = sizes.pitch(classes) * sizes.logit
    if sizes.is_scaled:  # A small accumulator is let off, or it would often cost a block of tokens.
        row += max(for_token - row // 32, 0)
    keeps = may_keep and any(wanted)
    whole = Tile(range(classes))
    if tokens * row <= budget:
        return Plan([Sweep(max(tokens, 1), [whole._replace(is_kept=keeps)], wanted)])

    def by_tokens(room: int, gradients: Wanted) -> Sweep:
        tile = whole._replace(is_kept=keeps and may_be_early)
        return Sweep(_even_rows(tokens, max(room // row, 1)), [tile], gradients)

    room = budget - tokens * for_token
    fits_by_classes = 4 * room >= budget
    by_classes = Sweep(tokens, _slices(sizes, room, keeps, wanted.weight), wanted)
    if not any(wanted):
        is_wide = len(by_classes.tiles[0].classes) >= budget // row
        return Plan([by_classes if is_wide else by_tokens(budget, wanted)])

    if 2 * for_weight <= budget:
        sweep = by_tokens(budget - for_weight, wanted)
        cost = (_COST_WITH_ACCUMULATOR if for_weight else _COST_IN_TOKENS) / sweep.rows
        remade = sum(len(tile.classes) for tile in by_classes.tiles if not tile.is_kept) / classes
        if not fits_by_classes or (may_be_early and cost < remade):
            return Plan([sweep], may_be_early)
    if fits_by_classes:
        return Plan([by_classes])
    # Neither accumulator fits, so each gradient has a sweep in which it needs none.
    last = Sweep(tokens, _slices(sizes, budget, False, False), wanted._replace(hidden=False))
    return Plan([by_tokens(budget, Wanted(hidden=True)), last], may_be_early)


def _even_rows(tokens: int, most: int) -> int:
    most = _in_blocks(most)
    even = -(-tokens // -(-tokens // most))
    return min(-(-even // _BLOCK) * _BLOCK, most)


def _in_blocks(count: int, least: int = 1) -> int:
    """Rounded down to whole blocks, if there is one."""
    return count // _BLOCK * _BLOCK or count // least * least


def _slices(sizes: Sizes, room: int, keeps: bool, has_gradient: bool) -> list[Tile]:
    """Those in the weight's gradient, then the one that the buffer keeps, then the rest."""
    most = room // (sizes.tokens * sizes.logit) // sizes.alignment * sizes.alignment
    most = max(_in_blocks(max(most, 0), _LEAST_CLASSES), _LEAST_CLASSES)
    tiles = _kept_in_gradient(sizes, most) if keeps and has_gradient else []
    first = tiles[-1].classes.stop if tiles else 0
    if keeps:
        tiles.append(Tile(range(first, min(first + most, sizes.classes)), is_kept=True))
        first += most
    step = most // sizes.wave * sizes.wave // _BLOCK * _BLOCK or most
    starts = range(first, sizes.classes, step)
    return tiles + [Tile(range(start, min(start + step, sizes.classes))) for start in starts]


def _kept_in_gradient(sizes: Sizes, in_buffer: int) -> list[Tile]:
    """They are packed against its end. Each is only as wide as the gap before it has rows for."""
    gradient_row, column = sizes.width * sizes.item, sizes.tokens * sizes.logit
    end = sizes.classes * gradient_row // _BLOCK * _BLOCK
    fitting = int(end * (1 - _GAP)) // column
    needed = sizes.classes - max(in_buffer - _BLOCK + 1, int(sizes.classes * _GAP), 1)
    kept = min(fitting, needed) // _BLOCK * _BLOCK
    tiles: list[Tile] = []
    first = 0
    while first < kept:
        offset = end - (kept - first) * column
        stop = min(offset // gradient_row // _BLOCK * _BLOCK, kept)
        if stop <= first:
            break
        tiles.append(Tile(range(first, stop), True, offset))
        first = stop
    return tiles

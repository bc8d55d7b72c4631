"""Trains a small click model on made-up shoppers, with its embedding tables' optimiser inside them.

Each item has a hidden kind, and a shopper clicks on an item if it is of the kind that they have
been browsing. The model sees the item, the shopper's history and the hour. The first two features
share a table, and the history is a bag of any length.

    python recommender.py [cpu | cuda]
"""

import sys

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from hotloop.torch import EmbeddingTables

ITEMS, KINDS, HOURS, WIDTH = 2000, 8, 24, 16
STEPS, BATCH = 300, 512


def draw_batch() -> tuple[Tensor, Tensor, Tensor]:
    """The ids and the offsets, feature by feature, and whether each sample is a click."""

    def items_of(kinds: Tensor) -> Tensor:
        return torch.randint(ITEMS // KINDS, kinds.shape) * KINDS + kinds

    tastes, clicks = torch.randint(KINDS, (BATCH,)), torch.rand(BATCH) < 0.5
    shown = items_of((tastes + ~clicks * torch.randint(1, KINDS, (BATCH,))) % KINDS)
    browsed, ones = torch.randint(1, 30, (BATCH,)), torch.ones(BATCH, dtype=torch.int64)
    ids = [shown, items_of(tastes.repeat_interleave(browsed)), torch.randint(HOURS, (BATCH,))]
    return torch.cat(ids), pad(torch.cat([ones, browsed, ones]).cumsum(0), (1, 0)), clicks.float()


def main(device: str = "cpu") -> None:
    torch.manual_seed(0)
    torch.set_default_device(device)
    tables = EmbeddingTables([(ITEMS, WIDTH), (HOURS, 4)], features=[0, 0, 1], mode="mean", lr=0.1)
    top = torch.nn.Linear(WIDTH + 4, 1)
    optimizer = torch.optim.Adam(top.parameters(), lr=0.02)  # The tables need none.

    def predict(ids: Tensor, offsets: Tensor) -> Tensor:
        item, history, hour = tables(ids, offsets).split([WIDTH, WIDTH, 4], 1)
        return top(torch.cat([item * history, hour], 1))[:, 0]

    for _ in range(STEPS):
        ids, offsets, clicks = draw_batch()
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(predict(ids, offsets), clicks).backward()
        optimizer.step()

    ids, offsets, clicks = draw_batch()
    with torch.no_grad():
        accuracy = ((predict(ids, offsets) > 0) == clicks).float().mean()
    print(f"After {STEPS} steps on {device}, it predicts {accuracy:.0%} of new samples rightly.")
    if not accuracy > 0.9:
        sys.exit("The model did not learn.")


if __name__ == "__main__":
    main(*sys.argv[1:])

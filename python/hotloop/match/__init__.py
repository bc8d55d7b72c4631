"""Exact search among vectors and patches, and histogram matching.

A map is [C, H, W], with any strides. A field is int32 [H, W, 2], and holds a key position as (x, y)
for each query position, or (-1, -1) for none. A mask is [H, W]: boolean, integer and true where
nonzero, or floating and true from 0.1 up. Sizes are (H, W). Inputs are never changed.

Any of these may have a leading batch axis. One that has none, or a batch of 1, serves every item.
"""

from hotloop.match._fields import blend, coverage, neighbours, smooth, upsample, vote, warp
from hotloop.match._histograms import histogram, match_histograms, remap
from hotloop.match._index import Index
from hotloop.match._search import Comparison, Result, nearest, scores, search_random, search_window

__all__ = [
    "Comparison",
    "Index",
    "Result",
    "blend",
    "coverage",
    "histogram",
    "match_histograms",
    "nearest",
    "neighbours",
    "remap",
    "scores",
    "search_random",
    "search_window",
    "smooth",
    "upsample",
    "vote",
    "warp",
]

"""Gathering, scattering and pooling the rows of a table, or of many at once.

A table is [rows, dim], contiguous along dim. Ids are of any integer type. A negative id is padding
and is skipped. An id past the table raises IndexError: at once on the CPU, with nothing written,
and from `hotloop.synchronize()` on a GPU.

Floating types convert among themselves on the way, and so do integers. With the other arrays on a
GPU, the table may be in pinned host memory.
"""

from hotloop.rows._many_tables import bag_tables, update_tables, weights_gradient
from hotloop.rows._table import Routes, bag, gather, route, scatter, scatter_add

__all__ = [
    "Routes",
    "bag",
    "bag_tables",
    "gather",
    "route",
    "scatter",
    "scatter_add",
    "update_tables",
    "weights_gradient",
]

"""Vocabularies, tables and batches that are spread over the ranks of a torch.distributed group.

Start the program with torchrun, and call `torch.distributed.init_process_group` first. Every call
here but `my_part` is a collective: each rank of the group must make it, in the same order, even
with nothing of its own to give. A bad argument on one rank raises on all of them.
"""

from hotloop.distributed._balance import load_balance_loss
from hotloop.distributed._batches import curve_fit, minimize, solve
from hotloop.distributed._contingencies import contingencies
from hotloop.distributed._embedding import ShardedEmbedding
from hotloop.distributed._embedding_tables import ShardedEmbeddingTables
from hotloop.distributed._index import ShardedIndex
from hotloop.distributed._table import ShardedTable
from hotloop.torch._sharded.cross_entropy import cross_entropy
from hotloop.torch._sharded.linear_loss import linear_cross_entropy
from hotloop.torch._sharded.ranks import my_part

__all__ = [
    "ShardedEmbedding",
    "ShardedEmbeddingTables",
    "ShardedIndex",
    "ShardedTable",
    "contingencies",
    "cross_entropy",
    "curve_fit",
    "linear_cross_entropy",
    "load_balance_loss",
    "minimize",
    "my_part",
    "solve",
]

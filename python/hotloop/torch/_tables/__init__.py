"""A recommender's embedding tables, with the optimiser inside.

module      EmbeddingTables: its options, and where its tensors are
step        its forward and backward passes
saving      its state dict
store       the memory of the tables and their states
"""

from hotloop.torch._tables.module import EmbeddingTables

__all__ = ["EmbeddingTables"]

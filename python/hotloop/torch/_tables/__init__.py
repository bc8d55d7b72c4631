"""A recommender's embedding tables, with the optimiser inside.

module      EmbeddingTables: its options, its passes and its state dict
store       the memory of the tables and their states
"""

from hotloop.torch._tables.module import EmbeddingTables

__all__ = ["EmbeddingTables"]

"""Gives a Hugging Face causal language model a loss that never holds its logits."""

from hotloop.transformers._patch import patch, unpatch

__all__ = ["patch", "unpatch"]

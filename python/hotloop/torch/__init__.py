"""Differentiable forms, for PyTorch. They work in CUDA graphs and under torch.compile."""

from hotloop.torch._sparse import sparse_solve

__all__ = ["sparse_solve"]

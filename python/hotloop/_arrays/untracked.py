"""The warning for a tensor that autograd follows into a call that autograd cannot see.

The result of such a call counts as a constant, so a gradient through it is wrong with no error.
"""

import sys
import warnings
from typing import Any

from hotloop import _core

# By the start of an operation's name. The first that fits is taken.
_DIFFERENTIABLE_FORMS = {
    "rows.gather": "hotloop.torch.Embedding, or torch.index_select",
    "rows.bag_tables": "hotloop.torch.EmbeddingTables",
    "rows.bag": "hotloop.torch.EmbeddingBag",
    "rows.scatter_add": "torch.Tensor.index_add",
    "rows.scatter": "torch.Tensor.index_copy",
    "loss.load_balance": "hotloop.torch.load_balance_loss",
    "loss.tally_experts": "hotloop.distributed.load_balance_loss",
    "loss.balance_of_tallies": "hotloop.distributed.load_balance_loss",
    "loss.summarize_shard": "hotloop.distributed.cross_entropy",
    "loss.merge_summaries": "hotloop.distributed.cross_entropy",
    "loss.shard_gradient": "hotloop.distributed.cross_entropy",
    "loss.": "hotloop.torch.cross_entropy",
    "fit.": "hotloop.torch.curve_fit",
    "sparse.": "hotloop.torch.sparse_solve",
    "match.warp": "hotloop.torch.warp",
    "match.vote": "hotloop.torch.vote",
    "lbfgs.minimize": "hotloop.torch.minimize",
}

# These give only integers, or leave PyTorch altogether, so no gradient is lost.
_HARMLESS_OPERATIONS = frozenset(
    ("to_host", "to_device", "sparse.analyze", "match.histogram", "match.smooth", "match.coverage")
)


def warn_if_tracked(operation: str, name: str, tensor: Any) -> bool:
    """Returns whether it warned."""
    # A mask only selects, and an objective's value is usually what autograd has just worked on.
    if operation in _HARMLESS_OPERATIONS or name.endswith("mask") or "objective" in name:
        return False
    torch = sys.modules["torch"]
    backward = tensor.requires_grad and torch.is_grad_enabled()
    if not backward and torch.autograd.forward_ad.unpack_dual(tensor).tangent is None:
        return False
    forms = (form for start, form in _DIFFERENTIABLE_FORMS.items() if operation.startswith(start))
    advice = next(
        (f"For a gradient, use {form}" for form in forms), "It has no differentiable form"
    )
    warnings.warn(
        f"{operation}: autograd tracks {name} but does not record this call, so gradients will "
        f"leave the call out. {advice}. If none is wanted, detach {name} or use torch.no_grad().",
        UserWarning,
        stacklevel=_core.callers_level(),
    )
    return True

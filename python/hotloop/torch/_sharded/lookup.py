"""An embedding whose table or ids are DTensors."""

import torch
from torch import Tensor

from hotloop.torch._common import eager
from hotloop.torch._lookup import gather_operator
from hotloop.torch._sharded.mesh import Mesh


@eager
def embedding(ids: Tensor, table: Tensor, padding: int) -> Tensor:
    """A rank looks up the rows that it has, and gives zeros for the others'."""
    mesh, (length, dim) = Mesh("torch.Embedding", ids, table), table.shape
    rows, columns = mesh.last_split(table, 0), mesh.splits(table, range(1, 2))
    asked = mesh.splits(ids, range(ids.dim()))
    tokens = {place: axis for place, axis in asked.items() if place not in rows | columns}
    own_ids, own = mesh.local(ids, tokens), mesh.local(table, rows | columns, list(tokens))
    if rows:
        first, own_ids = mesh.own_range(rows, length)[0], own_ids.long()
        is_own = (own_ids >= first) & (own_ids < first + len(own))
        # A bad id stays out of range, on every rank.
        others = torch.where(own_ids < 0, length, own_ids.where(own_ids >= length, -1))
        own_ids = torch.where(is_own, own_ids - first, others)
        padding = padding - first if first <= padding < first + len(own) else -1
    found = mesh.summed(gather_operator(own, own_ids, not rows, padding, False), list(rows))
    across = dict.fromkeys(columns, ids.dim())
    return mesh.respread(mesh.spread(found, tokens | across, (*ids.shape, dim)), asked | across)

"""A forward-mode tangent is refused, where it would otherwise be dropped."""

import pytest
import torch
from torch.autograd import forward_ad

from hotloop import distributed, sparse


def dual(tensor):
    return forward_ad.make_dual(tensor, torch.ones_like(tensor))


def refused():
    """The ranks that had no tangent get a RuntimeError, of which NotImplementedError is a kind."""
    return pytest.raises(RuntimeError, match="forward-mode derivatives are not supported")


def test_the_losses_refuse_a_tangent_in_either_pass(world):
    x, targets = torch.rand(3, 4, requires_grad=True), torch.arange(3)
    classes = {"first_class": 4 * world.rank, "classes": 4 * world.size}
    for loss in (
        lambda x: distributed.cross_entropy(x, targets, **classes),
        lambda x: distributed.load_balance_loss(x, targets[:, None]),
    ):
        value = loss(x)
        with forward_ad.dual_level():
            with refused():
                torch.compile(loss, backend="aot_eager")(dual(x.detach()))
            with refused():
                value.backward(dual(torch.ones(())))


def test_what_one_rank_asks_of_a_backward_pass_is_refused_on_all(world):
    module, ids, upstream = distributed.ShardedEmbedding(8, 2), torch.arange(8), torch.ones(8, 2)
    with forward_ad.dual_level(), refused():
        module(ids).backward(dual(upstream) if world.last else upstream)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(module(ids), module.weight, upstream, create_graph=world.last)


def test_tables_and_batches_refuse_a_tangent(world):
    ones, ids = torch.ones(1, 1), torch.tensor([0])
    table, plan = distributed.ShardedTable(ones.clone()), sparse.analyze([0, 1], [0], [1.0])
    for call in (
        lambda x: distributed.ShardedTable(x).gather(ids),
        lambda x: table.gather(ids, out=x),
        lambda x: table.scatter(ids, x),
        lambda x: table.scatter_add(ids, x),
        lambda x: table.scatter_add(ids, ones, weights=x[0]),
        lambda x: distributed.solve(plan, x, ones),
        lambda x: distributed.solve(plan, ones, x),
        lambda x: distributed.minimize(lambda z: (z.square().sum(1), 2 * z), x),
    ):
        with forward_ad.dual_level(), refused():
            call(dual(ones.clone()) if world.last else ones.clone())

"""A recommender's tables spread over ranks, against one process that has all the samples."""

import pytest
import torch
from torch.distributed import checkpoint

from hotloop.distributed import ShardedEmbeddingTables
from hotloop.torch import EmbeddingTables

SHAPES, FEATURES, SAMPLES = [(40, 8), (3, 4), (90, 16)], [0, 2, 1, 0], 27


def batches(world):
    """The whole batch, this rank's, and which of the whole one's ids those are."""
    lengths = torch.randint(30, (len(FEATURES), SAMPLES))
    limits = torch.tensor([SHAPES[each][0] for each in FEATURES]).repeat_interleave(lengths.sum(1))
    ids, is_own = (
        (torch.rand(len(limits)) * limits).long(),
        torch.zeros_like(lengths, dtype=torch.bool),
    )
    is_own[:, world.part(SAMPLES)] = True
    own = is_own.flatten().repeat_interleave(lengths.flatten())
    all_ends, own_ends = (
        torch.nn.functional.pad(each.cumsum(0), (1, 0))
        for each in (lengths.flatten(), lengths[is_own])
    )
    return (ids, all_ends), (ids[own], own_ends), own


@pytest.mark.parametrize(
    ("options", "owners", "weighted"),
    [
        ({"mode": "mean"}, None, False),
        ({"optimizer": "adam", "dtype": torch.bfloat16}, None, True),
        ({"optimizer": "sgd"}, [0, 0, 0], True),
    ],
)
def test_the_ranks_have_one_processs_bits(world, options, owners, weighted):
    whole = EmbeddingTables(SHAPES, features=FEATURES, **options)
    sharded = ShardedEmbeddingTables(SHAPES, features=FEATURES, owners=owners, **options)
    part = world.part(SAMPLES)
    for _ in range(3):
        everyones, ours, own = batches(world)
        weights = torch.rand(len(own)).requires_grad_() if weighted else None
        own_weights = weights.detach()[own].requires_grad_() if weighted else None
        expected, got = whole(*everyones, weights), sharded(*ours, own_weights)
        upstream = torch.randn_like(expected)
        expected.backward(upstream)
        got.backward(upstream[part])
        assert torch.equal(got, expected[part])
        assert not weighted or torch.equal(own_weights.grad, weights.grad[own])
    for name, tensor in sharded.state_dict().items():
        assert torch.equal(tensor, whole.state_dict()[name]), name
    assert [len(each) > 0 for each in sharded.weights] == [
        each == world.rank for each in sharded.owners
    ]


def test_a_checkpoint_loads_with_other_owners(world, tmp_path):
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    folder = [tmp_path]
    torch.distributed.broadcast_object_list(folder)
    saved = ShardedEmbeddingTables(SHAPES, features=FEATURES, seed=4)
    loaded = ShardedEmbeddingTables(SHAPES, features=FEATURES, owners=[world.size - 1] * 3)
    ours = batches(world)[1]
    saved(*ours).sum().backward()
    checkpoint.save(get_model_state_dict(saved), checkpoint_id=folder[0])
    checkpoint.load(state := get_model_state_dict(loaded), checkpoint_id=folder[0])
    set_model_state_dict(loaded, state)
    for tables in (saved, loaded):
        tables(*ours).sum().backward()
    assert torch.equal(saved(*ours), loaded(*ours))


def test_it_works_inside_a_data_parallel_model(world):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tables, self.top = (
                ShardedEmbeddingTables(SHAPES, features=FEATURES),
                torch.nn.Linear(36, 1),
            )

        def forward(self, *batch):
            return self.top(self.tables(*batch)).sum()

    model = torch.nn.parallel.DistributedDataParallel(Model())
    for _ in range(2):
        model(*batches(world)[1]).backward()
    assert int(model.module.tables.step) == 2


@pytest.mark.parametrize("mistake", ["id", "offsets"])
def test_one_ranks_mistake_is_an_error_on_all_and_changes_nothing(world, mistake):
    tables = ShardedEmbeddingTables(SHAPES, features=FEATURES)
    before, (ids, offsets) = [each.clone() for each in tables.weights], batches(world)[1]
    if world.last:
        (ids if mistake == "id" else offsets)[1] = 10_000
    with pytest.raises(IndexError, match=r"ids\[1\] is 10000" if mistake == "id" else "never fall"):
        tables(ids, offsets)
    assert all(map(torch.equal, tables.weights, before))

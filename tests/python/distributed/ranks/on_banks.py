"""A sharded index equals one process's."""

import numpy as np
import pytest
import torch

from hotloop import distributed, match


@pytest.mark.parametrize("metric", ["l2", "dot", "cosine"])
@pytest.mark.parametrize("count", [0, 2, 3000])
def test_each_ranks_queries_find_what_one_index_does(world, metric, count):
    random = np.random.default_rng(0)
    # Small integers tie often, and across the ranks.
    vectors = torch.tensor(random.integers(-3, 4, (count, 4)), device=world.device)
    allowed = torch.tensor(random.random(count) < 0.8, device=world.device)
    queries = torch.tensor(random.integers(-3, 4, (9, 2, 4)), device=world.device)
    queries = queries[world.rank : 4 * world.rank + (world.size == 1)]
    index = distributed.ShardedIndex(vectors[distributed.my_part(count)], metric=metric)
    assert (len(index), index.part) == (count, distributed.my_part(count))
    got = index.search(queries, 20, allowed=allowed[index.part])
    expected = match.Index(vectors, metric=metric).search(queries, 20, allowed=allowed)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_a_bad_argument_on_one_rank_raises_on_all(world):
    index = distributed.ShardedIndex(torch.eye(3, device=world.device))
    with pytest.raises(ValueError, match="the index's width, 3"):
        index.search(torch.ones(2, 4 if world.last else 3, device=world.device))
    if world.size > 1:
        with pytest.raises(ValueError, match="called something else"):
            index.search(torch.ones(2, 3, device=world.device), 1 + world.rank)

"""The losses and the embedding on DTensors, against the same calls on whole tensors."""

from functools import partial

import pytest

import hotloop

# How each of up to two mesh axes splits the data's first two axes, or the classes.
LAYOUTS = [
    (),
    ("batch",),
    ("time",),
    ("classes",),
    ("batch", "classes"),
    ("time", "batch"),
    ("classes", "classes"),
]


class Spreader:
    def __init__(self, torch, world, layout):
        from torch.distributed import tensor

        shape = (2, world.size // 2) if len(layout) == 2 else (world.size,)
        self.torch, self.api, self.layout = torch, tensor, layout or ("none",)
        self.mesh = meshes(torch, world, shape)

    def __call__(self, whole, **axes):
        places = [
            self.api.Shard(axes[n]) if n in axes else self.api.Replicate() for n in self.layout
        ]
        copies = self.api.DTensor.from_local(whole.detach(), self.mesh)
        return copies.redistribute(placements=places).detach().requires_grad_(whole.requires_grad)

    def tokens(self, whole, **more):
        return self(whole, batch=0, time=1, **more)

    def check(self, function, wholes, spread):
        results = []
        for given in (wholes, spread):
            found = function(*given)
            found = [
                each
                for each in (found if isinstance(found, tuple) else [found])
                if each is not None
            ]
            found = [each.full_tensor() if given is spread else each for each in found]
            total = sum(each.sin().sum() for each in found if each.requires_grad)
            gradients = self.torch.autograd.grad(total, [a for a in given if a.requires_grad])
            results.append(
                found + [g.full_tensor() if hasattr(g, "placements") else g for g in gradients]
            )
        self.torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def meshes(torch, world, shape, made={}):  # noqa: B006
    if shape not in made:
        with torch.device("cpu"):
            made[shape] = torch.distributed.init_device_mesh(world.device, shape)
    return made[shape]


@pytest.fixture(params=LAYOUTS, ids="-".join)
def spread(request, torch, world):
    if torch.__version__ < "2.5" or (len(request.param) == 2 and world.size % 2):
        pytest.skip("it needs PyTorch 2.5, and for two axes an even number of ranks")
    if world.on_gpu and torch.distributed.get_backend() == "gloo":
        pytest.skip("DTensor's collectives on a GPU need NCCL")
    return Spreader(torch, world, request.param)


@pytest.fixture
def ht():
    import hotloop.torch

    return hotloop.torch


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(torch, ht, spread, reduction):
    logits, targets = torch.randn(3, 5, 11, requires_grad=True), torch.randint(11, (3, 5))
    factors, weight, soft = (
        torch.rand(3, 5),
        torch.rand(11),
        torch.rand(3, 5, 11, requires_grad=True),
    )
    targets[0, :4] = -100

    def loss(logits, targets, factors):
        options = {"weight": weight, "label_smoothing": 0.1, "reduction": reduction}
        return ht.cross_entropy(logits, targets, token_weight=factors, **options)

    split = spread.tokens(logits, classes=2)
    spread.check(loss, (logits, targets, factors), (split, spread.tokens(targets), factors))
    spread.check(
        loss, (logits, soft, factors), (split, spread.tokens(soft, classes=2), spread(factors))
    )


def test_the_losses_of_a_linear_layer(torch, ht, spread):
    hidden, weight, bias = (torch.randn(s, requires_grad=True) for s in ((3, 5, 4), (11, 4), (11,)))
    targets, teacher = torch.randint(11, (3, 5)), (torch.randn(3, 5, 2), torch.randn(11, 2))
    targets[1] = -100
    layer = spread.tokens(hidden), spread(weight, classes=0)
    wholes, parts = (hidden, weight, targets, bias), (*layer, targets, spread(bias, classes=0))
    spread.check(ht.linear_cross_entropy, wholes, parts)
    spread.check(partial(ht.linear_cross_entropy, reduction="none"), wholes, parts)
    spread.check(partial(ht.linear_log_probs, entropy=True), wholes, parts)
    # As in sequence parallelism, where one mesh axis splits both the tokens and the classes.
    spread.check(ht.linear_cross_entropy, wholes, (spread(hidden, classes=1), *parts[1:]))
    divergence = partial(ht.linear_divergence, mask=targets >= 0, beta=0.5)
    spread.check(
        divergence, (hidden, weight, *teacher), (*layer, spread.tokens(teacher[0]), teacher[1])
    )


def test_the_routers_losses(torch, ht, spread):
    logits, experts = torch.rand(7, 4, requires_grad=True), torch.randint(4, (7, 2))
    split = spread(logits, batch=0, classes=1)
    spread.check(partial(ht.router_loss, k=2), [logits], [split])
    spread.check(ht.load_balance_loss, (logits, experts), (split, spread(experts, batch=0)))


@pytest.mark.parametrize("axis", [0, 1])
def test_embedding(torch, ht, spread, axis):
    table, ids = torch.randn(9, 5, requires_grad=True), torch.randint(9, (3, 5))
    ids[0, 0], split = 7, spread(table, classes=axis)
    look_up = partial(ht.functional.embedding, padding_idx=7)
    for given in (ids, spread.tokens(ids), spread(ids, classes=0)):
        spread.check(look_up, (ids, table), (given, split))


@pytest.mark.parametrize("bad", [9, -1])
def test_every_rank_reports_a_bad_id_or_target(torch, ht, spread, bad):
    ids = torch.tensor([[0, 1], [2, bad]])
    for call in (
        lambda: ht.functional.embedding(ids, spread(torch.ones(9, 2), classes=0)),
        lambda: ht.cross_entropy(spread.tokens(torch.ones(2, 2, 9), classes=2), spread.tokens(ids)),
    ):
        with pytest.raises(IndexError, match="out of range"):
            call(), hotloop.synchronize()


def test_a_model_that_pytorch_has_parallelised(torch, ht, spread):
    from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

    module, ids = ht.Embedding(9, 4), torch.randint(9, (2, 6))
    if spread.layout == ("classes",):
        wanted = module(ids)
        torch.testing.assert_close(
            parallelize_module(
                module, spread.mesh, RowwiseParallel(input_layouts=spread.api.Replicate())
            )(ids),
            wanted,
        )
    with pytest.raises(NotImplementedError, match="DTensors take no"):
        ht.functional.embedding(ids, spread(torch.ones(9, 4)), sparse=True)

"""Graph layers against PyTorch and PyTorch Geometric, and expert layers against plain indexing.

HOTLOOP_TEST_GRAPH may name a file with two node numbers on each line, such as Cora's `cora.cites`.
"""

import os
from functools import partial

import numpy as np
import pytest

import hotloop

pytestmark = pytest.mark.torch

REDUCTIONS = ["sum", "mean", "max", "min"]


@pytest.fixture
def ht():
    import hotloop.torch

    return hotloop.torch


def assert_same_passes(torch, ours, theirs, leaves, tolerance=1e-10):
    got, expected = ours(), theirs()
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(
        [got, *torch.autograd.grad(got, leaves, upstream)],
        [expected, *torch.autograd.grad(expected, leaves, upstream)],
        rtol=tolerance,
        atol=tolerance,
    )


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("row", "heads"), [((), ()), ((6,), ()), ((3, 2, 2), (3,)), ((5,), (5,))])
def test_aggregate_equals_scatter_reduce(torch, ht, device, reduce, row, heads):
    with torch.device(device):
        index, senders = torch.randint(9, (2, 400))
        # Whole numbers tie. None is 0, which PyTorch would take for a tie with its start.
        source, weights = (
            (2.0 * torch.randint(-2, 2, shape) + 1).double().requires_grad_()
            for shape in ((9, *row), (400, *heads))
        )

    def plain():
        terms = source[senders] * weights.view(*weights.shape, *[1] * (len(row) - len(heads)))
        places = index.view(-1, *[1] * len(row)).expand_as(terms)
        name = reduce.replace("m", "am", 1) if reduce in ("max", "min") else reduce
        return terms.new_zeros(11, *row).scatter_reduce(0, places, terms, name, include_self=False)

    ours = partial(
        ht.aggregate, source, index, 11, reduce=reduce, source_ids=senders, weights=weights
    )
    assert_same_passes(torch, ours, plain, [source, weights])


@pytest.mark.parametrize(("heads", "width"), [(1, 1), (19, 1), (2, 3), (2, 9)])
def test_each_of_many_edges_gets_its_weights_gradient(torch, ht, device, heads, width):
    with torch.device(device):
        index, senders = torch.randint(-1, 50, (20_000,)), torch.randint(50, (20_000,))
        source = torch.randn(50, heads, width, dtype=torch.float64)
        weights = torch.randn(20_000, heads, dtype=torch.float64, requires_grad=True)

    def plain():
        terms = (source[senders] * weights[..., None])[index >= 0]
        return torch.zeros_like(source).index_add(0, index[index >= 0], terms)

    ours = partial(ht.aggregate, source, index, 50, source_ids=senders, weights=weights)
    assert_same_passes(torch, ours, plain, [weights])


def test_sums_means_and_the_softmax_have_second_derivatives(torch, ht, device):
    with torch.device(device):
        index, senders = torch.randint(-1, 4, (12,)), torch.randint(3, (12,))
        source, weights = (
            torch.randn(shape, dtype=torch.float64, requires_grad=True)
            for shape in ((3, 2, 2), (12, 2))
        )
    for reduce in ("sum", "mean"):
        function = partial(ht.aggregate, index=index, size=5, reduce=reduce)
        assert torch.autograd.gradgradcheck(
            lambda s, w, f=function: f(s, source_ids=senders, weights=w), (source, weights)
        )
        assert torch.autograd.gradgradcheck(function, (weights,))
    softmax = partial(ht.segment_softmax, index=index, size=5)
    assert torch.autograd.gradcheck(softmax, (weights,))
    assert torch.autograd.gradgradcheck(softmax, (weights,))


def test_edges_can_be_padded_and_the_size_be_a_tensor(torch, ht, device):
    senders, index = torch.tensor([[1, -1, 0], [0, -1, 1]], device=device)
    x = torch.tensor([3.0, 5.0], device=device, requires_grad=True)
    out = ht.aggregate(x, index, index.max() + 1, source_ids=senders, reduce="max")
    assert out.tolist() == [5, 3]
    assert torch.autograd.grad(out, x, out)[0].tolist() == [3, 5]


def graph_of(torch, device):
    """Both directions of each edge, a loop at each node, and the number of nodes."""
    if path := os.environ.get("HOTLOOP_TEST_GRAPH"):
        pairs = torch.tensor(np.loadtxt(path, np.int64)).unique(return_inverse=True)[1].T
    else:
        pairs = (torch.rand(2, 3000) ** 4 * 600).long()
    nodes = int(pairs.max()) + 1
    edges = torch.cat([pairs, pairs.flip(0), torch.arange(nodes).expand(2, -1)], 1).unique(dim=1)
    return *edges[:, torch.randperm(edges.shape[1])].to(device), nodes


@pytest.mark.parametrize("name", ["GCNConv", "GATConv"])
def test_a_layer_equals_pytorch_geometrics(torch, ht, device, name):
    layers = pytest.importorskip("torch_geometric.nn")
    senders, receivers, nodes = graph_of(torch, device)
    layer = getattr(layers, name)(20, 8, **{"heads": 4} if name == "GATConv" else {}).to(device)
    x = torch.randn(nodes, 20, device=device, requires_grad=True)

    def ours():
        h = layer.lin(x)
        if name == "GCNConv":
            scale = ht.aggregate(x.new_ones(len(senders)), receivers, nodes).rsqrt()
            weights = scale[senders] * scale[receivers]
        else:
            h = h.view(nodes, 4, 8)
            scores = (h * layer.att_src).sum(2)[senders] + (h * layer.att_dst).sum(2)[receivers]
            weights = ht.segment_softmax(
                torch.nn.functional.leaky_relu(scores, 0.2), receivers, nodes
            )
        return (
            ht.aggregate(h, receivers, nodes, source_ids=senders, weights=weights).flatten(1)
            + layer.bias
        )

    theirs = partial(layer, x, torch.stack([senders, receivers]))
    assert_same_passes(torch, ours, theirs, [x, *layer.parameters()], 2e-4)


def expert_layer(torch, ht, x, experts, gates, scales):
    sent = ht.dispatch(x, experts, len(scales))
    rows = torch.arange(experts.numel(), device=x.device)
    owners = torch.searchsorted(sent.offsets[1:-1].long(), rows, right=True)
    return ht.combine((sent.rows * scales[owners])[:, 1:], sent, gates)


def test_an_expert_layer_equals_plain_indexing(torch, ht, device):
    with torch.device(device):
        experts = torch.randint(-1, 5, (30, 3))
        x, gates, scales = leaves = [
            torch.randn(shape, dtype=torch.float64, requires_grad=True)
            for shape in ((30, 7), (30, 3), (5, 7))
        ]
    assert_same_passes(
        torch,
        lambda: expert_layer(torch, ht, x, experts, gates, scales),
        lambda: ((gates * (experts >= 0))[..., None] * x[:, None] * scales[experts]).sum(1)[:, 1:],
        leaves,
    )
    sent = ht.dispatch(x, experts, 5)
    assert sent.offsets.diff().tolist() == experts[experts >= 0].bincount().tolist()
    assert not sent.rows[sent.offsets[-1] :].any()


def test_all_work_compiled_and_in_a_graph(torch, ht, device):
    with torch.device(device):
        experts, (index, senders) = torch.randint(-1, 5, (30, 3)), torch.randint(30, (2, 99))
        leaves = [
            torch.randn(shape, requires_grad=True) for shape in ((30, 7), (30, 3), (5, 7), (99, 2))
        ]

    def layers(x, gates, scales, scores):
        h = expert_layer(torch, ht, x, experts, gates, scales).reshape(30, 2, 3)
        weights = ht.segment_softmax(scores, index, 30)
        return sum(
            ht.aggregate(h, index, 30, reduce=each, source_ids=senders, weights=weights)
            for each in REDUCTIONS
        )

    compiled = torch.compile(layers, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_passes(torch, partial(compiled, *leaves), partial(layers, *leaves), leaves, 1e-6)
    if device == "cuda":
        leaves = [each.detach().requires_grad_() for each in leaves]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = torch.autograd.grad(layers(*leaves).sum(), leaves)
        graph.replay()
        torch.testing.assert_close(got, torch.autograd.grad(layers(*leaves).sum(), leaves))


def test_bad_arguments_are_refused(torch, ht, device):
    x, index = torch.ones(4, 2, 3, device=device), torch.arange(4, device=device)
    sent = ht.dispatch(x[:, 0], index[:, None], 4)
    for work, error, words in (
        (lambda: ht.aggregate(x, index, 3), IndexError, r"index\[3\] is 3"),
        (lambda: ht.aggregate(x, index, -1), ValueError, "size must be"),
        (lambda: ht.aggregate(x, index[:3], 4), ValueError, "a row for each of the 3 edges"),
        (lambda: ht.aggregate(x, index, 4, reduce="prod"), ValueError, "reduce must be"),
        (lambda: ht.aggregate(x, index, 4, weights=x[:, 0]), ValueError, "3 heads"),
        (lambda: ht.segment_softmax(x, index, 2), IndexError, r"index\[2\] is 2"),
        (lambda: ht.dispatch(x[:, 0], index[:, None], 3), IndexError, r"experts\[3\] is 3"),
        (lambda: ht.dispatch(x, index, 4), ValueError, r"expected x \[T, H\]"),
        (lambda: ht.combine(x[:3, 0], sent), ValueError, r"must have shape \[4, H\]"),
        (lambda: ht.combine(x[:, 0], sent, x[:, 0]), ValueError, "gates must have shape"),
    ):
        with pytest.raises(error, match=words):
            work(), hotloop.synchronize()

import pytest

import hotloop

pytestmark = pytest.mark.torch


@pytest.fixture
def ht():
    import hotloop.torch

    return hotloop.torch


def twins(torch, ht, name, device, **options):
    """Ours in float32, and PyTorch's in float64 on the CPU, through a state dict."""
    theirs = getattr(torch.nn, name)(50, 12, **options)
    torch.nn.init.normal_(theirs.weight)  # The padding row too.
    ours = getattr(ht, name)(50, 12, device=device, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs.double()


def assert_close(torch, got, wanted):
    assert got.layout == wanted.layout
    torch.testing.assert_close(
        got.to_dense().cpu().double(), wanted.to_dense(), rtol=1e-5, atol=1e-5
    )


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("padding_idx", [None, 0, -3])
@pytest.mark.parametrize("shape", [(1,), (0,), (40, 7)])
def test_embedding_equals_torchs(torch, ht, device, sparse, padding_idx, shape):
    ours, theirs = twins(torch, ht, "Embedding", device, sparse=sparse, padding_idx=padding_idx)
    ids, upstream = torch.randint(50, shape), torch.randn(*shape, 12)
    got, wanted = ours(ids.to(device)), theirs(ids)
    assert torch.equal(got.cpu(), wanted.float())
    got.backward(upstream.to(device))
    wanted.backward(upstream.double())
    assert_close(torch, ours.weight.grad, theirs.weight.grad)


@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize("form", ["matrix", "offsets", "last offset"])
@pytest.mark.parametrize(
    ("mode", "sparse", "weighted"),
    [
        ("sum", False, True),
        ("sum", True, True),
        ("mean", False, False),
        ("mean", True, False),
        ("max", False, False),
    ],
)
def test_embedding_bag_equals_torchs(torch, ht, device, padding_idx, form, mode, sparse, weighted):
    options = {"mode": mode, "sparse": sparse, "padding_idx": padding_idx}
    modules = twins(
        torch, ht, "EmbeddingBag", device, include_last_offset=form == "last offset", **options
    )
    ids = torch.randint(9, (30, 10), dtype=torch.int32)
    ids[0] = 2
    offsets = None
    if form != "matrix":
        ids = ids.flatten()
        offsets = torch.tensor([0, 10, 10, 11, 250, 300][: 5 + (form == "last offset")]).int()
    weights, upstream = torch.randn(ids.shape), torch.randn(30 if offsets is None else 5, 12)
    results = []
    for module in modules:
        like = module.weight
        factors = weights.to(like, copy=True).requires_grad_() if weighted else None
        out = module(*(x if x is None else x.to(like.device) for x in (ids, offsets)), factors)
        out.backward(upstream.to(like))
        results.append([out, like.grad, *([factors.grad] if weighted else [])])
    for got, wanted in zip(*results, strict=True):
        assert_close(torch, got, wanted)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_no_bags_and_no_ids(torch, ht, device, mode):
    module = ht.EmbeddingBag(5, 3, mode=mode, device=device)
    for ids, offsets in (([], []), ([], [0, 0])):
        out = module(*(torch.tensor(x, dtype=torch.int64, device=device) for x in (ids, offsets)))
        out.sum().backward()
        assert out.tolist() == [[0, 0, 0]] * len(offsets)
        assert not module.weight.grad.any()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_training_steps_repeat_bit_for_bit(torch, ht, device, name, sparse):
    ids = (torch.rand(500, 40, device=device) ** 8 * 100).long()

    def trained():
        torch.manual_seed(1)
        module = getattr(ht, name)(100, 32, sparse=sparse, device=device)
        module(ids).sin().sum().backward()
        torch.optim.SGD(module.parameters(), 0.1).step()
        return module.weight

    assert all(torch.equal(trained(), trained()) for _ in range(3))


def test_a_sparse_gradient_names_only_rows_in_use(torch, ht, device):
    table = torch.ones(1, 2, device=device).expand(3 * 10**9, 2)
    options = {"freeze": False, "sparse": True, "padding_idx": 1, "include_last_offset": True}
    module = ht.EmbeddingBag.from_pretrained(table, **options)
    ids, offsets = (torch.tensor(x, device=device).int() for x in ([7, 1, 5, 3], [0, 3]))
    gradient = torch.autograd.grad(module(ids, offsets).sum(), module.weight)[0].coalesce()
    assert gradient.indices().tolist() == [[5, 7]]
    assert gradient.values().tolist() == [[0.5, 0.5]] * 2


@pytest.mark.parametrize(("dim", "dtype"), [(3, "float32"), (131, "bfloat16"), (1025, "float64")])
@pytest.mark.parametrize("rows", [5, 900])
def test_a_rows_first_entry_has_its_sum_and_the_others_zeros(torch, ht, device, rows, dim, dtype):
    there = {"device": device, "dtype": getattr(torch, dtype)}
    module = ht.Embedding(rows, dim, padding_idx=2, sparse=True, **there)
    ids = torch.randint(rows, (1000,), device=device)
    upstream = torch.randint(1, 4, (1000, dim), **there)
    out = module(ids)
    torch.full_like(upstream, torch.nan)  # The gradient is likely to get this memory.
    gradient = torch.autograd.grad(out, module.weight, upstream)[0]
    keys, values = gradient._indices()[0], gradient._values()
    sums = torch.zeros(rows, dim, device=device).index_add_(0, ids, upstream.float())
    is_first = keys.diff(prepend=keys.new_tensor([-1])) != 0
    assert torch.equal(values, (sums[keys] * is_first[:, None]).to(**there))


def test_a_bfloat16_gradient_is_rounded_once(torch, ht, device):
    module = ht.Embedding(2, 4, dtype=torch.bfloat16, device=device)
    module(torch.zeros(1000, dtype=torch.int64, device=device)).sum().backward()
    assert module.weight.grad.tolist() == [[1000] * 4, [0] * 4]


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_rows_can_be_shortened_and_gradients_divided_by_their_counts(torch, ht, device, name):
    module = getattr(ht, name)(3, 2, max_norm=1.0, scale_grad_by_freq=True, device=device)
    torch.nn.init.constant_(module.weight, 3)
    module(torch.tensor([[0], [2], [0]], device=device)).sum().backward()
    assert module.weight.norm(dim=1).tolist() == pytest.approx([1, 18**0.5, 1])
    assert module.weight.grad[:, 0].tolist() == [1, 0, 1]


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_ids_must_be_integers(torch, ht, name):
    module = getattr(ht, name).from_pretrained(torch.eye(3))
    assert module(torch.tensor([[1]])).flatten().tolist() == [0, 1, 0]
    with pytest.raises(TypeError, match="must be int32 or int64"):
        module(torch.zeros(1, 1))


@pytest.mark.parametrize("bad", [-1, 3])
@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_as_in_torch_a_negative_id_is_an_error(torch, ht, device, name, bad):
    module = getattr(ht, name)(3, 2, device=device, sparse=True)

    def step():
        module(torch.tensor([[0, bad]], device=device)).sum().backward()
        module.weight.grad.to_dense()
        hotloop.synchronize()

    with pytest.raises(IndexError, match=rf"ids\[1\] is {bad}, out of range for 3 rows"):
        step()


@pytest.mark.usefixtures("gpu")
def test_the_warning_of_an_earlier_bad_id_names_the_users_line(torch, ht):
    table, ids = torch.ones(3, 2, device="cuda"), torch.tensor([0, 3], device="cuda")
    module = ht.Embedding.from_pretrained(table)
    module.forward(ids)
    torch.cuda.synchronize()
    with pytest.warns(RuntimeWarning, match="an earlier rows.gather") as caught:
        module.forward(ids[:1])
    assert caught[0].filename == __file__
    with pytest.raises(IndexError):
        hotloop.synchronize()


def test_bad_offsets_leave_the_device_usable(torch, ht, device):
    module = ht.EmbeddingBag(3, 2, device=device)

    def step(starts):
        ids, offsets = torch.tensor([[0, 1], starts], device=device)
        module(ids, offsets).sum().backward()
        hotloop.synchronize()

    with pytest.raises(IndexError, match=r"offsets\[1\] is -1000000000000"):
        step([0, -(10**12)])
    with pytest.raises(IndexError, match=r"offsets\[0\] is 1, but offsets must start at 0"):
        step([1, 2])
    with pytest.raises(ValueError, match="a tensor of offsets"):
        module(torch.tensor([0, 1], device=device))


def test_opcheck(torch, ht, device):
    with torch.device(device):
        table, weights = torch.randn(5, 3, requires_grad=True), torch.randn(4, requires_grad=True)
        ids, offsets = torch.tensor([4, 0, 4, 1]), torch.tensor([0, 3, 4])
    operators = torch.ops.hotloop
    torch.library.opcheck(operators.embedding, (table, ids, True, 1, False))
    for given, mode in ((weights, "sum"), (None, "max")):
        arguments = table, ids, offsets, given, mode, mode == "max", 1, False
        torch.library.opcheck(operators.embedding_bag, arguments)
        torch.library.opcheck(operators.embedding_bag, (*arguments, True))


def model_of(torch, ht, device, sparse=False):
    with torch.device(device):
        single = ht.Embedding(20, 8, padding_idx=1, sparse=sparse)
        total, mean = (ht.EmbeddingBag(20, 8, mode=mode, sparse=sparse) for mode in ("sum", "mean"))
        greatest, offsets = ht.EmbeddingBag(20, 8, mode="max"), torch.tensor([0, 2, 2])

    def model(ids):
        rows = single(ids)
        pooled = total(ids, None, rows[..., 0]).sum(0) + mean(ids.flatten(), offsets)
        return (pooled * greatest(ids).sum(0)).sum() + rows.square().sum()

    return model, [each.weight for each in (single, total, mean, greatest)]


@pytest.mark.parametrize("sparse", [False, True])
def test_they_compile(torch, ht, device, sparse):
    model, tables = model_of(torch, ht, device, sparse)
    compiled = torch.compile(
        model, fullgraph=not sparse, backend="aot_eager" if sparse else "inductor"
    )
    for length in (5, 7):
        ids = torch.randint(20, (6, length), device=device)
        got, wanted = (torch.autograd.grad(each(ids), tables) for each in (compiled, model))
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("sparse", [False, True])
def test_they_are_captured_with_their_backward_passes(torch, ht, sparse):
    with torch.cuda.stream(torch.cuda.Stream()):
        model, tables = model_of(torch, ht, "cuda", sparse)
        ids, graph = torch.randint(20, (6, 5), device="cuda"), torch.cuda.CUDAGraph()
        torch.autograd.grad(model(ids), tables)
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            captured = torch.autograd.grad(model(ids), tables)
        ids.random_(20)
        graph.replay()
        for got, wanted in zip(captured, torch.autograd.grad(model(ids), tables), strict=True):
            assert torch.equal(got.to_dense(), wanted.to_dense())

"""EmbeddingTables against PyTorch's optimisers, and against FBGEMM where it is installed."""

import copy
import io
import pickle

import pytest

import hotloop

pytestmark = pytest.mark.torch

SHAPES, FEATURES = [(40, 8), (3, 4), (500, 132)], [0, 2, 1, 0]
OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad", "adam"]


@pytest.fixture
def make(torch, device):
    from hotloop.torch import EmbeddingTables

    return lambda **options: EmbeddingTables(
        SHAPES, **{"features": FEATURES, "device": device} | options
    )


def batch_of(torch, device, samples=6):
    lengths = torch.randint(5, (len(FEATURES), samples))
    ids = [
        torch.randint(SHAPES[t][0], (int(n),))
        for t, n in zip(FEATURES, lengths.sum(1), strict=True)
    ]
    offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
    return torch.cat(ids).to(device), offsets.to(device)


def train(torch, tables, device, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        (tables(*batch_of(torch, device)).float() - 1).square().sum().backward()
    return tables


def assert_same(torch, one, other):
    torch.testing.assert_close(
        one.state_dict(), other.state_dict(), rtol=0, atol=0, check_device=False
    )


@pytest.mark.parametrize(
    ("optimizer", "mode"),
    [("sgd", "mean"), ("sgd", "weighted"), ("adagrad", "sum"), ("adam", "sum")],
)
def test_a_hundred_steps_match_torch_optim(torch, make, device, optimizer, mode):
    pooling = "mean" if mode == "mean" else "sum"
    ours = make(optimizer=optimizer, mode=pooling, lr=0.02, eps=1e-6, betas=(0.8, 0.99))
    theirs = [each.cpu().double().requires_grad_() for each in ours.weights]
    stepper = {
        "sgd": lambda: torch.optim.SGD(theirs, 0.02),
        "adagrad": lambda: torch.optim.Adagrad(theirs, 0.02, eps=1e-6),
        "adam": lambda: torch.optim.SparseAdam(theirs, 0.02, (0.8, 0.99), 1e-6),
    }[optimizer]()
    for step in range(100):
        ours.lr = stepper.param_groups[0]["lr"] = 0.02 * 0.99**step
        ids, offsets = batch_of(torch, "cpu")
        weights = (
            torch.rand(len(ids), dtype=torch.float64).requires_grad_()
            if mode == "weighted"
            else None
        )
        own = None if weights is None else weights.detach().float().to(device).requires_grad_()
        expected = []
        for table, bounds in zip(FEATURES, offsets.unfold(0, 7, 6), strict=True):
            part = slice(bounds[0], bounds[-1])
            factors = None if weights is None else weights[part]
            expected.append(
                torch.nn.functional.embedding_bag(
                    ids[part],
                    theirs[table],
                    bounds[:-1] - bounds[0],
                    mode=pooling,
                    sparse=True,
                    per_sample_weights=factors,
                )
            )
        got, expected = ours(ids.to(device), offsets.to(device), own), torch.cat(expected, 1)
        stepper.zero_grad()
        (got - 1).square().sum().div(10).backward()
        (expected - 1).square().sum().div(10).backward()
        with torch.sparse.check_sparse_tensor_invariants():
            stepper.step()
        if own is not None:
            torch.testing.assert_close(own.grad.cpu().double(), weights.grad, rtol=1e-4, atol=1e-4)
    for one, other in zip(ours.weights, theirs, strict=True):
        torch.testing.assert_close(one.cpu().double(), other.detach(), rtol=1e-4, atol=1e-5)
    assert int(ours.step) == 100
    assert all(each.grad is None for each in ours.parameters())


def test_a_hundred_steps_match_fbgemm(torch, make, device):
    module = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    place = module.EmbeddingLocation.HOST, module.ComputeDevice.CPU
    theirs = module.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, *place) for shape in SHAPES],
        sorted(FEATURES),  # It wants a table's features side by side.
        optimizer=module.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.05,
        eps=1e-8,
    )
    ours = make(features=sorted(FEATURES), lr=0.05)
    for to, table in zip(theirs.split_embedding_weights(), ours.weights, strict=True):
        to.copy_(table)
    for _ in range(100):
        lengths = torch.randint(5, (4, 6))
        ids = torch.cat(
            [
                torch.randint(SHAPES[t][0], (int(n),))
                for t, n in zip(sorted(FEATURES), lengths.sum(1), strict=True)
            ]
        )
        offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
        for out in (theirs(ids, offsets), ours(ids.to(device), offsets.to(device))):
            (out - 1).square().sum().backward()
    states = [each[0] for each in theirs.split_optimizer_states()]
    torch.testing.assert_close(
        [*ours.weights, *ours.states],
        theirs.split_embedding_weights() + states,
        rtol=1e-4,
        atol=1e-5,
        check_device=False,
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("start", "change"), [(1, 1e-3), (-3, 1e-4), (0, 1e-8)])
def test_small_updates_add_up_in_sixteen_bits(torch, device, dtype, start, change):
    from hotloop.torch import EmbeddingTables

    tables = EmbeddingTables(
        [(1, 512)], optimizer="sgd", lr=change, dtype=getattr(torch, dtype), device=device
    )
    tables.weights[0].fill_(start)
    ids, offsets = torch.tensor([0], device=device), torch.tensor([0, 1], device=device)
    for _ in range(1000):
        tables(ids, offsets).sum().neg().backward()
    assert tables.weights[0].double().mean().item() - start == pytest.approx(
        1000 * change, rel=0.06
    )
    assert tables.weights[0].unique().numel() > 3


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_resumed_run_has_the_same_bits(torch, make, device, optimizer):
    options = {"optimizer": optimizer, "dtype": torch.bfloat16}
    first, file = train(torch, make(**options, seed=5, lr=0.03), device, range(3)), io.BytesIO()
    torch.save(torch.nn.Sequential(first).state_dict(), file)
    loaded, late = make(**options), make(**options, device="meta").to_empty(device=device)
    for each in (loaded, late):
        torch.nn.Sequential(each).load_state_dict(
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        )
    twins = [loaded, late, copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    before = first.weights[0].clone()
    train(torch, first, device, range(3, 6))
    assert not torch.equal(first.weights[0], before)
    for twin in twins:
        assert_same(torch, train(torch, twin, device, range(3, 6)), first)


def test_a_checkpoint_that_does_not_fit_changes_nothing(torch, make):
    tables, saved = make(), make(optimizer="adam", seed=1).state_dict()
    with pytest.raises(RuntimeError, match="size mismatch for state_0"):
        tables.load_state_dict(saved)
    with pytest.raises(ValueError, match="format 2"):
        tables.load_state_dict(make(seed=1).state_dict() | {"version": torch.tensor(2)})
    assert_same(torch, tables, make())


def test_weights_start_from_the_seed_and_follow_the_module(torch, make, device):
    tables = make(seed=3)
    assert [tuple(each.shape) for each in tables.weights] == SHAPES
    assert 0.99 < tables.weights[2].abs().max() * 500**0.5 <= 1
    assert not torch.equal(tables.weights[2], make().weights[2])
    moved = make(seed=3, device="cpu").to(device, torch.float16)
    assert (moved.weights[0].dtype, moved.states[0].dtype) == (torch.float16, torch.float32)
    halves = make(seed=3, dtype=torch.float16)
    assert_same(torch, *(train(torch, each, device, [0]) for each in (moved, halves)))
    halves.reset_parameters()
    assert_same(torch, halves, make(seed=3, dtype=torch.float16))


def test_trained_weights_can_be_put_in_and_taken_out(torch, make, device, tmp_path):
    tables, trained = train(torch, make(), device, [0]), torch.nn.Embedding(40, 8, device=device)
    tables.weights[0].copy_(trained.weight)
    tables.weights[1].data = torch.ones(3, 4, device=device)
    twin, loaded = copy.deepcopy(tables), make()
    assert torch.equal(twin.weights[0], trained.weight)
    assert twin.weights[1].sum() == 12
    files = pytest.importorskip("safetensors.torch")
    files.save_model(tables, tmp_path / "tables")
    files.load_model(loaded, tmp_path / "tables")
    for each in (tables, twin, loaded):
        assert_same(torch, train(torch, each, device, [1]), tables)


def test_only_a_pass_that_reaches_the_tables_updates_them(torch, make, device):
    tables, (ids, offsets) = make(), batch_of(torch, device)
    weights = torch.ones(len(ids), device=device, requires_grad=True)
    torch.autograd.grad(tables(ids, offsets, weights).sum(), weights)
    tables(ids, offsets, weights).sum().backward(inputs=[weights])
    assert_same(torch, tables, make())
    torch.autograd.grad(tables(ids, offsets).sum(), [*tables.parameters()], allow_unused=True)
    assert int(tables.step) == 1


def test_a_lookup_is_not_recomputed_from_rows_that_have_changed(torch, make, device):
    from torch.utils.checkpoint import checkpoint

    tables, batch = make(), batch_of(torch, device)

    def loss():
        return checkpoint(lambda: tables(*batch).square().sum(), use_reentrant=False)

    for _ in range(2):
        loss().backward()
    with pytest.raises(RuntimeError, match="outside the checkpointed code"):
        (loss() + loss()).backward()


def test_frozen_tables_still_give_their_weights_gradients(torch, make, device):
    tables, (ids, offsets) = make().requires_grad_(False), batch_of(torch, device)
    assert not tables(ids, offsets).requires_grad
    weights = torch.ones(len(ids), device=device, requires_grad=True)
    out = tables(ids, offsets, weights).sum()
    out.backward()
    torch.testing.assert_close(weights.grad.sum(), out.detach())
    assert_same(torch, tables, make())


def test_a_loss_scale_is_divided_out_and_an_overflow_spares_its_rows(torch, make, device):
    plain, scaled, (ids, offsets) = (
        make(optimizer="adam"),
        make(optimizer="adam"),
        batch_of(torch, device),
    )
    scaled.grad_scale = scale = torch.ones((), device=device)
    scale.fill_(1024)
    upstream = torch.randn_like(plain(ids, offsets))
    plain(ids, offsets).backward(upstream)
    scaled(ids, offsets).backward(1024 * upstream)
    assert_same(torch, plain, scaled)
    upstream[:, 139] = torch.inf  # The last column of table 2.
    scaled(ids, offsets).backward(upstream)
    assert torch.equal(scaled.weights[2], plain.weights[2])
    assert torch.equal(scaled.states[2], plain.states[2])
    assert not torch.equal(scaled.weights[0], plain.weights[0])


@pytest.mark.filterwarnings("ignore:.*met a bad value")
def test_a_falling_offset_changes_nothing_and_a_bad_id_no_other_row(torch, make, device):
    tables, (ids, offsets) = make(), batch_of(torch, device)

    def step(*batch):
        tables(*batch).sum().backward()
        hotloop.synchronize()

    with pytest.raises(IndexError, match=r"offsets\[9\] is 0"):
        step(ids, offsets.index_fill(0, offsets.new_tensor([9]), 0))
    assert_same(torch, tables, make())
    with pytest.raises(IndexError, match=r"ids\[0\] is 40"):
        step(ids.index_fill(0, ids.new_tensor([0]), 40), offsets)
    expected = make()
    if device == "cuda":  # There, the other ids are taken.
        expected(ids.index_fill(0, ids.new_tensor([0]), -1), offsets).sum().backward()
    assert_same(torch, tables, expected)


def test_a_graph_follows_the_learning_rate(torch, gpu):
    from hotloop.torch import EmbeddingTables

    eager, captured = (
        EmbeddingTables(
            SHAPES, features=FEATURES, optimizer="adam", dtype=torch.bfloat16, device="cuda"
        )
        for _ in range(2)
    )
    batch, graph = batch_of(torch, "cuda"), torch.cuda.CUDAGraph()
    for tables in (eager, captured):
        tables(*batch).sum().backward()
    with torch.cuda.graph(graph):
        captured(*batch).sum().backward()
    for eager.lr in (0.1, 0.02):
        captured.lr = eager.lr
        eager(*batch).sum().backward()
        graph.replay()
    assert_same(torch, captured, eager)


def test_pinned_tables_equal_those_on_the_gpu(torch, gpu):
    from hotloop.torch import EmbeddingTables

    usual, pinned = (
        EmbeddingTables(SHAPES, features=FEATURES, optimizer="adagrad", device="cuda", pinned=each)
        for each in (False, True)
    )
    twin = copy.deepcopy(pinned)
    train(torch, usual, "cuda", range(3))
    for tables in (pinned, twin):
        assert tables.weights[0].is_pinned()
        assert_same(torch, train(torch, tables, "cuda", range(3)), usual)


def test_a_compiled_model_runs_it_outside_its_graph(torch, make, device):
    eager, inner, batch = make(), make(), batch_of(torch, device)
    torch.compile(lambda *given: inner(*given).sin().sum(), backend="aot_eager")(*batch).backward()
    eager(*batch).sin().sum().backward()
    assert_same(torch, inner, eager)


def test_bad_arguments_are_refused(torch, make, device):
    for options, words in (
        ({"features": [0, 3]}, "features must name"),
        ({"mode": "max"}, "mode must be one of"),
        ({"optimizer": "lion"}, "optimizer must be one of"),
        ({"lr": -1}, "lr must be"),
        ({"eps": 0}, "eps must be"),
        ({"betas": (0.9, 1)}, "betas must be"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"pinned": True, "device": "cpu"}, "need a GPU"),
    ):
        with pytest.raises(ValueError, match=words):
            make(**options)
    ids, offsets = batch_of(torch, device)
    with pytest.raises(ValueError, match="one entry more than a multiple of the 4 features"):
        make()(ids, offsets[:-1])

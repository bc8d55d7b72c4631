"""Calls inside whole programs: loops, meshes, errors, and what keeps a plan alive."""

import gc
import subprocess
import sys
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import hotloop
import hotloop.jax as hot
from hotloop import match, sparse


def diagonal_plan(n=3):
    return sparse.analyze(np.arange(n + 1), np.arange(n), np.ones(n))


def over_mesh(function, in_specs, out_specs):
    mesh = Mesh(jax.devices("cpu"), ("items",))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs))


def line(x, a, b):
    return a * x + b


def everything(plan, index, table, ids):
    """A loss and some other results, for each of some items of four ids. The table has width 3."""
    rows = hot.gather(table, ids)
    pooled = hot.bag(table, ids.ravel(), jnp.arange(len(ids) + 1) * 4, mode="mean")
    pooled = hot.scatter_add(pooled, jnp.arange(len(ids)), rows[:, 0])
    solved = hot.sparse_solve(plan, 2 + rows[:, 1] ** 2, pooled)
    losses = hot.cross_entropy(solved, ids[:, 0] % 3, reduction="none")
    rows = jax.lax.stop_gradient(rows)
    return losses.sum(), (
        hot.search(index, rows, 2),
        hot.nearest(rows[:, None], rows[:, None, ::-1], patch=1, metric="l2").score,
        hot.curve_fit(line, np.arange(3), rows, [1, 1]).params,
        hot.minimize(lambda x, data: ((x - data) ** 2).sum(), rows[:, 0], data=rows[:, 1]).x,
    )


@pytest.fixture
def step(random):
    def make(put):
        index = match.Index(put(random.normal(size=(9, 3)).astype("f4")))
        function = jax.value_and_grad(partial(everything, diagonal_plan(), index), has_aux=True)
        return (
            function,
            put(random.normal(size=(6, 3)).astype("f4")),
            put(random.integers(0, 6, (8, 4))),
        )

    return make


def assert_alike(got, wanted):
    jax.tree.map(partial(assert_allclose, rtol=1e-4, atol=1e-5), got, wanted)


def test_scan_equals_a_loop(put, step):
    function, table, ids = step(put)

    def update(table, ids):
        results, gradient = function(table, ids)
        return table - 0.1 * gradient, results

    last, results = jax.lax.scan(update, table, ids.reshape(2, 4, 4))
    middle, first = update(table, ids[:4])
    end, second = update(middle, ids[4:])
    assert_alike((last, results), (end, jax.tree.map(lambda *both: np.stack(both), first, second)))


def test_gradients_pass_through_scan_and_checkpoint(agree, random):
    def through(gather, loss):
        @jax.checkpoint
        def layer(table, ids):
            return table * loss(gather(table, ids), ids), None

        return jax.grad(lambda table, ids: jax.lax.scan(layer, table, ids)[0].sum())

    def dense(logits, targets):
        return -jax.nn.log_softmax(logits)[jnp.arange(4), targets].mean()

    given = random.normal(size=(5, 5)).astype("f4"), random.integers(0, 5, (3, 4))
    agree(through(hot.gather, hot.cross_entropy), through(lambda t, i: t[i], dense), *given)


def test_shard_map_equals_one_device(step):
    function, table, ids = step(np.asarray)

    def on_each(table, ids):
        (loss, others), gradient = function(table, ids)
        return (jax.lax.psum(loss, "items"), others), gradient

    got = over_mesh(on_each, (P(), P("items")), ((P(), P("items")), P()))(table, ids)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_alike(got, function(table, ids))


def test_gradients_pass_through_shard_map_and_sharded_arguments(random):
    def loss(table, ids):
        return hot.cross_entropy(hot.gather(table, ids), ids, reduction="sum")

    table, ids = random.normal(size=(6, 6)).astype("f4"), random.integers(0, 6, 8)
    spread = over_mesh(lambda *given: jax.lax.psum(loss(*given), "items"), (P(), P("items")), P())
    wanted = jax.grad(loss)(table, ids)
    assert_alike(jax.grad(spread)(table, ids), wanted)
    sharding = jax.NamedSharding(Mesh(jax.devices("cpu"), ("items",)), P("items"))
    assert_alike(jax.jit(jax.grad(loss))(table, jax.device_put(ids, sharding)), wanted)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_gradients_pass_through_explicitly_sharded_arguments(random, is_mapped):
    plan = sparse.analyze(indptr=[0, 2, 3], indices=[0, 1, 1], values=[1.0, 1.0, 1.0])

    def loss(table, ids):
        pooled = hot.bag(hot.scatter_add(table, ids, hot.gather(table, ids)), ids, jnp.arange(5))
        solved = hot.sparse_solve(plan, 2 + table**2, table[:, :2])
        return hot.cross_entropy(table, ids % 3) + (pooled**2).sum() + solved.sum()

    shape, function = (4,) * (1 + is_mapped), jax.vmap(loss) if is_mapped else loss
    given = random.normal(size=(*shape, 3)).astype("f4"), random.integers(0, 4, shape)
    gradient = jax.grad(lambda *given: function(*given).sum())
    wanted = gradient(*given)
    with jax.set_mesh(jax.make_mesh((4,), ("items",), devices=jax.devices("cpu"))):
        got = gradient(*jax.device_put(given, P("items")))
    assert jax.typeof(got).sharding.spec[0] == "items"
    assert_alike(got, wanted)


def test_a_bad_id_inside_shard_map_spoils_the_gradient():
    gather = over_mesh(hot.gather, (P(), P("items")), P("items"))
    ids = np.array([99, 1, 2, 2, 3, 3, 4, 4])
    assert np.isnan(jax.grad(lambda table: gather(table, ids).sum())(np.ones((6, 4), "f4"))).all()
    with pytest.raises(IndexError, match="is 99"):
        hotloop.synchronize()


@pytest.mark.parametrize("axes", [None, (None, 0), (0, 0)])
def test_a_bad_id_is_reported(put, device, axes):
    table, ids = put(np.ones((3, 2)), "f4"), put([[0], [3], [1]], "i4")
    table = jnp.stack([table] * 3) if axes == (0, 0) else table
    gather = jax.jit(jax.vmap(hot.gather, axes) if axes else hot.gather)
    words = r"rows\.gather: ids\[1\] is \d, out of range"
    if device == "cpu":
        with pytest.raises(jax.errors.JaxRuntimeError, match=words):
            gather(table, ids).block_until_ready()
    else:
        assert np.isnan(gather(table, ids)).mean((1, 2)).tolist() == [0, 1, 0]
        gather(table, ids).block_until_ready()  # This one warns, from a thread of XLA's.
        with pytest.raises(IndexError, match=words):
            hotloop.synchronize()
    assert (gather(table, ids % 3) == 1).all()


def test_a_bad_id_on_one_device_of_a_mesh_stops_no_other():
    def on_each(table, ids):
        rows = hot.gather(table, ids)
        return rows, jax.lax.psum(rows, "items"), hot.scatter_add(table, ids, jnp.ones((1, 1)))

    run = over_mesh(on_each, (P(), P("items")), (P("items"), P(), P("items")))
    rows, total, tables = run(np.ones((1, 1), "f4"), np.array([0, 0, 7, 0]))
    assert_array_equal(rows[:, 0], [1, 1, np.nan, 1])
    assert np.isnan(total).all()
    assert_array_equal(tables[:, 0], [2, 2, 1, 2])
    with pytest.raises(IndexError, match=r"ids\[0\] is 7"):
        hotloop.synchronize()


def test_a_compiled_function_outlives_its_plan_and_index(put):
    def compiled():
        plan, index = diagonal_plan(), match.Index(put(np.eye(3), "f4"))

        def function(x):
            x = jax.lax.fori_loop(
                0, 2000, lambda _, y: jnp.abs(y), x
            )  # So that it is still running.
            return hot.search(index, hot.sparse_solve(plan, x, x**2))[1]

        return jax.jit(function).lower(x).compile(), [weakref.ref(plan), weakref.ref(index)]

    x = put(np.tile([1, 3, 2], (5000, 1)), "f4")
    function, references = compiled()
    jax.clear_caches()
    gc.collect()
    assert [each() for each in references] == [None, None]
    pending = [function(x) for _ in range(3)]
    del function
    jax.clear_caches()
    gc.collect()
    assert all((ids == 1).all() for ids in pending)


def test_a_call_outside_jit_compiles_once_and_keeps_its_index_only_in_jaxs_caches(put, caplog):
    index, x = match.Index(put(np.eye(3), "f4")), put(np.eye(3), "f4")
    bank = index._index
    before = sys.getrefcount(bank)
    for count in (1, 0):
        caplog.clear()
        with jax.log_compiles():
            hot.search(index, x)
        assert caplog.text.count("Finished XLA compilation") == count
    del index
    jax.clear_caches()
    gc.collect()
    assert sys.getrefcount(bank) == before - 1


def test_subnormal_numbers_are_kept(put):
    tiny = np.full((1, 1), 1e-40, "f4")
    assert np.asarray(hot.scatter_add(put(tiny), put([0], "i4"), put(tiny))) == 2 * tiny


def test_calls_work_with_jit_disabled(put):
    with jax.disable_jit():
        gradient = jax.grad(lambda t: jax.vmap(hot.gather, (None, 0))(t, jnp.arange(2)).sum())
        assert gradient(put(np.ones((3, 1)), "f4")).tolist() == [[1], [1], [0]]


def run_python(program):
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_cache_on_disk_serves_another_process_with_its_own_index(tmp_path, device):
    program = f"""
import jax, numpy as np, hotloop.jax
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda name, **_: "cache_hits" in name and print("hit"))
index = hotloop.match.Index(hotloop.to_device(np.float32(BANK), {device!r}))
query = jax.device_put(np.float32([1]), jax.devices({device!r})[0])
print(*np.asarray(hotloop.jax.search(index, query, 2)[1]))
"""
    assert run_python(program.replace("BANK", "[[1], [5]]")) == ["0", "1"]
    assert run_python(program.replace("BANK", "[[5], [1]]")) == ["hit", "1", "0"]


def test_hotloop_imports_with_no_jax():
    program = "import sys; sys.modules.update(jax=None, jaxlib=None); import hotloop; "
    assert run_python(program + "print(hotloop.rows.gather([[1, 2]], [0]).sum())") == ["3"]

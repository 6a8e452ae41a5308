"""tensorlib.dask: on threads here, and on a real scheduler and workers over two nodes."""

import json
import pickle
import sys

import ml_dtypes
import numpy as np
import pytest
from support import KIB, MIB, need, run_python
from support.peers import example, need_nodes, run_on

import tensorlib as tl

dask = need("dask")
need("distributed")

import tensorlib.dask  # noqa: E402
from tensorlib.dask import NodeStore, from_tensor  # noqa: E402

ARRAY = np.arange(600 * 500, dtype=np.float64).reshape(600, 500)


def test_the_module_is_small_and_optional():
    assert tensorlib.dask.__all__ == ["NodeStore", "broadcast", "from_tensor"]
    code = """
        assert not {"dask", "tensorlib.dask"} & set(sys.modules)
        sys.modules["dask"] = None
        try:
            import tensorlib.dask
        except ImportError as error:
            print(error)
    """
    assert "'dask' extra" in run_python(code)


def test_chunks_are_read_only_views(store):
    tensor = store.share(ARRAY)
    array = from_tensor(tensor[::2, ::-1], (100, 200))
    assert (array.shape, array.dtype, array.numblocks) == ((300, 500), ARRAY.dtype, (3, 3))
    chunks = dask.compute(*array.to_delayed().ravel())
    for chunk in chunks:
        assert type(chunk) is np.ndarray and not chunk.flags.writeable
        assert np.shares_memory(chunk, tensor.numpy())
    assert len(pickle.dumps(array)) < 4 * KIB


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x,
        lambda x: x.sum(axis=0),
        lambda x: x[5:400:3, None, ::-2][7:],
        lambda x: x[[3, 1, 500]][:, 7],
        lambda x: x[3, 4],
        lambda x: x[:10].T @ x[:10],
        lambda x: x[x > 299_990],
    ],
)
def test_results_are_numpy_s(store, compute):
    array = from_tensor(store.share(ARRAY), (128, 256))
    np.testing.assert_array_equal(compute(array).compute(), compute(ARRAY), strict=True)


@pytest.mark.parametrize(
    "value", [np.array(3), np.zeros((0, 4)), np.arange(9).astype(ml_dtypes.bfloat16)]
)
def test_odd_shapes_and_dtypes(store, value):
    np.testing.assert_array_equal(from_tensor(store.share(value)).compute(), value, strict=True)


def test_an_array_keeps_its_version_and_is_named_by_it(store):
    store.put("x", ARRAY)
    first = from_tensor(store.get("x"))
    assert from_tensor(store.get("x")).name == first.name
    assert from_tensor(store.get("x"), 10).name != first.name
    store.put("x", ARRAY + 1, mutable=True)
    assert len({first.name, *(from_tensor(store.get("x")).name for _ in range(2))}) == 3
    store.delete("x")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(first)), ARRAY)


def test_a_link_is_cut_into_views_of_its_base(store):
    store.link("x", {"view": store.share(ARRAY)[::-2, 1::3]})
    array = pickle.loads(pickle.dumps(from_tensor(store.get("x")["view"], (100, 50))))
    store.rename("x", "y")
    np.testing.assert_array_equal(array.compute(), ARRAY[::-2, 1::3], strict=True)


def test_what_is_not_a_stored_tensor_is_refused(store):
    with pytest.raises(tl.UnsupportedType, match="one member of a bundle"):
        from_tensor(store.share({"x": ARRAY}))
    with pytest.raises(tl.InvalidInput, match="put or share it first"):
        from_tensor(tl.from_dlpack(ARRAY))
    with (channel := store.channel("dask")).subscribe() as subscription:
        channel.send(ARRAY)
        with pytest.raises(tl.InvalidInput, match="put or share it first"):
            from_tensor(message := subscription.receive())
    channel.delete()
    assert from_tensor(store.share(message)).sum().compute() == ARRAY.sum()


def test_the_plugin_says_what_a_cluster_lacks(shm_path, shared_service):
    with pytest.raises(tl.InvalidInput, match="token="):
        NodeStore("127.0.0.0/8", path=shm_path).connect("127.0.0.1")
    with pytest.raises(tl.ServiceUnavailable, match="--peer 'nodes'"):
        NodeStore("nodes", token="x", path=shm_path).connect("127.0.0.1")
    with pytest.raises(tl.InvalidInput, match="without --advertise"):
        NodeStore("127.0.0.0/8", path=shared_service.path).connect("127.0.0.1")


@pytest.fixture(scope="module")
def first_node():
    with need_nodes().dask_cluster(workers=2) as nodes:
        yield nodes[0]


def on_cluster(node, code):
    """Run the manual's example as a client, and then some more code, which prints JSON."""
    prelude = "from benchmarks import cluster, nodes\nimport json\n"
    setting_up = example("NodeStore(").replace(
        "client.register", "client.wait_for_workers(4, timeout=120)\nclient.register"
    )
    output = run_on(node, sys.executable, "-c", prelude + setting_up + code, SECRET="s3cret")
    return json.loads(output.splitlines()[-1])


def test_each_node_gets_one_service_and_one_copy(first_node):
    code = """
def where(tensor):
    array = tensor.numpy()
    import os
    with open("/proc/self/maps") as maps:
        mapped = any(f"/objects/{tensor.handle.id}" in line for line in maps)
    return os.stat("/dev/shm").st_dev, tl.connect().stats().pid, mapped, float(array.sum())

tensor, crossed = store.share(np.ones(4 << 20)), nodes.bytes_on_cable()
used = lambda: tl.connect().stats().used
before = client.run(used)
found = client.gather([client.submit(where, tensor, workers=[w], pure=False) for w in before])
crossed = nodes.bytes_on_cable() - crossed
grown = [after - before[w] for w, after in client.run(used).items() if nodes.HOSTS[1] in w]
print(json.dumps([found, crossed, grown]))
"""
    found, crossed, grown = on_cluster(first_node, code)
    assert len(found) == 4
    assert len({(device, pid) for device, pid, *_ in found}) == 2
    assert all(mapped and total == 4 << 20 for *_, mapped, total in found)
    assert 32 * MIB < crossed < 1.1 * 32 * MIB
    assert len(grown) == 2 and all(32 * MIB <= size < 1.1 * 32 * MIB for size in grown)


def test_a_node_fetches_only_the_chunks_that_it_computes(first_node):
    code = """
far = [worker for worker in client.nthreads() if nodes.HOSTS[1] in worker]
near = [worker for worker in client.nthreads() if worker not in far]

def make():
    return tl.connect().get_or_put("made", lambda: np.arange(4 << 20).reshape(2048, -1))

def total(array, workers):
    crossed = nodes.bytes_on_cable()
    result = client.compute(array.sum(), workers=workers).result()
    return int(result), nodes.bytes_on_cable() - crossed

crossed = nodes.bytes_on_cable()
x = from_tensor(client.submit(make, workers=far).result(), chunks=(256, -1))
described = nodes.bytes_on_cable() - crossed
print(json.dumps([described, total(x, far), total(x[:512], near), total(x[:512] + 0, near)]))
"""
    described, at_home, quarter, again = on_cluster(first_node, code)
    expected = np.arange(4 << 20)
    assert (at_home[0], quarter[0], again[0]) == (expected.sum(), *[expected[: 1 << 20].sum()] * 2)
    assert max(described, at_home[1], again[1]) < MIB
    assert 8 * MIB < quarter[1] < 9 * MIB


def test_tasks_on_another_node_fetch_only_the_rows_that_they_read(first_node):
    code = """
far = [worker for worker in client.nthreads() if nodes.HOSTS[1] in worker]
texts = [f"{i:0100}" for i in range(200_000)]
store.put("t", {"text": tl.column(texts), "y": np.arange(len(texts))})
data, model = store.get("t"), store.share(tl.pickled({"w": np.arange(9)}))

def run(task, *values):
    crossed = nodes.bytes_on_cable()
    result = client.submit(task, *values, workers=far).result()
    return result, nodes.bytes_on_cable() - crossed

found = [
    run(lambda part: [part["text"][-1], int(part["y"].numpy().sum())], data.rows[1000:3000]),
    run(lambda table: table["text"].take([7, 150_000]).tolist(), data),
    run(lambda rows: [rows[i]["text"] for i in range(5000, 5500)], data.rows),
    run(lambda column, model: [column[9], int(model.unpickle()["w"].sum())], data["text"], model),
]
made = client.submit(lambda: tl.connect().get_or_put("c", lambda: ["a", "b"]), workers=far)
print(json.dumps([found, made.result().tolist()]))
"""
    found, made = on_cluster(first_node, code)
    results, crossed = zip(*found, strict=True)
    texts = [f"{i:0100}" for i in range(5500)]
    assert results == (
        [texts[2999], sum(range(1000, 3000))],
        [texts[7], f"{150_000:0100}"],
        texts[5000:],
        [texts[9], 36],
    )
    assert max(crossed) < 1.5 * MIB  # of 24 MB
    assert made == ["a", "b"]


def test_one_machine_needs_no_peers_and_late_workers_join_in(first_node):
    code = """
import numpy as np, tensorlib as tl
from distributed import Client, LocalCluster
from tensorlib.dask import NodeStore, from_tensor

where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
with LocalCluster(n_workers=0, **where) as cluster, Client(cluster) as client:
    client.register_plugin(NodeStore(path="/dev/shm/alone", capacity="64MiB"))
    cluster.scale(1)
    tensor = client.submit(lambda: tl.connect().get_or_put("x", lambda: np.ones(1000))).result()
    print(from_tensor(tensor, 300).sum().compute())
print(tl.connect("/dev/shm/alone").stats().capacity >> 20)
"""
    assert run_on(first_node, sys.executable, "-c", code).split() == ["1000.0", "64"]


def test_the_benchmark_runs(first_node):
    options = ("--on-node", "--size=16MiB", "--workers=2", "--runs=1")
    output = run_on(first_node, sys.executable, "-m", "benchmarks.cluster", *options)
    (ours,), (scatter,), _ = json.loads(output).values()
    assert 1 < ours["copies over the network"] < 1.1
    assert scatter["copies over the network"] > 1 and scatter["copies on node 2, in /dev/shm"] == 0
    assert 1 <= ours["copies on node 2, in /dev/shm"] < 1.1

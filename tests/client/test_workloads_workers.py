"""Datasets for worker processes, and one array filled by many."""

import gc
import json
import multiprocessing
import os
import pickle
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import pytest
from support import KIB, MIB, address, eventually, memory_of, pattern, run_python
from support.frameworks import installed

import tensorlib as tl

METHODS = ["fork", "spawn", "forkserver"]
each_method = pytest.mark.parametrize("method", METHODS)


def test_pickles_are_under_a_kibibyte_even_with_the_longest_name(store):
    name = "n" * 200
    value = {"layers": [{"w": np.ones((8,) * 6)}], **{str(i): np.ones(1) for i in range(5000)}}
    store.put(name, value, metadata={"notes": "x" * 100_000})
    bundle = store.get(name)
    tensor = bundle["layers"][0]["w"]
    with store.create("draft", (1000, 1000), "f4") as draft:
        for item in (bundle, bundle["layers"][0], tensor, tensor[::-2, 1:].T, draft[5:], store):
            assert len(pickle.dumps(item)) < KIB
    assert len(pickle.dumps(store.share(value))) < KIB


def mappings(folder):
    return Path("/proc/self/maps").read_text().count(folder)


def test_views_in_one_pickle_share_one_mapping(store):
    bundle = store.share({"x": np.arange(16_000).reshape(1000, 16)})
    data = pickle.dumps([bundle, *bundle["x"]])
    gc.collect()
    before = mappings(store.path)
    again, *rows = pickle.loads(data)
    start = address(again["x"].numpy())
    assert [address(row.numpy()) for row in rows] == [start + 128 * i for i in range(1000)]
    assert mappings(store.path) == before + 1


def describe(item):
    array = (item["x"] if isinstance(item, tl.Bundle) else item).numpy()
    return int(array.sum()), array.flags.writeable


def doubled(store, view):
    return store.share(view.numpy() * 2)


@each_method
def test_pools_take_and_return_tensors_views_and_bundles(store, method):
    array = np.arange(100_000).reshape(100, -1)
    store.put("t", array)
    tensor = store.get("t")
    items = [tensor, tensor[::-3, 5], store.share({"x": array})]
    expected = [(part.sum(), False) for part in (array, array[::-3, 5], array)]
    context = multiprocessing.get_context(method)
    with context.Pool(1) as pool:
        assert pool.map(describe, items) == expected
    with ProcessPoolExecutor(1, context) as pool:
        assert list(pool.map(describe, items)) == expected
        result = pool.submit(doubled, store, tensor[10:]).result()
    np.testing.assert_array_equal(result.numpy(), array[10:] * 2)  # its maker has exited


def test_a_shared_tensor_needs_no_name_and_no_clean_up(serve):
    service = serve()
    store = service.connect()
    in_flight = pickle.dumps(store.share(pattern(8 * MIB))[5:])
    store.share(pattern(8 * MIB, 1))
    eventually(lambda: store.stats().shared < 9 * MIB)
    view = pickle.loads(in_flight)
    assert store.list() == [] and view.name is None
    np.testing.assert_array_equal(view.numpy(), pattern(8 * MIB)[5:])
    del view
    eventually(lambda: store.stats().shared == 0)


class Rows:
    """Gives a row, the worker's id, and the worker's private memory."""

    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data["x"])

    def __getitem__(self, index):
        row = self.data["x"][index].torch()
        return int(row.max()), os.getpid(), memory_of("self", "RssAnon") if index % 50 == 0 else 0


EPOCHS = """
    import json, multiprocessing, torch
    from test_workloads_workers import METHODS, Rows
    multiprocessing.set_forkserver_preload(["torch"])
    rows = np.broadcast_to((np.arange(8192) % 251).astype("u1")[:, None], (8192, 32768))
    dataset = Rows(tl.connect(sys.argv[1]).share({"x": rows}))
    for method in METHODS:
        loader = torch.utils.data.DataLoader(
            dataset, 64, shuffle=True, num_workers=2, multiprocessing_context=method
        )
        print(json.dumps([torch.cat(column).tolist() for column in zip(*loader)]))
"""


def with_this_module():
    here = Path(__file__).parent
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [here, *sys.path]))}


def test_dataloader_workers_stay_flat_over_an_epoch_of_256_mib(store):
    installed("torch")
    lines = run_python(EPOCHS, store.path, env=with_this_module()).splitlines()
    for method, line in zip(METHODS, lines, strict=True):
        found, workers, memory = map(np.array, json.loads(line))
        assert sorted(found) == sorted(np.arange(8192) % 251)
        assert len(set(workers)) == 2
        for worker in set(workers):
            private = memory[(workers == worker) & (memory > 0)]
            print(method, private.min() // KIB, private.max() // KIB)
            assert np.ptp(private) < 8 * MIB, method


def lengths_and_memory(batch):
    """Pss_Anon also grows when a forked worker touches one of its parent's objects."""
    total = sum(len(row["path"]) + int(row["tokens"][-1]) + row["tags"]["n"] for row in batch)
    return total, os.getpid(), memory_of("self", "Pss_Anon", "smaps_rollup")


COLUMN_EPOCHS = """
    import gc, json, torch
    from test_workloads_workers import lengths_and_memory
    rows = tl.connect(sys.argv[1]).get("data").rows
    plain = list(rows)
    gc.freeze()  # a collection would write to every object of that list, and of the imports
    for dataset, method in ((rows, "fork"), (rows, "spawn"), (plain, "fork")):
        loader = torch.utils.data.DataLoader(
            dataset, 500, shuffle=True, num_workers=2, multiprocessing_context=method,
            collate_fn=lengths_and_memory,
        )
        print(json.dumps(list(loader)))
"""


def test_dataloader_workers_keep_one_copy_of_columns_but_not_of_a_list(store):
    installed("torch")
    count = 70_000  # more than one chunk
    columns = {
        "path": tl.column(f"{i:0500}" for i in range(count)),
        "tokens": tl.column(np.full(1 + i % 100, i) for i in range(count)),
        "tags": tl.column({"n": i} for i in range(count)),
    }
    store.put("data", columns)
    one_copy, growth = store.get("data").nbytes, []
    for line in run_python(COLUMN_EPOCHS, store.path, env=with_this_module()).splitlines():
        totals, workers, memory = np.array(json.loads(line)).T
        assert totals.sum() == count * (500 + count - 1) and len(set(workers)) == 2
        # From its fifth batch on. By then the other has started too, which changes their shares.
        growth.append(sum(np.ptp(memory[workers == pid][4:]) for pid in set(workers)))
    assert max(growth[:2]) < 0.1 * one_copy and growth[2] > 0.5 * one_copy


def fill(part, value):
    before = memory_of("self", "RssAnon")
    part.numpy()[:] = value
    return memory_of("self", "RssAnon") - before


@each_method
def test_many_processes_fill_one_array_with_room_for_one_copy(serve, method):
    service = serve("--capacity", "136MiB")
    store = service.connect()
    with (
        store.create("out", (8, 4 * MIB), "float32") as out,
        ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool,
    ):
        assert max(pool.map(fill, out, range(8))) < 2 * MIB
        assert "out" not in store
        files = os.listdir(f"{service.path}/objects")
    assert os.listdir(f"{service.path}/objects") == files
    assert service.object_bytes() < 131 * MIB
    result = store.get("out").numpy()
    assert result.min(axis=1).tolist() == result.max(axis=1).tolist() == list(range(8))
    assert not out.writable


def test_slices_with_gaps_are_filled_in_place_too(store):
    with (
        store.create("out", tl.Layout.column_major((4, 2)), "int8") as out,
        ProcessPoolExecutor(1) as pool,
    ):
        list(pool.map(fill, [out[::2], out[::-2, 1]], [1, 2]))
    assert store.get("out").tolist() == [[1, 1], [0, 2], [1, 1], [0, 2]]


def die(part):
    part[0] = 1
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_filler_publishes_nothing(store):
    store.put("out", [5])
    with (
        pytest.raises(BrokenProcessPool),
        store.create("out", MIB, "int8") as out,
        ProcessPoolExecutor(1) as pool,
    ):
        pool.submit(die, out).result()
    assert store.get("out").tolist() == [5]


def test_a_mutable_tensor_is_writable_only_for_those_who_ask(store):
    store.put("m", np.zeros(4), mutable=True)
    store.put("fixed", np.zeros(4))
    reader, nameless = store.get("m"), store.share(np.zeros(2), mutable=True)
    with ProcessPoolExecutor(1) as pool:
        list(pool.map(fill, [store.get("m", writable=True)[2:], nameless], [7, 8]))
        with pytest.raises(ValueError, match="read-only"):
            pool.submit(fill, reader, 9).result()
    assert (reader.tolist(), nameless.tolist()) == ([0, 0, 7, 7], [8, 8])
    with pytest.raises(tl.InvalidInput, match="mutable=True"):
        store.get("fixed", writable=True)

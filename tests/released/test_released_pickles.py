"""What release 1 pickled loads and works, beside the store that it was pickled from."""

import contextlib
import pickle
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support import MIB, Service, need, run_python
from support.released import DATA, PICKLED_STORE, needs_its_numpy

import tensorlib as tl
from tensorlib._client.connection import forget

GRID = np.arange(24, dtype="int32").reshape(4, 6)


@pytest.fixture(scope="module", autouse=True)
def frozen_store():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, contextlib.chdir(folder):
        subprocess.run(["tar", "-xzof", DATA / "pickles.tar.gz"], check=True)
        with Service("--grace", "3600", path=Path(folder, "store")) as service:
            yield service
        forget(PICKLED_STORE)


def load(name):
    """A frozen pickle's value, which must also bear being pickled again."""
    value = pickle.loads(Path(f"{name}.pickle").read_bytes())
    assert type(pickle.loads(pickle.dumps(value))) is type(value)
    return value


def test_a_stored_tensor_and_its_views():
    tensor = load("tensor")
    assert (type(tensor), tensor.name, tensor.version) == (tl.Tensor, "grid", 1)
    assert (tensor.metadata, tensor.dtype, tensor.writable) == ({"epoch": 3}, "int32", False)
    assert tensor.tolist() == GRID.tolist()
    assert tensor.latest() is tensor

    views = load("views")
    expected = GRID[::-2, 1::2], GRID.T, GRID[1, 2], GRID[0] / 2
    assert [view.tolist() for view in views] == [array.tolist() for array in expected]
    assert np.shares_memory(views[0].numpy(), views[1].numpy())
    assert tl.attach(views[0].handle).tolist() == expected[0].tolist()


def test_a_writable_tensor(frozen_store):
    load("writable")[1] = 5
    assert frozen_store.connect().get("counter").tolist() == [0, 5]


def test_a_shared_tensor():
    shared = load("shared")
    assert (shared.name, shared.tolist()) == (None, (GRID + 100).tolist())


@needs_its_numpy  # whose own pickles of arrays these hold
def test_local_tensors():
    view, halves = load("local")
    assert (type(view), view.version, view.tolist()) == (tl.Tensor, None, GRID[:, ::3].tolist())
    assert (halves.dtype.name, halves.tolist()) == ("bfloat16", [1, 1])


def test_what_cannot_be_attached_raises_on_first_use():
    view, bundle = load("unattachable")
    assert (view.name, view.shape, view.dtype, bundle.name) == ("gone", (2, 6), "int32", "gone")
    for use in (view.numpy, bundle.numpy, lambda: bundle["w"]):
        with pytest.raises(tl.NotFound, match="is gone"):
            use()


def test_bundles():
    model, encoder = load("bundles")
    assert (type(model), type(encoder), model.name) == (tl.Bundle, tl.Bundle, "model")
    assert (list(model), model["layers"][0].tolist()) == (["encoder", "layers"], [1, 1])
    assert (list(encoder), encoder[7]) == (["w", 7], "text")
    assert np.array_equal(encoder.numpy()["w"], GRID / 2)


def test_a_store():
    with load("store") as store:
        assert (type(store), store.path) == (tl.Store, PICKLED_STORE)
        store.put("new", GRID[0])
        assert store.get("new").tolist() == GRID[0].tolist()


def test_a_queue():
    queue = load("queue")
    queue.put(9)
    with pytest.raises(tl.QueueFull):
        queue.put(10, timeout=0)
    assert (queue.name, queue.get().tolist(), queue.get().item()) == ("jobs", [0, 1, 2], 9)


def test_handles():
    whole, column, encoder = load("handles")
    assert (whole.store, whole.name, whole.version) == (PICKLED_STORE, "grid", 1)
    assert {whole} == {load("tensor").handle}
    assert tl.attach(column).tolist() == tl.attach(str(column)).tolist() == [6, 12, 18]
    assert tl.attach(encoder)[7] == "text"


def test_a_layout():
    layout = load("layout")
    assert layout == tl.Layout((5, 4), (20, -3), 19)
    assert tl.from_buffer(bytes(range(100)), "uint8", layout)[0].tolist() == [19, 16, 13, 10]


def test_records():
    grid, model = load("infos")
    assert (type(grid), grid.dtype, grid.shape, grid.nbytes) == (tl.Info, "int32", (4, 6), 96)
    assert (grid.metadata, grid.expires, grid.mutable) == ({"epoch": 3}, None, False)
    assert (model.members, model.held, model.spilled) == (["encoder.w", "layers.0"], True, False)
    assert tl.attach(grid.to_dict()["handle"]).shape == (4, 6)

    stats = load("stats")
    assert (type(stats), stats.store, stats.capacity) == (tl.Stats, PICKLED_STORE, 8 * MIB)
    assert (stats.objects, stats.queue_items, stats.damaged, stats.leases) == (4, 1, 0, True)
    assert stats.to_dict()["free"] == 8 * MIB - stats.used

    put, missed = load("events")
    assert (type(put), put.kind, put.name, put.version) == (tl.Event, "put", "grid", 1)
    assert missed == tl.Event("missed")


def test_errors():
    errors = pickle.loads(Path("errors.pickle").read_bytes())
    private = {"BadIndexText": (tl.InvalidInput, IndexError), "NewerFormat": (tl.Damaged,)}
    assert len(errors) == 17
    for name, error in errors.items():
        assert all(isinstance(error, kind) for kind in private.get(name) or [getattr(tl, name)])
        assert (type(error).__name__, str(error)) == (name, "the cause; the remedy")


def test_errors_cross_processes_as_dask_pickles_them():
    need("tblib")
    code = """
        import pickle, tblib.pickling_support
        errors = pickle.loads(open("errors.pickle", "rb").read())
        tblib.pickling_support.install()
        print({str(error) for error in pickle.loads(pickle.dumps(errors)).values()})
    """
    assert run_python(code) == "{'the cause; the remedy'}"


def test_a_dask_plugin(monkeypatch):
    need("distributed")
    with load("node-store").connect("127.0.0.1") as store:
        assert store.get("grid").shape == (4, 6)

    # The frozen port may be taken here, so the service that it would start is only noted.
    started = []
    monkeypatch.setenv("TENSORLIB_STORE", PICKLED_STORE)
    monkeypatch.setattr("tensorlib.dask.start_service", lambda *a, env: started.append((a, env)))
    with pytest.raises(tl.InvalidInput, match="without --advertise"):
        load("node-store-peers").connect("127.0.0.1")
    ((options, env),) = started
    assert {"http://127.0.0.1:8471", "--peer=127.0.0.1/32"} <= set(options)
    assert env["TENSORLIB_READ_TOKEN"] == "s" * 32

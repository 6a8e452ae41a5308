"""Create, fill in place, seal and abort."""

import multiprocessing
import os
import pickle
import subprocess
import warnings

import numpy as np
import pytest
from support import KIB, MIB, eventually, pattern, python

import tensorlib as tl
from tensorlib._core import limits, protocol

inherited = None


def fill(view):
    view.numpy()[...] = 7


def fill_inherited(value):
    inherited[:] = value


@pytest.mark.parametrize("rows", [2, 4096])
def test_nobody_sees_a_draft_until_it_is_sealed(store, rows):
    with store.create("a", (rows, 512), "float32", metadata={"k": 1}) as tensor:
        array = tensor.numpy()
        assert not array.any()
        array[:] = 3
        assert "a" not in store
        assert tensor.version is None
    assert (tensor.version, tensor.writable) == (store.get("a").version, False)
    assert tensor.latest() is tensor
    assert (array == 3).all()
    array[:] = 4  # the writer's old array no longer reaches the store
    assert (store.get("a").numpy() == 3).all()
    assert store.get("a").metadata == {"k": 1}


def test_step_by_step_and_column_major(store):
    draft = store.create("a", tl.Layout.column_major((2, 3)), "bfloat16")
    draft.tensor[0] = 1
    assert draft.seal() == draft.seal() == store.get("a").handle
    draft.abort()
    assert store.get("a").layout.order == "column-major"
    assert store.get("a").tolist() == [[1, 1, 1], [0, 0, 0]]


def test_an_exception_aborts_and_a_dropped_draft_is_freed(serve):
    store = serve().connect()
    store.put("a", 1)
    with pytest.raises(ZeroDivisionError), store.create("a", MIB, "uint8") as tensor:
        tensor[:] = 5
        raise ZeroDivisionError
    assert (store.get("a").item(), tensor[-1].item()) == (1, 5)
    draft = store.create("b", MIB, "uint8")
    draft.abort()
    with pytest.raises(tl.InvalidInput, match="open draft"):
        draft.seal()
    store.create("c", MIB, "uint8")
    del tensor, draft
    eventually(lambda: (stats := store.stats()).drafts + stats.retired == 0)
    assert store.list() == ["a"]


def test_a_refused_seal_leaves_the_draft_open(store):
    draft = store.create("a", 4, "int8", replace=False)
    array = draft.tensor.numpy()
    array[0] = 1
    store.put("a", 0)
    with pytest.raises(tl.AlreadyExists):
        draft.seal()
    array[1] = 2
    store.delete("a")
    draft.seal()
    assert store.get("a").tolist() == [1, 2, 0, 0]


def test_pickled_slices_are_writable_only_until_the_seal(store):
    with (
        warnings.catch_warnings(action="error"),
        multiprocessing.get_context("spawn").Pool(2) as pool,
        store.create("a", (4, MIB), "uint8") as tensor,
    ):
        late = pickle.dumps(tensor[0])
        pool.map(fill, list(tensor))
    assert (store.get("a").numpy() == 7).all()
    assert not pickle.loads(late).writable


def test_a_pool_forked_inside_create_gets_a_sealed_copy(store):
    global inherited
    draft = store.create("a", MIB, "uint8")
    inherited, early = draft.tensor.numpy(), draft.tensor[:3].handle
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(fill_inherited, [7])
        with pytest.warns(RuntimeWarning, match="a copy was sealed"):
            draft.seal()
        pool.map(fill_inherited, [9])
        assert (store.get("a").numpy() == 7).all()
        assert (inherited == 7).all()
        assert tl.attach(early).tolist() == [7, 7, 7]
    inherited = None


def test_with_no_room_for_a_copy_seal_is_busy_and_can_be_retried(serve):
    global inherited
    store = serve("--capacity", "3MiB").connect()
    draft = store.create("a", 2 * MIB, "uint8")
    inherited = draft.tensor.numpy()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        with pytest.raises(tl.Busy, match="seal it again"):
            draft.seal()
        pool.map(fill_inherited, [7])
    inherited[0] = 1
    inherited = None
    draft.seal()
    assert store.get("a")[:2].tolist() == [1, 7]


def test_a_subprocess_neither_inherits_descriptors_nor_forces_a_copy(store):
    with warnings.catch_warnings(action="error"), store.create("a", MIB, "uint8"):
        listing = subprocess.run(
            ["ls", "-l", "/proc/self/fd/"], close_fds=False, capture_output=True
        )
    assert b"pipe" in listing.stdout
    assert store.path.encode() not in listing.stdout


def test_a_forked_child_does_not_hide_its_parents_death(serve):
    store = serve().connect()
    code = """
        store = tl.connect(sys.argv[1])
        def load():
            if os.fork():
                print("loading", flush=True)
            sys.stdin.read()
            os._exit(0)
        store.get_or_put("a", load)
    """
    with python(code, store.path) as parent:
        parent.stdout.readline()
        parent.kill()
        assert store.get_or_put("a", lambda: 5, timeout=20).item() == 5


def test_a_child_that_leaves_the_block_does_not_seal(store):
    draft = store.create("a", 4, "int8")
    if not (pid := os.fork()):
        try:
            with draft:
                draft.tensor[0] = 1
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert "a" not in store
    draft.seal()
    assert store.get("a").tolist() == [1, 0, 0, 0]


def test_a_draft_outlives_the_service(serve):
    service = serve()
    store = service.connect()
    with store.create("a", (2, MIB), "uint8") as tensor:
        tensor[0] = 1
        service.restart()
        fill(pickle.loads(pickle.dumps(tensor[1])))
    assert np.unique(store.get("a")).tolist() == [1, 7]


def test_a_seal_with_no_service_leaves_the_draft_writable(serve):
    service = serve()
    draft = service.connect(timeout=0.1).create("a", 2, "uint8")
    array = draft.tensor.numpy()
    service.kill()
    with pytest.raises(tl.ServiceUnavailable):
        draft.seal()
    array[:] = 2
    service.start()
    draft.seal()
    assert service.connect().get("a").tolist() == [2, 2]


def test_a_seal_whose_reply_was_interrupted_can_be_repeated(store, monkeypatch):
    draft = store.create("a", 2, "uint8")

    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr("tensorlib._client.draft.sealed_header", interrupt)
    with pytest.raises(KeyboardInterrupt):
        draft.seal({"k": 1})
    with pytest.raises(tl.InvalidInput, match="has fixed the draft's metadata"):
        draft.seal({"k": 2})
    assert draft.seal() == draft.seal({"k": 1}) == store.get("a").handle
    assert store.get("a").metadata == draft.tensor.metadata == {"k": 1}


def test_strides_that_cannot_be_stored_are_not_dropped_in_silence(store):
    with pytest.warns(RuntimeWarning, match=r"strides \(8, 2\)") as caught:
        draft = store.create("a", tl.Layout((3, 8))[:, ::2], "uint8")
    assert (caught[0].filename, draft.tensor.layout) == (__file__, tl.Layout((3, 4)))


def test_a_dict_is_filled_in_place_by_several_processes(store):
    shapes = {
        "image": ((2, 3), "uint8"),
        "more": {"mask": (tl.Layout.column_major((2, 2)), "int8"), 7: ((), "float32")},
        "none": (0, "int64"),
    }
    with multiprocessing.get_context("fork").Pool(1) as pool, store.create("a", shapes) as bundle:
        assert not bundle["image"].numpy().any() and "a" not in store
        kept = bundle.numpy()
        kept["more"]["mask"][0] = 1
        pool.map(fill, [bundle["image"][1], bundle["more"][7]])
    kept["image"][:] = 9
    found = store.get("a")
    assert (found.handle, found["image"].tolist()) == (bundle.handle, [[0, 0, 0], [7, 7, 7]])
    assert (found["more"]["mask"].tolist(), found["more"][7].item()) == ([[1, 1], [0, 0]], 7)
    assert (found["more"]["mask"].layout.order, found["none"].shape) == ("column-major", (0,))
    assert not bundle["image"].writable


def test_what_is_not_a_dict_of_pairs_is_refused(store):
    loop = {}
    loop["self"] = loop
    for arguments, message in (
        ((3,), "a shape and a dtype"),
        (({"x": (3, "u1")}, "u1"), "leave out dtype"),
        (({"x": {"y": 3}},), "member 'y' must be a pair"),
        (({"x": (2, 3)},), r"member 'x', as \(shape, dtype\): 3 is not a dtype"),
        (({1.5: (3, "u1")},), "keys must be"),
        ((loop,), "contains itself"),
    ):
        with pytest.raises(tl.TensorlibError, match=message):
            store.create("a", *arguments)
    assert not store.stats().drafts


@pytest.mark.parametrize("first", [None, {"note": "x" * 300, "k": 1}, {"note": "x" * 65_500}])
def test_metadata_of_every_length_is_added_at_the_seal_and_no_tensor_moves(store, first):
    shapes = {"a": (65_000, "uint8"), "inner": {"b": (3, "int64")}}
    for length in (*range(0, 400, 13), limits.SEAL_METADATA_BYTES - len('{"note":""}')):
        draft = store.create("a", shapes, metadata=first)
        inner, early = draft.tensor["inner"], draft.tensor["a"][5:].handle
        draft.tensor["a"][:], inner["b"][:] = pattern(65_000), [1, 2, 3]
        handle = draft.seal(metadata={"note": "y" * length})
        assert handle.id == early.id and np.array_equal(tl.attach(early), pattern(65_000)[5:])
        for bundle in (store.get("a"), draft.tensor):
            assert bundle.handle == handle
            assert bundle.metadata == (first or {}) | {"note": "y" * length}
            assert np.array_equal(bundle.numpy()["a"], pattern(65_000))
            assert bundle["inner"]["b"].tolist() == [1, 2, 3]
        assert inner["b"].tolist() == inner.numpy()["b"].tolist() == [1, 2, 3]
        assert store.attach(store.link("b", inner))["b"].tolist() == [1, 2, 3]


def test_metadata_counts_only_for_the_seal_that_publishes(store):
    draft = store.create("a", 2, "uint8", metadata={"k": 1}, replace=False)
    store.put("a", 0)
    with pytest.raises(tl.LimitExceeded, match="give it when the draft is created"):
        draft.seal({"long": "x" * limits.SEAL_METADATA_BYTES})
    with pytest.raises(tl.UnsupportedType, match="JSON"):
        draft.seal({"k": object()})
    with pytest.raises(tl.AlreadyExists):
        draft.seal({"refused": "x" * 1000})
    tl.attach(draft.tensor.handle)[:] = 5
    store.delete("a")
    assert draft.seal() == store.get("a").handle
    assert (store.get("a").metadata, store.get("a").tolist()) == ({"k": 1}, [5, 5])
    with pytest.raises(tl.InvalidInput, match="has fixed the draft's metadata"):
        draft.seal({"k": 2})


@pytest.mark.parametrize("size", [200 * KIB, 20 * MIB])
def test_a_reused_file_starts_as_zeros_whoever_wipes_it(store, size):
    def leave_a_dirty_file():
        store.put("a", np.full(size + 3500, 255, "uint8"), metadata={"secret": "s" * 200})
        store.delete("a")
        return store.stats().reuses + 1

    reuses = leave_a_dirty_file()
    with store.create("a", {"x": (size - 99, "uint8"), "y": (3, "uint8")}):
        assert store.stats().reuses == reuses
    with open(f"{store.path}/names/a", "rb") as file:
        assert not file.read()[192:].strip(b"\0")

    def as_a_released_client(connection):
        request = protocol.Create(os.urandom(16), protocol.Target("a"), 1, size, draft=True)
        created = connection.call(request)
        assert not os.pread(connection.fd(), created.size, 81).strip(b"\0")
        connection.call(protocol.Abort(created.id))

    reuses = leave_a_dirty_file()
    store._link.run(as_a_released_client)
    assert store.stats().reuses == reuses


def test_files_are_not_reused_under_arrays_that_are_kept_or_forked(store):
    def make(value, seal=True):
        draft = store.create("a", MIB, "uint8")
        array = draft.tensor.numpy()
        assert not array.any()
        array[:] = value
        draft.seal() if seal else draft.abort()
        return array

    forked, (wait, wake) = make(1), os.pipe()
    if not (pid := os.fork()):
        os.read(wait, 1)
        is_whole = (forked == 1).all()
        forked[:] = 99
        os._exit(0 if is_whole else 1)
    del forked
    sealed, aborted, reuses = make(2), make(3, seal=False), store.stats().reuses
    for value in range(4, 10):
        make(value)
    os.write(wake, b"!")
    os.close(wait), os.close(wake)
    assert os.waitpid(pid, 0)[1] == 0
    assert (sealed == 2).all() and (aborted == 3).all()
    sealed[:] = aborted[:] = 99
    assert (store.get("a").numpy() == 9).all()
    assert store.stats().reuses >= reuses + 4


def test_a_dropped_draft_is_aborted_although_its_connection_was_borrowed(store):
    store.create("a", 1, "uint8").seal()
    kept = store.create("b", MIB, "uint8").tensor
    eventually(lambda: not store.stats().drafts)
    assert store.list() == ["a"] and not kept.numpy().any()

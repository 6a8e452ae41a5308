"""Create, fill in place, seal and abort."""

import multiprocessing
import os
import pickle
import subprocess
import warnings

import numpy as np
import pytest
from support import MIB, eventually, python

import tensorlib as tl

inherited = None


def fill(view):
    view.numpy()[:] = 7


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
        draft.seal()
    assert draft.seal() == store.get("a").handle


def test_strides_that_cannot_be_stored_are_not_dropped_in_silence(store):
    with pytest.warns(RuntimeWarning, match=r"strides \(8, 2\)") as caught:
        draft = store.create("a", tl.Layout((3, 8))[:, ::2], "uint8")
    assert (caught[0].filename, draft.tensor.layout) == (__file__, tl.Layout((3, 4)))

"""G1 to G7, on real processes. Crashes, pressure and bad input have files of their own too."""

import multiprocessing
import os
import pickle
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from support import MIB, eventually, pattern, python, run_python
from support.native import in_python

import tensorlib as tl
from tensorlib._core import directory

SIZES = [1000, MIB, 8 * MIB]


def churn(store, size, rounds=12):
    for i in range(rounds):
        store.put("churn", np.full(size, 200 + i, "u1"))
    store.delete("churn")


@pytest.mark.parametrize("size", SIZES)
def test_g1_an_array_outlives_delete_replace_close_and_the_service(serve, size):
    service = serve()
    store = service.connect()
    store.put("deleted", pattern(size, 1))
    store.put("replaced", pattern(size, 2))
    deleted, replaced = store.get("deleted")[1:][::2].numpy(), np.from_dlpack(store.get("replaced"))
    store.delete("deleted")
    store.put("replaced", pattern(size, 3))
    store.close()
    churn(store, size)
    service.restart()
    churn(store, size)
    service.kill()
    assert np.array_equal(deleted, pattern(size, 1)[1::2])
    assert np.array_equal(replaced, pattern(size, 2))


def test_g1_a_forked_child_keeps_what_its_parent_let_go(store):
    store.put("a", np.full(MIB, 1, "u1"))
    code = """
        array = tl.connect(sys.argv[1]).get("a").numpy()
        if os.fork():
            os._exit(0)
        input()
        print(array.min(), array.max())
    """
    with python(code, store.path) as parent:
        parent.wait()
        store.delete("a")
        churn(store, MIB)
        assert parent.communicate("\n")[0] == "1 1\n"


@pytest.mark.parametrize("size", SIZES)
def test_g2_a_reader_that_writes_changes_only_its_own_pages(store, size):
    store.put("a", pattern(size))
    before = store.get("a").numpy()
    with pytest.raises(ValueError, match="WRITEABLE"):
        before.flags.writeable = True
    code = """
        import ctypes
        store = tl.connect(sys.argv[1])
        array = store.get("a").numpy()
        ctypes.memset(array.ctypes.data, 0, array.nbytes)
        print(array.max(), store.get("a").numpy().min())
    """
    assert run_python(code, store.path).split() == ["0", str(pattern(size).min())]
    assert np.array_equal(before, pattern(size))
    with pytest.raises(tl.InvalidInput, match="mutable=True"):
        store.get("a", writable=True)


@pytest.mark.parametrize("size", [1000, 200_000])
def test_g3_a_name_shows_whole_versions_and_no_gap(serve, size):
    store = serve().connect()
    writer = """
        store, name = tl.connect(sys.argv[1]), sys.argv[2]
        for i in range(1500):
            store.put(name, np.full(int(sys.argv[3]), i % 251, "u1"), metadata={"fill": i % 251})
    """
    store.put("a", np.zeros(size, "u1"), metadata={"fill": 0})
    writers = [python(writer, store.path, name, size) for name in "aab"]
    versions = [0]
    while any(process.poll() is None for process in writers):
        tensor = store.get("a")
        assert tensor.name == "a"
        assert (tensor.numpy() == tensor.metadata["fill"]).all()
        assert tensor.version >= versions[-1]
        versions.append(tensor.version)
    assert [process.communicate() and process.returncode for process in writers] == [0, 0, 0]
    assert len(set(versions)) > 10


def test_g3_a_handle_never_resolves_to_other_data(serve):
    store = serve().connect()
    handle = store.put("a", pattern(MIB))
    held = store.get("a")
    store.put("a", pattern(MIB, 1))
    assert np.array_equal(tl.attach(handle), pattern(MIB))
    del held
    churn(store, MIB)
    assert store.stats().reuses
    with pytest.raises(tl.NotFound, match="is gone"):
        tl.attach(handle)


@pytest.mark.parametrize("published", [True, False])
def test_g3_a_file_reused_between_look_up_and_open_is_noticed(serve, monkeypatch, published):
    """The kernel has found the old file, and opens it only after it has been reused."""
    store = serve().connect()
    store.put("a", pattern(MIB, 1))
    real_open = os.open
    found = real_open(f"{store.path}/names/a", os.O_PATH)  # finds it without holding it
    store.put("a", pattern(MIB, 2))
    store.put("b", pattern(MIB, 3))
    assert os.fstat(found).st_ino == os.stat(f"{store.path}/names/b").st_ino
    if not published:
        store.delete("b")

    def late_open(path, flags):
        monkeypatch.undo()
        return real_open(f"/proc/self/fd/{found}", os.O_RDONLY)

    monkeypatch.setattr(directory.os, "open", late_open)
    with in_python():
        assert np.array_equal(store.get("a", copy=published), pattern(MIB, 2))
    assert os.open is real_open
    os.close(found)


def test_g4_puts_survive_their_writer_and_the_service(serve):
    service = serve()
    code = """
        store = tl.connect(sys.argv[1])
        for size in (10, 1 << 20):
            store.put(f"a/{size}", np.arange(size))
        os.kill(os.getpid(), 9)
    """
    with python(code, service.path) as writer:
        assert writer.wait() == -signal.SIGKILL
    service.kill()
    store = service.connect(timeout=0.1)
    for _ in ("down", "up"):
        assert store.list("a/") == ["a/10", "a/1048576"]
        assert np.array_equal(store.get("a/1048576"), np.arange(1 << 20))
        assert store.info("a/10").shape == (10,)
        if service.process.poll() is not None:
            with pytest.raises(tl.ServiceUnavailable, match="tensorlib serve"):
                store.put("b", 1)
            service.start()
    assert store.put("b", 1).version == 3


def test_g5_killed_readers_and_writers_leak_nothing(serve):
    service = serve()
    store = service.connect()
    store.put("a", pattern(8 * MIB))
    code = """
        store = tl.connect(sys.argv[1])
        held = store.get("a"), store.share(np.ones(1 << 20)), store.create("b", 1 << 23, "u1")
        print(flush=True); input()
    """
    with python(code, store.path) as victim:
        victim.stdout.readline()
        store.delete("a")
        stats = store.stats()
        assert min(stats.retired, stats.shared, stats.drafts) >= 8 * MIB
        victim.kill()
    eventually(lambda: service.object_bytes() == 0)
    eventually(lambda: store.stats().used == 0)
    assert "objects/" not in Path(f"/proc/{service.pid}/maps").read_text()


def test_g6_no_room_is_an_exception_and_drops_nothing(serve):
    store = serve("--capacity", "8MiB").connect()
    store.put("kept", pattern(3 * MIB))
    store.put("held", pattern(3 * MIB))
    held = store.get("held")
    store.delete("held")
    for call in (
        lambda: store.put("a", pattern(3 * MIB)),
        lambda: store.create("a", 3 * MIB, "u1"),
    ):
        with pytest.raises(
            tl.StoreFull, match=r"3\.0 MiB.* 2\.0 MiB of 8\.0 MiB is free.* hold 3\.0 MiB.*delete"
        ):
            call()
    with pytest.raises(MemoryError, match="raise --capacity"):
        store.create("a", 1 << 50, "u1")
    del held
    store.put("a", pattern(3 * MIB))  # at once, with no wait for a probe
    assert np.array_equal(store.get("kept"), pattern(3 * MIB))


def test_a_reused_file_shows_nothing_of_its_last_content(serve):
    store = serve().connect()
    store.put(
        "secret-with-a-long-name", np.full(MIB - 1000, 0xAB, "u1"), metadata={"k": "\u00ab" * 99}
    )
    store.delete("secret-with-a-long-name")
    store.put("b", {"x": np.ones(3, "u1"), "y": np.ones(MIB - 3000, "u1"), "z": np.ones(5, "u1")})
    assert store.stats().reuses == 1
    content = Path(store.path, "names/b").read_bytes()
    assert b"\xab" not in content[80:]
    assert b"secret" not in content
    store.delete("b")
    assert not store.create("c", MIB - 1000, "u1").tensor.numpy().any()


def test_a_stopped_holder_of_a_lease_is_an_error_not_a_hang(store, monkeypatch):
    store.put("a", 1)
    code = """
        import fcntl, signal
        signal.signal(signal.SIGIO, signal.SIG_IGN)
        fcntl.fcntl(os.open(sys.argv[1], os.O_RDONLY), fcntl.F_SETLEASE, fcntl.F_WRLCK)
        print(flush=True); input()
    """
    monkeypatch.setattr(directory, "_LEASE_TIMEOUT", 0.2)
    with python(code, f"{store.path}/names/a") as holder:
        holder.stdout.readline()
        with pytest.raises(tl.Busy, match="lease"):
            store.get("a")
        holder.kill()
    assert store.get("a").item() == 1


def test_a_nameless_tensor_in_flight_is_kept_until_unpickled_or_for_the_grace_time(serve):
    service = serve("--grace", 3)
    store = service.connect()
    sent, lost = (pickle.dumps(store.share(pattern(MIB, seed))) for seed in (1, 2))
    churn(store, MIB)
    assert np.array_equal(pickle.loads(sent), pattern(MIB, 1))
    eventually(lambda: store.stats().shared == 0)
    with pytest.raises(tl.NotFound):
        pickle.loads(lost).numpy()


def test_a_nameless_tensor_in_flight_outlives_the_service(serve):
    service = serve()
    sent = pickle.dumps(service.connect().share(pattern(MIB)))
    service.restart()
    churn(service.connect(), MIB)
    assert np.array_equal(pickle.loads(sent), pattern(MIB))


def test_unpickling_never_raises_and_first_use_does(store):
    handle = store.put("a", np.arange(4))
    pickled = pickle.dumps(store.get("a"))
    store.delete("a")
    eventually(lambda: not Path(store.path, "objects", handle.id).exists())
    gone = pickle.loads(pickled)[1:]
    assert (gone.name, gone.shape) == ("a", (3,))
    with (
        multiprocessing.get_context("spawn").Pool(1) as pool,
        pytest.raises(tl.NotFound, match="gone"),
    ):
        pool.imap(np.asarray, [gone]).next(timeout=60)


def test_near_the_limit_on_mappings_small_tensors_are_read_and_large_ones_refused(store):
    if int(Path("/proc/sys/vm/max_map_count").read_text()) > 300_000:
        pytest.skip("this machine allows too many mappings to reach the limit")
    store.put("small", np.arange(5))
    store.put("large", pattern(MIB))
    code = """
        import threading
        store = tl.connect(sys.argv[1])
        held = [store.get("small") for _ in range(int(open("/proc/sys/vm/max_map_count").read()))]
        threading.Thread(target=print, args=(held[-1].latest().tolist(),)).start()
        try:
            store.get("large")
        except tl.LimitExceeded as error:
            assert "bundle" in str(error)
            del held
            store.get("large")
        else:
            sys.exit("no error")
    """
    assert run_python(code, store.path) == "[0, 1, 2, 3, 4]"


def test_readers_check_expiry_themselves(serve):
    service = serve()
    store = service.connect()
    store.put("a", np.arange(3), ttl=1.5)
    held, expires = store.get("a"), store.info("a").expires
    service.kill()
    time.sleep(max(0, expires - time.time()))
    assert ("a" in store, store.list(), held.tolist()) == (False, [], [0, 1, 2])
    with pytest.raises(tl.NotFound):
        held.latest()

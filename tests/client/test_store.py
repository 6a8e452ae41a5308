"""The life cycle of a stored tensor, through the Python client."""

import array
import collections
import copy
import enum
import json
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import MIB, eventually, memory_of, pattern, python, run_python

import tensorlib as tl
from tensorlib._core.control import is_served
from tensorlib._core.dtype import KINDS, numpy_dtype


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("count", [6, 3 * MIB])
def test_every_dtype_keeps_its_bits(store, name, count):
    dtype = numpy_dtype(name)
    value = (pattern(count * 16) % (2 if name == "bool" else 255)).view(dtype)[:count:2]
    store.put("a", value)
    found = store.get("a").numpy()
    assert found.dtype == dtype
    assert found.tobytes() == value.tobytes()


# One size for each way in: a message, a write, a mapping, and a mapping with threads.
@pytest.mark.parametrize("rows", [3, 1000, 20_000, 100_000])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda a: a,
        np.asfortranarray,
        lambda a: a.astype(">f8"),
        lambda a: np.asfortranarray(a).astype(">c16"),
        lambda a: a[::-1, 1::2],
        lambda a: a.reshape(-1, 4, 10).transpose(1, 2, 0),
        lambda a: np.broadcast_to(a[0], a.shape),
    ],
)
def test_any_arrangement_keeps_its_values(store, rows, arrange):
    value = arrange(np.arange(rows * 40.0).reshape(rows, 40))
    store.put("a", value)
    found = store.get("a")
    assert found.dtype.isnative
    assert found.layout.order == ("column-major" if value.flags.fnc else "row-major")
    assert np.array_equal(found.numpy(), value)


def test_a_strided_put_makes_no_temporary_copy(store):
    code = """
        import tracemalloc
        store, value = tl.connect(sys.argv[1]), np.ones((64, 512, 512), ">f4")
        tracemalloc.start()
        for view in (value[::2, ::-1], value.T, value.transpose(1, 0, 2), value.view("<f4")[:, 1:]):
            store.put("a", view)
        print(tracemalloc.get_traced_memory()[1])
    """
    assert int(run_python(code, store.path)) < MIB


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (2.5, np.array(2.5)),
        (np.float16(2), np.array(2, "f2")),
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
        (np.zeros((0, 3), "i2"), np.zeros((0, 3), "i2")),
        (b"\x01\x02", np.array([1, 2], "u1")),
        (bytearray(b"\x01"), np.array([1], "u1")),
        (array.array("f", [1.5]), np.array([1.5], "f4")),
        (tl.from_dlpack(np.arange(4))[::-2], np.array([3, 1])),
    ],
)
def test_array_likes(store, value, expected):
    store.put("a", value)
    np.testing.assert_array_equal(store.get("a").numpy(), expected, strict=True)


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (np.array([None, 1]), "object"),
        (object(), "tl.pickled"),
        ([["a"], ["b"]], "string.*tl.column"),
        (["a", 1], "string.*tl.column"),
        (["a", b"b"], "string.*tl.column"),
        ("text", "string"),
        (np.zeros(2, "i4,O"), "not plain NumPy values"),
        (np.zeros(2, "i4,f4")[["f1", "f0"]], "out of order.*repack_fields"),
        (np.zeros(2, "V4"), "void32"),
        (np.ma.array(["a"], mask=[True]), "masked"),
        (np.ma.array([1], mask=[True]), "masked"),
        ([np.ma.array([1], mask=[True])], "masked"),
        ([np.datetime64(0, "s")], "datetime.*NumPy array"),
        (np.zeros(2, np.longdouble), "float128"),
        ([[1], [2, 3]], "differ in shape"),
        ([2**63 + 1, -1], "rounded"),
        ([collections.namedtuple("Row", "id x")(2**60 + 1, 0.5)], "rounded"),
        (collections.deque([2**60 + 1, 0.5]), "rounded"),
        ([range(2**60, 2**60 + 2), [0.5, 1]], "rounded"),
        ([np.int64(2**60 + 1), 0.5], "rounded"),
        ([np.array([-(2**60) - 1]), np.array([0.5])], "rounded"),
        ([tl.from_dlpack(np.array([2**60 + 1], "u8")), [-1]], "rounded"),
    ],
)
def test_g7_what_cannot_come_back_right_is_refused_by_name(store, value, reason):
    before = store.put("a", [1])
    with pytest.raises(tl.TensorlibError, match=reason):
        store.put("a", value)
    assert store.get("a").handle == before


@pytest.mark.parametrize("name", ["a/b/c", "é" * 100, " ", "a\\b", "..a", "%2F", "<b>", "staging"])
def test_good_names(store, name):
    store.put(name, [1])
    assert (store.list(), store.get(name).name, name in store) == ([name], name, True)


@pytest.mark.parametrize(
    "name",
    [
        "",
        "/a",
        "a/",
        "a//b",
        ".",
        "../x",
        "a/..",
        "a\n",
        "a\0",
        "a\x1fb",
        "\x9b",
        "\udc80",
        "é" * 101,
        5,
    ],
)
def test_bad_names(store, name):
    for call in (store.get, store.delete, store.info, store.queue, lambda name: store.put(name, 1)):
        with pytest.raises((tl.InvalidInput, tl.UnsupportedType), match="name") as caught:
            call(name)
        assert str(caught.value).isprintable()


@pytest.mark.parametrize("size", [8, MIB])
def test_replacing_and_its_guards(store, size):
    first = store.put("a", pattern(size, 1), if_version=0)
    with pytest.raises(tl.AlreadyExists):
        store.put("a", pattern(size, 2), replace=False)
    second = store.put("a", pattern(size, 2), if_version=first.version)
    assert second.version > first.version
    with pytest.raises(tl.VersionConflict, match=f"is at version {second.version}"):
        store.put("a", pattern(size, 3), if_version=first.version)
    with pytest.raises(tl.VersionConflict):
        store.delete("a", if_version=first.version)
    assert np.array_equal(store.get("a"), pattern(size, 2))
    store.delete("a", if_version=second.version)
    for call in (store.get, store.delete, store.info):
        with pytest.raises(KeyError, match="no tensor is named 'a'"):
            call("a")
    assert store.put("a", 1).version > second.version


def test_list_info_and_stats(store):
    names = [f"n/{i:03}" for i in range(600)]
    for name in reversed(names):
        store.put(name, 1)
    handle = store.put("x", np.zeros((2, 3), "f2"), metadata={"k": [1, np.int8(2), 2**70]}, ttl=600)
    assert store.list() == [*names, "x"]
    assert store.list("n/59") == names[590:]
    info = store.info("x")
    assert (info.dtype, info.shape, info.nbytes, info.handle) == ("float16", (2, 3), 12, handle)
    assert (info.expires - info.created, info.held) == (pytest.approx(600), False)
    held = store.get("x")
    assert held.metadata == info.metadata == {"k": [1, 2, 2**70]}
    assert store.info("x").held
    stats = store.stats()
    assert (stats.objects, stats.stored) == (601, 601 * os.sysconf("SC_PAGESIZE"))


@pytest.mark.parametrize(
    "metadata", [{"a": b"x"}, {1: 2}, {"a": float("nan")}, [1], {"a": "\udc80"}]
)
def test_metadata_is_json_or_is_refused(store, metadata):
    with pytest.raises(tl.TensorlibError, match="metadata"):
        store.put("a", 1, metadata=metadata)


def test_get_waits(store):
    with pytest.raises(tl.NotFound, match=r"after 0\.05 s"):
        store.get("late", timeout=0.05)
    with ThreadPoolExecutor() as threads:
        waits = [threads.submit(store.get, "late", timeout=t) for t in (None, 60, float("inf"))]
        run_python("tl.connect(sys.argv[1]).put('late', 7)", store.path)
        assert [wait.result().item() for wait in waits] == [7, 7, 7]
    with pytest.raises(tl.InvalidInput, match="timeout"):
        store.get("other", timeout=-1)


def test_handles_and_pickles_name_the_very_view(store):
    value = np.arange(600).reshape(20, 30)
    handle = store.put("a", value)
    assert store.get("a").handle == handle
    view = store.get("a")[15:2:-3, None, ::7].T
    code = """
        import pickle
        print(tl.attach(sys.argv[1]).tolist(), pickle.loads(bytes.fromhex(sys.argv[2])).tolist())
    """
    expected = value[15:2:-3, None, ::7].T.tolist()
    assert run_python(code, view.handle, pickle.dumps(view).hex()) == f"{expected} {expected}"
    assert tl.attach(pickle.loads(pickle.dumps(view.handle))).layout == view.layout
    assert pickle.loads(pickle.dumps(store)).get("a").handle == handle
    with pytest.raises(tl.InvalidInput, match="not a handle"):
        tl.attach("a")


def test_latest_keeps_the_view(store):
    store.put("a", np.arange(6))
    view = store.get("a")[1::2]
    assert view.latest() is view
    store.put("a", np.arange(6) * 10.0)
    assert view.latest().tolist() == [10, 30, 50]
    whole = store.get("a")
    store.put("a", np.arange(2))
    assert whole.latest().shape == (2,)
    with pytest.raises(tl.VersionConflict, match="another shape"):
        view.latest()
    store.delete("a")
    with pytest.raises(tl.NotFound):
        whole.latest()


def test_latest_does_not_guess_between_members_that_were_tied(store):
    tied = np.zeros(2)
    store.put("m", {"a": tied, "b": tied})
    member = store.get("m")["b"]
    store.put("m", dict.fromkeys("ab", np.ones(2)))
    assert member.latest().tolist() == [1, 1]
    store.put("m", {"a": np.ones(2), "b": np.full(2, 2.0)})
    with pytest.raises(tl.VersionConflict):
        member.latest()


def test_arguments_may_be_numpy_scalars_or_enums(store):
    name = enum.Enum("Names", {"A": "a"}, type=str).A
    handle = store.put(name, 1, ttl=np.int64(600), if_version=np.int64(0))
    assert store.get(name).name == store.list(np.str_("a"))[0] == "a"
    store.delete(name, if_version=np.int64(handle.version))
    with pytest.raises(tl.NotFound):
        store.get(name, timeout=np.float32(0.01))
    with pytest.raises(tl.QueueEmpty):
        store.queue(np.str_("q"), np.int64(0)).get(timeout=np.float64(0.01))
    with pytest.raises(tl.UnsupportedType, match="'evictible' is not an option"):
        store.create("a", 1, "u1", evictible=True)


def test_a_deep_copy_is_private(store):
    store.put("m", {"x": [np.zeros(2)]}, mutable=True)
    bundle = store.get("m", writable=True)
    copy.deepcopy(bundle)["x"][0][:] = 1
    copy.deepcopy(bundle["x"][0])[:] = 1
    assert bundle["x"][0].tolist() == [0, 0]


def test_the_locals_of_a_failed_copy_can_be_printed(store, tmp_path):
    code = """
        import traceback
        from tensorlib._core.payload import Region
        short = open(sys.argv[2], "wb+")
        region = Region(np.dtype("u1"), (1 << 24,), 0, False, short.fileno())
        try:
            tl.connect(sys.argv[1]).put("a", region)
        except tl.InvalidInput as error:
            print(*traceback.TracebackException.from_exception(error, capture_locals=True).format())
    """
    assert "became shorter" in run_python(code, store.path, tmp_path / "empty")


def test_reading_keeps_no_descriptor_and_never_calls_the_service(serve):
    service = serve()
    store = service.connect()
    handle = store.put("a", pattern(MIB))
    service.process.send_signal(signal.SIGSTOP)
    before = len(os.listdir("/proc/self/fd"))
    held = [store.get("a").latest() for _ in range(50)] + [tl.attach(handle)]
    assert len(os.listdir("/proc/self/fd")) <= before
    assert "a" in store
    assert np.array_equal(held[-1], pattern(MIB))
    with pytest.raises(tl.ServiceUnavailable):
        service.connect(timeout=0).stats()


def test_workers_hold_one_copy(store):
    store.put("a", np.ones(128 * MIB, "u1"))
    code = """
        print(flush=True); input()
        a = tl.connect(sys.argv[1]).get("a").numpy()
        print(a.sum(), flush=True); input()
    """
    workers = [python(code, store.path) for _ in range(4)]
    for worker in workers:
        worker.stdout.readline()
    before = sum(memory_of(worker.pid, "Pss", "smaps_rollup") for worker in workers)
    for worker in workers:
        print(file=worker.stdin, flush=True)
        assert int(worker.stdout.readline()) == 128 * MIB
    grown = sum(memory_of(worker.pid, "Pss", "smaps_rollup") for worker in workers) - before
    for worker in workers:
        worker.communicate("\n")
    assert 0.9 < grown / (128 * MIB) < 1.1


def test_one_client_across_threads_and_forks(store):
    code = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        store, stop = tl.connect(sys.argv[1]), threading.Event()
        def work(name, rounds):
            for i in range(rounds):
                value = np.full(100 if i % 2 else 100_000, i)
                assert store.put(name, value).name == name
                assert (store.get(name).numpy() == i).all()
        with ThreadPoolExecutor(4) as threads:
            jobs = [threads.submit(work, f"t{n}", 150) for n in range(4)]
            for n in range(12):
                if not (pid := os.fork()):
                    work(f"p{n}", 4)
                    os._exit(0)
                assert os.waitpid(pid, 0)[1] == 0
            [job.result() for job in jobs]
        print(len(store.list()))
    """
    assert run_python(code, store.path) == "16"


def test_an_interrupted_wait_does_not_answer_the_next_request(store):
    def interrupt(*_):
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGUSR1, interrupt)
    main = threading.main_thread().ident
    threading.Timer(0.1, signal.pthread_kill, (main, signal.SIGUSR1)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            store.get("a", timeout=None)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert store.put("a", 1).version == store.get("a").version


def test_connect_without_a_store_says_what_to_do(shm_path):
    with pytest.raises(ConnectionError, match="tensorlib serve"):
        tl.connect(shm_path / "none")


def test_racers_start_one_service_at_a_long_path(shm_path):
    path = shm_path / ("long" * 40)
    code = (
        "store = tl.connect(start=True); store.put(str(os.getpid()), 1); print(store.stats().pid)"
    )
    racers = [python(code, env=os.environ | {"TENSORLIB_STORE": str(path)}) for _ in range(5)]
    pids = {racer.communicate()[0] for racer in racers}
    try:
        assert len(pids) == 1
        assert len(tl.connect(path).list()) == 5
    finally:
        for pid in pids:
            os.kill(int(pid), signal.SIGTERM)
    eventually(lambda: not is_served(str(path)))


def test_a_service_that_cannot_start_says_why(shm_path):
    (shm_path / "notes.txt").write_text("mine")
    with pytest.raises(tl.ServiceUnavailable, match="not a store and has other files"):
        tl.connect(shm_path, start=True)
    assert os.listdir(shm_path) == ["notes.txt"]


def test_a_temporary_store_goes_and_its_arrays_stay():
    with tl.temporary_store(capacity="16MiB") as store:
        store.put("a", pattern(MIB))
        kept, stats = store.get("a").numpy(), store.stats()
    assert stats.capacity == 16 * MIB
    assert not Path(store.path).exists()
    assert not Path(f"/proc/{stats.pid}").exists()
    assert np.array_equal(kept, pattern(MIB))
    for call in (lambda: store.get("a", timeout=None), lambda: store.put("a", 1)):
        with pytest.raises(tl.ServiceUnavailable, match="is gone"):
            call()


def test_a_temporary_store_goes_when_its_owner_is_killed():
    with python("with tl.temporary_store() as s: print(s.path, flush=True); input()") as owner:
        path = Path(owner.stdout.readline().strip())
        assert (path / "names").is_dir()
        owner.kill()
    eventually(lambda: not path.exists())


def test_a_temporary_store_goes_when_its_owner_is_killed_as_it_starts():
    code = """
        import subprocess
        def start_and_die(command, start=subprocess.Popen, **options):
            start(command, **options)
            print(command[command.index("--store") + 1], flush=True)
            os.kill(os.getpid(), 9)
        subprocess.Popen = start_and_die
        tl.temporary_store().__enter__()
    """
    with python(code) as owner:
        path = Path(owner.stdout.readline().strip())
    eventually(lambda: not path.exists())


def test_info_and_stats_turn_into_json(store):
    handle = store.put("a", np.ones((2, 3)), metadata={"k": 1})
    info, stats = json.loads(json.dumps([store.info("a").to_dict(), store.stats().to_dict()]))
    assert (info["shape"], info["metadata"], info["handle"]) == ([2, 3], {"k": 1}, str(handle))
    assert stats["free"] == stats["capacity"] - stats["used"] + stats["pooled"]


def test_habits_from_other_interfaces_get_an_error_and_no_endless_wait(store):
    with pytest.raises(TypeError):
        store.get("typo", None)
    with pytest.raises(TypeError):
        store.queue("q").get(False)
    with pytest.raises(tl.UnsupportedType, match="end of a queue"):
        store.queue("q").put(None)
    with pytest.raises(tl.InvalidInput, match="not the URL"):
        tl.connect("http://127.0.0.1:8470", start=True)


def test_load_reports_its_progress(store, tmp_path):
    np.savez(tmp_path / "a.npz", a=np.ones(9 * MIB, "uint8"), b=np.ones(3, "uint8"))
    calls, total = [], 9 * MIB + 3
    store.load("a", tmp_path / "a.npz", progress=lambda *call: calls.append(call))
    assert len(calls) > 2 and calls == sorted(set(calls)) and calls[-1] == (total, total)
    with pytest.raises(ZeroDivisionError):
        store.load("b", tmp_path / "a.npz", progress=lambda *_: 1 / 0)
    assert store.list() == ["a"]

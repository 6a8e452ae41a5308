"""Running short of descriptors and memory, and sharing a machine with other programs."""

import os
import pickle
import resource
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zlib import crc32

import numpy as np
import pytest
from support import KIB, MIB, Service, eventually, memory_of, need_root, pattern, run_python

import tensorlib as tl
from tensorlib._core.objectfile import PREFIX_SIZE, read_header


@pytest.mark.parametrize("umask", [0, 0o022, 0o077])
def test_nothing_that_the_service_makes_is_open_for_others_to_write(serve, shm_path, umask):
    env = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    service = serve(
        *("--spill-dir", shm_path / "disk/a/b", "--read-group", os.getegid()),
        path=shm_path / "new/parents/store",
        umask=umask,
        http=True,
        env=env | {"PYTHONPYCACHEPREFIX": str(shm_path / "pycache")},
    )
    service.connect().put("a", 1)
    modes = {path: path.stat().st_mode for path in shm_path.rglob("*")}
    late = [path for path in modes if "pycache" not in path.parts or "fastapi" in path.parts]
    assert [p for p in late if modes[p] & 0o022 and not stat.S_ISSOCK(modes[p])] == []
    readable = ("new", "new/parents", "new/parents/store/names", "new/parents/store/names/a")
    assert all(modes[shm_path / path] & 0o004 for path in readable)


def test_a_service_that_is_out_of_descriptors_says_so_and_goes_on(serve):
    service = serve(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)))
    store = service.connect()
    store.put("first", 1, ttl=1e-3)  # its connection stays open
    with ThreadPoolExecutor(150) as threads:
        waits = [threads.submit(service.connect().get, "later", timeout=120) for _ in range(150)]
        eventually(lambda: sum(job.done() for job in waits) == 150 - 64 + 1, 60)
        store.put("later", pattern(8 * MIB))
    refusals = {str(job.exception()) for job in waits if job.exception()}
    assert refusals == {
        "the service has 64 connections; close some clients, or raise its ulimit -n"
    }

    waits.clear()
    store.put("later", 1)  # which leaves a file in the pool, for housekeeping to free
    assert store.stats().pooled
    resource.prlimit(service.pid, resource.RLIMIT_NOFILE, (3, 128))
    with pytest.raises(tl.Busy, match="no free file descriptor"):
        store.put("a", 1)
    eventually(lambda: service.object_bytes() < MIB or service.process.poll() is not None)
    resource.prlimit(service.pid, resource.RLIMIT_NOFILE, (128, 128))
    assert store.put("a", 1).name == "a"
    assert "Traceback" not in service.log


NO_MORE_THREADS = """if True:
    import signal, threading
    from tensorlib_service import cli
    def refuse(thread):
        raise RuntimeError("can't start new thread")
    signal.signal(signal.SIGUSR1, lambda *_: setattr(threading.Thread, "start", refuse))
    cli.main()
"""


def test_a_service_that_can_start_no_thread_uses_those_it_has(serve):
    service = serve("--capacity", "256MiB", command=[sys.executable, "-c", NO_MORE_THREADS])
    store, value = service.connect(), pattern(24 * MIB)
    store.stats()
    service.process.send_signal(signal.SIGUSR1)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: store.put(name, value), "abcdefgh"))
    for name in "abcdefgh":
        assert np.array_equal(store.get(name), value)
        store.delete(name)
    eventually(lambda: store.stats().used == service.object_bytes() == 0)


SHORTAGES = {
    "descriptors": """
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 1024))
    """,
    "address space": """
        room = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
        resource.setrlimit(resource.RLIMIT_AS, (room + (8 << 20), -1))
    """,
    "an interrupt": """
        from tensorlib._client import queue as queues
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        queues.from_reply = lambda *_: signal.raise_signal(signal.SIGINT)
    """,
}


@pytest.mark.parametrize("shortage", SHORTAGES)
def test_an_item_that_its_consumer_cannot_take_stays_at_the_head(store, shortage):
    queue = store.queue("q")
    queue.put(pattern(32 * MIB))
    queue.put(2)
    consumer = f"""
        import resource, signal
        queue = tl.connect(sys.argv[1]).queue("q")
        queue.qsize()
        {SHORTAGES[shortage]}
        for _ in range(3):
            try:
                queue.get()
            except (tl.LimitExceeded, KeyboardInterrupt):
                print(queue.qsize())
    """
    assert run_python(consumer, store.path).split() == ["2"] * 3
    assert np.array_equal(queue.get(timeout=0), pattern(32 * MIB))
    assert queue.get(timeout=0).item() == 2


def test_an_old_service_leaves_the_socket_of_a_new_one(serve):
    old = serve()
    old.process.send_signal(signal.SIGSTOP)
    subprocess.run(["rm", "-r", *Path(old.path).iterdir()], check=True)
    new = serve(path=old.path)
    old.process.send_signal(signal.SIGCONT)
    assert old.process.wait(60) == 1
    assert new.connect(timeout=1).put("a", 1).version == 1


def test_a_second_service_is_refused_even_if_the_lock_was_removed(serve):
    first = serve()
    Path(first.path, "lock").unlink()
    second = Service(path=first.path)
    second.spawn()
    try:
        assert second.process.wait(60) == 1
        assert "another service is running" in second.log
    finally:
        second.close()


def test_a_restart_keeps_no_manifests(serve):
    service = serve()
    store, before = service.connect(), memory_of(service.pid, "VmHWM")
    for i in range(100):
        store.put(str(i), 1, metadata={"text": "x" * 1_000_000})
    assert service.restart().connect().stats().objects == 100
    assert memory_of(service.pid, "VmHWM") < before + 20 * MIB


@pytest.mark.parametrize("size", [1, 10_000, 100_000, 1_000_000])
def test_the_checksum_of_a_header_is_right_wherever_its_manifest_was_checked(store, size):
    store.put("a", pattern(200 * KIB), metadata={"text": "x" * size})
    with open(f"{store.path}/names/a", "rb") as file:
        header = read_header(file.fileno(), os.fstat(file.fileno()).st_size)
        raw = file.read(PREFIX_SIZE + 1 + len(header.manifest))
    assert int.from_bytes(raw[12:16], "little") == crc32(raw[16:])


READ_ONLY = """
    import ctypes, pickle, resource
    def anonymous():
        return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) << 10
    {limit}
    before = anonymous()
    value = {value}
    assert value.numpy().sum() == 256 << 20 and not value.writable
    print((anonymous() - before) >> 20)
    bytearray(32 << 20)
"""
DATA_LIMIT = """used = int(open("/proc/self/status").read().split("VmData:")[1].split()[0]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + (64 << 20),) * 2)"""
MLOCKALL = "assert not ctypes.CDLL(None).mlockall(2)"


@pytest.mark.parametrize("limit", [DATA_LIMIT, MLOCKALL], ids=["RLIMIT_DATA", "mlockall"])
def test_read_only_mappings_are_neither_charged_nor_copied(serve, limit):
    if limit == MLOCKALL:
        need_root()
    service = serve()
    service.connect().put("a", np.ones(256 * MIB, np.uint8))
    client = service.connect(copy_on_write=False)

    def growth(value, pickled=None):
        code = READ_ONLY.format(limit=limit, value=value)
        return int(run_python(code, service.path, pickle.dumps(pickled).hex()))

    connect, unpickle = (
        "tl.connect(sys.argv[1], copy_on_write=False)",
        "pickle.loads(bytes.fromhex(sys.argv[2]))",
    )
    assert growth(f"{connect}.get('a')") < 16
    assert growth(f"tl.attach({connect}.info('a').handle)") < 16
    assert growth(f"{unpickle}.get('a')", client) < 16
    assert growth(unpickle, client.get("a")) < 16
    client.queue("q").put(client.get("a"))
    assert growth(f"{unpickle}.get()", client.queue("q")) < 16
    if limit == MLOCKALL:
        assert growth("tl.connect(sys.argv[1]).get('a')") >= 256
    else:
        with pytest.raises(AssertionError, match=r"MemoryError|copy_on_write=False"):
            growth("tl.connect(sys.argv[1]).get('a')")


def test_a_read_only_client_still_writes(serve):
    store = serve().connect(copy_on_write=False)
    with store.create("a", 3, "int32", mutable=True) as tensor:
        tensor[:] = 1
    store.get("a", writable=True)[0] = 2
    assert tensor.tolist() == store.get("a").tolist() == [2, 1, 1]
    with pytest.raises(tl.CopyRequired, match="read-only"):
        store.get("a").__dlpack__(copy=False)

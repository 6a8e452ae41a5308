"""Capacity, pressure, expiry and spilling."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from support import GIB, KIB, MIB, eventually, need_root, pattern

import tensorlib as tl
from tensorlib_service.store.linux import cgroups

UNIT = MIB - 4 * KIB  # with its header, a little under 1 MiB
SLOW_DISK = """if True:
    import os, time, tensorlib_service.cli
    os.fsync = lambda fd: time.sleep(0.7)
    tensorlib_service.cli.main()
"""


@contextmanager
def tmpfs(path, options):
    need_root()
    path.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", path]).returncode:
        pytest.skip("cannot mount here")
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def fill_up(path):
    with open(path, "wb", buffering=0) as file, pytest.raises(OSError, match="No space"):
        while True:
            file.write(bytes(MIB))


def test_on_a_64_mb_tmpfs(serve, tmp_path):
    with tmpfs(tmp_path / "shm", "size=64m") as volume:
        service = serve(path=volume / "store")
        store = service.connect()
        assert "--shm-size" in service.log
        assert store.stats().capacity == 60 * MIB
        with pytest.raises(tl.StoreFull, match=r"190\.7 MiB.*60\.0 MiB of 60\.0 MiB is free"):
            store.put("a", np.zeros(200 * 10**6, "u1"))
        store.put("kept", pattern(20 * MIB))
        draft = store.create("draft", 20 * MIB, "uint8")
        fill_up(volume / "another-program")
        for size in (1, MIB, 10 * MIB):
            with pytest.raises(tl.StoreFull, match="other programs fill"):
                store.put("a", pattern(size))
        draft.tensor[:] = 1  # would be SIGBUS, had any page not been reserved
        draft.seal()
        service.restart()
        assert np.array_equal(store.get("kept"), pattern(20 * MIB))
        store.delete("kept")
        store.put("a", pattern(10 * MIB), evictable=True)
        store.put("b", pattern(15 * MIB))
        assert store.list() == ["b", "draft"]


def test_a_tmpfs_with_no_free_inode(serve, tmp_path):
    with tmpfs(tmp_path / "shm", "size=64m,nr_inodes=40") as volume:
        store = serve(path=volume / "store").connect()
        for size in (1, MIB):
            with pytest.raises(tl.StoreFull):
                for i in range(40):
                    store.put(f"{size}/{i}", pattern(size))
            for name in store.list():
                assert np.array_equal(store.get(name), pattern(size))
                store.delete(name)


@pytest.mark.parametrize(
    ("cgroup", "mount", "files"),
    [
        (
            "0::/pod/app",
            "/ {} rw - cgroup2 cgroup2 rw",
            {"pod/memory.max": GIB, "pod/app/memory.max": "max"},
        ),
        ("0::/", "/ {} rw - cgroup2 cgroup2 rw", {"memory.max": GIB}),
        (
            "4:cpu,memory:/a",
            "/ {} rw - cgroup cgroup rw,cpu,memory",
            {"a/memory.limit_in_bytes": GIB, "memory.limit_in_bytes": 2**63 - 4096},
        ),
        (
            "4:memory:/docker/1",
            "/docker/1 {} rw - cgroup cgroup rw,memory",
            {"memory.limit_in_bytes": GIB},
        ),
    ],
)
def test_cgroup_layouts(tmp_path, cgroup, mount, files):
    (tmp_path / "cgroup").write_text(f"9:pids:/other\n{cgroup}\n")
    (tmp_path / "mountinfo").write_text(f"1 0 0:1 {mount.format(tmp_path / 'fs')}\n")
    assert cgroups.cgroup_limit(tmp_path) is None
    for name, content in files.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(f"{content}\n")
    assert cgroups.cgroup_limit(tmp_path) == GIB


@pytest.fixture
def cgroup():
    """A real cgroup of 400 MiB, below the one that the tests are in."""
    need_root()
    groups = dict(
        line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()
    )
    if "memory" in groups:
        parent, file = Path(f"/sys/fs/cgroup/memory{groups['memory']}"), "memory.limit_in_bytes"
    else:
        parent, file = Path(f"/sys/fs/cgroup{groups['']}"), "memory.max"
    group = parent / f"tensorlib-test-{os.getpid()}"
    try:
        group.mkdir()
        (group / file).write_text(str(400 * MIB))
    except OSError:
        if group.exists():
            group.rmdir()
        pytest.skip("cannot make a memory cgroup here")
    yield group
    eventually(lambda: not (group / "cgroup.procs").read_text())
    group.rmdir()


def test_in_a_cgroup_the_service_refuses_rather_than_be_killed(cgroup, serve):
    service = serve(
        "--capacity",
        "8GiB",
        http=True,
        preexec_fn=lambda: (cgroup / "cgroup.procs").write_text("0"),
    )
    store = service.connect()
    assert store.stats().capacity == 240 * MIB
    assert "the memory limit" in service.log
    with pytest.raises(tl.StoreFull):
        for i in range(100):
            store.put(str(i), np.ones(8 * MIB, "u1"))
    assert len(store.list()) == 29
    assert service.process.poll() is None


def test_expiry_frees_memory_and_survives_a_restart(serve):
    service = serve()
    store = service.connect()
    store.put("replaced", 1, ttl=0.2)
    store.put("replaced", 2)
    handle = store.put("a", pattern(64 * KIB), ttl=3)
    service.restart()
    events = store.watch(timeout=30)
    if "a" in store:
        assert next(events) == tl.Event("expire", "a", handle.version)
    eventually(lambda: store.stats().used == store.stats().stored == 4 * KIB)
    assert store.list() == ["replaced"]
    store.put("a", 1, replace=False)
    with pytest.raises(tl.InvalidInput, match="ttl"):
        store.put("a", 1, ttl=0)


def test_eviction_takes_the_oldest_unheld_evictable_and_only_if_that_helps(serve):
    store = serve("--capacity", "4MiB").connect()
    store.put("durable", pattern(UNIT))
    for name in "abc":
        store.put(name, pattern(UNIT), evictable=True)
    held, events = store.get("a"), store.watch()
    with pytest.raises(tl.StoreFull):
        store.put("large", pattern(3 * UNIT))
    assert store.list() == ["a", "b", "c", "durable"]
    store.put("d", pattern(UNIT))
    assert store.list() == ["a", "c", "d", "durable"]
    assert (next(events).kind, store.stats().evictions) == ("evict", 1)
    assert np.array_equal(held, pattern(UNIT))


def test_a_refusal_says_what_takes_the_room(serve):
    store, five = serve("--capacity", "8MiB").connect(), pattern(5 * MIB)
    store.queue("q").put(five)
    with pytest.raises(tl.StoreFull, match=r"queues take 5\.0 MiB.*maxsize"):
        store.put("a", five)
    store.queue("q").delete()
    draft = store.create("a", five.shape, five.dtype)
    with pytest.raises(tl.StoreFull, match=r"unsealed writes take 5\.0 MiB.*drafts"):
        store.put("b", five)
    draft.seal()
    with pytest.raises(tl.StoreFull, match=r"named tensors take 5\.0 MiB.*deleting 'a' first"):
        store.put("a", five)


def test_a_put_that_must_fail_evicts_nothing(serve):
    store = serve("--capacity", "2MiB").connect()
    version = store.put("a", pattern(UNIT), evictable=True).version
    queue = store.queue("q", maxsize=1)
    queue.put(1)
    with pytest.raises(tl.QueueFull):
        queue.put(pattern(3 * MIB // 2), timeout=0)
    with pytest.raises(tl.StoreFull):
        store.put("a", pattern(3 * MIB // 2), if_version=version)
    assert store.list() == ["a"]


def test_a_victim_that_is_opened_for_writing_before_its_turn_keeps_the_writes(serve, tmp_path):
    service = serve(
        "--spill-dir", tmp_path, "--capacity", "4MiB", command=[sys.executable, "-c", SLOW_DISK]
    )
    store = service.connect()
    store.put("first", pattern(UNIT))
    store.put("mutable", np.zeros(UNIT, "u1"), mutable=True)
    store.put("last", pattern(UNIT))

    def wait_for_files(count):
        eventually(lambda: sum(path.is_file() for path in tmp_path.rglob("*")) >= count)

    with ThreadPoolExecutor() as threads:
        large = threads.submit(store.put, "large", pattern(5 * MIB // 2))
        wait_for_files(1)
        writer = store.get("mutable", writable=True)
        wait_for_files(2)
        time.sleep(0.2)  # the copy is done, and the slow sync is under way
        writer[0] = 77
        del writer
        large.result()
    assert store.get("mutable")[0].item() == 77


def test_the_pool_gives_way_and_drains_when_idle(serve):
    service = serve("--capacity", "16MiB")
    store = service.connect()
    store.put("a", pattern(7 * MIB))
    store.delete("a")
    assert store.stats().pooled >= 7 * MIB
    store.put("a", pattern(15 * MIB))
    store.delete("a")
    store.put("a", pattern(MIB))
    store.delete("a")
    eventually(lambda: not service.object_bytes())


def test_spilling_takes_four_times_the_capacity_across_restarts(serve, tmp_path):
    service = serve("--capacity", "16MiB", "--spill-dir", tmp_path, http=True)
    store = service.connect()
    sizes = [3 * MIB, UNIT, 50 * KIB] * 17
    handles = [
        store.put(str(i), {"x": pattern(size, i)}, metadata={"i": i})
        for i, size in enumerate(sizes)
    ]
    assert sum(sizes) > 4 * 16 * MIB > 4 * service.object_bytes() - 1
    assert (store.info("0").spilled, store.info("0").metadata) == (True, {"i": 0})

    def check(i):
        bundle = store.get(str(i)) if i % 2 else tl.attach(handles[i])
        assert bundle.handle == handles[i]
        assert np.array_equal(bundle["x"], pattern(sizes[i], i))

    for _ in range(2):
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(check, sorted([*range(len(sizes))] * 2)))
        service.restart()
    with service.http() as http:
        assert http.get("/v1/data/0?member=x&format=raw").content == pattern(sizes[0], 0).tobytes()
        assert Path(service.path, http.get("/v1/tensors/3").json()["file"]).stat().st_size > 3 * MIB
    assert service.object_bytes() <= 16 * MIB
    for name in store.list():
        store.delete(name)
    assert store.stats().spilled == 0
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_held_tensors_are_not_spilled_and_writes_to_mutable_ones_survive(serve, tmp_path):
    store = serve("--capacity", "3200KiB", "--spill-dir", tmp_path).connect()
    store.put("held", pattern(UNIT))
    store.put("mutable", np.zeros(UNIT, "u1"), mutable=True)
    held = store.get("held")
    for value in (1, 2):
        store.get("mutable", writable=True)[value] = value
        store.put("other", pattern(2 * UNIT))
        assert (store.info("held").spilled, store.info("mutable").spilled) == (False, True)
        store.delete("other")
    assert store.get("mutable")[:3].tolist() == [0, 1, 2]
    assert held.latest() is held


@pytest.fixture
def spilled(serve, tmp_path):
    """A service with "a" spilled and room to bring it back, and the file on disk."""
    service = serve("--capacity", "2MiB", "--spill-dir", tmp_path)
    store = service.connect()
    store.put("a", pattern(UNIT))
    store.put("b", pattern(3 * MIB // 2))
    store.delete("b")
    (file,) = [path for path in tmp_path.rglob("*") if path.is_file()]
    return service, file


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_spill_file_is_refused_until_it_is_mended(spilled, damage):
    service, file = spilled
    good = file.read_bytes()
    if damage == "remove":
        file.unlink()
    else:
        file.write_bytes(good[:-1] + (bytes([good[-1] ^ 1]) if damage == "flip" else b""))
    with pytest.raises(tl.Damaged, match="was spilled to"):
        service.connect().get("a")
    file.write_bytes(good)
    assert np.array_equal(service.connect().get("a"), pattern(UNIT))


def test_a_spilled_tensor_needs_the_service_which_remembers_the_directory(spilled, serve):
    service, _ = spilled
    service.kill()
    store = service.connect(timeout=0)
    assert store.info("a").spilled
    with pytest.raises(tl.ServiceUnavailable):
        store.get("a")
    serve(path=service.path)
    assert np.array_equal(store.get("a"), pattern(UNIT))


def loses_nothing(store, reason):
    store.put("evictable", pattern(UNIT // 2), evictable=True)
    store.put("a", pattern(3 * UNIT))
    with pytest.raises(tl.StoreFull, match=f"spilling to .* failed.*{reason}"):
        store.put("b", pattern(3 * UNIT))
    assert store.list() == ["a", "evictable"]
    assert np.array_equal(store.get("a"), pattern(3 * UNIT))


def test_a_full_disk_loses_nothing(serve, tmp_path):
    with tmpfs(tmp_path / "disk", "size=1m") as disk:
        loses_nothing(serve("--capacity", "4MiB", "--spill-dir", disk).connect(), "No space")
        assert not [path for path in disk.rglob("*") if path.is_file()]


def test_a_disk_that_has_gone_read_only_loses_nothing(serve, tmp_path):
    with tmpfs(tmp_path / "disk", "size=16m") as disk:
        store = serve("--capacity", "4MiB", "--spill-dir", disk).connect()
        subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
        loses_nothing(store, "Read-only")
        subprocess.run(["mount", "-o", "remount,rw", disk], check=True)
        store.put("b", pattern(3 * UNIT))

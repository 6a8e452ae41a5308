"""Snapshots and restores that are cut short, run out of disk, meet each other, or are damaged."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import threading
from functools import partial
from itertools import count
from pathlib import Path
from zlib import crc32

import numpy as np
import pyarrow as pa
import pytest
from support import (
    CRASHING,
    KIB,
    MIB,
    Service,
    need_root,
    pattern,
    python,
    run_python,
    unavailable,
)
from support.snapshots import during, edited, files, fill, flip, saved, state
from test_snapshots import clear

import tensorlib as tl
from tensorlib._core import protocol

pytestmark = pytest.mark.filterwarnings("ignore:a snapshot has only names")


def restored(store, folder):
    clear(store)
    store.restore(folder)
    return state(store, False)


def test_a_snapshot_that_is_killed_at_each_step(store, tmp_path, shm_path):
    code = """
        import signal
        store = tl.connect(sys.argv[1])

        def fatal(function):
            def counted(*args, **options):
                global left
                if not (left := left - 1):
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args, **options)
            return counted

        for line in sys.stdin:
            left = int(line)
            if not os.fork():
                for name in ("pwrite", "fsync", "rename", "unlink", "fchown"):
                    setattr(os, name, fatal(getattr(os, name)))
                store.snapshot(sys.argv[2], "n/")
                os._exit(0)
            print(os.wait()[1], flush=True)
    """
    for i in range(4):
        store.put(f"n/{i}", pattern(9 * KIB, i))
    store.snapshot(shm_path / "old", "n/")
    old = state(store, False)
    for name in ("n/0", "n/1", "n/2"):
        store.delete(name)
    store.put("n/4", pattern(4 * MIB))
    store.snapshot(shm_path / "new", "n/")
    new, seen, folder = state(store, False), [], shm_path / "cut"
    with python(code, store.path, folder, stderr=subprocess.DEVNULL) as process:
        for step in count(1):
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(shm_path / "old", folder)
            print(step, file=process.stdin, flush=True)
            status = int(process.stdout.readline())
            seen.append([old, new].index(restored(store, folder)))
            # The next one clears up, and is whole.
            restored(store, shm_path / "new")
            taken = store.snapshot(folder, "n/")
            assert sum(map(len, files(folder).values())) < taken.nbytes + KIB
            if status != signal.SIGKILL:
                break
    assert status == 0 and seen == sorted(seen) and seen.count(0) > 10 and seen.count(1) > 2


def test_all_is_synced_before_the_commit_and_nothing_is_removed_before_that_is(
    store, tmp_path, monkeypatch
):
    store.put("small", [1])
    store.snapshot(tmp_path)
    store.put("small", [2])
    store.put("large", pattern(4 * MIB))
    steps = []

    def noted(name, call, what, *args, **options):
        steps.append(Path(os.readlink(f"/proc/self/fd/{what}")) if name == "fsync" else name)
        return call(what, *args, **options)

    for name in ("fsync", "rename", "unlink"):
        monkeypatch.setattr(os, name, partial(noted, name, getattr(os, name)))
    store.snapshot(tmp_path)
    *synced, folder = steps[: steps.index("rename")]
    assert {*tmp_path.glob("*.tldata"), tmp_path / "snapshot.index.new"} <= set(synced)
    assert [folder, *steps[-4:]] == [tmp_path, "rename", "rename", tmp_path, "unlink"]


@pytest.mark.parametrize("fills", ["data", "index"])
def test_a_full_disk(store, tmp_path, fills):
    need_root()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]).returncode:
        unavailable("a tmpfs cannot be mounted")
    try:
        store.put("a", pattern(600 * KIB))
        store.snapshot(tmp_path)
        before, earlier = state(store, False), files(tmp_path)
        # The second leaves one page, for one of the two copies of the index.
        free = shutil.disk_usage(tmp_path).free
        store.put("b", pattern(free + 1 if fills == "data" else free - 6000))
        with pytest.raises(OSError, match="any earlier snapshot here is whole") as caught:
            store.snapshot(tmp_path)
        assert caught.value.errno == errno.ENOSPC and files(tmp_path) == earlier
        assert restored(store, tmp_path) == before
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_a_second_snapshot_waits_for_the_first(store, tmp_path, monkeypatch):
    store.put("a", [1])
    second = threading.Thread(target=store.snapshot, args=(tmp_path,))
    waits, flock = threading.Event(), fcntl.flock

    def noted(fd, how):
        if threading.current_thread() is second and how == fcntl.LOCK_EX:
            with pytest.raises(BlockingIOError):
                flock(fd, how | fcntl.LOCK_NB)
            waits.set()
        flock(fd, how)

    def begin(n):
        if not n:
            second.start()
            assert waits.wait(30)
            store.put("a", [2])

    monkeypatch.setattr(fcntl, "flock", noted)
    during(monkeypatch, begin)
    store.snapshot(tmp_path)
    second.join()
    assert len(list(tmp_path.glob("*.tldata"))) == 1
    assert restored(store, tmp_path) and store.get("a").tolist() == [2]


def test_both_begin_again_when_the_service_is_killed(serve, tmp_path, monkeypatch):
    service = serve()
    store = service.connect()
    fill(store, 200 * KIB)
    before = state(store, False)
    during(monkeypatch, lambda n: n == 1 and service.restart())
    during(monkeypatch, lambda n: n == 5 and service.restart(), protocol.Reinstate)
    store.snapshot(tmp_path)
    assert restored(store, tmp_path) == before


def test_a_first_start_that_is_cut_or_does_not_fit_is_redone(serve, tmp_path, shm_path):
    first = serve().connect()
    for i in range(4):
        first.put(f"n/{i}", pattern(MIB, i))
    first.rename("n/3", "link")
    first.snapshot(tmp_path / "snapshot")
    options = "--restore", tmp_path / "snapshot", "--capacity", "3MiB"
    spilling = *options, "--spill-dir", tmp_path / "spill"

    def fails(*options, **more):
        service = Service(*options, path=shm_path / "store", **more)
        try:
            service.spawn()
            status = service.process.wait(60)
            assert not (shm_path / "store/store.json").exists()  # so no client has seen it
            return status, service.log
        finally:
            service.close()

    status, log = fails(*options)
    assert status == 1 and "2 of 4 names are restored" in log and "Traceback" not in log
    for step in (6, 45):  # while it clears what the last try left, and after a spill
        (shm_path / "arm").write_text(str(step))
        assert fails(*spilling, command=CRASHING)[0] == -signal.SIGKILL
    assert list(tmp_path.glob("spill/*/*"))
    store = serve(*spilling, path=shm_path / "store").connect()
    assert state(store) == state(first) and len(list(tmp_path.glob("spill/*"))) == 1


def replace_with(make):
    return lambda path: (path.unlink(), make(path))


DAMAGE = {
    "fails its checksum": lambda path: flip(path, -1),
    "is shorter than it was": lambda path: os.truncate(path, MIB),
    r"cannot be read \(No such file": Path.unlink,
    r"cannot be read \(Too many levels": replace_with(lambda path: path.symlink_to("other")),
    "is not a regular file": replace_with(os.mkfifo),
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_a_damaged_file_is_named_and_loses_nothing_else(store, tmp_path, fault):
    fill(store)
    store.snapshot(tmp_path)
    before, file = state(store, False), saved(tmp_path)["large"].file
    DAMAGE[fault](tmp_path / file)
    with pytest.raises(tl.Damaged, match=f"{file}' {fault}.*, which lost 'large', 'views'. Put"):
        restored(store, tmp_path)
    assert state(store, False) == {k: v for k, v in before.items() if k not in ("large", "views")}
    assert store.stats().drafts == 0


def test_damage_to_a_shared_file_and_to_the_index(store, serve, tmp_path):
    for name in "abc":
        store.put(name, [ord(name)])
    store.snapshot(tmp_path)
    b = saved(tmp_path)["b"]
    flip(tmp_path / b.file, b.offset + b.size - 1)
    flip(tmp_path / "snapshot.index", 9)  # in its format
    service = serve("--restore", tmp_path)
    assert service.connect().list() == ["a", "c"]
    assert f"{b.file}' fails its checksum, which lost 'b'" in service.log
    assert "snapshot.index' fails its checksum, which lost nothing" in service.log

    store.snapshot(tmp_path)  # which mends both
    assert list(restored(store, tmp_path)) == ["a", "b", "c"]
    flip(tmp_path / "snapshot.index", -1)
    os.truncate(tmp_path / "snapshot.index-copy", 30)
    earlier = files(tmp_path)
    for call in (store.restore, store.snapshot):
        with pytest.raises(tl.Damaged, match=r"index' fails its checksum; .*copy' has the wrong"):
            call(tmp_path)
    assert files(tmp_path) == earlier


def test_a_damaged_spill_file_is_not_passed_on(serve, tmp_path):
    store = serve("--capacity", "2MiB", "--spill-dir", tmp_path / "spill").connect()
    for name in "abc":
        store.put(name, pattern(MIB))
    flip(next(tmp_path.glob(f"spill/*/{store.info('a').handle.id}")), -1)
    with pytest.raises(tl.Damaged, match="is written without 'a', damaged in the store"):
        store.snapshot(tmp_path / "snapshot")
    assert list(restored(store, tmp_path / "snapshot")) == ["b", "c"]

    # A restored object has a new id, but the folder's sound copy of it is still kept.
    flip(next(tmp_path.glob(f"spill/*/{store.info('b').handle.id}")), -1)
    assert store.snapshot(tmp_path / "snapshot").names == 2
    assert list(restored(store, tmp_path / "snapshot")) == ["b", "c"]


def rewrite(folder, entry, old, new):
    """Change an object's bytes, and give them a correct checksum."""
    data = bytearray((folder / entry.file).read_bytes())
    at = data.index(old, entry.offset, entry.offset + entry.size)
    data[at : at + len(old)] = new
    (folder / entry.file).write_bytes(data)
    entry.checksums = (crc32(data[entry.offset : entry.offset + entry.size]),)


def test_a_snapshot_with_correct_checksums_is_still_not_trusted(store, tmp_path):
    for name in ("path", "huge", "short", "shape", "flags", "version", "base", "sound"):
        store.put(name, np.arange(5, dtype="int16"))
    store.put("column", pa.array(["aaaaaaa", "b"]))
    store.link("rows", store.get("column")[1:])
    for name in ("lacks", "loop"):
        store.link(name, store.get("base"))
    store.link("flagged", store.get("flags"))
    store.snapshot(tmp_path)
    with edited(tmp_path) as (_, objects):
        objects["path"].name = "../p"
        objects["huge"].data_size = 1 << 61
        objects["short"].checksums = ()
        objects["flags"].flags = 1 | 4 | 8 | 16  # of which only "mutable" is taken
        objects["version"].version = (1 << 64) - 1
        objects["lacks"].bases = ("0" * 32,)
        objects["loop"].bases = (objects["loop"].id,)
        rewrite(tmp_path, objects["shape"], b"int16", b"int64")
        offsets = np.array([[0, 7, 8], [0, 1 << 30, 8]], "int32")
        rewrite(tmp_path, objects["column"], *map(bytes, offsets))
    with pytest.raises(tl.Damaged, match="a column is malformed"):
        restored(store, tmp_path)
    assert store.list() == ["base", "flags", "sound", "version"]
    assert store.info("version").version < 1 << 40 and store.get("flags").tolist()[-1] == 4

    with edited(tmp_path) as (_, objects):
        objects["sound"].format = 3
    for call in (store.restore, store.snapshot):
        with pytest.raises(tl.Damaged, match=r"in a newer format.*upgrade"):
            call(tmp_path)


def test_an_index_cannot_name_a_file_elsewhere(store, tmp_path):
    store.put("a", [1])
    store.snapshot(tmp_path / "in")
    with edited(tmp_path / "in") as (_, objects):
        (tmp_path / "in" / objects["a"].file).rename(tmp_path / objects["a"].file)
        objects["a"].file = f"../{objects['a'].file}"
    with pytest.raises(tl.Damaged, match="index' is malformed"):
        store.restore(tmp_path / "in")


def test_the_caller_s_rights_decide_and_not_the_service_s(serve, shm_path):
    need_root()
    os.chmod(shm_path, 0o777)
    options = "--capacity", "2MiB", "--spill-dir", shm_path / "spill", "--read-group", 20001
    store = serve(*options, path=shm_path / "store").connect()
    for name in "abc":
        store.put(name, pattern(MIB))
    store.snapshot(shm_path / "root's")
    code = """
        import tensorlib._formats.snapshots.reading, tensorlib._formats.snapshots.writing
        os.setgroups([]); os.setgid(20001); os.setuid(20001); os.chdir(sys.argv[1])
        store = tl.connect("store")
        print(store.snapshot("mine").names)  # with the spilled ones, whose folder is closed to it
        for call, folder in [(store.snapshot, "root's"), (store.restore, "root's/below"),
                             (store.restore, "mine")]:
            try:
                call(folder)
            except tl.AccessDenied as error:
                print(str(error).split(" in ")[0])
    """
    assert run_python(code, shm_path).splitlines() == [
        "3",
        "user 20001 may not write the snapshot",
        "user 20001 may not read the snapshot",
        "this user may not prepare restore",
    ]
    store.put("a", [1])
    store.snapshot(shm_path / "mine")  # root leaves it for its owner to read
    assert {path.stat().st_uid for path in (shm_path / "mine").iterdir()} == {20001}

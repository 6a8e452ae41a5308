"""What a snapshot holds, what it costs to take another, and what a restore does to a store."""

import json
import os
import stat
import subprocess
import threading
from contextlib import closing

import numpy as np
import pytest
from support import COMMAND, KIB, MIB, Service, address, eventually, pattern, run_python
from support.snapshots import during, files, fill, saved, state, wait_until

import tensorlib as tl
from tensorlib._core import protocol
from tensorlib._core.control import Connection

# Other tests leave queues and channels in the shared store.
pytestmark = pytest.mark.filterwarnings("ignore:a snapshot has only names")


@pytest.fixture(scope="module")
def _small():
    with Service("--capacity", "3MiB", "--stall-timeout", 0.1) as service:
        yield service.connect()


@pytest.fixture
def small(_small):
    clear(_small)
    return _small


def clear(store):
    for name in store.list():
        store.delete(name)


def test_everything_comes_back_in_a_new_store(serve, tmp_path):
    first = serve().connect()
    fill(first)
    before, taken = state(first), first.snapshot(tmp_path / "a/b")
    assert (taken.names, taken.left_out, taken.written) == (len(before), [], taken.nbytes)
    assert 5 * MIB < taken.nbytes < 5 * MIB + 20 * KIB  # "large" is there once
    assert stat.S_IMODE((tmp_path / "a/b").stat().st_mode) == 0o700
    first.snapshot(tmp_path / "weekly")

    service = serve("--restore", tmp_path / "a/b", "--grace", 0)
    store = service.connect()
    assert state(store) == before
    tied = store.get("tied")
    assert address(tied["a"].numpy()) == address(tied["b"].numpy())
    assert store.get("rows").table().equals(first.get("rows").table(), check_metadata=True)
    assert store.stats().stored == first.stats().stored
    assert store.stats().linked == first.stats().linked == 4 * 4096
    # The new ids do not make the next snapshot write the data again.
    assert store.snapshot(tmp_path / "a/b").written < 2 * KIB
    store.get("counter", writable=True)[1] = 9
    assert store.get("counter/second").tolist() == [9]

    # A restart is not a new store.
    store.delete("table")
    before = state(store)
    assert "is not new" in service.restart().log
    assert state(store) == before
    assert store.snapshot(tmp_path / "weekly").names == len(before)  # it succeeds the first store
    service.stop()
    os.remove(f"{service.path}/store.json")
    assert state(service.start().connect()) == before
    del tied
    clear(store)
    eventually(lambda: service.object_bytes() == 0)


def test_a_store_replaces_only_what_it_has_written_or_restored(store, small, tmp_path):
    small.put("a/1", [1])
    small.put("b", [2])
    for folder in "ab":
        small.snapshot(tmp_path / folder)
    earlier = files(tmp_path / "a")
    for _ in range(2):  # with none of it, and with a part
        with pytest.raises(tl.InvalidInput, match="snapshot of another store"):
            store.snapshot(tmp_path / "a")
        store.restore(tmp_path / "a", "a/")
    assert files(tmp_path / "a") == earlier
    assert store.snapshot(tmp_path / "b", overwrite=True).names == 1
    with pytest.raises(tl.InvalidInput, match="snapshot of another store"):
        small.snapshot(tmp_path / "b")
    store.restore(tmp_path / "a", replace=False)
    store.delete("b")
    assert store.snapshot(tmp_path / "a").names == 1


def test_existing_names_versions_and_prefixes(store, tmp_path):
    fill(store, 200 * KIB)
    before = state(store, versions=False)
    store.snapshot(tmp_path)
    old = store.info("tied").handle
    newest = store.put("large", [1]).version
    store.put("other", [2])
    store.delete("views")
    done = store.restore(tmp_path, replace=False)
    assert (done.names, done.existing) == (1, len(before) - 1)
    assert store.get("large").tolist() == [1]
    assert state(store, False)["views"] == before["views"]  # over the bytes that "large" had
    store.delete("counter")
    assert store.restore(tmp_path, "counter/").names == 1 and "counter" not in store

    assert store.restore(tmp_path).names == len(before)
    assert state(store, False) == before | {"other": state(store, False)["other"]}
    assert min(store.info(name).version for name in before) > newest
    with pytest.raises(tl.NotFound):
        eventually(lambda: not tl.attach(old), 5)

    with pytest.raises(tl.InvalidInput, match="a folder of its own"):
        store.snapshot(tmp_path, "z/")
    assert store.snapshot(tmp_path / "z", "z/").names == 1
    assert store.snapshot(tmp_path / "z").names == len(before) + 1


def test_a_name_expires_when_it_would_have(store, tmp_path, monkeypatch):
    store.put("brief", [1], ttl=1)
    store.link("lasting", store.get("brief"))
    expires = store.info("brief").expires
    during(monkeypatch, lambda _: (wait_until(expires), store.list()))
    assert store.snapshot(tmp_path).names == 2
    store.delete("lasting")
    done = store.restore(tmp_path)
    assert (done.names, done.expired, store.list()) == (1, 1, ["lasting"])
    assert store.get("lasting").tolist() == [1]


def test_a_later_snapshot_writes_only_what_changed(store, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for i in range(3):
        store.put(f"big/{i}", pattern(4 * MIB, i), mutable=i == 2)
    for i in range(10):
        store.put(f"small/{i}", pattern(10 * KIB, i))
    store.snapshot(tmp_path)
    assert store.snapshot(tmp_path).written == 0
    store.put("small/0", pattern(10 * KIB, 99))
    store.update("big/0", metadata={"a": 1})
    assert 10 * KIB < store.snapshot(tmp_path).written < 11 * KIB
    store.get("big/2", writable=True)[-1] = 0
    assert 4 * MIB < store.snapshot(tmp_path).written < 4 * MIB + KIB

    # What no name needs any longer leaves the disk, and a file that went missing is made again.
    for name in ("big/0", *(f"small/{i}" for i in range(1, 9))):
        store.delete(name)
    (tmp_path / saved(tmp_path)["big/1"].file).unlink()
    taken, before = store.snapshot(tmp_path), state(store, False)
    assert sum(map(len, files(tmp_path).values())) < taken.nbytes + 4 * KIB
    clear(store)
    store.restore(tmp_path)
    assert state(store, False) == before and (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("page", [0, 1])
def test_it_shows_one_moment_whatever_happens_meanwhile(store, tmp_path, monkeypatch, page):
    for i in range(600):
        store.put(f"n/{i:03}", [i])
    store.link("o", store.get("n/599"))
    before = state(store, False)

    def change(n):
        if n == page:
            store.rename("n/300", "a")
            store.update("n/301", metadata={"a": 1})
            for name in ("o", "n/000", "n/255", "n/256", "n/599"):
                store.delete(name)
        if n >= page and n < 3:
            for i in range(1, 600, 7):
                store.put(f"n/{i:03}", [-n])
                store.put(f"n/{i:03}/new", [n])

    during(monkeypatch, change)
    assert store.snapshot(tmp_path).names == 601
    clear(store)
    store.restore(tmp_path)
    assert state(store, False) == before


def test_spilled_names_into_a_store_that_is_smaller(serve, tmp_path, monkeypatch):
    options = "--capacity", "4MiB", "--spill-dir", tmp_path / "spill"
    service = serve(*options)
    store = service.connect()
    store.put("base", pattern(MIB, 20))
    for i in range(8):
        store.put(f"n/{i}", pattern(MIB, i))
    store.link("link", store.get("base")[5:])
    before, restores = state(store), store.stats().restores

    def change(n):
        if not n:
            assert store.info("n/0").spilled and store.info("n/1").spilled
            assert not store.info("n/7").spilled
            store.delete("n/0")
            store.put("n/1", pattern(MIB, 98))
            store.put("new", pattern(MIB, 99))
            store.put("newer", pattern(MIB, 97))
            assert store.info("n/7").spilled

    during(monkeypatch, change)
    store.snapshot(tmp_path / "snapshot")
    assert store.stats().restores == restores  # it read them from the disk
    clear(store)
    eventually(lambda: not service.object_bytes() and not list(tmp_path.glob("spill/*/*")))
    assert state(serve(*options, "--restore", tmp_path / "snapshot").connect()) == before


def test_a_write_waits_for_what_it_evicts_and_evicts_no_more(serve, tmp_path, monkeypatch):
    store = serve("--capacity", "5MiB", "--stall-timeout", 60).connect()
    for i in range(4):
        store.put(f"n/{i}", pattern(MIB, i), evictable=True)
    before = state(store, False)
    writer = threading.Thread(target=store.put, args=("new", pattern(MIB)))
    during(monkeypatch, lambda n: n or (writer.start(), eventually(lambda: len(store.list()) < 4)))
    store.snapshot(tmp_path)
    writer.join()
    assert store.list() == ["n/1", "n/2", "n/3", "new"]
    clear(store)
    store.restore(tmp_path)
    assert state(store, False) == before


def test_a_stalled_snapshot_gives_way_to_a_write(small, tmp_path, monkeypatch):
    store = small
    store.snapshot(tmp_path)
    earlier = files(tmp_path)
    store.put("a", pattern(2 * MIB))
    other = Connection(store.path)  # as stalled, and given up in the same wait
    store.put("tiny", [1])
    other.call(protocol.Capture("tiny"))
    store.delete("tiny")
    with monkeypatch.context() as patch:
        during(patch, lambda n: n or (store.delete("a"), store.put("b", pattern(2 * MIB))))
        with pytest.raises(tl.Busy, match="the snapshot was given up"):
            store.snapshot(tmp_path)
    assert store.list() == ["b"] and files(tmp_path) == earlier
    with closing(other), pytest.raises(tl.Busy, match="the snapshot was given up"):
        other.call(protocol.NextCaptured())

    # One whose client has gone keeps nothing.
    connection = Connection(store.path)
    connection.call(protocol.Capture(""))
    store.delete("b")
    assert store.stats().retired > 2 * MIB
    (kept,) = store.usage().retired.largest
    assert (kept.name, kept.held, kept.expires) == ("b", True, None)
    connection.close()
    eventually(lambda: store.stats().retired == 0)

    store.put("b", pattern(2 * MIB))
    store.snapshot(tmp_path)
    with pytest.raises(tl.StoreFull, match="0 of 1 names are restored, and 'b' does not fit"):
        store.restore(tmp_path)

    # Likewise in the middle of a batch of small ones.
    clear(store)
    for i in range(40):
        store.put(f"n/{i:02}", pattern(20 * KIB, i))
    store.snapshot(tmp_path)
    clear(store)
    store.put("large", pattern(2500 * KIB))
    with pytest.raises(tl.StoreFull) as caught:
        store.restore(tmp_path)
    count = len(store.list("n/"))
    assert count and f"{count} of 40 names are restored, and 'n/{count:02}'" in str(caught.value)


def test_more_names_and_bases_than_descriptors(serve, tmp_path):
    service = serve(command=["prlimit", "--nofile=100", *COMMAND])
    code = """
        import resource
        store = tl.connect(sys.argv[1])
        for i in range(300):
            store.put(f"base/{i}", [i])
        for i in range(300):
            store.rename(f"base/{i}", f"link/{i}")
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))
        store.snapshot(sys.argv[2])
        print(store.restore(sys.argv[2]).names, sum(store.get(n).item() for n in store.list()))
    """
    assert run_python(code, service.path, tmp_path) == f"300 {sum(range(300))}"


def test_the_commands_and_what_is_left_out(serve, tmp_path):
    service = serve("--restore", tmp_path / "none yet")
    assert "the store starts empty" in service.log
    store = service.connect()

    def run(*words, status=0):
        command = [*COMMAND, *map(str, words), "--store", service.path]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stdout, result.stderr

    assert "there is no snapshot in" in run("restore", tmp_path, status=1)[1]
    store.put("a", np.arange(3))
    store.queue("q").put([1])
    store.channel("c")
    held = store.share([1])
    with pytest.warns(RuntimeWarning, match="leaves out the queues, channels, nameless objects"):
        assert store.snapshot(tmp_path).left_out == ["queues", "channels", "nameless objects"]
    del held
    printed, said = run("snapshot", tmp_path, "--overwrite")
    assert "has 1 name of" in printed and "; 0 B had to be written" in printed
    assert said == "warning: a snapshot has only names, so it leaves out the queues, channels\n"
    assert json.loads(run("restore", tmp_path, "--no-replace", "--json")[0])["existing"] == 1


@pytest.mark.parametrize("folder", ["", "s3://bucket/key", "a\0b", 7])
def test_what_is_not_a_folder_is_refused(store, folder):
    for call in (store.snapshot, store.restore):
        with pytest.raises((tl.InvalidInput, tl.UnsupportedType), match="folder"):
            call(folder)

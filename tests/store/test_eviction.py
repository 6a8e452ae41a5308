"""What goes first when the store is full, and what that costs the other requests."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import KIB, MIB, eventually, need_root, pattern
from support.peers import LOOPBACK, node
from support.scenarios import far_rows

import tensorlib as tl
from tensorlib_service.store.lifecycle import Record
from tensorlib_service.store.recency import Candidates

ITEM = pattern(60 * KIB)


@pytest.fixture
def read_only_mount(tmp_path):
    def mount(path):
        need_root()
        (tmp_path / "mount").mkdir()
        if subprocess.run(["mount", "--bind", "-o", "ro", path, tmp_path / "mount"]).returncode:
            pytest.skip("cannot mount here")
        return tmp_path / "mount"

    yield mount
    if (tmp_path / "mount").is_mount():
        subprocess.run(["umount", "--lazy", tmp_path / "mount"], check=True)


@pytest.mark.parametrize("how", ["get", "attach", "http", "read-only mount"])
def test_a_tensor_that_is_read_outlasts_those_that_are_not(serve, how, read_only_mount):
    service = serve("--capacity", "1MiB", http=how == "http")
    store = service.connect()
    reader = tl.connect(read_only_mount(service.path)) if "mount" in how else store
    handle = store.put("hot", ITEM, evictable=True)
    for i in range(50):
        store.put(f"cold/{i:02}", ITEM, evictable=True)
        reader.get(f"cold/{i:02}")
        if how == "http":
            with service.http() as http:
                http.get("/v1/tensors/hot").raise_for_status()
        elif how == "attach":
            store.attach(handle)
        else:
            reader.get("hot")
    assert store.list() == [*(f"cold/{i}" for i in range(35, 50)), "hot"]


def test_a_copy_from_another_machine_that_is_read_stays():
    with far_rows() as handle, node("--capacity", "1MiB", "--peer", LOOPBACK) as service:
        store = service.connect()
        copy = Path(service.path, "objects", store.attach(handle).handle.id)
        for i in range(30):
            store.put(str(i), ITEM, evictable=True)
            assert copy.exists()
            store.attach(handle)


def test_the_least_recently_read_is_spilled(serve, tmp_path):
    store = serve("--capacity", "4MiB", "--spill-dir", tmp_path).connect()
    for name in "abc":
        store.put(name, pattern(MIB))
    store.get("a")
    store.put("d", pattern(MIB))
    assert [name for name in "abcd" if store.info(name).spilled] == ["b"]


def test_a_store_is_watched_for_reads_before_it_is_too_large_for_that_to_be_quick(serve):
    program = """if True:
        from tensorlib_service import cli
        from tensorlib_service.store import catalogue
        catalogue._WATCH_FROM = 3
        cli.main()
    """
    service = serve(command=[sys.executable, "-c", program])
    store, watches = service.connect(), []
    for name in "abc":
        store.put(name, 0)
        search = ["grep", "-rs", "inotify wd:", f"/proc/{service.pid}/fdinfo"]
        watches.append(len(subprocess.run(search, capture_output=True).stdout.splitlines()))
    assert watches == [0, 0, 2]


# Each look at whether a file is held is written down, and takes as long as a slice of the loop.
COUNTING = """if True:
    import sys, time
    from pathlib import Path
    from tensorlib_service import cli
    from tensorlib_service.store.linux.files import Files
    folder = Path(sys.argv[sys.argv.index("--store") + 1]).parent
    def is_held(self, *args, real=Files.is_held, **options):
        with open(folder / "looks", "a") as looks:
            looks.write(".")
        time.sleep(0.02 * (folder / "slow").exists())
        return real(self, *args, **options)
    Files.is_held = is_held
    cli.main()
"""


@pytest.fixture
def full(serve):
    """A store that 500 evictables fill, a count of the looks at them, and the switch for slow."""
    service = serve(
        "--capacity", 4 * KIB * 1000, "--no-huge-pages", command=[sys.executable, "-c", COUNTING]
    )
    store, folder = service.connect(), Path(service.path).parent
    store.put("durable", pattern(4 * KIB * 499))
    for i in range(500):
        store.put(f"e/{i:03}", i, evictable=True)
    return store, lambda: (folder / "looks").stat().st_size, folder / "slow"


def test_a_put_that_cannot_fit_is_refused_without_a_search(full):
    store, looks, _ = full
    before = looks()
    with pytest.raises(tl.StoreFull):
        store.put("large", pattern(3 * MIB))
    assert looks() == before


def test_held_evictables_are_passed_once(full):
    store, looks, _ = full
    held = [store.get(f"e/{i:03}") for i in range(300)]
    for name in store.list("e/")[300:]:
        store.get(name)
    before = looks()
    for i in range(50):
        store.put(f"new/{i}", i, evictable=True)
    assert looks() - before < 300 + 2 * 50
    assert all(tensor.name in store for tensor in held)


def test_a_search_that_pauses_misses_no_evictable_that_is_read_meanwhile():
    candidates, records = Candidates(), [Record(str(i), 1, 1) for i in range(100)]
    for record in records:
        candidates.add(record)
    found = []
    for record in candidates:
        found.append(record)
        candidates.touch(record)
        candidates.touch(records[-len(found)])
    assert sorted(found, key=records.index) == records


def test_a_small_put_does_not_wait_for_a_long_eviction(full):
    store, looks, slow = full
    before = looks()
    slow.touch()
    with ThreadPoolExecutor() as threads:
        large = threads.submit(store.put, "large", pattern(4 * KIB * 490))  # for 20 s, when slow
        eventually(lambda: looks() > before)
        small = store.put("small", 1)
        slow.unlink()
    assert small.version < large.result().version

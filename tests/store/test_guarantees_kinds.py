"""G1 to G6 for columns, tables and pickled objects. The model test and the sweeps have more."""

import ctypes
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from support import KIB, MIB, Service, eventually, pattern, python
from support.kinds import KINDS, array_in, as_kind, pieces_in

import tensorlib as tl

ARRAY = pattern(300 * KIB)
NEW_KINDS = KINDS[1:]
for_each_kind = pytest.mark.parametrize("kind", NEW_KINDS)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    disk = tmp_path_factory.mktemp("disk")
    with Service("--capacity", "2MiB", "--spill-dir", disk, "--grace", 0) as service:
        yield service
        assert "Traceback" not in service.log


@pytest.fixture
def store(service):
    with service.connect() as store:
        yield store
        for name in store.list():
            store.delete(name)


def assert_whole(value, array=ARRAY):
    assert np.array_equal(array_in(value), array)


def churn(store, kind):
    for seed in range(1, 5):
        store.put("churn", as_kind(pattern(len(ARRAY), seed), kind))
    store.delete("churn")


@for_each_kind
def test_one_row_holds_its_file_and_a_handle_never_leads_to_its_next_content(store, kind):
    handle, reuses = store.put("a", as_kind(ARRAY, kind)), store.stats().reuses
    row = pieces_in(store.get("a"))[-1]
    store.delete("a")
    churn(store, kind)
    assert np.array_equal(row, ARRAY[-len(row) :])
    assert_whole(tl.attach(handle))
    del row
    churn(store, kind)
    assert store.stats().reuses > reuses
    with pytest.raises(tl.NotFound, match="is gone"):
        tl.attach(handle)


@for_each_kind
def test_a_reused_file_shows_nothing_of_its_last_content(store, kind):
    store.put("a", np.full(len(ARRAY) + 3000, 0xAB, "u1"))
    store.delete("a")
    reuses = store.stats().reuses
    store.put("a", as_kind(np.zeros(len(ARRAY) - 3, "u1"), kind))
    assert store.stats().reuses == reuses + 1
    assert b"\xab" * 4 not in Path(store.path, "names", "a").read_bytes()


@for_each_kind
def test_a_stray_write_reaches_no_other_reader(store, kind):
    store.put("a", as_kind(ARRAY, kind))
    before = store.get("a")
    piece = pieces_in(store.get("a"))[0]
    ctypes.memset(piece.ctypes.data, 0, piece.nbytes)
    assert not piece.any()
    assert_whole(before)
    assert_whole(store.get("a"))


def test_they_outlive_the_service_in_memory_on_disk_and_in_a_queue(service, store):
    for kind in NEW_KINDS:
        store.put(f"disk/{kind}", as_kind(ARRAY, kind))
    store.put("room", pattern(1900 * KIB))
    store.delete("room")
    for kind in NEW_KINDS:
        store.put(kind, as_kind(ARRAY[:999], kind))
        store.queue("q").put(as_kind(ARRAY[:99], kind))
    infos = [store.info(f"disk/{kind}") for kind in NEW_KINDS]
    assert all(info.spilled for info in infos)
    pickles = [pickle.dumps(store.get(kind)) for kind in NEW_KINDS]
    service.kill()
    for each in pickles:
        assert_whole(pickle.loads(each), ARRAY[:999])
    service.start()
    for info in infos:
        assert store.info(info.name) == info
        assert_whole(tl.attach(info.handle))
        assert_whole(store.queue("q").get(timeout=0), ARRAY[:99])


@for_each_kind
def test_they_are_evicted_and_expire_unless_held_and_a_full_store_refuses_them(store, kind):
    store.put("held", as_kind(ARRAY, kind), evictable=True)
    store.put("idle", as_kind(ARRAY, kind), evictable=True)
    held = store.get("held")
    with pytest.raises(tl.StoreFull):
        store.put("vast", as_kind(pattern(2 * MIB - 200 * KIB), kind))
    assert store.list() == ["held", "idle"]
    store.put("large", as_kind(pattern(1500 * KIB), kind))
    assert store.list() == ["held", "large"]
    assert_whole(held)
    brief = store.get_or_put("brief", lambda: as_kind(ARRAY[:99], kind), ttl=0.3)
    eventually(lambda: "brief" not in store)
    assert_whole(brief, ARRAY[:99])


def test_killed_readers_and_writers_leak_nothing(service, store):
    for kind in NEW_KINDS:
        store.put(kind, as_kind(ARRAY, kind))
    code = """
        import tensorlib._core.fill as fill
        store = tl.connect(sys.argv[1])
        held = store.get("column")[0], store.get("table").rows[1], store.get("pickled").unpickle()
        fill.write_all = lambda *_: (print(flush=True), input())
        store.put("half", store.get("table"))
    """
    with python(code, store.path) as process:
        process.stdout.readline()
        for kind in NEW_KINDS:
            store.delete(kind)
        stats = store.stats()
        assert stats.retired > 3 * len(ARRAY) and stats.drafts > len(ARRAY)
        process.kill()
    eventually(lambda: (stats := store.stats()).used == stats.pooled)
    assert not os.listdir(f"{store.path}/names")

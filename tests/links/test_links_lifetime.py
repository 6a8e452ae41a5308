"""A base lasts as long as a link needs it and no longer: under pressure, expiry and restarts."""

import os
import pickle

import numpy as np
import pytest
from support import KIB, MIB, Service, comparable, eventually, pattern
from support.inventory import checked
from support.snapshots import during, state

import tensorlib as tl
from tensorlib._core import protocol

ARRAY = pattern(600 * KIB)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    disk = tmp_path_factory.mktemp("disk")
    with Service("--capacity", "2MiB", "--spill-dir", disk, "--grace", 0) as service:
        yield service


@pytest.fixture
def store(service):
    """All that a test made must go with its names."""
    yield (store := service.connect())
    for name in store.list():
        store.delete(name)
    eventually(lambda: (stats := store.stats()).used == stats.pooled and not stats.spilled)
    assert "Traceback" not in service.log


def press(store, nbytes):
    store.create("room", nbytes, "uint8").abort()


def test_the_bases_of_a_held_link_are_neither_evicted_nor_spilled_nor_reused(store):
    store.put("cached", ARRAY, evictable=True)
    store.put("kept", ARRAY + 1)
    store.link("link", {"a": store.get("cached")[:9], "b": store.get("kept")[:9]})
    # Only the link's own file, as a reader has it just before it opens the bases.
    with open(f"{store.path}/names/link", "rb"):
        with pytest.raises(tl.StoreFull):
            press(store, MIB)
        assert [store.info(name).spilled for name in ("cached", "kept", "link")] == [False] * 3
        store.delete("cached")
        store.delete("kept")
        with pytest.raises(tl.StoreFull, match=r"bases of links take 1\.2 MiB.*compact copies"):
            press(store, MIB)
        store.put("same size", ARRAY + 2)
    assert store.get("link").numpy()["a"].tolist() == ARRAY[:9].tolist()
    assert store.get("link").numpy()["b"].tolist() == (ARRAY[:9] + 1).tolist()
    store.put("link", store.get("link"))  # the remedy
    assert not store.stats().linked


def test_a_store_takes_more_renamed_and_updated_values_than_its_memory_holds(service, store):
    for i in range(8):
        store.put("staging", ARRAY + i)
        store.rename("staging", f"live/{i}")
        store.update(f"live/{i}", metadata={"i": i})
    assert store.info("live/0").spilled and store.totals("live/").spilled >= 5 * ARRAY.nbytes
    assert "spilled" in {base.state for base in checked(store.usage()).bases.largest}
    service.restart()
    for i in range(8):
        assert np.array_equal(store.get(f"live/{i}"), ARRAY + i)
        assert store.info(f"live/{i}").metadata == {"i": i}


def test_a_base_is_on_disk_only_while_all_of_its_links_are(store):
    old = store.put("x", ARRAY)
    store.link("a", {"old": store.get("x")[::2], "new": ARRAY + 1})
    store.link("b", store.get("x")[5:])
    held = store.get("b")
    press(store, MIB)  # for which the base that only "a" has is enough
    assert [store.info(name).spilled for name in "abx"] == [True, False, False]
    del held
    press(store, 1900 * KIB)
    assert [store.info(name).spilled for name in "abx"] == [True] * 3
    store.delete("x")
    assert np.array_equal(store.attach(old), ARRAY) and store.info("b").spilled
    press(store, 1900 * KIB)  # the base goes again, though no link goes with it
    assert np.array_equal(store.get("b"), ARRAY[5:]) and store.info("a").spilled
    store.delete("b")
    assert comparable(store.get("a")) == comparable({"old": ARRAY[::2], "new": ARRAY + 1})


def test_a_spilled_link_that_cannot_come_back_loses_nothing(store):
    store.link("x", {"a": store.share(ARRAY), "b": ARRAY + 1})
    press(store, 1900 * KIB)
    store.put("room", np.zeros(MIB, "uint8"))
    held = store.get("room")
    with pytest.raises(tl.StoreFull):
        store.get("x")
    del held
    assert comparable(store.get("x")) == comparable({"a": ARRAY, "b": ARRAY + 1})


def test_a_spilled_mutable_link_takes_writes(store):
    store.put("x", ARRAY, mutable=True)
    store.link("view", store.get("x")[5:], mutable=True)
    press(store, 1900 * KIB)
    assert store.info("view").spilled
    store.get("view", writable=True)[:] = 7
    press(store, 1900 * KIB)
    assert store.info("x").spilled and store.get("x")[4:6].tolist() == [ARRAY[4], 7]


def test_a_snapshot_reads_spilled_links_that_lose_their_names(store, tmp_path, monkeypatch):
    store.put("x", ARRAY)
    store.link("y", {"old": store.get("x")[5:], "new": ARRAY + 1})
    before = state(store, versions=False)
    press(store, 1900 * KIB)
    during(monkeypatch, lambda n: n or [store.delete(name) for name in "xy"])
    store.snapshot(tmp_path / "snapshot")
    eventually(lambda: not store.stats().spilled)
    store.restore(tmp_path / "snapshot")
    assert state(store, versions=False) == before


def test_evictable_links_go_with_their_bases_but_only_for_a_put_that_then_fits(store):
    for name in "ab":
        store.put(name, ARRAY, evictable=True)
    store.rename("a", "moved")
    store.link("view", store.get("b")[:9], evictable=True)
    held = store.get("view")
    with pytest.raises(tl.StoreFull):
        press(store, 1900 * KIB)
    assert store.list() == ["b", "moved", "view"]
    del held
    press(store, 1900 * KIB)
    assert store.list() == []


def test_a_spilled_source_comes_back_and_can_be_spilled_once_its_links_are_gone(store):
    store.put("x", ARRAY)
    press(store, 1900 * KIB)
    assert store.info("x").spilled
    store.rename("x", "y")
    assert np.array_equal(store.get("y"), ARRAY) and not store.stats().spilled
    store.put("y", ARRAY)
    store.link("view", store.get("y")[:9])
    store.delete("view")
    press(store, 1900 * KIB)
    assert store.info("y").spilled


def test_a_link_and_its_base_expire_apart(store):
    store.put("x", ARRAY)
    store.link("stays", store.get("x")[:9])
    store.link("goes", store.get("x"), ttl=0.01)
    store.update("x", ttl=0.01)
    eventually(lambda: store.list() == ["stays"])
    assert store.get("stays").tolist() == ARRAY[:9].tolist()
    assert store.stats().linked >= ARRAY.nbytes


def test_a_restart_keeps_the_bases_of_named_links_and_of_held_ones(service, store):
    for name in "named", "held":
        store.link(name, store.share(ARRAY)[5:])
    # Only the link's own file, as a reader has it just before it opens the base.
    handle = store.info("held").handle
    with open(f"{store.path}/names/held", "rb"):
        store.delete("held")
        service.kill()
        assert np.array_equal(store.get("named"), ARRAY[5:])
        service.start()
        with pytest.raises(tl.StoreFull):
            press(store, 1500 * KIB)
        assert np.array_equal(pickle.loads(pickle.dumps(store.attach(handle))), ARRAY[5:])
    press(store, 1500 * KIB)
    assert np.array_equal(store.get("named"), ARRAY[5:])


def test_a_link_whose_base_was_removed_by_hand_is_refused_and_set_aside(serve):
    service = serve()
    store = service.connect()
    base = store.put("x", ARRAY)
    store.update("x", metadata={})
    service.kill()
    os.unlink(f"{store.path}/objects/{base.id}")
    with pytest.raises(tl.Damaged, match="whose file was removed; put it again"):
        store.get("x")
    service.start()
    assert (store.list(), store.stats().damaged) == ([], 1) and "'x' is damaged" in service.log


def test_an_item_that_is_a_base_still_goes_back_to_its_queue(store):
    queue, token = store.queue("q"), os.urandom(16)
    queue.put(ARRAY)
    (entry,) = os.scandir(f"{store.path}/queues")
    (oid,) = (e.name for e in os.scandir(f"{store.path}/objects") if e.inode() == entry.inode())
    store.link("x", store.attach(tl.Handle(store.path, oid, None, 1))[:9])
    store._link.call(protocol.Take(token, "q", 0))
    eventually(lambda: store.stats().linked)
    store._link.call(protocol.PutBack(token, "q"))
    assert np.array_equal(queue.get(timeout=0), ARRAY)

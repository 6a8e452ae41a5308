"""`get(name, copy=True)`, which reads into private memory and holds nothing."""

import asyncio
import base64
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import KIB, MIB, Service, address, comparable, eventually, pattern, python
from support.kinds import KINDS, array_in, as_kind, kind_of, pieces_in
from support.links import variety

import tensorlib as tl


def holds(store, pid="self"):
    """Whether a process has any of a store's objects mapped or open."""
    fds = (os.path.realpath(fd) for fd in Path(f"/proc/{pid}/fd").iterdir())
    text = "\n".join([Path(f"/proc/{pid}/maps").read_text(), *fds])
    return f"{store.path}/objects/" in text or f"{store.path}/names/" in text


@pytest.fixture(scope="module")
def small_service(tmp_path_factory):
    with Service("--capacity", "4MiB", "--spill-dir", tmp_path_factory.mktemp("spill")) as service:
        yield service


@pytest.fixture
def small(small_service):
    with small_service.connect() as client:
        yield client
        for name in client.list():
            client.delete(name, missing_ok=True)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_at_each_size(small, kind):
    # Around the sizes at which a file needs a second read, can be reused, and is left to Python.
    for size in (0, 5, 4 * KIB, 20 * KIB, 24 * KIB, 96 * KIB, 256 * KIB, 256 * KIB + 1, MIB):
        array = pattern(size, size)
        handle = small.put("a/b", as_kind(array, kind), metadata={"size": size})
        copy = small.get("a/b", copy=True)
        assert not holds(small) and small.info("a/b").held is False
        small.delete("a/b")
        assert (copy.name, copy.version, copy.metadata) == ("a/b", handle.version, {"size": size})
        assert kind_of(copy) == kind and np.array_equal(array_in(copy), array)
        again = pickle.loads(pickle.dumps(copy))
        assert (again.name, again.version, again.metadata) == (
            copy.name,
            copy.version,
            copy.metadata,
        )
        assert comparable(again) == comparable(copy)


def test_a_copy_is_writable_aligned_and_private(store):
    grid = np.arange(12.0).reshape(3, 4)
    for value, mutable in [(grid, False), (grid.T, True), (np.float32(2), False)]:
        store.put("x", value, mutable=mutable)
        copy, other = store.get("x", copy=True, kind=tl.Tensor), store.get("x", copy=True)
        assert copy.layout == store.get("x").layout
        assert copy.writable and address(copy.numpy()) % 64 == 0
        copy += 1
        assert np.array_equal(copy, value + 1)
        assert np.array_equal(store.get("x"), value) and np.array_equal(other, value)
    store.put("x", {"w": grid, "tied": grid}, mutable=True)
    copy = store.get("x", copy=True)
    store.get("x", writable=True)["w"][:] = 0
    copy["w"][0, 0] = 7
    assert copy["tied"][0].tolist() == [7, 1, 2, 3] and not store.get("x")["w"].numpy().any()


def test_a_link_is_copied_without_the_rest_of_its_bases(small):
    members = variety(small)
    small.link("all", members, metadata={"a": 1})
    for key, member in members.items():
        if key != "list":
            small.link(key, member)
    expected = {name: comparable(small.get(name)) for name in small.list()}
    table = members["table"].table().schema.serialize().to_pybytes()
    del members, member
    copies = {name: small.get(name, copy=True) for name in expected}
    assert not holds(small)
    for name, copy in copies.items():
        assert comparable(copy) == comparable(pickle.loads(pickle.dumps(copy))) == expected[name]
    whole = copies["all"]
    assert (whole.name, whole.metadata) == ("all", {"a": 1})
    assert address(whole["whole"].numpy()) == address(whole["tied"].numpy())
    assert whole["state"]._metadata == {"": {"version": 2}}
    assert whole["table"].table().schema.serialize().to_pybytes() == table
    whole["broadcast"][0, 0] = -1
    assert whole["broadcast"][1, 0] == 40
    assert len(pickle.dumps(copies["number"])) < KIB


def test_a_part_is_pickled_alone_with_what_was_written(store):
    inner = {"x": np.zeros(3), "words": tl.column(["a", "b"]), "object": tl.pickled({1})}
    store.put("run", {"large": pattern(MIB), "inner": inner})
    copy = store.get("run", copy=True)
    copy["inner"]["x"][1] = 5
    for part in (copy["inner"], *copy["inner"].values(), copy["large"][5:9]):
        pickled = pickle.dumps(part)
        assert len(pickled) < 4 * KIB and comparable(pickle.loads(pickled)) == comparable(part)
    again = pickle.loads(pickle.dumps(copy["inner"]))
    assert again["x"].tolist() == [0, 5, 0] and again.name is None and again.latest() is again
    with pytest.raises(tl.InvalidInput, match="get 'run' again"):
        pickle.loads(pickle.dumps(copy)).latest()


FROZEN = (
    "fCQDL000000001t7<6TBb8m8NX<{y4V{B<<ZgehVZ*Xa4bCiq;Uv+M9X=7__Wt5YYLvD#wOiw~e4GIAO005+3&$X`~"
    "EhOHS=1}@G+`qGcd&dC)000000009300000008WjMj{H$+CcyS000000012T000310000000000004NFk(8x%X>N2l"
    "kplq20K^A-B4HvrF@2+BaCN|dltTjn0t1wWlv0!~"
)


def test_the_pickle_of_an_earlier_copy_loads():
    copy = pickle.loads(base64.b85decode(FROZEN))
    assert (copy.name, copy.metadata, copy.tolist()) == ("x", {"a": 1}, [1, 2, 3])


def test_a_copy_goes_wherever_a_value_does(store):
    channel = store.channel("copies")
    subscription = channel.subscribe()
    for kind in KINDS:
        store.put("x", as_kind(array := pattern(100), kind))
        copy = store.get("x", copy=True)
        store.delete("x")
        store.put("put", copy)
        store.link("link", copy)
        store.queue("copies").put(copy)
        found = store.get("put"), store.get("link"), store.share(copy), store.queue("copies").get()
        channel.send(copy)
        for each in (*found, subscription.receive(0)):
            assert np.array_equal(array_in(each), array)
        assert not store.info("link").link
        with pytest.raises(tl.InvalidInput, match="without copy=True"):
            copy.handle  # noqa: B018
    channel.delete()


def test_latest_gives_a_copy_of_the_newest_version(small):
    small.put("x", [1, 2, 3])
    copy = small.get("x", copy=True)
    tail = copy[1:]
    assert copy.latest() is copy
    small.put("x", [4, 5, 6])
    newest = tail.latest()
    assert newest.tolist() == [5, 6] and newest.writable and not holds(small)
    small.delete("x")
    with pytest.raises(tl.NotFound):
        copy.latest()


def test_the_other_arguments_of_get(store):
    with pytest.raises(tl.NotFound):
        store.get("x", copy=True)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(store.get, "x", timeout=60, copy=True)
        store.put("x", [1], mutable=True)
        assert waiting.result().writable
    assert asyncio.run(store.get_async("x", copy=True)).writable
    with pytest.raises(tl.UnsupportedType, match="not a Bundle"):
        store.get("x", copy=True, kind=tl.Bundle)
    with pytest.raises(tl.InvalidInput, match="leave out copy or writable"):
        store.get("x", copy=True, writable=True)


def test_a_spilled_value_is_restored_and_not_held(small):
    for seed in range(5):
        small.put(f"n{seed}", pattern(MIB, seed))
    seed = next(seed for seed in range(5) if small.info(f"n{seed}").spilled)
    copy = small.get(f"n{seed}", copy=True)
    assert not holds(small) and np.array_equal(copy, pattern(MIB, seed))


def during_the_read(monkeypatch, act):
    """Have `act` run once, between the two halves of a large copy."""
    preadv, acts = os.preadv, [act]

    def in_halves(fd, buffers, position):
        count = preadv(fd, [buffers[0][: MIB // 2]], position)
        if acts:
            acts.pop()()
        return count

    monkeypatch.setattr(os, "preadv", in_halves)


def test_a_file_is_not_reused_while_it_is_copied(store, monkeypatch):
    def replace():
        before = store.stats().reuses
        for seed in range(1, 6):
            store.put("x", pattern(MIB, seed))
        assert store.stats().reuses > before or not store.stats().leases

    store.put("x", pattern(MIB))
    during_the_read(monkeypatch, replace)
    assert np.array_equal(store.get("x", copy=True), pattern(MIB))


def test_a_file_that_is_cut_short_meanwhile_is_an_error(small, monkeypatch):
    small.put("x", pattern(MIB))
    path = Path(small.path, "names/x")
    path.chmod(0o600)
    during_the_read(monkeypatch, lambda: os.truncate(path, MIB // 2))
    with pytest.raises(tl.Damaged, match="shorter"):
        small.get("x", copy=True)
    assert not holds(small)
    small.delete("x")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_copy_does_not_hold_the_file(small, monkeypatch):
    def fork():
        if not (pid := os.fork()):
            os._exit(holds(small))
        return holds(small), os.waitpid(pid, 0)[1]

    small.put("x", pattern(MIB))
    found = []
    with ThreadPoolExecutor() as threads:
        during_the_read(monkeypatch, lambda: found.append(threads.submit(fork).result()))
        assert np.array_equal(small.get("x", copy=True), pattern(MIB))
    assert found == [(True, 0)]


def test_threads_read_whole_versions_while_files_are_reused(small):
    writer = """
        store = tl.connect(sys.argv[1])
        for i in range(100):
            store.put(f"n{i % 2}", np.full(15_000, i), metadata={"i": i})
    """

    def read(copy):
        i, end = 0, time.monotonic() + 60
        while i < 98 and time.monotonic() < end:
            tensor = small.get("n0", timeout=60, copy=copy)
            (array,), i = pieces_in(tensor), tensor.metadata["i"]
            assert i % 2 == 0 and array.shape == (15_000,) and (array == i).all()
        return i

    with python(writer, small.path) as process, ThreadPoolExecutor() as threads:
        assert list(threads.map(read, [True, True, False])) == [98] * 3
    assert process.returncode == 0
    eventually(lambda: not holds(small))

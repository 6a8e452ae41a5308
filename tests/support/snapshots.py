"""A store with everything that a snapshot keeps, and ways to see it and to tamper with one."""

import time
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

import tensorlib as tl
from tensorlib._core import protocol
from tensorlib._core.control import Connection
from tensorlib._formats.snapshots.folder import locked

from . import MIB, comparable, pattern
from .links import link_part


def fill(store, large=5 * MIB):
    grid = np.arange(12, dtype="int16").reshape(3, 4)
    words = pa.table({"n": [0, 1, 2], "word": ["zero", None, "two"]}, metadata={"k": "v"})
    store.put("z/first", grid, metadata={"id": 1766000000123456789})
    store.put("fortran", np.asfortranarray(grid), evictable=True)
    store.put("tied", {"b": grid, 3: [1, "two", None], "a": grid})
    store.put("empty", np.zeros((0, 3)))
    store.put("large", pattern(large))
    store.put("counter", [1, 2], mutable=True)
    store.put("expiring é", [3], ttl=9e9)
    store.put("table", words)
    store.put("column", ["a", None, "c"])
    store.put("object", tl.pickled({"array": grid}))
    with store.create("draft", (2, 2), "float32", metadata={"a": 1}) as draft:
        draft[:] = 7
    store.put("gone", {"grid": grid, "table": words})
    gone = store.get("gone")
    views = {"strided": gone["grid"][::-2, 1::2], "words": gone["table"]["word"][::-2]}
    store.link("views", {**views, "new": np.ones(2, "uint8"), "end": store.get("large")[-9:]})
    link_part(store, "rows", "gone", "table", "1:3")
    store.delete("gone")
    store.link("counter/second", store.get("counter")[1:], mutable=True)
    store.put("old name", [4])
    store.rename("old name", "new name")


def state(store, versions=True):
    """All that can be seen of each name, but for its id."""
    found = {}
    for name in store.list():
        info, value = store.info(name), store.get(name)
        facts = info.created, info.expires, info.mutable, info.evictable, info.link, info.metadata
        layout = value.layout if isinstance(value, tl.Tensor) else None
        found[name] = comparable(value), layout, facts, info.version * versions
        del value  # a small store may need its room for the next
    return found


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def saved(folder):
    with locked(str(folder), to_write=False) as opened:
        return {each.name: each for each in opened.index().objects}


@contextmanager
def edited(folder):
    """The index and its objects by name. It is written back with a correct checksum."""
    with locked(str(folder), to_write=True) as opened:
        index = opened.index()
        yield index, {each.name: each for each in index.objects}
        opened.commit(index)


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def during(monkeypatch, action, request=protocol.NextCaptured):
    """Call `action(n)` just before a snapshot's nth request of this kind, counted from 0."""
    call, count = Connection.call, iter(range(1 << 30))

    def intercepted(self, message, **options):
        if isinstance(message, request):
            action(next(count))
        return call(self, message, **options)

    monkeypatch.setattr(Connection, "call", intercepted)


def wait_until(moment):
    time.sleep(max(0, moment - time.time()) + 0.01)

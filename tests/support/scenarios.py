"""Every kind of operation as a short script, for the tests that disturb each of its steps.

A scenario passes each call through ``attempt``, and asserts on what it gets back. The store that
it leaves, and the events on the way, are compared with those of an undisturbed run.
"""

import asyncio
import gc
import os
import pickle
import tempfile
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import uvloop

import tensorlib as tl
from support import KIB, MIB, comparable, eventually, pattern
from support.inventory import checked
from support.kinds import array_in, as_kind
from support.peers import LOOPBACK, Relay, node
from tensorlib._core import protocol

OLD, NEW = pattern(300 * KIB, 1), pattern(300 * KIB, 2)
SMALL, HUGE = NEW[:9], pattern(9 * MIB, 3)
CAPACITY = 13 * MIB
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def same(value, array):
    assert np.array_equal(value if isinstance(value, np.ndarray) else array_in(value), array)


@scenario
def put(store, attempt, origin):
    attempt(lambda: store.put("new", SMALL, replace=False))
    attempt(lambda: store.put("old", as_kind(SMALL, "table")))


@scenario
def put_large(store, attempt, origin):
    mixed = {"a": as_kind(NEW[:-2000], "column"), "b": SMALL, "c": as_kind(SMALL, "pickled")}
    attempt(lambda: store.put("old", NEW))
    attempt(lambda: store.put("new", mixed, replace=False))  # in old's file


@scenario
def put_strided(store, attempt, origin):
    attempt(lambda: store.put("new", HUGE[::4], replace=False))
    attempt(lambda: store.delete("new"))


@scenario
def put_wide(store, attempt, origin):
    attempt(lambda: store.put("new", SMALL, metadata={"text": "x" * 100_000}, replace=False))


@scenario
def draft(store, attempt, origin):
    made = attempt(lambda: store.create("old", NEW.shape, NEW.dtype))
    attempt(lambda: tl.attach(made.tensor.handle))[:] = NEW
    handle = attempt(lambda: made.seal({"note": "x" * 1000}))
    assert handle.version and handle == made.tensor.handle
    same(made.tensor, NEW)
    again = attempt(lambda: store.create("new", {"a": (NEW.shape, NEW.dtype)}))  # in old's file
    assert not again.tensor["a"].numpy().any()
    attempt(again.abort)


@scenario
def draft_sealed_as_a_copy(store, attempt, origin):
    made = attempt(lambda: store.create("new", NEW.shape, NEW.dtype, replace=False))
    other_writer = attempt(lambda: tl.attach(made.tensor.handle))
    other_writer[:] = NEW
    assert attempt(made.seal).version
    other_writer[:] = 0
    same(made.tensor, NEW)


@scenario
def abort(store, attempt, origin):
    attempt(attempt(lambda: store.create("new", NEW.shape, NEW.dtype)).abort)


@scenario
def share(store, attempt, origin):
    same(attempt(lambda: store.share(NEW)), NEW)
    shared = attempt(lambda: store.share(as_kind(SMALL, "column")))
    pickled = attempt(lambda: pickle.dumps(shared))
    same(attempt(lambda: array_in(pickle.loads(pickled))), SMALL)


@scenario
def get_or_put(store, attempt, origin):
    found = attempt(lambda: store.get_or_put("new", lambda: tl.pickled(NEW)), may_land=True)
    same(attempt(found.unpickle), NEW)


@scenario
def mutate(store, attempt, origin):
    attempt(lambda: store.put("new", OLD, mutable=True))
    attempt(lambda: store.get("new", writable=True))[:] = NEW


@scenario
def link(store, attempt, origin):
    old = attempt(lambda: store.get("old"))
    attempt(lambda: store.link("new", {"a": old[::2], "b": SMALL}, replace=False))
    part = protocol.Target("old", if_version=old.version)
    attempt(lambda: store._link_part(part, "new", "a", "5:"))
    same(attempt(lambda: store.get("old")), OLD[10::2])


@scenario
def link_by_update_and_rename(store, attempt, origin):
    first = attempt(lambda: store.put("mine", OLD[:9], mutable=True))
    wide = {"text": "x" * 100_000}
    attempt(lambda: store.update("old", metadata=wide))
    attempt(lambda: store.rename("mine", "new", if_version=first.version))
    attempt(lambda: store.get("new", writable=True))[:] = SMALL


@scenario
def look(store, attempt, origin):
    same(attempt(lambda: store.get("old", copy=True)), OLD)
    same(attempt(lambda: store.get("old")), OLD)
    assert attempt(lambda: store.list("o")) == ["old"]
    assert attempt(lambda: store.info("old")).shape == OLD.shape
    assert attempt(store.stats).capacity == CAPACITY


@scenario
def inventory(store, attempt, origin):
    assert "old" in [each.name for each in checked(attempt(store.usage)).names.largest]
    assert attempt(lambda: store.list("o", sort="size")) == ["old"]
    assert attempt(lambda: store.totals("o")).count == 1
    assert [each.name for each in attempt(store.queues)] == ["q"]
    assert attempt(lambda: store.channels("none")) == []


@scenario
def wait(store, attempt, origin):
    def absent(get):
        try:
            get()
        except tl.NotFound:
            return True

    assert attempt(lambda: absent(lambda: store.get("new", timeout=0.01)))
    for run in (asyncio.run, uvloop.run) if attempt.takes_loops else ():
        assert absent(lambda run=run: run(store.get_async("new", timeout=0.01)))
    with attempt(lambda: store.watch("new", timeout=30)) as watch:
        attempt(lambda: store.put("new", SMALL))
        assert attempt(lambda: next(watch)).kind in ("put", "missed")


@scenario
def queue(store, attempt, origin):
    items = attempt(lambda: store.queue("q", maxsize=4))
    attempt(lambda: items.put(SMALL))
    attempt(lambda: items.put(as_kind(NEW, "column")))
    same(attempt(lambda: items.get(timeout=30)), OLD)


@scenario
def delete_queue(store, attempt, origin):
    attempt(store.queue("q").delete, may_land=True)


@scenario
def channel(store, attempt, origin):
    made = attempt(lambda: store.channel("c"))
    workers = attempt(lambda: made.subscribe("w"))
    loan = attempt(lambda: made.loan(NEW.shape, NEW.dtype))
    loan.tensor[:] = NEW
    attempt(loan.send)
    claim = workers.claim(30)
    same(attempt(claim.__enter__), NEW)
    claim.__exit__(None)
    attempt(lambda: made.send(OLD))  # in the same file
    attempt(made.finish)
    same(attempt(workers.receive), OLD)
    assert attempt(lambda: list(workers)) == []
    for as_a_reader in (protocol.FindChannel("c", None), protocol.Listen(made._id, 1)):
        assert attempt(lambda request=as_a_reader: store._link.call(request)).depth == 8
    attempt(made.delete)


@scenario
def evict(store, attempt, origin):
    attempt(lambda: store.put("cached", HUGE[: 8 * MIB], evictable=True))
    attempt(lambda: store.put("new", HUGE[: 6 * MIB]), may_land=True)
    assert attempt(store.list) == ["new", "old"]


@scenario
def spill(store, attempt, origin):
    attempt(lambda: store.put("new", np.resize(NEW, CAPACITY - 400 * KIB)))
    assert attempt(lambda: store.info("old")).spilled
    attempt(lambda: store.delete("new"))
    same(attempt(lambda: store.get("old")), OLD)


@scenario
def spill_a_link(store, attempt, origin):
    attempt(lambda: store.rename("old", "moved"))
    attempt(lambda: store.put("new", np.resize(NEW, CAPACITY - 400 * KIB)))
    assert attempt(lambda: store.info("moved")).spilled
    attempt(lambda: store.delete("new"))
    same(attempt(lambda: store.get("moved")), OLD)


@scenario
def expire(store, attempt, origin):
    attempt(lambda: store.put("new", SMALL, ttl=1e-6), may_land=True)
    assert attempt(store.list) == ["old"]


@scenario
def snapshot(store, attempt, origin):
    def as_if_spilled(connection):
        connection.call(protocol.Capture("old"))
        ((oid, _),) = connection.call(protocol.NextCaptured())
        return connection.call(protocol.OpenCaptured(oid))

    attempt(lambda: store.put("new", SMALL))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "a snapshot has only names")
        assert attempt(lambda: store.snapshot(folder)).names == 2
        assert attempt(lambda: store._alone(as_if_spilled)) is None
        for name in ("old", "new"):
            attempt(partial(store.delete, name))
        attempt(lambda: store.restore(folder, replace=False), may_land=True)


@scenario
def copy_from_a_peer(store, attempt, origin):
    attempt(lambda: store.pull(origin.origin, "far", to="new", replace=False))
    same(attempt(lambda: store.attach(origin)), NEW[: len(NEW) // 5 * 2])


def prepare(store):
    store.put("old", OLD)
    store.queue("q").put(OLD)


def on_disk(store):
    """What a restart would find: the version under each name, and the queue's items."""
    names = sorted(os.listdir(f"{store.path}/names"))
    items = [entry for entry in os.listdir(f"{store.path}/queues") if "max=" not in entry]
    current = store._link.directory.current
    return {name: found.version for name in names if (found := current(name))}, sorted(items)


def take_everything(store):
    """Empty the store, and say what was in it."""
    names, items = on_disk(store)
    queue = store.queue("q")
    assert (store.list(), queue.qsize()) == (list(names), len(items))
    found = [comparable(queue.get(timeout=0)) for _ in items]
    queue.delete()
    for name in names:
        found.append((name, comparable(store.get(name)), store.info(name).metadata))
        store.delete(name)
    if store.stats().stored:
        eventually(lambda: flush(store))
    return found


def flush(store):
    """Evict the copies from peers, and drain the pool."""
    try:
        store.create("all", CAPACITY - 4 * KIB, "uint8").abort()
    except tl.StoreFull:
        gc.collect()
        return False
    return True


def assert_nothing_leaked(service, store):
    def is_clean():
        if store.stats().used:
            flush(store)
        stats = store.stats()
        files = [
            *Path(service.path).glob("objects/*"),
            *Path(service.path).glob("stubs/*"),
            *service.channel_files(),
            *Path(service.path).glob("staging"),
            *Path(service.spill_dir).glob("*/*"),
        ]
        return not (stats.used or stats.spilled or files)

    eventually(is_clean, 30)
    assert "Traceback" not in service.log, service.log


@contextmanager
def far_rows():
    """The handle of some rows of a column, on another service that has a tensor named "far"."""
    relay = Relay()
    with node("--advertise", relay.url) as origin:
        relay.lead_to(origin)
        store = origin.connect()
        store.put("far", NEW)
        yield store.attach(store.put("column", as_kind(NEW, "column")))[:2].handle
    relay.close()


def service_for(spill_dir, **options):
    service = node(
        *("--capacity", CAPACITY, "--spill-dir", spill_dir, "--peer", LOOPBACK, "--grace", 0),
        http=False,
    )
    service.spill_dir = spill_dir
    vars(service).update(options)
    return service

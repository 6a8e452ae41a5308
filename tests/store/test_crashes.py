"""kill -9 at every step, restarts, upgrades and damage."""

import itertools
import json
import os
import shutil
import signal
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import CRASHING, KIB, MIB, Service, comparable, eventually, pattern, scenarios
from support.kinds import array_in, as_kind

import tensorlib as tl
from tensorlib._client import connection as link
from tensorlib._core import objectfile, protocol
from tensorlib._core.fill import inline_body
from tensorlib._ingest import plan

BIG = 200 * KIB
OLD, NEW = pattern(BIG, 1), pattern(BIG, 2)


def contents(store):
    return {name: array_in(store.get(name)).tobytes() for name in store.list()}


def create(store):
    with store.create("new", BIG, "uint8", replace=False) as tensor:
        tensor[:] = NEW


def reuse(store):
    store.delete("old")
    store.put("new", as_kind(NEW, "pickled"), replace=False)


def reuse_for_a_draft(store):
    store.put("spare", OLD)
    store.delete("spare")
    draft = store.create("new", BIG, "uint8", replace=False)
    assert not draft.tensor.numpy().any()
    draft.tensor[:] = NEW
    draft.seal(metadata={"note": "x" * 1000})
    assert store.info("new").metadata == {"note": "x" * 1000}


def hand_over(store):
    queue = store.queue("q")
    queue.put(as_kind(NEW[:9], "column"))
    assert np.array_equal(array_in(queue.get(timeout=60)), NEW[:9])
    assert queue.qsize() == 0


def share(store):
    assert np.array_equal(store.share(NEW[:9]), NEW[:9])


# The guards turn a request that took effect twice into an error.
SCENARIOS = {
    "put": (lambda store: store.put("new", NEW[:9], replace=False), {"old": OLD, "new": NEW[:9]}),
    "replace": (lambda store: store.put("old", as_kind(NEW, "column"), if_version=1), {"old": NEW}),
    "seal": (create, {"old": OLD, "new": NEW}),
    "reuse": (reuse, {"new": NEW}),
    "reuse for a draft": (reuse_for_a_draft, {"old": OLD, "new": NEW}),
    "queue": (hand_over, {"old": OLD}),
    "share": (share, {"old": OLD}),
}


def crash_at(step, action, expected, spill_dir):
    """Run an action with a crash before the given step. False if it has fewer steps."""
    options = ("--capacity", "500KiB", "--spill-dir", spill_dir)
    with Service(*options, command=CRASHING) as service, ThreadPoolExecutor(1) as thread:
        store = service.connect(timeout=60)
        store.put("old", as_kind(OLD, "table"))
        arm = Path(service.path).with_name("arm")
        arm.with_name("next").write_text(str(step))
        arm.with_name("next").rename(arm)
        job = thread.submit(lambda: (action(store), store.stats()))
        eventually(lambda: job.done() or service.process.poll() is not None, 60)
        if job.done():
            job.result()
            return False
        for name in store.list():  # during the outage every name is one whole version
            if not store.info(name).spilled:
                found = array_in(store.get(name)).copy()
                assert any(np.array_equal(found, np.resize(v, found.size)) for v in (OLD, NEW))
        arm.unlink()
        service.start()
        job.result(60)
        assert contents(store) == {name: value.tobytes() for name, value in expected.items()}
        for name in expected:
            assert store.attach(store.get(name).handle).name == name
            store.delete(name)
        service.stop()  # which drains the pool
        if service.object_bytes():  # kept for the grace time
            service.options += ["--grace", "0"]
            service.start()
            eventually(lambda: not service.object_bytes())
        assert not [path for path in spill_dir.rglob("*") if path.is_file()]
        assert "Traceback" not in service.log
        assert not os.listdir(Path(service.path, "damaged"))
    return True


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_crash_at_every_step_loses_nothing_and_repeats_nothing(scenario, tmp_path):
    def attempt(step):
        try:
            return crash_at(step, *SCENARIOS[scenario], tmp_path / str(step))
        except Exception as error:
            error.add_note(f"with a crash before step {step}")
            raise

    crashes = 0
    with ThreadPoolExecutor(2) as threads:
        for step in itertools.count(1, 2):
            results = list(threads.map(attempt, (step, step + 1)))
            crashes += sum(results)
            if not all(results):
                break
    assert crashes >= 3
    print(f"{scenario}: {crashes} crash points")


def use_a_channel(store):
    channel = store.channel("c")
    workers = channel.subscribe("w")
    channel.send(NEW)
    channel.finish()
    assert [message.numpy().tobytes() for message in workers] == [NEW.tobytes()]
    channel.delete()


def sweep(service, action, after, before=lambda: None, in_outage=lambda: None):
    """Crash at each step of an action in turn, all in one store. Gives the number of steps."""
    arm = Path(service.path).with_name("arm")
    with ThreadPoolExecutor(1) as thread:
        for step in itertools.count(1):
            before()
            arm.with_name("next").write_text(str(step))
            arm.with_name("next").rename(arm)
            job = thread.submit(action)
            eventually(lambda job=job: job.done() or service.process.poll() is not None, 60)
            if job.done():
                job.result()
                return step - 1
            arm.unlink()
            try:
                in_outage()
            finally:
                service.start()
            job.result(60)
            after()
            assert "Traceback" not in service.log


def test_a_crash_at_every_step_of_a_channel_loses_and_leaks_nothing(serve):
    service = serve("--capacity", scenarios.CAPACITY, "--grace", 0, command=CRASHING)
    store = service.connect(timeout=60)

    def after():
        eventually(lambda: scenarios.flush(store) and not service.channel_files())
        assert not store.stats().channels

    crashes = sweep(service, lambda: use_a_channel(store), after)
    assert crashes >= 10
    print(f"a channel: {crashes} crash points")


def test_a_crash_at_every_step_of_link_update_and_rename_shows_no_gap_and_no_part(serve):
    service = serve("--capacity", scenarios.CAPACITY, "--grace", 0, command=CRASHING)
    store, seen = service.connect(timeout=60), set()
    first, linked = {"a": OLD, "b": OLD[:9]}, {"a": OLD[::2], "b": NEW[:9]}
    stages = {"first": first, "linked": linked, "previous": NEW[:9]}

    def before():
        store.put("staging", first)
        store.link("live", store.share(NEW)[:9])  # the rename frees it, and so its base

    def action():
        # The guards turn a request that took effect twice into an error.
        old = store.get("staging")
        made = store.link("staging", {"a": old["a"][::2], "b": NEW[:9]}, if_version=old.version)
        del old
        made = store.update("staging", metadata={"n": 1}, if_version=made.version)
        store.rename("staging", "live", replace=True, if_version=made.version)
        store.stats()

    def stage(name):
        if name not in store:
            return None
        value = store.get(name)
        (which,) = (key for key, each in stages.items() if comparable(each) == comparable(value))
        return "updated" if (which, value.metadata) == ("linked", {"n": 1}) else which

    def after():
        assert (store.list(), stage("live"), store.stats().damaged) == (["live"], "updated", 0)
        store.delete("live")
        eventually(lambda: scenarios.flush(store))
        eventually(lambda: not service.object_bytes())  # apart, as a flush has a file of its own

    crashes = sweep(
        service, action, after, before, lambda: seen.add((stage("staging"), stage("live")))
    )
    assert seen == {
        ("first", "previous"),
        ("linked", "previous"),
        ("updated", "previous"),
        ("updated", "updated"),  # which the next start mends
        (None, "updated"),
    }
    print(f"links: {crashes} crash points")


def test_a_crash_at_every_step_of_spilling_loses_and_leaks_nothing(serve, tmp_path):
    """Of a link, a base that has a name, and one that has none."""
    service = serve("--capacity", "500KiB", "--spill-dir", tmp_path, "--grace", 0, command=CRASHING)
    store = service.connect(timeout=60)

    def before():
        store.put("old", OLD)
        store.link("link", {"a": store.get("old"), "b": NEW})

    def action():
        store.put("new", np.tile(NEW, 2), replace=False)
        assert store.info("old").spilled and store.info("link").spilled
        store.delete("new")
        assert comparable(store.get("link")) == comparable({"a": OLD, "b": NEW})

    def is_empty():
        stats = store.stats()
        return stats.used == stats.pooled == service.object_bytes() and not stats.spilled

    def after():
        assert np.array_equal(store.get("old"), OLD) and not store.stats().damaged
        store.delete("old")
        store.delete("link")
        eventually(is_empty)
        assert not list(tmp_path.glob("*/*"))

    crashes = sweep(service, action, after, before)
    assert crashes >= 30
    print(f"spilling: {crashes} crash points")


def dying_in(module, function):
    program = f"""if True:
        import os
        from tensorlib_service import cli
        from tensorlib_service.store import {module}
        {function} = lambda *args: os._exit(1)
        cli.main()
    """
    return [sys.executable, "-c", program]


def test_a_small_put_is_answered_before_its_receipt_and_outlives_a_crash_there(serve):
    service = serve(command=dying_in("receipts", "receipts.Receipts.write"))
    store = service.connect(timeout=30)
    handle = store.put("a", NEW[:9], replace=False)
    assert service.process.wait(30) == 1
    service.start()
    assert store.list() == ["a"] and np.array_equal(store.attach(handle), NEW[:9])


def test_a_crash_while_a_file_is_merged_leaks_nothing(serve):
    service = serve(command=dying_in("space", "space.pages._collapse"))
    store, value = service.connect(timeout=60), np.resize(NEW, 1 << 20)
    if not store.stats().huge_pages:
        pytest.skip("this kernel cannot collapse pages")
    with ThreadPoolExecutor(1) as thread:
        for _ in range(4):  # the third reuse merges it
            store.delete("a", missing_ok=True)
            job = thread.submit(store.put, "a", value)
            eventually(lambda job=job: job.done() or service.process.poll() is not None, 60)
        assert service.process.poll() == 1
        service.start()
        job.result(60)
    assert np.array_equal(store.get("a"), value)
    eventually(lambda: service.object_bytes() == store.stats().used == value.nbytes + 4096)


def test_a_late_retry_does_not_bring_back_a_deleted_name(serve):
    service, payload = serve(), plan(np.arange(3))
    body = inline_body(payload, 1)
    request = protocol.Put(os.urandom(16), protocol.Target("a"), len(payload.manifest), 24, body)
    first = link.Link(service.path).call(request)
    service.restart()
    service.connect().delete("a")
    service.restart()
    assert link.Link(service.path).call(request) == first
    assert service.connect().list() == []


def test_waits_resume_after_a_restart(serve):
    service = serve()
    store = service.connect()
    events = store.watch()
    with ThreadPoolExecutor() as threads:
        waits = [threads.submit(store.get, "a", timeout=None), threads.submit(store.queue("q").get)]
        missed = threads.submit(next, events)
        service.restart()
        assert missed.result(60).kind == "missed"
        handle = store.put("a", 1)
        store.queue("q").put(2)
        assert [wait.result(60).item() for wait in waits] == [1, 2]
    assert next(events) == tl.Event("put", "a", handle.version)


def test_versions_never_repeat(serve):
    service = serve()
    store = service.connect()
    newest = store.put("a", 1).version
    store.delete("a")
    service.restart()
    assert store.put("a", 1).version > newest


def fails_to_start(path):
    service = Service(path=path)
    service.spawn()
    assert service.process.wait(60) == 1
    return service.log


def test_a_second_service_is_refused(serve):
    service = serve()
    assert "another service is running" in fails_to_start(service.path)
    assert service.connect().put("a", 1).version == 1


def overwrite(path, position, data):
    os.chmod(path, 0o600)
    with open(path, "r+b") as file:
        file.seek(position)
        file.write(data) if data else file.truncate()


@pytest.mark.parametrize(
    ("position", "data"),
    [(0, b"junk"), (0, bytes(8)), (85, b"\xff"), (40, b"\x01"), (5000, b""), (10, b"")],
)
def test_a_damaged_file_is_refused_then_set_aside_and_reported(serve, position, data):
    service = serve()
    store = service.connect()
    store.put("good", OLD)
    store.put("bad/one", NEW)
    service.kill()
    overwrite(f"{service.path}/names/bad\x1fone", position, data)
    with pytest.raises(tl.Damaged):
        store.get("bad/one")
    service.start()
    assert (contents(store), store.stats().damaged) == ({"good": OLD.tobytes()}, 1)
    assert "'bad/one' is damaged" in service.log
    assert len(os.listdir(f"{service.path}/objects")) == 1


@pytest.mark.parametrize("what", ["object", "store"])
def test_a_newer_format_is_refused_untouched(serve, what):
    service = serve()
    store = service.connect()
    store.put("a", 1)
    draft = store.create("b", BIG, "uint8")
    service.kill()
    del draft
    if what == "object":
        overwrite(f"{service.path}/names/a", 8, struct.pack("<I", objectfile.FORMAT + 1))
    else:
        Path(service.path, "store.json").write_text(json.dumps({"format": 2}))

    def snapshot():
        return {path: path.read_bytes() for path in Path(service.path).rglob("*") if path.is_file()}

    before = snapshot()
    assert "upgrade tensorlib" in fails_to_start(service.path)
    assert snapshot() == before
    with pytest.raises(tl.Damaged, match="upgrade tensorlib"):
        service.connect().get("a")


def test_a_store_that_vanishes_is_reported(serve):
    service = serve()
    store = service.connect()
    store.put("a", 1)
    shutil.rmtree(service.path)
    with pytest.raises(tl.ServiceUnavailable, match=r"removed|gone"):
        store.put("b", 1)
    assert service.process.wait(30) == 1
    assert "was removed under the service" in service.log


def test_sigterm_stops_with_streams_open_and_keeps_the_tensors(serve):
    service = serve(http=True)
    store = service.connect()
    store.put("a", pattern(64 * MIB))
    with service.http() as http, http.stream("GET", "/v1/events"), http.stream("GET", "/v1/data/a"):
        assert service.stop(signal.SIGTERM) == 0
    assert f"use 64.0 MiB of memory; to free it: rm -r {service.path}" in service.log
    assert "Traceback" not in service.log
    assert np.array_equal(store.get("a"), pattern(64 * MIB))


def test_a_consumer_that_gives_up_on_a_stopped_service_loses_no_item(serve):
    service = serve()
    queue = service.connect(timeout=0).queue("q")
    for item in range(3):
        queue.put(item)
    service.process.send_signal(signal.SIGSTOP)
    with pytest.raises(tl.ServiceUnavailable):
        queue.get(timeout=0)
    service.process.send_signal(signal.SIGCONT)
    assert [queue.get(timeout=10).item() for _ in range(3)] == [0, 1, 2]


def test_each_outage_gets_the_whole_timeout(serve):
    service = serve()
    link_, outages = link.Link(service.path, timeout=2), iter((0, 2.1, 0))

    def exchange(connection):
        for lasted in outages:
            time.sleep(lasted)
            raise link.Lost
        return connection.call(protocol.List("", ""))

    assert link_.run(exchange) == []

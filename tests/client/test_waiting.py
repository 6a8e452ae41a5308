"""Timeouts beside a stopped service, lines of waiters, and a store that is not there yet."""

import asyncio
import os
import pickle
import signal
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
import uvloop
from support import MIB, Service, eventually, pattern

import tensorlib as tl
from tensorlib._core.protocol import Event
from tensorlib_service.store import events
from tensorlib_service.store.waiters import Waiters

FOR_EVER = 3600  # a call that waited this long would fail by the test's own timeout


def raised_by(calls):
    """The type of each call's error. They run side by side, as each takes a second."""
    with ThreadPoolExecutor(len(calls)) as threads:
        jobs = {name: threads.submit(call) for name, call in calls.items()}
    return {name: type(job.exception()) for name, job in jobs.items()}


@pytest.mark.parametrize("how", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "dead"])
def test_a_call_honours_its_own_timeout_with_no_answer_from_the_service(serve, tmp_path, how):
    service = serve("--capacity", "2MiB", "--spill-dir", tmp_path)
    store = service.connect(timeout=FOR_EVER)
    store.put("spilled", pattern(MIB))
    store.put("mutable", pattern(MIB), mutable=True)
    queue, watches = store.queue("q"), [store.watch(timeout=0.1) for _ in range(2)]
    queue.put(1)

    async def follow():
        return await anext(watches[0])

    service.process.send_signal(how)
    os.waitid(os.P_PID, service.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    absent = {
        "get": lambda: store.get("absent", timeout=0.1),
        "asyncio": lambda: asyncio.run(store.get_async("absent", timeout=0.1)),
        "uvloop": lambda: uvloop.run(store.get_async("absent", timeout=0.1)),
    }
    unanswered = {
        "spilled": lambda: store.get("spilled", timeout=0.1),
        "writable": lambda: uvloop.run(store.get_async("mutable", timeout=0.1, writable=True)),
        "get_or_put": lambda: store.get_or_put("absent", lambda: 1, timeout=0.1),
        "small item": lambda: queue.put(2, timeout=0.1),
        "large item": lambda: queue.put(pattern(MIB // 2), timeout=0),
        "take": lambda: queue.get(timeout=0.1),
        "new watch": lambda: store.watch(timeout=0.1),
        "watch": lambda: next(watches[1]),
        "async watch": lambda: uvloop.run(follow()),
    }
    assert raised_by(absent | unanswered) == (
        dict.fromkeys(absent, tl.NotFound) | dict.fromkeys(unanswered, tl.ServiceUnavailable)
    )
    if how == signal.SIGSTOP:
        service.process.send_signal(signal.SIGCONT)
    else:
        service.restart()
    assert (queue.get().item(), queue.qsize(), store.list()) == (1, 0, ["mutable", "spilled"])


def test_other_calls_give_up_after_the_clients_timeout_and_do_not_land_later(serve):
    service = serve()
    store = service.connect(timeout=0.1)
    handle = store.put("a", [1], mutable=True)
    draft, queue = store.create("b", 2, "uint8"), store.queue("q")
    queue.put(1)
    watches = store.watch(), store.watch()

    async def follow():
        return await anext(watches[0])

    service.process.send_signal(signal.SIGSTOP)
    calls = {
        "put": lambda: store.put("a", 2),
        "large put": lambda: store.put("a", pattern(MIB)),
        "share": lambda: store.share(1),
        "create": lambda: store.create("a", 2, "uint8"),
        "seal": draft.seal,
        "delete": lambda: store.delete("a"),
        "get": lambda: store.get("a", writable=True),
        "attach": lambda: store.attach(handle, writable=True),
        "pull": lambda: store.pull("http://127.0.0.1:1", "a"),
        "stats": store.stats,
        "watch": store.watch,
        "maxsize": lambda: store.queue("q", 1),
        "qsize": pickle.loads(pickle.dumps(queue)).qsize,
        "item": lambda: queue.put(2),
        "large item": lambda: queue.put(pattern(MIB)),
        "take": queue.get,
        "get_or_put": lambda: store.get_or_put("absent", lambda: 1),
        "event": lambda: next(watches[1]),
        "async event": lambda: uvloop.run(follow()),
        "delete queue": queue.delete,
    }
    assert raised_by(calls) == dict.fromkeys(calls, tl.ServiceUnavailable)
    assert (store.list(), store.info("a").held) == (["a"], None)
    service.process.send_signal(signal.SIGCONT)
    store = service.connect()
    assert (store.queue("q").qsize(), store.list(), store.get("a").handle) == (1, ["a"], handle)


def test_a_running_service_is_waited_for_beyond_the_clients_timeout(store):
    quick = tl.connect(store.path, timeout=0.1)
    with ThreadPoolExecutor() as threads, quick.watch("late") as watch:

        async def follow():
            return await anext(watch)

        jobs = [threads.submit(quick.queue("late").get), threads.submit(uvloop.run, follow())]
        assert not wait(jobs, 1.5).done
        store.queue("late").put(1)
        store.put("late", 2)
        assert (jobs[0].result().item(), jobs[1].result().name) == (1, "late")


def test_a_pickled_queue_keeps_its_clients_timeout(serve):
    service = serve()
    queue = pickle.loads(pickle.dumps(service.connect(timeout=FOR_EVER).queue("q")))
    assert queue._link.timeout == FOR_EVER


SLOW = """if True:
    import time, tensorlib_service.cli
    from tensorlib_service.store.linux import pages
    reserve = pages.reserve
    pages.reserve = lambda *args: time.sleep(2.5) or reserve(*args)
    tensorlib_service.cli.main()
"""


def test_a_running_service_may_take_longer_than_any_timeout(serve):
    store = serve(command=[sys.executable, "-c", SLOW]).connect(timeout=0.1)
    value = pattern(4 * MIB)
    calls = {
        "put": lambda: store.put("a", value),
        "item": lambda: store.queue("q").put(value, timeout=0),
    }
    assert raised_by(calls) == dict.fromkeys(calls, type(None))


def test_leaving_a_temporary_store_ends_its_stopped_service():
    with tl.temporary_store() as store:
        pid = store.stats().pid
        os.kill(pid, signal.SIGSTOP)
    assert not Path(store.path).exists()


def test_connect_can_wait_for_the_store():
    service = Service()
    with pytest.raises(tl.ServiceUnavailable, match=r"no store at .* after 0\.05 s"):
        service.connect(wait=0.05)
    with pytest.raises(tl.InvalidInput):
        service.connect(wait=-1)
    with ThreadPoolExecutor() as threads:
        early = [
            threads.submit(lambda w=w: service.connect(wait=w).put("a", 1)) for w in (60, None)
        ]
        assert not wait(early, 0.1).done
        with service:
            assert {job.result().version for job in early} == {1, 2}


def test_producers_that_wait_take_no_room(serve):
    store = serve("--capacity", "16MiB").connect()
    queue, item = store.queue("q", maxsize=2), np.zeros(3 * MIB, np.uint8)
    with ThreadPoolExecutor(20) as threads:
        puts = [threads.submit(queue.put, item, timeout=120) for _ in range(20)]
        eventually(lambda: queue.qsize() == 2)
        assert len(wait(puts, 0.3).done) <= 2
        assert store.stats().drafts == 0
        store.put("other", np.zeros(6 * MIB, np.uint8))
        for _ in puts:
            queue.get(timeout=60)
    assert [put.result() for put in puts] == [None] * 20


def test_a_change_wakes_the_same_few_however_many_wait():
    async def main():
        waiters, items, looks, served = Waiters(), [], [], []

        async def consume(number):
            await waiters.until("key", lambda: looks.append(number) or items, None)
            served.append((number, items.pop()))

        tasks = [asyncio.create_task(consume(number)) for number in range(500)]
        await asyncio.sleep(0)
        looks.clear()
        items.append("a")
        waiters.wake("key")
        tasks[0].cancel()  # after it was woken, so it must pass that on
        for _ in range(20):
            await asyncio.sleep(0)
        assert (served, looks) == ([(1, "a")], [1, 2])
        items += range(498)
        waiters.wake("key")
        await asyncio.wait(tasks)
        assert [number for number, _ in served] == list(range(1, 500))

    uvloop.run(main())


def test_a_watcher_sleeps_through_any_number_of_other_events():
    async def main():
        waiters = Waiters()
        log = events.EventLog(waiters)
        cursor = log.cursor
        reads = {p: asyncio.create_task(log.read(p, cursor, None)) for p in ("a/", "a/b", "c")}
        await asyncio.sleep(0)
        woken, wake = [], waiters.wake
        waiters.wake = lambda key: woken.append(key) or wake(key)
        for version in range(2 * events.KEPT):
            log.add(Event("put", "other", version))
        assert not woken
        log.add(event := Event("put", "a/b", 1))
        assert [await reads[prefix] for prefix in ("a/", "a/b")] == [(log.cursor, [event])] * 2
        reads["c"].cancel()
        await asyncio.wait(reads.values())
        assert not log._awaited

    uvloop.run(main())

"""`put_async` and `get_async`: they leave the loop free, and can be cancelled at any await."""

import asyncio
import gc
import itertools
import os
import signal
import threading
import time
import types

import pytest
import uvloop
from support import KIB, Service, eventually, pattern

import tensorlib as tl
from tensorlib._client import put
from tensorlib._core import protocol
from tensorlib._core.control import Connection, Lost

SIZES = pytest.mark.parametrize("size", [16, 256 * KIB], ids=["small", "large"])
# With a pause before the cancellation, the service has answered by then.
PAUSES = 0, 0.01


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return request.param


@pytest.fixture(scope="module")
def service():
    with Service("--capacity", "32MiB") as service:
        yield service
        assert "Traceback" not in service.log


@pytest.fixture
def store(service):
    with service.connect() as store:
        yield store
        store.queue("q").delete()


def drain(queue):
    return [queue.get(timeout=0).numpy().tobytes() for _ in range(queue.qsize())]


async def cancelled_at(step, coroutine, pause=0, again=False):
    """Cancel it at its `step`th await, or with `again` at all from there. False if it has fewer."""

    @types.coroutine
    def counted():
        resume = coroutine.send, None
        for number in itertools.count():
            try:
                awaited = resume[0](resume[1])
            except StopIteration:
                return
            if number == step:
                time.sleep(pause)
            if number == step or (again and number > step):
                asyncio.current_task().cancel()
            try:
                resume = coroutine.send, (yield awaited)
            except BaseException as error:
                resume = coroutine.throw, error

    async def call():
        await counted()

    await asyncio.wait([task := asyncio.create_task(call())])
    return task.cancelled() or bool(task.result())


@SIZES
def test_tasks_of_one_loop_wait_for_each_other(run, store, size):
    queue = store.queue("q", maxsize=2)

    async def produce():
        for number in range(20):
            await queue.put_async(pattern(size, number), metadata={"number": number})

    async def consume():
        return [await queue.get_async(kind=tl.Tensor) for _ in range(20)]

    async def main():
        return (await asyncio.gather(consume(), produce()))[0]

    assert [(item.metadata["number"], item.numpy().tobytes()) for item in run(main())] == [
        (number, pattern(size, number).tobytes()) for number in range(20)
    ]


def test_the_errors_are_those_of_put_and_get(run, store):
    queue = store.queue("q", maxsize=1)
    with pytest.raises(tl.QueueEmpty):
        run(queue.get_async(timeout=0.01))
    with pytest.raises(tl.StoreFull):
        run(queue.put_async(bytearray(40 << 20), timeout=0))
    run(queue.put_async([1]))
    with pytest.raises(tl.QueueFull):
        run(queue.put_async([2], timeout=0.01))
    with pytest.raises(tl.UnsupportedType, match="stays in the queue"):
        run(queue.get_async(kind=tl.Bundle))
    assert (run(queue.get_async()).tolist(), queue.qsize()) == ([1], 0)


@pytest.mark.parametrize("kind", [tl.Tensor, tl.Bundle], ids=["right", "wrong"])
def test_a_cancelled_get_leaves_its_item_at_the_head(run, store, kind):
    queue, items = store.queue("q"), [pattern(8, seed) for seed in range(3)]

    async def main(pause, again):
        for step in itertools.count():
            for item in items:
                queue.put(item)
            try:
                was_cancelled = await cancelled_at(step, queue.get_async(kind=kind), pause, again)
                taken = 0 if was_cancelled else 1
            except tl.UnsupportedType:
                was_cancelled, taken = False, 0
            assert drain(queue) == [item.tobytes() for item in items[taken:]]
            if not was_cancelled:
                return step

    for pause, again in itertools.product(PAUSES, (False, True)):
        assert run(main(pause, again)) == (1 if kind is tl.Tensor else 3)


def test_gets_that_are_cancelled_as_they_wait_take_no_later_item(run, store):
    queue = store.queue("q")

    async def main():
        calls = [cancelled_at(0, queue.get_async(), 0.001) for _ in range(10)]
        assert all(await asyncio.gather(*calls))
        await queue.put_async([1])

    run(main())
    assert queue.get(timeout=0).tolist() == [1]


@SIZES
def test_a_cancelled_put_happens_once_or_not_at_all_and_leaks_nothing(run, store, size):
    queue, item, outcomes = store.queue("q", maxsize=2), pattern(size), set()

    async def main(pause, again):
        for step in itertools.count():
            was_cancelled = await cancelled_at(step, queue.put_async(item), pause, again)
            eventually(lambda: not store.stats().drafts)
            found = drain(queue)
            assert found == [item.tobytes()] or (was_cancelled and not found)
            if not was_cancelled:
                return step
            outcomes.add(len(found))

    descriptors = len(os.listdir("/proc/self/fd"))
    for pause, again in itertools.product(PAUSES, (False, True)):
        assert run(main(pause, again)) == (1 if size < KIB else 3)
    assert outcomes and len(os.listdir("/proc/self/fd")) <= descriptors + 1  # one is idle
    for _ in range(2):  # so no place is still reserved
        queue.put(item, timeout=5)
    queue.delete()
    gc.collect()  # the tracebacks of earlier tests hold items
    eventually(lambda: (stats := store.stats()).used == stats.pooled)


@SIZES
def test_a_put_that_is_cancelled_as_it_waits_does_not_land_later(run, store, size):
    queue = store.queue("q", maxsize=1)
    queue.put(pattern(8))
    assert run(cancelled_at(0, queue.put_async(pattern(size)), 0.01))
    store.stats()  # by its reply, the service has seen the hang-up
    assert drain(queue) == [pattern(8).tobytes()]
    with pytest.raises(tl.QueueEmpty):
        queue.get(timeout=0.02)


def test_the_loop_runs_during_a_copy_and_cancelling_waits_for_its_end(run, store, monkeypatch):
    began, may_go_on, ended, fill = threading.Event(), threading.Event(), [], put.fill

    def slow_fill(*arguments):
        began.set()
        assert may_go_on.wait(30)
        ended.append(fill(*arguments))  # it fails if its descriptor has been closed

    async def main():
        task = asyncio.create_task(store.queue("q").put_async(pattern(256 * KIB)))
        assert await asyncio.to_thread(began.wait, 30)
        for _ in range(3):
            task.cancel()
            await asyncio.sleep(0.001)
        may_go_on.set()
        await asyncio.wait([task])
        return task.cancelled()

    monkeypatch.setattr(put, "fill", slow_fill)
    assert run(main()) and ended and not store.queue("q").qsize()


def test_the_loop_runs_while_the_service_is_stopped(run, store, service):
    queue = store.queue("q")

    async def main():
        service.process.send_signal(signal.SIGSTOP)
        try:
            calls = asyncio.gather(queue.get_async(), queue.put_async([1]))
            await asyncio.sleep(0.02)
        finally:
            service.process.send_signal(signal.SIGCONT)
        return (await calls)[0].tolist()

    assert run(main()) == [1]


@pytest.mark.parametrize("lost", [protocol.Put, protocol.Create, protocol.Seal, protocol.Take])
def test_a_call_whose_reply_is_lost_takes_effect_once(run, store, monkeypatch, lost):
    queue, receive, losses = store.queue("q"), Connection.receive, [Lost]
    items = [pattern(16 if lost is protocol.Put else 256 * KIB, seed) for seed in range(2)]

    def lose_one(connection):
        reply = receive(connection)
        if connection._sent is lost and losses:
            raise losses.pop()
        return reply

    async def main():
        for item in items:
            await queue.put_async(item)
        return [(await queue.get_async(timeout=0)).numpy().tobytes() for _ in items]

    monkeypatch.setattr(Connection, "receive", lose_one)
    assert run(main()) == [item.tobytes() for item in items]
    assert not losses and not queue.qsize()


def test_waiting_calls_outlast_a_restart(run, store, service):
    empty, full = store.queue("empty"), store.queue("q", maxsize=1)
    full.put([1])

    async def main():
        calls = asyncio.gather(empty.get_async(), full.put_async([2]))
        doomed = asyncio.create_task(empty.get_async())
        await asyncio.sleep(0.01)
        service.kill()
        await asyncio.sleep(0.01)
        doomed.cancel()
        await asyncio.wait([doomed])
        await asyncio.to_thread(service.start)
        await empty.put_async([3])
        return [await full.get_async(), await full.get_async(), (await calls)[0]]

    assert [item.tolist() for item in run(main())] == [[1], [2], [3]]
    assert (empty.qsize(), full.qsize()) == (0, 0)

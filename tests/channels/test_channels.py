"""Channels, used as the manual says, within one process."""

import asyncio
import os
import pickle
import select
import signal
import threading
import time

import ml_dtypes
import numpy as np
import pytest
import uvloop
from support import KIB, MIB, comparable, eventually, is_in_store, pattern

import tensorlib as tl

SMALL, LARGE = pattern(4 * KIB), pattern(300 * KIB)
both_sizes = pytest.mark.parametrize("value", [SMALL, LARGE], ids=["small", "large"])
both_loops = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


@pytest.fixture
def channel(store):
    channel = store.channel("a/b", depth=4)
    yield channel
    channel.delete()


def numbers(subscription):
    found = []
    with pytest.raises(tl.QueueEmpty):
        while True:
            found.append(subscription.receive(0).item())
    return found


VALUES = [
    3.5,
    np.zeros((0, 3)),
    np.arange(12).reshape(3, 4)[::-1, ::2],
    np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    np.arange(5, dtype=">i4"),
    np.ones(3, ml_dtypes.bfloat16),
    np.array(["a", "bc"]),
    pattern(16 * KIB),
    pattern(17 * KIB),
    np.asfortranarray(pattern(9 * MIB).reshape(3, -1)),
    [pattern(MIB, 1), pattern(MIB, 2)],
    {"x": SMALL, "in": {"y": [LARGE, 2**70, None]}, "label": "cat"},
    {"long": ["text" * 10] * 900},
    {"paths": tl.column(["a", None]), "object": tl.pickled({1, 2})},
    ["some", "text"],
    tl.pickled({"mean": LARGE}),
]


def test_whatever_put_takes_arrives_as_get_gives_it(store, channel):
    subscriptions = channel.subscribe(), channel.subscribe(lossy=True), channel.subscribe("n")
    for value in VALUES:
        expected = store.share(value)
        for metadata in (None, None, {"k": [1]}, {"k": "x" * 20_000}):
            channel.send(value, metadata)
            for found in (each.receive(0) for each in subscriptions):
                for each in (found, pickle.loads(pickle.dumps(found))):
                    assert type(each) is type(expected) and each.metadata == (metadata or {})
                    assert comparable(each) == comparable(expected)
                assert getattr(found, "layout", 0) == getattr(expected, "layout", 0)


@both_sizes
def test_a_message_is_read_only_has_no_handle_and_outlives_its_slot(store, channel, value):
    subscription, other = channel.subscribe(), channel.subscribe()
    channel.send({"x": value})
    first, second = subscription.receive(0)["x"], other.receive(0)["x"]
    other.close()
    assert is_in_store(first.numpy().ctypes.data, store) == (value is LARGE)
    assert (first.writable, first.name, first.version) == (False, None, None)
    with pytest.raises(tl.InvalidInput, match="no handle"):
        first.handle  # noqa: B018
    np.ctypeslib.as_array(np.ctypeslib.ctypes.cast(second.numpy().ctypes.data, BYTES), (9,))[:] = 0
    for _ in range(20):
        channel.send({"x": value[::-1]})
        assert np.array_equal(subscription.receive(0)["x"], value[::-1])
    channel.delete()
    assert np.array_equal(first, value) and not second[:9].numpy().any()
    assert pickle.loads(pickle.dumps(first[5:7])).tolist() == value[5:7].tolist()


BYTES = np.ctypeslib.ctypes.POINTER(np.ctypeslib.ctypes.c_uint8)


def test_a_full_channel_names_who_is_behind(channel):
    channel.send(-1, timeout=0)  # dropped, as nobody subscribes
    subscription = channel.subscribe()
    for i in range(4):
        channel.send(i)
    with pytest.raises(tl.QueueFull, match=r"subscriber in process \d+ is 4 messages behind"):
        channel.send(4, timeout=0.01)
    assert numbers(subscription) == [0, 1, 2, 3]
    channel.subscribe("idle").close()
    for _ in range(4):
        channel.send(LARGE)
        subscription.receive(0)
    for send in (channel.send, lambda _, timeout: channel.loan(1, "u1", timeout=timeout)):
        with pytest.raises(tl.QueueFull, match="subscription 'idle'"):
            send(LARGE, timeout=0)
    channel.unsubscribe("idle")
    del subscription
    for i in range(9):
        channel.send(i, timeout=0)


def test_a_lossy_subscriber_counts_what_it_misses(channel):
    subscription = channel.subscribe(lossy=True)
    for i in range(10):
        channel.send(i, timeout=0)
    assert (subscription.receive().item(), subscription.missed) == (6, 6)
    assert (subscription.receive(newest=True).item(), subscription.missed) == (9, 8)
    with pytest.raises(tl.InvalidInput, match="lossy=True"):
        channel.subscribe().receive(newest=True)


def test_workers_share_a_subscription_that_outlives_them(channel):
    channel.subscribe("w").close()
    for i in range(4):
        channel.send(i)
    first = channel.subscribe("w")
    second = pickle.loads(pickle.dumps(first))
    assert [each.receive(0).item() for each in (first, second, second, first)] == [0, 1, 2, 3]
    channel.unsubscribe("w")
    with pytest.raises(tl.NotFound, match="unsubscribe"):
        first.receive(0)
    with pytest.raises(tl.UnsupportedType, match="pickle the channel"):
        pickle.dumps(channel.subscribe())


@both_sizes
def test_a_failed_claim_goes_out_again_and_is_then_dropped(channel, value):
    first, second = channel.subscribe("w", max_attempts=2), channel.subscribe("w")
    channel.send(value)
    with pytest.raises(ZeroDivisionError), first.claim(0):
        for _ in range(12):  # the claim does not keep its slot
            channel.send(value[::-1], timeout=0)
            assert np.array_equal(second.receive(0), value[::-1])
        1 / 0  # noqa: B018
    with pytest.raises(ZeroDivisionError), second.claim(0) as again:
        1 / 0  # noqa: B018
    assert np.array_equal(again, value)
    assert (numbers(first), first.dropped, second.dropped) == ([], 1, 1)


def test_batches(channel):
    subscription, worker = channel.subscribe(), channel.subscribe("w")
    for i in range(3):
        channel.send(i)
    assert [[m.item() for m in subscription.receive_many(2)] for _ in range(2)] == [[0, 1], [2]]
    with pytest.raises(KeyError), worker.claim_many(9, wait=0.01) as batch:
        raise KeyError
    assert [m.item() for m in batch] == [0, 1, 2]
    channel.send(3)
    for i in range(4):  # those that failed come alone
        with worker.claim_many(9) as batch:
            assert [m.item() for m in batch] == [i]
    channel.unsubscribe("w")
    sender = threading.Thread(target=lambda: [channel.send(i) for i in range(4, 20)])
    sender.start()
    assert [m.item() for m in subscription.receive_many(17, wait=60)] == [*range(3, 20)]
    sender.join()


def test_a_full_table_of_claims_makes_workers_wait(channel):
    worker, claims = channel.subscribe("w"), []
    for i in range(128):
        channel.send(i)
        claims.append(worker.claim(0))
        claims[-1].__enter__()
    channel.send(128)
    with pytest.raises(tl.QueueEmpty), worker.claim(0):
        pass
    claims[5].__exit__(None)
    with worker.claim(0) as message:
        assert message.item() == 128


def test_the_end_of_a_stream_waits_for_the_claims_of_others(store, channel):
    subscription, first, second = channel.subscribe(), *(channel.subscribe("w") for _ in "12")
    channel.send(1)
    store.channel("a/b").finish()
    with pytest.raises(tl.EndOfStream):
        channel.send(2)
    assert [m.item() for m in subscription] == [1]
    with first.claim(0):
        assert numbers(second) == []
        first.close()
    assert [m.item() for m in second] == [1]


@both_sizes
def test_a_loan_is_sent_as_it_was_filled(channel, value):
    subscription = channel.subscribe()
    with channel.loan(value.shape, "uint8") as tensor:
        kept = tensor.numpy()
        kept[:] = value
        assert kept.ctypes.data % 64 == 0
    kept[:9] = 0
    assert np.array_equal(subscription.receive(0), value) and not tensor.writable
    with pytest.raises(KeyError), channel.loan(value.shape, "uint8") as tensor:
        aborted = tensor.numpy()
        raise KeyError
    for metadata in ({"n": 1}, {"n": "x" * 20_000}) * 5:
        loan = channel.loan({"x": (value.shape, "u1"), "in": {"y": (2, "f4")}})
        loan.tensor["x"][:], loan.tensor["in"]["y"][:] = value[::-1], 1.5
        loan.send(metadata)
        loan.send()
        aborted[:] = 0
        found = subscription.receive(0)
        assert comparable(found) == comparable(
            {"x": value[::-1], "in": {"y": np.full(2, 1.5, "f4")}}
        )
        assert found.metadata == metadata
    assert np.array_equal(kept[9:], value[9:]) and numbers(subscription) == []


def test_a_loan_that_finds_no_room_stays_open(channel):
    subscription, loan = channel.subscribe(), channel.loan(MIB, "u1", timeout=0)
    for i in range(4):
        channel.send(i)
    with pytest.raises(tl.QueueFull):
        loan.send()
    loan.tensor[:] = 7
    assert numbers(subscription) == [0, 1, 2, 3]
    loan.send()
    assert (subscription.receive(0).numpy() == 7).all()


def test_a_message_of_another_kind_stays_next(channel):
    subscriptions = channel.subscribe(), channel.subscribe(lossy=True), channel.subscribe("w")
    channel.send({"x": 1})
    for subscription in subscriptions:
        with pytest.raises(tl.UnsupportedType, match="stays in the channel"):
            subscription.receive(kind=tl.Tensor)
        assert subscription.receive(0, kind=tl.Bundle)["x"] == 1
    channel.send({"x": 2})
    worker = channel.subscribe("w", max_attempts=1)
    with pytest.raises(tl.UnsupportedType, match="stays in"), worker.claim(0, kind=tl.Tensor):
        pass
    with worker.claim(0, kind=tl.Bundle) as message:
        assert message["x"] == 2


def test_every_message_starts_where_jax_and_tensorflow_can_share_it(channel):
    subscriptions, held = (channel.subscribe(), channel.subscribe("w")), []
    for size in range(1, 200, 7):
        for _ in range(4):  # as a repeated shape takes a short cut
            channel.send(pattern(size))
            held += [subscription.receive(0).numpy() for subscription in subscriptions]
    assert {array.ctypes.data % 64 for array in held} == {0}


def test_any_true_value_asks_for_the_newest(channel):
    subscription = channel.subscribe(lossy=True)
    for newest in (1, np.True_):
        for number in range(3):
            channel.send(number)
        assert subscription.receive(0, newest=newest).item() == 2
    channel.send(0)
    channel.send(1)
    assert asyncio.run(subscription.receive_async(0, newest=2)).item() == 1
    assert subscription.missed == 5


def test_an_unpickled_end_joins_without_blocking_the_event_loop(serve):
    service = serve()
    channel = service.connect().channel("joining")
    ends = channel, *(channel.subscribe(name) for name in "abc")
    sender, one, many, worker = pickle.loads(pickle.dumps(ends))

    async def claim():
        async with worker.claim() as message:
            return message

    async def main():
        calls = sender.send_async(7), one.receive_async(), many.receive_many_async(1), claim()
        os.kill(service.pid, signal.SIGSTOP)
        try:
            tasks = asyncio.gather(*calls)
            await asyncio.sleep(0.01)
            assert not tasks.done()
        finally:
            os.kill(service.pid, signal.SIGCONT)
        _, first, (second,), third = await tasks
        assert [first.item(), second.item(), third.item()] == [7, 7, 7]

    asyncio.run(main())


@both_loops
@both_sizes
def test_tasks_share_both_ends(channel, run, value):
    async def main():
        subscription, worker = channel.subscribe(), channel.subscribe("w")

        async def work():
            async with worker.claim() as message:
                return message.metadata["i"]

        async def read():
            return [message.metadata["i"] async for message in subscription]

        readers, workers = (
            asyncio.gather(read(), read()),
            asyncio.gather(*(work() for _ in IDS)),
        )
        await asyncio.gather(*(channel.send_async(value, {"i": i}) for i in IDS))
        channel.finish()
        first, second = await readers
        assert sorted(first + second) == sorted(await workers) == [*IDS]

    run(main())


IDS = range(60)


@both_loops
def test_cancelling_loses_nothing(channel, run):
    async def cancelled(call, then=lambda: None):
        task = asyncio.ensure_future(call)
        await asyncio.sleep(0)  # in which it runs until it waits
        then()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    async def main():
        subscription, worker = channel.subscribe(), channel.subscribe("w", max_attempts=1)
        await cancelled(subscription.receive_async(), lambda: channel.send(0))
        await cancelled(subscription.receive_many_async(9, wait=60))
        await cancelled(worker.claim_many(9, wait=60).__aenter__())
        for i in range(1, 4):
            channel.send(i)
        assert numbers(worker) == [0, 1, 2, 3]
        channel.send(4)
        await cancelled(channel.send_async(5))
        assert numbers(subscription) == [0, 1, 2, 3, 4]

    run(main())


def test_a_ring_wakes_a_sleeper_with_no_help_from_its_timer(channel, monkeypatch):
    monkeypatch.setattr("tensorlib._client.channels.member.PAUSE", 3600)
    subscription, worker = channel.subscribe(), channel.subscribe("w")
    found = [[], []]

    def read(source, into):
        for message in source:
            into.append(message.item())
            time.sleep(0.001 * (len(into) % 7 == 0))

    threads = [
        threading.Thread(target=read, args=a, daemon=True)
        for a in zip((subscription, worker), found, strict=True)
    ]
    for thread in threads:
        thread.start()
    for i in range(500):
        channel.send(i)
        time.sleep(0.002 * (i % 50 == 0))
    channel.finish()
    for thread in threads:
        thread.join(60)
    assert found == [[*range(500)]] * 2


def test_fileno_is_readable_while_a_message_waits(channel, monkeypatch):
    monkeypatch.setattr("tensorlib._client.channels.member.PAUSE", 0)  # which stops its timer
    for name in (None, "w"):
        subscription = channel.subscribe(name)
        readable = lambda: bool(select.select([subscription], [], [], 0)[0])  # noqa: B023, E731
        assert readable() and numbers(subscription) == [] and not readable()
        channel.send(1)
        channel.send(2)
        for i in (1, 2):
            assert readable() and subscription.receive(0).item() == i
        assert numbers(subscription) == [] and not readable()
        subscription.close()


def test_closing_and_deleting_end_a_wait(channel):
    for end, error in (
        (tl.Subscription.close, tl.InvalidInput),
        (lambda _: channel.delete(), tl.NotFound),
    ):
        subscription = channel.subscribe()
        timer = threading.Timer(0.02, end, [subscription])
        timer.start()
        with pytest.raises(error, match=r"closed|deleted"):
            subscription.receive(60)
        timer.join()
    with pytest.raises(tl.NotFound, match="deleted"):
        channel.send(1)


def test_waiting_for_subscribers(channel):
    kept = [channel.subscribe(), channel.subscribe("w")]
    channel.subscribe().close()
    with pytest.raises(tl.Busy, match="2 of 3"):
        channel.wait_for_subscribers(3, timeout=0.01)
    timer = threading.Timer(0.02, lambda: kept.append(channel.subscribe(lossy=True)))
    timer.start()
    channel.wait_for_subscribers(3, timeout=60)
    timer.join()


def test_bad_arguments_and_limits(store, channel):
    assert (store.channel("a/b").depth, repr(channel)) == (4, "Channel('a/b', depth=4)")
    for call, message in [
        (lambda: store.channel("a/b", 5), "has depth 4, not 5"),
        (lambda: store.channel("c", 0), "from 1 up"),
        (lambda: store.channel("c", 1025), "at most 1024"),
        (lambda: store.channel("../c"), "'..' part"),
        (lambda: channel.subscribe("w", lossy=True), "cannot be lossy"),
        (lambda: channel.subscribe(max_attempts=2), "give the subscription a name"),
        (lambda: channel.subscribe().claim(), "only a named"),
        (lambda: channel.subscribe("w").claim_many(129), "at most 128"),
        (lambda: channel.subscribe().receive(-1), "a timeout is"),
        (lambda: channel.loan(3), "a shape and a dtype"),
        (lambda: channel.loan({"x": 3}), "must be a pair"),
        (lambda: [channel.subscribe(f"w{i}") for i in range(32)], "32 named"),
        (lambda: [channel.subscribe() for _ in range(256)], "has 256"),
    ]:
        with pytest.raises(tl.InvalidInput, match=message):
            call()
    for _ in range(300):  # the entries of those that have ended are used again
        channel.subscribe()


def test_held_messages_count_and_all_memory_comes_back(serve):
    service = serve("--capacity", "8MiB")
    store, value = service.connect(), pattern(MIB - 64)
    channel = store.channel("c", depth=16)
    subscription, held = channel.subscribe(), []
    with pytest.raises(tl.StoreFull, match="channels take"):
        while True:
            channel.send(value)
            held.append(subscription.receive(0))
    assert len(held) == 7 and store.stats().channels == store.stats().used > 7 * MIB
    del held[1:]
    store.put("a", pattern(4 * MIB))  # spare files give way
    subscription.close()
    lossy = channel.subscribe(lossy=True)
    for i in range(9):  # and so do messages that only a lossy subscriber wants
        channel.send(value, {"i": i}, timeout=0)
    assert [m.metadata["i"] for m in lossy.receive_many(9)] == [7, 8]
    store.delete("a")
    service.restart()
    eventually(lambda: store.stats().channels == service.channel_bytes() > 3 * MIB)
    channel.delete()
    lossy.close()
    eventually(lambda: store.stats().channels == MIB)
    assert np.array_equal(held.pop(), value)
    eventually(lambda: not store.stats().channels and not service.channel_files())

"""C members of a channel, beside Python ones and under the sanitizers."""

import random
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from support import eventually, pattern
from support.c import LOSSLESS, LOSSY, NEWEST, C

import tensorlib as tl

SIZES = pytest.mark.parametrize("array", [pattern(100), pattern(50_000)], ids=["small", "large"])


@pytest.fixture
def channel(store):
    yield (channel := store.channel("c", depth=2))
    channel.delete()


@pytest.fixture
def ends(c, channel):
    yield (ends := c.channel_open("c", 0))
    c.channel_close(ends)


def test_a_full_channel_names_who_is_behind_and_loses_nothing(c, ends, channel):
    with pytest.raises(tl.Busy, match="0 of 1"):
        c.wait_for_subscribers(ends, 1, 0.01)
    with pytest.raises(tl.InvalidInput, match="depth"):
        c.channel_open("c", 3)
    workers, array = channel.subscribe("workers"), pattern(50_000)
    loan = c.loan(ends, array)
    c.send(ends, np.array(0)), c.send(ends, np.array(1))
    for call in (c.send, c.loan):
        with pytest.raises(tl.QueueFull, match="'workers' is behind"):
            call(ends, array, timeout=0.01)
    with pytest.raises(tl.QueueFull):
        c.send_loan(ends, loan, None, 0)
    c.fill(loan, array)
    c.begin("send_loan", ends, loan, None, 30)
    assert [workers.receive(30).tolist() for _ in range(3)] == [0, 1, array.tolist()]
    c.end()
    with pytest.raises(tl.InvalidInput, match="once"):
        c.send_loan(ends, loan, None, 0)
    c.release(loan), c.finish(ends)
    assert not list(workers)
    with pytest.raises(tl.EndOfStream):
        c.send(ends, array)


@SIZES
def test_neither_a_held_message_nor_a_kept_loan_shows_a_later_one(c, ends, channel, array):
    in_c, in_python = c.subscribe(ends, LOSSLESS), channel.subscribe()
    c.fill(loan := c.loan(ends, array), array)
    c.send_loan(ends, loan, None, 0)
    c.fill(stray := c.slice(loan, ":1"), np.zeros(1, "u1")), c.release(stray)
    held = c.receive(in_c, 0)
    assert np.array_equal(in_python.receive(0), array)
    for number in range(12):
        (c.send, lambda _, value: channel.send(value))[number % 2](ends, array * 0 + number)
        assert (c.take(c.receive(in_c, 0)).value == number).all()
        assert (in_python.receive(0).numpy() == number).all()
    assert np.array_equal(c.take(loan).value[1:], array[1:])
    c.subscription_close(in_c)
    assert np.array_equal(c.take(held).value, array)


def test_a_stream_of_loans_goes_through_one_file(c, ends, channel, store):
    with channel.subscribe() as frames:
        for number in range(10):
            loan = c.loan(ends, pattern(50_000))
            c.fill(loan, pattern(50_000, number)), c.send_loan(ends, loan, None, 0), c.release(loan)
            assert np.array_equal(frames.receive(0), pattern(50_000, number))
    assert len([*Path(store.path, "channels").glob(f"{channel._id}.message.*")]) == 1


@SIZES
def test_lossy_subscribers_count_what_they_lose(c, ends, channel, array, store):
    def shown():
        return [(each.lag, each.missed) for each in store.channels(channel.name)[0].subscriptions]

    lossy, newest = c.subscribe(ends, LOSSY), c.subscribe(ends, NEWEST)
    for number in range(5):
        channel.send(array * 0 + number, timeout=0)
    channel.finish()
    assert shown() == [(2, 3), (2, 3)]
    for subscription, numbers in ((lossy, [3, 4]), (newest, [4])):
        assert [c.take(c.receive(subscription, 0)).value[-1] for _ in numbers] == numbers
        assert c.missed(subscription) == 5 - len(numbers)
        assert (0, 5 - len(numbers)) in shown()
        with pytest.raises(tl.EndOfStream):
            c.receive(subscription, 0)
        c.subscription_close(subscription)


def test_what_c_cannot_read_is_skipped_and_a_deleted_channel_says_so(c, ends, channel, store):
    subscription = c.subscribe(ends, LOSSLESS)
    with pytest.raises(tl.QueueEmpty):
        c.receive(subscription, 0.01)
    channel.send(tl.pickled(1)), channel.send({"n": 7})
    with pytest.raises(tl.UnsupportedType, match="skipped: the value is a pickled object"):
        c.receive(subscription, 0)
    assert c.take(c.receive(subscription, 0)).value == {"n": 7}
    c.begin("receive", subscription, 30)
    channel.delete()
    with pytest.raises(tl.NotFound, match="deleted"):
        c.end()
    c.subscription_close(subscription)


@SIZES
def test_claims_pass_between_the_languages_until_their_attempts_are_used(c, ends, channel, array):
    in_c, in_python = c.subscribe_named(ends, "w", 3), channel.subscribe("w")
    channel.send(array)
    c.release(c.claim(in_c, 0))
    for number in range(4):  # none of which may take its slot or its file
        channel.send(array * 0 + number)
        assert in_python.receive(0)[0].item() == number
    c.settle(in_c, False)
    with pytest.raises(KeyError), in_python.claim(0) as message:
        raise KeyError(np.testing.assert_array_equal(message, array))
    assert np.array_equal(c.take(c.claim(in_c, 0)).value, array)
    c.subscription_close(in_c)
    in_c = c.subscribe_named(ends, "w", 0)
    with pytest.raises(tl.QueueEmpty):
        c.claim(in_c, 0)
    assert c.missed(in_c) == 1
    channel.unsubscribe("w")
    with pytest.raises(tl.NotFound, match="removed"):
        c.claim(in_c, 0)
    c.subscription_close(in_c)


def test_a_child_has_no_part_in_its_parents_ends(c, ends, channel):
    array, in_python = pattern(50_000), channel.subscribe()
    in_c = c.subscribe(ends, LOSSLESS)
    c.send(ends, array), c.release(c.receive(in_c, 0)), in_python.receive(0)
    loan = c.loan(ends, array)
    c.fork()
    for words in (("receive", in_c, 0), ("send_loan", ends, loan, None, 0), ("finish", ends)):
        with pytest.raises(tl.InvalidInput, match="forked"):
            c.call(*words)
    c.release(loan), c.subscription_close(in_c), c.channel_close(ends)
    assert c.exit() == 0
    c.fill(loan, array), c.send_loan(ends, loan, None, 0), c.fill(loan, array * 0), c.release(loan)
    assert np.array_equal(in_python.receive(0), array)
    assert np.array_equal(c.take(c.receive(in_c, 0)).value, array)
    c.subscription_close(in_c)


def test_a_child_that_was_forked_during_a_loan_cannot_change_its_message(c, ends, channel):
    with channel.subscribe() as frames:
        c.fill(loan := c.loan(ends, array := pattern(50_000)), array)
        child = c.fork_scribbler(loan)
        try:
            c.send_loan(ends, loan, None, 0), c.release(loan)
        finally:
            c.resume(child)
        assert np.array_equal(frames.receive(0), array)


def number_of(message):
    """Of one from the driver's send_numbers."""
    data = message.numpy()
    assert (data == data[0]).all() and len(data) == (5000 if data[0] % 2 else 100)
    return int(data[0])


def test_senders_that_are_killed_leave_whole_messages_in_order(driver, store, channel):
    rng, subscription, expected = random.Random(0), channel.subscribe(), {}

    def start(stack):
        sender = stack.enter_context(C(driver, store.path))
        first = (len(expected) + 1) * 10**6
        expected[first // 10**6] = first
        sender.begin("send_numbers", sender.channel_open("c", 0), first, first + 10**6)
        stack.callback(sender.kill)
        return sender

    with ExitStack() as stack:
        senders = [start(stack) for _ in range(2)]
        for _ in range(30):
            while expected[len(expected)] % 10**6 < rng.randint(1, 60):  # the newest gets its turn
                number = number_of(subscription.receive(30))
                assert number == expected[number // 10**6]
                expected[number // 10**6] += 1
            senders.pop(0).kill()
            senders.append(start(stack))


def test_subscribers_that_are_killed_hold_nobody_back_and_lose_no_claim(
    driver, store, channel, tmp_path
):
    rng, log, sent = random.Random(0), tmp_path / "log", 0
    channel.subscribe("w", max_attempts=1000).close()

    def start(stack, kind, path):
        reader = stack.enter_context(C(driver, store.path))
        ends = reader.channel_open("c", 0)
        is_worker = kind is None
        own = reader.subscribe_named(ends, "w", 0) if is_worker else reader.subscribe(ends, kind)
        reader.begin("take_numbers", own, is_worker, path)
        stack.callback(reader.kill)
        return reader

    with ExitStack() as stack:
        survivor = start(stack, None, log)
        for _ in range(12):
            others = [start(stack, kind, tmp_path / "other") for kind in (LOSSLESS, LOSSY)]
            doomed = [start(stack, None, log), *others]
            while doomed:
                for _ in range(rng.randint(1, 20)):
                    channel.send(np.full(rng.choice([100, 5000]), sent), timeout=30)
                    sent += 1
                assert doomed[0].process.poll() is None, doomed[0].errors
                doomed.pop(0).kill()
        channel.finish()
        survivor.end()
    assert set(np.fromfile(log, "i8")) == set(range(sent))


def test_the_claim_of_a_killed_worker_goes_out_again(driver, store, channel):
    with C(driver, store.path) as c, channel.subscribe("w") as workers:
        own = c.subscribe_named(c.channel_open("c", 0), "w", 0)
        channel.send(pattern(50_000))
        c.claim(own, 0)
        with pytest.raises(tl.QueueEmpty):
            workers.receive(0)
        c.kill()
        assert np.array_equal(workers.receive(30), pattern(50_000))


def test_a_channel_flows_through_a_kill_and_a_restart_of_the_service(driver, serve):
    service = serve()
    channel = service.connect(timeout=60).channel("c", depth=2)
    with C(driver, service.path) as c, channel.subscribe() as in_python:
        ends = c.channel_open("c", 0)
        in_c = c.subscribe(ends, LOSSLESS)
        for number in range(24):
            if step := {8: service.kill, 16: service.start}.get(number):
                step()
            c.send_numbers(ends, number, number + 1)
            assert number_of(in_python.receive(0)) == c.take(c.receive(in_c, 0)).value[0] == number
        c.send(ends, pattern(500_000))  # for which it needs a new file
        assert np.array_equal(c.take(c.receive(in_c, 0)).value, pattern(500_000))
        c.subscription_close(in_c), c.channel_close(ends)
    channel.delete()
    eventually(lambda: not service.channel_files())
    assert "Traceback" not in service.log

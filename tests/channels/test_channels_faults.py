"""Channels beside stops, kills, forks and interruptions, each of which comes at a chosen step."""

import gc
import itertools
import mmap
import os
import pickle
import random
import signal
import socket
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import pytest
from soak_channels import REFUSALS, SIZES, WITHOUT, Books, Checker, lend
from support import MIB, comparable, eventually, pattern, run_python

import tensorlib as tl
from tensorlib._client.channels import member, messages, receivers
from tensorlib._core import control, limits, protocol, ring
from tensorlib._core.manifest import Entry, Manifest
from tensorlib._core.native import native

CODE = str(Path(member.__file__).parent)
SMALL, LARGE = SIZES[1:2], SIZES[2:3]
CLEAN = [0, 0, 0, 0]
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")


@pytest.fixture
def channel(store):
    channel = store.channel("faults", depth=2)
    yield channel
    channel.delete()


@pytest.fixture
def books():
    return Books(1 << 20)


@contextmanager
def at_step(step, action, signals=False):
    """Act before the Nth line of the channels' code, or at the Nth point where a signal is handled.

    It gives a list, which is empty afterwards if there were fewer steps.
    """
    steps, acted = itertools.count(1), []
    events, install = (
        (("call", "c_return"), sys.setprofile) if signals else (("line",), sys.settrace)
    )

    def hook(frame, event, _):
        if acted or not frame.f_code.co_filename.startswith(CODE):
            return None
        if event in events and frame.f_code.co_name != "__del__" and next(steps) == step:
            acted.append(step)
            action()
        return hook

    install(hook)
    try:
        yield acted
    finally:
        install(None)


def drain(subscription, checker):
    with suppress(tl.QueueEmpty):
        while True:
            checker.see(subscription.receive(0))


class Scene:
    """A channel with a subscriber and a worker, whose every message is checked."""

    def __init__(self, channel, books):
        self.channel, self.books = channel, books
        workers = channel.subscribe("w", max_attempts=1000)
        self.readers = [(channel.subscribe(), Checker(books, "lossless"))]
        self.readers.append((workers, Checker(books, "worker")))

    def send(self, sizes=LARGE, channel=None):
        self.books.send(0, partial((channel or self.channel).send, timeout=0), sizes)

    def drain(self):
        for reader in self.readers:
            drain(*reader)

    def flow(self, channel=None):
        """More than a ring's worth gets through, and nothing that was sent before is missing."""
        for _ in range(3):
            self.drain()
            self.send(channel=channel)
        self.drain()
        self.readers[1][1].close_books()
        assert self.books.faults == CLEAN


def claim_one(subscription, checker):
    with subscription.claim_many(2, timeout=0) as batch:
        for message in batch:
            checker.see(message)


def action_of(name, channel, books):
    """A call with ends of its own. One that receives takes a message that was sent after this."""
    if name == "claim":
        return partial(claim_one, channel.subscribe("w"), Checker(books, "worker"))
    how = partial(lend, channel) if name == "loan" else channel.send
    return partial(books.send, 1, how, SMALL if name == "send" else LARGE)


@pytest.mark.parametrize("name", ["send", "loan", "claim"])
def test_stopped_and_killed_at_every_line(name, store, channel, books, monkeypatch):
    scene = Scene(channel, books)
    stop = lambda: os.kill(os.getpid(), signal.SIGSTOP)  # noqa: E731
    for step in itertools.count(1):
        if not (pid := os.fork()):
            try:
                channel.wait_for_subscribers(0)  # which joins, as a sender
                action = action_of(name, channel, books)
                scene.send()
                with at_step(step, stop):
                    action()
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitpid(pid, os.WUNTRACED)[1]
        if not os.WIFSTOPPED(status):
            break
        try:
            for call in (scene.drain, scene.send):  # each returns, though it may be refused
                with suppress(*REFUSALS), monkeypatch.context() as patch:
                    patch.setattr(member, "_LOCK_SECONDS", 0)
                    call()
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        store.stats()  # by now the service has closed its copy of the child's bell
        scene.flow()
    assert status == 0 and step > (4 if native else 20)
    print(f"{name}: {step - 1} kills")


@pytest.mark.parametrize("name", ["send", "send large", "claim"])
def test_an_interruption_at_any_point_wedges_and_loses_nothing(name, store, channel, books):
    def interrupt():
        raise KeyboardInterrupt

    scene = Scene(channel, books)
    own = store.channel(channel.name)
    action = action_of(name, own, books)
    scene.send(channel=own)
    for step in itertools.count(1):
        scene.drain()
        scene.send()
        with suppress(KeyboardInterrupt), at_step(step, interrupt, signals=True) as acted:
            action()
        scene.flow()
        scene.send(channel=own)
        if not acted:
            break
    assert step > (2 if native else 8)


def test_real_interruptions_leave_no_lock_taken(store, channel):
    """They come where a profiler sees nothing too, as at the start of a `with` in Python 3.14."""
    code = """
        import contextlib, signal
        channel = tl.connect(sys.argv[1]).channel("faults")
        ends = channel.subscribe("w"), channel.subscribe(lossy=True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for turn in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + turn * 2e-7)
                for _ in range(5):
                    with contextlib.suppress(tl.QueueFull):
                        channel.send(np.ones(1), {} if turn % 2 else None, timeout=0)
                    for end in ends:
                        with contextlib.suppress(tl.QueueEmpty):
                            end.receive(0)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
            members = channel._sender, *(end._receiver for end in ends)
            assert not any(each.mutex.locked() or any(each._locks) for each in members)
    """
    run_python(code, store.path)


def test_a_killed_subscriber_holds_senders_back_no_longer(channel):
    with child(lambda: os.kill(os.getpid(), signal.SIGKILL), channel.subscribe, signal.SIGKILL):
        channel.send(1)
        channel.send(2)
        with pytest.raises(tl.QueueFull):
            channel.send(3, timeout=0)
    channel.send(3, timeout=60)


def test_a_signal_handler_may_close_a_subscription_that_it_interrupts(channel, monkeypatch):
    monkeypatch.setattr(member, "_LOCK_SECONDS", 0)
    for name, step in itertools.product((None, "w"), range(1, 40, 3)):
        subscription = channel.subscribe(name)
        channel.send(7, timeout=0)
        with suppress(tl.InvalidInput), at_step(step, subscription.close, signals=True):
            assert subscription.receive(0).item() == 7
        subscription.close()
        channel.unsubscribe("w")


def hold_a_message(channel, books):
    subscription, checker = channel.subscribe(), Checker(books, "lossless")
    books.send(0, channel.send, LARGE)
    checker.see(subscription.receive(0))
    books.send(0, channel.send, LARGE)
    checker.look_again()


def overtake_at_every_line(channel, books):
    subscription, checker = channel.subscribe(lossy=True), Checker(books, "lossy")

    def overtake(sizes):
        for _ in range(channel.depth + 1):
            books.send(0, channel.send, sizes)

    for sizes in (SMALL, LARGE):
        for step in itertools.count(1):
            books.send(0, channel.send, sizes)
            with at_step(step, partial(overtake, sizes)) as acted:
                checker.see(subscription.receive(0))
            drain(subscription, checker)
            if not acted or any(books.faults):
                break


def send_twice_at_every_line(channel, books):
    subscription, checker = channel.subscribe(), Checker(books, "lossless")
    other = pickle.loads(pickle.dumps(channel))

    def send_too():
        with suppress(tl.Busy):
            books.send(1, partial(other.send, timeout=0), SMALL)

    for step in itertools.count(1):
        with at_step(step, send_too) as acted:
            books.send(0, channel.send, SMALL)
        drain(subscription, checker)
        send_too()  # which shows a gap, if its last message was lost
        drain(subscription, checker)
        if not acted or any(books.faults):
            break


def write_to_a_sent_loan(channel, books):
    subscription, checker = channel.subscribe(), Checker(books, "lossless")
    books.send(0, partial(lend, channel), LARGE)
    checker.see(subscription.receive(0))


@pytest.mark.parametrize(
    ("protection", "script"),
    [
        ("file-lock", hold_a_message),
        ("second-look", overtake_at_every_line),
        ("senders-lock", send_twice_at_every_line),
        ("remap", write_to_a_sent_loan),
    ],
)
def test_the_checks_of_the_soak_fail_without(protection, script, channel, books, monkeypatch):
    monkeypatch.setattr(member, "_LOCK_SECONDS", 0)
    script(channel, books)
    assert books.faults == CLEAN and books.counts.any()
    if native and protection != "remap":
        pytest.skip("C has its own, which tests/native takes out")
    monkeypatch.setattr(*WITHOUT[protection])
    script(channel, books)
    assert books.faults != CLEAN


@contextmanager
def child(then, first=int, ends_with=0):
    """A forked child, which does something before the block, and something after it."""
    (wait, go), (ready, began) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        try:
            _kept = first()
            os.write(began, b"1")
            os.read(wait, 1)
            then()
            os._exit(0)
        finally:
            os._exit(1)
    try:
        os.read(ready, 1)
        yield
    finally:
        os.write(go, b"1")
        status = os.waitpid(pid, 0)[1]
        for fd in (wait, go, ready, began):
            os.close(fd)
    assert status == ends_with


def test_a_child_keeps_its_messages_and_has_no_part_in_its_parents_loans_or_claims(channel):
    value, alone, workers = pattern(MIB), channel.subscribe(), channel.subscribe("w")
    channel.send(value)
    claim, loan = workers.claim(0), channel.loan(MIB, "u1")
    held, array = [alone.receive(0), claim.__enter__()], loan.tensor.numpy()

    def in_the_child():
        assert all(np.array_equal(each, value) for each in held)
        array[:] = 0
        claim.__exit__(KeyError)
        for call in (alone.receive, loan.send):
            with pytest.raises(tl.InvalidInput, match="process"):
                call()
        assert workers.receive(0).item() == 1
        channel.send(2)

    with child(in_the_child):
        held.clear()
        claim.__exit__(None)
        array[:] = value[::-1]
        loan.send()
        sent = workers.receive(0)
        del alone._receiver  # as if killed: the child must not keep it alive
        for _ in range(5):
            channel.send(value[::-1], timeout=0)
            workers.receive(0)
        channel.send(1)
    assert np.array_equal(sent, value[::-1]) and workers.receive(0).item() == 2
    with pytest.raises(tl.QueueEmpty):
        workers.receive(0)


def test_threads_share_both_ends(channel, books):
    def send(sender):
        for _ in range(150):
            books.send(sender, partial(lend, channel, timeout=60) if sender else channel.send)

    def read(subscription):
        checker, firsts = Checker(books, "worker"), []
        for message in subscription:
            checker.see(message)
            firsts.append(message[0].item())
        return firsts

    with ThreadPoolExecutor(6) as threads:
        ends = channel.subscribe(), channel.subscribe("w")
        readers = [[threads.submit(read, end) for _ in range(2)] for end in ends]
        try:
            list(threads.map(send, (0, 1)))
        finally:
            channel.finish()
    for one, other in readers:
        assert len(one.result() + other.result()) == len({*one.result(), *other.result()}) == 300
    assert books.faults == CLEAN


def test_a_dict_that_changes_during_a_send_arrives_as_it_was_at_some_time(channel):
    subscription = channel.subscribe()
    before, after = {"array": pattern(3), "n": 0, "m": 0}, {"array": pattern(3), "m": 0}
    for step in itertools.count(1):
        value = before.copy()
        with at_step(step, partial(value.pop, "n")) as acted:
            encoded = messages.encode(value, None)
        assert channel._sender.commit(0, *encoded)
        assert comparable(subscription.receive(0).numpy()) in map(comparable, (before, after))
        if not acted:
            break
    assert step > 20


def test_no_thread_forks_while_a_members_descriptors_arrive(channel, monkeypatch):
    real, could_fork = socket.socket.recvmsg_into, []

    def try_the_lock():
        could_fork.append(control.fork_lock.acquire(False) and not control.fork_lock.release())

    def receive(*args):
        reply = real(*args)
        thread = threading.Thread(target=try_the_lock)
        thread.start()
        thread.join()
        return reply

    monkeypatch.setattr(socket.socket, "recvmsg_into", receive)
    channel.subscribe()
    assert could_fork == [False]


@pytest.mark.parametrize("end", ["unsubscribe", "delete"])
def test_a_message_whose_subscription_ends_in_mid_read_is_never_another(channel, end, monkeypatch):
    workers, real = channel.subscribe("w"), receivers.read_slot
    channel.send(pattern(MIB, 1))

    def read_late(*args):
        channel.unsubscribe("w")
        channel.send(pattern(MIB, 2))  # in the same file, while the first slot still names it
        if end == "delete":
            channel.delete()
        return real(*args)

    monkeypatch.setattr(receivers, "read_slot", read_late)
    with pytest.raises(tl.NotFound):
        workers.receive(0)


def test_a_channel_flows_through_a_kill_and_a_restart_of_the_service(serve, books):
    service = serve()
    store = service.connect(timeout=60)
    scene = Scene(store.channel("c", depth=2), books)
    for _, checker in scene.readers:
        checker.held = deque(maxlen=0)  # so that one file is enough
    scene.flow()
    service.kill()
    scene.flow()
    scene.send()
    with scene.readers[1][0].claim(0) as message:
        service.start()
        scene.readers[1][0].close()
    scene.readers[1] = store.channel("c").subscribe("w"), scene.readers[1][1]
    scene.flow()
    scene.channel.delete()
    del scene, message
    gc.collect()
    eventually(lambda: not store.stats().used and not service.channel_files())
    assert "Traceback" not in service.log


def test_readers_cannot_take_the_last_entries(store, channel):
    listen = protocol.Listen(channel._id, 1)
    connection = control.Connection(store.path)
    with pytest.raises(tl.LimitExceeded, match="has 224"):
        for _ in range(limits.CHANNEL_MEMBERS):
            connection.call(listen)
    channel.subscribe()
    connection.close()


def test_nonsense_in_the_ring_gives_only_our_own_errors(shared_service, store):
    rng, values = random.Random(1), (pattern(9), pattern(40_000), {"a": tl.pickled(1), "b": "c"})
    errors = set()
    for _ in range(60):
        channel = store.channel("nonsense", depth=2)
        ends = channel.subscribe(), channel.subscribe(lossy=True), channel.subscribe("w")
        for value in rng.sample(values, 2):
            channel.send(value)
        with suppress(KeyError), ends[2].claim(0):
            raise KeyError
        for path in Path(store.path, "channels").glob(f"{channel._id}.[rc]*"):
            with path.open("r+b") as file:
                words = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint64)
            for at in rng.sample(np.flatnonzero(words[:16000]).tolist(), 4):
                words[at] = rng.choice([0, 1, 5, 2**63, 2**64 - 1, int(words[at]) ^ 1 << 9])
        calls = [partial(end.receive, 0) for end in ends] * 2
        calls += [partial(channel.send, value, timeout=0) for value in values]
        calls += [channel.subscribe, partial(channel.subscribe, "w"), channel.finish]
        for call in rng.sample(calls, len(calls)):
            try:
                repr(call())
            except tl.TensorlibError as error:
                errors.add(type(error))
        channel.delete()
    assert tl.Damaged in errors and "Traceback" not in shared_service.log


def test_a_lossy_subscriber_outlives_nonsense_in_the_head(channel):
    subscription, words = channel.subscribe(lossy=True), channel._sender.words
    channel.send(1)
    subscription.receive(0)
    for head in (0, 2**64 - 1, *[0, 2**63 - 1] * 3, 1):
        words[ring.HEAD] = head
        with pytest.raises((tl.Damaged, tl.QueueEmpty)):
            subscription.receive(0)
    channel.send(2)
    assert subscription.receive(0).item() == 2


def test_tensors_with_more_axes_than_numpy_allows_do_not_block_the_rest(channel):
    subscription = channel.subscribe()
    manifest = msgspec.msgpack.encode(Manifest([Entry("uint8", (1,) * limits.RANK, 0)]))
    for _ in range(4):  # NumPy 1 has no such arrays, but a sender may have NumPy 2
        assert channel._sender.commit(0, 1, b"x", manifest)
        assert subscription.receive(0).ndim == limits.RANK
    channel.send(2)
    assert subscription.receive(0).item() == 2


def test_a_channel_whose_header_is_overwritten_can_be_deleted(store):
    with Path(store.path, f"channels/{store.channel('bad')._id}.ring.0").open("r+b") as file:
        file.write(b"junk")
    with pytest.raises(tl.Damaged, match="delete the channel"):
        store.channel("bad").send(1)
    store.channel("bad").delete()
    store.channel("bad").send(1)
    store.channel("bad").delete()

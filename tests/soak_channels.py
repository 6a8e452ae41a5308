"""The soak's channel: senders and subscribers of every kind, and the checks on what they receive.

A message says who sent it and its number, and all of its bytes follow from those.
"""

import ctypes
import itertools
import mmap
import os
import random
import time
from collections import deque
from contextlib import suppress

import numpy as np
from support import KIB

import tensorlib as tl
from tensorlib._client.channels import loan, member, messages, receivers
from tensorlib._core import ring

ROLES = ("sender", "sender", "lossless", "lossy", "worker", "worker")
SENDERS = ROLES.count("sender")
SIZES = (8, 4 * KIB, 60 * KIB, 60 * KIB, 300 * KIB)
RAMP = np.arange(max(SIZES) // 8, dtype=np.int64)
WRONG, DISORDERED, LOST, WEDGED, PASSED = range(5)
UNKNOWN, SENT, REFUSED = range(3)  # the first, if its sender was killed in the attempt
REFUSALS = (tl.QueueFull, tl.StoreFull, tl.Busy, tl.ServiceUnavailable)


def _open_unlocked(member, file):
    name = ring.file_name(member.ring.id, "message", file)
    return os.open(name, os.O_RDONLY, dir_fd=member.folder)


def _look_once(self, area, slot, number):
    if area.words[slot] == number + 1:
        return messages.open_message(*messages.read_slot(self, area, slot))


# Arguments for setattr that take one protection out of the clients.
WITHOUT = {
    "file-lock": (messages, "open_held", _open_unlocked),
    "second-look": (receivers.Receiver, "_read", _look_once),
    "senders-lock": (member.Member, "_rivals", lambda self: set()),
    "remap": (loan.Loan, "_detach", lambda self, file: True),
}


# The files behind the soak's figures. A process that is given them asks in the same order.
FILES = []
_given = map(int, os.environ.get("SOAK_FILES", "").split())


def shared(dtype, *shape):
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    FILES.append(fd := next(_given, None) or os.memfd_create("soak"))
    os.ftruncate(fd, size)
    return np.frombuffer(mmap.mmap(fd, size), dtype).reshape(shape)


def content(sender, number):
    return RAMP[: SIZES[number % len(SIZES)] // 8] + ((number * SENDERS + sender) << 20)


class Books:
    """What became of each message. It is in shared memory, and so outlives the killed."""

    def __init__(self, most=1 << 28):
        self.counts = shared(np.int64, len(ROLES) + 1, 5)
        self.begun = shared(np.int64, SENDERS)
        self.outcomes = shared(np.uint8, SENDERS, most)
        self.handled = shared(np.uint8, SENDERS, most)

    def send(self, sender, how, sizes=SIZES):
        """Send the next message that has one of these sizes."""
        later = itertools.count(int(self.begun[sender]) + 1)
        self.begun[sender] = number = next(n for n in later if SIZES[n % len(SIZES)] in sizes)
        try:
            how(content(sender, number))
        except REFUSALS:
            self.outcomes[sender, number] = REFUSED
            raise
        self.outcomes[sender, number] = SENT

    @property
    def faults(self):
        return self.counts.sum(axis=0)[:PASSED].tolist()


class Checker:
    """Of one subscriber, from just after it has subscribed."""

    def __init__(self, books, role, slot=-1):
        self._books, self._role, self.counts = books, role, books.counts[slot]
        self._last, self._owed_after = [0] * SENDERS, books.begun.tolist()
        self.held = deque(maxlen=2)

    def is_whole(self, message, sender, number):
        is_right = 0 < number <= self._books.begun[sender] and np.array_equal(
            message, content(sender, number)
        )
        self.counts[WRONG] += not is_right
        return is_right

    def see(self, message):
        books = self._books
        number, sender = divmod(int(message.numpy()[0]) >> 20, SENDERS)
        if not self.is_whole(message, sender, number):
            return
        self.held.append((message, sender, number))
        self.counts[PASSED] += 1
        if self._role == "worker":
            books.handled[sender, number] = 1
            return
        self.counts[DISORDERED] += number <= self._last[sender]
        if self._role == "lossless":
            first = max(self._last[sender], self._owed_after[sender]) + 1
            self.counts[LOST] += np.count_nonzero(books.outcomes[sender, first:number] == SENT)
        self._last[sender] = number

    def look_again(self):
        for each in self.held:
            self.is_whole(*each)

    def close_books(self):
        """Once the workers have drained the channel, they have handled just what was sent."""
        for sender, last in enumerate(self._books.begun + 1):
            outcomes = self._books.outcomes[sender, :last]
            handled = self._books.handled[sender, :last] == 1
            self.counts[LOST] += np.count_nonzero((outcomes == SENT) & ~handled)
            self.counts[WRONG] += np.count_nonzero((outcomes == REFUSED) & handled)


def lend(channel, value, timeout=0.2, fork=False):
    """Send by a loan, and then write to its array: here, and in a child forked meanwhile."""
    done = None
    try:
        with channel.loan(value.shape, value.dtype, timeout=timeout) as tensor:
            array = tensor.numpy()
            array[:] = value
            if fork:
                wait, done = os.pipe()
                if not os.fork():
                    os.close(done)
                    os.read(wait, 1)
                    array[:] = -1
                    os._exit(0)
                os.close(wait)
    finally:
        if done is not None:
            os.close(done)
    array[-1] = -1


books = Books()


def prepare(store):
    store.channel("soak", depth=4).subscribe("workers", max_attempts=1 << 30).close()


def _send(channel, slot):
    def how(value):
        if (choice := random.random()) < 0.3:
            lend(channel, value, fork=choice < 0.005)
        else:
            channel.send(value, {"k": 1} if choice < 0.4 else None, timeout=0.2)

    with suppress(*REFUSALS):
        books.send(slot, how)
        books.counts[slot, PASSED] += 1


def _fork_and_keep(checker):
    if not os.fork():  # the child keeps what the parent lets go
        time.sleep(0.1)
        checker.look_again()
        os._exit(0)
    checker.held.clear()


def _receive(subscription, role, checker):
    choice = random.random()
    if role == "worker":
        with (
            suppress(KeyError),
            subscription.claim_many(random.randint(1, 3), timeout=0.2) as batch,
        ):
            if choice < 0.005:
                _fork_and_keep(checker)
            elif choice < 0.1:
                raise KeyError
            for message in batch:
                checker.see(message)
    elif choice < 0.2:
        for message in subscription.receive_many(3, timeout=0.2):
            checker.see(message)
    else:
        checker.see(subscription.receive(0.2, newest=role == "lossy" and choice < 0.3))
    checker.look_again()
    if choice > 0.995:
        _fork_and_keep(checker)
    elif choice > 0.98 and checker.held:  # nobody else may see this
        array = checker.held.pop()[0].numpy()
        ctypes.memset(array.ctypes.data, 0xEE, 8)
    elif choice > 0.9 and role == "lossy":  # so that it reads the slot that is overwritten next
        time.sleep(0.01)


def play(store, slot, goes_on):
    channel, role = store.channel("soak"), ROLES[slot]
    if role != "sender":
        name = "workers" if role == "worker" else None
        subscription = channel.subscribe(name, lossy=role == "lossy")
        checker = Checker(books, role, slot)
    while goes_on():
        if role == "sender":
            _send(channel, slot)
        else:
            with suppress(tl.QueueEmpty, tl.Busy):
                _receive(subscription, role, checker)


def check_flow(seconds=60):
    """With nobody stopped, every sender and subscriber gets on."""
    passed, deadline = books.counts[: len(ROLES), PASSED], time.monotonic() + seconds
    before = passed.copy()
    while (stuck := np.count_nonzero(passed == before)) and time.monotonic() < deadline:
        time.sleep(0.05)
    books.counts[-1, WEDGED] += stuck


def drain(store):
    """Take what the killed workers left."""
    channel, checker = store.channel("soak"), Checker(books, "worker")
    with channel.subscribe("workers") as subscription:
        channel.finish()
        try:
            while True:
                checker.see(subscription.receive(30))
        except tl.EndOfStream:
            checker.close_books()
        except (tl.QueueEmpty, tl.Busy):
            checker.counts[WEDGED] += 1
    channel.delete()


def report():
    sent, received = (part.sum() for part in np.split(books.counts[:, PASSED], [SENDERS]))
    print(f"channel: {sent} messages sent, {received} received and verified")
    print("{} wrong messages, {} out of order, {} lost messages, {} wedged".format(*books.faults))
    return not any(books.faults)

"""What senders and subscribers have in common: an entry in the ring, a bell, and waiting.

A call that may wait is written once, as a generator of steps. `run` and `run_async` carry it out.
"""

import ctypes
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, TypeAlias, TypeVar

from ..._core import limits, protocol, ring
from ..._core.control import Connection, fork_lock
from ..._core.errors import Busy, InvalidInput, NotFound, TensorlibError
from ..._core.native import native
from ..._core.ring import IS_ORDERED, Kind, Ring
from ..connection import Link

T = TypeVar("T")
# A step is a time to sleep on the bell, or a call that blocks, whose result is sent back.
Steps: TypeAlias = Generator[float | Callable[[], Any], Any, T]

PAUSE = 0.1  # the longest sleep, as whoever was to ring the bell may have died
NOBODY = bytes(limits.CHANNEL_MEMBERS)
_SPIN = 0.0001
_LOCK_SECONDS = 1.0  # the least that a lock is waited for, whatever the timeout
_NOSIGNAL = int(socket.MSG_NOSIGNAL)


class Locked(Exception):
    """Another thread or process has a lock, which it normally keeps for microseconds."""


# Whatever has a descriptor or a mapping that a forked child must not keep.
unshared: weakref.WeakSet[Any] = weakref.WeakSet()


def _drop_after_fork() -> None:
    # A child would share its parent's locks on files, and hide its parent's death.
    for each in list(unshared):
        each.drop()


os.register_at_fork(after_in_child=_drop_after_fork)


class _PythonBase:
    """What `_c/channels.c` takes the place of, when there is an extension.

    Each method is a short cut for the usual case of a call. If it gives `False` or `None` it has
    done nothing, and the call is made in full. `Sender` and `Subscriber` have two of their own.
    """

    is_open = False
    missed = 0

    def take_now(self, newest: bool, may_wait: bool) -> Any:
        return None

    def reuse_now(self, size: int) -> Any:
        return None

    def commit_now(self, file: int, data_size: int, manifest: bytes) -> bool:
        return False


_Base: Any = native.Member if native else _PythonBase


class Member(_Base):  # type: ignore[misc]
    """It lives for as long as its bell, which is a socket, is open in some process."""

    is_open: bool
    missed: int
    lock = ring.SENDERS_LOCK  # the one lock of the channel that it ever takes

    def __init__(self, link: Link, request: protocol.Join | protocol.Listen, flags: int) -> None:
        self.link = link
        self.mutex = threading.Lock()  # as all threads share its entry
        # `True in self.acquiring` takes the mutex with no call, so KeyboardInterrupt cannot come
        # before the `try` that follows. Python 3.14's `with` has such a gap (CPython's gh-148874).
        self.acquiring = iter(self.mutex.acquire, None)
        self._dead_rivals: set[int] = set()
        self.poller: select.epoll | None = None
        self.must_ring = False  # so that the poller is readable while there may be messages
        self._fds: list[int] = []
        self._bells: dict[int, socket.socket | None] = {}  # by member; None if it has ended
        self._waiters: set[object] = set()
        self._tasks: dict[Any, dict[Any, None]] = {}  # by event loop, the futures that sleep
        self._spins_to_skip = self._spin_backoff = 0
        self.is_writer = isinstance(request, protocol.Join)
        unshared.add(self)
        link.run(lambda connection: self._join(connection, request))
        self.words, self.entry = self.ring.words, ring.entry_of(self.id)
        self._bytes, self._depth = self.ring.bytes, self.ring.depth
        self._sleepers = {
            first: self.ring.bytes[first : first + len(NOBODY)]
            for first in (ring.FOR_MESSAGE_BYTES, ring.FOR_ROOM_BYTES)
        }
        self._number = self.id & 0xFF
        self._flag = flags + self._number
        self._locks = self.ring.bytes[ring.LOCKS_BYTES :][: len(NOBODY)]
        if native:
            kind = Kind[request.kind.upper() if isinstance(request, protocol.Join) else "LOSSY"]
            shared = self.folder, self.mutex.locked, self._bells, link.directory.copy_on_write
            self.enter(self.ring.memory, self.ring.id, self.id, kind, *shared)
        self.is_open = True

    def _join(self, connection: Connection, request: protocol.Join | protocol.Listen) -> None:
        joined = connection.call(request)
        connection.fd(2 if joined.subscription else 1)
        with fork_lock:
            folder = os.path.join(self.link.directory.path, ring.FOLDER)
            self.folder = self._own(os.open(folder, os.O_PATH | os.O_DIRECTORY))
            self.ring = Ring(joined.channel, self.folder, connection.fds[1], self.is_writer)
            self._entered(joined, connection.fds)
            self.bell = self._own(connection.fds.pop(0))
        os.set_blocking(self.bell, False)
        self.id = joined.member

    def _entered(self, joined: protocol.Joined, fds: list[int]) -> None:
        """Take what else the reply has."""

    def _own(self, fd: int) -> int:
        self._fds.append(fd)
        return fd

    def check(self) -> None:
        if not self.is_open:
            raise InvalidInput(
                "this end of the channel was closed, or belongs to the process that forked this "
                "one; open the channel or subscribe again"
            )
        if self.words[ring.DELETED]:
            raise NotFound("the channel was deleted; open it again with Store.channel")

    def close(self) -> None:
        """Leave at once. The descriptors go with the object, as other threads may wait on them."""
        if not self.is_open:
            return
        self.is_open = False
        self.ring_bell(self.id)
        # Whoever takes the mutex from now on sees that. It is not taken here, as this may be a
        # signal handler that has interrupted its holder; the member then ends when it is dropped.
        give_up = time.monotonic() + _LOCK_SECONDS
        while self.mutex.locked():
            if time.monotonic() > give_up:
                return
            time.sleep(0.001)
        if self.is_writer:
            self.words[self.entry + ring.KIND] = Kind.LEFT
            self.wake(ring.FOR_ROOM_BYTES)

    def drop(self, close: Callable[[int], None] = os.close) -> None:
        self.is_open = False
        while self._fds:
            close(self._fds.pop())
        while self._bells:
            if bell := self._bells.popitem()[1]:
                bell.close()
        if self.poller:
            self.poller.close()

    def __del__(self, kind: int = ring.KIND, left: int = Kind.LEFT) -> None:
        if self.is_open and self.is_writer:  # a child that is forked just now keeps the bell
            self.words[self.entry + kind] = left
        self.drop()

    def locked(self, work: Callable[..., T], *args: Any) -> T:
        """Do some work under this member's mutex and its lock of the channel.

        It sets its own byte, and has the lock if it then sees nobody else's. KeyboardInterrupt can
        come at the start of any Python function, so none may stand before the unlocking. The
        release of the mutex is the fence before the look for sleepers.
        """
        locks, lock = self._locks, self.lock
        if self.mutex.locked() or (lock in locks.tobytes() and self._rivals()):
            raise Locked
        _ = True in self.acquiring
        try:
            if not self.is_open:  # in a forked child, the byte is the parent's
                self.check()
            try:
                locks[self._number] = lock
                threading.Lock().acquire()  # which is all the fence that x86 needs
                if not IS_ORDERED:
                    return self._fenced(work, *args)
                if locks.tobytes().count(lock) > 1 and self._rivals():
                    raise Locked
                return work(*args)
            finally:
                locks[self._number] = 0
        finally:
            self.mutex.release()

    def _fenced(self, work: Callable[..., T], *args: Any) -> T:
        ring.fence()
        if self._rivals():
            raise Locked
        ring.fence()
        try:
            return work(*args)
        finally:
            ring.fence()

    def _rivals(self) -> set[int]:
        """The other members that have the lock or are trying for it, unless they have ended."""
        flags = self._locks.tobytes().rstrip(b"\0")
        if not IS_ORDERED:
            ring.fence()
        numbers = (n for n, flag in enumerate(flags) if flag == self.lock and n != self._number)
        return {self.words[ring.entry_of(n) + ring.ID] for n in numbers} - self._dead_rivals

    def _look_for_dead_rivals(self) -> None:
        """Only the service clears the byte of the dead, as their entry may be another's by now."""
        known = {dead for dead in self._dead_rivals if self.words[ring.entry_of(dead)] == dead}
        self._dead_rivals = known | {one for one in self._rivals() if not self.ring.has_bell(one)}

    # Waking

    def wake(self, flags: int) -> None:
        if (asleep := self._sleepers[flags].tobytes()) == NOBODY:
            return
        for number, flag in enumerate(asleep.rstrip(b"\0")):
            if flag == ring.ASLEEP:
                self._sleepers[flags][number] = 0
            if flag:
                self.ring_bell(self.words[ring.entry_of(number) + ring.ID])

    def ring_bell(self, member: int) -> None:
        try:
            if member not in self._bells:
                self._connect(member)
            if bell := self._bells.get(member):
                bell.send(b"\0", _NOSIGNAL)
        except OSError:  # it is ringing already or has ended; at worst it sleeps for one pause
            pass

    def _connect(self, member: int) -> None:
        for old in list(self._bells):
            is_gone = self.words[ring.entry_of(old) + ring.ID] != old
            if is_gone and (bell := self._bells.pop(old, None)):
                bell.close()
        bell = ring.connect_bell(ring.bell_address(self.folder, self.ring.id, member))
        if self._bells.setdefault(member, bell) is not bell and bell:
            bell.close()

    # Waiting

    def until(self, attempt: Callable[[bool], T | None], deadline: float) -> Steps[T | None]:
        """The first result that is not None, or None at the deadline.

        `attempt` is told whether it is the last, which must look for members that have ended.
        """
        if (result := _once(attempt)) is not None:
            return result
        waiter, locked_since = object(), 0.0
        self._waiters.add(waiter)
        try:
            while True:
                self._prepare_to_sleep()
                if locked_since:
                    self._look_for_dead_rivals()
                now = time.monotonic()
                try:
                    if (result := attempt(now >= deadline)) is not None or now >= deadline:
                        return result
                    locked_since = 0.0
                except Locked:
                    if locked_since and now >= max(deadline, locked_since + _LOCK_SECONDS):
                        raise _stuck() from None
                    locked_since = locked_since or now
                    yield min((now - locked_since) / 4, PAUSE)
                else:
                    yield min(deadline - now, PAUSE)
                    if (result := _once(attempt)) is not None:  # the bell can be read later
                        return result
        finally:
            self._waiters.discard(waiter)
            if self._waiters:  # this one may have taken a ring that was meant for them too
                self.ring_bell(self.id)
            elif self.is_writer and self.is_open and not self.poller:
                self.ring.bytes[self._flag] = 0

    def _prepare_to_sleep(self) -> None:
        """The flag is set last: a ring that it causes must not be among those that are read."""
        self.check()
        for fd in (self.bell, self._timer) if self.poller else (self.bell,):
            try:  # not `suppress`, which would add a microsecond to every sleep
                while True:
                    os.read(fd, 8)
            except BlockingIOError:
                pass
        if self.is_writer:
            self.ring.bytes[self._flag] = ring.ASLEEP
            ring.fence()
        self.must_ring = self.poller is not None

    def spin(self, attempt: Callable[[bool], T | None], deadline: float) -> T | None:
        """Try for less time than sleeping and waking take; ever more rarely where that fails."""
        if self._spins_to_skip > 0:
            self._spins_to_skip -= 1
            return None
        clock = time.monotonic
        end = min(deadline, clock() + _SPIN)
        while clock() < end:
            os.sched_yield()  # the other end may be waiting for this very core
            if (result := _once(attempt)) is not None:
                self._spin_backoff = 0
                return result
        self._spins_to_skip = self._spin_backoff
        self._spin_backoff = min(2 * self._spin_backoff + 1, 31)
        return None

    def run(self, steps: Steps[T]) -> T:
        with closing(steps):
            try:
                step = next(steps)
                while True:
                    try:
                        result = step() if callable(step) else self._sleep(step)
                    except TensorlibError as error:
                        step = steps.throw(error)
                    else:
                        step = steps.send(result)
            except StopIteration as done:
                return done.value  # type: ignore[no-any-return]

    async def run_async(self, steps: Steps[T]) -> T:
        """Nothing is awaited after the last step, so cancelling cannot lose its result."""
        import asyncio

        with closing(steps):
            try:
                step = next(steps)
                while True:
                    try:
                        work = asyncio.to_thread(step) if callable(step) else self._doze(step)
                        result = await work
                    except TensorlibError as error:
                        step = steps.throw(error)
                    else:
                        step = steps.send(result)
            except StopIteration as done:
                return done.value  # type: ignore[no-any-return]

    def _sleep(self, seconds: float) -> object:
        poller = select.poll()
        poller.register(self.bell, select.POLLIN)
        return poller.poll(1000 * seconds)

    async def _doze(self, seconds: float) -> None:
        """A loop has one reader for a descriptor. It wakes the task that has slept longest."""
        import asyncio

        loop = asyncio.get_running_loop()
        woken, tasks = loop.create_future(), self._tasks.setdefault(loop, {})
        if not tasks:
            loop.add_reader(self.bell, lambda: _resolve(next(iter(tasks))))
        tasks[woken] = None
        timer = loop.call_later(seconds, _resolve, woken)
        try:
            await woken
        finally:
            timer.cancel()
            del tasks[woken]
            if not tasks:
                del self._tasks[loop]
                loop.remove_reader(self.bell)

    def fileno(self) -> int:
        """An epoll over the bell and a timer, which stands in for the bound on a sleep."""
        with fork_lock:
            if self.poller is None:
                self._timer = self._own(_repeating_timer(PAUSE))
                poller = select.epoll()
                for fd in (self.bell, self._timer):
                    poller.register(fd, select.EPOLLIN)
                self.poller = poller
                self.ring_bell(self.id)
        return self.poller.fileno()


def _once(attempt: Callable[[bool], T | None]) -> T | None:
    try:
        return attempt(False)
    except Locked:
        return None


def _resolve(future: Any) -> None:
    if not future.done():
        future.set_result(None)


def _repeating_timer(seconds: float) -> int:
    """Python has timerfd only from 3.13."""
    libc = ctypes.CDLL(None, use_errno=True)
    fd: int = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    libc.timerfd_settime(fd, 0, (ctypes.c_long * 4)(*(0, int(seconds * 1e9)) * 2), None)
    return fd


def _stuck() -> Busy:
    return Busy(
        "another process holds a lock of the channel and does not let go; if it is stopped, "
        "continue or kill it"
    )

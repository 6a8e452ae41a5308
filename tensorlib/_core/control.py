"""One connection to the control socket: a request, its reply, and how long to wait for it."""

import math
import os
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from . import protocol
from .directory import SOCKET
from .errors import AccessDenied, InvalidInput, LimitExceeded
from .protocol import Reply, Request
from .text import quoted

DEFAULT_TIMEOUT = 10.0

# A reply that is late by _LATE seconds leads to a ping, which a running service answers within
# _PING. For a call with no deadline they are instead shares of the client's timeout.
_LATE, _PING = 0.2, 0.8
_SPIN = 0.0003
_ANCILLARY = socket.CMSG_SPACE(4 * 4)
_CLOEXEC, _NOSIGNAL = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_NOSIGNAL)


class Lost(Exception):
    """The service is not there, or went away before it replied."""


class Silent(Lost):
    """The service is there, but answers nothing, as when it is stopped."""


_connections: weakref.WeakSet["Connection"] = weakref.WeakSet()
fork_lock = threading.RLock()  # no thread forks while another holds it


def _close_after_fork() -> None:
    # A child that kept its parent's sockets would hide the parent's death from the service.
    fork_lock.release()
    for connection in list(_connections):
        connection.close()


os.register_at_fork(
    before=fork_lock.acquire, after_in_parent=fork_lock.release, after_in_child=_close_after_fork
)


@contextmanager
def socket_address(store: str) -> Iterator[str]:
    """The socket's path, or a way to it when that is too long for an address."""
    path = os.path.join(store, SOCKET)
    if len(os.fsencode(path)) < 108:
        yield path
        return
    fd = os.open(store, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{SOCKET}"
    finally:
        os.close(fd)


def is_served(path: str) -> bool:
    try:
        Connection(path).close()
    except Lost:
        return False
    return True


def call_once(path: str, request: Request[Reply]) -> Reply:
    """Ask a store's service on a new connection. Raises Lost at once if it is not there."""
    with closing(Connection(path)) as connection:
        return connection.call(request, deadline=time.monotonic())


def seconds_left(deadline: float) -> float | None:
    left = max(0.0, deadline - time.monotonic())
    return left if left < 1e9 else None


def _poll(poller: "select.poll", seconds: float) -> bool:
    while seconds > 3600:  # poll takes milliseconds in 32 bits
        if poller.poll(3600_000):
            return True
        seconds -= 3600
    return bool(poller.poll(1000 * seconds))


class Connection:
    """One socket, used by one caller at a time. It owns the descriptors of the last reply.

    The socket never blocks. Every wait is a poll, so each can have a bound, and an event loop
    that changes the socket's mode changes nothing.
    """

    def __init__(self, store: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.fds: list[int] = []
        self.reusable = True  # not while a reply is due, which would answer the next request
        self._sent: type = Request
        self._store = store
        self._timeout = timeout
        self._buffer = [memoryview(bytearray(protocol.MESSAGE_BYTES))]
        with fork_lock:
            self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            _connections.add(self)
        self._poller = select.poll()
        self._poller.register(self.socket, select.POLLIN)
        self._spins_to_skip = self._spin_backoff = 0
        self.socket.setblocking(False)
        try:
            with socket_address(store) as address:
                self.socket.connect(address)
        except PermissionError:
            raise AccessDenied(
                f"user {os.geteuid()} may not use the service of {quoted(store)}; start it with "
                "--read-group or --write-group, and run this program in that group"
            ) from None
        except (FileNotFoundError, NotADirectoryError, ConnectionError, BlockingIOError):
            raise Lost from None  # the last means that its backlog is full

    @property
    def closed(self) -> bool:
        return self.socket.fileno() < 0

    def send(self, request: Request[object]) -> None:
        try:
            message = protocol.VERSION + protocol.encode(request)
        except (TypeError, OverflowError, UnicodeError) as error:
            raise InvalidInput(f"an argument cannot be sent to the service: {error}") from None
        if len(message) > protocol.MESSAGE_BYTES:
            raise LimitExceeded("an argument is too long to send to the service")
        self.reusable, self._sent = False, type(request)
        try:
            self.socket.send(message, _NOSIGNAL)
        except OSError:
            raise Lost from None

    def notify(self, request: Request[object]) -> None:
        """Send a message that has no reply, and that the service can do without."""
        try:
            self.send(request)
        except Lost:
            return
        self.reusable = True

    def receive(self) -> Any:
        """Read the reply to the last request, which has arrived."""
        with fork_lock:  # a child closes only the descriptors that are listed
            try:
                size, extra, _, _ = self.socket.recvmsg_into(self._buffer, _ANCILLARY, _CLOEXEC)
            except OSError:
                raise Lost from None
            for _, _, data in extra:
                self.fds += struct.unpack(f"{len(data) // 4}i", data)
        if not size:
            raise Lost
        self.reusable = True
        return protocol.decode_reply(self._buffer[0][:size], self._sent)

    def fd(self, position: int = 0) -> int:
        """A descriptor of the last reply. The kernel drops those that find no free number."""
        if position >= len(self.fds):
            raise LimitExceeded("this process has no free file descriptor; raise ulimit -n")
        return self.fds[position]

    def call(self, request: Request[Reply], *, deadline: float | None = None) -> Reply:
        """Send a request and wait for its reply.

        A running service may take as long as its work needs. One that answers nothing is given
        up on a second after the deadline, or with no deadline after the client's timeout.
        """
        self.send(request)
        answers = True
        if not self._spin():
            while answers and not _poll(self._poller, self._until_ping(deadline)):
                answers = self._ping(deadline)
        reply: Reply = self.receive() if answers else self._last_chance()
        return reply

    def _until_ping(self, deadline: float | None) -> float:
        if deadline is None or deadline == math.inf:
            return _LATE * max(self._timeout, 1)
        return _LATE + max(deadline - time.monotonic(), 0)

    def _ping(self, deadline: float | None) -> bool:
        """Whether the service answers anything, here or on a second connection."""
        seconds = _PING * (max(self._timeout, 1) if deadline in (None, math.inf) else 1)
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        try:
            with closing(Connection(self._store)) as other:
                other.send(protocol.Wait("ping", 0))
                poller.register(other.socket, select.POLLIN)
                return _poll(poller, seconds)
        except (Lost, AccessDenied):
            return _poll(poller, seconds)
        except OSError:  # no descriptor to ask with, which says nothing of the service
            return True

    def _spin(self) -> bool:
        """Watch briefly for the reply, which usually takes less time than sleeping and waking.

        Where that fails, as on a busy machine, it is tried ever more rarely.
        """
        if self._spins_to_skip:
            self._spins_to_skip -= 1
            return False
        if self._poller.poll(0):  # the service has run on this very core, which is no success
            return True
        end = time.perf_counter() + _SPIN
        while not self._poller.poll(0):
            if time.perf_counter() > end:
                self._spins_to_skip = self._spin_backoff
                self._spin_backoff = min(2 * self._spin_backoff + 1, 63)
                return False
        self._spin_backoff //= 2
        return True

    def _last_chance(self) -> Any:
        """Once the socket is shut, a reply either is here or fails to send: none goes missing.

        The service also drops a request that it finds on a shut socket.
        """
        self.socket.shutdown(socket.SHUT_RDWR)
        try:
            return self.receive()
        except Lost:
            raise Silent from None
        finally:
            self.reusable = False

    async def call_async(self, request: Request[Reply], deadline: float) -> Reply:
        """``call``, without blocking the event loop."""
        import asyncio

        self.send(request)
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        fd, answers = self.socket.fileno(), True
        loop.add_reader(fd, ready.set)
        try:
            while answers and not ready.is_set():
                seconds = self._until_ping(deadline)
                try:
                    async with asyncio.timeout(seconds if seconds < 1e9 else None):
                        await ready.wait()
                except TimeoutError:
                    answers = await asyncio.to_thread(self._ping, deadline)
        finally:
            loop.remove_reader(fd)
        reply: Reply = self.receive() if answers else self._last_chance()
        return reply

    def close_fds(self) -> None:
        while self.fds:
            os.close(self.fds.pop())

    def close(self) -> None:
        self.close_fds()
        if hasattr(self, "socket"):
            self.socket.close()

    __del__ = close

"""Connections to the control socket: pooled, safe across threads and fork, and retried."""

import math
import os
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from .._errors import AccessDenied, InvalidInput, LimitExceeded, ServiceUnavailable, TensorlibError
from .._shm.directory import SOCKET, Directory
from .._text import quoted
from . import protocol

T = TypeVar("T")

PATIENCE = 10.0
_SLACK = 2.0  # how long after its deadline a silent service is given up on
_MOST_IDLE = 8
_SPIN = 0.0003
_ANCILLARY = socket.CMSG_SPACE(2 * 4)
_CLOEXEC, _NOSIGNAL = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_NOSIGNAL)
_TRUNCATED = int(socket.MSG_CTRUNC)


class Lost(Exception):
    """The service is not there, or went away before it replied."""


class Silent(Lost):
    """The service is there, but did not reply in time."""


_connections: weakref.WeakSet["Connection"] = weakref.WeakSet()
_fork_lock = threading.RLock()


def _close_after_fork() -> None:
    # A child that kept its parent's sockets would hide the parent's death from the service.
    _fork_lock.release()
    for connection in list(_connections):
        connection.close()


os.register_at_fork(
    before=_fork_lock.acquire, after_in_parent=_fork_lock.release, after_in_child=_close_after_fork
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


def seconds_left(deadline: float) -> float | None:
    left = max(0.0, deadline - time.monotonic())
    return left if left < 1e9 else None


class Connection:
    """One socket, used by one caller at a time. It owns the descriptors of the last reply."""

    def __init__(self, store: str) -> None:
        self.fds: list[int] = []
        self.awaiting = False
        self._buffer = [memoryview(bytearray(protocol.MESSAGE_BYTES))]
        with _fork_lock:
            self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            _connections.add(self)
        self._poller = select.poll()
        self._poller.register(self.socket, select.POLLIN)
        self._rest = self._last_rest = 0
        self.socket.setblocking(True)  # whatever socket.setdefaulttimeout says
        try:
            with socket_address(store) as address:
                self.socket.connect(address)
        except PermissionError:
            raise AccessDenied(
                f"user {os.geteuid()} may not use the service of {quoted(store)}; start it with "
                "--read-group or --write-group, and run this program in that group"
            ) from None
        except (FileNotFoundError, NotADirectoryError, ConnectionError):
            raise Lost from None

    @property
    def closed(self) -> bool:
        return self.socket.fileno() < 0

    def send(self, request: protocol.Request) -> None:
        try:
            message = protocol.VERSION + protocol.encode(request)
        except (TypeError, OverflowError, UnicodeError) as error:
            raise InvalidInput(f"an argument cannot be sent to the service: {error}") from None
        if len(message) > protocol.MESSAGE_BYTES:
            raise LimitExceeded("an argument is too long to send to the service")
        self.awaiting = True
        try:
            self.socket.send(message, _NOSIGNAL)
        except OSError:
            raise Lost from None

    def receive(self, reply: Any) -> Any:
        try:
            size, ancillary, flags, _ = self.socket.recvmsg_into(self._buffer, _ANCILLARY, _CLOEXEC)
        except OSError:
            raise Lost from None
        if not size:
            raise Lost
        self.awaiting = False
        for _, _, data in ancillary:
            self.fds += struct.unpack(f"{len(data) // 4}i", data)
        if flags & _TRUNCATED:
            raise LimitExceeded("this process has no free file descriptor; raise ulimit -n")
        return protocol.decode_reply(self._buffer[0][:size], reply)

    def call(self, request: protocol.Request, reply: Any, deadline: float = math.inf) -> Any:
        """Send a request and wait for its reply, but not much past the deadline."""
        self.send(request)
        if not self._spin() and deadline != math.inf:
            while not self._poller.poll(1000 * (min(seconds_left(deadline) or 0, 3600) + _SLACK)):
                if seconds_left(deadline + _SLACK) == 0:
                    return self._last_chance(reply)
        return self.receive(reply)

    def _spin(self) -> bool:
        """Watch briefly for the reply, which usually takes less time than sleeping and waking.

        Where that fails, as on a busy machine, it is tried ever more rarely.
        """
        if self._rest:
            self._rest -= 1
            return False
        end = time.perf_counter() + _SPIN
        while not self._poller.poll(0):
            if time.perf_counter() > end:
                self._rest = self._last_rest
                self._last_rest = min(2 * self._last_rest + 1, 63)
                return False
        self._last_rest = 0
        return True

    def _last_chance(self, reply: Any) -> Any:
        """Once the socket is shut, a reply either is here or fails to send: none goes missing."""
        self.socket.shutdown(socket.SHUT_RD)
        try:
            return self.receive(reply)
        except Lost:
            raise Silent from None
        finally:
            self.awaiting = True  # so that it is not used again

    async def call_async(self, request: protocol.Request, reply: Any, deadline: float) -> Any:
        import asyncio

        self.send(request)
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        fd = self.socket.fileno()
        loop.add_reader(fd, ready.set)
        try:
            async with asyncio.timeout(seconds_left(deadline + _SLACK)):
                await ready.wait()
        except TimeoutError:
            raise Lost from None
        finally:
            loop.remove_reader(fd)
        return self.receive(reply)

    def close_fds(self) -> None:
        while self.fds:
            os.close(self.fds.pop())

    def close(self) -> None:
        self.close_fds()
        if hasattr(self, "socket"):
            self.socket.close()

    __del__ = close


class Link:
    """The way to one store's service."""

    def __init__(self, path: str, patience: float = PATIENCE) -> None:
        self.directory = Directory(path)
        self.patience = patience
        self._idle: list[Connection] = []

    def take(self) -> Connection:
        try:
            return self._idle.pop()
        except IndexError:
            return Connection(self.directory.path)

    def give_back(self, connection: Connection) -> None:
        connection.close_fds()
        # A late reply on an interrupted connection would answer the next request.
        if connection.awaiting or len(self._idle) >= _MOST_IDLE:
            connection.close()
        else:
            self._idle.append(connection)

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def run(self, exchange: Callable[[Connection], T], until: float | None = None) -> T:
        """Run an exchange, again on a new connection whenever the service is lost.

        It gives up at ``until``, or else once the service has been away for ``patience``.
        """
        tries, away_since = 0, 0.0
        while True:
            began = time.monotonic()
            try:
                connection = self.take()
                try:
                    result = exchange(connection)
                except TensorlibError:
                    self.give_back(connection)
                    raise
                except BaseException:
                    connection.close()
                    raise
                self.give_back(connection)
                return result
            except Lost as lost:
                now = time.monotonic()
                if not tries or (now - began > 0.25 and not isinstance(lost, Silent)):
                    tries, away_since = 0, now  # it was back meanwhile, so this is a new outage
                time.sleep(
                    self.pause(tries, away_since + self.patience if until is None else until)
                )
                tries += 1

    def call(self, request: protocol.Request, reply: Any = None) -> Any:
        return self.run(lambda connection: connection.call(request, reply))

    def call_if_up(self, request: protocol.Request, reply: Any = None) -> Any:
        """For calls that must not wait for a service: raises ServiceUnavailable at once."""
        now = time.monotonic()
        return self.run(lambda connection: connection.call(request, reply, now), until=now)

    async def call_async(
        self, make: Callable[[], protocol.Request], reply: Any, until: float
    ) -> Any:
        import asyncio

        tries = 0
        while True:
            try:
                connection = self.take()
                try:
                    return await connection.call_async(make(), reply, until)
                finally:
                    self.give_back(connection)
            except Lost:
                await asyncio.sleep(self.pause(tries, until))
                tries += 1

    def pause(self, tries: int, until: float) -> float:
        """How long to wait before trying a lost service again. Raises when it is time to stop."""
        self.close()
        if not tries:  # a pooled connection may only be stale
            return 0
        path = self.directory.path
        if not os.path.isdir(self.directory.names):
            raise ServiceUnavailable(
                f"the store {quoted(path)} is gone, with its tensors; start a service on it again"
            )
        if time.monotonic() >= until:
            raise ServiceUnavailable(
                f"no service answers for the store {quoted(path)}; run `tensorlib serve`, or "
                "use tensorlib.connect(start=True). Reading works without one"
            )
        return min(0.05, 0.002 * tries)


_links: dict[str, Link] = {}


def link_to(path: str) -> Link:
    """This process's shared link to a store, for handles and pickles."""
    return _links.get(path) or _links.setdefault(path, Link(path))


def known_stores() -> list[str]:
    return list(_links)


def forget(path: str) -> None:
    if link := _links.pop(path, None):
        link.close()

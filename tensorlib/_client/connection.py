"""The way to a store's service: connections that are pooled, and exchanges that are retried."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from .._core.control import DEFAULT_TIMEOUT, Connection, Lost, Silent
from .._core.directory import Directory, is_folder
from .._core.errors import ServiceUnavailable, TensorlibError
from .._core.protocol import Reply, Request
from .._core.text import quoted

T = TypeVar("T")

_MOST_IDLE = 8


class _Outage(NamedTuple):
    tries: int
    since: float
    pause: float  # before the next try


class Link:
    """A store's directory, a client's settings, and its idle connections. Safe across threads."""

    def __init__(
        self, path: str, timeout: float = DEFAULT_TIMEOUT, copy_on_write: bool = True
    ) -> None:
        self.directory = Directory(path, copy_on_write)
        self.timeout = timeout
        self._idle: list[Connection] = []

    @property
    def settings(self) -> tuple[Any, ...]:
        """The arguments, after the path, that make another link like this one.

        Those at their default are left out, as release 1 would refuse a pickle that had them.
        """
        if not self.directory.copy_on_write:
            return self.timeout, False
        return () if self.timeout == DEFAULT_TIMEOUT else (self.timeout,)

    def take(self) -> Connection:
        try:
            return self._idle.pop()
        except IndexError:
            return Connection(self.directory.path, self.timeout)

    def give_back(self, connection: Connection) -> None:
        connection.close_fds()
        if connection.reusable and len(self._idle) < _MOST_IDLE:
            self._idle.append(connection)
        else:
            connection.close()

    def hand_over(self, other: "Link") -> None:
        """Give another link of this store an idle connection, if there is one."""
        with suppress(IndexError):
            other.give_back(self._idle.pop())

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def run(
        self, exchange: Callable[[Connection], T], deadline: float | None = None, grace: float = 1
    ) -> T:
        """Run an exchange, again on a new connection whenever the service is lost.

        With no deadline it gives up once the service has been away for the client's timeout.
        With one it gives up ``grace`` seconds after it, so that even a call with a timeout of 0
        outlasts a quick restart.
        """
        outage = None
        while True:
            began = time.monotonic()
            try:
                with _Borrowed(self) as connection:
                    return exchange(connection)
            except Lost as lost:
                outage = self._outage(lost, outage, began, deadline, grace)
            time.sleep(outage.pause)

    async def run_async(
        self, exchange: Callable[[Connection], Awaitable[T]], deadline: float, grace: float = 1
    ) -> T:
        """As ``run``. Cancelling hangs up, and the service then undoes what is unfinished."""
        import asyncio

        outage = None
        while True:
            began = time.monotonic()
            try:
                with _Borrowed(self) as connection:
                    return await exchange(connection)
            except Lost as lost:
                outage = self._outage(lost, outage, began, deadline, grace)
            await asyncio.sleep(outage.pause)

    def call(self, request: Request[Reply], *, deadline: float | None = None) -> Reply:
        return self.run(lambda connection: connection.call(request, deadline=deadline), deadline)

    def call_if_up(self, request: Request[Reply]) -> Reply:
        """For calls that must not wait for a service: raises ServiceUnavailable at once."""
        now = time.monotonic()
        return self.run(lambda connection: connection.call(request, deadline=now), now, grace=0)

    async def call_async(self, make: Callable[[], Request[Reply]], deadline: float) -> Reply:
        return await self.run_async(lambda c: c.call_async(make(), deadline), deadline, grace=0)

    def _outage(
        self, lost: Lost, last: _Outage | None, began: float, deadline: float | None, grace: float
    ) -> _Outage:
        """The outage after one more failed try. Raises when it is time to stop."""
        now = time.monotonic()
        if last is None or now - began > 0.25:  # it was back meanwhile, so this is a new outage
            tries, since = 0, now
        else:
            tries, since = last.tries + 1, last.since
        if deadline is None:
            end = since + self.timeout
        else:
            end = max(deadline, since) + min(grace, self.timeout)
        return _Outage(tries, since, self._pause(lost, tries, end))

    def _pause(self, lost: Lost, tries: int, until: float) -> float:
        """How long to wait before trying a lost service again. Raises when it is time to stop."""
        self.close()
        path = self.directory.path
        if isinstance(lost, Silent):
            raise ServiceUnavailable(
                f"the service of the store {quoted(path)} does not answer; if it is stopped or "
                "frozen, continue or restart it. Reading works without it"
            ) from None
        if not tries:  # a pooled connection may only be stale
            return 0
        if not is_folder(self.directory.names):
            raise ServiceUnavailable(
                f"the store {quoted(path)} is gone, with its tensors; start a service on it again"
            ) from None
        if time.monotonic() >= until:
            raise ServiceUnavailable(
                f"no service answers for the store {quoted(path)}; run `tensorlib serve`, or "
                "use tensorlib.connect(start=True). Reading works without one"
            ) from None
        return min(0.05, 0.002 * tries)


class _Borrowed:
    """A connection for one exchange. After a foreign error, only closing it surely cleans up."""

    __slots__ = ("_connection", "_link")

    def __init__(self, link: Link) -> None:
        self._link, self._connection = link, link.take()

    def __enter__(self) -> Connection:
        return self._connection

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        if kind is None or issubclass(kind, TensorlibError):
            self._link.give_back(self._connection)
        else:
            self._connection.close()


_links: dict[tuple[str, float, bool], Link] = {}
_read_only: set[str] = set()
# The stores in which a handle has been found, as checking one takes as long as attaching. With
# each is the user who must own its files, if that matters.
proven: dict[str, tuple[Link, int | None]] = {}


def link_to(path: str, timeout: float = DEFAULT_TIMEOUT, copy_on_write: bool = True) -> Link:
    """This process's shared link to a store, for handles and pickles.

    The reasons to map read-only are the whole process's. So once one client of a store has
    asked for that, it holds for every later handle and pickle of that store.
    """
    if not copy_on_write:
        _read_only.add(path)
        proven.pop(path, None)
    key = (path, timeout, path not in _read_only)
    return _links.get(key) or _links.setdefault(key, Link(*key))


def known_stores() -> list[str]:
    return list(dict.fromkeys(key[0] for key in list(_links)))


def forget(path: str) -> None:
    _read_only.discard(path)
    proven.pop(path, None)
    for key in list(_links):
        if key[0] == path and (link := _links.pop(key, None)):
            link.close()

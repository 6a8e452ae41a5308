"""Following the changes to a store."""

from __future__ import annotations

import socket
from collections import deque
from contextlib import suppress

from .._core import protocol
from .._core.arguments import deadline_after, plain_text
from .._core.control import Connection, seconds_left
from .._core.protocol import Event, EventPage
from .connection import Link


class _Ended(Exception):
    pass


class _OwnLink(Link):
    """A link for one caller, whose wait another thread can end."""

    ended = False
    _current: Connection | None = None

    def take(self) -> Connection:
        # Noted before the check, so that ``end`` either is seen here or sees this connection.
        self._current = None if self.ended else super().take()
        if self.ended or self._current is None:
            raise _Ended
        return self._current

    def end(self) -> None:
        self.ended = True
        if connection := self._current:
            with suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)
        self.close()


class Watch:
    """An iterator over the events since `Store.watch` was called, for `for` or `async for`.

    It ends when it is closed, or when its timeout passes with no event. As a context manager, it
    closes on exit. A restart of the service shows as an event of the kind `missed`, and iterating
    raises `ServiceUnavailable` if no service answers in time.
    """

    def __init__(self, link: Link, prefix: str, timeout: float | None) -> None:
        end = None if timeout is None else deadline_after(timeout)
        self._link = _OwnLink(link.directory.path, link.timeout)
        self._prefix = prefix = plain_text(prefix, "a prefix")
        self._timeout = timeout
        self._ready: deque[Event] = deque()
        self._cursor = link.call(protocol.Events(prefix, None, 0), deadline=end).cursor

    def _request(self, deadline: float) -> protocol.Events:
        return protocol.Events(self._prefix, self._cursor, seconds_left(deadline))

    def _accept(self, page: EventPage) -> None:
        self._cursor = page.cursor
        self._ready += page.events

    def __iter__(self) -> Watch:
        return self

    def __next__(self) -> Event:
        if not self._ready:
            end = deadline_after(self._timeout)
            with suppress(_Ended):
                page = self._link.run(lambda c: c.call(self._request(end), deadline=end), end, 0)
                self._accept(page)
        if not self._ready or self._link.ended:
            raise StopIteration
        return self._ready.popleft()

    def __aiter__(self) -> Watch:
        return self

    async def __anext__(self) -> Event:
        if not self._ready:
            end = deadline_after(self._timeout)
            with suppress(_Ended):
                self._accept(await self._link.call_async(lambda: self._request(end), end))
        if not self._ready or self._link.ended:
            raise StopAsyncIteration
        return self._ready.popleft()

    def close(self) -> None:
        """End the iteration, even one that is waiting on another thread or in another task."""
        self._link.end()

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

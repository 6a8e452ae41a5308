"""Following the changes to a store."""

from __future__ import annotations

from collections import deque

from . import protocol
from .arguments import deadline_after, plain_text
from .link import Link, seconds_left
from .protocol import Event, EventPage


class Watch:
    """The events since ``Store.watch`` was called, for ``for`` or ``async for``."""

    def __init__(self, link: Link, prefix: str, timeout: float | None) -> None:
        deadline_after(timeout)
        self._link = link
        self._prefix = prefix = plain_text(prefix, "a prefix")
        self._timeout = timeout
        self._ready: deque[Event] = deque()
        self._cursor: str = link.call(protocol.Events(prefix, None, 0), EventPage).cursor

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
            self._accept(self._link.run(lambda c: c.call(self._request(end), EventPage, end), end))
        if not self._ready:
            raise StopIteration
        return self._ready.popleft()

    def __aiter__(self) -> Watch:
        return self

    async def __anext__(self) -> Event:
        if not self._ready:
            end = deadline_after(self._timeout)
            self._accept(await self._link.call_async(lambda: self._request(end), EventPage, end))
        if not self._ready:
            raise StopAsyncIteration
        return self._ready.popleft()

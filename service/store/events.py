"""The latest changes, in one ring that all watchers read. A slow one costs the others nothing."""

import os

from tensorlib._core.protocol import PAGE_ITEMS, Event

from .waiters import Waiters

KEPT = 8192


class _Match:
    """Where the next event under some prefix will be, for those who wait for it."""

    position: int | None = None


class EventLog:
    def __init__(self, waiters: Waiters) -> None:
        self._waiters = waiters
        self._ring: list[Event] = []
        self._count = 0
        self._awaited: dict[str, _Match] = {}  # by prefix
        self._run = os.urandom(6).hex()  # a cursor from another run means missed events

    def add(self, event: Event) -> None:
        if len(self._ring) < KEPT:
            self._ring.append(event)
        else:
            self._ring[self._count % KEPT] = event
        if self._awaited:
            name = event.name or ""
            for length in range(len(name) + 1):
                if match := self._awaited.pop(name[:length], None):
                    match.position = self._count
                    self._waiters.wake(match)
        self._count += 1

    @property
    def cursor(self) -> str:
        return f"{self._run}-{self._count}"

    async def read(
        self, prefix: str, cursor: str, timeout: float | None
    ) -> tuple[str, list[Event]]:
        """The events after a cursor, and the cursor after them; none if the time runs out."""
        run, _, number = cursor.partition("-")
        known = run == self._run and number.isascii() and number.isdigit() and len(number) < 20
        position = int(number) if known else -1
        position, found = self._collect(prefix, position)
        if not found and timeout != 0:
            position, found = self._collect(prefix, await self._next_match(prefix, timeout))
        return f"{self._run}-{position}", found

    def _collect(self, prefix: str, position: int) -> tuple[int, list[Event]]:
        found: list[Event] = []
        oldest = self._count - len(self._ring)
        if not oldest <= position <= self._count:
            found.append(Event("missed"))
            position = oldest
        while position < self._count and len(found) < PAGE_ITEMS:
            event = self._ring[position % KEPT]
            position += 1
            if (event.name or "").startswith(prefix):
                found.append(event)
        return position, found

    async def _next_match(self, prefix: str, timeout: float | None) -> int:
        """The position of the next event under a prefix, or the end if the time runs out."""
        match = self._awaited.setdefault(prefix, _Match())
        try:
            await self._waiters.until(match, lambda: match.position is not None, timeout)
        finally:
            if match.position is None and not self._waiters.is_awaited(match):
                del self._awaited[prefix]
        return self._count if match.position is None else match.position

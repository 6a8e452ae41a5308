"""The latest changes, in one ring that all watchers read. A slow one costs the others nothing."""

import os

from tensorlib._client.protocol import PAGE_ITEMS, Event

from .waiters import Waiters

KEPT = 8192


class EventLog:
    def __init__(self, waiters: Waiters) -> None:
        self._waiters = waiters
        self._ring: list[Event] = []
        self._count = 0
        self._run = os.urandom(6).hex()  # a cursor from another run means missed events

    def add(self, event: Event) -> None:
        if len(self._ring) < KEPT:
            self._ring.append(event)
        else:
            self._ring[self._count % KEPT] = event
        self._count += 1
        self._waiters.wake("events")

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
        found: list[Event] = []

        def collect() -> bool:
            nonlocal position
            oldest = self._count - len(self._ring)
            if not oldest <= position <= self._count:
                found.append(Event("missed"))
                position = oldest
            while position < self._count and len(found) < PAGE_ITEMS:
                event = self._ring[position % KEPT]
                position += 1
                if (event.name or "").startswith(prefix):
                    found.append(event)
            return bool(found)

        await self._waiters.until("events", collect, timeout)
        return f"{self._run}-{position}", found

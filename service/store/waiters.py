"""Requests that wait for something to change."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable

from tensorlib._core import limits
from tensorlib._core.errors import Busy


class Waiters:
    """Those who wait on one key stand in a line, and must all wait for the same condition.

    A change wakes only the first, who wakes the next as it leaves. So it costs the same however
    many wait, and other requests are served between those in a long line.
    """

    def __init__(self) -> None:
        self._lines: dict[Hashable, OrderedDict[asyncio.Event, None]] = {}
        self._count = 0

    def wake(self, key: Hashable) -> None:
        if line := self._lines.get(key):
            next(iter(line)).set()

    def is_awaited(self, key: Hashable) -> bool:
        return key in self._lines

    async def until(
        self, key: Hashable, ready: Callable[[], object], timeout: float | None
    ) -> bool:
        """Wait until ``ready()``, which then still holds for the caller's next step."""
        if ready():
            return True
        if timeout == 0:
            return False
        if self._count >= limits.WAITERS:
            raise Busy(f"{limits.WAITERS} requests are already waiting; try again later")
        woken, late = asyncio.Event(), False

        def time_out() -> None:
            nonlocal late
            late = True
            woken.set()

        # uvloop's timers count whole milliseconds, and may fire up to one early.
        loop = asyncio.get_running_loop()
        timer = None if timeout is None else loop.call_later(timeout + 0.001, time_out)
        line = self._lines.setdefault(key, OrderedDict())
        line[woken] = None
        self._count += 1
        try:
            while not late:
                await woken.wait()
                woken.clear()
                if ready():
                    return True
            return False
        finally:
            if timer:
                timer.cancel()
            self._count -= 1
            was_first = next(iter(line)) is woken
            del line[woken]
            if not line:
                del self._lines[key]
            elif was_first:
                self.wake(key)


class Locks:
    """A lock for each key, which exists only while it is held."""

    def __init__(self, waiters: Waiters) -> None:
        self._waiters = waiters
        self._held: set[Hashable] = set()

    async def acquire(self, key: Hashable, timeout: float | None) -> bool:
        if free := await self._waiters.until((self, key), lambda: key not in self._held, timeout):
            self._held.add(key)
        return free

    def release(self, key: Hashable) -> None:
        self._held.remove(key)
        self._waiters.wake((self, key))

"""Requests that wait for something to change."""

import asyncio
from collections.abc import Callable, Hashable

from tensorlib import _limits
from tensorlib._errors import Busy


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class Waiters:
    def __init__(self) -> None:
        self._futures: dict[Hashable, dict[asyncio.Future[None], None]] = {}
        self._count = 0

    def wake(self, key: Hashable) -> None:
        for future in self._futures.get(key, ()):
            _resolve(future)

    async def until(
        self, key: Hashable, ready: Callable[[], object], timeout: float | None
    ) -> bool:
        """Wait until ``ready()``, which then still holds for the caller's next step."""
        if ready():
            return True
        if timeout == 0:
            return False
        if self._count >= _limits.WAITERS:
            raise Busy(f"{_limits.WAITERS} requests are already waiting; try again later")
        loop = asyncio.get_running_loop()
        deadline = None if timeout is None else loop.time() + timeout
        self._count += 1
        try:
            while not ready():
                if deadline is not None and loop.time() >= deadline:
                    return False
                await self._sleep(key, loop, deadline)
            return True
        finally:
            self._count -= 1

    async def _sleep(
        self, key: Hashable, loop: asyncio.AbstractEventLoop, deadline: float | None
    ) -> None:
        future: asyncio.Future[None] = loop.create_future()
        futures = self._futures.setdefault(key, {})
        futures[future] = None
        # uvloop's timers count whole milliseconds, and one that fires early would spin.
        timer = None if deadline is None else loop.call_at(deadline + 0.001, _resolve, future)
        try:
            await future
        finally:
            if timer:
                timer.cancel()
            del futures[future]
            if not futures:
                del self._futures[key]

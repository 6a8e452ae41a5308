"""Staying awake between the requests of a burst.

Waking an idle core takes longer than a small put does, above all in a virtual machine.
"""

import asyncio
import math
import os
from time import perf_counter

from tensorlib._core.fill import BYTES_PER_THREAD

_SECONDS = 0.0003
_BYTES_A_SECOND = 8e9
_MOST_BYTES = 2 * BYTES_PER_THREAD  # from here on the copy takes threads, which need this core too
_REST = 50  # times as long as another process kept the core


class Linger:
    """Keeps the event loop polling for a moment when another request is likely to follow.

    That is after two requests in quick succession, and while a client fills a small file.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._until = self._resting_until = 0.0
        self._awake = False
        if len(os.sched_getaffinity(0)) == 1:
            self._resting_until = math.inf

    def served(self, began: float, now: float, filling: int) -> None:
        """``filling`` is how many bytes the client copies before its next request."""
        copying = filling / _BYTES_A_SECOND if filling < _MOST_BYTES else 0
        if (copying or began < self._until) and now > self._resting_until and not self._awake:
            self._awake = True
            self._loop.call_soon(self._poll)
        self._until = now + _SECONDS + copying

    def _poll(self) -> None:
        # With a callback pending, the loop polls its sockets without sleeping.
        began = perf_counter()
        self._awake = began < self._until
        if self._awake:
            os.sched_yield()  # to the client, if it is waiting for this very core
            if (lost := perf_counter() - began) > 2 * _SECONDS:
                # The cores are busy. A request then wakes a sleeper at once, but one who has
                # yielded waits for the end of another's turn.
                self._resting_until, self._until = began + min(_REST * lost, 1), 0.0
            self._loop.call_soon(self._poll)

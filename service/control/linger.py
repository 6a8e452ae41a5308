"""Staying awake between the requests of a burst.

Waking an idle core takes longer than a small put does, above all in a virtual machine.
"""

import asyncio
import os
from time import perf_counter

from tensorlib._core.fill import BYTES_PER_THREAD

_SECONDS = 0.0003
_BYTES_A_SECOND = 8e9
_MOST_BYTES = 2 * BYTES_PER_THREAD  # from here on the copy takes threads, which need this core too


class Linger:
    """Keeps the event loop polling for a moment when another request is likely to follow.

    That is after two requests in quick succession, and while a client fills a small file.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._until = 0.0
        self._awake = False
        self._useful = len(os.sched_getaffinity(0)) > 1

    def served(self, began: float, now: float, filling: int) -> None:
        """``filling`` is how many bytes the client copies before its next request."""
        copying = filling / _BYTES_A_SECOND if filling < _MOST_BYTES else 0
        if (copying or began < self._until) and self._useful and not self._awake:
            self._awake = True
            self._loop.call_soon(self._poll)
        self._until = now + _SECONDS + copying

    def _poll(self) -> None:
        # With a callback pending, the loop polls its sockets without sleeping.
        self._awake = perf_counter() < self._until
        if self._awake:
            os.sched_yield()  # to the client, if it is waiting for this very core
            self._loop.call_soon(self._poll)

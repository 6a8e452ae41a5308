"""Slow system calls, off the event loop."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


def _give_way() -> None:
    # On Linux a thread has its own priority. Small requests should not queue behind bulk work.
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), os.nice(0) + 5)


_threads = ThreadPoolExecutor(32, "tensorlib-bulk", _give_way)


def start(function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(_threads, function, *args)


async def in_thread(
    function: Callable[..., T], *args: Any, stop: Callable[[], object] | None = None
) -> T:
    """Cancelling waits for the thread, so that the caller's clean-up cannot close its files.

    ``stop`` is called first, to make the function return soon.
    """
    future = start(function, *args)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        if stop:
            stop()
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()
        raise

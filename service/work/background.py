"""Slow system calls, off the event loop."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


def _give_way() -> None:
    # On Linux a thread has its own priority. Small requests should not queue behind bulk work.
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), os.nice(0) + 5)


_threads = ThreadPoolExecutor(32, "tensorlib-bulk", _give_way)


def _run(future: Future[T], function: Callable[..., T], args: tuple[Any, ...]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)
            del future  # a cycle through the traceback would keep the job's files open


def start(function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
    future = Future[T]()
    # At a limit on threads, submit raises after it has queued the job, which an older thread runs.
    with suppress(RuntimeError):
        _threads.submit(_run, future, function, args)
    return asyncio.wrap_future(future)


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

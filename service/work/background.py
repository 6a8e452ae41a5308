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


class _Job(asyncio.Future[T]):
    """It cannot be cancelled, so a task that awaits it gets its `CancelledError` at the end."""

    stop: Callable[[], object] | None = None

    def cancel(self, msg: Any = None) -> bool:
        if self.stop and not self.done():
            self.stop()
        return False


def _run(job: _Job[T], function: Callable[..., T], args: tuple[Any, ...]) -> None:
    tell = job.get_loop().call_soon_threadsafe
    try:
        result = function(*args)
    except BaseException as error:
        tell(job.set_exception, error)
        del job  # a cycle through the traceback would keep the job's files open
    else:
        tell(job.set_result, result)


def start(
    function: Callable[..., T], *args: Any, stop: Callable[[], object] | None = None
) -> asyncio.Future[T]:
    job: _Job[T] = _Job()
    job.stop = stop
    # At a limit on threads, submit raises after it has queued the job, which an older thread runs.
    with suppress(RuntimeError):
        _threads.submit(_run, job, function, args)
    return job


async def in_thread(
    function: Callable[..., T], *args: Any, stop: Callable[[], object] | None = None
) -> T:
    """Cancelling waits for the thread, so that the caller's clean-up cannot close its files.

    ``stop`` is called first, to make the function return soon.
    """
    return await start(function, *args, stop=stop)

"""Helper processes, for work that would hold the GIL: parsing and encoding large structures.

There are at most two, which bounds their memory. One takes only brief jobs, so that those never
queue behind a long one. A job's module is imported there, so it should not import FastAPI.
"""

import asyncio
import ctypes
import gc
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, TypeVar

from tensorlib._core.errors import ServiceUnavailable, TensorlibError
from tensorlib._core.limits import KIB
from tensorlib._core.mapping import Mapping

from . import background

T = TypeVar("T")

BRIEF_BYTES = 256 * KIB  # a job that parses no more than this is brief
IDLE_SECONDS = 30.0

_PR_SET_PDEATHSIG = 1


class Ended(ServiceUnavailable):
    """The helper ended in the middle of a job."""

    signal = 0  # the one that ended it, if any


class _Worker:
    """One process, started when it is needed, and the queue of jobs for it."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.queued = 0
        self.wanted = asyncio.Event()  # set while jobs are queued
        self.idle: asyncio.TimerHandle | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection | None = None

    async def acquire(self) -> None:
        self.queued += 1
        if self.lock.locked():
            self.wanted.set()
        try:
            await self.lock.acquire()
        finally:
            self.queued -= 1
            if self.queued:
                self.wanted.set()
            else:
                self.wanted.clear()
        if self.idle:
            self.idle.cancel()

    def release(self) -> None:
        self.idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._retire)
        self.lock.release()

    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """On a background thread: the process inherits its low priority, and ends with it."""
        self.stop()
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                (sys.executable, "-P", "-c", f"import {__name__} as w; w.serve({os.getpid()})"),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the service
                # Arrow's own allocator reserves gigabytes ahead, which a limit takes for use.
                env=os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"},
            )

    def stop(self) -> None:
        """On return the process has no descriptor or mapping left."""
        _reap(*self._detach())

    def _retire(self) -> None:
        background.start(_reap, *self._detach())

    def _detach(self) -> tuple["subprocess.Popen[bytes] | None", Connection | None]:
        found, self._process, self._connection = (self._process, self._connection), None, None
        return found

    async def exchange(self, message: object, fds: Sequence[int]) -> tuple[str, Any]:
        assert self._process
        return await background.in_thread(self._exchange, message, fds, stop=self._process.kill)

    def _exchange(self, message: object, fds: Sequence[int]) -> tuple[str, Any]:
        assert self._process and self._connection
        try:
            self._connection.send((message, len(fds)))
            for fd in fds:
                send_handle(self._connection, fd, self._process.pid)
            reply: tuple[str, Any] = self._connection.recv()
            return reply
        except (EOFError, ConnectionError):
            status = self._process.wait()
        how = f"signal {-status}" if status < 0 else f"status {status}"
        error = Ended(
            f"the service's helper process ended with {how}; try again, and if it ran out of "
            "memory, give the service more beyond its --capacity"
        )
        error.signal = max(0, -status)
        raise error


def _reap(process: "subprocess.Popen[bytes] | None", connection: Connection | None) -> None:
    if process:
        process.kill()
        process.wait()
    if connection:
        connection.close()


@cache
def _worker(brief: bool) -> _Worker:
    return _Worker()


async def run(
    function: Callable[..., T],
    *args: Any,
    fds: Sequence[int] = (),
    brief: bool = False,
    opener: Callable[..., Awaitable[int]] | None = None,
) -> T:
    """Call a module's ``function(*fds, *args)`` in a helper, and give its result or its error.

    However this ends, even by cancelling, the job has stopped and the helper has closed its
    copies of the descriptors. Arguments and results are pickled, so large ones belong in files.
    ``opener`` answers the job's ``request_file``, and must not itself run a job.
    """
    worker = _worker(brief)
    await worker.acquire()
    try:
        if not worker.is_running():
            await background.in_thread(worker.start)
        kind, value = await worker.exchange((function, args), fds)
        while kind == "open":
            assert opener
            try:
                fd = await opener(*value)
            except TensorlibError as error:
                await worker.exchange(None, [])  # the job gives up, and the helper can stay
                kind, value = "error", error
            else:
                kind, value = await worker.exchange(None, [fd])
    except BaseException:
        await background.in_thread(worker.stop)
        raise
    finally:
        worker.release()
    if kind == "error":
        try:
            raise value
        finally:
            del value  # a cycle through the traceback would keep the caller's tensors mapped
    result: T = value
    return result


async def wanted(brief: bool) -> None:
    """Wait until a job is queued behind the one that runs."""
    await _worker(brief).wanted.wait()


# The rest runs in the helper.

_received = ExitStack()


@cache
def _service() -> Connection:
    return Connection(0)


def _receive() -> tuple[Any, list[int]]:
    message, count = _service().recv()
    fds = [recv_handle(_service()) for _ in range(count)]
    for fd in fds:
        _received.callback(os.close, fd)
    return message, fds


def request_file(*args: Any) -> int:
    """In a job: the descriptor that ``opener(*args)`` gives. It is closed when the job ends."""
    _service().send(("open", args))
    for fd in _receive()[1]:
        return fd
    raise TensorlibError("the service gave no file")


def _outcome(function: Callable[..., Any], args: Sequence[Any]) -> tuple[str, Any]:
    try:
        return "result", function(*args)
    except (TensorlibError, OSError, MemoryError) as error:
        error.__context__ = error.__cause__ = None
        return "error", error.with_traceback(None)
    except Exception:
        return "error", RuntimeError(f"a job failed in a helper process:\n{traceback.format_exc()}")


def _serve_one() -> None:
    with _received:
        (function, args), fds = _receive()
        outcome = _outcome(function, (*fds, *args))
    if Mapping.live:  # caught in a cycle, where it would hold its object
        gc.collect()
    _service().send(outcome)


def serve(parent: int) -> None:
    """A helper's life. The kernel kills it when the service dies, even in the middle of a job."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # short of memory, the kernel ends one job rather than the service
    with suppress(EOFError, ConnectionError):
        while os.getppid() == parent:
            _serve_one()

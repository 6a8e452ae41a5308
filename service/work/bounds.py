"""Limits that a job sets on its own helper process, before it decodes what a client has sent.

The kernel enforces them, so they hold inside any library. An allocation past the limit fails, and
running out of time ends the helper with `OUT_OF_TIME`.
"""

import resource
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorlib._core.limits import MIB
from tensorlib._core.memory import kernel_figure

OUT_OF_TIME = signal.SIGPROF
LEAST_SECONDS = 10.0
BYTES_PER_SECOND = 2 * MIB  # far below what any sound file is decoded at


@contextmanager
def bounded(memory: int) -> Iterator[Callable[[int], None]]:
    """Allow so many more bytes of private memory, and processor time that follows the work.

    It gives a function that takes the bytes of work that are known so far.
    """
    start, before = time.process_time(), resource.getrlimit(resource.RLIMIT_DATA)

    def allow(nbytes: int) -> None:
        left = start + LEAST_SECONDS + nbytes / BYTES_PER_SECOND - time.process_time()
        signal.setitimer(signal.ITIMER_PROF, max(left, 0.001))

    most = kernel_figure("/proc/self/status", "VmData") + memory
    if before[0] != resource.RLIM_INFINITY:
        most = min(most, before[0])
    resource.setrlimit(resource.RLIMIT_DATA, (most, before[1]))
    allow(0)
    try:
        yield allow
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, before)

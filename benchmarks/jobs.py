"""Which systems do which work, and how they take turns."""

import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from . import service, take, timing, transfer, work
from .systems import PYTHON, SMALL_PAGES, C
from .timing import FRAME, KIB, MIB
from .worker import Worker

OURS = (C, PYTHON)
SERVICES = ("Plasma", "Vineyard")
LIGHTER = ("SharedArray", "`shared_memory`", "LMDB", "`.npy` file", "System calls")
THREADS = ("Plasma; threads", "Vineyard; threads")  # Arrow uses them from 1 MiB up
ALL = (*OURS, *SERVICES, *LIGHTER)
LARGE = (*ALL, SMALL_PAGES, "Private memory")


class Job(NamedTuple):
    function: Callable
    systems: tuple[str, ...]
    rounds: int
    arguments: tuple = ()


JOBS = {
    "get 4 KiB": Job(work.get, ALL, 5),
    "get 1 GiB": Job(work.get_large, OURS, 3),
    "get 1,000 names": Job(work.get_many, ALL, 3),
    "get a dict": Job(work.get_dict, ALL, 3),
    "get 256 MiB": Job(work.get_and_read, LARGE, 3),
    "handles": Job(work.handles, OURS, 3),
    "poll": Job(work.poll, (*OURS, *SERVICES, "LMDB", "System calls"), 3),
    "slices": Job(work.slices, (*OURS, "torch", "NumPy"), 5),
    "put 4 KiB": Job(work.put, ALL, 5, (4 * KIB,)),
    "put 1 MiB": Job(work.put, (*LARGE, *THREADS), 5, (MIB,)),
    "put a frame": Job(work.put, (*LARGE, *THREADS), 5, (FRAME,)),
    "put 256 MiB": Job(work.put, (*LARGE, *THREADS), 3, (256 * MIB,)),
    "first put": Job(work.first_put, (*ALL, *THREADS, SMALL_PAGES), 7),
    "draft": Job(work.draft, OURS, 3),
    "links": Job(work.links, OURS, 3),
    # The blocks of `shared_memory` are in no folder, so those of forked writers would be left.
    "writers": Job(work.writers, tuple(name for name in ALL if name != "`shared_memory`"), 3),
    "queue": Job(
        transfer.queue,
        (*OURS, SMALL_PAGES, "`multiprocessing.Queue`", "`torch.multiprocessing`"),
        3,
    ),
    "load": Job(transfer.load, (C, SMALL_PAGES, "`numpy.fromfile`"), 3),
    "download": Job(transfer.download, (C, SMALL_PAGES, "`http.server`", "bare `sendfile`"), 3),
    "descriptor": Job(transfer.descriptor, (C, "an empty route"), 3),
    "take": Job(take.rows, (C,), 3),
    "import": Job(transfer.importing, (*OURS, "`import numpy`"), 3),
    "service readers": Job(service.readers, (C,), 1),
    "service life": Job(service.life, (C,), 1),
    "service beside": Job(service.beside_a_large_put, (C,), 1),
    "service scale": Job(service.scale, (C,), 1),
}


def measure(job, peers_python, rounds=None):
    """For each figure of a job and each system, the value in each round.

    The systems take turns, and each round begins with another, so that neither a busy moment nor
    a place in the order favours one. A job that has a single figure calls it "time".
    """
    figures = {}
    with ExitStack() as stack:
        workers = []
        for system in job.systems:
            python = peers_python if system.startswith(SERVICES) else sys.executable
            workers.append((system, stack.enter_context(Worker(python, pure=system == PYTHON))))
        for _, worker in workers:
            worker.call(timing.cores)  # so that none is still starting while another is timed
        for _ in range(rounds or job.rounds):
            for system, worker in workers:
                found = worker.call(job.function, system, *job.arguments)
                for name, value in (found if isinstance(found, dict) else {"time": found}).items():
                    figures.setdefault(name, {}).setdefault(system, []).append(value)
            workers.append(workers.pop(0))
    return figures


def medians(rounds):
    """Each system's middle round. Of its variants, the quickest counts."""
    found = {}
    for variant, values in rounds.items():
        system, value = variant.partition(";")[0], statistics.median(values)
        found[system] = min(value, found.get(system, value))
    return found

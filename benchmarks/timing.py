"""The data and the clocks that every benchmark uses. It also runs in the peers' environment."""

import multiprocessing
import os
import statistics
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
FRAME = 1080 * 1920 * 3
FORK = multiprocessing.get_context("fork")


def cores():
    return len(os.sched_getaffinity(0))


def data(nbytes):
    block = np.random.default_rng(0).integers(0, 256, min(nbytes, 16 * MIB), dtype=np.uint8)
    array = np.tile(block, nbytes // block.size)
    return array.reshape(1080, 1920, 3) if nbytes == FRAME else array


def read_all(array):
    return array.view(np.uint64).max()


def timed(call):
    began = perf_counter()
    call()
    return perf_counter() - began


def median_of(sample, seconds=0.4, least=7):
    """The median of what ``sample`` returns, after a warm-up."""
    for _ in range(3):
        sample()
    samples, end = [], perf_counter() + seconds
    while len(samples) < least or perf_counter() < end:
        samples.append(sample())
    return np.median(samples, axis=0).tolist()


def medians_of(sample, *names):
    """For a ``sample`` that returns a time for each name."""
    return dict(zip(names, median_of(sample, seconds=0.15, least=3), strict=True))


def time_of(call, **options):
    return median_of(partial(timed, call), **options)


def in_turns(seconds=0.1, least=7, **calls):
    """Each call's median time. They alternate, so that their ratios can be trusted."""
    times = {name: [] for name in calls}
    for _ in range(3):
        for call in calls.values():
            call()
    end = perf_counter() + seconds * len(calls)
    while least > 0 or perf_counter() < end:
        least -= 1
        for name, call in calls.items():
            times[name].append(timed(call))
    return {name: statistics.median(each) for name, each in times.items()}


def in_processes(count, function):
    """Run a function in several processes at once. It gets a barrier that they share."""
    barrier, results = FORK.Barrier(count, timeout=60), FORK.SimpleQueue()
    workers = [FORK.Process(target=lambda: results.put(function(barrier))) for _ in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()  # the results are small enough to wait in the pipe
    assert not any(worker.exitcode for worker in workers)
    return [results.get() for _ in workers]


def cpu_share(pid, during):
    def used():
        return sum(
            int(path.read_text().split()[0])
            for path in Path(f"/proc/{pid}/task").glob("*/schedstat")
        )

    before = used()
    seconds = timed(during)
    return (used() - before) / 1e9 / seconds

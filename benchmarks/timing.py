"""The data and the clocks that every benchmark uses. It also runs in the peers' environment."""

import multiprocessing
import statistics
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
FRAME = 1080 * 1920 * 3
FORK = multiprocessing.get_context("fork")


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
    return statistics.median(samples)


def time_of(call, **options):
    return median_of(partial(timed, call), **options)


def cpu_share(pid, during):
    def used():
        return sum(
            int(path.read_text().split()[0])
            for path in Path(f"/proc/{pid}/task").glob("*/schedstat")
        )

    before = used()
    seconds = timed(during)
    return (used() - before) / 1e9 / seconds

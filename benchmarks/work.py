"""The work that every system does. Each measurement is a process, given a job and a system."""

import json
import mmap
import os
import statistics
import sys
import tempfile
from functools import partial
from time import perf_counter

import numpy as np

from .systems import SYSTEMS
from .timing import FRAME, GIB, KIB, MIB, data, median_of, read_all, time_of, timed


def get(make, nbytes):
    with make() as system:
        key = system.put(data(nbytes))
        return time_of(lambda: system.get(key)[0])


def put(make, nbytes, whole_loop=False):
    array = data(nbytes)

    def sample():
        began = perf_counter()
        key = system.put(array)
        took = perf_counter() - began
        assert system.get(key).flat[-1] == array.flat[-1]
        system.delete(key)
        return perf_counter() - began if whole_loop else took

    with make() as system:
        return median_of(sample)


def first_put(make):
    array, times = data(FRAME), []
    for _ in range(3):
        with make() as system:
            times.append(timed(partial(system.put, array)))
    return statistics.median(times)


def get_and_read(make):
    with make() as system:
        key = system.put(data(256 * MIB))
        return time_of(lambda: read_all(system.get(key)))


def get_many(make):
    with make() as system:
        keys = system.put_many([data(16 * KIB) for _ in range(1000)])
        assert len(system.get_many(keys)) == 1000
        return time_of(lambda: system.get_many(keys))


def latest(make):
    with make() as system:
        tensor = system.store.get(system.put(data(4 * KIB)))
        return time_of(lambda: [tensor.latest() for _ in range(100)]) / 100


def memcpy(nbytes):
    source, target = data(nbytes), data(nbytes)
    return time_of(lambda: np.copyto(target, source))


def read_private():
    return time_of(partial(read_all, data(256 * MIB)))


def bare_map():
    def once():
        fd = os.open(file.name, os.O_RDONLY)
        with mmap.mmap(fd, 4 * KIB, prot=mmap.PROT_READ) as memory:
            os.close(fd)
            return memory[0]

    with tempfile.NamedTemporaryFile(dir="/dev/shm", buffering=0) as file:
        file.write(bytes(4 * KIB))
        return time_of(once)


PUT_SIZES = {"4 KiB": 4 * KIB, "1 MiB": MIB, "frame": FRAME, "256 MiB": 256 * MIB}
JOBS = {
    "get 4 KiB": partial(get, nbytes=4 * KIB),
    "get 1 GiB": partial(get, nbytes=GIB),
    **{f"put {label}": partial(put, nbytes=size) for label, size in PUT_SIZES.items()},
    **{
        f"loop {label}": partial(put, nbytes=size, whole_loop=True)
        for label, size in PUT_SIZES.items()
    },
    "first put": first_put,
    "read": get_and_read,
    "bundle": get_many,
    "latest": latest,
}
BARE = {
    "get 4 KiB": bare_map,
    **{f"put {label}": partial(memcpy, size) for label, size in PUT_SIZES.items()},
    "read": read_private,
}


def measure(job, system):
    if job in JOBS:
        return BARE[job]() if system == "bare" else JOBS[job](SYSTEMS[system])
    from . import service, transfer

    return (transfer.JOBS | service.JOBS)[job](system)


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))

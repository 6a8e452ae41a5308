"""What the scenarios stand on. It needs only NumPy, as it also runs beside the real Plasma."""

import collections
import os
import time
import traceback
from contextlib import contextmanager

import numpy as np

SCENARIOS = {}


class World:
    """An empty store, with two clients."""

    def __init__(self, plasma, socket):
        self.plasma, self.socket = plasma, socket
        self.new_id = plasma.ObjectID.from_random
        self.clients = []
        self.a, self.b = self.connect(), self.connect()
        until(lambda: self.a.delete(list(self.a.list())) or not self.a.list())

    def connect(self):
        self.clients.append(self.plasma.connect(self.socket))
        return self.clients[-1]

    def either(self, *, ours, real):
        return real if self.plasma.__name__ == "pyarrow.plasma" else ours

    def close(self):
        for client in self.clients:
            client.disconnect()


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


@contextmanager
def raises(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"{kind.__name__} was not raised")


def until(condition):
    deadline = time.monotonic() + 15
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_shared(address):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= address < end:
                return "/dev/shm/" in line
    return False


def in_child(work):
    """Fork, and give the child's id."""
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def described(value):
    """Equal only if types are too."""
    kind = type(value)
    if isinstance(value, np.ndarray):
        return kind, value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return kind, [(described(key), described(item)) for key, item in value.items()]
    if kind in (list, tuple, set, collections.deque):
        return kind, [described(item) for item in value]
    return kind, value


def run(name, plasma, socket):
    world = World(plasma, socket)
    try:
        SCENARIOS[name](world)
    finally:
        world.close()

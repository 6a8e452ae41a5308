"""Queues, files, HTTP and importing, each beside what people use today."""

import json
import multiprocessing
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

import numpy as np

from .systems import SYSTEMS, System, Tensorlib, until_up
from .timing import FRAME, GIB, KIB, MIB, data, time_of, timed

BATCHES, FRAMES = 6, 40
EMPTY_APP = """
import sys, fastapi, uvicorn
app = fastapi.FastAPI()
@app.get("/")
async def empty():
    return fastapi.Response()
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=False, server_header=False)
"""


def consume(frames, done, expected):
    for _ in range(BATCHES):
        for _ in range(FRAMES):
            assert np.asarray(frames.get())[-1, -1, -1] == expected
        done.send(None)


def frames_through(frames, context, convert):
    """Seconds a frame, from a NumPy array in one process to an array in another."""
    frame, (ours, theirs) = data(FRAME), context.Pipe()
    consumer = context.Process(target=consume, args=(frames, theirs, frame[-1, -1, -1]))
    consumer.start()

    def batch():
        for _ in range(FRAMES):
            frames.put(convert(frame))
        ours.recv()

    times = [timed(batch) / FRAMES for _ in range(BATCHES)]
    consumer.join()
    return statistics.median(times[1:])


def queue(system):
    context = multiprocessing.get_context("fork")
    if system == "multiprocessing.Queue":
        return frames_through(context.Queue(8), context, np.asarray)
    if system == "torch.multiprocessing":
        import torch.multiprocessing

        return frames_through(context.Queue(8), context, torch.from_numpy)
    with SYSTEMS[system]() as ours:
        return frames_through(ours.store.queue("frames", maxsize=8), context, np.asarray)


def load(system):
    from safetensors.numpy import save_file

    def once():
        if system == "numpy.fromfile":
            began = perf_counter()
            array = np.fromfile(path, np.uint8)
            return perf_counter() - began, array.size
        with stores.pop() as ours:  # a new store each time, so that no file is reused
            return timed(lambda: ours.store.load("a", path)), ours.store.info("a").nbytes

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        # Started first, so that a load, like NumPy's read, follows the last one's freeing at once.
        # A virtual machine may hand idle memory to its host, and then it is ten times as slow.
        stores = [stack.enter_context(SYSTEMS[system]()) for _ in range(6) if system in SYSTEMS]
        path = f"{folder}/model.safetensors"
        save_file({f"w{i}": data(16 * MIB) for i in range(64)}, path)
        with open(path, "rb") as file:
            os.fsync(file.fileno())
        times, sizes = zip(*(once() for _ in range(6)), strict=True)
    assert min(sizes) >= GIB
    return statistics.median(times[1:])


class Client:
    """As little HTTP as will do, so that the server's time is what is measured."""

    def __init__(self, port, path, token=""):
        headers = f"Host: 127.0.0.1\r\nAuthorization: Bearer {token}\r\n"
        self.request = f"GET {path} HTTP/1.1\r\n{headers}\r\n".encode()
        self.port, self.buffer, self.socket = port, bytearray(MIB), None
        until_up(self.get)

    def get(self):
        self.socket = self.socket or socket.create_connection(("127.0.0.1", self.port))
        self.socket.sendall(self.request)
        head, _, body = self.socket.recv(4 * KIB).partition(b"\r\n\r\n")
        assert head[9:12] == b"200", head
        left = int(re.search(rb"(?i)content-length: (\d+)", head)[1]) - len(body)
        while left:
            left -= self.socket.recv_into(self.buffer)
        if head.startswith(b"HTTP/1.0"):
            self.socket.close()
            self.socket = None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def client_of(ours, path):
    url = json.loads(Path(ours.path, "store.json").read_text())["url"]
    return Client(int(url.rpartition(":")[2]), path, Path(ours.path, "token").read_text())


def over_http(system, value, path):
    with Tensorlib(*["--no-huge-pages"] * (system == "small pages"), http=True) as ours:
        ours.put(value)
        return time_of(client_of(ours, path).get, seconds=1)


def download(system):
    if system != "http.server":
        return over_http(system, data(256 * MIB), "/v1/data/a")
    with System() as other:
        np.save(f"{other.folder}/a.npy", data(256 * MIB))
        port = free_port()
        other.daemon(
            sys.executable, "-m", "http.server", "--bind", "127.0.0.1", port, cwd=other.folder
        )
        return time_of(Client(port, "/a.npy").get, seconds=1)


def descriptor(system):
    if system != "empty route":
        return over_http(system, data(FRAME), "/v1/tensors/a?slice=100:900:2,::4")
    with System() as other:
        port = free_port()
        other.daemon(sys.executable, "-c", EMPTY_APP, port)
        return time_of(Client(port, "/").get, seconds=1)


def importing(system):
    module = system.removeprefix("import ")
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9)
    )


JOBS = {
    "queue": queue,
    "load": load,
    "download": download,
    "descriptor": descriptor,
    "import": importing,
}

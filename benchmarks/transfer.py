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
from functools import cache
from pathlib import Path
from time import perf_counter

import numpy as np

from .systems import SYSTEMS, System, until_up
from .timing import FRAME, GIB, KIB, MIB, data, time_of, timed

BATCHES, FRAMES = 6, 20
EMPTY_APP = """
import sys, fastapi, uvicorn
app = fastapi.FastAPI()
@app.get("/")
async def empty():
    return fastapi.Response()
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=False, server_header=False)
"""
# The least that a server can do to send a file.
SENDFILE = """
import os, socket, sys
connection, _ = socket.create_server(("127.0.0.1", int(sys.argv[1]))).accept()
head = b"HTTP/1.1 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n" % os.path.getsize("a.npy")
with open("a.npy", "rb") as file:
    while connection.recv(4096):
        connection.sendall(head)
        file.seek(0)
        connection.sendfile(file)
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
    if system == "`multiprocessing.Queue`":
        return frames_through(context.Queue(8), context, np.asarray)
    if system == "`torch.multiprocessing`":
        import torch.multiprocessing

        return frames_through(context.Queue(8), context, torch.from_numpy)
    with SYSTEMS[system]() as ours:
        return frames_through(ours.store.queue("frames", maxsize=8), context, np.asarray)


@cache
def folder_with_model():
    from safetensors.numpy import save_file

    folder, weights = tempfile.TemporaryDirectory(), data(16 * MIB)
    save_file({f"w{i}": weights for i in range(64)}, f"{folder.name}/model.safetensors")
    with open(f"{folder.name}/model.safetensors", "rb") as file:
        os.fsync(file.fileno())
    return folder


def load(system):
    def once():
        if system not in SYSTEMS:
            began = perf_counter()
            array = np.fromfile(path, np.uint8)
            return perf_counter() - began, array.size
        with stores.pop() as ours:  # a new store each time, so that no file is reused
            return timed(lambda: ours.store.load("a", path)), ours.store.info("a").nbytes

    path = f"{folder_with_model().name}/model.safetensors"
    with ExitStack() as stack:
        # Started first, so that a load, like NumPy's read, follows the last one's freeing at once.
        # A virtual machine may hand idle memory to its host, and then it is ten times as slow.
        stores = [stack.enter_context(SYSTEMS[system]()) for _ in range(4) if system in SYSTEMS]
        times, sizes = zip(*(once() for _ in range(4)), strict=True)
    assert min(sizes) >= GIB
    return statistics.median(times[1:])


class Client:
    """As little HTTP as will do, so that the server's time is what is measured."""

    def __init__(self, port, path, token=""):
        self.headers = f"Host: 127.0.0.1\r\nAuthorization: Bearer {token}\r\n"
        self.request = self.request_for(path)
        self.port, self.buffer, self.socket = port, bytearray(MIB), None
        until_up(self.get)

    def request_for(self, path):
        return f"GET {path} HTTP/1.1\r\n{self.headers}\r\n".encode()

    def get(self, request=None, keep=False):
        """Read a whole reply. Unless it is to be kept, all but its beginning is thrown away."""
        self.socket = self.socket or socket.create_connection(("127.0.0.1", self.port))
        self.socket.sendall(request or self.request)
        head, _, body = self.socket.recv(4 * KIB).partition(b"\r\n\r\n")
        assert head[9:12] == b"200", head
        left = int(re.search(rb"(?i)content-length: (\d+)", head)[1]) - len(body)
        while left:
            left -= (size := self.socket.recv_into(self.buffer))
            assert size, "the reply was cut short"
            if keep:
                body += self.buffer[:size]
        if head.startswith(b"HTTP/1.0"):
            self.socket.close()
            self.socket = None
        return body


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def client_of(ours, path):
    url = json.loads(Path(ours.path, "store.json").read_text())["url"]
    return Client(int(url.rpartition(":")[2]), path, Path(ours.path, "token").read_text())


def over_http(system, value, path):
    with SYSTEMS[system](http=True) as ours:
        ours.put(value)
        return time_of(client_of(ours, path).get, least=5)


def download(system):
    if system in SYSTEMS:
        return over_http(system, data(256 * MIB), "/v1/data/a")
    server = ("-c", SENDFILE) if "sendfile" in system else ("-m", "http.server", "-b", "127.0.0.1")
    with System() as other:
        np.save(f"{other.folder}/a.npy", data(256 * MIB))
        port = free_port()
        other.daemon(sys.executable, *server, port, cwd=other.folder)
        return time_of(Client(port, "/a.npy").get, least=5)


def descriptor(system):
    if system in SYSTEMS:
        return over_http(system, data(FRAME), "/v1/tensors/a?slice=100:900:2,::4")
    with System() as other:
        port = free_port()
        other.daemon(sys.executable, "-c", EMPTY_APP, port)
        return time_of(Client(port, "/").get)


def importing(system):
    module = "tensorlib" if system in SYSTEMS else "numpy"
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)
    )

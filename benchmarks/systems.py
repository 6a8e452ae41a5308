"""Each store behind the same few calls, used in its fastest way.

This also runs in the peers' own environment, so nothing is imported until it is needed.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

import numpy as np

CAPACITY = 3 << 30


def until_up(connect):
    deadline = time.monotonic() + 30
    while True:
        try:
            return connect()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.002)


class System(ExitStack):
    def __init__(self):
        super().__init__()
        self.folder = self.enter_context(
            tempfile.TemporaryDirectory(dir="/dev/shm", prefix="bench-")
        )

    def daemon(self, *command, **options):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen([str(part) for part in command], **quiet, **options)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def get_many(self, keys):
        return [self.get(key) for key in keys]

    def put_many(self, arrays):
        return [self.put(array) for array in arrays]


class Tensorlib(System):
    def __init__(self, *options, http=False):
        super().__init__()
        self.path = f"{self.folder}/store"
        self.options = (*options, *(("--port", 0) if http else ("--no-http",)))
        self.start()

    def start(self):
        import tensorlib

        serve = (sys.executable, "-P", "-m", "tensorlib_service", "serve", "--store", self.path)
        self.process = self.daemon(*serve, *self.options)
        self.store = until_up(lambda: tensorlib.connect(self.path, timeout=60))
        self.store.stats()

    def put(self, array):
        self.store.put("a", array)
        return "a"

    def get(self, key):
        return self.store.get(key).numpy()

    def delete(self, key):
        self.store.delete(key)

    def put_many(self, arrays):
        return self.put({f"layer.{i}.weight": array for i, array in enumerate(arrays)})

    get_many = get


class Plasma(System):
    def __init__(self, threads):
        import pyarrow
        from pyarrow import plasma

        super().__init__()
        self.arrow, self.plasma, self.threads = pyarrow, plasma, threads
        server = os.path.join(pyarrow.__path__[0], "plasma-store-server")
        socket = f"{self.folder}/plasma"
        self.daemon(server, "-s", socket, "-m", CAPACITY)
        until_up(lambda: os.stat(socket))
        self.client = plasma.connect(socket)

    def put(self, array):
        arrow, key = self.arrow, self.plasma.ObjectID(os.urandom(20))
        tensor = arrow.Tensor.from_numpy(array)
        writer = arrow.FixedSizeBufferWriter(
            self.client.create(key, arrow.ipc.get_tensor_size(tensor))
        )
        if self.threads > 1:
            writer.set_memcopy_threads(self.threads)
        arrow.ipc.write_tensor(tensor, writer)
        self.client.seal(key)
        return key

    def get(self, key):
        (buffer,) = self.client.get_buffers([key])
        return self.arrow.ipc.read_tensor(self.arrow.BufferReader(buffer)).to_numpy()

    def get_many(self, keys):
        read, reader = self.arrow.ipc.read_tensor, self.arrow.BufferReader
        return [read(reader(buffer)).to_numpy() for buffer in self.client.get_buffers(keys)]

    def delete(self, key):
        self.client.delete([key])


class Vineyard(System):
    def __init__(self):
        import vineyard

        super().__init__()
        server = os.path.join(vineyard.__path__[0], "bdist", "vineyardd")
        socket = f"{self.folder}/vineyard"
        self.daemon(server, f"--socket={socket}", "--meta=local", "--norpc", f"--size={CAPACITY}")
        until_up(lambda: os.stat(socket))
        client = vineyard.connect(socket)
        self.put, self.get, self.delete = client.put, client.get, client.delete


class SharedMemory(System):
    """It has no shapes or dtypes, so the key carries them."""

    def __init__(self):
        from multiprocessing import shared_memory

        super().__init__()
        self.open = shared_memory.SharedMemory
        self.names = set()
        self.callback(lambda: [self.delete((name,)) for name in list(self.names)])

    def put(self, array):
        memory = self.open(create=True, size=array.nbytes)
        np.ndarray(array.shape, array.dtype, memory.buf)[...] = array
        self.names.add(memory.name)
        return memory.name, array.shape, array.dtype

    def get(self, key):
        self.last = self.open(key[0])  # an array is valid only until the next get closes this
        return np.ndarray(key[1], key[2], self.last.buf)

    def delete(self, key):
        self.last = None
        self.names.discard(key[0])
        self.open(key[0]).unlink()


SYSTEMS = {
    "tensorlib": Tensorlib,
    "small pages": lambda: Tensorlib("--no-huge-pages"),
    "plasma": lambda: Plasma(1),
    "plasma, threads": lambda: Plasma(os.cpu_count()),
    "vineyard": Vineyard,
    "shared_memory": SharedMemory,
}

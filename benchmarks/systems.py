"""Each store behind the same few calls, used in its fastest way.

This also runs in the peers' own environment, so nothing is imported until it is needed.
"""

import mmap
import os
import pickle
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import pairwise

import numpy as np

from .timing import cores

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
    """`put` gives a key, `get` a NumPy array over shared memory, and `copy` a private one."""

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

    def connect(self):
        """Apart from starting, so that each of several forked writers can have a connection."""

    def get_many(self, keys):
        return [self.get(key) for key in keys]

    def let_go(self):
        """For a system whose memory is not held by its arrays."""

    def copy(self, key):
        return np.array(self.get(key))

    def copy_many(self, keys):
        return [self.copy(key) for key in keys]

    def put_dict(self, arrays):
        """As one pickle with its buffers out of band, which beats Plasma's own serializer."""
        buffers = []
        head = pickle.dumps(arrays, 5, buffer_callback=buffers.append)
        ends = np.cumsum([0, *(buffer.raw().nbytes for buffer in buffers)]).tolist()
        parts = (*buffers, pickle.dumps((head, ends)), ends[-1].to_bytes(8, "little"))
        return self.put(np.frombuffer(b"".join(parts), np.uint8))

    def get_dict(self, key):
        whole = self.get(key).data
        head, ends = pickle.loads(whole[int.from_bytes(whole[-8:], "little") :])
        return pickle.loads(head, buffers=[whole[start:end] for start, end in pairwise(ends)])


class Batched(System):
    """Its `get_many` is one request or one transaction, so its copies are made from that."""

    def copy_many(self, keys):
        return [array.copy() for array in self.get_many(keys)]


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

    def put(self, array, name="a"):
        self.store.put(name, array)
        return name

    def get(self, key):
        return self.store.get(key).numpy()

    def copy(self, key):
        return self.store.get(key, copy=True).numpy()

    def delete(self, key):
        self.store.delete(key)

    def poller(self, key):
        """A function that finds out whether there is a newer value."""
        return self.store.get(key).latest

    put_dict, get_dict = put, get


class ArrowTensors(Batched):
    """A store of bytes, in which Arrow's format for tensors gives each its shape and dtype."""

    def __init__(self, threads):
        import pyarrow

        super().__init__()
        self.arrow, self.threads, self.socket = pyarrow, threads, f"{self.folder}/socket"
        self.read = pyarrow.ipc.read_tensor

    def write(self, tensor, buffer):
        writer = self.arrow.FixedSizeBufferWriter(buffer)
        if self.threads > 1:
            writer.set_memcopy_threads(self.threads)
        self.arrow.ipc.write_tensor(tensor, writer)


class Plasma(ArrowTensors):
    def __init__(self, threads=1):
        from pyarrow import plasma

        super().__init__(threads)
        self.plasma = plasma
        server = os.path.join(self.arrow.__path__[0], "plasma-store-server")
        self.daemon(server, "-s", self.socket, "-m", CAPACITY)

    def connect(self):
        until_up(lambda: os.stat(self.socket))
        self.client = self.plasma.connect(self.socket)

    def put(self, array, name="a"):
        key = self.plasma.ObjectID(name.encode().ljust(20))
        tensor = self.arrow.Tensor.from_numpy(array)
        self.write(tensor, self.client.create(key, self.arrow.ipc.get_tensor_size(tensor)))
        self.client.seal(key)
        return key

    def get(self, key):
        return self.read(self.client.get_buffers([key])[0]).to_numpy()

    def get_many(self, keys):
        return [self.read(buffer).to_numpy() for buffer in self.client.get_buffers(keys)]

    def delete(self, key):
        self.client.delete([key])

    def poller(self, key):
        return partial(self.client.contains, self.plasma.ObjectID(b"next".ljust(20)))


class Vineyard(ArrowTensors):
    """Through blobs, which are quicker than its `put` and `get` of an array."""

    def __init__(self, threads=1):
        import vineyard

        super().__init__(threads)
        self.vineyard = vineyard
        server = os.path.join(vineyard.__path__[0], "bdist", "vineyardd")
        # By default it would look for etcd, and listen on port 9600 of every interface.
        options = (f"--socket={self.socket}", "--meta=local", "--norpc", f"--size={CAPACITY}")
        self.daemon(server, *options)

    def connect(self):
        until_up(lambda: os.stat(self.socket))
        # Given no folder, it would also connect to any host that /var/run's settings name.
        self.outer = self.vineyard.connect(self.socket, config=self.folder)
        self.client = self.outer.ipc_client
        self.delete = self.client.delete

    def put(self, array, name=None):
        tensor = self.arrow.Tensor.from_numpy(array)
        blob = self.client.create_blob(self.arrow.ipc.get_tensor_size(tensor))
        self.write(tensor, self.arrow.py_buffer(blob))
        return blob.seal(self.outer).id

    def get(self, key):
        return self.read(self.arrow.py_buffer(self.client.get_blob(key))).to_numpy()

    def get_many(self, keys):
        blobs = self.client.get_blobs(keys)
        return [self.read(self.arrow.py_buffer(blob)).to_numpy() for blob in blobs]

    def poller(self, key):
        return partial(self.client.exists, self.vineyard.ObjectID(int(key) + 1))


class SharedArray(System):
    def __init__(self):
        import SharedArray

        super().__init__()
        self.create, self.get = SharedArray.create, SharedArray.attach
        self.delete = SharedArray.delete

    def put(self, array, name="a"):
        key = f"file://{self.folder}/{name}"
        self.create(key, array.shape, array.dtype)[...] = array
        return key


class Npy(System):
    get = staticmethod(partial(np.load, mmap_mode="r"))
    copy, delete = staticmethod(np.load), staticmethod(os.unlink)

    def put(self, array, name="a"):
        key = f"{self.folder}/{name}.npy"
        np.save(key, array)
        return key


# The rest keep bare bytes, so their keys carry the shape and the dtype.


class SharedMemory(System):
    def __init__(self):
        from multiprocessing import shared_memory

        super().__init__()
        self.open = shared_memory.SharedMemory
        self.names = set()
        self.callback(lambda: [self.delete((name,)) for name in list(self.names)])

    def put(self, array, name=None):
        memory = self.open(create=True, size=array.nbytes)
        np.ndarray(array.shape, array.dtype, memory.buf)[...] = array
        self.names.add(memory.name)
        return memory.name, array.shape, array.dtype

    def get(self, key):
        self.last = self.open(key[0])  # an array is valid only until the next get closes this
        return np.ndarray(key[1], key[2], self.last.buf)

    def get_many(self, keys):
        self.last = [self.open(key[0]) for key in keys]
        pairs = zip(keys, self.last, strict=True)
        return [np.ndarray(key[1], key[2], memory.buf) for key, memory in pairs]

    def let_go(self):
        self.last = None

    def delete(self, key):
        self.let_go()
        self.names.discard(key[0])
        self.open(key[0]).unlink()


class Lmdb(Batched):
    """Its arrays are read just after their transaction ends, which is safe with no other writer."""

    def connect(self):
        import lmdb

        options = {"sync": False, "metasync": False, "writemap": True, "max_spare_txns": 1}
        self.begin = self.enter_context(lmdb.open(self.folder, CAPACITY, **options)).begin

    def put(self, array, name="a"):
        key = name.encode()
        with self.begin(write=True) as transaction:
            transaction.put(key, array)
        return key, array.shape, array.dtype

    def get(self, key):
        with self.begin(buffers=True) as transaction:
            return np.ndarray(key[1], key[2], transaction.get(key[0]))

    def get_many(self, keys):
        with self.begin(buffers=True) as transaction:
            return [np.ndarray(key[1], key[2], transaction.get(key[0])) for key in keys]

    def delete(self, key):
        with self.begin(write=True) as transaction:
            transaction.delete(key[0])

    def poller(self, key):
        return lambda: self.begin().id()


class SystemCalls(System):
    def put(self, array, name="a"):
        path = f"{self.folder}/{name}"
        fd = os.open(path, os.O_WRONLY | os.O_CREAT)
        os.write(fd, array)
        os.close(fd)
        return path, array.shape, array.dtype, array.nbytes

    def get(self, key):
        fd = os.open(key[0], os.O_RDONLY)
        memory = mmap.mmap(fd, key[3], prot=mmap.PROT_READ)
        os.close(fd)
        return np.ndarray(key[1], key[2], memory)

    def copy(self, key):
        array, fd = np.empty(key[1], key[2]), os.open(key[0], os.O_RDONLY)
        os.readv(fd, [array])
        os.close(fd)
        return array

    def delete(self, key):
        os.unlink(key[0])

    def poller(self, key):
        return partial(os.stat, key[0])


class PrivateMemory(System):
    """Nothing is shared. A put is one thread's `memcpy` into memory that it has written before."""

    array = None

    def put(self, array, name=None):
        if self.array is None:
            self.array = np.empty_like(array)
        np.copyto(self.array, array)

    def get(self, key):
        return self.array

    def delete(self, key):
        pass


# What follows a semicolon names a variant. Of a system's variants, the quickest counts.
C, PYTHON, SMALL_PAGES = "tensorlib", "Python path", "Huge pages off"
SYSTEMS = {
    C: Tensorlib,
    PYTHON: Tensorlib,  # in a worker that has TENSORLIB_PURE=1
    SMALL_PAGES: partial(Tensorlib, "--no-huge-pages"),
    "Plasma": Plasma,
    "Plasma; threads": partial(Plasma, cores()),
    "Vineyard": Vineyard,
    "Vineyard; threads": partial(Vineyard, cores()),
    "SharedArray": SharedArray,
    "`shared_memory`": SharedMemory,
    "LMDB": Lmdb,
    "`.npy` file": Npy,
    "System calls": SystemCalls,
    "Private memory": PrivateMemory,
}

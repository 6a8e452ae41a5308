"""The interface of `pyarrow.plasma`, as pyarrow 11 had it, over a tensorlib store.

**`PlasmaClient.get` unpickles**, so it trusts every process that can write to the store.
docs/guides/plasma.md lists what differs from Plasma.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pyarrow import Buffer as PlasmaBuffer

import tensorlib as tl

from ._plasma.client import PlasmaClient
from ._plasma.command import ask
from ._plasma.names import (
    ObjectID,
    ObjectNotAvailable,
    PlasmaObjectExists,
    PlasmaObjectNotFound,
    PlasmaStoreFull,
)

__all__ = [
    "ObjectID",
    "ObjectNotAvailable",
    "PlasmaBuffer",
    "PlasmaClient",
    "PlasmaObjectExists",
    "PlasmaObjectNotFound",
    "PlasmaStoreFull",
    "connect",
    "start_plasma_store",
]


def connect(store_socket_name: str | os.PathLike[str], num_retries: int = -1) -> PlasmaClient:
    """Connect to a store that this user started with `plasma_store` or `start_plasma_store`.

    Args:
        store_socket_name: The path that the store was given with `-s`.
        num_retries: For how many tenths of a second to wait for it; -1 stands for 80.

    Raises:
        ServiceUnavailable: No store listens there. It is an `OSError`.
        AccessDenied: Another user runs the store. It is an `OSError`.
    """
    path = os.fspath(store_socket_name)
    end = time.monotonic() + (80 if num_retries < 0 else num_retries) / 10
    while (answer := ask(path)) is None:
        if time.monotonic() >= end:
            raise tl.ServiceUnavailable(
                f"no store listens at {path!r}; start one with `plasma_store -m BYTES -s SOCKET`"
            )
        time.sleep(0.02)
    directory, capacity = answer
    return PlasmaClient(path, tl.connect(directory), capacity)


@contextmanager
def start_plasma_store(
    plasma_store_memory: int,
    use_valgrind: bool = False,
    use_profiler: bool = False,
    plasma_directory: str | None = None,
    use_hugepages: bool = False,
    external_store: str | None = None,
) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Run `plasma_store` for the length of a `with` block, which gives its socket and process.

    Args:
        plasma_store_memory: The store's capacity in bytes.
        use_valgrind: Must be `False`.
        use_profiler: Must be `False`.
        plasma_directory: Has no effect, as the memory is always in `/dev/shm`.
        use_hugepages: Has no effect, as large objects get huge pages wherever they can.
        external_store: Must be `None`.

    Raises:
        InvalidInput: An option that is not supported is set.
        RuntimeError: The store did not start.
    """
    if use_valgrind or use_profiler or external_store is not None:
        raise tl.InvalidInput(
            "use_valgrind, use_profiler and external_store are not supported; leave them out"
        )
    # Not a TemporaryDirectory, which a forked child would remove as it exits.
    folder, owner = tempfile.mkdtemp(prefix="tensorlib-plasma-"), os.getpid()
    path = os.path.join(folder, "plasma.sock")
    options = ["-m", str(plasma_store_memory), "-s", path]
    options += ["-d", plasma_directory] if plasma_directory else []
    process = subprocess.Popen([sys.executable, "-P", "-m", ask.__module__, *options])
    try:
        while ask(path) is None:
            if process.poll() is not None:
                raise RuntimeError(
                    f"plasma_store exited with code {process.returncode}; see its error above"
                )
            time.sleep(0.02)
        yield path, process
    finally:
        if os.getpid() == owner:
            process.terminate()
            process.send_signal(signal.SIGCONT)  # a stopped process would never act on that
            process.wait()
            shutil.rmtree(folder, ignore_errors=True)


# So that tracebacks and pickles name the public path.
for _name in __all__:
    if _name != "PlasmaBuffer":
        globals()[_name].__module__ = __name__
